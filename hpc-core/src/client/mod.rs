//! Everything that is written once for all backends. docs/architecture.md follows a submission and a poll through it.
//!
//! Calls go one way: from [`Client`] to the [submitter](submit), to the [tracker](track), to [fate], to the
//! [cluster] and its store.

#![warn(clippy::missing_errors_doc)]

mod attempts;
mod background;
mod cluster;
mod fate;
mod find;
mod follower;
mod input;
mod job;
mod logs;
mod merged_logs;
mod reference;
mod select;
mod submissions;
mod submit;
mod track;

use std::{
    fmt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, StreamExt, stream};

use self::{
    background::Background,
    cluster::{Cluster, retry::briefly},
    submit::{Splitter, Submitter},
    track::{Tracked, Tracker},
};
pub use self::{
    follower::LogFollower,
    input::JobInput,
    job::Job,
    logs::Log,
    reference::JobRef,
    submissions::Submissions,
    track::{Event, Events},
};
use crate::{
    Action, Capabilities, Error, ErrorKind, Inventory, JobId, JobRecord, JobSpec, Node, Preview, Profile,
    Queue, Result, Scheduler, Tag,
    batch::Reading,
    diagnosis::{self, Finding},
};

/// Submits and follows jobs on one [`Scheduler`]. Clones share one poller.
///
/// Dropping a client or a [`Job`] never cancels work on a cluster. Use it inside a tokio runtime that has
/// time and I/O enabled.
///
/// ```
/// use hpc_core::prelude::*;
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// let client = Client::new(Local::new());
/// let specs = (0..3).map(|code| JobSpec::shell(format!("exit {code}")).stdout("/dev/null"));
/// for (code, job) in client.submit_all(specs).await.into_iter().enumerate() {
///     assert_eq!(job?.wait().await?.exit_code(), Some(code as i32));
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Parts>);

struct Parts {
    cluster: Arc<Cluster>,
    tracker: Arc<Tracker>,
    submitter: Arc<Submitter>,
    background: Background,
}

impl Client {
    /// A client with the default settings, which suit an ordinary cluster.
    pub fn new(scheduler: impl Scheduler) -> Self {
        Self::with_profile(scheduler, Profile::default())
    }

    /// A client with a site's settings.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::with_profile(Local::new(), Profile::default().label("run-7"));
    /// assert_eq!(client.label(), "run-7");
    /// # Ok(()) }
    /// ```
    pub fn with_profile(scheduler: impl Scheduler, profile: Profile) -> Self {
        Self::shared(Arc::new(scheduler), profile)
    }

    /// A client for a scheduler that is chosen at run time.
    pub fn shared(scheduler: Arc<dyn Scheduler>, profile: Profile) -> Self {
        let (cluster, background) = (Arc::new(Cluster::new(scheduler, profile)), Background::default());
        let tracker = Arc::new(Tracker::new(cluster.clone(), background.clone()));
        let submitter = Arc::new(Submitter::new(cluster.clone(), tracker.clone(), background.clone()));
        Self(Arc::new(Parts { cluster, tracker, submitter, background }))
    }

    /// The backend, for single attempts with nothing added.
    pub fn scheduler(&self) -> &dyn Scheduler {
        self.0.cluster.scheduler()
    }

    /// The settings in use.
    pub fn profile(&self) -> &Profile {
        self.0.cluster.profile()
    }

    /// The label on jobs whose specs have none: the profile's, or `job`.
    pub fn label(&self) -> &str {
        self.profile().label_or_default()
    }

    /// Queues one job or array, once, whatever happens to the connection meanwhile.
    ///
    /// It waits while the site's quota is full. If the future is dropped, nothing more is sent, and a job
    /// that is already on its way can be found by [`labelled`](Self::labelled) or by its key.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::shell("exit 3").stdout("/dev/null")).await?;
    /// assert_eq!(job.wait().await?.exit_code(), Some(3));
    ///
    /// let refusal = client.submit(JobSpec::new("train").gpus(GpuRequest::new(1))).await.unwrap_err();
    /// assert_eq!(refusal.kind(), ErrorKind::Unsatisfiable);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid), [`Unsupported`](ErrorKind::Unsupported) or
    /// [`Unsatisfiable`](ErrorKind::Unsatisfiable) for a job that could never run; [`KeyConflict`](ErrorKind::KeyConflict);
    /// [`Rejected`](ErrorKind::Rejected) if the scheduler refuses; and a [temporary](Error::is_temporary) error after five
    /// minutes of outage. Unless the error [may have applied](Error::may_have_applied), nothing was queued.
    pub async fn submit(&self, spec: JobSpec) -> Result<Job> {
        only(self.submit_all([spec]).await)
    }

    /// Queues many jobs, and gives a result for each, in order.
    ///
    /// Specs that differ only in arguments, variables, log paths and keys are packed into arrays. Each still
    /// has its own handle, logs and outcome. Dropping the future is as for [`submit`](Self::submit).
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let specs = ["0", "7"].map(|code| JobSpec::shell(format!("exit {code}")).stdout("/dev/null"));
    /// let second = client.submit_all(specs).await.remove(1)?;
    /// assert_eq!(second.wait().await?.exit_code(), Some(7));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`submit`](Self::submit). One that fails does not stop the others.
    pub async fn submit_all(&self, specs: impl IntoIterator<Item = JobSpec>) -> Vec<Result<Job>> {
        self.submit_in_order(specs).await.collect().await
    }

    /// As [`submit_all`](Self::submit_all), but gives each result once those before it have been given.
    ///
    /// Read the stream to its end. Dropping it is as dropping the future of [`submit`](Self::submit).
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// use futures_util::StreamExt;
    ///
    /// let specs = ["a", "b"].map(|key| JobSpec::new("true").stdout("/dev/null").key(key));
    /// let mut accepted = client.submit_in_order(specs).await;
    /// assert_eq!(accepted.next().await.unwrap()?.key(), Some("a"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`submit`](Self::submit).
    pub async fn submit_in_order<I: IntoIterator<Item = JobSpec>>(
        &self,
        specs: I,
    ) -> impl Stream<Item = Result<Job>> + Send + Unpin + use<I> {
        let mut splitter = Splitter::default();
        let mut items: Vec<_> = specs.into_iter().map(|spec| splitter.split(spec)).collect();
        self.0.submitter.refuse_changed_lists(&mut items).await;
        let count = items.len();
        Submissions::new(self.clone(), self.0.submitter.start(stream::iter(items))).in_order(count)
    }

    /// Queues specs as a stream gives them, and yields each job as it is accepted, with the spec's place in the stream.
    ///
    /// The specs that are ready together are packed as by [`submit_all`](Self::submit_all). While one queue is full,
    /// those for others go on. The work goes on whether or not the results are read, until they are dropped.
    ///
    /// ```
    /// use futures_util::stream;
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// let specs = (0..3).map(|code| JobSpec::shell(format!("exit {code}")).stdout("/dev/null"));
    /// let mut accepted = client.submit_stream(stream::iter(specs));
    /// while let Some((place, job)) = accepted.next().await {
    ///     assert_eq!(job?.wait().await?.exit_code(), Some(place as i32));
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`submit`](Self::submit).
    pub fn submit_stream(&self, specs: impl Stream<Item = JobSpec> + Send + 'static) -> Submissions {
        let mut splitter = Splitter::default();
        Submissions::new(self.clone(), self.0.submitter.start(specs.map(move |spec| splitter.split(spec))))
    }

    /// What [`submit`](Self::submit) would send. Nothing is queued or written.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let preview = client.preview(JobSpec::new("train").arg("--fast")).await?;
    /// assert!(preview.script.contains("train --fast"));
    /// assert!(client.list().await?.is_empty());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those with which [`submit`](Self::submit) refuses a job before it sends it.
    pub async fn preview(&self, spec: JobSpec) -> Result<Preview> {
        only(self.preview_all([spec]).await?.into_iter().map(Ok).collect())
    }

    /// What [`submit_all`](Self::submit_all) would send, a preview for each job or packed array.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let specs = (0..100).map(|seed| JobSpec::new("train").arg(seed.to_string()));
    /// assert_eq!(client.preview_all(specs).await?.len(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The first that [`preview`](Self::preview) would give.
    pub async fn preview_all(&self, specs: impl IntoIterator<Item = JobSpec>) -> Result<Vec<Preview>> {
        self.0.submitter.preview(specs).await
    }

    /// The job that a key stands for, if any. Nothing is queued.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").stdout("/dev/null").key("step-1")).await?;
    /// assert_eq!(client.job_for_key("step-1").await?, Some(job));
    /// assert!(client.forget_key("step-1").await?);
    /// assert_eq!(client.job_for_key("step-1").await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the keys cannot be read, or the key's submission got no reply and there is no telling what became of it.
    pub async fn job_for_key(&self, key: &str) -> Result<Option<Job>> {
        only(self.jobs_for_keys([key]).await)
    }

    /// [`job_for_key`](Self::job_for_key) for many keys, in one batch.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").hold(true).key("a")).await?;
    /// assert_eq!(client.jobs_for_keys(["a", "b"]).await, [Ok(Some(job)), Ok(None)]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`job_for_key`](Self::job_for_key).
    pub async fn jobs_for_keys<K: AsRef<str>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> Vec<Result<Option<Job>>> {
        let keys: Vec<Arc<str>> = keys.into_iter().map(|key| key.as_ref().into()).collect();
        let found = self
            .0
            .submitter
            .jobs_for_keys(keys.clone())
            .await
            .unwrap_or_else(|error| vec![Err(error); keys.len()]);
        let job = |(found, key): (Result<Option<Tracked>>, Arc<str>)| match found {
            Ok(job) => Ok(job.map(|job| self.published(job))),
            Err(error) => Err(error.during(format!("look up key {key:?}"))),
        };
        found.into_iter().zip(keys).map(job).collect()
    }

    /// Frees a key, so that it gives a new job the next time, and says whether it was in use. Its job is left alone.
    ///
    /// If the future is dropped, the key may still be freed. [`job_for_key`](Self::job_for_key) has an example.
    ///
    /// # Errors
    ///
    /// If the keys cannot be read or written.
    pub async fn forget_key(&self, key: &str) -> Result<bool> {
        let key = [key.into()];
        let forgotten =
            async { self.0.cluster.key_store().await?.keys(move |store| store.forget(&key)).await };
        Ok(forgotten.await.map_err(|error| error.during("forget a key"))? > 0)
    }

    /// Frees the keys of these specs, all or none, and gives how many were in use.
    ///
    /// If the future is dropped, they may still be freed.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let spec = JobSpec::new("true").hold(true).key("a");
    /// client.submit(spec.clone()).await?;
    /// assert_eq!(client.forget_keys_of([spec]).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If a spec is not valid, or the keys cannot be read or written.
    pub async fn forget_keys_of(&self, specs: impl IntoIterator<Item = JobSpec>) -> Result<usize> {
        self.0.submitter.forget_keys_of(specs).await.map_err(|error| error.during("forget keys"))
    }

    /// Asks about any jobs by id, ours or not, and gives a result for each, in order. An array's id gives
    /// a record for each task.
    ///
    /// It looks in the live queue, then in history, then in the state folder. A job that has just left the queue, and
    /// of whose end there is no word yet, is [`Unknown`](crate::JobState::Unknown). Nothing is followed.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// let records = client.status([job.id()]).await.remove(0)?;
    /// assert_eq!(records[0].state, JobState::Held);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) for an id of which there is no record, or the scheduler's.
    pub async fn status<I: Into<JobId>>(
        &self,
        ids: impl IntoIterator<Item = I>,
    ) -> Vec<Result<Vec<JobRecord>>> {
        let ids = self.spelt(ids);
        let found = self.0.tracker.identify(&ids).await.into_iter();
        let records = found.map(|tasks| Ok(tasks?.into_iter().map(find::record_of).collect()));
        let mut results: Vec<Result<Vec<JobRecord>>> = records
            .zip(&ids)
            .map(|(records, id)| records.map_err(|error: Error| error.during(format!("find job {id}"))))
            .collect();
        self.0.cluster.spell(results.iter_mut().flatten().flatten().map(|record| &mut record.id));
        self.describe(Vec::from_iter(results.iter_mut().flatten().flatten())).await;
        results
    }

    /// The caller's jobs in the live queue, with those that ended lately, in order of id.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(&client.list().await?[0].id, job.id());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn list(&self) -> Result<Vec<JobRecord>> {
        let mut records = find::list(&self.0.cluster).await?;
        self.describe(&mut records).await;
        Ok(records)
    }

    /// The caller's jobs that had not ended by this time, in order of id: those in history and in the live queue.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(hpc_core::testing::FakeCluster::new());
    /// let start = std::time::SystemTime::UNIX_EPOCH;
    /// client.submit(JobSpec::new("train")).await?;
    /// assert_eq!(client.history(start).await?.len(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) where the cluster keeps no history, or the scheduler's.
    pub async fn history(&self, since: SystemTime) -> Result<Vec<JobRecord>> {
        let found = find::history(&self.0.cluster, since).await;
        let mut records = found.map_err(|error| error.during("list past jobs"))?;
        self.describe(&mut records).await;
        Ok(records)
    }

    /// Follows whichever job has this id now, ours or not. To find a job after a restart, use
    /// [`attach`](Self::attach).
    ///
    /// Dropping the future does nothing to the job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(client.job(JobId::new(job.id().number())).await?, job);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`status`](Self::status).
    pub async fn job(&self, id: impl Into<JobId>) -> Result<Job> {
        only(self.jobs([id.into()]).await)
    }

    /// [`job`](Self::job) for many ids, in one batch.
    ///
    /// Dropping the future does nothing to the jobs.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// let found = client.jobs([job.id().clone(), JobId::new(999)]).await;
    /// assert!(found[0].is_ok() && found[1].is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`job`](Self::job).
    pub async fn jobs<I: Into<JobId>>(&self, ids: impl IntoIterator<Item = I>) -> Vec<Result<Job>> {
        let ids = self.spelt(ids);
        let found = self.0.tracker.attach_ids(&ids).await;
        let job = |(job, id): (Result<Tracked>, &JobId)| match job {
            Ok(job) => Ok(self.published(job)),
            Err(error) => Err(error.during(format!("find job {id}"))),
        };
        found.into_iter().zip(&ids).map(job).collect()
    }

    /// Follows a job again, from any process, also after it has left the queue.
    ///
    /// If another job has its id by now, that one is left alone.
    ///
    /// Dropping the future does nothing to the job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").stdout("/dev/null")).await?;
    /// let stored = serde_json::to_string(&job.reference())?;
    ///
    /// let again = client.attach(&serde_json::from_str(&stored)?).await?;
    /// assert!(again.wait().await?.is_success());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for a job of another cluster, or the scheduler's if it cannot be asked.
    pub async fn attach(&self, reference: &JobRef) -> Result<Job> {
        only(self.attach_all([reference]).await)
    }

    /// [`attach`](Self::attach) for many jobs, in one batch.
    ///
    /// Of more than 1,000 jobs, a [record](Job::record) may have only the state until [`Job::status`] asks for the rest.
    ///
    /// Dropping the future does nothing to the jobs.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(client.attach_all([&job.reference()]).await, [Ok(job)]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Each result is as that of [`attach`](Self::attach).
    pub async fn attach_all<'a>(&self, references: impl IntoIterator<Item = &'a JobRef>) -> Vec<Result<Job>> {
        let references: Vec<&JobRef> = references.into_iter().collect();
        let found = find::attach(&self.0, &references).await;
        let job = |(job, reference): (Result<Tracked>, &JobRef)| match job {
            Ok(job) => Ok(self.published(job)),
            Err(error) => Err(error.during(format!("attach to job {}", reference.id()))),
        };
        found.into_iter().zip(references).map(job).collect()
    }

    /// The caller's jobs that carry a label, a handle for each job or task: those in the live queue, and
    /// those that the state folder remembers.
    ///
    /// Dropping the future does nothing to the jobs.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").hold(true).label("run-7")).await?;
    /// assert_eq!(client.labelled("run-7").await?, [job]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, or [`Io`](ErrorKind::Io) if the state folder cannot be read.
    pub async fn labelled(&self, label: &str) -> Result<Vec<Job>> {
        let tasks = find::labelled(&self.0, label).await?;
        Ok(tasks.into_iter().map(|task| self.published(Tracked::of(task))).collect())
    }

    /// The job that a submission became, if it became one: in the live queue, in the last week's history,
    /// or by the state folder. The tag comes from [`Error::tag`].
    ///
    /// Dropping the future does nothing to the job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(client.find(job.tag().unwrap()).await?.as_ref(), Some(&job));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if there is still no telling what became of the submission.
    pub async fn find(&self, tag: &Tag) -> Result<Option<Job>> {
        let found = find::by_tag(&self.0, tag).await.map_err(|error| error.during(format!("find {tag}")))?;
        Ok(found.map(|job| self.published(job)))
    }

    /// A handle to a job that the caller has asked for, which the client's events tell of from now on.
    fn published(&self, job: Tracked) -> Job {
        self.0.tracker.publish(&job.tasks);
        Job::new(self, job)
    }

    /// Changes to every job that this client submits or attaches to, from now on. The stream ends only at a
    /// [`shutdown`](Self::shutdown).
    ///
    /// While it exists, jobs are followed even after their handles are dropped. An event may come before the job's
    /// handle does, and [`Event::key`] says which job it is about.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// let mut events = client.events();
    /// client.submit(JobSpec::new("true").stdout("/dev/null").key("step-1")).await?;
    /// while let Some(event) = events.next().await {
    ///     if let Event::Ended(outcome) = event {
    ///         assert_eq!((outcome.key(), outcome.is_success()), (Some("step-1"), true));
    ///         break;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        self.0.tracker.events()
    }

    /// Only those [`events`](Self::events) that say [what holds the client up](Event::cause_of_wait). It costs nothing for each job.
    pub fn notices(&self) -> Events {
        self.0.tracker.notices()
    }

    /// Polls all the jobs that this client follows, now, whatever the load budget says.
    ///
    /// States are kept up to date in the background, so few programs need this.
    ///
    /// Dropping the future changes no job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// client.refresh().await?;
    /// assert_eq!(job.state(), JobState::Held);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The poll's. No state is changed by a poll that fails.
    pub async fn refresh(&self) -> Result<()> {
        self.0.tracker.poll_now().await.map_err(|error| error.during("poll"))
    }

    /// Acts on any jobs by id, in one batch, and gives a result for each, in order.
    ///
    /// Cancelling a job that has ended is no error. If the future is dropped, some jobs may have been acted on.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(client.control(hpc_core::Action::Release, [job.id()]).await, [Ok(())]);
    /// assert!(job.wait().await?.is_success());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`AlreadyEnded`](ErrorKind::AlreadyEnded),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), [`Unsupported`](ErrorKind::Unsupported) for an action that the
    /// backend lacks, or the scheduler's.
    pub async fn control<I: Into<JobId>>(
        &self,
        action: Action,
        ids: impl IntoIterator<Item = I>,
    ) -> Vec<Result<()>> {
        let ids = self.spelt(ids);
        self.0.tracker.control_ids(action, &ids).await
    }

    /// Cancels jobs in one batch, and gives a result for each, in order. A job of another cluster is refused.
    ///
    /// If the future is dropped, some may have been cancelled.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// assert_eq!(client.cancel_all([&job]).await, [Ok(())]);
    /// assert_eq!(job.wait().await?.state(), JobState::Cancelled);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`control`](Self::control), for each job.
    pub async fn cancel_all<'a>(&self, jobs: impl IntoIterator<Item = &'a Job>) -> Vec<Result<()>> {
        let jobs: Vec<&Job> = jobs.into_iter().collect();
        if jobs.iter().all(|job| Arc::ptr_eq(&job.client.0, &self.0)) {
            let own: Vec<&Tracked> = jobs.iter().map(|job| &job.tracked).collect();
            return self.0.tracker.control(Action::Cancel, &own).await;
        }
        self.control(Action::Cancel, jobs).await
    }

    /// Cancels the caller's jobs that carry a label, whichever process submitted them, and gives their ids.
    ///
    /// If the future is dropped, some may have been cancelled.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").hold(true).label("run-7")).await?;
    /// assert_eq!(client.cancel_labelled("run-7").await?, [job.id().clone()]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The first that [`control`](Self::control) gives. The other jobs have still been cancelled.
    pub async fn cancel_labelled(&self, label: &str) -> Result<Vec<JobId>> {
        let jobs = find::open_with_label(&self.0, label).await?;
        let results = self.0.tracker.control(Action::Cancel, &jobs.iter().collect::<Vec<_>>()).await;
        results.into_iter().zip(jobs).map(|(result, job)| result.map(|()| job.id)).collect()
    }

    /// Stops this client and its clones, and returns once nothing of theirs runs in the background. No job is cancelled.
    ///
    /// Submissions that are on their way are seen through, and the others fail with [`ErrorKind::ShutDown`], as do
    /// waits. Streams of events end. If a submission was sent again where no fence stops the first, this waits for the
    /// five minutes in which a duplicate is looked for.
    ///
    /// If the future is dropped, the client still stops.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() {
    /// let client = Client::new(Local::new());
    /// client.shutdown().await;
    /// assert_eq!(client.submit(JobSpec::new("true")).await.unwrap_err().kind(), ErrorKind::ShutDown);
    /// # }
    /// ```
    pub async fn shutdown(&self) {
        self.0.background.shut_down().await;
        self.0.tracker.close_events();
    }

    #[cfg(feature = "testing")]
    pub(crate) fn kill(&self) {
        self.0.background.kill();
    }

    /// What the cluster is and what it can do. It is asked once.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// assert_eq!(client.capabilities().await?.family, hpc_core::Family::Local);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn capabilities(&self) -> Result<&Capabilities> {
        Ok(&self.0.cluster.site().await?.capabilities)
    }

    /// The folder on the cluster in which jobs leave their receipts, if they leave any.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// assert_eq!(client.receipts_folder().await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn receipts_folder(&self) -> Result<Option<&Path>> {
        Ok(self.0.cluster.site().await?.receipts.as_ref().map(|receipts| &*receipts.folder))
    }

    /// Applies arguments of this cluster's submit command to a spec, as an engine takes them from its user's settings.
    ///
    /// They are read as a script's directives are, and override the spec's fields. `hpc_slurm::batch::apply_arguments`
    /// and `hpc_lsf::batch::apply_arguments` have the details and examples, and need no client.
    ///
    /// Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for a mistake in an argument, and [`Unsupported`](ErrorKind::Unsupported) if
    /// there are any and the backend has no submit command.
    pub async fn apply_arguments<S: Into<String>>(
        &self,
        spec: JobSpec,
        arguments: impl IntoIterator<Item = S>,
    ) -> Result<Reading> {
        let arguments: Vec<String> = arguments.into_iter().map(Into::into).collect();
        if arguments.is_empty() {
            return Ok(spec.into());
        }
        let rules = &self.capabilities().await?.rules;
        let Some(apply) = rules.apply_arguments else {
            let error = Error::unsupported(
                "native",
                format!("{} has no submit command whose arguments it reads", rules.family),
            );
            return Err(
                error.with_hint("set the fields themselves; in a test, use `FakeCluster::standing_for`")
            );
        };
        apply(spec, &arguments)
    }

    /// The caller's ids as errors should show them.
    fn spelt<I: Into<JobId>>(&self, ids: impl IntoIterator<Item = I>) -> Vec<JobId> {
        let mut ids: Vec<JobId> = ids.into_iter().map(Into::into).collect();
        self.0.cluster.spell(&mut ids);
        ids
    }

    /// Reads an id that a person gave: in the portable form, such as `41_3`, or as this cluster's scheduler writes it.
    ///
    /// LSF counts an array's elements from 1, so there `41[4]` is task `41_3`.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// assert_eq!(client.parse_id("41_3").await?, JobId::new(41).task(3));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if it is neither, or the scheduler's if it had to be asked for its spelling.
    pub async fn parse_id(&self, text: &str) -> Result<JobId> {
        let error: Error = match text.parse() {
            Ok(mut id) => {
                self.0.cluster.spell([&mut id]);
                return Ok(id);
            }
            Err(error) => error,
        };
        let site = self.0.cluster.site().await?;
        let id = site.capabilities.id_spelling.as_ref().and_then(|spelling| spelling.read(text.trim()));
        let Some(mut id) = id.filter(|id| id.number() > 0) else {
            let mut example = JobId::new(41).task(3);
            site.spell(&mut example);
            let is_portable = example.to_string() == example.portable();
            return Err(if is_portable {
                error
            } else {
                error.with_hint(format!("here, task 3 of job 41 is {example}"))
            });
        };
        site.spell(&mut id);
        Ok(id)
    }

    /// The cluster's nodes as they are now, with their GPUs.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let nodes = Client::new(Local::new().pretend_gpus("a100", 2)).nodes().await?;
    /// assert_eq!(nodes[0].free(&nodes[0].gpus[0]), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let (nodes, queues) = tokio::join!(briefly(|| self.0.cluster.nodes()), self.0.cluster.queues());
        let mut nodes = nodes.map_err(|error| error.during("list the nodes"))?;
        crate::queue::mark_reserved(&mut nodes, &queues.unwrap_or_default());
        Ok(nodes)
    }

    /// The cluster's queues.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// use hpc_core::{Node, Queue, testing::FakeCluster};
    ///
    /// let cluster = FakeCluster::with([Node::new("n1", 8).queue("short")], [Queue::new("short")]);
    /// assert_eq!(Client::new(cluster).queues().await?[0].name, "short");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn queues(&self) -> Result<Vec<Queue>> {
        briefly(|| self.0.cluster.queues()).await.map_err(|error| error.during("list the queues"))
    }

    /// The cluster's totals as they are now, for [`Submission::resolve`](crate::Submission::resolve).
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(hpc_core::testing::FakeCluster::new());
    /// use hpc_core::Submission;
    ///
    /// let (rules, inventory) = (&client.capabilities().await?.rules, client.inventory().await?);
    /// let spec = JobSpec::new("train").gpus(GpuRequest::new(1).card("h100"));
    /// assert!(Submission::resolve(spec, rules, client.profile(), Some(&inventory)).is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn inventory(&self) -> Result<Arc<Inventory>> {
        briefly(|| self.0.cluster.surveyed(Duration::ZERO))
            .await
            .map_err(|error| error.during("list the nodes"))
    }

    /// Checks the scheduler and its GPUs and, given a spec, whether that would get a GPU. Nothing is submitted:
    /// [`probe`](Self::probe) does that.
    ///
    /// A check that cannot be made is a finding too. Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::{diagnosis::NoGpuCause, prelude::*};
    ///
    /// # #[tokio::main] async fn main() {
    /// let client = Client::new(Local::new().pretend_gpus("a100", 1));
    /// let findings = client.doctor(Some(&JobSpec::new("matlab"))).await;
    /// assert_eq!(findings.iter().find_map(|finding| finding.cause), Some(NoGpuCause::NotRequested));
    /// # }
    /// ```
    pub async fn doctor(&self, spec: Option<&JobSpec>) -> Vec<Finding> {
        diagnosis::doctor(self, spec).await
    }

    /// Runs a short job with a spec's resources, modules and set-up in place of its program, and says whether
    /// it saw its GPUs. A job that has not ended after `wait` is cancelled.
    ///
    /// If the future is dropped, the job is left to run.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// use std::time::Duration;
    /// use hpc_core::diagnosis::Severity;
    ///
    /// let finding = client.probe(&JobSpec::new("train").gpus(GpuRequest::new(1)), Duration::from_secs(60)).await;
    /// assert_eq!(finding.severity, Severity::Problem);
    /// # Ok(()) }
    /// ```
    pub async fn probe(&self, spec: &JobSpec, wait: Duration) -> Finding {
        diagnosis::probe(self, spec, wait).await
    }

    /// Runs a short job on each kind of node whose GPUs are not fully known, and remembers what they are.
    ///
    /// Once `stop` is ready, the jobs that are left are cancelled. If this future is dropped instead, they stay queued.
    ///
    /// ```
    /// use std::time::Duration;
    /// use hpc_core::{prelude::*, testing::FakeCluster};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(FakeCluster::new());
    /// client.probe_gpus(tokio::time::sleep(Duration::from_secs(300))).await?;
    /// assert!(client.list().await?.iter().all(|job| job.state.is_final()));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Config`](ErrorKind::Config) if the profile keeps jobs from telling what they see, or the scheduler's.
    pub async fn probe_gpus(&self, stop: impl Future<Output = ()>) -> Result<Vec<Finding>> {
        diagnosis::measure_gpus(self, stop).await
    }

    /// Drafts a site profile from the live cluster, as TOML. What could not be told is left as a comment to fill in.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(hpc_core::testing::FakeCluster::new());
    /// assert!(client.draft_profile().await?.parse::<Profile>().is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn draft_profile(&self) -> Result<String> {
        crate::profile::draft(self).await
    }
}

/// The result of a batch of one.
fn only<T>(results: Vec<Result<T>>) -> Result<T> {
    results
        .into_iter()
        .next()
        .unwrap_or_else(|| Err(Error::new(ErrorKind::Protocol, "the scheduler gave no result")))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("label", &self.label()).finish_non_exhaustive()
    }
}
