//! Finding many jobs in the queue by the lightest query, which gives an id and a state and nothing else.
//!
//! That does not show whether an id is still the same job's. An id passes to another job in two ways:
//!
//! - The scheduler is reset. Then every job from before is gone, so one full record of the oldest speaks for all.
//! - Its ids run out and start again. That takes it days at least, so older jobs need their own records.

use std::{collections::HashMap, time::Duration};

use super::{
    Fate, Subject,
    gather::{investigate, notes_of, query_for, receipts_of},
};
use crate::{
    JobId, JobState, Tag,
    client::cluster::Cluster,
    clock,
    state::notes::{Intent, TaskNotes},
};

const IDS_LAST_AT_LEAST: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::client) enum ByState {
    InQueue(JobState),
    Absent,
    /// Its id is listed, but the job has ended or may be another one.
    NeedsRecord,
}

/// What the lightest query and the state folder show of each job. `None` if they cannot be relied on.
pub(in crate::client) async fn by_states(cluster: &Cluster, subjects: &[Subject]) -> Option<Vec<ByState>> {
    let query = query_for(subjects.iter().map(|subject| (subject.id.whole(), &*subject.origin))).state_only();
    let mut tags: Vec<Tag> = subjects.iter().filter_map(|subject| subject.tag().cloned()).collect();
    tags.dedup();
    let (store, all) = (cluster.store().await.ok()?, Vec::from_iter(subjects));
    let (listing, submissions, notes, receipts) = tokio::try_join!(
        cluster.jobs(&query),
        store.read(move |notes| notes.submissions(&tags)),
        notes_of(cluster, &all),
        receipts_of(cluster, &all),
    )
    .ok()?;
    if !listing.unreadable.is_empty() {
        return None;
    }
    let states: HashMap<&JobId, JobState> = listing.states().collect();

    let (mut findings, mut candidates) = (Vec::with_capacity(subjects.len()), Vec::new());
    for (place, subject) in subjects.iter().enumerate() {
        let intent = subject.tag().and_then(|tag| submissions.get(tag)).map(|submitted| &submitted.intent);
        let has_end_receipt = receipts[place].as_ref().is_some_and(|receipt| receipt.ended().is_some());
        findings.push(match (states.get(&subject.id), intent) {
            (None, _) => ByState::Absent,
            (Some(listed), Some(intent))
                if !has_end_receipt && let Some(state) = state_of(*listed, intent, &notes[place]) =>
            {
                candidates.push((intent.at, place));
                ByState::InQueue(state)
            }
            (Some(_), _) => ByState::NeedsRecord,
        });
    }
    if let Some((_, oldest)) = candidates.into_iter().min() {
        let fates = investigate(cluster, &subjects[oldest..=oldest]).await;
        if !matches!(fates[..], [Fate::InQueue(_)]) {
            return None;
        }
    }
    Some(findings)
}

/// The state of a recent job of which no end is known. The query does not show a hold, so the notes have to.
fn state_of(listed: JobState, intent: &Intent, notes: &TaskNotes) -> Option<JobState> {
    let is_recent = clock::since(intent.at).is_some_and(|age| age < IDS_LAST_AT_LEAST);
    let may_have_ended = notes.was_cancelled || notes.missing_since.is_some() || notes.end.is_some();
    if !is_recent || may_have_ended || listed.is_final() {
        return None;
    }
    let is_held = listed == JobState::Pending && notes.is_held.or(intent.is_held)?;
    Some(if is_held { JobState::Held } else { listed })
}
