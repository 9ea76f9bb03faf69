//! The cluster as the rest of the client sees it: its scheduler, its identity, its files and its store.

mod cards;
mod identity;
mod inventory;
pub(super) mod retry;
mod site;

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use tokio::{
    sync::{OnceCell, watch},
    time::Instant,
};
use tracing::{Instrument, Span, debug_span};

pub(super) use self::site::Site;
use crate::{
    Accepted, Action, Capabilities, Control, Error, ErrorKind, Feature, JobId, JobQuery, Listing, Node,
    Preview, Profile, Queue, Result, Scheduler, Submission, origin::ClusterIdentity, state::store::Store,
};

pub(super) struct Cluster {
    scheduler: Arc<dyn Scheduler>,
    profile: Profile,
    site: OnceCell<Site>,
    store: OnceCell<identity::OwnStore>,
    inventory: inventory::Cache,
    /// How many cancels are under way. Submissions let them go first.
    cancels: watch::Sender<usize>,
}

struct Cancelling<'a>(&'a watch::Sender<usize>);

impl Drop for Cancelling<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Makes a call in a span. A panic in the backend becomes an error, so that it reaches whoever waits.
async fn traced<T>(span: Span, call: impl Future<Output = Result<T>>) -> Result<T> {
    let result =
        AssertUnwindSafe(call).catch_unwind().instrument(span.clone()).await.unwrap_or_else(|panic| {
            let message =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::new(ErrorKind::Internal, "the backend panicked")
                .with_reply(message.unwrap_or_default())
                .with_hint("if it is a mock, tell it to expect this call; otherwise report it")
                .with_may_have_applied(true))
        });
    span.in_scope(|| result.inspect_err(|error| tracing::debug!(%error, "the call failed")))
}

/// The error for a listing with a row that cannot be read. That may be any job's, so absence proves nothing.
pub(super) fn unreadable(listing: &Listing) -> Option<Error> {
    let row = listing.unreadable.first()?;
    Some(Error::protocol("a row of the scheduler's reply cannot be read", row))
}

impl Cluster {
    pub(super) fn new(scheduler: Arc<dyn Scheduler>, profile: Profile) -> Self {
        Self {
            scheduler,
            profile,
            site: OnceCell::new(),
            store: OnceCell::new(),
            inventory: inventory::Cache::default(),
            cancels: watch::Sender::new(0),
        }
    }

    pub(super) fn scheduler(&self) -> &dyn Scheduler {
        &*self.scheduler
    }

    pub(super) fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The time until which something that starts now waits out an outage.
    pub(super) fn end_of_patience(&self) -> Instant {
        Instant::now() + self.profile.limits.patience
    }

    pub(super) async fn site(&self) -> Result<&Site> {
        self.site.get_or_try_init(|| Box::pin(Site::learn(self))).await
    }

    /// Has ids shown as this cluster writes them, once that is known.
    pub(super) fn spell<'a>(&self, ids: impl IntoIterator<Item = &'a mut JobId>) {
        if let Some(site) = self.site.get() {
            for id in ids {
                site.spell(id);
            }
        }
    }

    fn spelt(&self, mut listing: Listing) -> Listing {
        self.spell(listing.records.iter_mut().map(|record| &mut record.id));
        listing
    }

    async fn own_store(&self) -> Result<&identity::OwnStore> {
        self.store.get_or_try_init(|| Box::pin(identity::find_store(self))).await
    }

    pub(super) async fn store(&self) -> Result<&Store> {
        Ok(&self.own_store().await?.store)
    }

    /// The store, if it is sure to be the one that other processes keep this cluster's keys in.
    pub(super) async fn key_store(&self) -> Result<&Store> {
        let own = self.own_store().await?;
        if own.is_guessed { Err(identity::unnamed()) } else { Ok(&own.store) }
    }

    /// Refuses what belongs to another cluster.
    pub(super) async fn check_is(&self, other: &ClusterIdentity) -> Result<()> {
        let here = &self.site().await?.identity;
        let cause = if other.name != here.name {
            format!("it is on cluster {:?}, and this is {:?}", other.name, here.name)
        } else if other.address.may_be(&here.address)
            || self.own_store().await?.addresses.contains(&other.address)
        {
            return Ok(());
        } else {
            format!("it is on another cluster that is also named {:?}", other.name)
        };
        let hint = if self.site().await?.capabilities.is_named_by_route {
            "use a client for that cluster; if this is it, set `cluster` in the profile to its name"
        } else {
            "use a client for that cluster"
        };
        Err(Error::new(ErrorKind::Invalid, cause).with_hint(hint))
    }

    async fn capabilities(&self) -> Result<Capabilities> {
        traced(debug_span!("capabilities"), async { self.scheduler.capabilities().await }).await
    }

    pub(super) async fn preview(&self, submission: &Submission) -> Result<Preview> {
        traced(debug_span!("preview"), async { self.scheduler.preview(submission).await }).await
    }

    pub(super) async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let span =
            debug_span!("submit", name = submission.spec().display_name(), comment = submission.comment());
        let mut accepted = traced(span, async { self.scheduler.submit(submission).await }).await?;
        self.spell([&mut accepted.id]);
        Ok(accepted)
    }

    pub(super) async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        if query.is_empty() {
            return Ok(Listing::default());
        }
        let span =
            debug_span!("jobs", ids = query.ids.as_ref().map(|ids| ids.len()), state_only = query.state_only);
        traced(span, async { self.scheduler.jobs(query).await }).await.map(|listing| self.spelt(listing))
    }

    /// `None` where the cluster keeps no history.
    pub(super) async fn history(&self, query: &JobQuery) -> Result<Option<Listing>> {
        if query.is_empty() {
            return Ok(Some(Listing::default()));
        }
        let span = debug_span!("history", ids = query.ids.as_ref().map(|ids| ids.len()));
        match traced(span, async { self.scheduler.history(query).await }).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            listing => listing.map(|listing| Some(self.spelt(listing))),
        }
    }

    pub(super) async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        if request.ids.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(feature) = Feature::of_action(request.action) {
            self.site().await?.rules().require(feature)?;
        }
        let _goes_first = (request.action == Action::Cancel).then(|| {
            self.cancels.send_modify(|count| *count += 1);
            Cancelling(&self.cancels)
        });
        let span = debug_span!("control", action = %request.action, ids = request.ids.len());
        let results = traced(span, async { self.scheduler.control(request).await }).await?;
        if results.len() != request.ids.len() {
            let error = Error::new(ErrorKind::Protocol, "the backend did not answer for each job");
            return Err(error.with_may_have_applied(true));
        }
        Ok(results)
    }

    pub(super) async fn until_no_cancel_is_under_way(&self) {
        let _ = self.cancels.subscribe().wait_for(|count| *count == 0).await;
    }

    pub(super) async fn nodes(&self) -> Result<Vec<Node>> {
        let mut nodes = traced(debug_span!("nodes"), async { self.scheduler.nodes().await }).await?;
        self.add_seen_gpus(&mut nodes).await;
        Ok(nodes)
    }

    pub(super) async fn queues(&self) -> Result<Vec<Queue>> {
        traced(debug_span!("queues"), async { self.scheduler.queues().await }).await
    }
}
