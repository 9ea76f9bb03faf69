//! One job or array task that a client follows. Anyone may read it, and only the [table](super::table) writes it.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::Instant,
};

use super::events::Inbox;
use crate::{
    JobId, JobRecord, JobState, Streams, client::fate::Subject, lock, origin::Origin, state::record::Receipt,
};

pub(in crate::client) struct Task {
    pub(in crate::client) id: JobId,
    pub(in crate::client) origin: Arc<Origin>,
    pub(in crate::client) streams: Option<Arc<Streams>>,
    pub(in crate::client) key: Option<Arc<str>>,
    /// The table's tick when it was added, which no other task has.
    pub(super) serial: u64,
    status: Mutex<Status>,
    pub(super) changed: Notify,
}

/// A job or task that is to be followed.
pub(in crate::client) struct NewTask {
    pub(in crate::client) id: JobId,
    pub(in crate::client) origin: Arc<Origin>,
    pub(in crate::client) streams: Option<Arc<Streams>>,
    pub(in crate::client) key: Option<Arc<str>>,
    pub(in crate::client) state: JobState,
    /// Its place under the cap on queued jobs, which it gives up as it ends.
    pub(in crate::client) slot: Option<OwnedSemaphorePermit>,
}

impl NewTask {
    /// One whose state has yet to be asked for.
    pub(in crate::client) fn new(id: JobId, origin: &Arc<Origin>) -> Self {
        let (id, origin) = (id.with_origin(origin), origin.clone());
        Self { id, origin, streams: None, key: None, state: JobState::Unknown, slot: None }
    }
}

/// Where a job is, as far as the client has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The queue had it when it was last asked.
    Queued,
    /// Since this time it has shown an end that the scheduler may still turn into a requeue.
    Doubted(Instant),
    /// Since this time the queue has not had it.
    Absent(Instant),
}

pub(super) struct Status {
    pub(super) state: JobState,
    pub(super) attempt: u32,
    pub(super) phase: Phase,
    /// When the queue last showed its id.
    pub(super) seen: Instant,
    /// When the scheduler last showed that the id is still this job's.
    pub(super) confirmed: Instant,
    /// Polls that began before this tick saw it before the caller or the job itself changed it.
    pub(super) valid_from: u64,
    /// The latest full record. It is always there once the state is final.
    pub(super) record: Option<Arc<JobRecord>>,
    /// The last record that was seen of each earlier attempt.
    pub(super) earlier: Vec<Arc<JobRecord>>,
    /// What the latest attempt wrote as it started, where that has been read.
    pub(super) start: Option<Arc<Receipt>>,
    /// Whether the record is the node's, and the scheduler's fuller one has yet to be asked for.
    pub(super) lacks_details: bool,
    pub(super) was_cancelled: bool,
    /// Whether the client's own events tell of it. They leave out jobs that it only looked at.
    pub(super) is_published: bool,
    pub(super) slot: Option<OwnedSemaphorePermit>,
    pub(super) readers: Vec<Weak<Inbox>>,
}

impl Task {
    pub(super) fn new(new: NewTask, serial: u64, now: Instant) -> Self {
        let NewTask { id, origin, streams, key, state, slot } = new;
        let status = Status {
            state,
            attempt: 0,
            phase: Phase::Queued,
            seen: now,
            confirmed: now,
            valid_from: 0,
            record: None,
            earlier: Vec::new(),
            start: None,
            lacks_details: false,
            was_cancelled: false,
            is_published: false,
            slot,
            readers: Vec::new(),
        };
        Self { id, origin, streams, key, serial, status: Mutex::new(status), changed: Notify::new() }
    }

    pub(super) fn status(&self) -> MutexGuard<'_, Status> {
        lock(&self.status)
    }

    pub(in crate::client) fn state(&self) -> JobState {
        self.status().state
    }

    pub(in crate::client) fn record(&self) -> Arc<JobRecord> {
        let status = self.status();
        match &status.record {
            Some(record) if (record.state, record.attempt) == (status.state, status.attempt) => {
                record.clone()
            }
            _ => Arc::new(JobRecord {
                attempt: status.attempt,
                key: self.key.as_deref().map(Into::into),
                ..JobRecord::new(self.id.clone(), status.state)
            }),
        }
    }

    pub(in crate::client) fn earlier_attempts(&self) -> Vec<Arc<JobRecord>> {
        self.status().earlier.clone()
    }

    pub(in crate::client) fn start_receipt(&self) -> Option<Arc<Receipt>> {
        self.status().start.clone()
    }

    /// Whether it has left the queue, and how it ended is not known yet.
    pub(in crate::client) fn is_unsettled(&self) -> bool {
        let status = self.status();
        matches!(status.phase, Phase::Absent(_)) && !status.state.is_final()
    }

    pub(in crate::client) fn subject(&self, now: Instant) -> Subject {
        let status = self.status();
        Subject {
            id: self.id.clone(),
            origin: self.origin.clone(),
            known: status.record.clone(),
            last_state: status.state,
            was_cancelled: status.was_cancelled,
            absent_for: if let Phase::Absent(since) = status.phase {
                now - since
            } else {
                Default::default()
            },
            is_absent: false,
        }
    }
}

/// A job, a whole array or one task of it.
#[derive(Clone)]
pub(in crate::client) struct Tracked {
    pub(in crate::client) id: JobId,
    /// Never empty.
    pub(in crate::client) tasks: Arc<[Arc<Task>]>,
}

impl Tracked {
    pub(in crate::client) fn new(id: &JobId, tasks: Vec<Arc<Task>>) -> Self {
        // A task's id has the origin and the cluster's spelling.
        let whole = tasks[0].id.whole().with_origin(&tasks[0].origin);
        Self { id: id.index().map_or(whole.clone(), |index| whole.task(index)), tasks: tasks.into() }
    }

    pub(in crate::client) fn of(task: Arc<Task>) -> Self {
        Self { id: task.id.clone(), tasks: Arc::new([task]) }
    }
}
