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
    Action, Control, Family, Feature, JobId, JobState, Node, Queue, Reason, Result, Rules, Signal,
    StartFailure, Submission, lock,
};

/// How long a job has between TERM and KILL.
const KILL_WAIT: Duration = Duration::from_secs(10);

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
        NodeFeatures,
        ExcludedNodes,
        Exclusive,
        Array,
        Dependencies,
        Hold,
        Requeue,
        Warning,
        SignalAction,
        RequeueAction,
    ];
    let mut rules = Rules::new(family, features);
    rules.reasons = &[
        (Reason::DependencyFailed, &["DependencyNeverSatisfied"]),
        (Reason::Dependency, &["Dependency"]),
        (Reason::StartTime, &["BeginTime"]),
        (Reason::ArrayThrottle, &["JobArrayTaskLimit"]),
        (Reason::Resources, &["Resources"]),
        (Reason::Held, &["JobHeldUser"]),
    ];
    (rules.gpus.selects_card, rules.gpus.counts_shares) = (true, true);
    rules
}

/// One attempt of one job, with its resources granted.
pub(crate) struct Launch {
    pub(crate) id: JobId,
    pub(crate) submission: Arc<Submission>,
    pub(crate) attempt: u32,
    /// On its first node: the place of the card among the node's, and of the device among the card's.
    pub(crate) gpus: Vec<(usize, usize)>,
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
        drop(ledger);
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

    async fn supervise(self: Arc<Self>, launch: Launch, mut orders: mpsc::UnboundedReceiver<Order>) {
        let (id, limit, warning) =
            (launch.id.clone(), launch.submission.spec().time_limit, launch.submission.spec().warning);
        let (relay, relayed) = mpsc::unbounded_channel();
        let timers = async {
            if let Some(limit) = limit {
                let before = warning.map_or(Duration::ZERO, |warning| warning.before);
                sleep(limit.saturating_sub(before)).await;
                warning.into_iter().for_each(|warning| _ = relay.send(Order::Tell(warning.signal)));
                sleep(before).await;
                self.change(|ledger| ledger.stop(&id, JobState::Timeout));
            }
        };
        let relaying = async {
            while let Some(order) = orders.recv().await {
                let _ = relay.send(order);
                if matches!(order, Order::Stop(_)) {
                    sleep(KILL_WAIT).await;
                    let _ = relay.send(Order::Stop(Signal::Kill));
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
