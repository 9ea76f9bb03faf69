//! Choosing the queue of a GPU job that names none.

use super::survey::{Availability, Inventory};
use crate::{Error, ErrorKind, GpuRequest, OptionRole, Profile, Result, Rules, Submission};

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
        if self.spec.hold && !is_rerouted {
            self.note_doubt(&self.other_queues.refusal());
        }
        Ok(())
    }

    /// Finds a queue for a script's own GPU directive, where the scheduler would let it wait for ever.
    ///
    /// The scheduler's own command takes such a script, and a site may route it, so nothing here refuses it.
    pub(super) fn route_as_written(
        &mut self,
        request: &GpuRequest,
        rules: &Rules,
        profile: &Profile,
        inventory: Option<&Inventory>,
    ) {
        if !rules.gpus.accepts_unknown_cards || self.spec.queue.is_some() {
            return;
        }
        let mut typed = self.clone();
        match typed.resolve_gpus(
            GpuRequest { as_written: None, ..request.clone() },
            rules,
            profile,
            inventory,
        ) {
            Ok(()) if typed.spec.queue.is_some() => {
                self.take_queue_from_options(rules);
                (self.spec.queue, self.notes) = (typed.spec.queue, typed.notes);
            }
            Err(refusal) if refusal.kind() == ErrorKind::Unsatisfiable => self.note_doubt(&refusal),
            _ => {}
        }
    }

    /// Moves a queue that a native option names into the field, so that the GPUs are looked for there.
    pub(super) fn take_queue_from_options(&mut self, rules: &Rules) {
        if self.spec.queue.is_none() {
            let options =
                self.spec.native.extract_if(.., |option| (rules.role_of)(option) == OptionRole::Queue);
            let names = options.last().and_then(|option| option.value);
            self.spec.queue = names.map(|names| Vec::from_iter(names.split_whitespace()).join(","));
        }
    }

    fn note_doubt(&mut self, refusal: &Error) {
        let hint = refusal.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
        self.notes.push(format!("it may never start: {}{hint}", refusal.cause_text()));
    }

    /// Names a type of card where any would have done, if there is one to name.
    pub(crate) fn name_a_card(&mut self) -> bool {
        let (Some(plan), Some(card)) = (&mut self.gpus, self.fallback_card.take()) else { return false };
        self.notes.push(format!("this site wants a type of GPU named, so it asks for {card}"));
        plan.card = Some(card);
        true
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
