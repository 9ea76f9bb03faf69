//! What a job's own records say of each of its attempts. It outlives them, in the note of the job's end.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{JobId, JobRecord, JobState};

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
        if record.nodes.is_empty() {
            record.nodes.clone_from(&self.nodes);
        }
        record.started = record.started.or(self.start());
        record.ended = record.ended.or_else(|| self.start()?.checked_add(Duration::from_secs(self.seconds?)));
        record
    }
}
