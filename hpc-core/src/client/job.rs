use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    Client, Events, JobRef, attempts, only,
    track::{Task, Tracked},
};
use crate::{Action, Error, JobId, JobQuery, JobRecord, JobState, Outcome, Result, Signal, Tag};

/// A job, an array or one task. Clones are cheap, and dropping one does nothing to the job.
///
/// An array has ended when all its tasks have. Its outcome is that of the first task that did not
/// complete, if there is one.
#[derive(Clone)]
pub struct Job {
    pub(crate) client: Client,
    pub(super) tracked: Tracked,
    /// The rank whose logs this handle reads.
    pub(super) rank: u32,
}

impl Job {
    pub(super) fn new(client: &Client, tracked: Tracked) -> Self {
        Self { client: client.clone(), tracked, rank: 0 }
    }

    /// The job itself, or an array's first task.
    pub(super) fn first(&self) -> &Task {
        &self.tracked.tasks[0]
    }

    /// The scheduler's id.
    pub fn id(&self) -> &JobId {
        &self.tracked.id
    }

    /// The key that it was submitted with.
    pub fn key(&self) -> Option<&str> {
        let key = self.first().key.as_deref();
        // The tasks of a packed array each have their own.
        key.filter(|_| self.tracked.tasks.last().is_some_and(|last| last.key.as_deref() == key))
    }

    /// The mark on its submission, which also has its [label](Tag::label). A job that was submitted some other way has none.
    pub fn tag(&self) -> Option<&Tag> {
        self.first().origin.tag.as_ref()
    }

    /// Whether this process queued it. A job that a key gives back from an earlier process is not new.
    pub fn is_new(&self) -> bool {
        self.first().origin.is_first_hand
    }

    /// Whether this is a whole array.
    pub fn is_array(&self) -> bool {
        *self.id() != self.first().id
    }

    /// A handle for each task of an array. For any other job, the job itself.
    pub fn tasks(&self) -> Vec<Self> {
        self.tracked.tasks.iter().map(|task| Self::new(&self.client, Tracked::of(task.clone()))).collect()
    }

    /// Choices that were made for the caller, and what the site said as it took the job.
    pub fn notes(&self) -> &[String] {
        &self.first().origin.notes
    }

    /// What finds this job again, from any process.
    pub fn reference(&self) -> JobRef {
        JobRef::of(&self.tracked)
    }

    /// The task whose state is the array's: a running one, else a waiting one, else one that went wrong.
    fn representative(&self) -> &Task {
        let rank = |task: &&Arc<Task>| match task.state() {
            JobState::Running => 0,
            state if !state.is_final() => 1,
            JobState::Completed => 3,
            _ => 2,
        };
        self.tracked.tasks.iter().min_by_key(rank).unwrap_or(&self.tracked.tasks[0])
    }

    /// The last known state. This asks nothing of the scheduler.
    pub fn state(&self) -> JobState {
        self.representative().state()
    }

    /// The last known record. This asks nothing of the scheduler.
    pub fn record(&self) -> Arc<JobRecord> {
        let mut record = self.representative().record();
        if self.is_array() {
            Arc::make_mut(&mut record).id = self.id().clone();
        }
        record
    }

    /// How it ended, if it is known to have.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(Outcome(self.record())).filter(|outcome| outcome.state().is_final())
    }

    /// Asks the scheduler now. A job that has ended gets its CPU time and peak memory from history.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(job.status().await?.state, JobState::Held);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn status(&self) -> Result<JobRecord> {
        let parts = &self.client.0;
        let refreshed = parts.tracker.refresh(&self.tracked.tasks).await;
        refreshed.map_err(|error| error.during(format!("look up job {}", self.id())))?;
        let record = Arc::unwrap_or_clone(self.record());
        if !record.state.is_final() || record.cpu_time.is_some() || self.is_array() {
            return Ok(record);
        }
        let history =
            parts.cluster.history(&JobQuery::ids([self.id()])).await.ok().flatten().unwrap_or_default();
        let subject = self.first().subject(Instant::now());
        Ok(match history.records.iter().rfind(|other| subject.may_have(other)) {
            Some(accounted) => record.or(accounted),
            None => record,
        })
    }

    /// A record of each attempt, oldest first, with its times and nodes. The state of an earlier one is why it ended:
    /// a timeout, preempted, a node failure, or cancelled if someone requeued it.
    ///
    /// With no accounting, they are known from the job's receipts, and the state is unknown where the job could not tell.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").stdout("/dev/null")).await?;
    /// job.wait().await?;
    /// assert_eq!(job.attempts().await?[0].state, JobState::Completed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a whole array, whose [tasks](Self::tasks) each have their own; or
    /// the scheduler's, if it cannot be asked.
    pub async fn attempts(&self) -> Result<Vec<JobRecord>> {
        let parts = &self.client.0;
        let attempts = async {
            if self.is_array() {
                return Err(Error::new(crate::ErrorKind::Invalid, "it is an array")
                    .with_hint("name one of its tasks"));
            }
            parts.tracker.refresh(&self.tracked.tasks).await?;
            attempts::of_task(&parts.cluster, self.first()).await
        };
        attempts.await.map_err(|error| error.during(format!("list the attempts of job {}", self.id())))
    }

    /// Waits until it has ended, through any outage. A job that failed is `Ok` too.
    ///
    /// Dropping the future does nothing to the job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let outcome = client.submit(JobSpec::new("false").stdout("/dev/null")).await?.wait().await?;
    /// assert_eq!((outcome.state(), outcome.exit_code()), (JobState::Failed, Some(1)));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If polls go on failing for a cause that will not pass, such as an expired token or replies that cannot be read, and
    /// if the client is shut down. The job is then still there, and can be waited for again.
    pub async fn wait(&self) -> Result<Outcome> {
        loop {
            for task in self.tracked.tasks.iter() {
                let waited = self.client.0.tracker.wait(task).await;
                waited.map_err(|error| error.during(format!("wait for job {}", self.id())))?;
            }
            // A task may have been requeued while a later one was waited for.
            if let Some(outcome) = self.outcome() {
                return Ok(outcome);
            }
        }
    }

    /// Its present state and then each change, task by task. The stream ends when the job has.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// let mut events = job.events();
    /// assert!(matches!(events.next().await, Some(Event::Changed(record)) if record.state == JobState::Held));
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        self.client.0.tracker.events_of(self.tracked.tasks.clone())
    }

    async fn control(&self, action: Action) -> Result<()> {
        only(self.client.0.tracker.control(action, &[&self.tracked]).await)
    }

    /// Ends it. Cancelling a job that has ended does nothing, and is no error.
    ///
    /// If the future is dropped, the scheduler may still act.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// job.cancel().await?;
    /// assert_eq!(job.wait().await?.state(), JobState::Cancelled);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Client::control`].
    pub async fn cancel(&self) -> Result<()> {
        self.control(Action::Cancel).await
    }

    /// Sends the running program a signal, once. In an array, each running task gets it.
    ///
    /// Where the program is a shell that does not trap the signal, the processes or `srun` tasks under it that do
    /// get it in its place. A job that is not running is refused at once, with [`Rejected`](crate::ErrorKind::Rejected).
    ///
    /// If the future is dropped, the scheduler may still act.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// // This job is held, so there is no program to signal.
    /// assert_eq!(job.signal(Signal::Usr1).await.unwrap_err().kind(), ErrorKind::Rejected);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Client::control`].
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.control(Action::Signal(signal)).await
    }

    /// Keeps it from starting.
    ///
    /// If the future is dropped, the scheduler may still act.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// let next = client.submit(JobSpec::new("true").after(&job)).await?;
    /// next.hold().await?;
    /// assert_eq!(next.status().await?.state, JobState::Held);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Client::control`].
    pub async fn hold(&self) -> Result<()> {
        self.control(Action::Hold).await
    }

    /// Undoes a hold.
    ///
    /// If the future is dropped, the scheduler may still act.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// job.release().await?;
    /// assert!(job.wait().await?.is_success());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Client::control`].
    pub async fn release(&self) -> Result<()> {
        self.control(Action::Release).await
    }

    /// Stops it and queues it again, as a new attempt of the same job.
    ///
    /// If the future is dropped, the scheduler may still act.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(hpc_core::testing::FakeCluster::new());
    /// let job = client.submit(JobSpec::new("train")).await?;
    /// tokio::time::sleep(std::time::Duration::from_secs(10)).await; // by now it runs
    /// job.requeue().await?;
    /// assert_eq!(job.wait().await?.record().attempt, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Client::control`].
    pub async fn requeue(&self) -> Result<()> {
        self.control(Action::Requeue).await
    }
}

impl From<&Job> for JobId {
    fn from(job: &Job) -> Self {
        job.id().clone()
    }
}

/// Handles are equal when they are for the same job.
impl PartialEq for Job {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && self.tag() == other.tag()
    }
}

impl Eq for Job {}

impl Hash for Job {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("id", self.id()).field("state", &self.state()).finish()
    }
}
