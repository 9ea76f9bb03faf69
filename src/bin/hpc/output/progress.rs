//! Saying what the command waits for.
//!
//! On a terminal that is a line which the next one replaces. Elsewhere it is one remark, after two seconds.

use std::{
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use hpc_sdk::Client;
use tokio::time::{Instant, interval_at, sleep};

use super::{remark, table::cut};

pub(crate) const LONG_WAIT: Duration = Duration::from_secs(2);
const FIRST_SHOWN_AFTER: Duration = Duration::from_millis(300);
const SHOWN_EVERY: Duration = Duration::from_millis(500);

static IS_SHOWN: AtomicBool = AtomicBool::new(false);
static HAS_PRINTED: AtomicBool = AtomicBool::new(false);
static IS_WAIT_NAMED: AtomicBool = AtomicBool::new(false);

/// Whether the command has given any of its results.
pub(crate) fn has_printed() -> bool {
    HAS_PRINTED.load(Relaxed)
}

/// Makes room for results.
pub(super) fn clear() {
    HAS_PRINTED.store(true, Relaxed);
    erase();
}

pub(super) fn erase() {
    if IS_SHOWN.swap(false, Relaxed) {
        let _ = write!(io::stderr(), "\r\x1b[K");
    }
}

fn show(text: &str) {
    IS_SHOWN.store(true, Relaxed);
    // A line that wraps cannot be replaced.
    let width = terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
    let _ = write!(io::stderr(), "\r\x1b[K{}", cut(text, width.saturating_sub(1)));
}

/// Runs a future, and says what it waits for, if `what` names anything.
pub(crate) async fn showing<T>(mut what: impl FnMut() -> Option<String>, work: impl Future<Output = T>) -> T {
    let was_named = IS_WAIT_NAMED.swap(true, Relaxed);
    let commentary = async {
        if !io::stderr().is_terminal() {
            sleep(LONG_WAIT).await;
            if let Some(what) = what() {
                remark(format_args!("waiting for {what}"));
            }
            return std::future::pending().await;
        }
        let mut ticks = interval_at(Instant::now() + FIRST_SHOWN_AFTER, SHOWN_EVERY);
        loop {
            ticks.tick().await;
            if let Some(what) = what() {
                show(&format!("waiting for {what}"));
            }
        }
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        never = commentary => never,
    };
    IS_WAIT_NAMED.store(was_named, Relaxed);
    erase();
    result
}

pub(crate) async fn waiting_for<T>(what: &str, work: impl Future<Output = T>) -> T {
    showing(|| Some(what.to_owned()), work).await
}

/// Runs a whole command. If it has been silent for long, and not said why, then the scheduler is slow.
pub(crate) async fn explaining_silence<T>(command: impl Future<Output = T>) -> T {
    let commentary = async {
        sleep(LONG_WAIT).await;
        if !has_printed() && !IS_WAIT_NAMED.load(Relaxed) {
            remark(format_args!("waiting for the scheduler to answer"));
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        result = command => result,
        never = commentary => never,
    }
}

/// Runs a future, and passes on what holds the client up meanwhile, such as a full quota.
pub(crate) async fn with_notices<T>(client: &Client, work: impl Future<Output = T>) -> T {
    let mut events = client.notices();
    let commentary = async {
        let mut last = None;
        while let Some(event) = events.next().await {
            if let Some(error) = event.cause_of_wait()
                && last.replace(error.kind()) != Some(error.kind())
            {
                remark(format_args!("still waiting: {}", error.cause_text()));
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        result = work => result,
        never = commentary => never,
    }
}
