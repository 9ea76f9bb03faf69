//! Which submission a bare id means: the one in the queue, or else the latest that history or the store knows.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Fate, Subject,
    gather::{HistoryAnswer, Records, conclude},
    subject::{Match, Source, differ},
};
use crate::{
    Error, ErrorKind, JobId, JobQuery, JobRecord, Result, Tag,
    client::cluster::{Cluster, retry::briefly},
    origin::{ClusterIdentity, Origin},
    state::notes::{Answer, Submitted},
};

/// The origin of a submission that the store knows.
pub(in crate::client) fn origin_of(submitted: &Submitted, cluster: Option<Arc<ClusterIdentity>>) -> Origin {
    let at = match &submitted.answer {
        Some(Answer::Accepted { at, .. }) => *at,
        _ => submitted.intent.at,
    };
    Origin {
        cluster,
        tag: Some(submitted.tag.clone()),
        submitted: Some(at),
        name: submitted.intent.name.clone(),
        array: submitted.intent.array.clone(),
        ..Origin::default()
    }
}

/// Gives records their tags back, where a site has replaced the comment and the store knows the submission.
pub(in crate::client) async fn restore_tags(cluster: &Cluster, records: &mut [JobRecord]) {
    let untagged: Vec<_> = records.iter_mut().filter(|record| Tag::of(record).is_none()).collect();
    let mut ids: Vec<JobId> = untagged.iter().map(|record| record.id.whole()).collect();
    ids.dedup();
    if ids.is_empty() {
        return;
    }
    let Ok(store) = cluster.store().await else { return };
    let noted = store.read(move |notes| notes.latest_with_ids(&ids)).await.unwrap_or_default();
    for record in untagged {
        if let Some(submitted) = noted.get(&record.id.whole())
            && fits_without_tag(submitted, record)
        {
            record.tag = Some(submitted.tag.clone());
        }
    }
}

/// As [`restore_tags`], for jobs that were sent by a route on which the cluster has another name.
///
/// Such a store may be another cluster's after all, so only a job of the same name and age is taken for its own.
pub(in crate::client) async fn restore_tags_of_other_routes(cluster: &Cluster, records: &mut [JobRecord]) {
    let is_rewritten = |record: &&mut JobRecord| record.comment.is_some() && Tag::of(record).is_none();
    let mut untagged: Vec<_> = records.iter_mut().filter(is_rewritten).collect();
    if untagged.is_empty() {
        return;
    }
    for store in cluster.stores_under_other_names().await {
        let ids: Vec<JobId> = untagged.iter().map(|record| record.id.whole()).collect();
        let noted = store.read(move |notes| notes.latest_with_ids(&ids)).await.unwrap_or_default();
        for record in &mut untagged {
            if let Some(submitted) = noted.get(&record.id.whole())
                && fit(submitted, record) == Match::Yes
            {
                record.tag = Some(submitted.tag.clone());
            }
        }
    }
}

fn fit(submitted: &Submitted, record: &JobRecord) -> Match {
    if submitted.intent.array.is_some() != record.id.index().is_some() {
        return Match::No;
    }
    Subject::new(record.id.clone(), Arc::new(origin_of(submitted, None))).matches(record, Source::Queue)
}

/// Whether a job in the queue that has no tag has the shape, name and age of a submission.
pub(in crate::client) fn fits_without_tag(submitted: &Submitted, record: &JobRecord) -> bool {
    // With clocks apart, only a comment hints that the site has written over ours.
    let least = if record.comment.is_some() { Match::Likely } else { Match::Yes };
    fit(submitted, record) >= least
}

/// For each id, its job or each of its tasks, with what has become of it.
///
/// `recall` adds what the caller knows of a subject.
pub(in crate::client) async fn identify(
    cluster: &Cluster,
    ids: &[JobId],
    recall: impl Fn(Subject) -> Subject,
) -> Vec<Result<Vec<(Subject, Fate)>>> {
    let query = JobQuery::ids(ids);
    let queue = match briefly(|| cluster.jobs(&query)).await {
        Ok(mut listing) => {
            restore_tags(cluster, &mut listing.records).await;
            Records::new(Ok(listing))
        }
        Err(error) => return vec![Err(error); ids.len()],
    };
    // Some tasks of an array may have left the queue.
    let lists_whole_arrays = cluster.site().await.is_ok_and(|site| site.rules().lists_whole_arrays);
    let is_answered = |id: &JobId| {
        let row = queue.covered_by(id).first().filter(|row| row.id == *id || lists_whole_arrays);
        row.is_some_and(|row| id.origin().is_none_or(|origin| origin.tag == Tag::of(row)))
    };
    let open: Vec<JobId> = ids.iter().filter(|id| !is_answered(id)).map(JobId::whole).collect();
    let query = JobQuery::ids(&open);
    let history = HistoryAnswer::new(briefly(|| cluster.history(&query)).await);
    let noted = match open.is_empty() {
        true => Ok(Default::default()),
        false => async { cluster.store().await?.read(move |notes| notes.latest_with_ids(&open)).await }.await,
    };

    let none = Records::default();
    let past = if let HistoryAnswer::Given(records) = &history { records } else { &none };
    let (mut subjects, mut counts) = (Vec::new(), Vec::new());
    for id in ids {
        let submitted = noted.as_ref().ok().and_then(|noted| noted.get(&id.whole()));
        let found = match id.origin() {
            Some(origin) => {
                origin.tasks_of(id).into_iter().map(|id| Subject::new(id, origin.clone())).collect()
            }
            None => subjects_of(id, &queue, past, submitted),
        };
        // A source that failed may have known the job, or more tasks of it.
        let problem = queue.problem.as_ref().or(past.problem.as_ref()).or(noted.as_ref().err());
        let is_whole = id.origin().is_some()
            || found.first().is_some_and(|first| first.id == *id || first.origin.array.is_some());
        counts.push(match problem {
            Some(error) if !is_whole => Err(error.clone()),
            _ if found.is_empty() => Err(not_found()),
            _ => {
                let count = found.len();
                subjects.extend(found.into_iter().map(&recall));
                Ok(count)
            }
        });
    }

    let fates = conclude(cluster, &subjects, &queue, history).await;
    let mut found = subjects.into_iter().zip(fates);
    let mut results = Vec::with_capacity(ids.len());
    for count in counts {
        let tasks = count.map(|count| found.by_ref().take(count).collect::<Vec<_>>());
        results.push(tasks.and_then(|tasks| match &tasks[..] {
            [(subject, Fate::Unsettled(error))] if is_a_guess(subject) => {
                Err(error.clone().unwrap_or_else(not_found))
            }
            _ => Ok(tasks),
        }));
    }
    results
}

fn not_found() -> Error {
    Error::new(ErrorKind::NotFound, "the scheduler has no record of it").with_hint(
        "check the id and the cluster; a site with no accounting forgets a job minutes after it ends",
    )
}

/// Whether nothing shows that there ever was such a job.
fn is_a_guess(subject: &Subject) -> bool {
    subject.known.is_none() && subject.tag().is_none() && subject.origin.submitted.is_none()
}

/// The job or tasks that a bare id means.
fn subjects_of(id: &JobId, queue: &Records, history: &Records, noted: Option<&Submitted>) -> Vec<Subject> {
    let live = queue.covered_by(id);
    if let [record] = live
        && record.id == *id
    {
        let origin = Arc::new(Origin::of(record, None));
        return vec![Subject { known: Some(record.clone()), ..Subject::new(id.clone(), origin) }];
    }

    // History may keep a row under an array's bare id, from before its tasks had theirs.
    let past = history.covered_by(id);
    let latest =
        live.first().or_else(|| past.iter().max_by_key(|row| (row.submitted, row.id.index().is_some())));
    let noted = noted.map(|noted| Arc::new(origin_of(noted, None)));
    let (origin, example) = match (latest, noted) {
        (Some(record), Some(noted)) if is_of(&noted, record) => (noted, Some(record)),
        (Some(record), Some(noted)) if live.is_empty() && record.submitted < noted.submitted => (noted, None),
        (Some(record), _) => (Arc::new(Origin::of(record, None)), Some(record)),
        (None, Some(noted)) => (noted, None),
        // It may still be noted that someone cancelled it through this store.
        (None, None) => return vec![Subject::new(id.clone(), Arc::default())],
    };

    let mut tasks = BTreeMap::new();
    let is_task_of_it = |index| origin.array.as_ref().is_some_and(|array| array.contains(index));
    if origin.array.is_some() || example.is_none() {
        let ids = origin.tasks_of(id).into_iter().filter(|id| id.index().is_none_or(is_task_of_it));
        tasks.extend(ids.map(|id| (id, None)));
    }
    if let Some(example) = example {
        for record in past.iter().filter(|record| is_sibling(example, record, !live.is_empty())).chain(live) {
            tasks.insert(record.id.clone(), Some(record.clone()));
        }
    }
    tasks.into_iter().map(|(id, known)| Subject { known, ..Subject::new(id, origin.clone()) }).collect()
}

fn is_of(origin: &Arc<Origin>, record: &JobRecord) -> bool {
    let has_its_shape = origin.array.is_some() || record.id.index().is_none();
    has_its_shape
        && Subject::new(record.id.clone(), origin.clone()).matches(record, Source::History) != Match::No
}

/// Whether a record from history is of the same submission as another record.
fn is_sibling(example: &JobRecord, record: &JobRecord, is_example_live: bool) -> bool {
    if example.id.index().is_some() != record.id.index().is_some() {
        return false;
    }
    if let Some(tag) = Tag::of(record) {
        return Tag::of(example) == Some(tag);
    }
    let ended_before_it =
        is_example_live && example.attempt == 0 && record.ended.is_some() && record.ended < example.submitted;
    !differ(example.user.as_ref(), record.user.as_ref()) && !ended_before_it
}
