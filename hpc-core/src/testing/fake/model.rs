use std::{sync::Arc, time::Duration};

use crate::{
    Error, ErrorKind, GpuPlan, IdSpelling, JobSpec, Native, OptionRole, Queue, Result, Rules, Signal,
    Submission, inprocess::Policy, submission::streams, units::whole_minutes,
};

/// A kind of scheduler that a [`FakeCluster`](super::FakeCluster) can [stand for](super::FakeCluster::standing_for).
///
/// `Slurm::model()` and `Lsf::model()` give theirs. Another backend makes its own from its rules.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The backend's own rules.
    pub rules: Rules,
    /// The backend's spelling of ids.
    pub id_spelling: Option<Arc<dyn IdSpelling>>,
    /// Refuses what the backend or its scheduler would. Otherwise it gives the submission's spec, with the fields set
    /// that its native options stand for, and with only those options left that no field can say.
    pub interpret: fn(&Submission) -> Result<JobSpec>,
    /// The signals with which a job is asked to end, one after the other. Then it is killed.
    pub stop_signals: &'static [Signal],
    /// How long it has after each.
    pub kill_wait: Duration,
    /// How long a requeued job waits before it may start again.
    pub requeue_delay: Duration,
    /// Whether a job runs again after preemption or a node failure, if its spec does not say.
    pub requeues_by_default: bool,
    /// Whether sending a job KILL cancels it instead.
    pub cancels_on_kill: bool,
    /// The signal that the record of a job shows, in place of exit code 1, if its log or input could not be opened.
    pub log_failure_signal: Option<i32>,
}

impl Model {
    /// A scheduler with these rules, on which native options have no effect. The rest is as on Slurm by default:
    /// TERM, then 30 seconds until KILL; a requeued job waits 2 minutes; and sending KILL is a cancel.
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            id_spelling: None,
            interpret: |submission| Ok(submission.spec().clone()),
            stop_signals: &[Signal::Term],
            kill_wait: Duration::from_secs(30),
            requeue_delay: Duration::from_secs(120),
            requeues_by_default: true,
            cancels_on_kill: true,
            log_failure_signal: None,
        }
    }

    pub(super) fn policy(&self) -> Policy {
        Policy {
            reasons: self.rules.reasons,
            stop_signals: self.stop_signals,
            kill_wait: self.kill_wait,
            requeue_delay: self.requeue_delay,
            requeues_by_default: self.requeues_by_default,
            cancels_on_kill: self.cancels_on_kill,
            log_failure_signal: self.log_failure_signal,
        }
    }

    /// The submission with its native options in effect.
    pub(super) fn take(&self, submission: &Submission) -> Result<Submission> {
        let mut spec = (self.interpret)(submission)?;
        let asks_for_gpus = |option: &&Native| {
            matches!((self.rules.role_of)(option), OptionRole::GpusOnEachNode | OptionRole::GpusAnywhere)
        };
        // The job would run with no GPU, where a cluster gives it one.
        if spec.gpus.is_none()
            && let Some(option) = spec.native.iter().find(asks_for_gpus)
        {
            let error =
                Error::unsupported("native", format!("the fake cannot tell which GPUs {option} means"));
            return Err(
                error.with_hint("ask for whole GPUs of one card in one option, or use a `GpuRequest`")
            );
        }
        spec.native = submission.native().to_vec();
        let mut job = Submission { spec, ..submission.clone() };
        if let (None, Some(gpus)) = (&job.gpus, &job.spec.gpus) {
            let card = gpus.cards.first().or(gpus.mig.as_ref()).cloned();
            let plan = GpuPlan::new(gpus.count, gpus.scope);
            job.gpus =
                Some(GpuPlan { card, mode: gpus.mode, memory: gpus.memory, vendor: gpus.vendor, ..plan });
        }
        if job.streams.are_native {
            let paths = [&job.spec.stdin, &job.spec.stdout, &job.spec.stderr].map(Option::as_deref);
            let are_appended_to = job.streams.are_appended_to;
            job.streams = streams(paths, &self.rules, &job.workdir, job.spec.array.is_some())?;
            job.streams.are_appended_to = are_appended_to;
        }
        Ok(job)
    }
}

/// Gives a job the time limit that a cluster would: its own in whole minutes, or else its queue's.
pub(super) fn settle_time_limit(spec: &mut JobSpec, queues: &[Queue]) -> Result<()> {
    let is_named = |queue: &&Queue| match &spec.queue {
        Some(names) => names.split(',').any(|name| name == queue.name),
        None => queue.is_default,
    };
    let limits: Option<Vec<Duration>> = queues.iter().filter(is_named).map(|queue| queue.max_time).collect();
    let most = limits.and_then(|limits| limits.into_iter().max());
    spec.time_limit = spec.time_limit.map(|limit| Duration::from_secs(whole_minutes(limit) * 60)).or(most);
    if most.is_some() && spec.time_limit > most {
        return Err(Error::new(ErrorKind::Unsatisfiable, "it is longer than the queue allows")
            .with_field("time_limit"));
    }
    Ok(())
}
