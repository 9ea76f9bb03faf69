//! A small scheduler inside this process, under both the local backend and the fake cluster.

mod ledger;
pub(crate) mod process;
mod slots;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};

pub(crate) use ledger::Ledger;

use crate::{
    Action, Control, FailedRank, Family, Feature, JobId, JobState, Memory, Node, Queue, Reason, Result,
    Rules, Signal, StartFailure, Submission, lock, usage::samples::Samples,
};

/// Where schedulers differ in what they do with a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    /// As in [`Rules::reasons`]. The first words of each are shown.
    pub(crate) reasons: &'static [(Reason, &'static [&'static str])],
    /// The signals with which a job is asked to end, one after the other, before KILL.
    pub(crate) stop_signals: &'static [Signal],
    /// How long it has after each.
    pub(crate) kill_wait: Duration,
    /// How long a requeued job waits before it may start again.
    pub(crate) requeue_delay: Duration,
    /// Whether a job runs again after preemption or a node failure, if its spec does not say.
    pub(crate) requeues_by_default: bool,
    /// Whether sending a job KILL cancels it instead.
    pub(crate) cancels_on_kill: bool,
    /// The signal that the record of a job shows, in place of a code, if its log could not be opened.
    pub(crate) log_failure_signal: Option<i32>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            reasons: REASONS,
            stop_signals: &[Signal::Term],
            kill_wait: Duration::from_secs(10),
            requeue_delay: Duration::ZERO,
            requeues_by_default: true,
            cancels_on_kill: false,
            log_failure_signal: None,
        }
    }
}

impl Policy {
    fn words_for(&self, reason: Reason) -> Option<&'static str> {
        self.reasons.iter().find(|(other, _)| *other == reason)?.1.first().copied()
    }
}

const REASONS: &[(Reason, &[&str])] = &[
    (Reason::DependencyFailed, &["DependencyNeverSatisfied"]),
    (Reason::Dependency, &["Dependency"]),
    (Reason::StartTime, &["BeginTime"]),
    (Reason::ArrayThrottle, &["JobArrayTaskLimit"]),
    (Reason::Resources, &["Resources"]),
    (Reason::Held, &["JobHeldUser"]),
];

/// What this scheduler can do, under a name.
pub(crate) fn rules(family: Family) -> Rules {
    use Feature::*;
    let features = [
        Queue,
        Account,
        Qos,
        Reservation,
        Nodes,
        Tasks,
        TasksPerNode,
        CpusPerTask,
        Memory,
        Gpus,
        TimeLimit,
        StartTime,
        TaskLauncher,
        Distributed,
        NodeFeatures,
        ExcludedNodes,
        Exclusive,
        Array,
        Dependencies,
        Hold,
        Requeue,
        Attempts,
        Warning,
        SignalAction,
        RequeueAction,
    ];
    let mut rules = Rules::new(family, features);
    rules.reasons = REASONS;
    (rules.gpus.selects_card, rules.gpus.counts_shares) = (true, true);
    rules
}

pub(crate) type LatestSamples = Arc<Mutex<Option<Samples>>>;

/// One attempt of one job, with its resources granted.
pub(crate) struct Launch {
    pub(crate) id: JobId,
    pub(crate) submission: Arc<Submission>,
    pub(crate) attempt: u32,
    /// On its first node: the place of the card among the node's, and of the device among the card's.
    pub(crate) gpus: Vec<(usize, usize)>,
    /// Where a job with GPUs leaves its latest samples.
    pub(crate) samples: Option<LatestSamples>,
    /// When it starts, by the cluster's clock.
    #[cfg(feature = "testing")]
    pub(crate) started: SystemTime,
    /// Its first node if it has GPUs, for a scripted job that uses their memory.
    #[cfg(feature = "testing")]
    pub(crate) node: Option<Node>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    /// For the program.
    Tell(Signal),
    /// For every process of the job.
    Stop(Signal),
}

#[derive(Debug, Default)]
pub(crate) struct Exit {
    pub(crate) code: Option<i32>,
    pub(crate) signal: Option<i32>,
    /// The state, where it does not follow from the code.
    pub(crate) verdict: Option<JobState>,
    pub(crate) reason: Option<String>,
    pub(crate) start_failure: Option<StartFailure>,
    pub(crate) failed_rank: Option<Box<FailedRank>>,
    pub(crate) peak_memory: Option<Memory>,
}

#[async_trait]
pub(crate) trait Executor: Send + Sync + 'static {
    async fn run(&self, launch: Launch, orders: mpsc::UnboundedReceiver<Order>) -> Exit;
}

pub(crate) struct Engine {
    ledger: Mutex<Ledger>,
    executor: Arc<dyn Executor>,
    pub(crate) changes: watch::Sender<()>,
    /// Where time follows tokio's clock, which a test can pause: a moment on both clocks.
    epoch: Option<(SystemTime, Instant)>,
}

impl Engine {
    pub(crate) fn new(
        nodes: Vec<Node>,
        queues: Vec<Queue>,
        executor: Arc<dyn Executor>,
        is_simulated: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            ledger: Mutex::new(Ledger::new(nodes, queues)),
            executor,
            changes: watch::Sender::new(()),
            epoch: is_simulated.then(|| (crate::clock::now(), Instant::now())),
        })
    }

    pub(crate) fn now(&self) -> SystemTime {
        self.epoch.map_or_else(SystemTime::now, |(time, instant)| time + instant.elapsed())
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// Changes the ledger, and starts whatever can start afterwards.
    pub(crate) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger();
        ledger.now = self.now();
        let result = change(&mut ledger);
        let launches = ledger.start_what_fits();
        let (delayed, delay) = (std::mem::take(&mut ledger.delayed), ledger.policy.requeue_delay);
        drop(ledger);
        for id in delayed {
            tokio::spawn(self.clone().end_requeue_delay(id, delay));
        }
        launches
            .into_iter()
            .for_each(|(launch, orders)| _ = tokio::spawn(self.clone().supervise(launch, orders)));
        self.changes.send_replace(());
        result
    }

    pub(crate) fn submit(self: &Arc<Self>, number: u64, submission: &Submission) -> Result<JobId> {
        let id = self.change(|ledger| ledger.add(number, Arc::new(submission.clone())))?;
        if let Some(wait) = submission.spec().start_time.and_then(|time| time.duration_since(self.now()).ok())
        {
            let engine = self.clone();
            tokio::spawn(async move {
                sleep(wait).await;
                engine.change(|ledger| ledger.start_time_has_come(number));
            });
        }
        Ok(id)
    }

    pub(crate) fn control(self: &Arc<Self>, request: &Control) -> Vec<Result<()>> {
        let action: Action = request.action;
        self.change(|ledger| request.ids.iter().map(|id| ledger.control(action, id)).collect())
    }

    async fn end_requeue_delay(self: Arc<Self>, id: JobId, delay: Duration) {
        sleep(delay).await;
        self.change(|ledger| ledger.requeue_delay_has_passed(&id));
    }

    async fn supervise(self: Arc<Self>, launch: Launch, mut orders: mpsc::UnboundedReceiver<Order>) {
        let (id, limit, warning) =
            (launch.id.clone(), launch.submission.spec().time_limit, launch.submission.spec().warning);
        let Policy { stop_signals, kill_wait, .. } = self.ledger().policy;
        let (relay, relayed) = mpsc::unbounded_channel();
        let timers = async {
            if let Some(limit) = limit {
                let before = warning.map_or(Duration::ZERO, |warning| warning.before);
                sleep(limit.saturating_sub(before)).await;
                if let Some(warning) = warning {
                    let _ = self.change(|ledger| ledger.control(Action::Signal(warning.signal), &id));
                }
                sleep(before).await;
                self.change(|ledger| ledger.stop(&id, JobState::Timeout));
            }
        };
        let relaying = async {
            while let Some(order) = orders.recv().await {
                let _ = relay.send(order);
                if matches!(order, Order::Stop(_)) {
                    for signal in stop_signals.iter().skip(1).chain([&Signal::Kill]) {
                        sleep(kill_wait).await;
                        let _ = relay.send(Order::Stop(*signal));
                    }
                }
            }
        };
        let exit = tokio::select! {
            biased;
            exit = self.executor.run(launch, relayed) => exit,
            never = async { tokio::join!(timers, relaying); std::future::pending().await } => never,
        };
        self.change(|ledger| ledger.finish(&id, exit));
    }
}
