use std::{
    fmt,
    path::PathBuf,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{Error, JobId, Memory, Result, Tag, state::trace::Trace};

/// Where a job is in its life. A requeue takes a job back to [`Pending`](Self::Pending).
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// Waiting for resources, a start time or a dependency.
    Pending,
    /// Waiting for someone to release it.
    Held,
    /// Running, or being set up or cleaned up.
    Running,
    /// Stopped for now, with its processes kept.
    Suspended,
    /// Ended with exit code 0.
    Completed,
    /// Ended with another code or a signal, or could not be launched.
    Failed,
    /// Cancelled, by a person or because a dependency can never be met.
    Cancelled,
    /// Stopped at its time limit.
    Timeout,
    /// Stopped at its memory limit.
    OutOfMemory,
    /// Stopped to make room for another job, and not requeued.
    Preempted,
    /// Its node failed, and it was not requeued.
    NodeFailure,
    /// Gone from the scheduler, with no evidence of how it ended.
    Lost,
    /// The scheduler cannot tell, or used a word that we do not know. The job has not ended.
    Unknown,
}

impl JobState {
    /// Whether the job has ended.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Held | Self::Running | Self::Suspended | Self::Unknown)
    }

    pub(crate) fn is_waiting(self) -> bool {
        matches!(self, Self::Pending | Self::Held)
    }

    /// The name in JSON and in tables, such as `out_of_memory`.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Reads a name such as `out_of_memory`, in any letter case.
impl FromStr for JobState {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let states = <Self as strum::VariantArray>::VARIANTS;
        states.iter().copied().find(|state| state.as_str().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names: Vec<&str> = states.iter().map(|state| state.as_str()).collect();
            Error::invalid("state", format!("there is no state {text:?}"))
                .with_hint(format!("use one of {}", names.join(", ")))
        })
    }
}

/// Why a job failed before its program started. The record's `reason` says more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum StartFailure {
    /// The working directory is missing, or closed to the user.
    Workdir,
    /// A log, or the file for standard input, could not be opened.
    Log,
    /// A login file ended the job, the scheduler dropped a variable, or no temporary folder could be written.
    Environment,
    /// A module could not be loaded.
    Module,
    /// A set-up line failed.
    Setup,
    /// The node's GPUs are less than was asked for. Later submissions go by what was found.
    Gpu,
    /// The container's image, or something that it mounts, is missing or could not be fetched.
    Image,
    /// The node has no program that starts containers.
    ContainerRuntime,
}

impl StartFailure {
    /// Reads the name that the job script uses, which is the one in JSON.
    pub(crate) fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for StartFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Workdir => "its working directory could not be entered",
            Self::Log => "its input or log file could not be opened",
            Self::Environment => "its environment could not be set up",
            Self::Module => "a module could not be loaded",
            Self::Setup => "a set-up line failed",
            Self::Image => "its container's image, or a mount, is missing",
            Self::ContainerRuntime => "its node has no container runtime",
            Self::Gpu => "its GPUs were less than it asked for",
        })
    }
}

/// The first rank of a distributed job to fail. The job has its exit code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FailedRank {
    /// The rank.
    pub rank: u32,
    /// The node that it ran on.
    pub node: String,
}

impl FailedRank {
    /// Reads `RANK NODE`, as the job script writes it.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (rank, node) = text.split_once(' ')?;
        Some(Self { rank: rank.parse().ok()?, node: node.to_owned() })
    }
}

/// GPUs of one card that a job was given or asks for, over all its nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AllocatedGpus {
    /// The scheduler's name for the card, where it records one.
    pub card: Option<String>,
    /// How many.
    pub count: u32,
}

impl AllocatedGpus {
    /// This many GPUs of this card.
    pub fn new(card: Option<String>, count: u32) -> Self {
        Self { card, count }
    }
}

/// What is known about one job or array task. What the scheduler did not say is `None` or empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobRecord {
    /// The job or task.
    pub id: JobId,
    /// Its state.
    pub state: JobState,
    /// Why it waits or how it ended, in the scheduler's words. For an unknown state, the scheduler's word.
    pub reason: Option<String>,
    /// The code that the program exited with. One that died of signal N alone shows as 128 + N.
    pub exit_code: Option<i32>,
    /// The signal that the scheduler saw end the job.
    pub signal: Option<i32>,
    /// For a job that failed before its program started, the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_failure: Option<StartFailure>,
    /// For a distributed job that failed, the rank that did so first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_rank: Option<Box<FailedRank>>,
    /// How many times it has been requeued.
    pub attempt: u32,
    /// The job's name.
    pub name: Option<String>,
    /// The key that it was submitted with. The client fills this in for jobs that it follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Its command line, up to 1,000 characters, from the state folder. See [`Client::describe`](crate::Client::describe).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Arc<str>>,
    /// Its owner.
    pub user: Option<String>,
    /// Its queue or partition.
    pub queue: Option<String>,
    /// The account or project that it is charged to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// Its quality of service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qos: Option<String>,
    /// How long it may run, where it has a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
    /// The CPUs that it was given over all its nodes or, while it waits, that it asks for. LSF counts slots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    /// The host memory that it was given over all its nodes or, while it waits, that it asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// The GPUs that it asks for over all its nodes, known also while it waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requested_gpus: Vec<AllocatedGpus>,
    /// Slurm's comment or LSF's job description.
    pub comment: Option<String>,
    /// Its submission's tag, where that is known from elsewhere than its comment or name. [`Tag::of`] looks at all three.
    #[serde(skip)]
    pub tag: Option<Tag>,
    /// When it was submitted. Slurm moves this to the latest requeue.
    pub submitted: Option<SystemTime>,
    /// When it started or, while it is pending, when the scheduler expects it to.
    pub started: Option<SystemTime>,
    /// When it ended.
    pub ended: Option<SystemTime>,
    /// The nodes it was given.
    pub nodes: Vec<String>,
    /// The GPUs it was given.
    pub gpus: Vec<AllocatedGpus>,
    /// What those on its first node turned out to be, once it has ended. Empty where they could not be read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seen_gpus: Vec<crate::SeenGpu>,
    /// User and system time over all its processes.
    pub cpu_time: Option<Duration>,
    /// The most host memory that one of its tasks used.
    pub peak_memory: Option<Memory>,
    /// The highest utilisation of its GPUs that the scheduler saw, from 0 to 100. [`Job::usage`](crate::Job::usage) has more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_gpu_utilization: Option<u8>,
    /// The most GPU memory that the scheduler saw it use, divided by its GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_gpu_memory: Option<Memory>,
    /// The file that holds its standard output.
    pub stdout: Option<PathBuf>,
    /// The file that holds its standard error.
    pub stderr: Option<PathBuf>,
    /// What the job itself has said of its attempts, where that has been read.
    #[serde(skip)]
    pub(crate) trace: Option<Arc<Trace>>,
}

impl JobRecord {
    /// A record with nothing but a state.
    pub fn new(id: JobId, state: JobState) -> Self {
        Self {
            id,
            state,
            reason: None,
            exit_code: None,
            signal: None,
            start_failure: None,
            failed_rank: None,
            attempt: 0,
            name: None,
            key: None,
            command: None,
            user: None,
            queue: None,
            account: None,
            qos: None,
            time_limit: None,
            cpus: None,
            requested_gpus: Vec::new(),
            seen_gpus: Vec::new(),
            comment: None,
            tag: None,
            submitted: None,
            started: None,
            ended: None,
            nodes: Vec::new(),
            gpus: Vec::new(),
            cpu_time: None,
            peak_memory: None,
            peak_gpu_utilization: None,
            peak_gpu_memory: None,
            memory: None,
            stdout: None,
            stderr: None,
            trace: None,
        }
    }

    /// Sets the exit code.
    pub fn with_exit_code(self, code: i32) -> Self {
        Self { exit_code: Some(code), ..self }
    }

    /// Sets the reason.
    pub fn with_reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Its name, without the tag that a profile can have added to it.
    pub fn given_name(&self) -> Option<&str> {
        let name = self.name.as_deref()?;
        Some(name.split_once(".hpc:").map_or(name, |(given, _)| given))
    }

    /// How long this attempt has run, or ran. `None` if it has not started, or its times are not known.
    pub fn run_time(&self) -> Option<Duration> {
        let started = self.started.filter(|_| !self.state.is_waiting())?;
        match self.ended {
            Some(ended) => ended.duration_since(started).ok(),
            None if self.state.is_final() || self.state == JobState::Unknown => None,
            None => Some(crate::clock::since(started).unwrap_or_default()),
        }
    }

    /// Fills in what this record lacks from another of the same job.
    pub(crate) fn or(mut self, other: &Self) -> Self {
        self.cpu_time = self.cpu_time.or(other.cpu_time);
        self.peak_memory = self.peak_memory.or(other.peak_memory);
        self.peak_gpu_utilization = self.peak_gpu_utilization.or(other.peak_gpu_utilization);
        self.peak_gpu_memory = self.peak_gpu_memory.or(other.peak_gpu_memory);
        self.memory = self.memory.or(other.memory);
        self.account = self.account.or_else(|| other.account.clone());
        self.qos = self.qos.or_else(|| other.qos.clone());
        self.time_limit = self.time_limit.or(other.time_limit);
        self.cpus = self.cpus.or(other.cpus);
        if self.requested_gpus.is_empty() {
            self.requested_gpus.clone_from(&other.requested_gpus);
        }
        if self.gpus.is_empty() && !self.nodes.is_empty() {
            self.gpus.clone_from(&other.gpus);
        }
        self
    }

    /// Drops what schedulers fill in before it is true: the exit code of a job that is still running,
    /// its forecast end, and the code 0 of one that never exited. Backends call this last.
    pub fn without_placeholders(mut self) -> Self {
        self.signal = self.signal.filter(|signal| *signal != 0);
        if !self.state.is_final() {
            (self.exit_code, self.signal, self.ended) = (None, None, None);
        } else if self.state == JobState::Completed {
            self.exit_code = self.exit_code.or(Some(0));
        } else if self.exit_code == Some(0) {
            self.exit_code = None;
        }
        if matches!(self.state, JobState::Pending | JobState::Held) {
            (self.nodes, self.gpus) = (Vec::new(), Vec::new());
        } else if self.state.is_final() && self.nodes.is_empty() {
            (self.started, self.gpus) = (None, Vec::new());
        }
        self
    }
}

/// How a job ended. The state is the scheduler's verdict, and outranks the exit code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Outcome(pub(crate) Arc<JobRecord>);

impl Outcome {
    /// The outcome that this record tells of.
    pub fn new(record: JobRecord) -> Self {
        Self(Arc::new(record))
    }

    /// The job or task.
    pub fn id(&self) -> &JobId {
        &self.0.id
    }

    /// The key that the job was submitted with.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// The final state.
    pub fn state(&self) -> JobState {
        self.0.state
    }

    /// Whether the state is [`JobState::Completed`].
    pub fn is_success(&self) -> bool {
        self.0.state == JobState::Completed
    }

    /// The code that the program exited with. See [`JobRecord::exit_code`].
    pub fn exit_code(&self) -> Option<i32> {
        self.0.exit_code
    }

    /// The signal that the scheduler saw end the job.
    pub fn signal(&self) -> Option<i32> {
        self.0.signal
    }

    /// Why the job failed before its program started, if it did.
    ///
    /// ```
    /// use hpc_core::{StartFailure, prelude::*};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let job = Client::new(Local::new()).submit(JobSpec::new("true").workdir("/no/such/folder")).await?;
    /// assert_eq!(job.wait().await?.start_failure(), Some(StartFailure::Workdir));
    /// # Ok(()) }
    /// ```
    pub fn start_failure(&self) -> Option<StartFailure> {
        self.0.start_failure
    }

    /// Times, nodes, GPUs and the rest.
    pub fn record(&self) -> &JobRecord {
        &self.0
    }

    /// The status a shell would give: 0 for a success alone, else the code, 128 + the signal, or 1.
    pub fn shell_status(&self) -> u8 {
        let code = self.exit_code().or(self.signal().map(|signal| signal.saturating_add(128)));
        match code.and_then(|code| u8::try_from(code).ok()) {
            _ if self.is_success() => 0,
            Some(code @ 1..) => code,
            _ => 1,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state())?;
        if let Some(failure) = self.start_failure() {
            return write!(f, " ({failure})");
        }
        match (self.exit_code(), self.signal()) {
            (Some(code @ 1..), _) => write!(f, " (exit code {code})"),
            (_, Some(signal)) => write!(f, " (signal {signal})"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_stored_without_the_later_fields_opens() {
        let stored = r#"{"id":"7","state":"pending","attempt":0,"nodes":[],"gpus":[]}"#;
        let record: JobRecord = serde_json::from_str(stored).unwrap();
        assert_eq!(record, JobRecord::new(JobId::new(7), JobState::Pending));
    }
}
