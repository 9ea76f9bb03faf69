//! Choosing between a query for all users' states and several that name the jobs.

use std::sync::atomic::{AtomicBool, Ordering};

/// Up to this many separate jobs are always asked for by id.
const ALWAYS_NAMED: usize = 1000;

/// Remembers whether the queue is mostly the caller's. Naming the jobs is then no narrower, and takes more calls.
#[derive(Debug, Default)]
pub(crate) struct Breadth {
    is_mostly_others: AtomicBool,
}

impl Breadth {
    /// Whether to ask for all jobs, when so many are wanted.
    pub(crate) fn asks_for_all(&self, wanted: usize) -> bool {
        wanted > ALWAYS_NAMED && !self.is_mostly_others.load(Ordering::Relaxed)
    }

    /// Takes in the size of a reply with all jobs.
    pub(crate) fn note(&self, wanted: usize, listed: usize) {
        self.is_mostly_others.store(listed > 2 * wanted, Ordering::Relaxed);
    }
}
