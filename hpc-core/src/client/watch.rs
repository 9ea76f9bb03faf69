//! What a client knows of each job that it follows.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::Instant,
};

use super::{Client, events::Queue};
use crate::{JobId, JobRecord, JobState, Streams, Tag, lock, state::record::Receipt};

/// Where a job came from. The tasks of one submission share it.
#[derive(Debug)]
pub(super) struct Origin {
    pub(super) cluster: Arc<str>,
    pub(super) tag: Option<Tag>,
    pub(super) submitted: Option<SystemTime>,
    /// Whether this client has had the job in sight since it submitted it.
    pub(super) is_first_hand: bool,
    pub(super) notes: Vec<String>,
}

/// One job or array task.
pub(super) struct Watch {
    pub(super) id: JobId,
    pub(super) origin: Arc<Origin>,
    pub(super) streams: Option<Arc<Streams>>,
    status: Mutex<Status>,
    pub(super) changed: Notify,
}

pub(super) struct Status {
    pub(super) state: JobState,
    pub(super) attempt: u32,
    /// The latest full record. It is always there once the state is final.
    pub(super) record: Option<Arc<JobRecord>>,
    /// What the latest attempt wrote as it started, where that has been read.
    pub(super) start: Option<Arc<Receipt>>,
    /// Whether the record is the node's, and the scheduler's fuller one has yet to be asked for.
    pub(super) lacks_details: bool,
    /// When the live queue last showed it.
    pub(super) seen: Instant,
    pub(super) absent_since: Option<Instant>,
    /// Since when it has shown an end that the scheduler may still turn into a requeue.
    pub(super) doubted_since: Option<Instant>,
    /// Whether the scheduler took a cancel from this client.
    pub(super) is_cancelled: bool,
    /// How many more early looks it is due, because there are signs that it is ending.
    pub(super) looks_due: u8,
    /// Polls that began before this tick saw it before the caller changed it.
    pub(super) valid_from: u64,
    pub(super) slot: Option<OwnedSemaphorePermit>,
    pub(super) followers: Vec<std::sync::Weak<Queue>>,
}

impl Watch {
    pub(super) fn new(
        id: JobId,
        origin: Arc<Origin>,
        streams: Option<Arc<Streams>>,
        state: JobState,
    ) -> Arc<Self> {
        let status = Status {
            state,
            attempt: 0,
            record: None,
            start: None,
            lacks_details: false,
            seen: Instant::now(),
            absent_since: None,
            doubted_since: None,
            is_cancelled: false,
            looks_due: 0,
            valid_from: 0,
            slot: None,
            followers: Vec::new(),
        };
        Arc::new(Self { id, origin, streams, status: Mutex::new(status), changed: Notify::new() })
    }

    pub(super) fn status(&self) -> MutexGuard<'_, Status> {
        lock(&self.status)
    }

    fn is_followed(self: &Arc<Self>, even_if_unheld: bool) -> bool {
        let status = self.status();
        !status.state.is_final() && (even_if_unheld || Arc::strong_count(self) > 1 || status.slot.is_some())
    }

    pub(super) fn state(&self) -> JobState {
        self.status().state
    }

    pub(super) fn record(&self) -> Arc<JobRecord> {
        let status = self.status();
        match &status.record {
            Some(record) if record.state == status.state => record.clone(),
            _ => Arc::new(JobRecord {
                attempt: status.attempt,
                ..JobRecord::new(self.id.clone(), status.state)
            }),
        }
    }

    /// Whether a full record is of this job, and not of another that was given its id.
    pub(super) fn is(&self, record: &JobRecord, is_live: bool) -> bool {
        if let Some(tag) = Tag::of(record) {
            return self.origin.tag.as_ref() == Some(&tag);
        }
        // Accounting may leave out the comment, and anyone may change it.
        let exact = self.status().record.as_ref().and_then(|known| known.submitted);
        let (Some(ours), Some(theirs)) = (exact.or(self.origin.submitted), record.submitted) else {
            return true;
        };
        let leeway = Duration::from_secs(match is_live {
            _ if exact.is_none() && self.origin.is_first_hand => 86_400,
            true => 3,
            false => 60,
        });
        match theirs.duration_since(ours) {
            Ok(later) => later <= leeway || record.attempt > 0,
            Err(earlier) => earlier.duration() <= leeway,
        }
    }
}

type Key = (JobId, Option<Tag>);

/// The jobs that have not ended.
#[derive(Default)]
pub(super) struct Registry {
    watches: Mutex<BTreeMap<Key, Arc<Watch>>>,
    ticks: AtomicU64,
}

fn key(watch: &Watch) -> Key {
    (watch.id.clone(), watch.origin.tag.clone())
}

impl Registry {
    /// A number that is higher at each call.
    pub(super) fn tick(&self) -> u64 {
        self.ticks.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Adds a watch, or gives the one that already follows the same job.
    pub(super) fn add(&self, watch: Arc<Watch>) -> Arc<Watch> {
        lock(&self.watches).entry(key(&watch)).or_insert(watch).clone()
    }

    /// Follows a job with this very watch, even if another follows it too.
    pub(super) fn restore(&self, watch: &Arc<Watch>) {
        if !Arc::ptr_eq(&self.add(watch.clone()), watch) {
            let spare = Tag::new("again", "0", self.tick());
            lock(&self.watches).insert((watch.id.clone(), Some(spare)), watch.clone());
        }
    }

    /// The watches of a job, or of an array's tasks.
    pub(super) fn covered_by(&self, id: &JobId) -> Vec<Arc<Watch>> {
        let watches = lock(&self.watches);
        let from_id = watches.range((id.clone(), None)..).map(|(_, watch)| watch);
        from_id.take_while(|watch| id.covers(&watch.id)).cloned().collect()
    }

    /// Forgets the jobs that have ended or that nobody follows any more, and gives the rest, in order of id.
    pub(super) fn prune(&self, keep_unheld: bool) -> Vec<Arc<Watch>> {
        let mut watches = lock(&self.watches);
        let mut open = Vec::with_capacity(watches.len());
        watches.retain(|_, watch| watch.is_followed(keep_unheld).then(|| open.push(watch.clone())).is_some());
        open
    }

    /// Whether any job is still followed. If none is, all are forgotten.
    pub(super) fn has_open(&self, keep_unheld: bool) -> bool {
        let has_open = lock(&self.watches).values().rev().any(|watch| watch.is_followed(keep_unheld));
        has_open || !self.prune(keep_unheld).is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.watches).is_empty()
    }
}

impl Client {
    /// Records a new state, and tells whoever waits. Nothing changes a job that has ended.
    pub(super) fn update(&self, watch: &Arc<Watch>, state: JobState, record: Option<Arc<JobRecord>>) {
        let mut status = watch.status();
        if status.state.is_final() {
            return;
        }
        let is_waiting = |state| matches!(state, JobState::Pending | JobState::Held);
        let has_gone_back =
            matches!(status.state, JobState::Running | JobState::Suspended) && is_waiting(state);
        let counted = record.as_ref().map(|record| record.attempt).filter(|attempt| *attempt > 0);
        let attempt = counted.unwrap_or(status.attempt + u32::from(has_gone_back));
        let is_news = (state, attempt) != (status.state, status.attempt);
        if attempt != status.attempt {
            status.is_cancelled = false;
        }
        (status.state, status.attempt, status.doubted_since) = (state, attempt, None);
        if let Some(mut record) = record {
            if record.attempt != attempt {
                Arc::make_mut(&mut record).attempt = attempt;
            }
            status.record = Some(record);
        }
        if state.is_final() {
            status.slot = None;
        }
        drop(status);
        if is_news {
            self.announce(watch);
        }
    }

    /// Takes a job's own word that it has started, with no poll.
    pub(super) fn note_start(&self, watch: &Arc<Watch>, receipt: &Arc<Receipt>) {
        let mut status = watch.status();
        if receipt.attempt < status.attempt || status.state.is_final() || status.absent_since.is_some() {
            return;
        }
        status.start = Some(receipt.clone());
        let is_waiting = matches!(status.state, JobState::Pending | JobState::Held);
        if !is_waiting && receipt.attempt == status.attempt {
            return;
        }
        let own = receipt.record(&watch.id);
        let record = match status.record.as_deref().cloned() {
            Some(known) => JobRecord {
                state: own.state,
                reason: None,
                attempt: own.attempt,
                started: own.started,
                nodes: own.nodes,
                ..known
            },
            None => own,
        };
        (status.valid_from, status.lacks_details) = (self.0.watched.tick(), true);
        drop(status);
        self.update(watch, JobState::Running, Some(Arc::new(record)));
    }

    pub(super) fn announce(&self, watch: &Arc<Watch>) {
        watch.changed.notify_waiters();
        self.0.subscribers.tell_of(watch);
        if watch.state().is_final() {
            self.0.throttle.room.notify_waiters();
        }
    }
}
