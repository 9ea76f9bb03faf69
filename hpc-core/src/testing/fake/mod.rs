//! A cluster in memory. This file sets one up, and `scheduler.rs` answers the client's calls.

mod fault;
mod logs;
mod model;
mod node;
mod run;
mod scheduler;
mod scripted;

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use tokio::time::sleep;

pub(crate) use self::logs::MemoryLogs;
pub use self::{fault::Fault, model::Model, run::Run};
use self::{logs::Logs, node::WithReceipts, scripted::Scripted};
use crate::{
    Action, JobId, JobQuery, JobRecord, JobSpec, JobState, Memory, Node, NodeGpus, NodeState, Queue,
    StateKeeping,
    inprocess::{Engine, Executor, Policy, process::Processes},
    lock,
};

/// A cluster in memory, which schedules by capacity on tokio's clock. Clones are the same cluster.
///
/// Pause the clock, and days pass at once. Unless it is scripted otherwise, a job completes after a minute.
///
/// It behaves as Slurm does: time limits are rounded up to a minute, a requeued job waits 2 minutes, and a job fails if
/// its working directory is missing. It takes any scheduler's native options, which have no effect until it
/// [stands for](Self::standing_for) that scheduler.
///
/// ```
/// use hpc_core::prelude::*;
/// use hpc_core::testing::{FakeCluster, Run};
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
/// let hours = |hours: u64| Duration::from_secs(hours * 3600);
/// let cluster = FakeCluster::new();
/// cluster.on("train", [Run::preempted(hours(5)), Run::completes(hours(24))]);
///
/// let spec = JobSpec::new("python").name("train").gpus(GpuRequest::new(1));
/// let outcome = Client::new(cluster.clone()).submit(spec).await?.wait().await?;
/// assert!(outcome.is_success());
/// assert_eq!(outcome.record().attempt, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct FakeCluster {
    engine: Arc<Engine>,
    /// `None` where programs really run.
    scripted: Option<Arc<Scripted>>,
    model: Arc<Model>,
    conditions: Arc<Mutex<Conditions>>,
}

/// A call that a [`FakeCluster`] received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// The question of what the cluster is and can do.
    Capabilities,
    /// A submission.
    Submit,
    /// For states alone.
    States,
    /// For full records from the live queue.
    Jobs,
    /// For history.
    History,
    /// An action on this many ids.
    Control(Action, usize),
    /// For the nodes.
    Nodes,
    /// For the queues.
    Queues,
}

#[derive(Default)]
struct Conditions {
    /// Tells this cluster from every other fake.
    host: String,
    name: String,
    last_number: u64,
    keeps_ended_jobs: Duration,
    has_no_accounting: bool,
    drops_comments: bool,
    shares_no_files: bool,
    quota: Option<usize>,
    max_array_tasks: Option<usize>,
    random: Option<(fastrand::Rng, f64)>,
    next_submissions: VecDeque<Fault>,
    down_until: Option<SystemTime>,
    accounting_down_until: Option<SystemTime>,
    full_until: Option<SystemTime>,
    lag: Duration,
    purged_until: Option<SystemTime>,
    reused: BTreeSet<JobId>,
    strangers_touched: Vec<JobId>,
    calls: Vec<Call>,
    faults: Vec<Fault>,
}

impl Default for FakeCluster {
    fn default() -> Self {
        Self::new()
    }
}

impl FakeCluster {
    /// Four nodes, each with 64 CPUs, 512 GiB and four A100s of 80 GiB, in queues `cpu` (the default) and `gpu`.
    pub fn new() -> Self {
        let gpus = NodeGpus::new("a100", 4).memory(Memory::gib(80));
        let node = |number| {
            Node::new(format!("node{number}"), 64)
                .memory(Memory::gib(512))
                .gpus(gpus.clone())
                .queue("cpu")
                .queue("gpu")
        };
        Self::with((1..=4).map(node), [Queue::new("cpu").default_queue(), Queue::new("gpu")])
    }

    /// A cluster of these nodes and queues. A node that names no queue is in all, and with no queues any
    /// name will do.
    pub fn with(nodes: impl IntoIterator<Item = Node>, queues: impl IntoIterator<Item = Queue>) -> Self {
        let scripted = Arc::<Scripted>::default();
        let executor: Arc<dyn Executor> = Arc::new(WithReceipts(scripted.clone()));
        let conditions = Conditions {
            host: uuid::Uuid::new_v4().to_string(),
            name: "fake".into(),
            keeps_ended_jobs: Duration::from_secs(300),
            ..Conditions::default()
        };
        let cluster = Self {
            engine: Engine::new(nodes.into_iter().collect(), queues.into_iter().collect(), executor, true),
            scripted: Some(scripted),
            model: Arc::new(Model::new(super::rules())),
            conditions: Arc::new(Mutex::new(conditions)),
        };
        cluster.with_policy()
    }

    /// Stands for one kind of scheduler, such as `Slurm::model()` or `Lsf::model()`.
    ///
    /// GPUs are then resolved by that scheduler's rules, and the fake refuses what its backend would. Native options
    /// take effect where a field says the same, and [`Client::apply_arguments`](crate::Client::apply_arguments) works.
    pub fn standing_for(self, mut model: Model) -> Self {
        model.rules.state = StateKeeping::InNamedFolder;
        Self { model: Arc::new(model), ..self }.with_policy()
    }

    /// The same nodes and queues, with jobs that really run, as child processes. Leave the clock running.
    ///
    /// So that a test need not wait, time limits are then kept to the second, and a requeued job starts at once.
    pub fn running_programs(self) -> Self {
        let nodes = self.engine.ledger().nodes();
        let engine = Engine::new(nodes, self.queues_now(), Arc::new(Processes(Vec::new())), true);
        Self { engine, scripted: None, ..self }.with_policy()
    }

    fn with_policy(self) -> Self {
        self.engine.ledger().policy = match self.scripted {
            Some(_) => self.model.policy(),
            None => Policy { reasons: self.model.rules.reasons, ..Policy::default() },
        };
        self
    }

    fn queues_now(&self) -> Vec<Queue> {
        self.engine.ledger().queues().to_vec()
    }

    fn conditions(&self) -> MutexGuard<'_, Conditions> {
        lock(&self.conditions)
    }

    fn set(self, change: impl FnOnce(&mut Conditions)) -> Self {
        change(&mut self.conditions());
        self
    }

    /// Sets the cluster's name, which is `fake` by default. Two fakes are different clusters whatever their names.
    pub fn named(self, name: impl Into<String>) -> Self {
        self.set(|conditions| conditions.name = name.into())
    }

    /// Has a folder, and all below it, that this machine lacks. A job whose working directory or input is in neither
    /// place fails as it would on a cluster.
    pub fn pretend_folder(self, folder: impl Into<PathBuf>) -> Self {
        if let Some(scripted) = &self.scripted {
            lock(&scripted.folders).push(folder.into());
        }
        self
    }

    /// Writes jobs' logs to their files. By default they are kept in memory, where a [`Job`](crate::Job) reads them.
    pub fn writing_logs(self) -> Self {
        if let Some(scripted) = &self.scripted {
            *lock(&scripted.logs) = Logs::OnDisk;
        }
        self
    }

    /// Sets how long an ended job stays in the live queue. 5 minutes by default.
    pub fn keeps_ended_jobs(self, time: Duration) -> Self {
        self.set(|conditions| conditions.keeps_ended_jobs = time)
    }

    /// Keeps no history.
    pub fn without_accounting(self) -> Self {
        self.set(|conditions| conditions.has_no_accounting = true)
    }

    /// Drops jobs' comments, as some sites' submit filters do, and with them the tags.
    pub fn without_comments(self) -> Self {
        self.set(|conditions| conditions.drops_comments = true)
    }

    /// Has nodes that cannot reach the state folder, so that jobs meet no fence and leave no receipts.
    pub fn without_shared_files(self) -> Self {
        self.set(|conditions| conditions.shares_no_files = true)
    }

    /// Refuses submissions that would take the unfinished jobs past this many.
    pub fn quota(self, jobs: usize) -> Self {
        self.set(|conditions| conditions.quota = Some(jobs))
    }

    /// Refuses larger arrays, without telling the limit.
    pub fn max_array_tasks(self, tasks: usize) -> Self {
        self.set(|conditions| conditions.max_array_tasks = Some(tasks))
    }

    /// Injects a random fault before this share of calls. On a paused clock, a seed always gives the same run.
    pub fn random_faults(self, seed: u64, share: f64) -> Self {
        self.set(|conditions| conditions.random = Some((fastrand::Rng::with_seed(seed), share)))
    }

    /// Scripts the attempts of each job with this name. The last one repeats.
    pub fn on(&self, name: &str, attempts: impl IntoIterator<Item = Run>) {
        let (name, attempts) = (name.to_owned(), attempts.into_iter().collect::<Vec<_>>());
        self.script(move |spec, attempt| {
            attempts
                .get(attempt as usize)
                .or(attempts.last())
                .copied()
                .filter(|_| spec.display_name() == name)
        });
    }

    /// Scripts jobs by their spec and attempt, counted from 0. The latest rule that gives a run counts.
    pub fn script(&self, rule: impl Fn(&JobSpec, u32) -> Option<Run> + Send + Sync + 'static) {
        if let Some(scripted) = &self.scripted {
            lock(&scripted.rules).push(Arc::new(rule));
        }
    }

    /// Makes something go wrong.
    pub fn inject(&self, fault: Fault) {
        let (now, mut conditions) = (self.engine.now(), self.conditions());
        let until =
            |time: &Duration| now.checked_add(*time).or(now.checked_add(Duration::from_secs(1 << 32)));
        match &fault {
            Fault::AcceptedThenTimedOut | Fault::LandsLate(_) | Fault::NeverArrives => {
                return conditions.next_submissions.push_back(fault);
            }
            Fault::Outage(time) => conditions.down_until = until(time),
            Fault::AccountingOutage(time) => conditions.accounting_down_until = until(time),
            Fault::AccountingLag(lag) => conditions.lag = *lag,
            Fault::QuotaFull(time) => conditions.full_until = until(time),
            Fault::Purge => conditions.purged_until = Some(now),
            Fault::IdReuse(id) => _ = conditions.reused.insert(id.clone()),
            Fault::Preemption(id) => self.engine.change(|ledger| ledger.stop(id, JobState::Preempted)),
            Fault::NodeFailure(node, time) => self.fail_node(node.clone(), *time),
        }
        conditions.faults.push(fault);
    }

    fn fail_node(&self, node: String, time: Duration) {
        self.engine.change(|ledger| {
            ledger.set_node_state(&node, NodeState::Down);
            let on_it: Vec<_> = ledger
                .running()
                .into_iter()
                .filter(|(_, nodes)| nodes.contains(&&*node))
                .map(|(id, _)| id)
                .collect();
            on_it.iter().for_each(|id| ledger.stop(id, JobState::NodeFailure));
        });
        let engine = self.engine.clone();
        tokio::spawn(async move {
            sleep(time).await;
            engine.change(|ledger| ledger.set_node_state(&node, NodeState::Up));
        });
    }

    /// The time on the cluster's clock, which its records and a spec's `start_time` go by. It follows tokio's.
    pub fn now(&self) -> SystemTime {
        self.engine.now()
    }

    /// The truth about every job that was ever queued, whatever the faults hide.
    pub fn all_jobs(&self) -> Vec<JobRecord> {
        self.engine.ledger().listing(&JobQuery::mine(), |_| true).records
    }

    /// The spec of a job as the cluster took it: with the fields that its native options stand for, and the time limit
    /// that it was given. A task of a packed array has its own arguments and variables.
    pub fn spec(&self, id: &JobId) -> Option<JobSpec> {
        self.engine.ledger().spec(id)
    }

    /// The calls so far, in order.
    pub fn calls(&self) -> Vec<Call> {
        self.conditions().calls.clone()
    }

    /// The faults that have taken effect, in order.
    pub fn faults(&self) -> Vec<Fault> {
        self.conditions().faults.clone()
    }

    /// Ids that were acted on after they had passed to someone else's job.
    pub fn strangers_touched(&self) -> Vec<JobId> {
        self.conditions().strangers_touched.clone()
    }
}

impl fmt::Debug for FakeCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeCluster").finish_non_exhaustive()
    }
}
