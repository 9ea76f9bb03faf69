use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{sync::mpsc, time::sleep};

use crate::{
    JobSpec, JobState,
    inprocess::{Executor, Exit, Launch, Order},
    lock,
};

/// How one attempt of a job goes on a [`FakeCluster`](super::FakeCluster). A time limit cuts it short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    lasts: Duration,
    code: Option<i32>,
    state: Option<JobState>,
}

impl Run {
    /// It completes after this long.
    pub fn completes(after: Duration) -> Self {
        Self::exits(0, after)
    }

    /// It exits with this code.
    pub fn exits(code: i32, after: Duration) -> Self {
        Self { lasts: after, code: Some(code), state: None }
    }

    /// It is stopped at its memory limit.
    pub fn out_of_memory(after: Duration) -> Self {
        Self { lasts: after, code: None, state: Some(JobState::OutOfMemory) }
    }

    /// It is preempted, and requeued unless its spec says `requeue(false)`.
    pub fn preempted(after: Duration) -> Self {
        Self { lasts: after, code: None, state: Some(JobState::Preempted) }
    }

    /// Its node fails, and it is requeued unless its spec says `requeue(false)`.
    pub fn node_fails(after: Duration) -> Self {
        Self { lasts: after, code: None, state: Some(JobState::NodeFailure) }
    }
}

pub(super) type Rule = Arc<dyn Fn(&JobSpec, u32) -> Option<Run> + Send + Sync>;

/// The rules, of which the latest that applies counts.
#[derive(Default)]
pub(super) struct Scripted(pub(super) Mutex<Vec<Rule>>);

#[async_trait]
impl Executor for Scripted {
    async fn run(&self, launch: Launch, mut orders: mpsc::UnboundedReceiver<Order>) -> Exit {
        let rules = lock(&self.0).clone();
        let spec = (!rules.is_empty()).then(|| launch.submission.task_spec(launch.id.index()));
        let run = spec.and_then(|spec| rules.iter().rev().find_map(|rule| rule(&spec, launch.attempt)));
        let run = run.unwrap_or(Run::completes(Duration::from_secs(60)));
        let stopped = async {
            loop {
                match orders.recv().await {
                    Some(Order::Stop(signal)) => return signal,
                    Some(Order::Tell(_)) => {}
                    None => std::future::pending().await,
                }
            }
        };
        tokio::select! {
            biased;
            () = sleep(run.lasts) => Exit { code: run.code, verdict: run.state, ..Exit::default() },
            signal = stopped => Exit { signal: Some(signal.number()), ..Exit::default() },
        }
    }
}
