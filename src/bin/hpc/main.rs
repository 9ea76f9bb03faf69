//! The `hpc` command: a thin program over the public API.

mod args;
mod clients;
mod jobs;
mod output;
mod run;
mod show;
mod site;
mod submit;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use hpc_sdk::{
    Action, Client, Connect, Connection, Error, ErrorKind, Family, JobId, Profile, Result,
    batch::{self, Source},
};

use crate::{
    args::{Cli, Command, Dialect, Global},
    clients::Clients,
    output::Output,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    ExitCode::from(dispatch(&global, command).await.unwrap_or_else(|error| report(&error)))
}

/// Prints an error, and gives the exit code for it.
fn report(error: &Error) -> u8 {
    output::remark(format_args!("{error}"));
    match error.kind() {
        ErrorKind::Invalid | ErrorKind::Config => 2,
        _ if error.is_temporary() && !error.may_have_applied() => 75,
        _ => 1,
    }
}

async fn dispatch(global: &Global, command: Command) -> Result<u8> {
    let out = Output { json: global.json };
    let control = async |action, ids: Vec<String>| {
        let (clients, ids) = global.connect_for(&ids).await?;
        jobs::control(&clients, action, &ids, out).await
    };
    match command {
        Command::Run(args) => run::run(&global.connect().await?, args, out).await,
        Command::Submit(args) => submit::submit(&global.connect().await?, args, out).await,
        Command::Status { ids } => {
            let (clients, ids) = global.connect_for(&ids).await?;
            jobs::status(&clients, &ids, global.label.as_deref(), out).await
        }
        Command::Wait { ids } => {
            let (clients, ids) = global.connect_for(&ids).await?;
            jobs::wait(&clients, &ids, global.label.as_deref(), out).await
        }
        Command::Cancel { ids } => {
            let (clients, ids) = global.connect_for(&ids).await?;
            jobs::cancel(&clients, &ids, global.label.as_deref(), out).await
        }
        Command::Hold { ids } => control(Action::Hold, ids).await,
        Command::Release { ids } => control(Action::Release, ids).await,
        Command::Requeue { ids } => control(Action::Requeue, ids).await,
        Command::Signal { signal, ids } => control(Action::Signal(signal), ids).await,
        Command::Logs { id, follow, stderr, rank } => {
            let (client, id) = global.connect_to_owner(&id).await?;
            jobs::logs(&client, id, follow, stderr, rank, out).await
        }
        Command::Show { id } => {
            let (client, id) = global.connect_to_owner(&id).await?;
            show::show(&client, id, out).await
        }
        Command::Why { ids } => {
            let (clients, ids) = global.connect_for(&ids).await?;
            site::why(&clients, &ids, out).await
        }
        Command::Gpus { probe } => site::gpus(&global.connect().await?, probe, out).await,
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

    /// Connects, and reads ids as that cluster writes them.
    async fn connect_for(&self, texts: &[String]) -> Result<(Clients, Vec<JobId>)> {
        let (cluster, mut ids) = (self.connect().await?, Vec::new());
        for text in texts {
            ids.push(cluster.parse_id(text).await?);
        }
        Ok((Clients::of(cluster).await, ids))
    }

    async fn connect_to_owner(&self, text: &str) -> Result<(Client, JobId)> {
        let cluster = self.connect().await?;
        let id = cluster.parse_id(text).await?;
        Ok((Clients::of(cluster).await.owner_of(&id).clone(), id))
    }

    async fn connect(&self) -> Result<Connection> {
        let profile = self.read_profile().await?;
        let connect = self.scheduler.into_iter().fold(Connect::new().profile(profile), Connect::backend);
        let connection = self
            .label
            .iter()
            .fold(self.ssh.iter().fold(connect, Connect::ssh), Connect::label)
            .open()
            .await?;
        if connection.is_fallback {
            output::remark(format_args!("no scheduler was found, so this machine is used"));
        }
        Ok(connection)
    }
}
