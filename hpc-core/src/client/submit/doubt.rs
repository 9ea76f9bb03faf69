//! Finding out what became of a submission that got no reply.
//!
//! Whatever is decided goes through the submission's [fence](crate::state::fence), so that the job and all clients
//! agree. Where jobs are known to reach it, one that is not found can be given up at once. Elsewhere it takes two
//! searches, a message timeout apart, that could not have missed it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use crate::{
    Action, Control, Error, ErrorKind, JobId, JobQuery, JobRecord, Result, Rules, Tag,
    client::{
        background::Background,
        cluster::{
            Cluster, Site,
            retry::{briefly, patiently},
            unreadable,
        },
        fate,
    },
    clock,
    state::{fence::Fence, notes::Submitted, receipt::job_in},
};

const DAY: Duration = Duration::from_secs(86_400);
/// Searches for late arrivals come after this many message timeouts, one after another.
const LATE_SEARCHES: [u32; 6] = [1, 1, 1, 2, 6, 20];

#[derive(Clone)]
pub(super) enum Verdict {
    /// It became this job.
    Job(JobId),
    /// It was given up, and may be sent again under a new tag.
    Void,
    /// There is no telling, for this cause.
    Unknown(Error),
}

/// What one search shows of a submission.
enum Finding {
    Job(JobId),
    /// Its fence says so.
    Void,
    /// If it had been queued by now, it would have been found.
    NotQueued,
    /// It was not found, and could have been missed.
    Nothing(Error),
    /// No job has its tag, but this one has none, and may be it. A site's plugin can replace a comment.
    Untagged(JobId),
}

/// One listing of the caller's jobs on one cluster.
#[derive(Default)]
struct Queue {
    /// Each job, and whether it has ended.
    by_tag: HashMap<Tag, BTreeMap<JobId, bool>>,
    ids: HashSet<JobId>,
    /// One record of each job whose submission is not known.
    untagged: Vec<JobRecord>,
}

impl Queue {
    fn new(records: &[JobRecord], rules: &Rules) -> Self {
        let mut queue = Self::default();
        for record in records.iter().filter(|record| !rules.was_refused(record)) {
            let is_first = queue.ids.insert(record.id.whole());
            if let Some(tag) = Tag::of(record) {
                *queue.by_tag.entry(tag).or_default().entry(record.id.whole()).or_insert(true) &=
                    record.state.is_final();
            } else if is_first {
                queue.untagged.push(record.clone());
            }
        }
        queue
    }

    fn first_with(&self, tag: &Tag) -> Option<JobId> {
        self.by_tag.get(tag)?.keys().next().cloned()
    }
}

struct SharedListing {
    /// How many callers had asked when it was begun.
    asked: u64,
    clusters: Option<String>,
    queue: Result<Arc<Queue>>,
}

pub(super) struct Resolver {
    cluster: Arc<Cluster>,
    background: Background,
    asked: AtomicU64,
    /// All who search at one moment share a listing.
    listing: tokio::sync::Mutex<Option<SharedListing>>,
}

fn own_jobs(clusters: &Option<String>) -> JobQuery {
    JobQuery { cluster: clusters.clone(), ..JobQuery::mine() }
}

fn cannot_tell(cause: &str) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

/// A fence or a receipt has a job's number, but not its cluster.
fn id_in(submitted: &Submitted, number: u64) -> Option<JobId> {
    match submitted.intent.clusters.as_deref() {
        None => Some(JobId::new(number)),
        Some(names) if names.contains(',') => None,
        Some(name) => Some(JobId::new(number).on_cluster(name)),
    }
}

/// Whether its job, if there is one, must still be in the queue.
fn is_recent(site: &Site, submitted: &Submitted) -> bool {
    clock::since(submitted.intent.at).is_some_and(|age| age < site.capabilities.keeps_ended_jobs)
}

impl Resolver {
    pub(super) fn new(cluster: Arc<Cluster>, background: Background) -> Self {
        Self { cluster, background, asked: AtomicU64::new(0), listing: tokio::sync::Mutex::new(None) }
    }

    /// Decides each of these submissions, which nobody is sending any more. An outage is waited out until `end`.
    pub(super) async fn resolve(
        self: &Arc<Self>,
        site: &Site,
        all: &[Submitted],
        end: Instant,
    ) -> Vec<Verdict> {
        let mut verdicts: Vec<Option<Verdict>> = vec![None; all.len()];
        // Set after a search that a second one can confirm: whether the pause between them gave history its time.
        let mut has_waited_for_history = None;
        loop {
            let (places, open): (Vec<usize>, Vec<&Submitted>) =
                all.iter().enumerate().filter(|(place, _)| verdicts[*place].is_none()).unzip();
            if open.is_empty() {
                return verdicts.into_iter().flatten().collect();
            }
            let are_fenced = self.are_fenced(site, &open).await;
            let needs_history = has_waited_for_history.is_some() || are_fenced.contains(&false);
            let search =
                patiently(end, Error::is_temporary, || self.search(site, &open, needs_history)).await;
            let relies_on_history = open.iter().any(|submitted| !is_recent(site, submitted));
            let is_last =
                search.is_err() || has_waited_for_history.is_some_and(|has| has || !relies_on_history);
            let findings =
                search.unwrap_or_else(|error| open.iter().map(|_| Finding::Nothing(error.clone())).collect());

            let offers = findings
                .iter()
                .zip(&are_fenced)
                .map(|(finding, is_fenced)| offer_for(finding, *is_fenced, is_last));
            let fences = self.offer(site, &open, offers.collect(), end).await;
            let mut watched = Vec::new();
            for (at, finding) in findings.into_iter().enumerate() {
                let verdict = match &fences {
                    Ok(fences) => verdict(open[at], finding, fences[at], is_last),
                    Err(error) => Some(Verdict::Unknown(error.clone())),
                };
                match &verdict {
                    Some(Verdict::Job(id)) => watched.push((open[at].clone(), Some(id.clone()))),
                    Some(Verdict::Void) => watched.push((open[at].clone(), None)),
                    _ => {}
                }
                verdicts[places[at]] = verdict;
            }
            self.cancel_late_arrivals(site, watched, !are_fenced.contains(&false));

            if verdicts.iter().any(Option::is_none) {
                let for_history =
                    if relies_on_history { self.cluster.profile().limits.grace } else { Duration::ZERO };
                sleep(site.capabilities.message_timeout + for_history).await;
                has_waited_for_history = Some(relies_on_history);
            }
        }
    }

    /// Decides a submission that seems to have been refused. Nothing of it is still on its way, so one search will do.
    pub(super) async fn confirm_refusal(&self, site: &Site, submitted: &Submitted) -> Verdict {
        let all = [submitted];
        let decided = async {
            let mut finding = briefly(|| self.search(site, &all, false)).await?.remove(0);
            // So soon, its job cannot have come and gone.
            let is_fresh = clock::since(submitted.intent.at) < Some(site.capabilities.message_timeout);
            if is_fresh && let Finding::Nothing(_) = finding {
                finding = Finding::NotQueued;
            }
            let offer = offer_for(&finding, self.are_fenced(site, &all).await[0], true);
            let fence = self.offer(site, &all, vec![offer], Instant::now()).await?.remove(0);
            Ok(verdict(submitted, finding, fence, true).unwrap_or(Verdict::Void))
        };
        decided.await.unwrap_or_else(Verdict::Unknown)
    }

    /// The jobs that these submissions have become so far. None is given up, so their senders may be at work.
    pub(super) async fn look_up(&self, site: &Site, all: &[Submitted]) -> Result<Vec<Option<JobId>>> {
        let all: Vec<&Submitted> = all.iter().collect();
        let findings = self.search(site, &all, true).await?;
        let offer = |finding| offer_for(finding, false, false);
        let fences = self.offer(site, &all, findings.iter().map(offer).collect(), Instant::now()).await?;
        let mut ids = Vec::new();
        for ((submitted, finding), fence) in all.into_iter().zip(findings).zip(fences) {
            ids.push(if let Some(Verdict::Job(id)) = verdict(submitted, finding, fence, false) {
                Some(id)
            } else {
                None
            });
        }
        Ok(ids)
    }

    /// For each, whether its job is known to pass through its fence before it runs.
    async fn are_fenced(&self, site: &Site, all: &[&Submitted]) -> Vec<bool> {
        let (Some(receipts), Ok(store)) = (&site.receipts, self.cluster.store().await) else {
            return vec![false; all.len()];
        };
        let mut nodes_reach = store.nodes_reach(&receipts.folder).await;
        for run in all.iter().map(|submitted| submitted.tag.run()).collect::<BTreeSet<_>>() {
            nodes_reach = nodes_reach || receipts.has_any(run).await;
        }
        all.iter().map(|submitted| nodes_reach && submitted.intent.is_fenced).collect()
    }

    async fn offer(
        &self,
        site: &Site,
        all: &[&Submitted],
        offers: Vec<Fence>,
        end: Instant,
    ) -> Result<Vec<Fence>> {
        let Some(receipts) = &site.receipts else { return Ok(vec![Fence::Open; all.len()]) };
        let offers: Vec<_> = all.iter().map(|submitted| &submitted.tag).zip(offers).collect();
        patiently(end, Error::is_temporary, || receipts.offer_fences(&offers)).await
    }

    async fn queue(&self, clusters: &Option<String>) -> Result<Arc<Queue>> {
        let rules = self.cluster.site().await?.rules();
        let turn = self.asked.fetch_add(1, Ordering::Relaxed) + 1;
        let mut latest = self.listing.lock().await;
        if let Some(listing) =
            latest.as_ref().filter(|listing| listing.asked >= turn && listing.clusters == *clusters)
        {
            return listing.queue.clone();
        }
        let asked = self.asked.load(Ordering::Relaxed);
        let mut listing = self.cluster.jobs(&own_jobs(clusters)).await;
        if let Ok(listing) = &mut listing {
            self.add_lost_tags(&mut listing.records).await;
        }
        let queue = listing.and_then(|listing| {
            unreadable(&listing).map_or_else(|| Ok(Arc::new(Queue::new(&listing.records, rules))), Err)
        });
        latest.insert(SharedListing { asked, clusters: clusters.clone(), queue }).queue.clone()
    }

    /// Where a site replaces comments, the store or history may still have a job's tag.
    async fn add_lost_tags(&self, records: &mut [JobRecord]) {
        fate::restore_tags(&self.cluster, records).await;
        let untagged: Vec<_> = records.iter_mut().filter(|record| Tag::of(record).is_none()).collect();
        let query = JobQuery::ids(untagged.iter().map(|record| record.id.whole()));
        let Ok(Some(history)) = self.cluster.history(&query).await else { return };
        let tags: HashMap<_, _> = history
            .records
            .iter()
            .map(|record| ((record.id.whole(), record.submitted), Tag::of(record)))
            .collect();
        for record in untagged {
            record.tag = tags.get(&(record.id.whole(), record.submitted)).cloned().flatten();
        }
    }

    /// Looks in the queue, in the state folder and, for a job that may have left the queue, in history.
    async fn search(&self, site: &Site, all: &[&Submitted], needs_history: bool) -> Result<Vec<Finding>> {
        let mut queues = BTreeMap::new();
        for clusters in all.iter().map(|submitted| &submitted.intent.clusters).collect::<BTreeSet<_>>() {
            queues.insert(clusters, self.queue(clusters).await?);
        }
        let fences = self.offer(site, all, vec![Fence::Open; all.len()], Instant::now()).await?;
        let mut noted = self.ids_in_state_folder(site, all).await?;

        let mut findings = Vec::new();
        let mut old = BTreeMap::<_, Vec<usize>>::new();
        for (place, (submitted, fence)) in all.iter().zip(fences).enumerate() {
            let fenced = if let Fence::Job(number) = fence { id_in(submitted, number) } else { None };
            let queue = &queues[&submitted.intent.clusters];
            let queued = queue.first_with(&submitted.tag);
            let lookalike = queue.untagged.iter().find(|record| fate::fits_without_tag(submitted, record));
            findings.push(match fenced.or(noted.remove(&submitted.tag)).or(queued) {
                _ if fence == Fence::Void => Finding::Void,
                Some(id) => Finding::Job(id),
                None if let Some(record) = lookalike => Finding::Untagged(record.id.whole()),
                None if is_recent(site, submitted) => Finding::NotQueued,
                None => {
                    old.entry(&submitted.intent.clusters).or_default().push(place);
                    Finding::Nothing(cannot_tell(
                        "it could have run and been purged, and neither accounting nor a receipt can tell",
                    ))
                }
            });
        }
        for (clusters, places) in old {
            let since = places.iter().map(|place| all[*place].intent.at).min().unwrap_or_else(clock::now);
            let history = match self.history(clusters, since, &queues[clusters]).await {
                Ok(Some(history)) => history,
                Err(error) if needs_history => return Err(error),
                _ => continue,
            };
            for place in places {
                if let Some(id) = history.tagged.first_with(&all[place].tag) {
                    findings[place] = Finding::Job(id);
                } else if !history.may_hide(all[place]) {
                    findings[place] = Finding::NotQueued;
                }
            }
        }
        Ok(findings)
    }

    async fn ids_in_state_folder(&self, site: &Site, all: &[&Submitted]) -> Result<HashMap<Tag, JobId>> {
        let mut ids = HashMap::new();
        // Receipts come first: a client notes an end before it removes the receipt.
        if let Some(receipts) = &site.receipts {
            let by_prefix: HashMap<String, &Submitted> =
                all.iter().map(|submitted| (receipts.prefix(&submitted.tag), *submitted)).collect();
            for path in
                receipts.read(&all.iter().map(|submitted| &submitted.tag).collect()).await?.into_keys()
            {
                let path = path.to_string_lossy();
                if let Some(submitted) = path.rfind('-').and_then(|dash| by_prefix.get(&path[..=dash]))
                    && let Some(id) =
                        path.rsplit('/').next().and_then(job_in).and_then(|id| id_in(submitted, id.number()))
                {
                    ids.insert(submitted.tag.clone(), id);
                }
            }
        }
        let tags: Vec<Tag> = all.iter().map(|submitted| submitted.tag.clone()).collect();
        ids.extend(self.cluster.store().await?.read(move |notes| notes.ids_of(&tags)).await?);
        Ok(ids)
    }

    /// The caller's jobs since a time by this host's clock. `None` where the cluster keeps no history.
    async fn history(
        &self,
        clusters: &Option<String>,
        since: SystemTime,
        queue: &Queue,
    ) -> Result<Option<History>> {
        let from = |leeway: Duration| {
            own_jobs(clusters).since(since.checked_sub(leeway).unwrap_or(SystemTime::UNIX_EPOCH))
        };
        let is_from_today = |record: &JobRecord| {
            let latest = record.submitted.max(record.started).max(record.ended);
            latest.is_some_and(|time| clock::since(time).is_none_or(|age| age < DAY))
        };
        let listing = match self.cluster.history(&from(DAY)).await {
            Ok(None) => return Ok(None),
            Ok(Some(listing)) if listing.records.iter().any(is_from_today) => listing,
            // Nothing shows that the scheduler's clock is near ours. If ours is far ahead, the job was missed.
            _ => self.cluster.history(&from(DAY * 90)).await?.unwrap_or_default(),
        };
        unreadable(&listing).map_or(Ok(()), Err)?;
        let rules = self.cluster.site().await?.rules();
        let tagged = Queue::new(&listing.records, rules);
        let mut unexplained = Vec::new();
        // Accounting keeps comments only if the site asks it to.
        let keeps_tags = |record: &JobRecord| {
            record.comment.iter().chain(&record.name).any(|text| Tag::within(text).is_some())
        };
        if !listing.records.iter().any(keeps_tags) {
            unexplained = listing.records;
            unexplained.retain(|record| {
                record.tag.is_none() && !queue.ids.contains(&record.id.whole()) && !rules.was_refused(record)
            });
            let ids: Vec<JobId> = unexplained.iter().map(|record| record.id.whole()).collect();
            let noted = self.cluster.store().await?.read(move |notes| notes.latest_with_ids(&ids)).await?;
            unexplained.retain(|record| !noted.contains_key(&record.id.whole()));
        }
        Ok(Some(History { tagged, unexplained }))
    }

    /// For a few minutes, cancels any job with one of these tags other than the one that is kept.
    ///
    /// Where fences stop such jobs, this only clears the queue, and a shutdown need not wait for it.
    fn cancel_late_arrivals(
        self: &Arc<Self>,
        site: &Site,
        watched: Vec<(Submitted, Option<JobId>)>,
        are_fenced: bool,
    ) {
        if watched.is_empty() {
            return;
        }
        let searches = if watched.iter().any(|(_, kept)| kept.is_none()) {
            &LATE_SEARCHES[..]
        } else {
            &LATE_SEARCHES[..1]
        };
        let (resolver, timeout) = (self.clone(), site.capabilities.message_timeout);
        self.background.spawn(async move {
            for timeouts in searches {
                tokio::select! {
                    biased;
                    () = resolver.background.until_shut_down(), if are_fenced => return,
                    () = sleep(timeout * *timeouts) => {}
                }
                let end = if are_fenced { Instant::now() } else { resolver.cluster.end_of_patience() };
                let _ = patiently(end, Error::is_temporary, || resolver.cancel_duplicates(&watched)).await;
            }
        });
    }

    async fn cancel_duplicates(&self, watched: &[(Submitted, Option<JobId>)]) -> Result<()> {
        for clusters in
            watched.iter().map(|(submitted, _)| &submitted.intent.clusters).collect::<BTreeSet<_>>()
        {
            let queue = self.queue(clusters).await?;
            let mut duplicates = Vec::new();
            for (submitted, kept) in watched {
                for (id, has_ended) in queue.by_tag.get(&submitted.tag).into_iter().flatten() {
                    if !has_ended && Some(id.number()) != kept.as_ref().map(JobId::number) {
                        tracing::warn!(%id, tag = %submitted.tag, "cancelling a job that arrived after it was given up");
                        duplicates.push(id.clone());
                    }
                }
            }
            self.cluster.control(&Control::new(Action::Cancel, duplicates)).await?;
        }
        Ok(())
    }
}

struct History {
    tagged: Queue,
    /// Where it keeps no tags: the jobs that are neither in the queue nor known to be another submission's.
    unexplained: Vec<JobRecord>,
}

impl History {
    fn may_hide(&self, submitted: &Submitted) -> bool {
        self.unexplained.iter().any(|record| match (&record.name, &submitted.intent.name) {
            (Some(theirs), Some(ours)) => theirs.contains(ours.as_str()),
            _ => true,
        })
    }
}

/// What to put in a submission's fence after a search, unless it holds something already.
fn offer_for(finding: &Finding, is_fenced: bool, is_last: bool) -> Fence {
    match finding {
        Finding::Job(id) => Fence::Job(id.number()),
        Finding::NotQueued if is_last => Fence::Void,
        Finding::Untagged(_) if !is_last => Fence::Open,
        _ if is_fenced => Fence::Void,
        _ => Fence::Open,
    }
}

/// What follows from a search and from what the fence then holds. `None` asks for another search.
fn verdict(submitted: &Submitted, finding: Finding, fence: Fence, is_last: bool) -> Option<Verdict> {
    let cause = match (fence, finding) {
        (Fence::Void, _) | (_, Finding::Void) => return Some(Verdict::Void),
        (Fence::Job(number), Finding::Job(id)) if id.number() == number => return Some(Verdict::Job(id)),
        (Fence::Job(number), _) => match id_in(submitted, number) {
            Some(id) => return Some(Verdict::Job(id)),
            None => cannot_tell(&format!("it has started as job {number}, on one of several clusters")),
        },
        (_, Finding::Job(id)) => return Some(Verdict::Job(id)),
        (Fence::Blank, _) => cannot_tell("its fence in the state folder is empty"),
        (Fence::Open, Finding::NotQueued) => return is_last.then_some(Verdict::Void),
        (Fence::Open, Finding::Nothing(cause)) => cause,
        (Fence::Open, Finding::Untagged(id)) => {
            cannot_tell(&format!("job {id} may be it, but has no tag in its comment"))
        }
    };
    is_last.then_some(Verdict::Unknown(cause))
}

/// The error for a submission whose verdict is [`Verdict::Unknown`].
pub(super) fn undecided(first: &Error, cause: &Error, tag: &Tag) -> Error {
    let text = format!(
        "{}; the job may exist, and looking for it failed: {}",
        first.cause_text(),
        cause.cause_text()
    );
    Error::new(first.kind(), text)
        .with_reply(first.reply().or(cause.reply()).unwrap_or_default())
        .with_hint(format!(
            "do not just send it again: look for {tag} with `Client::find` or in the jobs' comments; \
             with a key, submit it again later, or forget the key once you know that it did not run"
        ))
        .with_may_have_applied(true)
        .with_tag(tag)
}
