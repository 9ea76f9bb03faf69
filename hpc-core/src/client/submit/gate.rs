//! Limits on how fast and how much is submitted. All of a client's submissions share them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::{Instant, sleep_until},
};

use super::pack::{MAX_SCRIPT_BYTES, SMALL_SCRIPT_BYTES, ScriptBytes};
use crate::{JobSpec, lock, profile::Limits};

/// What a site's quotas are counted for. One that is full holds up no submission to another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct QuotaScope {
    queue: Option<String>,
    account: Option<String>,
    qos: Option<String>,
    /// A native option may name any of those.
    native: Vec<(String, Option<String>)>,
    /// A GPU job that names no queue may be sent to another than the default.
    has_gpus: bool,
}

impl QuotaScope {
    pub(super) fn of(spec: &JobSpec) -> Self {
        Self {
            queue: spec.queue.clone(),
            account: spec.account.clone(),
            qos: spec.qos.clone(),
            native: spec.native.iter().map(|option| (option.name.clone(), option.value.clone())).collect(),
            has_gpus: spec.gpus.is_some(),
        }
    }
}

pub(super) struct Gate {
    under_way: Semaphore,
    gap: Option<Duration>,
    next_turn: Mutex<Instant>,
    slots: Option<(Arc<Semaphore>, u32)>,
    /// The most tasks in a packed array, lowered by refusals.
    array_limit: AtomicU32,
    /// The most bytes in a script, lowered by refusals.
    script_limit: AtomicUsize,
    quota_locks: Mutex<HashMap<QuotaScope, Arc<tokio::sync::Mutex<()>>>>,
}

impl Gate {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            under_way: Semaphore::new(limits.concurrent_submits as usize),
            gap: limits.submits_per_second.and_then(|rate| Duration::try_from_secs_f64(1.0 / rate).ok()),
            next_turn: Mutex::new(Instant::now()),
            slots: limits.max_queued.map(|cap| (Arc::new(Semaphore::new(cap as usize)), cap)),
            array_limit: AtomicU32::new(limits.max_array_tasks.unwrap_or(u32::MAX)),
            script_limit: AtomicUsize::new(MAX_SCRIPT_BYTES),
            quota_locks: Mutex::default(),
        }
    }

    /// Waits until one submission may be sent.
    pub(super) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        let permit = self.under_way.acquire().await.ok();
        if let Some(gap) = self.gap {
            let turn = {
                let mut next = lock(&self.next_turn);
                let turn = Instant::now().max(*next);
                *next = turn + gap;
                turn
            };
            sleep_until(turn).await;
        }
        permit
    }

    /// The profile's cap on queued jobs.
    pub(super) fn cap(&self) -> Option<u32> {
        Some(self.slots.as_ref()?.1)
    }

    /// Waits until `least` more jobs may be queued, and takes room for up to `most`. `None` with no cap.
    pub(super) async fn slots(&self, least: usize, most: usize) -> Option<OwnedSemaphorePermit> {
        let (slots, cap) = self.slots.as_ref()?;
        let mut taken = slots.clone().acquire_many_owned(least.min(*cap as usize) as u32).await.ok()?;
        let more = slots.available_permits().min(most.saturating_sub(taken.num_permits()));
        if let Ok(more) = slots.clone().try_acquire_many_owned(more as u32) {
            taken.merge(more);
        }
        Some(taken)
    }

    /// Held by the one caller that tries a full quota again, while the others queue up behind it.
    pub(super) fn quota_lock(&self, scope: &QuotaScope) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = lock(&self.quota_locks);
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(scope.clone()).or_default().clone()
    }

    pub(super) fn array_limit(&self) -> usize {
        self.array_limit.load(Ordering::Relaxed) as usize
    }

    pub(super) fn script_limit(&self) -> usize {
        self.script_limit.load(Ordering::Relaxed)
    }

    /// Lowers the limit after a refusal of so many packed specs, and says whether they can be sent in a smaller form.
    pub(super) fn script_was_too_large(&self, bytes: ScriptBytes, specs: usize) -> bool {
        let limit = match bytes {
            ScriptBytes::Short(_) if specs == 1 => {
                // The cause is this one job, perhaps its name, and the others must not pay for it.
                self.script_limit.store(MAX_SCRIPT_BYTES, Ordering::Relaxed);
                return false;
            }
            ScriptBytes::Whole(bytes) if specs == 1 => (bytes / 2).min(SMALL_SCRIPT_BYTES),
            ScriptBytes::Whole(bytes) | ScriptBytes::Short(bytes) => bytes / 2,
        };
        self.script_limit.fetch_min(limit, Ordering::Relaxed);
        true
    }

    /// Steps down through the limits that sites usually have, and then by halves.
    pub(super) fn array_was_too_large(&self, tasks: usize) {
        let usual = [10_000, 1_000].into_iter().find(|limit| *limit < tasks).unwrap_or(tasks / 2);
        self.array_limit.fetch_min(usual.max(1) as u32, Ordering::Relaxed);
    }
}
