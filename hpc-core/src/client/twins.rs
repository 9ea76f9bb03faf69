//! Looking for a submission by its tag, after its reply was lost.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{Client, calls::patiently, site::Site};
use crate::{
    Action, Control, Error, ErrorKind, JobId, JobQuery, JobRecord, Result, Tag, state::receipt::job_in,
};

/// One listing of the caller's jobs, which all who are looking at that moment share.
pub(super) struct Look {
    tick: u64,
    cluster: Option<String>,
    jobs: Result<Arc<Live>>,
}

struct Live {
    by_tag: HashMap<Tag, BTreeSet<JobId>>,
    all: HashSet<JobId>,
}

impl Live {
    fn with(&self, tag: &Tag) -> BTreeSet<JobId> {
        self.by_tag.get(tag).cloned().unwrap_or_default()
    }
}

/// Slurm keeps an ended job this long unless a site says otherwise.
const USUALLY_KEPT: Duration = Duration::from_secs(300);

/// A submission to look for.
#[derive(Clone)]
pub(super) struct Sought {
    pub(super) tag: Tag,
    pub(super) cluster: Option<String>,
}

impl Sought {
    fn query(&self) -> JobQuery {
        JobQuery { cluster: self.cluster.clone(), ..JobQuery::mine() }
    }
}

pub(super) struct Sighting {
    pub(super) ids: BTreeSet<JobId>,
    /// Whether a job that had left the live queue would have been seen too.
    covers_the_past: bool,
}

/// Looks for late twins come after this many message timeouts, one after another.
const LATE_LOOKS: [u32; 6] = [1, 1, 1, 2, 6, 20];

fn by_tag(records: &[JobRecord]) -> HashMap<Tag, BTreeSet<JobId>> {
    let mut jobs = HashMap::<Tag, BTreeSet<JobId>>::new();
    for (tag, record) in records
        .iter()
        .filter(|record| !record.was_refused())
        .filter_map(|record| Some((Tag::of(record)?, record)))
    {
        jobs.entry(tag).or_default().insert(record.id.whole());
    }
    jobs
}

impl Client {
    async fn live(&self, sought: &Sought) -> Result<Arc<Live>> {
        let asked = self.0.watched.tick();
        let mut latest = self.0.sending.latest_look.lock().await;
        let look = match latest.take().filter(|look| look.tick > asked && look.cluster == sought.cluster) {
            Some(look) => look,
            None => {
                let tick = self.0.watched.tick();
                let jobs = self.0.calls.jobs(&sought.query()).await.and_then(|listing| {
                    match listing.unreadable.first() {
                        Some(row) => {
                            Err(Error::protocol("a row of the scheduler's reply cannot be read", row))
                        }
                        None => Ok(Arc::new(Live {
                            by_tag: by_tag(&listing.records),
                            all: listing.states().map(|(id, _)| id.whole()).collect(),
                        })),
                    }
                });
                Look { tick, cluster: sought.cluster.clone(), jobs }
            }
        };
        latest.insert(look).jobs.clone()
    }

    pub(super) async fn look_for(
        &self,
        site: &Site,
        sought: &Sought,
        since: SystemTime,
        may_be_purged: bool,
    ) -> Result<Sighting> {
        let live = self.live(sought).await?;
        let mut ids = live.with(&sought.tag);
        if !ids.is_empty() || !may_be_purged {
            return Ok(Sighting { ids, covers_the_past: false });
        }
        if let Some(receipts) = &site.receipts {
            let found = receipts.read(&BTreeSet::from([&sought.tag])).await?;
            let own =
                found.keys().filter(|path| path.to_string_lossy().starts_with(&receipts.prefix(&sought.tag)));
            ids.extend(own.filter_map(|path| Some(job_in(path.file_name()?.to_str()?)?.whole())));
        }
        // A receipt does not name its cluster.
        if let Some(cluster) = sought.cluster.as_deref().filter(|names| !names.contains(',')) {
            ids = ids.into_iter().map(|id| id.on_cluster(cluster)).collect();
        }
        let is_recent = since.elapsed().unwrap_or_default() < USUALLY_KEPT;
        let mut covers_the_past = site.receipts.is_some() && (site.capabilities.shares_files || is_recent);
        if ids.is_empty() {
            // The scheduler's clock may be behind ours.
            let query = sought.query().since(since - Duration::from_secs(600));
            if let Some(history) = self.0.calls.history(&query).await? {
                ids = by_tag(&history.records).remove(&sought.tag).unwrap_or_default();
                // Accounting keeps comments only if the site asks it to, and then any job of that time may be ours.
                let may_be_it = |record: &JobRecord| {
                    !live.all.contains(&record.id.whole())
                        && record.submitted >= since.checked_sub(Duration::from_secs(60))
                };
                covers_the_past |= history.records.iter().any(|record| Tag::of(record).is_some())
                    || !history.records.iter().any(may_be_it);
            }
        }
        Ok(Sighting { ids, covers_the_past })
    }

    /// The job that a submission became, or `None` once two looks, a message timeout apart, found nothing.
    pub(super) async fn settle(
        &self,
        site: &Site,
        sought: &Sought,
        sent: (Instant, SystemTime),
        end: Instant,
    ) -> Result<Option<JobId>> {
        let capabilities = &site.capabilities;
        let may_be_purged = || sent.0.elapsed() >= capabilities.keeps_ended_jobs;
        let look = || async {
            let was_young = !may_be_purged();
            match self.look_for(site, sought, sent.1, !was_young).await? {
                // The look itself took so long that the job could have come and gone.
                sighting if sighting.ids.is_empty() && was_young && may_be_purged() => {
                    self.look_for(site, sought, sent.1, true).await
                }
                sighting => {
                    Ok(Sighting { covers_the_past: sighting.covers_the_past || was_young, ..sighting })
                }
            }
        };
        let mut first_needed_history = None;
        loop {
            let sighting = patiently(end, |_| true, look).await?;
            if let Some(first) = sighting.ids.first() {
                if sighting.ids.len() > 1 {
                    self.hunt_twins_later(sought, Some(first.clone()));
                }
                return Ok(Some(first.clone()));
            }
            // History lags, so a look that has to rely on it is confirmed only after the grace.
            match first_needed_history.replace(may_be_purged()) {
                Some(needed) if needed || !may_be_purged() => {
                    let cause =
                        "it could have run and been purged, and neither accounting nor a receipt can tell";
                    return if sighting.covers_the_past {
                        Ok(None)
                    } else {
                        Err(Error::new(ErrorKind::Unavailable, cause))
                    };
                }
                _ if may_be_purged() => {
                    sleep(capabilities.message_timeout.max(self.profile().limits.grace / 2)).await
                }
                _ => sleep(capabilities.message_timeout).await,
            }
        }
    }

    /// Cancels any job with this tag other than the one that is kept, now and for a few minutes.
    pub(super) async fn hunt_twins(&self, sought: &Sought, kept: Option<JobId>) {
        let _ = self.cancel_twins(sought, kept.as_ref()).await;
        self.hunt_twins_later(sought, kept);
    }

    pub(super) fn hunt_twins_later(&self, sought: &Sought, kept: Option<JobId>) {
        let (client, sought) = (self.clone(), sought.clone());
        tokio::spawn(async move {
            let Some(site) = client.0.site.get() else { return };
            for timeouts in LATE_LOOKS {
                sleep(site.capabilities.message_timeout * timeouts).await;
                let end = Instant::now() + client.profile().limits.patience;
                let _ = patiently(end, |_| true, || client.cancel_twins(&sought, kept.as_ref())).await;
            }
        });
    }

    async fn cancel_twins(&self, sought: &Sought, kept: Option<&JobId>) -> Result<()> {
        let twins = self.live(sought).await?.with(&sought.tag).into_iter().filter(|id| Some(id) != kept);
        let request = Control::new(Action::Cancel, twins);
        request.ids.iter().for_each(|id| tracing::warn!(%id, tag = %sought.tag, "cancelling a job that arrived after it was sent again"));
        self.send_control(&request).await.into_iter().collect()
    }
}
