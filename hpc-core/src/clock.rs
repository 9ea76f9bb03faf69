//! The time of day, in step with tokio's clock.

use std::time::{Duration, Instant, SystemTime};

/// The system's time, plus whatever a paused test clock has run ahead.
pub(crate) fn now() -> SystemTime {
    let ahead = tokio::time::Instant::now().into_std().saturating_duration_since(Instant::now());
    SystemTime::now() + ahead
}

/// How long ago a time was, or `None` if it is yet to come.
pub(crate) fn since(time: SystemTime) -> Option<Duration> {
    now().duration_since(time).ok()
}
