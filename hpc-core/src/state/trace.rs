//! What a job's own records say of each of its attempts. It outlives them, in the note of the job's end.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{JobId, JobRecord, JobState, usage::samples::Samples};

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Trace(pub(crate) Vec<TracedAttempt>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TracedAttempt {
    pub(crate) number: u32,
    /// Unknown where only the scheduler knows why it was stopped.
    pub(crate) state: JobState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) code: Option<i32>,
    /// In seconds since 1970, by the node's clock.
    pub(crate) started: Option<u64>,
    /// How long it ran. One that was killed outright does not say.
    pub(crate) seconds: Option<u64>,
    pub(crate) nodes: Vec<String>,
    /// The GPUs that its spec asked for in all, or 0 where that does not tell.
    #[serde(default)]
    pub(crate) gpus: u32,
    /// From each node that has any, the first node's first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) samples: Vec<Samples>,
}

impl TracedAttempt {
    fn start(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.started?))
    }

    pub(crate) fn record(&self, id: &JobId) -> JobRecord {
        JobRecord { attempt: self.number, ..self.complete(JobRecord::new(id.clone(), JobState::Unknown)) }
    }

    /// Fills the gaps in another record of this attempt. To a scheduler, one that requeued itself was only requeued.
    pub(crate) fn complete(&self, mut record: JobRecord) -> JobRecord {
        let was_stopped = matches!(self.state, JobState::Timeout | JobState::Preempted);
        let was_requeued = record.reason.as_deref() == Some("requeued");
        if record.state == JobState::Unknown || (was_requeued && was_stopped) {
            (record.state, record.exit_code) = (self.state, record.exit_code.or(self.code));
        }
        let ran_for =
            record.started.zip(record.ended).and_then(|(start, end)| end.duration_since(start).ok());
        if was_requeued
            && self.seconds.is_none()
            && record.time_limit.is_some()
            && ran_for >= record.time_limit
        {
            record.state = JobState::Timeout;
        }
        if record.nodes.is_empty() {
            record.nodes.clone_from(&self.nodes);
        }
        record.started = record.started.or(self.start());
        record.ended = record.ended.or_else(|| self.start()?.checked_add(Duration::from_secs(self.seconds?)));
        record
    }
}
