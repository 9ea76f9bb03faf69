//! Slurm through its own commands.

mod control;
mod inventory;
mod rows;
mod sacct;
pub(crate) mod sbatch;
mod script_file;
mod squeue;
mod steps;
mod token;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::{Duration, Instant},
};

use hpc_core::{
    Accepted, Error, ErrorKind, JobId, Node, Preview, Queue, Result, Scheduler, Submission,
    backend::{Capabilities, Commands, Control, JobQuery, Listing, async_trait},
    runner::{Command, CommandRunner, EnvFilter, Output},
};

use self::{sbatch::Request, script_file::Route};
use crate::{breadth::Breadth, failure, job_script::LogRules, jwt::Claims, values};

/// Variables that would filter, reformat or reshape what a command does.
const FILTER: EnvFilter = EnvFilter {
    remove: &[
        "SBATCH_*",
        "SQUEUE_*",
        "SACCT_*",
        "SINFO_*",
        "SCANCEL_*",
        "SCONTROL_*",
        "SLURM_EXIT_*",
        "SLURM_DEBUG*",
    ],
    keep: &[],
};

/// scontrol fails where `SLURM_CLUSTERS` names several clusters, even if an option names one.
const FILTER_WITH_CLUSTERS: EnvFilter =
    EnvFilter { remove: &["SCONTROL_*", "SLURM_EXIT_*", "SLURM_DEBUG*", "SLURM_CLUSTERS"], keep: &[] };

/// Slurm through `sbatch`, `squeue`, `sacct`, `scancel`, `scontrol` and `sinfo`, here or over SSH.
///
/// ```
/// use hpc_slurm::prelude::*;
///
/// let here = Client::new(Slurm::new());
/// let there = Client::new(Slurm::new().runner(Ssh::new("login.example.org")).commands_in("/opt/slurm/bin"));
/// ```
#[derive(Clone, Debug)]
pub struct Slurm {
    commands: Commands,
    /// Set once a command has refused an option that came with 24.05.
    is_old: Arc<AtomicBool>,
    learnt: Arc<Learnt>,
    is_controller_away: bool,
}

/// What is asked of a cluster once, and then decides how jobs are sent.
#[derive(Debug, Default)]
struct Learnt {
    config: OnceLock<Config>,
    /// The name of the cluster that the commands go to by default.
    cluster: OnceLock<String>,
    breadth: Breadth,
    /// Whether the remote host's login environment has a token.
    has_remote_token: tokio::sync::OnceCell<bool>,
    /// Set once sacct has refused the count of restarts, which came with 24.11.
    lacks_restarts: AtomicBool,
}

#[derive(Clone, Copy, Debug)]
struct Config {
    logs: LogRules,
    has_accounting: bool,
    /// Whether sacct's text gives exit codes from 128 up as they are.
    prints_high_exit_codes: bool,
}

impl Default for Slurm {
    fn default() -> Self {
        Self::new()
    }
}

impl Slurm {
    /// The commands on `PATH`.
    pub fn new() -> Self {
        let mut commands = Commands::new(FILTER);
        // Over SSH, sbatch cannot be kept from trying a full controller for 2 minutes, and must get to give its verdict.
        commands.deadline = Duration::from_secs(150);
        Self { commands, is_old: Arc::default(), learnt: Arc::default(), is_controller_away: false }
    }

    /// Runs the commands through this, such as [`Ssh`](hpc_core::runner::Ssh).
    pub fn runner(mut self, runner: impl CommandRunner) -> Self {
        self.commands.runner = Arc::new(runner);
        Self { learnt: Arc::default(), ..self }
    }

    /// Takes the commands from this folder.
    pub fn commands_in(mut self, folder: impl Into<String>) -> Self {
        self.commands.folder = Some(folder.into());
        Self { learnt: Arc::default(), ..self }
    }

    /// Runs another program in place of one command, such as a site's wrapper for `sbatch`.
    pub fn command(mut self, name: &str, path: impl Into<String>) -> Self {
        self.commands.replacements.insert(name.to_owned(), path.into());
        self
    }

    /// Uses the cluster of this `slurm.conf`, as `SLURM_CONF` does.
    pub fn config_file(mut self, path: impl Into<String>) -> Self {
        self.commands.env.push(("SLURM_CONF".into(), path.into()));
        Self { learnt: Arc::default(), ..self }
    }

    /// Sets how long a command may take. 150 seconds by default.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.commands.deadline = deadline;
        self
    }

    /// Learns the cluster's name and release from accounting, so that history can be read while the controller is away.
    ///
    /// The cluster's limits and settings stay unknown, so do not submit through it.
    pub fn without_controller(self) -> Self {
        Self { is_controller_away: true, learnt: Arc::default(), ..self }
    }

    /// What `scontrol show config` prints, or as much of that as accounting knows.
    async fn read_config(&self) -> Result<String> {
        if !self.is_controller_away {
            return Ok(self
                .read(self.prepare("scontrol", None, ["show", "config"]))
                .await?
                .text()
                .into_owned());
        }
        let version = self.read(self.prepare("sacct", None, ["--version"])).await?;
        let release = version.text().split_whitespace().last().unwrap_or_default().to_owned();
        let mut config = format!("AccountingStorageType = slurmdbd\nSLURM_VERSION = {release}\n");
        // Only a job's row tells which of the database's clusters this is.
        for days in [1, 30] {
            let start = format!("--starttime=now-{days}days");
            let rows = self.read(self.prepare("sacct", None, ["-nXP", "--format=Cluster", &start])).await?;
            if let Some(name) = rows.text().lines().rfind(|line| !line.is_empty() && !line.contains(' ')) {
                config += &format!("ClusterName = {name}\n");
                break;
            }
        }
        Ok(config)
    }

    fn prepare<S: Into<String>>(
        &self,
        name: &str,
        cluster: Option<&str>,
        args: impl IntoIterator<Item = S>,
    ) -> Command {
        let args = cluster
            .map(|cluster| format!("--clusters={cluster}"))
            .into_iter()
            .chain(args.into_iter().map(Into::into));
        let mut command = self.commands.prepare(name, args);
        let names_several = || {
            self.commands.runner.is_local()
                && std::env::var("SLURM_CLUSTERS").is_ok_and(|names| names.contains(',') || names == "all")
        };
        if name == "scontrol" && (cluster.is_some() || names_several()) {
            command.filter = FILTER_WITH_CLUSTERS;
        }
        // sbatch would pass these on to the job.
        if name != "sbatch" {
            command
                .env
                .extend([("SLURM_TIME_FORMAT".into(), "%s".into()), ("SLURM_BITSTR_LEN".into(), "0".into())]);
        }
        command
    }

    /// Runs a command that changes nothing, and fails unless it succeeds.
    async fn read(&self, command: Command) -> Result<Output> {
        match self.commands.runner.run(&command).await {
            Ok(output) if output.is_success() => Ok(output),
            Ok(output) => Err(failed(&command, &output)),
            Err(error) => Err(error),
        }
        .map_err(|error| error.with_may_have_applied(false))
    }

    /// While `SLURM_JWT` is set, the commands act as the token's owner.
    fn token_owner(&self) -> Option<String> {
        Claims::of(&std::env::var("SLURM_JWT").ok().filter(|_| self.commands.runner.is_local())?).user()
    }
}

fn failed(command: &Command, output: &Output) -> Error {
    let words = format!("{}{}", output.stderr, output.text().chars().take(1000).collect::<String>());
    if let Some(error) = failure::recognise(&words) {
        return error;
    }
    let lower = words.to_ascii_lowercase();
    let signs = ["option", "argument", "usage:", "not allowed", "not permitted", "not supported"];
    if !signs.iter().any(|sign| lower.contains(sign)) {
        return Error::protocol(format!("{} failed", command.program), &words);
    }
    Error::new(ErrorKind::Config, format!("{} refuses the options that it is given", command.program))
        .with_reply(&words)
        .with_hint("if it is the site's wrapper, set `commands` in the profile to the folder of Slurm's own")
}

/// Whether Slurm gave no answer, as opposed to a refusal or one that we cannot read.
fn is_outage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout)
}

fn by_cluster<'a>(ids: impl IntoIterator<Item = &'a JobId>) -> BTreeMap<Option<&'a str>, Vec<&'a JobId>> {
    let mut clusters = BTreeMap::<_, Vec<_>>::new();
    ids.into_iter().for_each(|id| clusters.entry(id.cluster()).or_default().push(id));
    clusters
}

/// The numbers of these jobs, each once.
fn numbers(ids: &[&JobId]) -> Vec<String> {
    ids.chunk_by(|a, b| a.number() == b.number()).map(|same| same[0].number().to_string()).collect()
}

/// A setting in the output of `scontrol show config`.
fn setting_in<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    config
        .lines()
        .find_map(|line| values::present(line.strip_prefix(name)?.trim_start().strip_prefix('=')?.trim()))
}

fn config_in(config: &str) -> Config {
    let appends =
        setting_in(config, "JobFileAppend").is_some_and(|value| matches!(value, "1" | "yes" | "Yes"));
    Config {
        logs: LogRules { appends, ..LogRules::of_release(setting_in(config, "SLURM_VERSION")) },
        has_accounting: setting_in(config, "AccountingStorageType")
            .is_some_and(|kind| kind.contains("slurmdbd")),
        prints_high_exit_codes: setting_in(config, "SLURM_VERSION").is_some_and(|release| release >= "25.05"),
    }
}

fn capabilities_in(config: &str) -> Capabilities {
    let setting = |name| setting_in(config, name);
    let number = |name| setting(name)?.split(' ').next()?.parse::<u32>().ok();
    let mut capabilities = Capabilities::new(Slurm::rules(), setting("ClusterName").unwrap_or("slurm"));
    capabilities.is_name_known = setting("ClusterName").is_some();
    // A host may be followed by its address in brackets, and the port may be a range.
    let host = setting("SlurmctldHost[0]").and_then(|host| host.split('(').next());
    capabilities.address.host = host.map(Into::into);
    capabilities.address.port =
        setting("SlurmctldPort").and_then(|ports| ports.split('-').next()?.parse().ok());
    (capabilities.forgets_cancelled_tasks, capabilities.lists_all_users) = (true, true);
    capabilities.version = setting("SLURM_VERSION").map(Into::into);
    let parameter = |name: &str| {
        let mut parameters = setting("SchedulerParameters")?.split(',');
        parameters.find_map(|parameter| parameter.strip_prefix(name)?.strip_prefix('=')?.parse::<u32>().ok())
    };
    // The table of jobs takes an array only if that leaves a place free.
    let limits = [
        parameter("max_array_tasks"),
        number("MaxArraySize"),
        number("MaxJobCount").map(|count| count.saturating_sub(1)),
    ];
    capabilities.max_array_tasks = limits.into_iter().flatten().min().map(|limit| limit.max(1));
    capabilities.max_script_bytes = parameter("max_script_size").map(|bytes| bytes as usize);
    capabilities.keeps_ended_jobs = match number("MinJobAge") {
        Some(0) => Duration::MAX,
        seconds => Duration::from_secs(seconds.unwrap_or(0).into()),
    };
    capabilities.message_timeout = Duration::from_secs(number("MessageTimeout").unwrap_or(10).into());
    capabilities
}

#[async_trait]
impl Scheduler for Slurm {
    async fn capabilities(&self) -> Result<Capabilities> {
        let config = match self.read_config().await {
            Ok(config) => config,
            // Not installed, or closed to users. Whatever else is wrong, the next command will say.
            Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::PermissionDenied) => {
                String::new()
            }
            Err(error) => return Err(error),
        };
        let mut capabilities = capabilities_in(&config);
        self.commands.describe_in(&mut capabilities);
        capabilities.address.route = self.commands.runner.destination().map(Into::into);
        capabilities.user = self.token_owner();
        if capabilities.is_name_known {
            self.learnt.cluster.get_or_init(|| capabilities.cluster.clone());
        }
        let logs = self.learnt.config.get_or_init(|| config_in(&config)).logs;
        (capabilities.appends_to_logs, capabilities.opens_logs) = (logs.appends, true);
        Ok(capabilities)
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        let Request { command, route, .. } = self.sbatch(submission).await?;
        let script = match route {
            Route::Wrapped => command.stdin.clone(),
            _ => String::from_utf8_lossy(submission.script_bytes().unwrap_or_default()).into_owned(),
        };
        Ok(Preview::new(command.to_string(), script))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let Request { command, route, awaited } = self.sbatch(submission).await?;
        self.give_own_records(&awaited, &command).await?;
        let (command, start) = (self.keep_token_from_job(command).await?, Instant::now());
        let output = self.commands.runner.run(&command).await?;
        let mut accepted = sbatch::read_reply(&output, start.elapsed(), submission.native())?;
        accepted.leaves_receipts = route != Route::FileAlone;
        Ok(accepted)
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        let Some(ids) = &query.ids else { return self.own_jobs(query).await };
        let mut listing = Listing::default();
        for (cluster, ids) in by_cluster(ids) {
            listing.append(self.jobs_by_id(query, cluster, &ids).await?);
        }
        Ok(listing)
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        let Some(ids) = &query.ids else { return self.own_history(query).await };
        let mut listing = Listing::default();
        for (cluster, ids) in by_cluster(ids) {
            listing.append(self.history_by_id(query, cluster, &ids).await?);
        }
        Ok(listing)
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let mut complaints = crate::complaints::Complaints::default();
        for (cluster, ids) in by_cluster(&request.ids) {
            self.act(request.action, cluster, &ids, &mut complaints).await?;
        }
        Ok(complaints.results(&request.ids))
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.read_nodes().await
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.read_queues().await
    }
}
