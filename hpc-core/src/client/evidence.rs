//! What the state folder says about jobs that the scheduler has forgotten.

use std::collections::BTreeSet;

use super::site::Site;
use crate::{JobId, JobRecord, JobState, Result, Tag};

impl Site {
    /// How each job ended, where there is evidence. A job comes with its tag, and whether it was cancelled.
    pub(super) async fn evidence(
        &self,
        jobs: &[(JobId, Option<Tag>, bool)],
    ) -> Result<Vec<Option<JobRecord>>> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        // Receipts come first: another process notes an end before it removes the receipt.
        let tags: BTreeSet<&Tag> = jobs.iter().filter_map(|job| job.1.as_ref()).collect();
        let receipts = match &self.receipts {
            Some(receipts) => Some((receipts, receipts.read(&tags).await?)),
            None => None,
        };
        let recalled = self.journal.recall(jobs.iter().map(|job| job.0.whole()).collect()).await;

        let verdict = |(id, tag, is_cancelled): &(JobId, Option<Tag>, bool)| {
            let noted = recalled.get(&id.whole()).into_iter().flatten().rfind(|noted| noted.tag == *tag);
            let receipt =
                receipts.as_ref().and_then(|(folder, read)| read.get(&folder.path(tag.as_ref()?, id)));
            let is_cancelled = *is_cancelled
                || noted.is_some_and(|noted| {
                    noted.cancelled.contains(&None) || noted.cancelled.contains(&id.index())
                });
            if let Some(receipt) = receipt {
                let record = receipt.record(id);
                let state =
                    if is_cancelled && receipt.signal.is_some() { JobState::Cancelled } else { record.state };
                return Some(JobRecord { state, ..record });
            }
            if let Some(&(state, exit_code, signal)) = noted.and_then(|noted| noted.ended.get(&id.index())) {
                return Some(JobRecord { exit_code, signal, ..JobRecord::new(id.clone(), state) });
            }
            is_cancelled.then(|| JobRecord::new(id.clone(), JobState::Cancelled))
        };
        Ok(jobs.iter().map(verdict).collect())
    }
}
