//! Every job's state, and the rules by which it changes.

mod listing;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::sync::mpsc;

use super::{
    Exit, LatestSamples, Launch, Order, Policy,
    slots::{Grant, Slots},
};
use crate::{
    Action, Error, ErrorKind, JobId, JobState, Node, Queue, Reason, Result, Signal, StartFailure, Submission,
};

/// How many jobs that do not fit are passed over in search of one that does.
const BACKFILL_DEPTH: usize = 100;
/// As in the job script's `hpc_was_warned`.
const WARNING_LEEWAY: Duration = Duration::from_secs(120);

pub(crate) struct Ledger {
    pub(super) now: SystemTime,
    pub(crate) policy: Policy,
    /// Tasks that have just been requeued, and have to wait for the policy's delay.
    pub(super) delayed: Vec<JobId>,
    slots: Slots,
    queues: Vec<Queue>,
    groups: BTreeMap<u64, Group>,
    /// Groups with a task that waits for resources alone.
    ready: BTreeSet<u64>,
    dependents: HashMap<JobId, Vec<u64>>,
    /// Jobs and arrays whose dependents have yet to be looked at.
    news: Vec<JobId>,
    /// The earlier attempts of the few tasks that were requeued, oldest first.
    past: HashMap<JobId, Vec<Task>>,
}

/// One submission.
struct Group {
    submission: Arc<Submission>,
    queue: Option<String>,
    submitted: SystemTime,
    /// In order of index.
    tasks: Vec<Task>,
    pending: BTreeSet<usize>,
    running: u32,
    unfinished: usize,
    awaits_time: bool,
    awaits_jobs: bool,
}

struct Task {
    index: Option<u32>,
    state: JobState,
    attempt: u32,
    /// When it was last requeued.
    requeued: Option<SystemTime>,
    is_delayed: bool,
    /// When this attempt was last sent its spec's warning signal.
    warned: Option<SystemTime>,
    started: Option<SystemTime>,
    ended: Option<SystemTime>,
    exit: Exit,
    grants: Vec<Grant>,
    samples: Option<LatestSamples>,
    orders: Option<mpsc::UnboundedSender<Order>>,
    /// What it becomes once its processes have gone.
    fate: Option<JobState>,
}

impl Task {
    fn is_waiting(&self) -> bool {
        matches!(self.state, JobState::Pending | JobState::Held)
    }
}

fn id_of(number: u64, task: &Task) -> JobId {
    task.index.map_or(JobId::new(number), |index| JobId::new(number).task(index))
}

impl Ledger {
    pub(super) fn new(nodes: Vec<Node>, queues: Vec<Queue>) -> Self {
        let (slots, now) = (Slots::new(nodes), SystemTime::UNIX_EPOCH);
        Self {
            now,
            policy: Policy::default(),
            delayed: Vec::new(),
            slots,
            queues,
            groups: BTreeMap::new(),
            ready: BTreeSet::new(),
            dependents: HashMap::new(),
            news: Vec::new(),
            past: HashMap::new(),
        }
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.slots.snapshot()
    }

    /// The places, in its group, of the tasks that an id means.
    fn find(&self, id: &JobId) -> Option<std::ops::Range<usize>> {
        let tasks = &self.groups.get(&id.number()).filter(|_| id.cluster().is_none())?.tasks;
        match id.index() {
            None => Some(0..tasks.len()),
            index => tasks.binary_search_by_key(&index, |task| task.index).ok().map(|at| at..at + 1),
        }
    }

    pub(super) fn add(&mut self, number: u64, submission: Arc<Submission>) -> Result<JobId> {
        let spec = submission.spec();
        let refuse = |field, cause: &str| Err(Error::new(ErrorKind::Rejected, cause).with_field(field));
        let queue = spec
            .queue
            .clone()
            .or_else(|| Some(self.queues.iter().find(|queue| queue.is_default)?.name.clone()));
        let is_known =
            |name: &str| self.queues.is_empty() || self.queues.iter().any(|queue| queue.name == name);
        if !queue.iter().flat_map(|names| names.split(',')).all(is_known) {
            return refuse("queue", "there is no such queue");
        }
        if self.slots.place(&submission, queue.as_deref(), true).is_none() {
            return Err(Error::new(ErrorKind::Unsatisfiable, "no node has what the job asks for"));
        }
        if spec.dependencies.iter().any(|dependency| self.find(&dependency.job).is_none()) {
            return refuse("dependencies", "there is no such job");
        }
        let indices = spec
            .array
            .as_ref()
            .map_or_else(|| vec![None], |array| array.indices().into_iter().map(Some).collect());
        let state = if spec.hold { JobState::Held } else { JobState::Pending };
        let task = |index| Task {
            index,
            state,
            attempt: 0,
            requeued: None,
            is_delayed: false,
            warned: None,
            started: None,
            ended: None,
            exit: Exit::default(),
            grants: Vec::new(),
            samples: None,
            orders: None,
            fate: None,
        };
        spec.dependencies
            .iter()
            .for_each(|dependency| self.dependents.entry(dependency.job.clone()).or_default().push(number));
        let group = Group {
            queue,
            submitted: self.now,
            pending: (0..indices.len()).filter(|_| !spec.hold).collect(),
            running: 0,
            unfinished: indices.len(),
            tasks: indices.into_iter().map(task).collect(),
            awaits_time: spec.start_time.is_some_and(|time| time > self.now),
            awaits_jobs: true,
            submission: submission.clone(),
        };
        self.groups.insert(number, group);
        self.check_dependencies(number);
        Ok(JobId::new(number))
    }

    pub(super) fn start_time_has_come(&mut self, number: u64) {
        self.groups.entry(number).and_modify(|group| group.awaits_time = false);
        self.review(number);
    }

    pub(super) fn requeue_delay_has_passed(&mut self, id: &JobId) {
        for at in self.find(id).into_iter().flatten() {
            if let Some(task) = self.task(id.number(), at) {
                task.is_delayed = false;
                if task.state == JobState::Pending {
                    self.set(id.number(), at, JobState::Pending);
                }
            }
        }
    }

    fn review(&mut self, number: u64) {
        let Some(group) = self.groups.get(&number) else { return };
        let throttle =
            group.submission.spec().array.as_ref().and_then(|array| array.throttle()).unwrap_or(u32::MAX);
        if group.awaits_time || group.awaits_jobs || group.pending.is_empty() || group.running >= throttle {
            self.ready.remove(&number);
        } else {
            self.ready.insert(number);
        }
    }

    fn check_dependencies(&mut self, number: u64) {
        let Some(group) = self.groups.get(&number).filter(|group| group.awaits_jobs) else { return };
        let states = |id: &JobId| {
            self.find(id)
                .into_iter()
                .flatten()
                .map(|at| self.groups[&id.number()].tasks[at].state)
                .collect::<Vec<_>>()
        };
        let dependencies = group.submission.spec().dependencies.iter();
        let verdicts: Vec<_> =
            dependencies.map(|dependency| dependency.condition.is_met(states(&dependency.job))).collect();
        let is_doomed = verdicts.contains(&Some(false));
        for at in (0..group.tasks.len()).filter(|_| is_doomed) {
            self.end_waiting(number, at, self.policy.words_for(Reason::DependencyFailed));
        }
        self.groups
            .entry(number)
            .and_modify(|group| group.awaits_jobs = !is_doomed && verdicts.contains(&None));
        self.review(number);
    }

    /// The one place where a task's state changes.
    fn set(&mut self, number: u64, at: usize, state: JobState) {
        let Some(group) = self.groups.get_mut(&number) else { return };
        let task = &mut group.tasks[at];
        let old = std::mem::replace(&mut task.state, state);
        task.ended = state.is_final().then_some(self.now);
        group.running =
            group.running + u32::from(state == JobState::Running) - u32::from(old == JobState::Running);
        group.unfinished = group.unfinished + usize::from(old.is_final()) - usize::from(state.is_final());
        let _ = if state == JobState::Pending && !task.is_delayed {
            group.pending.insert(at)
        } else {
            group.pending.remove(&at)
        };
        let id = id_of(number, task);
        // Going through a whole array at each change to a task would take quadratic time.
        let has_gone_wrong = state.is_final() && state != JobState::Completed;
        let is_news_of_the_array = group.unfinished == 0
            || has_gone_wrong
            || (state == JobState::Running && group.pending.is_empty());
        self.news.extend(
            [is_news_of_the_array.then(|| id.whole()), Some(id)]
                .into_iter()
                .flatten()
                .filter(|id| self.dependents.contains_key(id)),
        );
        self.review(number);
    }

    fn task(&mut self, number: u64, at: usize) -> Option<&mut Task> {
        self.groups.get_mut(&number)?.tasks.get_mut(at)
    }

    fn end_waiting(&mut self, number: u64, at: usize, reason: Option<&str>) {
        if let Some(task) = self.task(number, at).filter(|task| task.is_waiting()) {
            task.exit.reason = reason.map(Into::into);
            self.set(number, at, JobState::Cancelled);
        }
    }

    pub(super) fn start_what_fits(&mut self) -> Vec<(Launch, mpsc::UnboundedReceiver<Order>)> {
        let mut launches = Vec::new();
        let (mut from, mut passed_over) = (0, 0);
        loop {
            while let Some(id) = self.news.pop() {
                self.dependents
                    .get(&id)
                    .cloned()
                    .into_iter()
                    .flatten()
                    .for_each(|number| self.check_dependencies(number));
                (from, passed_over) = (0, 0);
            }
            let next = self
                .ready
                .range(from..)
                .next()
                .filter(|_| passed_over < BACKFILL_DEPTH && self.slots.has_a_free_cpu());
            let Some(&number) = next else { return launches };
            match self.start(number) {
                Some(launch) => launches.push(launch),
                None => (from, passed_over) = (number + 1, passed_over + 1),
            }
        }
    }

    fn start(&mut self, number: u64) -> Option<(Launch, mpsc::UnboundedReceiver<Order>)> {
        let group = self.groups.get_mut(&number)?;
        let grants = self.slots.place(&group.submission, group.queue.as_deref(), false)?;
        let at = *group.pending.first()?;
        self.slots.take(&grants);
        let task = &mut group.tasks[at];
        let gpus = grants.iter().take(1).flat_map(|grant| &grant.gpus).map(|gpu| (gpu.0, gpu.1)).collect();
        task.samples = group.submission.is_sampled.then(LatestSamples::default);
        let launch = Launch {
            samples: task.samples.clone(),
            id: id_of(number, task),
            submission: group.submission.clone(),
            attempt: task.attempt,
            gpus,
            #[cfg(feature = "testing")]
            started: self.now,
            #[cfg(feature = "testing")]
            node: grants
                .first()
                .filter(|grant| !grant.gpus.is_empty())
                .map(|grant| self.slots.nodes[grant.node].clone()),
        };
        let (orders, received) = mpsc::unbounded_channel();
        (task.grants, task.orders, task.started) = (grants, Some(orders), Some(self.now));
        task.grants.shrink_to_fit();
        self.set(number, at, JobState::Running);
        Some((launch, received))
    }

    fn signal(&mut self, number: u64, at: usize, signal: Signal) {
        let Some(group) = self.groups.get_mut(&number) else { return };
        let task = &mut group.tasks[at];
        let Some(orders) = &task.orders else { return };
        let _ = orders.send(if signal == Signal::Kill { Order::Stop(signal) } else { Order::Tell(signal) });
        if group.submission.spec().warning.is_some_and(|warning| warning.signal == signal) {
            task.warned = Some(self.now);
        }
    }

    /// Ends the running tasks that an id means. With `Pending` as their fate, they are requeued.
    pub(crate) fn stop(&mut self, id: &JobId, fate: JobState) {
        let signal = match self.policy.stop_signals.first() {
            Some(first) if fate != JobState::NodeFailure => *first,
            _ => Signal::Kill,
        };
        for at in self.find(id).into_iter().flatten() {
            let Some(task) = self.task(id.number(), at) else { continue };
            if let Some(orders) = &task.orders {
                let _ = orders.send(Order::Stop(signal));
                task.fate = task.fate.filter(|_| fate != JobState::Cancelled).or(Some(fate));
            }
        }
    }

    pub(super) fn finish(&mut self, id: &JobId, mut exit: Exit) {
        let (number, Some(at)) = (id.number(), self.find(id).map(|places| places.start)) else { return };
        let Some(group) = self.groups.get_mut(&number) else { return };
        let task = &mut group.tasks[at];
        self.slots.give_back(&task.grants);
        let spec = group.submission.spec();
        let since_warning = task.warned.take().and_then(|time| self.now.duration_since(time).ok());
        let was_warned = since_warning
            .zip(spec.warning)
            .is_some_and(|(time, warning)| time <= warning.before + WARNING_LEEWAY);
        let by_code = match exit.code {
            _ if was_warned && spec.attempts.is_some() => JobState::Timeout,
            Some(0) => JobState::Completed,
            _ => JobState::Failed,
        };
        let state = task.fate.take().or(exit.verdict).unwrap_or(by_code);
        // A node that has failed tells nothing.
        if state == JobState::NodeFailure {
            exit = Exit::default();
        } else if let (Some(StartFailure::Log), Some(signal)) =
            (exit.start_failure, self.policy.log_failure_signal)
        {
            (exit.code, exit.signal) = (None, Some(signal));
        }
        (task.exit, task.orders) = (exit, None);
        let was_displaced = matches!(state, JobState::Preempted | JobState::NodeFailure);
        let may_run_again = match spec.attempts {
            Some(attempts) => (was_displaced || state == JobState::Timeout) && task.attempt + 1 < attempts,
            None => was_displaced && spec.requeue.unwrap_or(self.policy.requeues_by_default),
        };
        if may_run_again || state == JobState::Pending {
            self.requeue(number, at, state)
        } else {
            self.set(number, at, state)
        }
    }

    /// `outcome` is how the attempt ended, or `Pending` if it was stopped only to be run again.
    fn requeue(&mut self, number: u64, at: usize, outcome: JobState) {
        let (now, is_delayed) = (self.now, !self.policy.requeue_delay.is_zero());
        let Some(task) = self.task(number, at) else { return };
        let mut attempt = Task {
            state: outcome,
            started: task.started.take(),
            ended: task.ended.or(Some(now)),
            exit: std::mem::take(&mut task.exit),
            grants: std::mem::take(&mut task.grants),
            samples: task.samples.take(),
            orders: None,
            ..*task
        };
        (task.attempt, task.requeued, task.is_delayed) = (task.attempt + 1, Some(now), is_delayed);
        if outcome == JobState::Pending {
            (attempt.state, attempt.exit.reason) = (JobState::Cancelled, Some("requeued".into()));
        }
        if is_delayed {
            self.delayed.push(id_of(number, &attempt));
        }
        self.past.entry(id_of(number, &attempt)).or_default().push(attempt);
        self.set(number, at, JobState::Pending);
    }

    pub(super) fn control(&mut self, action: Action, id: &JobId) -> Result<()> {
        let number = id.number();
        let places = self.find(id).ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such job"))?;
        let states: Vec<_> = places.map(|at| (at, self.groups[&number].tasks[at].state)).collect();
        if action != Action::Requeue && states.iter().all(|(_, state)| state.is_final()) {
            return Err(Error::new(ErrorKind::AlreadyEnded, "it has ended"));
        }
        let is_running = states.iter().any(|(_, state)| *state == JobState::Running);
        match action {
            Action::Cancel => self.stop(id, JobState::Cancelled),
            Action::Requeue if self.groups[&number].submission.spec().requeue == Some(false) => {
                return Err(Error::new(ErrorKind::Rejected, "it was submitted with `requeue(false)`"));
            }
            Action::Requeue if states.iter().all(|(_, state)| state.is_waiting()) => {
                return Err(Error::new(ErrorKind::Rejected, "it has not started"));
            }
            Action::Requeue => self.stop(id, JobState::Pending),
            Action::Signal(_) if !is_running => {
                return Err(Error::new(ErrorKind::Rejected, "it is not running"));
            }
            Action::Signal(Signal::Kill) if self.policy.cancels_on_kill => {
                return self.control(Action::Cancel, id);
            }
            _ => {}
        }
        for (at, state) in states {
            match (action, state) {
                (Action::Cancel, _) => self.end_waiting(number, at, None),
                (Action::Hold, JobState::Pending) => self.set(number, at, JobState::Held),
                (Action::Release, JobState::Held) => self.set(number, at, JobState::Pending),
                (Action::Requeue, state) if state.is_final() => self.requeue(number, at, state),
                (Action::Signal(signal), _) => self.signal(number, at, signal),
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(feature = "testing")]
impl Ledger {
    pub(crate) fn queues(&self) -> &[Queue] {
        &self.queues
    }

    pub(crate) fn has_feature(&self, feature: &String) -> bool {
        self.slots.nodes.iter().any(|node| node.features.contains(feature))
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.groups.values().map(|group| group.unfinished).sum()
    }

    pub(crate) fn spec(&self, id: &JobId) -> Option<crate::JobSpec> {
        Some(self.groups.get(&id.number())?.submission.task_spec(id.index()))
    }

    /// The running jobs, with the names of their nodes.
    pub(crate) fn running(&self) -> Vec<(JobId, Vec<&str>)> {
        let tasks = self
            .groups
            .iter()
            .filter(|(_, group)| group.running > 0)
            .flat_map(|(number, group)| group.tasks.iter().map(|task| (*number, task)));
        let nodes = |task: &Task| {
            task.grants.iter().map(|grant| self.slots.nodes[grant.node].name.as_str()).collect()
        };
        tasks
            .filter(|(_, task)| task.state == JobState::Running)
            .map(|(number, task)| (id_of(number, task), nodes(task)))
            .collect()
    }

    pub(crate) fn set_node_state(&mut self, name: &str, state: crate::NodeState) {
        self.slots.nodes.iter_mut().filter(|node| node.name == name).for_each(|node| node.state = state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AllocatedGpus, Array, JobQuery, JobSpec, Local, Profile};

    /// One node, with room for one task.
    fn ledger_with(specs: impl IntoIterator<Item = JobSpec>) -> Ledger {
        let mut ledger = Ledger::new(vec![Node::new("n1", 1)], Vec::new());
        for (number, spec) in (1..).zip(specs) {
            let submission = Submission::resolve(spec, &Local::rules(), &Profile::default(), None).unwrap();
            ledger.add(number, Arc::new(submission)).unwrap();
        }
        ledger
    }

    #[test]
    fn each_attempt_has_its_times_and_its_cause() {
        let (mut ledger, id) = (ledger_with([JobSpec::new("work")]), JobId::new(1));
        let second = |n: u64| SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(n);
        for (end, fate) in (1..).zip([Some(JobState::Preempted), Some(JobState::Pending), None]) {
            ledger.start_what_fits();
            ledger.now = second(end);
            if let Some(fate) = fate {
                ledger.stop(&id, fate);
            }
            ledger.finish(&id, Exit { code: Some(3), ..Exit::default() });
        }
        ledger.now = second(9);
        ledger.control(Action::Requeue, &id).unwrap();

        let mut query = JobQuery::mine();
        let last = ledger.listing(&query, |_| true).records;
        query.every_attempt = true;
        let all = ledger.listing(&query, |_| true).records;
        assert_eq!((&all[3..], last[0].attempt, last[0].state), (&last[..], 3, JobState::Pending));
        for (n, state) in (0..).zip([JobState::Preempted, JobState::Cancelled, JobState::Failed]) {
            let record = &all[n as usize];
            assert_eq!((u64::from(record.attempt), record.state, &*record.nodes.concat()), (n, state, "n1"));
            assert_eq!((record.started, record.ended), (Some(second(n)), Some(second(n + 1))));
        }
        assert_eq!(all[1].reason.as_deref(), Some("requeued"));
    }

    #[test]
    fn a_waiting_job_shows_what_it_asks_for() {
        let mut node = Node::new("n1", 8);
        node.gpus.push(crate::NodeGpus::new("a100", 4));
        let (mut ledger, limit) = (Ledger::new(vec![node], Vec::new()), std::time::Duration::from_secs(60));
        let spec = JobSpec::new("work").account("a").qos("q").time_limit(limit).tasks(2).cpus_per_task(3);
        let spec = spec.gpus(crate::GpuRequest::new(2).per_task());
        let submission = Submission::resolve(spec, &Local::rules(), &Profile::default(), None).unwrap();
        ledger.add(1, Arc::new(submission)).unwrap();

        let job = ledger.listing(&JobQuery::mine(), |_| true).records.remove(0);
        assert_eq!((job.account.as_deref(), job.qos.as_deref()), (Some("a"), Some("q")));
        assert_eq!((job.time_limit, job.cpus), (Some(limit), Some(6)));
        assert_eq!((job.requested_gpus, job.gpus), (vec![AllocatedGpus::new(None, 4)], Vec::new()));
    }

    #[test]
    fn waiting_tasks_can_be_left_out() {
        let array = JobSpec::new("work").array(Array::new(3));
        let mut ledger = ledger_with([array.clone(), array.clone(), array.hold(true)]);
        ledger.start_what_fits();
        ledger.control(Action::Cancel, &JobId::new(3).task(1)).unwrap();

        let mut query = JobQuery::mine().state_only();
        assert_eq!(ledger.listing(&query, |_| true).brief.len(), 9);
        query.skips_waiting = true;
        assert_eq!(
            ledger.listing(&query, |_| true).brief,
            [(JobId::new(1).task(0), JobState::Running), (JobId::new(3).task(1), JobState::Cancelled)]
        );
    }
}
