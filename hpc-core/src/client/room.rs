//! Whether waiting can make room for a submission that was refused.

use std::collections::HashSet;

use tokio::time::Instant;

use super::Client;
use crate::{Error, ErrorKind, JobSpec, Result, Submission};

#[derive(Default)]
pub(super) struct Room {
    /// Requests that the site has taken in this batch, so that no limit on each job is against them.
    taken: HashSet<JobSpec>,
    has_refusals: bool,
    in_doubt_since: Option<Instant>,
}

impl Client {
    pub(super) fn may_be_full(&self, error: &Error) -> bool {
        self.profile().limits.wait_for_room
            && matches!(error.kind(), ErrorKind::QuotaFull | ErrorKind::Policy)
    }
}

impl Room {
    pub(super) fn was_found_for(&mut self, template: &Submission) {
        self.in_doubt_since = None;
        if self.has_refusals && !self.taken.contains(&template.spec) {
            self.taken.insert(template.spec.clone());
        }
    }

    /// `specs` is how many were packed together. The error is the one to give up with.
    pub(super) async fn may_come(
        &mut self,
        client: &Client,
        template: &Submission,
        specs: usize,
        refusal: &Error,
    ) -> Result<()> {
        self.has_refusals = true;
        if specs > 1 || self.taken.contains(&template.spec) {
            return Ok(());
        }
        if refusal.kind() == ErrorKind::Policy {
            let waited = self.in_doubt_since.get_or_insert_with(Instant::now).elapsed();
            let may_be_ours = !client.0.watched.is_empty() && waited < client.profile().limits.patience;
            return if may_be_ours { Ok(()) } else { Err(refusal.clone()) };
        }
        match template.spec.array.is_some()
            && client.list().await.is_ok_and(|jobs| jobs.iter().all(|job| job.state.is_final()))
        {
            true => Err(refusal
                .clone()
                .with_hint("the array alone is over the quota: use `submit_all`, which splits")),
            false => Ok(()),
        }
    }
}
