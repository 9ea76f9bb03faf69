use std::time::Duration;

use crate::{JobState, Memory, Signal};

/// How one attempt of a job goes on a [`FakeCluster`](super::FakeCluster).
///
/// A time limit, a cancel or a signal cuts it short. As a real program does, it dies of a signal that it neither
/// [handles](Self::exits_on) nor [ignores](Self::ignores), and a warning is such a signal.
///
/// ```
/// use hpc_core::{prelude::*, testing::{FakeCluster, Run}};
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
/// let minutes = |minutes: u64| Duration::from_secs(minutes * 60);
/// let cluster = FakeCluster::new();
/// cluster.on("train", [Run::completes(minutes(600)).prints("epoch 1\n").exits_on(Signal::Usr1, 99, minutes(1))]);
///
/// let spec = JobSpec::new("train").time_limit(minutes(60)).warning(Signal::Usr1, minutes(5));
/// let job = Client::new(cluster).submit(spec).await?;
/// assert_eq!(job.wait().await?.exit_code(), Some(99));
/// assert_eq!(job.logs(Log::Stdout).await?, "epoch 1\n");
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub(super) lasts: Duration,
    pub(super) ending: Ending,
    pub(super) stdout: &'static str,
    pub(super) stderr: &'static str,
    pub(super) memory: Option<Memory>,
    pub(super) gpu_memory: Option<Memory>,
    pub(super) gpu_utilization: Option<u8>,
    /// By the signal's number.
    handlers: [Option<Handler>; 32],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Exit(i32),
    /// The scheduler ends it in this state.
    Stopped(JobState),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handler {
    Ignore,
    Exit { code: i32, after: Duration },
}

impl Run {
    fn new(lasts: Duration, ending: Ending) -> Self {
        Self {
            lasts,
            ending,
            stdout: "",
            stderr: "",
            memory: None,
            gpu_memory: None,
            gpu_utilization: None,
            handlers: [None; 32],
        }
    }

    /// It completes after this long.
    pub fn completes(after: Duration) -> Self {
        Self::exits(0, after)
    }

    /// It exits with this code.
    pub fn exits(code: i32, after: Duration) -> Self {
        Self::new(after, Ending::Exit(code))
    }

    /// It is stopped at its memory limit.
    pub fn out_of_memory(after: Duration) -> Self {
        Self::new(after, Ending::Stopped(JobState::OutOfMemory))
    }

    /// It is preempted, and requeued if its spec and the cluster allow.
    pub fn preempted(after: Duration) -> Self {
        Self::new(after, Ending::Stopped(JobState::Preempted))
    }

    /// Its node fails, and it is requeued if its spec and the cluster allow.
    pub fn node_fails(after: Duration) -> Self {
        Self::new(after, Ending::Stopped(JobState::NodeFailure))
    }

    /// It writes this to standard output. The first line comes as it starts, and the rest at even steps over its run.
    ///
    /// For text that is made at run time, use [`String::leak`].
    pub fn prints(self, text: &'static str) -> Self {
        Self { stdout: text, ..self }
    }

    /// It writes this to standard error, in the same way.
    pub fn prints_errors(self, text: &'static str) -> Self {
        Self { stderr: text, ..self }
    }

    /// It uses this much host memory on each node, which its record shows. If that is more than the job asked for, it is
    /// stopped at its memory limit halfway through.
    pub fn uses_memory(self, size: Memory) -> Self {
        Self { memory: Some(size), ..self }
    }

    /// It uses this much memory on each GPU. Given a smaller card, or none, it says so and exits with 1 at once.
    pub fn uses_gpu_memory(self, size: Memory) -> Self {
        Self { gpu_memory: Some(size), ..self }
    }

    /// It keeps its GPUs busy for this share of the time, in percent, which [`Job::usage`](crate::Job::usage) shows.
    pub fn keeps_gpus_busy(self, percent: u8) -> Self {
        Self { gpu_utilization: Some(percent), ..self }
    }

    /// It catches a signal, and exits with this code so long afterwards.
    pub fn exits_on(self, signal: Signal, code: i32, after: Duration) -> Self {
        self.handling(signal, Handler::Exit { code, after })
    }

    /// It goes on after a signal. `KILL` cannot be ignored or caught.
    pub fn ignores(self, signal: Signal) -> Self {
        self.handling(signal, Handler::Ignore)
    }

    fn handling(mut self, signal: Signal, handler: Handler) -> Self {
        if let Some(place) = self.handlers.get_mut(signal.number() as usize)
            && signal != Signal::Kill
        {
            *place = Some(handler);
        }
        self
    }

    /// `None` for a signal that kills it.
    pub(super) fn handler(&self, signal: Signal) -> Option<Handler> {
        use Signal::{Cont, Tstp, Ttin, Ttou, Urg, Winch};
        let is_harmless = matches!(signal, Cont | Tstp | Ttin | Ttou | Urg | Winch);
        self.handlers
            .get(signal.number() as usize)
            .copied()
            .flatten()
            .or(is_harmless.then_some(Handler::Ignore))
    }
}
