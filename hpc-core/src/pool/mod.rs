//! Running many short tasks inside a few ordinary jobs. See [`Pool`].
//!
//! Clients and workers share nothing but a folder. The `ledger` reads it, `workers` keeps each `group` supplied with
//! jobs, and `worker.sh` is what those run.

mod batch;
mod group;
mod journal;
mod ledger;
mod progress;
mod settings;
mod workers;

use std::{
    collections::{BTreeSet, HashMap, hash_map},
    fmt, io,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::{OnceCell, watch},
    time::{Instant, sleep},
};

use self::{
    batch::Manifest,
    group::{Group, Needs},
    ledger::Ledger,
    settings::Settings,
    workers::{Obstacle, Occasion, Workers},
};
use crate::{
    Accepted, Client, Error, ErrorKind, JobId, JobRecord, Node, Preview, Queue, Result, Scheduler,
    Submission,
    backend::{Capabilities, Control, Feature, JobQuery, Listing, Reason, Rules, async_trait},
};

/// Above the ids of every scheduler, so that an id says whether it is a task's.
const FIRST_NUMBER: u64 = 10_000_000_001;
/// Each slot holds one batch's table in memory, and copies its page tables for each task.
const TASKS_A_BATCH: u32 = 1000;
/// How often the folder is read while tasks are followed: at the first rate after any news, and slowing to the second.
const LOOKS_EVERY: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

/// The name and the label of each worker's job.
const WORKER_NAME: &str = "pool-worker";
const WAITS_FOR_WORKER: &str = "WaitingForWorker";

/// Runs tasks inside a few ordinary jobs, its workers, so that a task costs milliseconds and not seconds.
///
/// A pool is a [`Scheduler`] on top of a cluster's [`Client`]. Each task has its own id, key, log, time limit, outcome and
/// cancel, from any process that shares the state folder, and the work goes on while none runs. A worker has the
/// resources that its tasks ask for, so tasks that ask for others get workers of their own.
///
/// ```
/// use hpc_core::{Pool, prelude::*};
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// # let cluster = Client::new(Local::new().cpus(2).pretend_gpus("a100", 2));
/// let pool = Pool::new(cluster, 2);
/// # let pool = pool.folder(folder.path());
/// let client = pool.into_client();
///
/// let task = |code| JobSpec::shell(format!("exit {code}")).gpus(GpuRequest::new(1)).stdout("/dev/null");
/// for (code, job) in client.submit_all((0..100).map(task)).await.into_iter().enumerate() {
///     assert_eq!(job?.wait().await?.exit_code(), Some(code as i32));
/// }
/// # Ok(()) }
/// ```
pub struct Pool {
    cluster: Client,
    most_workers: u32,
    slots: u32,
    worker_time_limit: Option<Duration>,
    folder: Option<PathBuf>,
    /// What its polls count as.
    polls: Occasion,
    open: OnceCell<Open>,
}

/// A pool whose folder is known.
struct Open {
    root: PathBuf,
    rules: Arc<Rules>,
    ledger: Arc<Mutex<Ledger>>,
    workers: tokio::sync::Mutex<HashMap<String, Workers>>,
    /// When tasks were last added or seen to move on, and how many entries each group's journals had.
    news: Arc<Mutex<(Instant, HashMap<String, u64>)>>,
    looks: watch::Receiver<()>,
}

/// Runs work on the pool's folder off the async runtime.
async fn in_folder<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| {
        Error::io("use the pool's folder", &error)
            .with_hint("it is in the state folder, under `runs`, which has to be writable")
    })
}

impl Pool {
    /// A pool with up to this many workers for each kind of task, which `cluster` submits and follows.
    pub fn new(cluster: Client, workers: u32) -> Self {
        Self {
            cluster,
            most_workers: workers,
            slots: 1,
            worker_time_limit: None,
            folder: None,
            polls: Occasion::Poll,
            open: OnceCell::new(),
        }
    }

    /// Has each worker run this many tasks at once, each on its own GPUs. It asks for as many times a task's resources.
    pub fn tasks_per_worker(self, tasks: u32) -> Self {
        Self { slots: tasks, ..self }
    }

    /// Sets the time limit of each worker's job.
    ///
    /// By default that is the queue's own for tasks with no limit, and otherwise that of four tasks or an hour.
    pub fn worker_time_limit(self, limit: Duration) -> Self {
        Self { worker_time_limit: Some(limit), ..self }
    }

    /// Sets the folder that this host shares with the nodes. By default it is beside the cluster's receipts.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Keeps this pool from replacing workers that have gone. Use it to look at tasks without spending an allocation.
    pub fn without_replacing_workers(self) -> Self {
        Self { polls: Occasion::Reading, ..self }
    }

    /// A client for the pool, with the profile of the cluster's, less its limits on the number and rate of jobs.
    pub fn into_client(self) -> Client {
        let mut profile = self.cluster.profile().clone();
        (profile.limits.max_queued, profile.limits.submits_per_second, profile.limits.max_array_tasks) =
            Default::default();
        Client::with_profile(self, profile)
    }

    /// Whether an id is that of a pool's task. No cluster's job has such a one.
    pub fn is_task(id: &JobId) -> bool {
        id.number() >= FIRST_NUMBER
    }

    /// Whether a cluster's job is a worker of a pool.
    pub fn is_worker(record: &JobRecord) -> bool {
        record.given_name() == Some(WORKER_NAME)
    }

    /// Whether any process has put a task in this pool's folder.
    pub async fn has_been_used(&self) -> bool {
        let Ok(root) = self.find_folder().await else { return false };
        in_folder(move || root.try_exists()).await.unwrap_or(false)
    }

    async fn find_folder(&self) -> Result<PathBuf> {
        let refuse = |cause: &str, hint: &str| {
            Err(Error::new(ErrorKind::Unsupported, cause).with_hint(hint).during("use a pool"))
        };
        let capabilities = self.cluster.capabilities().await?;
        if capabilities.remote.is_some() {
            return refuse("this host does not share the cluster's files", "run the program on a login node");
        }
        if let Some(folder) = &self.folder {
            return std::path::absolute(folder).map_err(|error| Error::io("find the pool's folder", &error));
        }
        let Some(receipts) = self.cluster.receipts_folder().await? else {
            return refuse(
                "there is no state folder for its tasks",
                "on a cluster, leave `keeps_state` and `receipts` on",
            );
        };
        let name = format!(
            "pool-{}@{}",
            capabilities.cluster,
            capabilities.address.host.as_deref().unwrap_or_default()
        );
        Ok(receipts.join(name.replace(|c: char| !c.is_ascii_alphanumeric() && !"@-".contains(c), "_")))
    }

    async fn open(&self) -> Result<&Open> {
        self.open
            .get_or_try_init(async || {
                for (field, count) in [("workers", self.most_workers), ("tasks_per_worker", self.slots)] {
                    if !(1..=10_000).contains(&count) {
                        return Err(
                            Error::invalid(field, format!("it is {count}")).with_hint("give 1 to 10000")
                        );
                    }
                }
                let root = self.find_folder().await?;
                let news = Arc::new(Mutex::new((Instant::now(), HashMap::new())));
                let (ticks, looks) = watch::channel(());
                tokio::spawn(tick(Arc::downgrade(&news), ticks));
                let rules = Arc::new(rules_over(&self.cluster.capabilities().await?.rules));
                Ok(Open {
                    ledger: Arc::new(Mutex::new(Ledger::new(root.clone()))),
                    root,
                    rules,
                    workers: Default::default(),
                    news,
                    looks,
                })
            })
            .await
    }

    fn settings(&self, open: &Open, submission: &Submission) -> Result<Settings> {
        Settings::new(
            &submission.spec().clone().workdir(submission.workdir()),
            &open.rules,
            self.slots,
            self.worker_time_limit,
        )
    }

    /// Reads a group's folder, puts back the tasks of dead workers, and sends as many as it needs for these more tasks.
    async fn tend(
        &self,
        open: &Open,
        name: &str,
        new: Option<(&Settings, usize)>,
        occasion: Occasion,
    ) -> Result<Option<Obstacle>> {
        let mut all = open.workers.lock().await;
        let (mut needs, settings) =
            open.on_group(name, |group| Ok((refreshed(group)?, group.settings.clone()))).await?;
        open.note_entries(name, needs.entries);
        if new.is_none() && needs.waiting_tasks == 0 && needs.holders.is_empty() {
            return Ok(None);
        }
        let workers = match all.entry(name.to_owned()) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => {
                place.insert(Workers::new(self.cluster.clone(), open.root.join(name), settings))
            }
        };
        match workers.look_up(&needs).await {
            // The tasks go on while the scheduler is away.
            Err(error) if new.is_none() && error.is_temporary() => return Ok(None),
            looked_up => looked_up?,
        }
        let dead = workers.dead(&needs);
        if !dead.is_empty() {
            needs = open
                .on_group(name, move |group| group.put_back_tasks_of(&dead).and_then(|()| group.needs()))
                .await?;
        }
        let Some((settings, tasks)) = new else { return workers.fill(&needs, occasion).await };
        // Only the submitter has the secrets.
        workers.settings = settings.clone();
        needs.workers = needs.workers.max(settings.workers_for(tasks).min(self.most_workers));
        workers.fill(&needs, occasion).await
    }

    async fn list(&self, query: &JobQuery, is_live: bool) -> Result<Listing> {
        let (open, query) = (self.open().await?, Arc::new(query.clone()));
        let mut listing = Listing::default();
        for name in open.groups_of(query.ids.clone()).await? {
            let mut waits_for = WAITS_FOR_WORKER.to_owned();
            match self.tend(open, &name, None, self.polls).await? {
                Some(Obstacle::Lasting(end)) => {
                    open.on_group(&name, move |group| end_open_batches(group, &end)).await?
                }
                Some(Obstacle::WrongProcess(names)) if query.state_only => return Err(stranded(&names)),
                Some(Obstacle::WrongProcess(names)) => waits_for = stranded(&names).cause_text().to_string(),
                Some(Obstacle::NoWorker) => {
                    waits_for = "no worker is left; waiting for a task sends one".into()
                }
                None => {}
            }
            let query = query.clone();
            listing.append(
                open.on_ledger(move |ledger| ledger.listing(&name, &query, is_live, &waits_for)).await?,
            );
        }
        Ok(listing)
    }

    /// Cancels the workers that still wait for a group with nothing left to do.
    async fn dismiss_waiting_workers(&self, open: &Open, name: &str) -> Result<()> {
        let all = open.workers.lock().await;
        let waiting = all.get(name).map(Workers::waiting).unwrap_or_default();
        let names: Vec<_> = waiting.iter().map(|(name, _)| *name).collect();
        let are_unneeded = open.on_group(name, move |group| {
            if names.is_empty() || refreshed(group)?.waiting_tasks > 0 {
                return Ok(false);
            }
            names
                .iter()
                .try_for_each(|name| std::fs::write(group.folder.join(format!("queue/left.{name}")), ""))?;
            Ok(true)
        });
        if !are_unneeded.await? {
            return Ok(());
        }
        self.cluster.cancel_all(waiting.iter().map(|(_, job)| job)).await;
        drop(all);
        // A task that was added meanwhile counted on those workers.
        self.tend(open, name, None, Occasion::Poll).await.map(drop)
    }
}

fn refreshed(group: &mut Group) -> io::Result<Needs> {
    group.refresh()?;
    group.needs()
}

fn end_open_batches(group: &mut Group, end: &progress::GivenEnd) -> io::Result<()> {
    for (number, _) in group.batches.iter().filter(|(_, batch)| !batch.is_finished) {
        group.end_batch(*number, end)?;
    }
    group.refresh()
}

fn stranded(variables: &[String]) -> Error {
    let cause =
        format!("no worker is left, and one from this process would have another {}", variables.join(", "));
    Error::new(ErrorKind::Config, cause)
        .with_hint("wait for the tasks with the variables that they were submitted with, or cancel them and submit them again")
}

/// What a pool over a cluster with these rules can do. The cluster's own client resolves each worker's resources.
fn rules_over(cluster: &Rules) -> Rules {
    use Feature::*;
    let of_workers = [
        Queue,
        Account,
        Qos,
        Reservation,
        CpusPerTask,
        Memory,
        Gpus,
        NodeFeatures,
        ExcludedNodes,
        Exclusive,
        Native,
    ];
    let own = [Nodes, Tasks, TasksPerNode, TimeLimit, Array, Requeue];
    let mut rules = Rules::new(
        cluster.family,
        of_workers.into_iter().filter(|feature| cluster.supports(*feature)).chain(own),
    );
    const WITHOUT: &str = "leave it out, or submit this job without the pool";
    rules.alternatives = &[
        (StartTime, WITHOUT),
        (TaskLauncher, WITHOUT),
        (Distributed, WITHOUT),
        (Dependencies, WITHOUT),
        (Hold, WITHOUT),
        (Attempts, WITHOUT),
        (Warning, WITHOUT),
        (SignalAction, "a pool's task can only be cancelled"),
    ];
    rules.reasons = &[(Reason::Resources, &[WAITS_FOR_WORKER])];
    (rules.default_log, rules.state, rules.role_of) = ("task-{id}.out", cluster.state, cluster.role_of);
    (rules.apply_arguments, rules.lists_whole_arrays, rules.passes_specs_on) =
        (cluster.apply_arguments, true, true);
    rules
}

/// Tells the client when to read the folder, for as long as the pool lives.
async fn tick(news: Weak<Mutex<(Instant, HashMap<String, u64>)>>, ticks: watch::Sender<()>) {
    let mut last_tick = Instant::now();
    while let Some(latest) = news.upgrade().map(|news| news.lock().unwrap_or_else(PoisonError::into_inner).0)
    {
        if last_tick.elapsed() >= (latest.elapsed() / 20).min(LOOKS_EVERY[1]) {
            ticks.send_replace(());
            last_tick = Instant::now();
        }
        sleep(LOOKS_EVERY[0]).await;
    }
}

impl Open {
    async fn on_ledger<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ledger) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let ledger = self.ledger.clone();
        in_folder(move || work(&mut ledger.lock().unwrap_or_else(PoisonError::into_inner))).await
    }

    async fn on_group<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Group) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let name = name.to_owned();
        self.on_ledger(move |ledger| work(ledger.group(&name)?)).await
    }

    async fn groups_of(&self, ids: Option<BTreeSet<JobId>>) -> Result<BTreeSet<String>> {
        self.on_ledger(move |ledger| ledger.groups_of(ids.as_ref())).await
    }

    fn note_entries(&self, group: &str, entries: u64) {
        let mut news = self.news.lock().unwrap_or_else(PoisonError::into_inner);
        if news.1.insert(group.to_owned(), entries) != Some(entries) {
            news.0 = Instant::now();
        }
    }
}

#[async_trait]
impl Scheduler for Pool {
    async fn capabilities(&self) -> Result<Capabilities> {
        let (open, of_cluster) = (self.open().await?, self.cluster.capabilities().await?);
        let mut capabilities =
            Capabilities::new((*open.rules).clone(), format!("pool-on-{}", of_cluster.cluster));
        capabilities.address.host.clone_from(&of_cluster.address.host);
        capabilities.address.route = Some(open.root.display().to_string());
        (capabilities.user, capabilities.runner) = (of_cluster.user.clone(), of_cluster.runner.clone());
        (capabilities.max_array_tasks, capabilities.changes) =
            (Some(TASKS_A_BATCH), Some(open.looks.clone()));
        (capabilities.keeps_ended_jobs, capabilities.message_timeout) =
            (Duration::from_secs(86_400), Duration::from_secs(1));
        Ok(capabilities)
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        let open = self.open().await?;
        let settings = self.settings(open, submission)?;
        let workers = Workers::new(self.cluster.clone(), open.root.join(settings.name()), settings.clone());
        let mut preview = self.cluster.preview(workers.spec(settings.time_limits()[0]).await?).await?;
        preview.notes.push(format!("this is a worker, of which there are up to {}", self.most_workers));
        Ok(preview)
    }

    /// The workers come first, so that nothing is queued if the cluster refuses them.
    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let open = self.open().await?;
        let settings = self.settings(open, submission)?;
        let name = settings.name();
        let (root, own_name, own_settings) = (open.root.clone(), name.clone(), settings.clone());
        open.on_ledger(move |ledger| {
            Group::create(&root, &own_name, &own_settings)?;
            ledger
                .clear_out()
                .inspect_err(|error| tracing::warn!(%error, "old tasks stay for now"))
                .or(Ok(()))
        })
        .await?;

        let manifest = Manifest::of(submission, &name, self.most_workers);
        let tasks = manifest.ids(0).len().min(manifest.throttle().map_or(usize::MAX, |limit| limit as usize));
        self.tend(open, &name, Some((&settings, tasks)), Occasion::Submission).await?;
        let (table, script) =
            (batch::table(submission, &manifest), submission.script_bytes().map(<[u8]>::to_vec));
        let number = open
            .on_ledger(move |ledger| {
                let number = ledger.take_number(&manifest)?;
                ledger.group(&manifest.group)?.add(number, &table, script.as_deref()).map(|()| number)
            })
            .await?;

        // A worker may have left just before the tasks came. If this fails, the next poll tries again.
        open.news.lock().unwrap_or_else(PoisonError::into_inner).0 = Instant::now();
        let _ = self.tend(open, &name, None, Occasion::Poll).await;
        Ok(Accepted::new(JobId::new(number)))
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        self.list(query, true).await
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        self.list(query, false).await
    }

    /// The rules allow no action but a cancel.
    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let open = self.open().await?;
        if request.action != crate::Action::Cancel {
            return Err(Error::new(ErrorKind::Unsupported, "a pool's task can only be cancelled"));
        }
        let names = open.groups_of(Some(request.ids.iter().cloned().collect())).await?;
        let (ids, own_names) = (request.ids.clone(), names.clone());
        let results = open
            .on_ledger(move |ledger| {
                for name in own_names {
                    ledger.group(&name)?.refresh()?;
                }
                ids.iter().map(|id| ledger.cancel(id)).collect()
            })
            .await?;
        for name in names {
            let _ = self.dismiss_waiting_workers(open, &name).await;
        }
        Ok(results)
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.cluster.nodes().await
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.cluster.queues().await
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("workers", &self.most_workers).finish_non_exhaustive()
    }
}
