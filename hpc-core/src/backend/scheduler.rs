//! The trait that a backend implements, with its requests and replies.

use std::{
    collections::BTreeSet,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;

use crate::{
    Family, IdSpelling, JobId, JobRecord, JobState, Node, Queue, Result, Rules, Signal, Submission,
    diagnosis::Finding, runner::CommandRunner,
};

/// A batch scheduler. Programs use it through a [`Client`](crate::Client).
///
/// A backend only translates. Each call is one attempt with a deadline, and never sleeps, retries or
/// polls. An empty list of ids makes no call. Dropping a future abandons the attempt, which may still
/// take effect.
#[cfg_attr(feature = "testing", mockall::automock)]
#[async_trait]
pub trait Scheduler: Send + Sync + 'static {
    /// What this cluster is and what it can do. Where its commands are not installed, the usual values,
    /// so that a preview still works.
    async fn capabilities(&self) -> Result<Capabilities>;

    /// What [`submit`](Self::submit) would send, without the values of variables.
    async fn preview(&self, submission: &Submission) -> Result<Preview>;

    /// Queues one job or one array.
    async fn submit(&self, submission: &Submission) -> Result<Accepted>;

    /// Jobs in the live queue, with those that ended lately, a record for each array task.
    async fn jobs(&self, query: &JobQuery) -> Result<Listing>;

    /// Jobs in the accounting records, oldest first where an id has several. A cluster that keeps none gives
    /// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported).
    async fn history(&self, query: &JobQuery) -> Result<Listing>;

    /// Acts on jobs, and gives a result for each id, in order.
    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>>;

    /// The cluster's nodes.
    async fn nodes(&self) -> Result<Vec<Node>>;

    /// The cluster's queues.
    async fn queues(&self) -> Result<Vec<Queue>>;
}

/// A scheduler that several clients share, or that is chosen at run time.
macro_rules! forward_scheduler {
    ($pointer:ident) => {
        #[async_trait]
        impl<S: Scheduler + ?Sized> Scheduler for $pointer<S> {
            async fn capabilities(&self) -> Result<Capabilities> {
                (**self).capabilities().await
            }

            async fn preview(&self, submission: &Submission) -> Result<Preview> {
                (**self).preview(submission).await
            }

            async fn submit(&self, submission: &Submission) -> Result<Accepted> {
                (**self).submit(submission).await
            }

            async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
                (**self).jobs(query).await
            }

            async fn history(&self, query: &JobQuery) -> Result<Listing> {
                (**self).history(query).await
            }

            async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
                (**self).control(request).await
            }

            async fn nodes(&self) -> Result<Vec<Node>> {
                (**self).nodes().await
            }

            async fn queues(&self) -> Result<Vec<Queue>> {
                (**self).queues().await
            }
        }
    };
}

forward_scheduler!(Arc);
forward_scheduler!(Box);

/// What a cluster is and what it can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// The kind of scheduler, which is that of the rules.
    pub family: Family,
    /// What that kind of scheduler can do, and how it is asked.
    pub rules: Arc<Rules>,
    /// Checks of its own, which [`Client::doctor`](crate::Client::doctor) adds to the usual ones.
    pub checks: Option<Arc<dyn Checks>>,
    /// How it writes job ids, if it has a way of its own.
    pub id_spelling: Option<Arc<dyn IdSpelling>>,
    /// The cluster's name.
    pub cluster: String,
    /// Whether the scheduler gave that name. If it is only the usual one, keys are refused.
    pub is_name_known: bool,
    /// Whether the name is only that of the way to it, such as a URL. Keys work, and a profile's name goes first.
    pub is_named_by_route: bool,
    /// What tells it from another cluster of the same name.
    pub address: ClusterAddress,
    /// The scheduler's version.
    pub version: Option<String>,
    /// Whom the scheduler takes the caller for, where that may not be the local user.
    pub user: Option<String>,
    /// Runs commands as the user whom the scheduler sees. With no `user`, the client asks it who that is.
    pub runner: Option<Arc<dyn CommandRunner>>,
    /// The most tasks in an array, where it can be read.
    pub max_array_tasks: Option<u32>,
    /// The longest script that it takes, where that can be read.
    pub max_script_bytes: Option<usize>,
    /// How long an ended job stays in the live queue, at least.
    pub keeps_ended_jobs: Duration,
    /// Whether a waiting task that is cancelled alone leaves no record, in the queue or in history.
    pub forgets_cancelled_tasks: bool,
    /// Whether the full records of thousands of jobs take far longer than their [states](JobQuery::state_only).
    pub has_slow_records: bool,
    /// Whether it answers a query for [`all_users`](JobQuery::all_users).
    pub lists_all_users: bool,
    /// How long the scheduler's own commands wait for an answer.
    pub message_timeout: Duration,
    /// Runs commands where the cluster's files are. `None` where this host has them.
    pub remote: Option<Arc<dyn CommandRunner>>,
    /// Whether jobs are sure to see the files that the client does, here or through `remote`.
    pub shares_files: bool,
    /// Whether the site has logs keep what earlier jobs wrote to them.
    pub appends_to_logs: bool,
    /// Whether the scheduler opens logs before the job script runs. The client then looks for each working directory.
    pub opens_logs: bool,
    /// Tells of each change, for a scheduler in this process. Such a one is polled with no load budget.
    pub changes: Option<tokio::sync::watch::Receiver<()>>,
    /// The logs of a fake cluster that keeps them in memory.
    #[cfg(feature = "testing")]
    pub(crate) fake_logs: Option<Arc<crate::testing::fake::MemoryLogs>>,
}

impl Capabilities {
    /// A cluster whose files this host has.
    pub fn new(rules: Rules, cluster: impl Into<String>) -> Self {
        Self {
            family: rules.family,
            rules: Arc::new(rules),
            checks: None,
            id_spelling: None,
            cluster: cluster.into(),
            is_name_known: true,
            is_named_by_route: false,
            address: ClusterAddress::default(),
            version: None,
            user: None,
            runner: None,
            max_array_tasks: None,
            max_script_bytes: None,
            keeps_ended_jobs: Duration::ZERO,
            forgets_cancelled_tasks: false,
            has_slow_records: false,
            lists_all_users: false,
            message_timeout: Duration::from_secs(10),
            remote: None,
            shares_files: true,
            appends_to_logs: false,
            opens_logs: false,
            changes: None,
            #[cfg(feature = "testing")]
            fake_logs: None,
        }
    }
}

/// A backend's own checks of its cluster's set-up.
#[async_trait]
pub trait Checks: fmt::Debug + Send + Sync + 'static {
    /// Runs them. A check that cannot be run is a finding too.
    async fn run(&self) -> Vec<Finding>;
}

/// Where a cluster's controller is. A backend fills in what it can read, and guesses nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ClusterAddress {
    /// The name of the primary controller's host, the same however the cluster is reached.
    pub host: Option<String>,
    /// The controller's port.
    pub port: Option<u16>,
    /// The server or remote host through which it is reached. One cluster can have several.
    pub route: Option<String>,
}

/// What would be sent for a job. `Display` shows the request and then the script.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Preview {
    /// The command line, or the HTTP request.
    pub request: String,
    /// The job script.
    pub script: String,
    /// Choices that were made for the caller, such as the card.
    pub notes: Vec<String>,
}

impl Preview {
    /// A preview with no notes.
    pub fn new(request: impl Into<String>, script: impl Into<String>) -> Self {
        Self { request: request.into(), script: script.into(), notes: Vec::new() }
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notes.iter().try_for_each(|note| writeln!(f, "# {note}"))?;
        write!(f, "{}\n{}", self.request, self.script)
    }
}

/// A scheduler's answer to a submission.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accepted {
    /// The job or array.
    pub id: JobId,
    /// What else the scheduler or the site said.
    pub notes: Vec<String>,
    /// Whether the job script runs the job. A job that goes without is only followed by polls.
    pub leaves_receipts: bool,
}

impl Accepted {
    /// An answer with no notes.
    pub fn new(id: JobId) -> Self {
        Self { id, notes: Vec::new(), leaves_receipts: true }
    }
}

/// Which jobs to list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobQuery {
    /// These jobs, whoever owns them, or with `None` all the caller's. An array's id means all its tasks.
    pub ids: Option<BTreeSet<JobId>>,
    /// Whether the id and state are enough, so that the lightest query will do. It may list a held job
    /// as pending.
    pub state_only: bool,
    /// Whether each job's owner, account, QOS and logs may be left out.
    pub skips_details: bool,
    /// Whether jobs that are pending or held may be left out. A backend leaves out all of them or none.
    pub skips_waiting: bool,
    /// Whether history gives a record for each attempt of a job, oldest first, and not only the last.
    ///
    /// An attempt that was stopped to be run again is preempted or a node failure, or else cancelled.
    pub every_attempt: bool,
    /// Whether the ids are known to be the caller's, which some schedulers answer more cheaply.
    pub own: bool,
    /// With no ids, whether it is for every user's jobs. All but those that wait for GPUs may then be left out.
    pub all_users: bool,
    /// No job of interest was submitted before this.
    pub since: Option<SystemTime>,
    /// With no ids, the cluster to ask, where it is not the default one.
    pub cluster: Option<String>,
    /// Jobs whose [`Tag`](crate::Tag) has another label may be left out.
    pub label: Option<String>,
}

impl JobQuery {
    /// These jobs, in full.
    pub fn ids<I: Into<JobId>>(ids: impl IntoIterator<Item = I>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), own: false, ..Self::mine() }
    }

    /// All the caller's jobs, in full.
    pub fn mine() -> Self {
        Self {
            ids: None,
            state_only: false,
            skips_details: false,
            skips_waiting: false,
            every_attempt: false,
            own: true,
            all_users: false,
            since: None,
            cluster: None,
            label: None,
        }
    }

    /// Settles for ids and states.
    pub fn state_only(self) -> Self {
        Self { state_only: true, ..self }
    }

    /// Leaves out jobs from before this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Whether it asks for no job at all.
    pub fn is_empty(&self) -> bool {
        self.ids.as_ref().is_some_and(BTreeSet::is_empty)
    }

    /// Whether it asks for this job or task.
    pub fn wants(&self, id: &JobId) -> bool {
        self.ids
            .as_ref()
            .is_none_or(|ids| ids.contains(id) || (id.index().is_some() && ids.contains(&id.whole())))
    }

    /// Whether it asks for this job, or for any task of it.
    pub fn wants_part_of(&self, id: &JobId) -> bool {
        let whole = id.whole();
        self.ids.as_ref().is_none_or(|ids| ids.range(&whole..).next().is_some_and(|next| whole.covers(next)))
    }
}

/// The answer to a [`JobQuery`]. A job that the scheduler does not know is simply absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The jobs.
    pub records: Vec<JobRecord>,
    /// More jobs, by id and state alone. Only a [`state_only`](JobQuery::state_only) query is answered so.
    pub brief: Vec<(JobId, JobState)>,
    /// Rows that could not be read. While there are any, absence proves nothing.
    pub unreadable: Vec<String>,
}

impl Listing {
    /// A listing of these jobs.
    pub fn new(records: impl IntoIterator<Item = JobRecord>) -> Self {
        Self { records: records.into_iter().collect(), ..Self::default() }
    }

    /// Every job's id and state, from `records` and `brief`.
    pub fn states(&self) -> impl Iterator<Item = (&JobId, JobState)> {
        self.records
            .iter()
            .map(|record| (&record.id, record.state))
            .chain(self.brief.iter().map(|(id, state)| (id, *state)))
    }

    /// Adds another listing to this one.
    pub fn append(&mut self, mut other: Self) {
        if *self == Self::default() {
            std::mem::swap(self, &mut other);
        }
        self.records.append(&mut other.records);
        self.brief.append(&mut other.brief);
        self.unreadable.append(&mut other.unreadable);
    }
}

/// Something to do to jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// End them, with a signal that can be caught and later one that cannot.
    Cancel,
    /// Send the program a signal.
    Signal(Signal),
    /// Keep them from starting.
    Hold,
    /// Undo a hold.
    Release,
    /// Stop them and queue them again, under the same id.
    Requeue,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancel => "cancel",
            Self::Signal(_) => "signal",
            Self::Hold => "hold",
            Self::Release => "release",
            Self::Requeue => "requeue",
        })
    }
}

/// An [`Action`] and the jobs it is for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Control {
    /// What to do.
    pub action: Action,
    /// The jobs. An array's id means all its tasks.
    pub ids: Vec<JobId>,
}

impl Control {
    /// This action on these jobs.
    pub fn new<I: Into<JobId>>(action: Action, ids: impl IntoIterator<Item = I>) -> Self {
        Self { action, ids: ids.into_iter().map(Into::into).collect() }
    }
}
