//! Scheduler calls, each in a span, and the ways of repeating them.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use tokio::time::Instant;
use tracing::{Instrument, Span, debug_span};

use crate::{
    Accepted, Capabilities, Control, Error, ErrorKind, JobQuery, Listing, Node, Preview, Queue, Result,
    Scheduler, Submission,
};

pub(super) struct Calls(pub(super) Arc<dyn Scheduler>);

async fn traced<T>(span: Span, call: impl Future<Output = Result<T>>) -> Result<T> {
    let result = call.instrument(span.clone()).await;
    span.in_scope(|| result.inspect_err(|error| tracing::debug!(%error, "the call failed")))
}

impl Calls {
    pub(super) async fn capabilities(&self) -> Result<Capabilities> {
        traced(debug_span!("capabilities"), self.0.capabilities()).await
    }

    pub(super) async fn preview(&self, submission: &Submission) -> Result<Preview> {
        traced(debug_span!("preview"), self.0.preview(submission)).await
    }

    pub(super) async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let span =
            debug_span!("submit", name = submission.spec().display_name(), comment = submission.comment());
        traced(span, self.0.submit(submission)).await
    }

    pub(super) async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        if query.is_empty() {
            return Ok(Listing::default());
        }
        let span =
            debug_span!("jobs", ids = query.ids.as_ref().map(|ids| ids.len()), state_only = query.state_only);
        traced(span, self.0.jobs(query)).await
    }

    /// `None` where the cluster keeps no history.
    pub(super) async fn history(&self, query: &JobQuery) -> Result<Option<Listing>> {
        if query.is_empty() {
            return Ok(Some(Listing::default()));
        }
        let span = debug_span!("history", ids = query.ids.as_ref().map(|ids| ids.len()));
        match traced(span, self.0.history(query)).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            listing => listing.map(Some),
        }
    }

    pub(super) async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let span = debug_span!("control", action = %request.action, ids = request.ids.len());
        match traced(span, self.0.control(request)).await? {
            results if results.len() == request.ids.len() => Ok(results),
            _ => Err(Error::new(ErrorKind::Protocol, "the backend did not answer for each job")
                .with_may_have_applied(true)),
        }
    }

    pub(super) async fn nodes(&self) -> Result<Vec<Node>> {
        traced(debug_span!("nodes"), self.0.nodes()).await
    }

    pub(super) async fn queues(&self) -> Result<Vec<Queue>> {
        traced(debug_span!("queues"), self.0.queues()).await
    }
}

fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250))
        .with_max_delay(Duration::from_secs(15))
}

/// Growing pauses, without end.
pub(super) fn pauses() -> impl FnMut() -> Duration {
    let mut pauses = backoff().without_max_times().build();
    move || pauses.next().unwrap_or_default()
}

/// Repeats a read through a hiccup, while someone waits for the answer.
pub(super) async fn briefly<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    let end = Instant::now() + Duration::from_secs(30);
    call.retry(backoff().with_max_times(4)).when(|error| error.is_temporary() && Instant::now() < end).await
}

/// Repeats a call through an outage, for failures that `is_safe` allows.
pub(super) async fn patiently<T, F: Future<Output = Result<T>>>(
    end: Instant,
    is_safe: impl Fn(&Error) -> bool,
    call: impl FnMut() -> F,
) -> Result<T> {
    let can_repeat = |error: &Error| error.is_temporary() && is_safe(error) && Instant::now() < end;
    call.retry(backoff().without_max_times()).when(can_repeat).await
}
