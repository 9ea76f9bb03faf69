use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, Family, JobId, JobState, Memory, Result, Signal, origin::Origin, units::parse_duration};

/// What a job runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Program {
    /// A program, by path or found on the job's `PATH`. No shell reads its arguments.
    Command(String),
    /// The text of a script, run by its `#!` line or else by bash.
    Script(String),
}

/// Host memory, and what it is counted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostMemory {
    /// For each node.
    PerNode(Memory),
    /// For each task.
    PerTask(Memory),
    /// For each CPU.
    PerCpu(Memory),
    /// For each GPU.
    PerGpu(Memory),
}

impl HostMemory {
    /// The amount, whatever it is counted for.
    pub fn size(self) -> Memory {
        let (Self::PerNode(size) | Self::PerTask(size) | Self::PerCpu(size) | Self::PerGpu(size)) = self;
        size
    }
}

/// How a job's tasks are started. Without a launcher the program runs once, on the first node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Launcher {
    /// A copy for each task: by `srun` on Slurm, by `blaunch` on LSF, and as plain processes locally.
    Srun,
    /// `mpirun`, told the number of tasks.
    Mpirun,
    /// These words, put before the program.
    Command(Vec<String>),
}

/// What must happen to another job before this one starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// It completed.
    Succeeded,
    /// It ended in any other way.
    Failed,
    /// It ended, in whatever way.
    Ended,
    /// It started or ended.
    Started,
}

impl Condition {
    /// Whether jobs in these states, the tasks of one array or a single job, meet the condition.
    /// `None` while that is still open.
    pub(crate) fn is_met(self, states: impl IntoIterator<Item = JobState>) -> Option<bool> {
        let (mut all_started, mut all_ended, mut any_failed) = (true, true, false);
        for state in states {
            all_started &= !matches!(state, JobState::Pending | JobState::Held);
            all_ended &= state.is_final();
            any_failed |= state.is_final() && state != JobState::Completed;
        }
        match self {
            Self::Succeeded if any_failed => Some(false),
            Self::Succeeded | Self::Ended => all_ended.then_some(true),
            Self::Failed => all_ended.then_some(any_failed),
            Self::Started => all_started.then_some(true),
        }
    }
}

/// A job to wait for. When the condition can no longer be met, the waiting job is cancelled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "StoredDependency", into = "StoredDependency")]
#[non_exhaustive]
pub struct Dependency {
    /// The other job. An array's id means all its tasks.
    pub job: JobId,
    /// What must happen to it.
    pub condition: Condition,
    pub(crate) is_on_array: bool,
}

/// An id is stored as its text, which may mean another job by the time that it is read.
#[derive(Serialize, Deserialize)]
struct StoredDependency {
    job: JobId,
    condition: Condition,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    origin: Option<Arc<Origin>>,
}

impl From<Dependency> for StoredDependency {
    fn from(Dependency { job, condition, .. }: Dependency) -> Self {
        Self { origin: job.origin().cloned(), job, condition }
    }
}

impl From<StoredDependency> for Dependency {
    fn from(StoredDependency { mut job, condition, origin }: StoredDependency) -> Self {
        if let Some(origin) = origin {
            job = job.with_origin(&origin);
        }
        Self { job, condition, is_on_array: false }
    }
}

impl Dependency {
    /// In a [`Submission`](crate::Submission), whether the other job was found to be a whole array.
    pub fn is_on_array(&self) -> bool {
        self.is_on_array
    }
}

/// A signal that the program gets before its time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Warning {
    /// The signal.
    pub signal: Signal,
    /// How long before. Schedulers may send it up to a minute earlier.
    pub before: Duration,
}

/// Reads `SIGNAL@TIME`, such as `USR1@5m`.
impl std::str::FromStr for Warning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (signal, time) = text.split_once('@').ok_or_else(|| {
            Error::invalid("warning", format!("{text:?} has no time"))
                .with_hint("write SIGNAL@TIME, such as USR1@5m")
        })?;
        Ok(Self { signal: signal.parse()?, before: parse_duration(time)? })
    }
}

/// An option of one kind of scheduler that has no typed field.
///
/// It is refused where it clashes with a field that is set, and by every other kind of scheduler.
///
/// ```
/// use hpc_core::{JobSpec, Native};
///
/// let spec = JobSpec::new("hostname").native(Native::slurm("--mail-type").value("END"));
/// assert_eq!(spec.native[0].to_string(), "--mail-type");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Native {
    /// Whose option it is.
    pub family: Family,
    /// Its name, with the dashes.
    pub name: String,
    /// Its value.
    pub value: Option<String>,
    /// The line of the batch script that it was read from, or 0 for a profile or a variable such as `SBATCH_GRES`.
    /// Such an option gives way to a field that is set.
    pub line: Option<u32>,
}

impl Native {
    /// An option of any kind of scheduler, by its name with the dashes.
    pub fn new(family: Family, name: impl Into<String>) -> Self {
        Self { family, name: name.into(), value: None, line: None }
    }

    /// An option with its value, as a person writes it for this kind of scheduler.
    pub(crate) fn of(family: Family, text: &str) -> Self {
        let (name, value) =
            text.split_once([' ', '=']).map_or((text, None), |(name, value)| (name, Some(value.trim())));
        let unquoted = |value: &str| {
            let inner =
                ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
            inner.unwrap_or(value).to_owned()
        };
        Self { family, name: name.to_owned(), value: value.map(unquoted), line: None }
    }

    /// Gives the option a value.
    pub fn value(self, value: impl Into<String>) -> Self {
        Self { value: Some(value.into()), ..self }
    }
}

/// The name, and the line where it has one.
impl fmt::Display for Native {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        match self.line {
            Some(0) => f.write_str(" (from a variable or the profile)"),
            Some(line) => write!(f, " (line {line})"),
            None => Ok(()),
        }
    }
}
