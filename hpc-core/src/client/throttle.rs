//! Limits on how fast and how much is submitted.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch},
    time::{Instant, sleep_until},
};

use crate::{lock, profile::Limits};

pub(super) struct Throttle {
    under_way: Semaphore,
    cancels: watch::Sender<usize>,
    gap: Option<Duration>,
    next_turn: Mutex<Instant>,
    slots: Option<(Arc<Semaphore>, u32)>,
    /// The most tasks in a packed array, lowered by refusals.
    array_limit: AtomicU32,
    /// Told when a job ends, which may leave room under a quota.
    pub(super) room: Notify,
    /// Held by the one caller that tries a full quota, while the others queue up behind it.
    pub(super) at_the_door: tokio::sync::Mutex<()>,
}

pub(super) struct Cancelling<'a>(&'a watch::Sender<usize>);

impl Drop for Cancelling<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Throttle {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            under_way: Semaphore::new(limits.concurrent_submits as usize),
            cancels: watch::Sender::new(0),
            gap: limits.submits_per_second.and_then(|rate| Duration::try_from_secs_f64(1.0 / rate).ok()),
            next_turn: Mutex::new(Instant::now()),
            slots: limits.max_queued.map(|cap| (Arc::new(Semaphore::new(cap as usize)), cap)),
            array_limit: AtomicU32::new(limits.max_array_tasks.unwrap_or(u32::MAX)),
            room: Notify::new(),
            at_the_door: tokio::sync::Mutex::new(()),
        }
    }

    /// Submissions wait while this lives.
    pub(super) fn cancelling(&self) -> Cancelling<'_> {
        self.cancels.send_modify(|count| *count += 1);
        Cancelling(&self.cancels)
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
        let _ = self.cancels.subscribe().wait_for(|count| *count == 0).await;
        permit
    }

    pub(super) fn is_capped(&self) -> bool {
        self.slots.is_some()
    }

    /// Waits until `least` more jobs may be queued, and takes room for up to `most`. `None` with no cap.
    pub(super) async fn slots(&self, least: usize, most: usize) -> Option<OwnedSemaphorePermit> {
        let (slots, cap) = self.slots.as_ref()?;
        let mut taken = slots.clone().acquire_many_owned(least.min(*cap as usize) as u32).await.ok()?;
        let more = slots.available_permits().min(most.saturating_sub(taken.num_permits()));
        slots.clone().try_acquire_many_owned(more as u32).into_iter().for_each(|more| taken.merge(more));
        Some(taken)
    }

    pub(super) fn array_limit(&self) -> usize {
        self.array_limit.load(Ordering::Relaxed) as usize
    }

    /// Steps down through the limits that sites usually have, and then by halves.
    pub(super) fn array_was_too_large(&self, tasks: usize) {
        let usual = [10_000, 1_000].into_iter().find(|limit| *limit < tasks).unwrap_or(tasks / 2);
        self.array_limit.fetch_min(usual.max(1) as u32, Ordering::Relaxed);
    }
}
