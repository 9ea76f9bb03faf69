use std::{
    fmt,
    hash::{Hash, Hasher},
    pin::pin,
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{Client, Events, calls::briefly, only, poll::Depth, watch::Watch};
use crate::{
    Action, Array, JobId, JobQuery, JobRecord, JobState, Outcome, Result, Signal, Streams, Tag,
    format::Format,
};

/// A job, an array or one task. Clones are cheap, and dropping one does nothing to the job.
///
/// An array has ended when all its tasks have. Its outcome is that of the first task that did not
/// complete, if there is one.
#[derive(Clone)]
pub struct Job {
    pub(super) client: Client,
    pub(super) id: JobId,
    /// Never empty.
    pub(super) watches: Arc<[Arc<Watch>]>,
}

/// A job's identity in a form that can be stored, for [`Client::attach`].
///
/// It holds the cluster, the tag and the time of submission, so it never matches a later job with the same id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRef {
    format: Format,
    pub(super) cluster: String,
    pub(super) id: JobId,
    pub(super) array: Option<Array>,
    pub(super) tag: Option<Tag>,
    pub(super) submitted: Option<SystemTime>,
    pub(super) streams: Option<Arc<Streams>>,
}

impl JobRef {
    /// The job's id.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }
}

impl Job {
    pub(super) fn new(client: &Client, id: JobId, watches: impl Into<Arc<[Arc<Watch>]>>) -> Self {
        Self { client: client.clone(), id, watches: watches.into() }
    }

    /// The scheduler's id.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// Whether this is a whole array.
    pub fn is_array(&self) -> bool {
        self.id != self.watches[0].id
    }

    /// A handle for each task of an array. For any other job, the job itself.
    pub fn tasks(&self) -> Vec<Self> {
        self.watches.iter().map(|watch| Self::new(&self.client, watch.id.clone(), [watch.clone()])).collect()
    }

    /// Choices that were made for the caller, and what the site said as it took the job.
    pub fn notes(&self) -> &[String] {
        &self.watches[0].origin.notes
    }

    /// What finds this job again, from any process.
    pub fn reference(&self) -> JobRef {
        let first = &self.watches[0];
        JobRef {
            format: Format,
            cluster: first.origin.cluster.to_string(),
            id: self.id.clone(),
            array: self
                .is_array()
                .then(|| Array::of(self.watches.iter().filter_map(|watch| watch.id.index()))),
            tag: first.origin.tag.clone(),
            submitted: first
                .status()
                .record
                .as_ref()
                .and_then(|record| record.submitted)
                .or(first.origin.submitted),
            streams: first.streams.clone(),
        }
    }

    /// The task that speaks for an array: a running one, else a waiting one, else one that went wrong.
    fn speaker(&self) -> &Watch {
        let rank = |watch: &&Arc<Watch>| match watch.state() {
            JobState::Running => 0,
            state if !state.is_final() => 1,
            JobState::Completed => 3,
            _ => 2,
        };
        self.watches.iter().min_by_key(rank).unwrap_or(&self.watches[0])
    }

    /// The last known state. This asks nothing of the scheduler.
    pub fn state(&self) -> JobState {
        self.speaker().state()
    }

    /// The last known record. This asks nothing of the scheduler.
    pub fn record(&self) -> Arc<JobRecord> {
        let mut record = self.speaker().record();
        if self.is_array() {
            Arc::make_mut(&mut record).id = self.id.clone();
        }
        record
    }

    /// How it ended, if it is known to have.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(Outcome(self.record())).filter(|outcome| outcome.state().is_final())
    }

    /// Asks the scheduler now. A job that has ended gets its CPU time and peak memory from history.
    pub async fn status(&self) -> Result<JobRecord> {
        let client = &self.client;
        let open: Vec<_> = self.watches.iter().filter(|watch| !watch.state().is_final()).cloned().collect();
        let site = client.site().await?;
        briefly(|| client.poll(site, &open, Depth::Full))
            .await
            .map_err(|error| error.during(format!("look up job {}", self.id)))?;
        let record = Arc::unwrap_or_clone(self.record());
        if !record.state.is_final() || record.cpu_time.is_some() || self.is_array() {
            return Ok(record);
        }
        let history =
            client.0.calls.history(&JobQuery::ids([&self.id])).await.ok().flatten().unwrap_or_default();
        let accounted = history.records.iter().rfind(|other| self.watches[0].is(other, false));
        Ok(accounted.into_iter().fold(record, JobRecord::or))
    }

    /// Waits until it has ended, through any outage. A job that failed is `Ok` too.
    ///
    /// The error is for polls that go on failing for a cause that will not pass, such as an expired token.
    /// The job is then still there, and can be waited for again. Dropping the future does nothing to it.
    pub async fn wait(&self) -> Result<Outcome> {
        let mut failures = self.client.0.poller.failure.subscribe();
        loop {
            for watch in self.watches.iter() {
                loop {
                    let changed = pin!(watch.changed.notified());
                    if watch.state().is_final() {
                        break;
                    }
                    self.client.ensure_polling();
                    tokio::select! {
                        () = changed => {}
                        _ = failures.changed() => if let Some(error) = failures.borrow().clone() {
                            return Err(error.during(format!("wait for job {}", self.id)));
                        }
                    }
                }
            }
            // A task may have been requeued while a later one was waited for.
            if let Some(outcome) = self.outcome() {
                return Ok(outcome);
            }
        }
    }

    /// Its present state and then each change, task by task. The stream ends when the job has.
    pub fn events(&self) -> Events {
        self.client.events_of(self.watches.clone())
    }

    async fn control(&self, action: Action) -> Result<()> {
        only(self.client.control_jobs(action, [self]).await)
    }

    /// Ends it. Cancelling a job that has ended does nothing, and is no error.
    pub async fn cancel(&self) -> Result<()> {
        self.control(Action::Cancel).await
    }

    /// Sends the running program a signal, once. In an array, each running task gets it.
    ///
    /// Where the program is a shell that does not trap the signal, the processes or `srun` tasks under it that do
    /// get it in its place. A job that is not running is refused at once, with [`Rejected`](crate::ErrorKind::Rejected).
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.control(Action::Signal(signal)).await
    }

    /// Keeps it from starting.
    pub async fn hold(&self) -> Result<()> {
        self.control(Action::Hold).await
    }

    /// Undoes a hold.
    pub async fn release(&self) -> Result<()> {
        self.control(Action::Release).await
    }

    /// Stops it and queues it again, as a new attempt of the same job.
    pub async fn requeue(&self) -> Result<()> {
        self.control(Action::Requeue).await
    }
}

impl From<&Job> for JobId {
    fn from(job: &Job) -> Self {
        job.id.clone()
    }
}

/// Handles are equal when they are for the same job.
impl PartialEq for Job {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.watches[0].origin.tag == other.watches[0].origin.tag
    }
}

impl Eq for Job {}

impl Hash for Job {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("id", &self.id).field("state", &self.state()).finish()
    }
}
