use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::time::sleep;

use super::{Fault, Run, node::WithReceipts, run::Scripted};
use crate::{
    Accepted, Action, Capabilities, ClusterAddress, Control, Error, ErrorKind, JobId, JobQuery, JobRecord,
    JobSpec, JobState, Listing, Memory, Node, NodeGpus, NodeState, Preview, Queue, Result, Scheduler,
    Submission, Tag,
    inprocess::{
        Engine, Executor,
        process::{self, Processes},
    },
    lock,
};

const MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// A cluster in memory, which schedules by capacity on tokio's clock. Clones are the same cluster.
///
/// Pause the clock, and days pass at once. Unless it is scripted otherwise, a job completes after a minute.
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
    rules: Arc<Scripted>,
    conditions: Arc<Mutex<Conditions>>,
}

/// A call that a [`FakeCluster`] received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// For the capabilities.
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
        let rules = Arc::<Scripted>::default();
        Self::build(
            nodes.into_iter().collect(),
            queues.into_iter().collect(),
            Arc::new(WithReceipts(rules.clone())),
            rules,
        )
    }

    /// The same nodes and queues, with jobs that really run, as child processes. Leave the clock running.
    pub fn running_programs(self) -> Self {
        let ledger = self.engine.ledger();
        let other =
            Self::build(ledger.nodes(), ledger.queues(), Arc::new(Processes(Vec::new())), Arc::default());
        Self { conditions: self.conditions.clone(), ..other }
    }

    fn build(
        nodes: Vec<Node>,
        queues: Vec<Queue>,
        executor: Arc<dyn Executor>,
        rules: Arc<Scripted>,
    ) -> Self {
        let conditions = Conditions {
            host: uuid::Uuid::new_v4().to_string(),
            keeps_ended_jobs: Duration::from_secs(300),
            ..Conditions::default()
        };
        Self {
            engine: Engine::new(nodes, queues, executor, true),
            rules,
            conditions: Arc::new(Mutex::new(conditions)),
        }
    }

    fn conditions(&self) -> MutexGuard<'_, Conditions> {
        lock(&self.conditions)
    }

    fn set(self, change: impl FnOnce(&mut Conditions)) -> Self {
        change(&mut self.conditions());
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
        lock(&self.rules.0).push(Arc::new(rule));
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

    /// The truth about every job that was ever queued, whatever the faults hide.
    pub fn all_jobs(&self) -> Vec<JobRecord> {
        self.engine.ledger().listing(&JobQuery::mine(), |_| true).records
    }

    /// The spec of a job as it arrived. A task of a packed array has its own arguments and variables.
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

    /// Logs a call, and lets the faults have their way with it.
    fn receive(&self, call: Call) -> Result<SystemTime> {
        let (now, mut conditions) = (self.engine.now(), self.conditions());
        conditions.calls.push(call);
        let is_calm = conditions.down_until.max(conditions.accounting_down_until) <= Some(now);
        let fault = conditions.random.as_mut().filter(|_| is_calm).and_then(|(random, share)| {
            let ledger = (random.f64() < *share).then(|| self.engine.ledger())?;
            let running = random
                .choice(ledger.running())
                .and_then(|(id, nodes)| Some((id, (*nodes.first()?).to_owned())));
            Fault::random(random, running)
        });
        drop(conditions);
        fault.into_iter().for_each(|fault| self.inject(fault));
        match self.conditions().down_until > Some(now) {
            true => Err(Error::new(ErrorKind::Unavailable, "the fake cluster is down")),
            false => Ok(now),
        }
    }

    fn queue(&self, submission: &Submission) -> Result<Accepted> {
        let mut conditions = self.conditions();
        let tasks = submission.spec().array.as_ref().map_or(1, |array| array.indices().len());
        if conditions.max_array_tasks.is_some_and(|most| tasks > most) {
            return Err(Error::new(ErrorKind::ArrayTooLarge, "the array is too large"));
        }
        if conditions.full_until > Some(self.engine.now())
            || conditions.quota.is_some_and(|quota| self.engine.ledger().unfinished() + tasks > quota)
        {
            return Err(Error::new(ErrorKind::QuotaFull, "the limit on queued jobs is reached"));
        }
        conditions.last_number += 1;
        let mut submission = submission.clone();
        if conditions.drops_comments {
            submission.comment = None;
        }
        if conditions.shares_no_files {
            submission.receipt = None;
        }
        self.engine.submit(conditions.last_number, &submission).map(Accepted::new)
    }

    /// The jobs that have taken over reused ids.
    fn strangers(&self, query: &JobQuery, now: SystemTime) -> Vec<JobRecord> {
        let conditions = self.conditions();
        let reused =
            JobQuery::ids(conditions.reused.iter().filter(|id| query.ids.is_some() && query.wants(id)));
        let stranger = |old: JobRecord| {
            let start = old.ended.map_or(now, |ended| (ended + conditions.keeps_ended_jobs).min(now));
            let state =
                if now < start + Duration::from_secs(600) { JobState::Running } else { JobState::Completed };
            let comment = Some(Tag::new("stranger", "0", 1).to_string());
            JobRecord { submitted: Some(start), comment, ..JobRecord::new(old.id, state) }
                .without_placeholders()
        };
        self.engine
            .ledger()
            .listing(&reused, |ended| conditions.has_purged(ended, now))
            .records
            .into_iter()
            .map(stranger)
            .collect()
    }
}

impl Conditions {
    fn has_purged(&self, ended: Option<SystemTime>, now: SystemTime) -> bool {
        ended.is_some_and(|ended| {
            Some(ended) <= self.purged_until
                || now.duration_since(ended).is_ok_and(|age| age >= self.keeps_ended_jobs)
        })
    }
}

#[async_trait]
impl Scheduler for FakeCluster {
    async fn capabilities(&self) -> Result<Capabilities> {
        self.conditions().calls.push(Call::Capabilities);
        let conditions = self.conditions();
        Ok(Capabilities {
            address: ClusterAddress { host: Some(conditions.host.clone()), ..ClusterAddress::default() },
            keeps_ended_jobs: conditions.keeps_ended_jobs,
            message_timeout: MESSAGE_TIMEOUT,
            ..Capabilities::new(super::rules(), "fake")
        })
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        Ok(Preview::new("fake", process::script(submission).text))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        self.receive(Call::Submit)?;
        let Some(fault) = self.conditions().next_submissions.pop_front() else {
            return self.queue(submission);
        };
        self.conditions().faults.push(fault.clone());
        if let Fault::LandsLate(delay) = fault {
            let (cluster, submission) = (self.clone(), submission.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                cluster.queue(&submission)
            });
        } else if fault == Fault::AcceptedThenTimedOut {
            let _ = self.queue(submission);
        }
        sleep(MESSAGE_TIMEOUT).await;
        Err(Error::new(ErrorKind::Timeout, "the fake cluster gave no answer").with_may_have_applied(true))
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        let now = self.receive(if query.state_only { Call::States } else { Call::Jobs })?;
        let strangers = self.strangers(query, now);
        let conditions = self.conditions();
        let mut listing = Listing::new(strangers);
        listing.append(self.engine.ledger().listing(query, |ended| !conditions.has_purged(ended, now)));
        Ok(listing)
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        let now = self.receive(Call::History)?;
        let strangers = self.strangers(query, now);
        let conditions = self.conditions();
        if conditions.has_no_accounting {
            return Err(Error::new(ErrorKind::Unsupported, "the fake cluster keeps no history"));
        }
        if conditions.accounting_down_until > Some(now) {
            return Err(Error::new(ErrorKind::Unavailable, "the fake cluster's accounting is down"));
        }
        let has_arrived = |ended: Option<SystemTime>| {
            ended.is_none_or(|ended| now.duration_since(ended).is_ok_and(|age| age >= conditions.lag))
        };
        let mut listing = self.engine.ledger().listing(query, has_arrived);
        listing.append(Listing::new(strangers));
        Ok(listing)
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let now = self.receive(Call::Control(request.action, request.ids.len()))?;
        let strangers = self.strangers(&JobQuery::ids(&request.ids), now);
        let mut conditions = self.conditions();
        conditions
            .strangers_touched
            .extend(strangers.into_iter().map(|record| record.id).filter(|id| request.ids.contains(id)));
        let is_live = |id: &JobId| {
            !self
                .engine
                .ledger()
                .listing(&JobQuery::ids([id]).state_only(), |ended| !conditions.has_purged(ended, now))
                .brief
                .is_empty()
        };
        let are_live: Vec<bool> = request.ids.iter().map(is_live).collect();
        let live = request.ids.iter().zip(&are_live).filter(|(_, is_live)| **is_live).map(|(id, _)| id);
        let mut results = self.engine.control(&Control::new(request.action, live)).into_iter();
        let unknown = || Err(Error::new(ErrorKind::NotFound, "there is no such job"));
        Ok(are_live
            .into_iter()
            .map(|is_live| is_live.then(|| results.next()).flatten().unwrap_or_else(unknown))
            .collect())
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.receive(Call::Nodes).map(|_| self.engine.ledger().nodes())
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.receive(Call::Queues).map(|_| self.engine.ledger().queues())
    }
}

impl fmt::Debug for FakeCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeCluster").finish_non_exhaustive()
    }
}
