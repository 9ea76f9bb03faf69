//! Reading past jobs while the scheduler's controller is away.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use hpc_core::{
    Accepted, Error, ErrorKind, JobRecord, JobState, Node, Preview, Queue, Result, Scheduler, Submission,
    backend::{Capabilities, Control, JobQuery, Listing, async_trait},
};

/// A scheduler whose live queue is its history. What has not ended there may have by now, so its state is unknown.
pub(crate) struct HistoryOnly(pub(crate) Arc<dyn Scheduler>);

fn refuse<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "this connection only reads history")
        .with_hint("connect in the usual way once the controller is back"))
}

#[async_trait]
impl Scheduler for HistoryOnly {
    async fn capabilities(&self) -> Result<Capabilities> {
        self.0.capabilities().await
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        let mut query = query.clone();
        query.state_only = false;
        if query.ids.is_none() {
            query.since = Some(SystemTime::now());
        }
        let mut listing = self.0.history(&query).await?;
        let latest: BTreeMap<_, _> =
            listing.records.drain(..).map(|record| (record.id.clone(), record)).collect();
        // A job that seemed to be missing from the queue would in time be taken for lost.
        let is_known =
            |id| latest.range(id..).next().is_some_and(|(next, _)| hpc_core::JobId::covers(id, next));
        if let Some(id) = query.ids.iter().flatten().find(|id| !is_known(*id)) {
            let cause = format!("the controller does not answer, and accounting has no job {id}");
            return Err(Error::new(ErrorKind::Unavailable, cause).with_hint("try again later"));
        }
        listing.records = latest.into_values().map(unknown_unless_ended).collect();
        Ok(listing)
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        self.0.history(query).await
    }

    async fn preview(&self, _: &Submission) -> Result<Preview> {
        refuse()
    }

    async fn submit(&self, _: &Submission) -> Result<Accepted> {
        refuse()
    }

    async fn control(&self, _: &Control) -> Result<Vec<Result<()>>> {
        refuse()
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        refuse()
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        refuse()
    }
}

fn unknown_unless_ended(mut record: JobRecord) -> JobRecord {
    if !record.state.is_final() {
        record.reason = Some(format!("last known as {}", record.state));
        record.state = JobState::Unknown;
    }
    record
}
