//! Choosing the queue of a GPU job that names none.

use super::survey::{Availability, Inventory};
use crate::{Error, ErrorKind, Profile, Result, Rules, Submission};

/// The queues that have a job's GPUs, where the default queue may not.
#[derive(Clone, Debug, Default)]
pub(crate) struct OtherQueues {
    pub(crate) names: Vec<String>,
    /// Whether they are hidden, closed or for others, so that the job is not sent there unasked.
    pub(crate) are_closed: bool,
}

impl OtherQueues {
    /// The error for a job that the default queue cannot run, and that cannot be sent elsewhere.
    pub(crate) fn refusal(&self) -> Error {
        let names = self.names.join(", ");
        let hint = match self.are_closed {
            true => format!(
                "such GPUs are only in {names}, which is hidden, closed, for other users or for shorter jobs; \
                 to try it, name it, with any account or QOS that it needs"
            ),
            false => format!("name one of {names}"),
        };
        Error::new(ErrorKind::Unsatisfiable, "the default queue cannot run it")
            .with_field("queue")
            .with_hint(hint)
    }
}

impl Submission {
    /// Takes in the queues that have the job's GPUs.
    ///
    /// A site may route jobs itself, so one that names no queue is first sent that way, wherever it would be refused.
    pub(super) fn route(
        &mut self,
        queues: Vec<String>,
        availability: Availability,
        rules: &Rules,
        profile: &Profile,
        inventory: &Inventory,
    ) -> Result<()> {
        if availability == Availability::Reserved && self.spec.reservation.is_none() {
            self.notes.push("all nodes with such GPUs are reserved for now, so it will wait".into());
        }
        let default = inventory.default_queue();
        if self.spec.queue.is_some()
            || queues.is_empty()
            || queues.iter().any(|queue| Some(&**queue) == default)
        {
            return Ok(());
        }
        self.other_queues = OtherQueues { names: queues, are_closed: availability == Availability::Closed };
        let would_wait_for_ever = rules.gpus.accepts_unknown_cards && default.is_some();
        // A scheduler may not check a held job either.
        let is_rerouted = (would_wait_for_ever || self.spec.hold) && self.reroute();
        if would_wait_for_ever && !is_rerouted && profile.preflight {
            return Err(self.other_queues.refusal());
        }
        Ok(())
    }

    /// Names the only queue that fits, if there is one.
    pub(crate) fn reroute(&mut self) -> bool {
        let ([queue], false) = (&self.other_queues.names[..], self.other_queues.are_closed) else {
            return false;
        };
        self.notes.push(format!("it goes to queue {queue:?}, the only one with such GPUs"));
        self.spec.queue = self.other_queues.names.pop();
        true
    }
}
