use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use hpc_core::{
    Accepted, Error, ErrorKind, JobId, Node, Preview, Queue, Result, Scheduler, Submission,
    backend::{Capabilities, Commands, Control, JobQuery, Listing, async_trait},
    runner::{Command, CommandRunner, EnvFilter, Output},
};
use tokio::sync::OnceCell;

use crate::{bsub, failure, ids, settings::Settings};

/// Variables that would reformat the reply to a query.
const FILTER: EnvFilter = EnvFilter {
    remove: &[
        "LSB_BJOBS_*",
        "LSB_BHOSTS_FORMAT",
        "LSB_BQUEUES_FORMAT",
        "LSB_HMS_TIME_FORMAT",
        "LSB_SHORT_HOSTLIST",
        "LSB_UNIT_FOR_JOBS_DISPLAY",
        "LSF_LSHOSTS_FORMAT",
        "LSF_LSLOAD_FORMAT",
    ],
    keep: &[],
};

/// LSF through `bsub`, `bjobs`, `bkill` and their kin, here or over SSH.
///
/// The version and the site's settings are read once. Where LSF is not installed, current syntax is assumed,
/// so that a preview still works.
///
/// ```
/// use hpc_lsf::prelude::*;
///
/// let client = Client::new(Lsf::new().runner(Ssh::new("login.example.org")));
/// ```
#[derive(Clone, Debug)]
pub struct Lsf {
    pub(crate) commands: Commands,
    settings: Arc<OnceCell<Settings>>,
    /// The fields that this site's bjobs has refused.
    pub(crate) unknown_fields: Arc<Mutex<Vec<&'static str>>>,
}

impl Default for Lsf {
    fn default() -> Self {
        Self::new()
    }
}

impl Lsf {
    /// The commands on `PATH`.
    pub fn new() -> Self {
        Self { commands: Commands::new(FILTER), settings: Arc::default(), unknown_fields: Arc::default() }
    }

    /// Runs the commands through this, such as [`Ssh`](hpc_core::runner::Ssh).
    pub fn runner(mut self, runner: impl CommandRunner) -> Self {
        self.commands.runner = Arc::new(runner);
        Self { settings: Arc::default(), ..self }
    }

    /// Takes the commands from this folder.
    pub fn commands_in(mut self, folder: impl Into<String>) -> Self {
        self.commands.folder = Some(folder.into());
        Self { settings: Arc::default(), ..self }
    }

    /// Runs another program in place of one command, such as a site's wrapper for `bsub`.
    pub fn command(mut self, name: &str, path: impl Into<String>) -> Self {
        self.commands.replacements.insert(name.to_owned(), path.into());
        self
    }

    /// Uses the cluster whose `lsf.conf` is in this folder, as `LSF_ENVDIR` does.
    pub fn config_folder(mut self, folder: impl Into<String>) -> Self {
        self.commands.env.push(("LSF_ENVDIR".into(), folder.into()));
        Self { settings: Arc::default(), ..self }
    }

    /// Sets how long a command may take. 2 minutes by default.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.commands.deadline = deadline;
        self
    }

    pub(crate) fn prepare<S: Into<String>>(&self, name: &str, args: impl IntoIterator<Item = S>) -> Command {
        let mut command = self.commands.prepare(name, args);
        // The shell is not in LSF's folder.
        if name == "sh" && !self.commands.replacements.contains_key(name) {
            command.program = name.to_owned();
        }
        // Left alone, a command tries again for ever.
        if name != "sh" {
            command.env.push(("LSB_NTRIES".into(), "1".into()));
        }
        // Times are printed in the caller's zone. bsub would pass the zone on to the job.
        if !matches!(name, "bsub" | "sh") {
            command.env.extend([("TZ".into(), "UTC".into()), ("LSB_DISPLAY_YEAR".into(), "Y".into())]);
        }
        command
    }

    /// Runs a command that changes nothing. Its exit status says little, so callers go by its output.
    pub(crate) async fn ask<S: Into<String>>(
        &self,
        name: &str,
        args: impl IntoIterator<Item = S>,
    ) -> Result<Output> {
        self.commands
            .runner
            .run(&self.prepare(name, args))
            .await
            .map_err(|error| error.with_may_have_applied(false))
    }

    /// The output of a command that has to succeed.
    pub(crate) async fn text(&self, name: &str, args: &[&str]) -> Result<String> {
        match self.ask(name, args.iter().copied()).await? {
            output if output.is_success() => Ok(output.text().into_owned()),
            output => Err(failure::of_query(name, &output)),
        }
    }

    pub(crate) async fn settings(&self) -> Result<&Settings> {
        self.settings.get_or_try_init(|| self.read_settings()).await
    }
}

/// Job 0 means all of a user's jobs.
fn check_ids<'a>(mut ids: impl Iterator<Item = &'a JobId>) -> Result<()> {
    match ids.find(|id| id.number() == 0 || id.cluster().is_some()) {
        Some(id) => Err(Error::new(ErrorKind::Invalid, format!("{id} is not an LSF job's id"))
            .with_hint("an id looks like 41 or 41_3, and is never 0")),
        None => Ok(()),
    }
}

#[async_trait]
impl Scheduler for Lsf {
    async fn capabilities(&self) -> Result<Capabilities> {
        let settings = self.settings().await?;
        let mut capabilities = Capabilities::new(Self::rules(), settings.cluster.as_deref().unwrap_or("lsf"));
        // The address stays empty, since the master host changes on a failover.
        capabilities.is_name_known = settings.cluster.is_some();
        capabilities.lists_all_users = true;
        capabilities.checks = Some(Arc::new(self.clone()));
        capabilities.id_spelling = Some(Arc::new(ids::Spelling));
        capabilities.version.clone_from(&settings.version);
        capabilities.max_array_tasks = settings.number("MAX_JOB_ARRAY_SIZE");
        let periods =
            ["CLEAN_PERIOD", "CLEAN_PERIOD_DONE"].into_iter().filter_map(|name| settings.number(name));
        capabilities.keeps_ended_jobs = Duration::from_secs(periods.min().unwrap_or(0).into());
        self.commands.describe_in(&mut capabilities);
        Ok(capabilities)
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        let command = self.bsub(submission).await?;
        Ok(Preview::new(command.to_string(), command.stdin))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let output = self
            .commands
            .runner
            .run(&self.bsub(submission).await?)
            .await
            .map_err(failure::of_unfinished_bsub)?;
        bsub::read_reply(&output)
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        check_ids(query.ids.iter().flatten())?;
        self.bjobs(query).await
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        check_ids(query.ids.iter().flatten())?;
        self.read_history(query).await
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        check_ids(request.ids.iter())?;
        self.act(request).await
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.read_nodes().await
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.read_queues().await
    }
}
