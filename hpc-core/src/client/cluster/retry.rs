//! The ways of repeating a scheduler call.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use tokio::time::Instant;

use crate::{Error, ErrorKind, Result};

fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250))
        .with_max_delay(Duration::from_secs(15))
}

/// Growing pauses, without end.
pub(in crate::client) fn pauses() -> impl FnMut() -> Duration {
    let mut pauses = backoff().without_max_times().build();
    move || pauses.next().unwrap_or_default()
}

/// Repeats a read through a hiccup, while someone waits for the answer.
pub(in crate::client) async fn briefly<T, F: Future<Output = Result<T>>>(
    call: impl FnMut() -> F,
) -> Result<T> {
    let end = Instant::now() + Duration::from_secs(30);
    call.retry(backoff().with_max_times(4)).when(|error| error.is_temporary() && Instant::now() < end).await
}

/// Repeats a call until `end`, for failures that `may_pass`.
pub(in crate::client) async fn patiently<T, F: Future<Output = Result<T>>>(
    end: Instant,
    may_pass: impl Fn(&Error) -> bool,
    call: impl FnMut() -> F,
) -> Result<T> {
    call.retry(backoff().without_max_times()).when(|error| may_pass(error) && Instant::now() < end).await
}

pub(in crate::client) fn is_an_outage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout)
}
