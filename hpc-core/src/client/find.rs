//! Finding jobs again: by reference, label, tag or time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    JobRef, Parts,
    cluster::{Cluster, retry::briefly},
    fate::{self, Fate, Subject, origin_of},
    track::{NewTask, Task, Tracked},
};
use crate::{
    Error, ErrorKind, JobId, JobQuery, JobRecord, JobState, Result, Tag, clock,
    origin::Origin,
    state::notes::{Answer, Intent, Submitted},
};

/// How far back a tag that the store does not know is looked for.
const TAG_SEARCH: Duration = Duration::from_secs(7 * 86_400);

/// A job's record, from what has become of it.
pub(super) fn record_of((subject, fate): (Subject, Fate)) -> JobRecord {
    match fate {
        Fate::InQueue(record) | Fate::Ended(record) => {
            drop(subject);
            Arc::unwrap_or_clone(record)
        }
        Fate::Unsettled(_) | Fate::Unknown(_) => JobRecord {
            comment: subject.tag().map(ToString::to_string),
            ..JobRecord::new(subject.id, JobState::Unknown)
                .with_reason("it has left the queue, and how it ended is not known yet")
        },
    }
}

/// Takes out what never became a job of the caller's: refusals that Slurm lists, and submissions that were given up.
async fn keep_true_jobs(cluster: &Cluster, records: &mut Vec<JobRecord>) {
    if let Ok(site) = cluster.site().await {
        records.retain(|record| !site.rules().was_refused(record));
    }
    if records.iter().any(|record| Tag::of(record).is_some())
        && let Ok(store) = cluster.store().await
        && let Ok(void) = store.read(|notes| notes.void_tags()).await
        && !void.is_empty()
    {
        records.retain(|record| Tag::of(record).is_none_or(|tag| !void.contains(&tag)));
    }
}

/// Gives records the keys and commands that their jobs were submitted with.
pub(super) async fn describe(cluster: &Cluster, records: Vec<&mut JobRecord>) {
    let tagged: Vec<_> = records.into_iter().filter_map(|record| Some((Tag::of(record)?, record))).collect();
    let mut tags: Vec<Tag> = tagged.iter().map(|(tag, _)| tag.clone()).collect();
    tags.dedup();
    if tags.is_empty() {
        return;
    }
    let Ok(store) = cluster.store().await else { return };
    let noted = store.read(move |notes| Ok((notes.details(&tags)?, notes.commands(&tags)?)));
    let (details, commands) = noted.await.unwrap_or_default();
    for (tag, record) in tagged {
        record.command = commands.get(&tag).and_then(|commands| commands.of(&record.id));
        if let Some(key) = details.get(&tag).and_then(|details| details.key_of(&record.id)) {
            record.key = Some(key.to_string());
        }
    }
}

/// The caller's jobs in the live queue, in order of id.
pub(super) async fn list(cluster: &Cluster) -> Result<Vec<JobRecord>> {
    list_by(cluster, JobQuery::mine()).await
}

pub(super) async fn list_by(cluster: &Cluster, query: JobQuery) -> Result<Vec<JobRecord>> {
    let mut records = listed(cluster, query).await?;
    fate::mark_memory_kills(cluster, &mut records).await;
    Ok(records)
}

/// The same on the named clusters, or else the default one. Jobs with other labels may be left out.
async fn list_on(cluster: &Cluster, names: Option<String>, label: &str) -> Result<Vec<JobRecord>> {
    listed(cluster, JobQuery { cluster: names, label: Some(label.into()), ..JobQuery::mine() }).await
}

async fn listed(cluster: &Cluster, query: JobQuery) -> Result<Vec<JobRecord>> {
    // The store is needed next, and finding it takes calls of its own.
    let (listing, _) = tokio::join!(briefly(|| cluster.jobs(&query)), cluster.store());
    let mut listing = listing.map_err(|error| error.during("list jobs"))?;
    cluster.spell(listing.records.iter_mut().map(|record| &mut record.id));
    for row in &listing.unreadable {
        tracing::warn!(row, "a row of the listing cannot be read");
    }
    fate::restore_tags(cluster, &mut listing.records).await;
    keep_true_jobs(cluster, &mut listing.records).await;
    listing.records.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(listing.records)
}

async fn noted_with_label(cluster: &Cluster, label: &str) -> Result<Vec<Submitted>> {
    let label = label.to_owned();
    cluster.store().await?.read(move |notes| notes.labelled(&label)).await
}

/// The live jobs with a label, on the default cluster and on each other that such jobs were sent to.
async fn list_with_label(parts: &Parts, label: &str, noted: &[Submitted]) -> Result<Vec<JobRecord>> {
    let mut others = parts.tracker.named_clusters();
    for submitted in noted {
        match (&submitted.answer, &submitted.intent.clusters) {
            (Some(Answer::Accepted { id, .. }), _) => others.extend(id.cluster().map(str::to_owned)),
            (None, Some(names)) => others.extend(names.split(',').map(str::to_owned)),
            _ => {}
        }
    }
    let mut records = Vec::new();
    for name in others {
        records.append(&mut list_on(&parts.cluster, Some(name), label).await?);
    }
    // The default cluster may be one of those, and its jobs then have two ids.
    let identity = |record: &JobRecord| (record.id.number(), Tag::of(record));
    let named: BTreeSet<_> = records.iter().map(identity).collect();
    let mut own = list_on(&parts.cluster, None, label).await?;
    fate::restore_tags_of_other_routes(&parts.cluster, &mut own).await;
    records.extend(own.into_iter().filter(|record| !named.contains(&identity(record))));
    records.retain(|record| Tag::of(record).is_some_and(|tag| tag.label() == label));
    Ok(records)
}

pub(super) async fn history(cluster: &Cluster, since: SystemTime) -> Result<Vec<JobRecord>> {
    let query = JobQuery::mine().since(since);
    let Some(history) = briefly(|| cluster.history(&query)).await? else {
        return Err(Error::new(ErrorKind::Unsupported, "the cluster keeps no history")
            .with_hint("`Client::labelled` finds the jobs that were submitted through this state folder"));
    };
    let mut past = history.records;
    fate::restore_tags(cluster, &mut past).await;
    keep_true_jobs(cluster, &mut past).await;
    // History lags, and may keep a row under an array's bare id.
    let mut records: BTreeMap<JobId, JobRecord> = BTreeMap::new();
    let live = list(cluster).await?;
    let queued: BTreeSet<JobId> = live.iter().map(|record| record.id.clone()).collect();
    for record in past.into_iter().chain(live) {
        if record.id.index().is_some() {
            records.remove(&record.id.whole());
        }
        let record = match records.remove(&record.id) {
            Some(accounted) if record.state.is_final() && accounted.started == record.started => {
                record.or(&accounted)
            }
            _ => record,
        };
        records.insert(record.id.clone(), record);
    }
    records.retain(|_, record| record.ended.is_none_or(|ended| ended >= since));
    cluster.spell(records.values_mut().map(|record| &mut record.id));
    let mut records = fate::with_own_word(cluster, records.into_values().collect()).await;
    // What has left the queue no longer waits or runs, whatever its last row in history says.
    let stale: Vec<&mut JobRecord> = records
        .iter_mut()
        .filter(|record| !record.state.is_final() && !queued.contains(&record.id))
        .collect();
    let subject = |record: &JobRecord| Subject::new(record.id.clone(), Arc::new(Origin::of(record, None)));
    let subjects: Vec<Subject> = stale.iter().map(|record| subject(record)).collect();
    let fates = fate::investigate(cluster, &subjects).await;
    for (record, found) in stale.into_iter().zip(subjects.into_iter().zip(fates)) {
        *record = record_of(found);
    }
    Ok(records)
}

/// What [`history`] gives, for a cluster that keeps none: the live queue, and the submissions that the store remembers.
pub(super) async fn remembered(cluster: &Cluster, since: SystemTime) -> Result<Vec<JobRecord>> {
    let live = fate::with_own_word(cluster, list(cluster).await?).await;
    let mut records: BTreeMap<JobId, JobRecord> =
        live.into_iter().map(|record| (record.id.clone(), record)).collect();
    let mut submissions = cluster.store().await?.read(|notes| notes.all_submissions()).await?;
    submissions.sort_by_key(|submitted| submitted.intent.at);
    let mut gone = BTreeMap::new();
    for submitted in &submissions {
        let Some(Answer::Accepted { id, .. }) = &submitted.answer else { continue };
        let origin = Arc::new(origin_of(submitted, None));
        for mut id in origin.tasks_of(id).into_iter().filter(|id| !records.contains_key(id)) {
            cluster.spell([&mut id]);
            gone.insert(id.clone(), Subject::new(id, origin.clone()));
        }
    }
    let subjects: Vec<Subject> = gone.into_values().collect();
    let fates = fate::investigate(cluster, &subjects).await;
    for (subject, fate) in subjects.into_iter().zip(fates) {
        let origin = subject.origin.clone();
        let mut record = record_of((subject, fate));
        if let Some(last) = record.trace.clone().as_ref().and_then(|trace| trace.0.last()) {
            record = last.complete(record);
        }
        record.name = record.name.or_else(|| origin.name.clone());
        record.submitted = record.submitted.or(origin.submitted);
        if !record.state.is_final() || record.ended.or(record.submitted) >= Some(since) {
            records.insert(record.id.clone(), record);
        }
    }
    Ok(records.into_values().collect())
}

pub(super) async fn attach(parts: &Parts, references: &[&JobRef]) -> Vec<Result<Tracked>> {
    let mut jobs = Vec::with_capacity(references.len());
    for reference in references {
        let job = async {
            parts.cluster.check_is(&reference.cluster_identity()).await?;
            Ok((reference.id().clone(), reference.tasks(&parts.cluster.site().await?.identity)))
        };
        jobs.push(job.await);
    }
    parts.tracker.attach_jobs(jobs).await
}

/// Each job or task with a label: those in the live queue, and those that the store remembers.
pub(super) async fn labelled(parts: &Parts, label: &str) -> Result<Vec<Arc<Task>>> {
    let (site, tick) = (parts.cluster.site().await?, parts.tracker.tick());
    let noted = noted_with_label(&parts.cluster, label).await?;
    let live = list_with_label(parts, label, &noted).await?;
    let listed: BTreeSet<(JobId, Option<Tag>)> =
        live.iter().map(|record| (record.id.clone(), Tag::of(record))).collect();

    let (unanswered, answered): (Vec<Submitted>, Vec<Submitted>) =
        noted.into_iter().partition(|submitted| submitted.answer.is_none());
    let recovered = briefly(|| parts.submitter.recover(site, &unanswered)).await?;
    let mut accepted: Vec<(&Submitted, JobId)> =
        unanswered.iter().zip(recovered).filter_map(|(submitted, id)| Some((submitted, id?))).collect();
    for submitted in &answered {
        if let Some(Answer::Accepted { id, .. }) = &submitted.answer {
            accepted.push((submitted, id.clone()));
        }
    }
    let mut past = Vec::new();
    for (submitted, id) in accepted {
        let origin = Arc::new(origin_of(submitted, Some(site.identity.clone())));
        for id in origin.tasks_of(&id) {
            if !listed.contains(&(id.clone(), origin.tag.clone())) {
                past.push(NewTask::new(id, &origin));
            }
        }
    }
    let mut tasks = parts.tracker.attach_listed(site, live, tick).await;
    tasks.extend(parts.tracker.attach(past).await?);
    tasks.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(tasks)
}

/// The jobs and whole arrays with a label that have not ended.
pub(super) async fn open_with_label(parts: &Parts, label: &str) -> Result<Vec<Tracked>> {
    let (site, tick) = (parts.cluster.site().await?, parts.tracker.tick());
    // A store that cannot be read must not keep anyone from cancelling.
    let noted = noted_with_label(&parts.cluster, label).await.unwrap_or_default();
    let mut live = list_with_label(parts, label, &noted).await?;
    live.retain(|record| !record.state.is_final());
    let tasks = parts.tracker.attach_listed(site, live, tick).await;
    let arrays = tasks.chunk_by(|a, b| a.id.whole() == b.id.whole());
    Ok(arrays.map(|tasks| Tracked::new(&tasks[0].id.whole(), tasks.to_vec())).collect())
}

/// The job that a submission became.
pub(super) async fn by_tag(parts: &Parts, tag: &Tag) -> Result<Option<Tracked>> {
    let (site, store) = (parts.cluster.site().await?, parts.cluster.store().await?);
    let wanted = [tag.clone()];
    let noted = store.read(move |notes| notes.submissions(&wanted)).await?.remove(tag);
    let is_noted = noted.is_some();
    let submitted = noted.unwrap_or_else(|| {
        let at = clock::now() - TAG_SEARCH;
        let intent = Intent {
            at,
            clusters: None,
            array: None,
            name: None,
            workdir: None,
            is_fenced: false,
            is_held: None,
            sender: None,
        };
        Submitted { tag: tag.clone(), intent, answer: None }
    });
    let id = match &submitted.answer {
        Some(Answer::Accepted { id, .. }) => Some(id.clone()),
        Some(Answer::NotQueued | Answer::Void) => None,
        None => {
            briefly(|| parts.submitter.recover(site, std::slice::from_ref(&submitted))).await?.pop().flatten()
        }
    };
    let mut jobs = match id {
        Some(id) if is_noted => {
            let origin = Arc::new(origin_of(&submitted, Some(site.identity.clone())));
            parts.tracker.attach_known(&[id.with_origin(&origin)]).await
        }
        // Only the scheduler knows whether it is an array.
        Some(id) => parts.tracker.attach_ids(&[id]).await,
        None => Vec::new(),
    };
    let is_its_own = |job: &Tracked| job.tasks[0].origin.tag.as_ref().is_none_or(|found| found == tag);
    Ok(jobs.pop().transpose()?.filter(is_its_own))
}
