//! What a job's GPUs are held against on its node. `backend/script/gpus.sh` does the comparing.

use std::sync::LazyLock;

use super::{
    catalogue::{Card, least_reported, slice_memory},
    facts::Wish,
};
use crate::{ComputeCapability, GpuMode, GpuRequest, GpuScope, GpuVendor, Layout, Memory};

/// The catalogue, as bash: each spelling, and the name behind each AMD device id.
pub(crate) static KNOWN_CARDS: LazyLock<String> = LazyLock::new(|| {
    let spellings: Vec<&str> = Card::all().iter().flat_map(Card::spellings).collect();
    let ids: Vec<String> = Card::all()
        .iter()
        .flat_map(|card| card.pci_ids().map(|id| format!("{id}={}", card.name.to_uppercase())))
        .collect();
    format!("hpc_known_cards=' {} '\nhpc_amd_ids=' {} '\n", spellings.join(" "), ids.join(" "))
});

#[derive(Clone, Debug)]
pub(crate) struct GpuCheck {
    /// The least number on the job's first node.
    pub(crate) count: u32,
    /// The least nominal memory, which is what a slice's name gives.
    pub(crate) memory: Memory,
    /// The least that a whole device of that size reports.
    pub(crate) reported_memory: Memory,
    /// The spellings of the cards that will do. Empty if any will, or if one of them is not in the catalogue.
    pub(crate) cards: Vec<&'static str>,
    pub(crate) vendor: Option<GpuVendor>,
    pub(crate) capability: Option<ComputeCapability>,
    pub(crate) takes_slice: bool,
}

impl GpuCheck {
    pub(super) fn new(request: &GpuRequest, layout: Layout) -> Self {
        let wish = Wish::new(request);
        let count = match (request.scope, layout.nodes) {
            _ if matches!(request.mode, GpuMode::Shared | GpuMode::Mps) => 1,
            // A script's own option leaves the scheduler free to add nodes.
            (scope, Some(1)) if request.as_written.is_none() => {
                scope.per_node(request.count, layout.tasks, 1)
            }
            (GpuScope::Job, _) => 1,
            _ => request.count,
        };
        let named: Vec<&Card> =
            wish.cards.iter().map(|name| name.card).collect::<Option<_>>().unwrap_or_default();
        let will_do = |card: &&Card| named.iter().any(|named| card.stands_in_for(named));
        let vendor_of_cards = named
            .first()
            .map(|card| card.vendor)
            .filter(|first| named.iter().all(|card| card.vendor == *first));

        let slice = wish.slice();
        // A GH200's name gives the memory of its host, and a slice's name that of its card.
        let size_in_name = wish.cards.iter().map(|name| {
            name.size
                .filter(|size| slice.is_none() && name.card.is_some_and(|card| card.sizes.contains(size)))
        });
        // A partition of an AMD card has the card's name, and only its memory tells it from the whole.
        let whole_card = named.iter().filter_map(|card| card.sizes.first().copied()).min();
        let whole_card =
            whole_card.filter(|_| vendor_of_cards == Some(GpuVendor::Amd) && request.as_written.is_none());
        let memory = request
            .memory
            .max(whole_card)
            .max(size_in_name.min().flatten())
            .max(slice.as_deref().and_then(slice_memory));
        Self {
            count,
            memory: memory.unwrap_or_default(),
            reported_memory: memory.map(least_reported).unwrap_or_default(),
            cards: Card::all().iter().filter(will_do).flat_map(Card::spellings).collect(),
            vendor: request.vendor.or(vendor_of_cards),
            capability: request.capability,
            // Under the scheduler's own command, a script runs on whatever the site calls a GPU.
            takes_slice: slice.is_some() || request.as_written.is_some(),
        }
    }
}
