//! The submitter: takes specs to jobs, each queued once.
//!
//! A [batch] holds one caller's specs, and takes them through [round]s. A round looks up [keys], [pack]s what is left,
//! notes its intents and [send]s, within the limits of the [gate]. What gets no reply goes to [doubt].

mod batch;
mod dependencies;
mod doubt;
mod gate;
mod keys;
mod pack;
mod plan;
mod round;
mod send;

use std::{
    collections::HashSet,
    panic::AssertUnwindSafe,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::{FutureExt, Stream};
use tokio::{sync::mpsc, time::Instant};

pub(super) use self::pack::{Item, Splitter};
use self::{batch::Batch, doubt::Resolver, gate::Gate};
use super::{
    background::Background,
    cluster::{Cluster, Site, unreadable},
    track::{Tracked, Tracker},
};
use crate::{
    Error, ErrorKind, JobId, JobQuery, Result, Tag, clock, lock,
    state::{
        notes::{Answer, Draft, Submitted},
        receipt::RUN_DIGITS,
    },
};

/// How often a client asks its store whether a sweep is due.
const SWEEP_CHECK_EVERY: Duration = Duration::from_secs(3600);

pub(super) struct Submitter {
    cluster: Arc<Cluster>,
    tracker: Arc<Tracker>,
    background: Background,
    gate: Gate,
    resolver: Arc<Resolver>,
    run: tokio::sync::Mutex<Option<Run>>,
    /// How many tags have been given out.
    count: AtomicU64,
    last_sweep_check: Mutex<Option<Instant>>,
}

/// Stands for this client in tags, and names the folder of its receipts.
#[derive(Clone)]
struct Run {
    name: Arc<str>,
    has_folder: bool,
}

/// What a batch tells its caller.
pub(super) enum Report {
    /// The result for the spec at this place.
    Result(usize, Result<Tracked>),
    /// It has taken this many more specs from the caller's stream.
    Taken(usize),
    /// It has stopped, for this cause, and the specs that it has taken and given no result for never will have one.
    Stopped(Error),
}

impl Submitter {
    pub(super) fn new(cluster: Arc<Cluster>, tracker: Arc<Tracker>, background: Background) -> Self {
        Self {
            gate: Gate::new(&cluster.profile().limits),
            resolver: Arc::new(Resolver::new(cluster.clone(), background.clone())),
            run: tokio::sync::Mutex::new(None),
            count: AtomicU64::new(0),
            last_sweep_check: Mutex::new(None),
            cluster,
            tracker,
            background,
        }
    }

    /// Starts a batch. It runs in a task of its own, so that what is on its way is seen through and noted even if
    /// the caller drops the receiver.
    pub(super) fn start(
        self: &Arc<Self>,
        items: impl Stream<Item = (usize, Result<Item>)> + Send + 'static,
    ) -> mpsc::UnboundedReceiver<Report> {
        let (reports, receiver) = mpsc::unbounded_channel();
        let submitter = self.clone();
        self.background.spawn(async move {
            let batch = Batch::new(&submitter, &reports).run(Box::pin(items));
            if AssertUnwindSafe(batch).catch_unwind().await.is_err() {
                let error =
                    Error::new(ErrorKind::Internal, "the submitter, or the stream of specs, panicked");
                let _ = reports.send(Report::Stopped(error.with_may_have_applied(true)));
            }
        });
        receiver
    }

    /// The run for the next submissions.
    ///
    /// A folder that was deleted is never made again: its fences have gone, and new ones would say otherwise.
    async fn current_run(&self, site: &Site) -> Run {
        let mut current = self.run.lock().await;
        let mut run = match (current.clone(), site.local_receipts()) {
            (Some(run), Some(receipts)) if run.has_folder => {
                let is_there = site.files.is_folder(&receipts.folder.join(&*run.name)).await.unwrap_or(true);
                if is_there { run } else { Run::new() }
            }
            (run, _) => run.unwrap_or_else(Run::new),
        };
        if let (false, Some(receipts)) = (run.has_folder, &site.receipts) {
            let created = receipts.create(&run.name).await;
            run.has_folder =
                created.inspect_err(|error| tracing::warn!(%error, "jobs will leave no receipts")).is_ok();
        }
        current.insert(run).clone()
    }

    fn next_tag(&self, label: Option<&str>, run: &Run) -> Tag {
        let label = label.unwrap_or(self.cluster.profile().label_or_default());
        Tag::new(label, &run.name, self.count.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// The jobs that submissions have become, whose answers were never noted. What is found is noted now.
    pub(super) async fn recover(&self, site: &Site, all: &[Submitted]) -> Result<Vec<Option<JobId>>> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let ids = self.resolver.look_up(site, all).await?;
        let mut draft = Draft::default();
        for (submitted, id) in all.iter().zip(&ids) {
            if let Some(id) = id.clone() {
                draft.answer(&submitted.tag, &Answer::Accepted { id, at: submitted.intent.at });
            }
        }
        self.cluster.store().await?.write(draft).await;
        Ok(ids)
    }

    /// Clears out the state folder, if that is due. A job was just queued, and its record tells the scheduler's time.
    async fn sweep_if_due(&self, site: &Site) -> Result<()> {
        {
            let mut last = lock(&self.last_sweep_check);
            if last.is_some_and(|time| time.elapsed() < SWEEP_CHECK_EVERY) {
                return Ok(());
            }
            *last = Some(Instant::now());
        }
        let store = self.cluster.store().await?;
        if !store.take_turn_to_sweep().await {
            return Ok(());
        }
        let listing = self.cluster.jobs(&JobQuery::mine()).await?;
        unreadable(&listing).map_or(Ok(()), Err)?;
        let Some(now) = listing.records.iter().filter_map(|record| record.submitted).max() else {
            return Ok(());
        };
        let (mut ids, mut tags) = (HashSet::new(), HashSet::new());
        for record in listing.records.iter().filter(|record| !record.state.is_final()) {
            ids.insert(record.id.whole());
            tags.extend(Tag::of(record));
        }
        let runs = store.sweep((ids, tags), now).await?;
        match &site.receipts {
            Some(receipts) => receipts.remove_runs(runs).await,
            None => Ok(()),
        }
    }
}

impl Run {
    fn new() -> Self {
        Self { name: uuid::Uuid::new_v4().simple().to_string()[..RUN_DIGITS].into(), has_folder: false }
    }
}

fn accepted_now(id: &JobId) -> Answer {
    Answer::Accepted { id: id.clone(), at: clock::now() }
}
