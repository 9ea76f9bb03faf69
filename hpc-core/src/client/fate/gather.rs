//! Collecting the evidence about jobs, with one call to each source for all of them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use super::{
    Evidence, Facts, Fate, Subject, decide,
    subject::{Match, Source},
};
use crate::{
    Error, JobId, JobQuery, JobRecord, JobState, Listing, Result, Tag,
    client::cluster::{Cluster, Site, unreadable},
    clock,
    origin::Origin,
    state::{
        notes::{Draft, NotedEnd, TaskEvent, TaskNotes},
        record::{FoundLogs, Receipt},
        trace::Trace,
    },
};

/// The scheduler's clock may be this far behind ours.
const CLOCK_LEEWAY: Duration = Duration::from_secs(86_400);

/// History usually knows of an end within this time.
const HISTORY_LAG: Duration = Duration::from_secs(2);

/// What the queue or history answered.
#[derive(Default)]
pub(super) struct Records {
    /// In order of id, and then oldest first.
    rows: Vec<Arc<JobRecord>>,
    /// Why a job may be missing from the rows although the source has it.
    pub(super) problem: Option<Error>,
}

impl Records {
    pub(super) fn new(answer: Result<Listing>) -> Self {
        match answer {
            Ok(listing) => {
                let problem = unreadable(&listing);
                let mut rows: Vec<_> = listing.records.into_iter().map(Arc::new).collect();
                rows.sort_by(|a, b| a.id.cmp(&b.id));
                Self { rows, problem }
            }
            Err(error) => Self { rows: Vec::new(), problem: Some(error) },
        }
    }

    /// The records of a job, or of an array's tasks.
    pub(super) fn covered_by(&self, id: &JobId) -> &[Arc<JobRecord>] {
        let rows = &self.rows[self.rows.partition_point(|row| row.id < *id)..];
        &rows[..rows.partition_point(|row| id.covers(&row.id))]
    }

    fn about(&self, subject: &Subject, source: Source) -> (Evidence<Arc<JobRecord>>, Match) {
        let own = self.covered_by(&subject.id).iter().take_while(|row| row.id == subject.id);
        let best = own.map(|row| (subject.matches(row, source), row)).max_by_key(|(fit, _)| *fit);
        match (best, &self.problem) {
            (Some((fit, row)), _) if fit != Match::No => (Evidence::Found(row.clone()), fit),
            (_, Some(error)) => (Evidence::Unknown(error.clone()), Match::No),
            (_, None) => (Evidence::Absent, Match::No),
        }
    }

    /// Whether there is a record of another task from the subject's submission.
    fn has_sibling_of(&self, subject: &Subject) -> bool {
        let is_sibling = |row: &Arc<JobRecord>| {
            row.id.index().is_some() && subject.matches(row, Source::History) != Match::No
        };
        subject.id.index().is_some()
            && self.covered_by(&subject.id.whole()).iter().rev().take(3).any(is_sibling)
    }
}

/// A query for jobs whose submissions are known.
pub(in crate::client) fn query_for<'a>(jobs: impl IntoIterator<Item = (JobId, &'a Origin)>) -> JobQuery {
    let (mut ids, mut own, mut since) = (Vec::new(), true, Some(clock::now()));
    for (id, origin) in jobs {
        // The tasks of an array come together.
        if ids.last() != Some(&id) {
            ids.push(id);
        }
        own &= origin.is_first_hand;
        since = since.min(origin.submitted);
    }
    JobQuery { own, since: since.and_then(|time| time.checked_sub(CLOCK_LEEWAY)), ..JobQuery::ids(ids) }
}

/// What has become of each of these jobs.
pub(in crate::client) async fn investigate(cluster: &Cluster, subjects: &[Subject]) -> Vec<Fate> {
    let maybe_queued = subjects.iter().filter(|subject| !subject.is_absent);
    let query = query_for(maybe_queued.map(|subject| (subject.id.clone(), &*subject.origin)));
    let queue = Records::new(cluster.jobs(&query).await);
    conclude(cluster, subjects, &queue, HistoryAnswer::NotAsked).await
}

/// The same for jobs that the queue has just listed.
pub(in crate::client) async fn of_listed(cluster: &Cluster, records: Vec<JobRecord>) -> Vec<(Subject, Fate)> {
    let queue = Records::new(Ok(Listing::new(records)));
    let mut subjects = Vec::new();
    for tasks in queue.rows.chunk_by(|a, b| a.id.whole() == b.id.whole() && a.comment == b.comment) {
        let origin = Arc::new(Origin::of(&tasks[0], None));
        for task in tasks {
            subjects
                .push(Subject { known: Some(task.clone()), ..Subject::new(task.id.clone(), origin.clone()) });
        }
    }
    let fates = conclude(cluster, &subjects, &queue, HistoryAnswer::NotAsked).await;
    subjects.into_iter().zip(fates).collect()
}

/// Records from the scheduler, in order of id, with what failed jobs have said of themselves.
pub(in crate::client) async fn with_own_word(cluster: &Cluster, records: Vec<JobRecord>) -> Vec<JobRecord> {
    let found = of_listed(cluster, records).await.into_iter().map(|(_, fate)| fate);
    found
        .filter_map(
            |fate| if let Fate::InQueue(record) = fate { Some(Arc::unwrap_or_clone(record)) } else { None },
        )
        .collect()
}

pub(super) enum HistoryAnswer {
    NotAsked,
    NotKept,
    Given(Records),
}

impl HistoryAnswer {
    pub(super) fn new(answer: Result<Option<Listing>>) -> Self {
        answer.transpose().map_or(Self::NotKept, |answer| Self::Given(Records::new(answer)))
    }
}

/// Completes the evidence that the queue has given, and decides.
pub(super) async fn conclude(
    cluster: &Cluster,
    subjects: &[Subject],
    queue: &Records,
    history: HistoryAnswer,
) -> Vec<Fate> {
    let grace = cluster.profile().limits.grace;
    let mut all = Vec::with_capacity(subjects.len());
    for subject in subjects {
        let queue = if subject.is_absent { Evidence::Absent } else { queue.about(subject, Source::Queue).0 };
        all.push(Facts { queue, absent_for: subject.absent_for, ..Facts::default() });
    }
    add_history(cluster, subjects, &mut all, queue, history).await;
    add_memory_kills(cluster, subjects, &mut all).await;

    // A job that has ended may know more than the scheduler: what it used, and how often it ran.
    let has_job_script = !cluster.site().await.is_ok_and(|site| site.rules().passes_specs_on);
    let needs_own_word = |facts: &Facts| match &facts.queue {
        Evidence::Found(record) => record.state.is_final() && has_job_script,
        Evidence::Unknown(_) => false,
        Evidence::Absent => true,
    };
    let mut open: Vec<_> = subjects.iter().zip(&mut all).filter(|(_, facts)| needs_own_word(facts)).collect();
    add_own_word(cluster, &mut open).await;

    let (mut fates, mut missing) = (Vec::with_capacity(subjects.len()), Vec::new());
    for (subject, facts) in subjects.iter().zip(&all) {
        let fate = decide(subject, facts, grace);
        if let Fate::InQueue(record) | Fate::Ended(record) = &fate
            && record.start_failure == Some(crate::StartFailure::Gpu)
        {
            cluster.outdate_inventory();
        }
        let is_noted = facts.notes.found().is_some_and(|notes| notes.missing_since.is_some());
        if matches!(fate, Fate::Unsettled(_)) && subject.tag().is_some() && !is_noted {
            missing.push((&subject.id, subject.tag(), TaskEvent::Missing(clock::now())));
        }
        fates.push(fate);
    }
    // From this, another process can tell when the grace is over.
    if !missing.is_empty()
        && let Ok(store) = cluster.store().await
        && store.keeps_notes()
    {
        let mut draft = Draft::default();
        draft.events(missing);
        store.write(draft).await;
    }
    fates
}

async fn add_history(
    cluster: &Cluster,
    subjects: &[Subject],
    all: &mut [Facts],
    queue: &Records,
    mut history: HistoryAnswer,
) {
    let mut absent: Vec<_> =
        subjects.iter().zip(all).filter(|(_, facts)| matches!(facts.queue, Evidence::Absent)).collect();
    if absent.is_empty() {
        return;
    }
    if let HistoryAnswer::NotAsked = history {
        let mut query = query_for(absent.iter().map(|(subject, _)| (subject.id.whole(), &*subject.origin)));
        // Before a job is given up, history is searched without trusting the submitting host's clock.
        let grace = cluster.profile().limits.grace;
        if absent
            .iter()
            .any(|(subject, _)| subject.absent_for >= grace || subject.last_state == JobState::Unknown)
        {
            query.since = None;
        }
        history = HistoryAnswer::new(cluster.history(&query).await);
    }
    let HistoryAnswer::Given(history) = history else { return };
    let forgets_tasks = cluster.site().await.is_ok_and(|site| site.capabilities.forgets_cancelled_tasks);
    for (subject, facts) in &mut absent {
        let (mut evidence, fit) = history.about(subject, Source::History);
        // The job that has this id in the queue now is known to be another.
        if let Some(record) =
            evidence.found().filter(|record| Tag::of(record).is_none() && record.submitted.is_some())
            && queue.covered_by(&subject.id).iter().any(|other| other.submitted == record.submitted)
        {
            evidence = Evidence::Absent;
        }
        facts.is_history_likely_only = fit == Match::Likely;
        facts.was_dropped_from_array = forgets_tasks && history.has_sibling_of(subject);
        facts.history = Some(evidence);
    }
}

fn was_killed(record: &JobRecord) -> bool {
    record.state == JobState::Failed && (record.signal == Some(9) || record.exit_code == Some(128 + 9))
}

/// Corrects the records of a listing as [`add_memory_kills`] does for jobs that are followed.
pub(in crate::client) async fn mark_memory_kills(cluster: &Cluster, records: &mut [JobRecord]) {
    let killed: Vec<&mut JobRecord> = records.iter_mut().filter(|record| was_killed(record)).collect();
    if killed.is_empty() || !cluster.site().await.is_ok_and(|site| site.rules().hides_memory_kills) {
        return;
    }
    let query = JobQuery::ids(killed.iter().map(|record| record.id.clone()));
    let Ok(Some(history)) = cluster.history(&query).await else { return };
    let for_memory = history.records.iter().filter(|record| record.state == JobState::OutOfMemory);
    let for_memory: BTreeSet<_> = for_memory.map(|record| (&record.id, record.started)).collect();
    for record in killed {
        if for_memory.contains(&(&record.id, record.started)) {
            record.state = JobState::OutOfMemory;
        }
    }
}

/// Asks history about jobs that the queue shows as killed, where only history tells a kill for memory.
async fn add_memory_kills(cluster: &Cluster, subjects: &[Subject], all: &mut [Facts]) {
    let mut killed: Vec<_> = subjects
        .iter()
        .zip(all)
        .filter(|(_, facts)| facts.queue.found().is_some_and(|record| was_killed(record)))
        .collect();
    if killed.is_empty() || !cluster.site().await.is_ok_and(|site| site.rules().hides_memory_kills) {
        return;
    }
    for pause in [Duration::ZERO, HISTORY_LAG] {
        if killed.is_empty() {
            return;
        }
        tokio::time::sleep(pause).await;
        let query = query_for(killed.iter().map(|(subject, _)| (subject.id.clone(), &*subject.origin)));
        let Ok(Some(listing)) = cluster.history(&query).await else { return };
        let history = Records::new(Ok(listing));
        killed.retain_mut(|(subject, facts)| {
            let accounted = history.about(subject, Source::History).0.found().map(|record| record.state);
            if let (Some(JobState::OutOfMemory), Evidence::Found(record)) = (accounted, &mut facts.queue) {
                Arc::make_mut(record).state = JobState::OutOfMemory;
            }
            !accounted.is_some_and(JobState::is_final)
        });
    }
}

/// Adds what the jobs' receipts and the store say.
async fn add_own_word(cluster: &Cluster, jobs: &mut Vec<(&Subject, &mut Facts)>) {
    if jobs.is_empty() {
        return;
    }
    // Receipts come first: a client notes an end before it removes the receipt.
    let subjects: Vec<&Subject> = jobs.iter().map(|(subject, _)| *subject).collect();
    let receipts = receipts_of(cluster, &subjects).await;
    for (place, (subject, facts)) in jobs.iter_mut().enumerate() {
        match &receipts {
            Ok(receipts) => {
                if let Some(receipt) = &receipts[place] {
                    facts.receipt = Evidence::Found(Box::new(receipt.record(&subject.id)));
                    facts.receipt_age = receipt.ended().and_then(clock::since).unwrap_or_default();
                }
            }
            Err(error) => facts.receipt = Evidence::Unknown(error.clone()),
        }
    }

    jobs.retain(|(_, facts)| match (&facts.queue, facts.receipt.found()) {
        (Evidence::Found(_), Some(receipt)) => !receipt.state.is_final(),
        _ => true,
    });
    let subjects: Vec<&Subject> = jobs.iter().map(|(subject, _)| *subject).collect();
    let notes = notes_of(cluster, &subjects).await;
    for (place, (subject, facts)) in jobs.iter_mut().enumerate() {
        match &notes {
            Ok(notes) => {
                // Whoever has seen the job in the queue knows better when it left.
                if subject.last_state == JobState::Unknown {
                    let noted = notes[place].missing_since.and_then(clock::since).unwrap_or_default();
                    facts.absent_for = facts.absent_for.max(noted);
                }
                facts.notes = Evidence::Found(notes[place].clone());
            }
            Err(error) => facts.notes = Evidence::Unknown(error.clone()),
        }
    }
}

/// The latest receipt of each job, where it has left one.
pub(super) async fn receipts_of(cluster: &Cluster, subjects: &[&Subject]) -> Result<Vec<Option<Receipt>>> {
    let tags: BTreeSet<&Tag> = subjects.iter().filter_map(|subject| subject.tag()).collect();
    if tags.is_empty() {
        return Ok(vec![None; subjects.len()]);
    }
    let Some(receipts) = &cluster.site().await?.receipts else { return Ok(vec![None; subjects.len()]) };
    let read = receipts.read(&tags).await?;
    if !read.is_empty() {
        cluster.store().await?.note_nodes_reach(&receipts.folder).await;
    }
    Ok(subjects
        .iter()
        .map(|subject| read.get(&receipts.path(subject.tag()?, &subject.id)).cloned())
        .collect())
}

pub(in crate::client) async fn notes_of(cluster: &Cluster, subjects: &[&Subject]) -> Result<Vec<TaskNotes>> {
    let job = |subject: &Subject| (subject.id.whole(), subject.tag().cloned());
    let mut jobs: Vec<_> = subjects.iter().map(|subject| job(subject)).collect();
    jobs.dedup();
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let found = cluster.store().await?.read(move |notes| notes.jobs(&jobs)).await?;
    let notes = |subject: &&Subject| {
        found.get(&job(subject)).map(|notes| notes.of(&subject.id).clone()).unwrap_or_default()
    };
    Ok(subjects.iter().map(notes).collect())
}

/// What a job has said of its logs, in its receipt or in the note that was made of that.
pub(in crate::client) async fn found_logs(cluster: &Cluster, subject: &Subject) -> Option<FoundLogs> {
    subject.tag()?;
    if let Some(receipt) = receipts_of(cluster, &[subject]).await.ok()?.pop().flatten() {
        return Some(receipt.logs);
    }
    Some(*notes_of(cluster, &[subject]).await.ok()?.pop()?.end?.logs?)
}

/// What each job has said of its attempts, in its receipts or in the note that was made of those.
pub(in crate::client) async fn traces_of(
    cluster: &Cluster,
    subjects: &[&Subject],
) -> Result<Vec<Option<Arc<Trace>>>> {
    let receipts = receipts_of(cluster, subjects).await?;
    let notes = notes_of(cluster, subjects).await?;
    let traces = subjects.iter().zip(receipts).zip(notes).map(|((subject, receipt), notes)| match receipt {
        Some(receipt) => receipt.record(&subject.id).trace,
        None => notes.end?.trace,
    });
    Ok(traces.collect())
}

/// Notes how jobs have ended, and then removes their receipts, so that no file is left for each.
///
/// Each comes with whether its receipt may say more of its logs than its spec does.
pub(in crate::client) async fn note_ends(cluster: &Cluster, site: &Site, mut ended: Vec<(Subject, bool)>) {
    // Evidence of a lost job may yet turn up.
    ended.retain(|(subject, _)| subject.tag().is_some() && subject.last_state != JobState::Lost);
    if ended.is_empty() {
        return;
    }
    let Some(store) = cluster.store().await.ok().filter(|store| store.keeps_notes()) else { return };
    let unsure: Vec<&Subject> =
        ended.iter().filter(|(_, needs_the_node)| *needs_the_node).map(|(subject, _)| subject).collect();
    let Ok(receipts) = receipts_of(cluster, &unsure).await else { return };
    let mut logs = HashMap::new();
    for (subject, receipt) in unsure.iter().zip(receipts) {
        if let Some(receipt) = receipt.filter(|receipt| receipt.logs != FoundLogs::default()) {
            logs.insert(&subject.id, receipt.logs);
        }
    }

    let (mut events, mut files) = (Vec::new(), Vec::new());
    for (subject, _) in &ended {
        let (Some(record), Some(tag)) = (&subject.known, subject.tag()) else { continue };
        events.push((
            &subject.id,
            Some(tag),
            TaskEvent::Ended(NotedEnd::of(record, logs.remove(&subject.id))),
        ));
        if let Some(receipts) = &site.receipts {
            files.extend(receipts.files_of(tag, record));
        }
    }
    let mut draft = Draft::default();
    draft.events(events);
    if store.write(draft).await {
        let _ = site.files.remove(files).await;
    }
}
