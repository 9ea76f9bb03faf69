use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, origin::Origin};

/// A scheduler's name for a job (`41`), an array task (`41_3`), or either on a named cluster (`41;west`).
///
/// An array's id stands for all its tasks. Schedulers reuse ids, so do not store one alone.
///
/// The id of a [`Job`](crate::Job) also remembers which submission it came from, until it is written as text. A
/// client that is given one never takes another cluster's job, or a later one, for it. That plays no part in `==`.
///
/// ```
/// use hpc_core::JobId;
///
/// let task: JobId = "41_3;west".parse()?;
/// assert_eq!(task, JobId::new(41).task(3).on_cluster("west"));
/// assert!(task.whole().covers(&task));
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobId {
    cluster: Option<Arc<str>>,
    number: u64,
    index: Option<u32>,
    origin: Option<Arc<Origin>>,
}

impl JobId {
    /// The job with this number.
    pub const fn new(number: u64) -> Self {
        Self { cluster: None, number, index: None, origin: None }
    }

    /// One task of this array.
    pub fn task(&self, index: u32) -> Self {
        Self { index: Some(index), ..self.clone() }
    }

    /// The array that this task belongs to, or the id itself.
    pub fn whole(&self) -> Self {
        Self { index: None, ..self.clone() }
    }

    /// The same id on a named cluster.
    pub fn on_cluster(self, cluster: impl Into<Arc<str>>) -> Self {
        Self { cluster: Some(cluster.into()), ..self }
    }

    /// The job's number, which the tasks of an array share.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The index of an array task.
    pub fn index(&self) -> Option<u32> {
        self.index
    }

    /// The cluster, where it is not the default one.
    pub fn cluster(&self) -> Option<&str> {
        self.cluster.as_deref()
    }

    /// Whether `other` is this job, or one of its tasks.
    pub fn covers(&self, other: &Self) -> bool {
        self.number == other.number
            && self.cluster == other.cluster
            && (self.index.is_none() || self.index == other.index)
    }

    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        self.origin.as_ref()
    }

    pub(crate) fn with_origin(self, origin: &Arc<Origin>) -> Self {
        Self { origin: Some(origin.clone()), ..self }
    }

    fn parts(&self) -> (Option<&str>, u64, Option<u32>) {
        (self.cluster(), self.number, self.index)
    }
}

impl PartialEq for JobId {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for JobId {}

impl PartialOrd for JobId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for JobId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.parts().cmp(&other.parts())
    }
}

impl Hash for JobId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        self.index.iter().try_for_each(|index| write!(f, "_{index}"))?;
        self.cluster.iter().try_for_each(|cluster| write!(f, ";{cluster}"))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Also reads LSF's `41[4]`. LSF counts elements from 1, so that is task `41_3`.
impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("{text:?} is not a job id"))
                .with_hint("an id looks like 41, 41_3 or 41;west, and is never 0")
        })
    }
}

fn parse(text: &str) -> Option<JobId> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    let (job, cluster) = match text.split_once(';') {
        Some((job, cluster)) => (job, Some(is_name(cluster).then(|| cluster.into())?)),
        None => (text, None),
    };
    let (number, index) = if let Some((number, index)) = job.split_once('_') {
        (number, Some(index.parse().ok()?))
    } else if let Some((number, element)) = job.split_once('[') {
        (number, Some(element.strip_suffix(']')?.parse::<u32>().ok()?.checked_sub(1)?))
    } else {
        (job, None)
    };
    Some(JobId { cluster, number: number.parse().ok().filter(|number| *number > 0)?, index, origin: None })
}

impl TryFrom<String> for JobId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}

impl From<&JobId> for JobId {
    fn from(id: &JobId) -> Self {
        id.clone()
    }
}
