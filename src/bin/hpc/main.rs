//! The `hpc` command: a thin program over the public API.

mod args;
mod clients;
mod control;
mod gpus;
mod input;
mod logs;
mod output;
mod pick;
mod queues;
mod request;
mod run;
mod show;
mod signals;
mod site;
#[cfg(test)]
mod snapshots;
mod status;
mod submit;
mod usage;
mod wait;
mod why;

use std::process::ExitCode;

use clap::CommandFactory;
use hpc_sdk::{
    Action, Connect, Connection, ErrorKind, Family, JobId, Profile, Result,
    backend::JobQuery,
    batch::{self, Source},
};

use crate::{
    args::{Cli, Command, Dialect, Global, PickArgs},
    clients::Clients,
    output::{Output, progress},
    pick::Pick,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { global, command } = Cli::read();
    let result = progress::explaining_silence(dispatch(&global, command)).await;
    ExitCode::from(result.unwrap_or_else(|error| output::report(&error)))
}

async fn dispatch(global: &Global, command: Command) -> Result<u8> {
    let out = Output { json: global.json };
    let control = async |action, jobs: PickArgs| {
        global.on_jobs(&jobs, async |clients, pick| control::control(clients, action, pick, out).await).await
    };
    match command {
        Command::Run(args) => run::run(&global.connect().await?, args, out).await,
        Command::Submit(args) => submit::submit(&global.connect().await?, args, out).await,
        Command::Status(args) => {
            let status = async |clients: &Clients, pick| status::status(clients, pick, &args, out).await;
            match !args.watch && (!args.jobs.ids.is_empty() || args.jobs.since.is_some()) {
                true => global.on_past_jobs(&args.jobs, status).await,
                false => global.on_jobs(&args.jobs, status).await,
            }
        }
        Command::Wait(jobs) => {
            global.waiting_on_jobs(&jobs, async |clients, pick| wait::wait(clients, pick, out).await).await
        }
        Command::Cancel { jobs, all } => {
            global.on_jobs(&jobs, async |clients, pick| control::cancel(clients, pick, all, out).await).await
        }
        Command::Hold(jobs) => control(Action::Hold, jobs).await,
        Command::Release(jobs) => control(Action::Release, jobs).await,
        Command::Requeue(jobs) => control(Action::Requeue, jobs).await,
        Command::Signal { signal, jobs } => control(Action::Signal(signal), jobs).await,
        Command::Logs(args) => {
            let logs = async |clients: &Clients, pick| logs::logs(clients, pick, &args, out).await;
            match args.follow {
                true => global.waiting_on_jobs(&args.jobs, logs).await,
                false => global.on_past_jobs(&args.jobs, logs).await,
            }
        }
        Command::Show(jobs) => {
            global.on_past_jobs(&jobs, async |clients, pick| show::show(clients, pick, out).await).await
        }
        Command::Why(jobs) => {
            global.on_past_jobs(&jobs, async |clients, pick| why::why(clients, pick, out).await).await
        }
        Command::Usage { jobs, by } => {
            global.on_past_jobs(&jobs, async |clients, pick| usage::usage(clients, pick, by, out).await).await
        }
        Command::Queues => queues::queues(&global.connect().await?, out).await,
        Command::Gpus { probe } => gpus::gpus(&global.connect().await?, probe, out).await,
        Command::Devices { visible, sysfs_root } => site::devices(visible, sysfs_root, out).await,
        Command::Doctor(args) => site::doctor(&global.connect().await?, args, out).await,
        Command::Profile => {
            out.text("profile", &global.connect().await?.draft_profile().await?, &[]).map(|()| 0)
        }
        Command::Convert { to, script } => {
            let to = match to {
                Dialect::Slurm => Family::Slurm,
                Dialect::Lsf => Family::Lsf,
            };
            let written = batch::convert(Source::load(script).await?, to, &global.read_profile().await?)?;
            out.text("script", &written.text, &written.remarks).map(|()| 0)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hpc", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
            Ok(0)
        }
    }
}

impl Global {
    async fn read_profile(&self) -> Result<Profile> {
        match &self.profile {
            Some(path) => Profile::load(path).await,
            None => Connect::users_profile().await,
        }
    }

    /// Runs a command on the jobs that these flags pick.
    async fn on_jobs(
        &self,
        jobs: &PickArgs,
        command: impl AsyncFn(&Clients, Pick) -> Result<u8>,
    ) -> Result<u8> {
        self.on_jobs_of(&Clients::of(self.connect().await?), jobs, &command).await
    }

    /// The same for a command that waits for them to end.
    async fn waiting_on_jobs(
        &self,
        jobs: &PickArgs,
        command: impl AsyncFn(&Clients, Pick) -> Result<u8>,
    ) -> Result<u8> {
        self.on_jobs_of(&Clients::for_waiting(self.connect().await?), jobs, &command).await
    }

    async fn on_jobs_of(
        &self,
        clients: &Clients,
        jobs: &PickArgs,
        command: &impl AsyncFn(&Clients, Pick) -> Result<u8>,
    ) -> Result<u8> {
        command(clients, Pick::new(clients, jobs, self.label.as_deref()).await?).await
    }

    /// The same for a command that only reads, and can make do with accounting while the controller is away.
    async fn on_past_jobs(
        &self,
        jobs: &PickArgs,
        command: impl AsyncFn(&Clients, Pick) -> Result<u8>,
    ) -> Result<u8> {
        let clients = Clients::of(self.connect().await?);
        // The command would try again for much longer than this one question takes to fail.
        let history = async {
            tokio::time::sleep(progress::LONG_WAIT / 2).await;
            let error =
                clients.cluster.scheduler().jobs(&JobQuery::ids([JobId::new(1)]).state_only()).await.err()?;
            if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) {
                return None;
            }
            let history = self.choices().await.ok()?.history_only().open().await.ok()?;
            history.scheduler().jobs(&JobQuery::mine()).await.ok()?;
            (!progress::has_printed()).then_some(history)
        };
        let history = tokio::select! {
            result = self.on_jobs_of(&clients, jobs, &command) => return result,
            Some(history) = history => history,
        };
        output::remark(format_args!(
            "the controller does not answer, so this is from accounting alone, which has no tasks of a pool"
        ));
        self.on_jobs_of(&Clients::of(history), jobs, &command).await
    }

    async fn choices(&self) -> Result<Connect> {
        let mut connect = Connect::new().profile(self.read_profile().await?);
        if let Some(backend) = self.scheduler {
            connect = connect.backend(backend);
        }
        if let Some(host) = &self.ssh {
            connect = connect.ssh(host);
        }
        if let Some(label) = &self.label {
            connect = connect.label(label);
        }
        Ok(connect)
    }

    async fn connect(&self) -> Result<Connection> {
        let connection = self.choices().await?.open().await?;
        if connection.is_fallback {
            output::remark(format_args!("no scheduler was found, so this machine is used"));
        }
        Ok(connection)
    }
}
