//! When the poller may ask the scheduler.

use std::time::Duration;

use tokio::time::Instant;

/// Polls that may come at once after a quiet spell.
const BURST: u32 = 10;
/// The part of the burst that regular polls leave for jobs that are seen to end.
const RESERVE: u32 = 6;

/// A token bucket, kept as the time at which it will be full again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    interval: Duration,
    full_at: Instant,
}

impl Budget {
    pub(super) fn new(interval: Duration) -> Self {
        Self { interval, full_at: Instant::now() }
    }

    /// The earliest time, from `wanted` on, at which a poll can be paid for.
    pub(super) fn allows(&self, wanted: Instant, is_urgent: bool) -> Instant {
        let may_owe = self.interval * (if is_urgent { BURST } else { BURST - RESERVE } - 1);
        self.full_at.checked_sub(may_owe).map_or(wanted, |earliest| earliest.max(wanted))
    }

    pub(super) fn spend(&mut self) {
        self.full_at = self.full_at.max(Instant::now()) + self.interval;
    }
}
