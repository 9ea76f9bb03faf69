//! The caller's end of a batch.

use std::{
    collections::BTreeSet,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;

use super::{Client, Job, background::shut_down, submit::Report};
use crate::{Error, ErrorKind, Result};

/// The results of [`Client::submit_stream`]: each spec's place in the stream, from 0, with its job or its error.
///
/// Once it is dropped, or the client is shut down, no more specs are taken or sent.
#[must_use = "dropping it stops the submissions"]
pub struct Submissions {
    client: Client,
    reports: mpsc::UnboundedReceiver<Report>,
    /// How many specs the batch has taken, and the places of those that have no result yet.
    taken: usize,
    open: BTreeSet<usize>,
    stopped: Option<Error>,
}

impl Submissions {
    pub(super) fn new(client: Client, reports: mpsc::UnboundedReceiver<Report>) -> Self {
        Self { client, reports, taken: 0, open: BTreeSet::new(), stopped: None }
    }

    /// The next result, or `None` once every spec has had one. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<(usize, Result<Job>)> {
        StreamExt::next(self).await
    }

    /// The results of so many specs, in order. It ends only when the batch has, with all its notes written.
    pub(super) fn in_order(mut self, count: usize) -> impl Stream<Item = Result<Job>> + Send + Unpin {
        let mut results = vec![None; count];
        let (mut given, mut has_ended) = (0, false);
        stream::poll_fn(move |context| {
            while !has_ended && results.get(given).is_none_or(Option::is_none) {
                match ready!(self.poll_next_unpin(context)) {
                    Some((place, result)) if place < count => results[place] = Some(result),
                    Some(_) => {}
                    None => has_ended = true,
                }
            }
            let Some(result) = results.get_mut(given) else { return Poll::Ready(None) };
            given += 1;
            let untaken = || self.stopped.clone().unwrap_or_else(shut_down).with_may_have_applied(false);
            Poll::Ready(Some(result.take().unwrap_or_else(|| Err(untaken().during("submit")))))
        })
    }
}

impl Stream for Submissions {
    type Item = (usize, Result<Job>);

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            match ready!(this.reports.poll_recv(context)) {
                Some(Report::Result(place, result)) => {
                    this.open.remove(&place);
                    return Poll::Ready(Some((place, result.map(|job| Job::new(&this.client, job)))));
                }
                Some(Report::Taken(count)) => {
                    this.open.extend(this.taken..this.taken + count);
                    this.taken += count;
                }
                Some(Report::Stopped(error)) => {
                    // Otherwise a stream that panicked would look like one that had ended.
                    if error.kind() == ErrorKind::Internal && this.open.is_empty() {
                        this.open.insert(this.taken);
                    }
                    this.stopped = Some(error);
                }
                None => {
                    // A batch that says nothing was stopped where it was, as with its runtime.
                    let error =
                        this.stopped.clone().unwrap_or_else(|| shut_down().with_may_have_applied(true));
                    return Poll::Ready(
                        this.open.pop_first().map(|place| (place, Err(error.during("submit")))),
                    );
                }
            }
        }
    }
}

impl fmt::Debug for Submissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submissions").field("open", &self.open.len()).finish_non_exhaustive()
    }
}
