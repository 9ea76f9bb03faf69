//! Everything that is written once for all backends: polling, retries, packing and duplicate-safe submission.

mod budget;
mod calls;
mod control;
mod dependencies;
mod events;
mod evidence;
mod follower;
mod job;
mod logs;
mod lookup;
mod pack;
mod poll;
mod poller;
mod prepare;
mod preview;
mod room;
mod send;
mod site;
mod submit;
mod throttle;
mod twins;
mod watch;

use std::{fmt, sync::Arc};

pub use events::{Event, Events};
pub use follower::LogFollower;
pub use job::{Job, JobRef};
pub use logs::Log;

use crate::{Error, ErrorKind, JobSpec, Node, Profile, Queue, Result, Scheduler, state::receipt::RUN_DIGITS};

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
pub struct Client(Arc<Inner>);

struct Inner {
    calls: calls::Calls,
    profile: Profile,
    /// Stands for this client in tags, and names the folder of its receipts.
    run: String,
    site: tokio::sync::OnceCell<site::Site>,
    knowledge: prepare::Knowledge,
    watched: watch::Registry,
    poller: poller::Poller,
    subscribers: events::Subscribers,
    sending: send::Sending,
    throttle: throttle::Throttle,
}

impl Client {
    /// A client with the default settings, which suit an ordinary cluster.
    pub fn new(scheduler: impl Scheduler) -> Self {
        Self::with_profile(scheduler, Profile::default())
    }

    /// A client with a site's settings.
    pub fn with_profile(scheduler: impl Scheduler, profile: Profile) -> Self {
        Self::shared(Arc::new(scheduler), profile)
    }

    /// A client for a scheduler that is chosen at run time.
    pub fn shared(scheduler: Arc<dyn Scheduler>, profile: Profile) -> Self {
        Self(Arc::new(Inner {
            calls: calls::Calls(scheduler),
            run: uuid::Uuid::new_v4().simple().to_string()[..RUN_DIGITS].to_owned(),
            site: tokio::sync::OnceCell::new(),
            knowledge: prepare::Knowledge::default(),
            watched: watch::Registry::default(),
            poller: poller::Poller::default(),
            subscribers: events::Subscribers::default(),
            sending: send::Sending::default(),
            throttle: throttle::Throttle::new(&profile.limits),
            profile,
        }))
    }

    /// The backend, for single attempts with nothing added.
    pub fn scheduler(&self) -> &dyn Scheduler {
        &*self.0.calls.0
    }

    /// The settings in use.
    pub fn profile(&self) -> &Profile {
        &self.0.profile
    }

    /// The label on this client's jobs: the profile's, or `job`.
    pub fn label(&self) -> &str {
        self.0.profile.label.as_deref().unwrap_or("job")
    }

    /// Queues one job or array, once, whatever happens to the connection meanwhile.
    ///
    /// It waits while the site's quota is full. If the future is dropped, nothing more is sent, and a job
    /// that is already on its way can be found by [`labelled`](Self::labelled) or by its key.
    pub async fn submit(&self, spec: JobSpec) -> Result<Job> {
        only(self.submit_each([spec], false).await)
    }

    /// Queues many jobs, and gives a result for each, in order.
    ///
    /// Specs that differ only in arguments, variables, log paths and keys are packed into arrays. Each still
    /// has its own handle, logs and outcome. Dropping the future is as for [`submit`](Self::submit).
    pub async fn submit_all(&self, specs: impl IntoIterator<Item = JobSpec>) -> Vec<Result<Job>> {
        self.submit_each(specs, true).await
    }

    /// The cluster's nodes as they are now, with their GPUs.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        calls::briefly(|| self.0.calls.nodes()).await.map_err(|error| error.during("list the nodes"))
    }

    /// The cluster's queues.
    pub async fn queues(&self) -> Result<Vec<Queue>> {
        calls::briefly(|| self.0.calls.queues()).await.map_err(|error| error.during("list the queues"))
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
        f.debug_struct("Client")
            .field("label", &self.label())
            .field("run", &self.0.run)
            .finish_non_exhaustive()
    }
}
