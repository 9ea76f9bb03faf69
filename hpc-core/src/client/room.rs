//! Whether waiting can make room for a submission that was refused.

use std::collections::HashSet;

use tokio::time::Instant;

use super::Client;
use crate::{Error, ErrorKind, Result, Submission};

#[derive(Default)]
pub(super) struct Room {
    /// Templates that the site has taken in this batch, so that no limit on each job is against them.
    taken: HashSet<usize>,
    in_doubt_since: Option<Instant>,
}

impl Client {
    pub(super) fn may_be_full(&self, error: &Error) -> bool {
        self.profile().limits.wait_for_room
            && matches!(error.kind(), ErrorKind::QuotaFull | ErrorKind::Policy)
    }
}

impl Room {
    pub(super) fn was_found_for(&mut self, kind: usize) {
        self.in_doubt_since = None;
        self.taken.insert(kind);
    }

    /// `specs` is how many were packed together. The error is the one to give up with.
    pub(super) async fn may_come(
        &mut self,
        client: &Client,
        (kind, template): (usize, &Submission),
        specs: usize,
        refusal: &Error,
    ) -> Result<()> {
        if specs > 1 || self.taken.contains(&kind) {
            return Ok(());
        }
        let is_overdue = self.in_doubt_since.get_or_insert_with(Instant::now).elapsed()
            >= client.profile().limits.patience;
        let has_own_jobs = !client.0.watched.is_empty();
        if refusal.kind() == ErrorKind::Policy {
            return if has_own_jobs && !is_overdue { Ok(()) } else { Err(refusal.clone()) };
        }
        // Others in the account may be using the quota up, or it may be 0.
        let is_array = template.spec.array.is_some();
        let is_in_doubt = !has_own_jobs && (is_array || is_overdue);
        match is_in_doubt && client.list().await.is_ok_and(|jobs| jobs.iter().all(|job| job.state.is_final()))
        {
            true if is_array => Err(refusal
                .clone()
                .with_hint("the array alone is over the quota: use `submit_all`, which splits")),
            true => Err(refusal
                .clone()
                .with_hint("none of your jobs is queued, so check the limits of the account")),
            false => Ok(()),
        }
    }
}
