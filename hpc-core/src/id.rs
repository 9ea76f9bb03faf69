use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use crate::{Error, ErrorKind, IdSpelling, Result, origin::Origin, text::serde_as_text};

/// A scheduler's name for a job (`41`), an array task (`41_3`), or either on a named cluster (`41;west`).
///
/// An array's id stands for all its tasks. Schedulers reuse ids, so do not store one alone.
///
/// The id of a [`Job`](crate::Job) also remembers which submission it came from, until it is written as text. A
/// client that is given one never takes another cluster's job, or a later one, for it. That plays no part in `==`.
///
/// That is the portable form, in which an id is parsed, serialized and told to its job. Where a scheduler has a spelling
/// of its own, such as `12[3].server`, `Display` may show that, and [`Client::parse_id`](crate::Client::parse_id) reads it.
///
/// ```
/// use hpc_core::JobId;
///
/// let task: JobId = "41_3;west".parse()?;
/// assert_eq!(task, JobId::new(41).task(3).on_cluster("west"));
/// assert!(task.whole().covers(&task));
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone)]
pub struct JobId {
    place: Option<Arc<Place>>,
    number: u64,
    index: Option<u32>,
    origin: Option<Arc<Origin>>,
}

/// What many ids share. It is behind one pointer, since a client holds several ids for each job.
#[derive(Debug, Default)]
pub(crate) struct Place {
    cluster: Option<Arc<str>>,
    spelling: Option<Arc<dyn IdSpelling>>,
}

impl Place {
    /// The default cluster, with its spelling.
    pub(crate) fn spelt(spelling: Arc<dyn IdSpelling>) -> Arc<Self> {
        Arc::new(Self { cluster: None, spelling: Some(spelling) })
    }
}

serde_as_text!(JobId, JobId::portable);

impl JobId {
    /// The job with this number.
    pub const fn new(number: u64) -> Self {
        Self { place: None, number, index: None, origin: None }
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
        Self { place: Some(Arc::new(Place { cluster: Some(cluster.into()), spelling: None })), ..self }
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
        self.place.as_ref()?.cluster.as_deref()
    }

    /// Whether `other` is this job, or one of its tasks.
    pub fn covers(&self, other: &Self) -> bool {
        self.number == other.number
            && self.cluster() == other.cluster()
            && (self.index.is_none() || self.index == other.index)
    }

    /// The id as `41`, `41_3` or `41_3;west`, however its scheduler writes it.
    pub fn portable(&self) -> String {
        let mut text = self.number.to_string();
        if let Some(index) = self.index {
            text += &format!("_{index}");
        }
        if let Some(cluster) = self.cluster() {
            text.extend([";", cluster]);
        }
        text
    }

    /// Has it shown as its cluster writes it. Another cluster's id stays portable.
    pub(crate) fn spell_as_in(&mut self, place: &Arc<Place>) {
        self.place.get_or_insert_with(|| place.clone());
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
        match self.place.as_ref().and_then(|place| place.spelling.as_ref()) {
            Some(spelling) => f.write_str(&spelling.write(self)),
            None => f.write_str(&self.portable()),
        }
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Reads the portable form.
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
        Some((job, cluster)) => (job, Some(is_name(cluster).then_some(cluster)?)),
        None => (text, None),
    };
    let (number, index) = match job.split_once('_') {
        Some((number, index)) => (number, Some(index.parse().ok()?)),
        None => (job, None),
    };
    let id = JobId { index, ..JobId::new(number.parse().ok().filter(|number| *number > 0)?) };
    Some(match cluster {
        Some(cluster) => id.on_cluster(cluster),
        None => id,
    })
}

impl From<&JobId> for JobId {
    fn from(id: &JobId) -> Self {
        id.clone()
    }
}
