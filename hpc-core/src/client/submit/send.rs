//! Sending one submission, until it is accepted, refused or in doubt.

use tokio::time::sleep;

use super::{
    Submitter,
    doubt::{Verdict, undecided},
};
use crate::{
    Accepted, Error, ErrorKind, Event, Submission,
    client::cluster::{Site, retry::pauses},
    clock,
    state::notes::Submitted,
};

pub(super) enum Sent {
    Accepted(Accepted),
    /// It was no longer wanted when its turn came.
    Withheld,
    /// It is sure not to have been queued.
    Refused(Error),
    /// It got no reply, and was given up.
    Void(Error),
    /// It got no reply, and may have been queued.
    Undecided(Error),
}

impl Submitter {
    pub(super) async fn send(
        &self,
        site: &Site,
        mut submission: Submission,
        submitted: &mut Submitted,
        is_wanted: &(impl Fn() -> bool + Sync),
    ) -> Sent {
        let mut sent = self.send_through_outages(site, &submission, submitted, is_wanted).await;
        // Each new try names one more thing, a type of GPU or a queue, so there are two at most.
        while let Sent::Refused(refusal) = &sent {
            match self.cluster.after_refusal(&submission, refusal).await {
                Some(Ok(rerouted)) => {
                    submission = rerouted;
                    sent = self.send_through_outages(site, &submission, submitted, is_wanted).await;
                }
                Some(Err(explained)) => return Sent::Refused(explained),
                None => break,
            }
        }
        if let Sent::Accepted(accepted) = &mut sent {
            accepted.notes.splice(0..0, submission.notes);
        }
        sent
    }

    async fn send_through_outages(
        &self,
        site: &Site,
        submission: &Submission,
        submitted: &mut Submitted,
        is_wanted: &(impl Fn() -> bool + Sync),
    ) -> Sent {
        let (mut pause, mut end) = (pauses(), None);
        loop {
            let turn = self.gate.turn().await;
            self.cluster.until_no_cancel_is_under_way().await;
            if !is_wanted() {
                return Sent::Withheld;
            }
            let end = *end.get_or_insert_with(|| self.cluster.end_of_patience());
            submitted.intent.at = clock::now();
            let error = match self.cluster.submit(submission).await {
                Ok(accepted) => return Sent::Accepted(accepted),
                Err(error) => error,
            };
            let may_pass = error.is_temporary()
                && !matches!(error.kind(), ErrorKind::QuotaFull | ErrorKind::ClusterFull);
            if may_pass {
                self.tracker.tell(&Event::WaitingForScheduler(error.clone()));
            }
            // The turn is kept meanwhile, so that a scheduler in trouble gets no more.
            if error.may_have_applied() {
                let verdict = match error.kind() {
                    ErrorKind::Rejected => Some(self.resolver.confirm_refusal(site, submitted).await),
                    _ => self.resolver.resolve(site, std::slice::from_ref(submitted), end).await.pop(),
                };
                return match verdict {
                    Some(Verdict::Job(id)) => Sent::Accepted(Accepted::new(id)),
                    Some(Verdict::Void) => Sent::Void(error.with_may_have_applied(false)),
                    Some(Verdict::Unknown(cause)) => {
                        Sent::Undecided(undecided(&error, &cause, &submitted.tag))
                    }
                    None => Sent::Undecided(error),
                };
            }
            drop(turn);
            if !may_pass || tokio::time::Instant::now() >= end {
                return Sent::Refused(error);
            }
            sleep(pause()).await;
        }
    }
}
