use std::{fmt, time::SystemTime};

use serde::Serialize;

use crate::{
    Job, JobRecord, JobState, Log, Reason, Result, Rules, StartFailure, text::printable,
    units::format_duration, usage::advice::tells_of_gpu_memory,
};

/// Why a job is in its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Nothing is wrong: it runs, or it completed.
    None,
    /// What it needs is in use.
    Resources,
    /// Other jobs come first.
    Priority,
    /// It waits for another job.
    Dependency,
    /// The job that it waits for ended the wrong way.
    DependencyFailed,
    /// Its start time has not come.
    StartTime,
    /// It is held.
    Held,
    /// A limit on what runs at once is reached.
    Limit,
    /// It asks for more than one job may have.
    OverLimit,
    /// The nodes or the queue that it needs are out of service or reserved.
    Unavailable,
    /// No node has what it asks for.
    Impossible,
    /// It could not be started on its node, for example because its log could not be opened.
    LaunchFailure,
    /// Its working directory is missing, or closed to the user.
    MissingWorkdir,
    /// A module could not be loaded.
    ModuleFailed,
    /// A set-up line or a login file failed.
    SetupFailed,
    /// The node's GPUs were less than it asked for.
    WrongGpu,
    /// Its container's image, or something that it mounts, is missing.
    MissingImage,
    /// Its node has no program that starts containers.
    MissingContainerRuntime,
    /// The program exited with a code other than 0, or was killed.
    ProgramFailed,
    /// It reached its time limit.
    TimeLimit,
    /// It reached its memory limit.
    MemoryLimit,
    /// Someone cancelled it.
    Cancelled,
    /// It was preempted or suspended, or its node failed.
    Displaced,
    /// The scheduler gives no reason, or one that its backend does not know.
    Unknown,
}

/// The answer of [`Job::why`]. `Display` writes it for a person.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Why {
    /// The job as it is now, with the scheduler's own reason.
    pub record: JobRecord,
    /// The cause.
    pub cause: Cause,
    /// The cause in a sentence.
    pub summary: String,
    /// For a waiting job, whether it can start with nobody doing anything. `None` where that is not known.
    pub can_start: Option<bool>,
    /// When the scheduler expects a waiting job to start.
    pub estimated_start: Option<SystemTime>,
    /// The last lines of standard error, for a job that went wrong.
    pub stderr_tail: Option<String>,
    /// What to do.
    pub hint: Option<&'static str>,
}

struct Explanation {
    cause: Cause,
    can_start: Option<bool>,
    summary: String,
    hint: Option<&'static str>,
}

impl Explanation {
    fn new(cause: Cause, summary: &str, hint: Option<&'static str>) -> Self {
        Self { cause, can_start: None, summary: summary.to_owned(), hint }
    }

    fn of_wait(reason: Reason) -> Self {
        let passing = |cause, summary| Self { can_start: Some(true), ..Self::new(cause, summary, None) };
        let lasting =
            |cause, summary, hint| Self { can_start: Some(false), ..Self::new(cause, summary, Some(hint)) };
        match reason {
            Reason::Dependency => passing(Cause::Dependency, "it waits for another job"),
            Reason::StartTime => passing(Cause::StartTime, "its start time has not come"),
            Reason::ArrayThrottle => passing(Cause::Limit, "its array runs as many tasks as it may"),
            Reason::Priority => passing(Cause::Priority, "other jobs come first"),
            Reason::Resources => passing(Cause::Resources, "what it needs is in use"),
            Reason::DependencyFailed => lasting(
                Cause::DependencyFailed,
                "a job that it depends on ended the wrong way",
                "cancel it, and submit it again",
            ),
            Reason::NoSuchNode => lasting(
                Cause::Impossible,
                "no node has what it asks for",
                "cancel it; `hpc gpus` shows what there is",
            ),
            Reason::TimeOverLimit => lasting(
                Cause::OverLimit,
                "its time limit is longer than is allowed",
                "cancel it, and ask for less time",
            ),
            Reason::OverLimit => lasting(
                Cause::OverLimit,
                "the queue, account or QOS does not allow such a job",
                "cancel it, and ask for what the limits allow",
            ),
            Reason::LaunchFailed => lasting(
                Cause::LaunchFailure,
                "it could not be started, and was held",
                "release it to try again",
            ),
            Reason::Held => lasting(Cause::Held, "it is held", "release it"),
            Reason::UsageLimit => {
                Self::new(Cause::Limit, "a limit on what you or your account may use is reached", None)
            }
            Reason::Unavailable => Self::new(
                Cause::Unavailable,
                "the nodes that it needs are out of service or reserved",
                Some("before maintenance, a shorter time limit may let it start"),
            ),
        }
    }
}

fn explain_start_failure(failure: StartFailure) -> (Cause, &'static str) {
    match failure {
        StartFailure::Workdir => {
            (Cause::MissingWorkdir, "create it, or give a `workdir` that exists on the nodes")
        }
        StartFailure::Log => (
            Cause::LaunchFailure,
            "check that the directory exists on the node, and that you may write there",
        ),
        StartFailure::Environment => (Cause::SetupFailed, "check the login files, and the node's TMPDIR"),
        StartFailure::Module => (Cause::ModuleFailed, "`module avail` on the cluster lists the modules"),
        StartFailure::Gpu => (
            Cause::WrongGpu,
            "tell the site; a new submission avoids a node with the wrong card, and one with too few has to be excluded",
        ),
        StartFailure::Image => (Cause::MissingImage, "check the name, and that the nodes can reach it"),
        StartFailure::ContainerRuntime => (
            Cause::MissingContainerRuntime,
            "load the site's module for Apptainer, or set `container_runtime` in the profile",
        ),
        StartFailure::Setup => (Cause::SetupFailed, "try the line in bash on the cluster"),
    }
}

/// What the records of jobs with the same cause have in common.
pub(super) fn summary_of(record: &JobRecord, rules: &Rules) -> String {
    explain(record, rules).summary
}

fn explain(record: &JobRecord, rules: &Rules) -> Explanation {
    let ended = Explanation::new;
    let says = |reason| rules.reasons_of(record).any(|other| other == reason);
    if let Some(failure) = record.start_failure {
        let (cause, hint) = explain_start_failure(failure);
        return ended(cause, &format!("its program never started, because {failure}"), Some(hint));
    }
    match (record.state, record.exit_code, record.signal) {
        (JobState::Pending, ..) => match rules
            .reasons_of(record)
            .find(|reason| *reason != Reason::LaunchFailed)
        {
            Some(reason) => Explanation::of_wait(reason),
            None if record.reason.is_none() => {
                Explanation::new(Cause::Priority, "the scheduler has not looked at it yet", None)
            }
            None => Explanation::new(Cause::Unknown, "it waits for a reason of the scheduler's own", None),
        },
        (JobState::Held, ..) if says(Reason::LaunchFailed) => Explanation::of_wait(Reason::LaunchFailed),
        (JobState::Held, ..) => Explanation::of_wait(Reason::Held),
        (JobState::Running, ..) => ended(Cause::None, "it is running", None),
        (JobState::Completed, ..) => ended(Cause::None, "it completed", None),
        (JobState::Failed, ..) if rules.was_refused(record) => {
            ended(Cause::Impossible, "it was refused as it was submitted, and never queued", None)
        }
        (JobState::Failed, Some(127), _) => ended(
            Cause::ProgramFailed,
            "a command was not found (exit code 127)",
            Some(
                "check the program's name, and the modules and PATH on the node; a file in this folder needs ./",
            ),
        ),
        (JobState::Failed, Some(137), _) | (JobState::Failed, _, Some(9)) => ended(
            Cause::ProgramFailed,
            "it was killed, or exited with 137",
            Some("that is often a lack of memory"),
        ),
        (JobState::Failed, Some(139), _) => {
            ended(Cause::ProgramFailed, "it crashed with a segmentation fault, or exited with code 139", None)
        }
        (JobState::Failed, Some(code), _) => {
            ended(Cause::ProgramFailed, &format!("it exited with code {code}"), None)
        }
        (JobState::Failed, _, Some(signal)) => {
            ended(Cause::ProgramFailed, &format!("it was ended by signal {signal}"), None)
        }
        (JobState::Failed, ..) if record.nodes.is_empty() => {
            ended(Cause::LaunchFailure, "it could not be started", None)
        }
        (JobState::Failed, ..) => {
            ended(Cause::ProgramFailed, "it failed, and its exit code was not kept", None)
        }
        (JobState::Timeout, ..) if record.attempt > 0 => ended(
            Cause::TimeLimit,
            &format!("it ran out of time in the last of its {} attempts", record.attempt + 1),
            Some("submit it again to go on from its checkpoint, or allow more attempts"),
        ),
        (JobState::Timeout, ..) => ended(
            Cause::TimeLimit,
            "it reached its time limit",
            Some("ask for more time, or write a checkpoint on a warning signal and allow more attempts"),
        ),
        (JobState::OutOfMemory, ..) => {
            ended(Cause::MemoryLimit, "it reached its limit of host memory", Some("ask for more memory"))
        }
        (JobState::Cancelled, ..) if says(Reason::DependencyFailed) || says(Reason::Dependency) => {
            ended(Cause::DependencyFailed, "a job that it depends on ended the wrong way", None)
        }
        (JobState::Cancelled, ..) => ended(Cause::Cancelled, "it was cancelled", None),
        (JobState::Suspended, ..) => ended(Cause::Displaced, "it is suspended", None),
        (JobState::Preempted, ..) => ended(
            Cause::Displaced,
            "it had to make room for another job",
            Some("submit it again, with `requeue`"),
        ),
        (JobState::NodeFailure, ..) => ended(
            Cause::Displaced,
            "its node failed",
            Some("submit it again; `exclude_node` keeps it off that node"),
        ),
        (JobState::Lost | JobState::Unknown, ..) => {
            ended(Cause::Unknown, "the scheduler cannot say what became of it", None)
        }
    }
}

impl Job {
    /// Asks the scheduler why the job waits, or why it went wrong. For an array, one task speaks for all:
    /// [`Client::why_all`](crate::Client::why_all) tells them apart.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::{diagnosis::Cause, prelude::*};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let job = Client::new(Local::new()).submit(JobSpec::new("true").hold(true)).await?;
    /// let why = job.why().await?;
    /// assert_eq!((why.cause, why.can_start), (Cause::Held, Some(false)));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked. A log that cannot be read is no error.
    pub async fn why(&self) -> Result<Why> {
        let mut record = self.status().await?;
        if !self.is_array() {
            self.client.describe([&mut record]).await;
        }
        self.why_as_of(record).await
    }

    /// The answer for a record of this job. It asks the scheduler nothing more.
    pub(super) async fn why_as_of(&self, record: JobRecord) -> Result<Why> {
        let Explanation { cause, can_start, mut summary, mut hint } =
            explain(&record, &self.client.capabilities().await?.rules);
        let mut rank = 0;
        if let (Some(failed), None) = (&record.failed_rank, record.start_failure) {
            summary = format!("rank {} on {} failed first: {summary}", failed.rank, failed.node);
            rank = failed.rank;
        }
        // The log of a job that never ran, or never opened it, is an earlier job's.
        let has_log = !record.nodes.is_empty() || record.exit_code.is_some();
        let has_log =
            has_log && !matches!(record.start_failure, Some(StartFailure::Log | StartFailure::Workdir));
        let has_gone_wrong = has_log && record.state.is_final() && record.state != JobState::Completed;
        let tail = match self.tasks().into_iter().find(|task| has_gone_wrong && task.state() == record.state)
        {
            Some(task) => task.rank(rank).log_tail(Log::Stderr, 4096).await.ok().flatten(),
            None => None,
        };
        if hint.is_none() && tail.as_deref().is_some_and(tells_of_gpu_memory) {
            hint = Some("it ran out of GPU memory: use smaller batches, or ask for more with `gpus.memory`");
        }
        let last_lines = |tail: String| {
            let lines: Vec<&str> = tail.trim_end().lines().collect();
            Some(lines[lines.len().saturating_sub(20)..].join("\n")).filter(|tail| !tail.is_empty())
        };
        let estimated_start =
            record.started.filter(|_| record.state == JobState::Pending && can_start != Some(false));
        Ok(Why {
            record,
            cause,
            summary,
            can_start,
            estimated_start,
            stderr_tail: tail.and_then(last_lines),
            hint,
        })
    }
}

impl Why {
    /// The indented lines that follow the summary.
    pub(super) fn write_details(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(reason) = &self.record.reason {
            let source = if self.record.start_failure.is_some() { "node" } else { "scheduler" };
            write!(f, "\n  the {source} says: {}", printable(reason))?;
        }
        if self.can_start == Some(false) {
            f.write_str("\n  it will not start by itself")?;
        }
        if let Some(wait) = self.estimated_start.and_then(|time| time.duration_since(SystemTime::now()).ok())
        {
            write!(f, "\n  it is expected to start in {}", format_duration(wait))?;
        }
        if let Some(command) = self
            .record
            .command
            .as_ref()
            .filter(|_| self.record.state.is_final() && self.record.started.is_some())
        {
            write!(f, "\n  {} ran: {}", self.record.id, printable(command))?;
        }
        for line in self.stderr_tail.iter().flat_map(|tail| tail.lines()) {
            // A progress bar writes over its line, and only the last state of that was to be seen.
            let last_state = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
            write!(f, "\n  | {}", printable(last_state))?;
        }
        match self.hint {
            Some(hint) => write!(f, "\n  hint: {hint}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} ({}): {}", self.record.id, self.record.state, printable(&self.summary))?;
        self.write_details(f)
    }
}
