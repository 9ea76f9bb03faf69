//! Slurm through slurmrestd.

mod control;
mod dependents;
mod http;
mod implied;
mod inventory;
mod keys;
mod listing;
mod server;
mod submit;
mod tasks;
mod token;
mod user;
mod variables;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use hpc_core::{
    Accepted, Action, Error, ErrorKind, JobId, Node, Preview, Queue, Result, Scheduler, Submission,
    backend::{Capabilities, Control, Feature, JobQuery, Listing, async_trait},
    runner::LocalRunner,
};
use reqwest::Method;
use tokio::sync::OnceCell;

pub use token::Token;

use self::server::Server;
use crate::breadth::Breadth;

/// Slurm through slurmrestd, API v0.0.38 to v0.0.45. The version is found by asking.
///
/// Jobs get the user's login environment on the cluster, never this machine's. They run in a directory with
/// the same path as the caller's unless the spec sets one.
///
/// ```
/// use hpc_slurm::prelude::*;
///
/// let slurm = SlurmRest::new("https://slurm.example.org:6820").token(Token::from_file("/run/secrets/slurm"));
/// let client = Client::new(slurm);
/// ```
#[derive(Clone, Debug)]
pub struct SlurmRest {
    url: String,
    token: Option<Token>,
    is_bearer: bool,
    user: Option<String>,
    ca_file: Option<PathBuf>,
    version: Option<u8>,
    deadline: Duration,
    learnt: Arc<Learnt>,
}

#[derive(Debug, Default)]
struct Learnt {
    transport: OnceCell<http::Transport>,
    server: OnceCell<Server>,
    serves_38: OnceCell<bool>,
    /// Set once the server has shown that it has no `/jobs/state`, which came with 23.11.5.
    lacks_states: AtomicBool,
    breadth: Breadth,
    caller: OnceCell<variables::Caller>,
    /// The arrays of started tasks, by the ids under which `/jobs/state` lists those.
    arrays: Mutex<HashMap<u64, u64>>,
    /// The arrays that have a task for which a job from this backend waits.
    awaited: Mutex<HashSet<u64>>,
}

impl SlurmRest {
    /// The server at `http://HOST:PORT`, `https://HOST` or `unix:PATH`.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            token: None,
            is_bearer: false,
            user: None,
            ca_file: None,
            version: None,
            deadline: Duration::from_secs(120),
            learnt: Arc::default(),
        }
    }

    /// The server in `SLURMRESTD_URL`, with the token in `SLURM_JWT`. A Unix socket may go without one.
    pub fn from_env() -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let unset = |name, hint| {
            Error::new(ErrorKind::Config, format!("{name} is not set"))
                .with_hint(hint)
                .during("use slurmrestd")
        };
        let slurm = Self::new(
            variable("SLURMRESTD_URL")
                .ok_or_else(|| unset("SLURMRESTD_URL", "set it to an address such as http://HOST:6820"))?,
        );
        match variable("SLURM_JWT") {
            Some(token) => Ok(slurm.token(Token::new(token))),
            None if http::socket_in(&slurm.url).is_some() => Ok(slurm),
            None => Err(unset("SLURM_JWT", "run `export $(scontrol token)` on the cluster")),
        }
    }

    fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        Self { learnt: Arc::default(), ..self }
    }

    /// Sets where tokens come from.
    pub fn token(self, token: Token) -> Self {
        self.changed(|slurm| slurm.token = Some(token))
    }

    /// Sends the token as `Authorization: Bearer`, as a proxy in front of slurmrestd may want.
    pub fn bearer(self, is_bearer: bool) -> Self {
        self.changed(|slurm| slurm.is_bearer = is_bearer)
    }

    /// Sets the user to act as. By default, the one that the token names.
    pub fn user(self, user: impl Into<String>) -> Self {
        self.changed(|slurm| slurm.user = Some(user.into()))
    }

    /// Trusts the certificates in this PEM file, and no others.
    #[cfg(feature = "tls")]
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        self.changed(|slurm| slurm.ca_file = Some(path.into()))
    }

    /// Uses v0.0.N, and not the newest version that is served.
    pub fn api_version(self, n: u8) -> Self {
        self.changed(|slurm| slurm.version = Some(n))
    }

    /// Sets how long a request may take. 2 minutes by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.changed(|slurm| slurm.deadline = deadline)
    }

    /// Sends a request to `/slurm/VERSION/PATH`, or `/slurmdb/VERSION/PATH` for a path that starts with `db/`.
    async fn call(&self, method: Method, path: &str, body: Option<String>) -> Result<http::Reply> {
        self.call_in(self.server().await?.version, method, path, body).await
    }

    async fn call_in(
        &self,
        version: u8,
        method: Method,
        path: &str,
        body: Option<String>,
    ) -> Result<http::Reply> {
        let (root, path) = path.strip_prefix("db/").map_or(("slurm", path), |path| ("slurmdb", path));
        self.request(method, &format!("/{root}/v0.0.{version}/{path}"), body).await
    }
}

fn refuse_other_clusters<'a>(mut ids: impl Iterator<Item = &'a JobId>) -> Result<()> {
    match ids.find_map(JobId::cluster) {
        Some(cluster) => Err(Error::new(
            ErrorKind::Invalid,
            format!("slurmrestd cannot reach another cluster, such as {cluster:?}"),
        )
        .with_hint("use that cluster's own server, and the id alone")),
        None => Ok(()),
    }
}

#[async_trait]
impl Scheduler for SlurmRest {
    async fn capabilities(&self) -> Result<Capabilities> {
        let server = self.server().await?;
        let mut rules = crate::Slurm::rules();
        if server.version < 45 {
            rules.features.remove(&Feature::RequeueAction);
            rules.alternatives = &[(
                Feature::RequeueAction,
                "it takes API v0.0.45; use Slurm's commands, or `scontrol requeue` inside the job",
            )];
        }
        // Before 23.11 the server does not tell the cluster's name.
        let mut capabilities =
            Capabilities::new(rules, crate::values::present(&server.cluster).unwrap_or(&self.url));
        (capabilities.version, capabilities.user) =
            (crate::values::owned(&server.release), self.caller().await?.name);
        capabilities.is_named_by_route = crate::values::present(&server.cluster).is_none();
        // Where neither the token nor the server names the user, it is the local one.
        capabilities.runner = Some(Arc::new(LocalRunner));
        capabilities.address.host.clone_from(&server.controller);
        // A URL with a user, a password or a query was refused before the ping.
        capabilities.address.route = Some(self.url.trim().trim_end_matches('/').to_owned());
        (capabilities.opens_logs, capabilities.forgets_cancelled_tasks) = (true, true);
        capabilities.lists_all_users = true;
        capabilities.has_slow_records = server.version >= 40;
        let is_here = |url: reqwest::Url| {
            url.scheme() == "unix" || matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
        };
        capabilities.shares_files = self.url.trim().parse().is_ok_and(is_here);
        Ok(capabilities)
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        let version = self.server().await?.version;
        let (job, script) = self.describe(submission, false).await?;
        Ok(Preview::new(format!("POST /slurm/v0.0.{version}/job/submit {job}"), script))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        self.send(submission).await
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        refuse_other_clusters(query.ids.iter().flatten())?;
        match &query.ids {
            _ if query.is_empty() => Ok(Listing::default()),
            Some(ids)
                if query.state_only
                    && let Some(listing) = self.states(query, ids).await? =>
            {
                Ok(listing)
            }
            _ => self.details(query).await,
        }
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        refuse_other_clusters(query.ids.iter().flatten())?;
        if query.is_empty() { Ok(Listing::default()) } else { self.accounted(query).await }
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        refuse_other_clusters(request.ids.iter())?;
        if request.ids.is_empty() {
            return Ok(Vec::new());
        }
        // A listing that fails must not keep anyone from cancelling.
        if request.action == Action::Cancel
            && let Ok(doomed) = self.doomed_without(&request.ids).await
            && !doomed.is_empty()
        {
            self.act(&Control::new(Action::Cancel, doomed)).await?;
        }
        self.act(request).await
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.read_nodes().await
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.read_queues().await
    }
}
