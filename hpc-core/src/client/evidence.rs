//! What the state folder says about jobs.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
};

use super::site::Site;
use crate::{
    JobId, JobRecord, JobState, Result, Tag,
    state::{
        journal::NotedEnd,
        record::{FoundLogs, Receipt},
    },
};

impl Site {
    pub(super) fn receipt_path(&self, id: &JobId, tag: Option<&Tag>) -> Option<PathBuf> {
        Some(self.receipts.as_ref()?.path(tag?, id))
    }

    /// The latest receipt of each job, where it has left one.
    pub(super) async fn receipts_of(&self, jobs: &[(&JobId, Option<&Tag>)]) -> Result<Vec<Option<Receipt>>> {
        let tags: BTreeSet<&Tag> = jobs.iter().filter_map(|(_, tag)| *tag).collect();
        let read = match &self.receipts {
            Some(receipts) => receipts.read(&tags).await?,
            None => Default::default(),
        };
        Ok(jobs.iter().map(|(id, tag)| read.get(&self.receipt_path(id, *tag)?).cloned()).collect())
    }

    /// How each job ended, where there is evidence. A job comes with its tag, and whether it was cancelled.
    pub(super) async fn evidence(
        &self,
        jobs: &[(JobId, Option<Tag>, bool)],
    ) -> Result<Vec<Option<JobRecord>>> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        // Receipts come first: another process notes an end before it removes the receipt.
        let named: Vec<_> = jobs.iter().map(|(id, tag, _)| (id, tag.as_ref())).collect();
        let receipts = self.receipts_of(&named).await?;
        let mut in_doubt = HashSet::new();
        for ((id, ..), receipt) in jobs.iter().zip(&receipts) {
            if receipt
                .as_ref()
                .and_then(|receipt| receipt.end.as_ref())
                .is_none_or(|end| end.signal.is_some())
            {
                in_doubt.insert(id.whole());
            }
        }
        let recalled =
            if in_doubt.is_empty() { Default::default() } else { self.journal.recall(in_doubt).await };

        let verdict = |((id, tag, is_cancelled), receipt): (&(JobId, Option<Tag>, bool), Option<Receipt>)| {
            let noted = recalled.get(&id.whole()).into_iter().flatten().rfind(|noted| noted.tag == *tag);
            let is_cancelled = *is_cancelled
                || noted.is_some_and(|noted| {
                    noted.cancelled.contains(&None) || noted.cancelled.contains(&id.index())
                });
            match receipt.map(|receipt| receipt.record(id)) {
                Some(record) if is_cancelled && record.signal.is_some() => {
                    return Some(JobRecord { state: JobState::Cancelled, ..record });
                }
                Some(record) if record.state.is_final() => return Some(record),
                // It has started since any end that was noted.
                Some(_) => {}
                None => {
                    if let Some(end) = noted.and_then(|noted| noted.ended.get(&id.index())) {
                        return Some(record_of(id, end));
                    }
                }
            }
            is_cancelled.then(|| JobRecord::new(id.clone(), JobState::Cancelled))
        };
        Ok(jobs.iter().zip(receipts).map(verdict).collect())
    }

    /// Adds what failed jobs said of themselves: why the program never started, and its true exit code, which
    /// accounting on some releases drops or takes 128 off.
    pub(super) async fn complete_failures(&self, mut jobs: Vec<(&mut JobRecord, Option<Tag>)>) {
        jobs.retain(|(record, tag)| {
            let is_own_exit = record.signal.is_none() || record.start_failure.is_some();
            record.state == JobState::Failed && tag.is_some() && is_own_exit
        });
        let wanted: Vec<_> =
            jobs.iter().map(|(record, tag)| (record.id.clone(), tag.clone(), false)).collect();
        for ((record, _), own) in jobs.into_iter().zip(self.evidence(&wanted).await.unwrap_or_default()) {
            let Some(own) = own.filter(|own| own.state == JobState::Failed) else { continue };
            if record.signal.is_none() {
                record.exit_code = own.exit_code.or(record.exit_code);
            }
            if own.start_failure.is_some() {
                (record.start_failure, record.reason) = (own.start_failure, own.reason);
            }
        }
    }

    /// What a job has said of its logs, in its receipt or in the note that was made of that.
    pub(super) async fn found_logs(&self, id: &JobId, tag: Option<&Tag>) -> Option<FoundLogs> {
        tag?;
        if let Some(receipt) = self.receipts_of(&[(id, tag)]).await.ok()?.pop().flatten() {
            return Some(receipt.logs);
        }
        let recalled = self.journal.recall([id.whole()].into()).await.remove(&id.whole())?;
        let mut noted = recalled.into_iter().rfind(|noted| noted.tag.as_ref() == tag)?;
        Some(*noted.ended.remove(&id.index())?.logs?)
    }
}

fn record_of(id: &JobId, end: &NotedEnd) -> JobRecord {
    let (start_failure, reason) = end.failure.clone().unzip();
    JobRecord {
        exit_code: end.code,
        signal: end.signal,
        start_failure,
        reason,
        ..JobRecord::new(id.clone(), end.state)
    }
}
