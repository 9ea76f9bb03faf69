//! Sites whose scheduler does not count GPUs. There they come with the nodes of a queue.

use super::{facts::Wish, route::OtherQueues, survey::Inventory};
use crate::{
    Card, Error, ErrorKind, GpuFacts, GpuMode, NodeGpus, Queue, QueueAccess, Result, Rules, Submission,
};

impl Submission {
    /// Where no node lists a GPU, asks for whole nodes of a queue that is named after the card. Says whether it did.
    pub(super) fn ask_by_queue(
        &mut self,
        wish: &Wish<'_>,
        rules: &Rules,
        inventory: &Inventory,
    ) -> Result<bool> {
        let lists_gpus = inventory.classes.iter().any(|class| !class.kinds.is_empty());
        if lists_gpus || rules.gpus.resource_option.is_none() || wish.request.mode != GpuMode::Dedicated {
            return Ok(false);
        }
        let may_be_used = |queue: &&Queue| match &self.spec.queue {
            Some(named) => *named == queue.name,
            None => queue.is_open && queue.access_for(&self.spec) != QueueAccess::Denied,
        };
        // A short name such as `p4` is as likely a priority.
        let names_a_card = |name: &&String| {
            Card::named(name)
                .is_some_and(|card| card.name.len() > 3 || name.to_ascii_lowercase().contains("gpu"))
        };
        let mut names: Vec<String> = inventory
            .queues
            .iter()
            .filter(may_be_used)
            .map(|queue| &queue.name)
            .filter(names_a_card)
            .cloned()
            .collect();
        if names.is_empty() {
            return Ok(false);
        }
        let all = names.join(", ");
        names.retain(|name| wish.shortfall(&GpuFacts::of(&NodeGpus::new(name, 1))).is_none());
        match &names[..] {
            [] => {
                let cause = format!(
                    "here GPUs come with a queue's nodes, and no queue is known to give {}",
                    wish.request
                );
                Err(Error::new(ErrorKind::Unsatisfiable, cause)
                    .with_field("gpus")
                    .with_hint(format!("the queues with GPUs are {all}")))
            }
            [queue] => {
                self.notes.push(format!(
                    "this cluster does not count GPUs, so it gets whole nodes of queue {queue:?}"
                ));
                (self.spec.queue, self.spec.exclusive, self.spec.gpus) = (names.pop(), true, None);
                Ok(true)
            }
            _ => Err(OtherQueues { names, are_closed: false }.refusal()),
        }
    }
}
