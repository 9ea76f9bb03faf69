//! The resolver against generated clusters whose true hardware the test knows.

use hpc_core::{Node, NodeGpus, Submission, backend::Inventory, hostlist, prelude::*};
use proptest::{prelude::*, sample::select};

/// A card as it really is, and the names that sites give it.
#[derive(Clone, Copy, Debug)]
struct Real {
    card: &'static str,
    gib: u64,
    /// The size of the card's smallest variant.
    least: u64,
    capability: u8,
    names: [&'static str; 3],
}

const fn real(card: &'static str, gib: u64, least: u64, capability: u8, names: [&'static str; 3]) -> Real {
    Real { card, gib, least, capability, names }
}

const CARDS: [Real; 9] = [
    real("a100", 80, 40, 8, ["a100", "A100", "nvidia_a100_80gb_pcie"]),
    real("a100", 40, 40, 8, ["a100", "A100", "NVlink_A100_40GB"]),
    real("a10", 24, 24, 8, ["a10", "A10", "nvidia_a10"]),
    real("v100", 32, 16, 7, ["v100", "tesla_v100", "tesla_v100-sxm2-32gb"]),
    real("v100", 16, 16, 7, ["v100", "tesla_v100", "v100_16g"]),
    real("k80", 12, 12, 3, ["k80", "K80", "tesla_k80"]),
    real("l40s", 48, 48, 8, ["l40s", "L40S", "nvidia_l40s"]),
    real("mi250", 64, 64, 0, ["mi250", "MI250", "amd_mi250"]),
    real("slice", 10, 10, 0, ["1g.10gb", "1g.10gb", "1g.10gb"]),
];

#[derive(Clone, Debug)]
struct Machine {
    /// Each card with its type and count.
    cards: Vec<(Real, &'static str, u32)>,
    has_size_feature: bool,
}

impl Machine {
    fn node(&self, number: usize) -> Node {
        let sizes = self.cards.iter().filter(|(real, ..)| self.has_size_feature && real.card != "slice");
        let node = Node::new(format!("n{number}"), 16)
            .features(sizes.map(|(real, ..)| format!("gpumem{}g", real.gib)));
        self.cards.iter().fold(node, |node, (_, name, count)| node.gpus(NodeGpus::new(*name, *count)))
    }

    /// The memory that anyone could tell from the node's description.
    fn evident_gib(&self, real: Real, name: &str) -> u64 {
        if name == real.names[2] || (self.has_size_feature && self.cards.len() == 1) {
            real.gib
        } else {
            real.least
        }
    }
}

fn machine() -> impl Strategy<Value = Machine> {
    let card = (select(&CARDS[..]), 0..3usize, 1..5u32)
        .prop_map(|(real, name, count)| (real, real.names[name], count));
    (prop::collection::vec(card, 1..3), any::<bool>()).prop_map(|(mut cards, has_size_feature)| {
        cards.dedup_by_key(|(real, ..)| real.card);
        Machine { cards, has_size_feature }
    })
}

fn request() -> impl Strategy<Value = GpuRequest> {
    let cards = prop::sample::subsequence(vec!["A100", "a10", "v100", "k80", "mi250"], 0..3);
    let vendor = prop::option::weighted(0.2, select(vec![GpuVendor::Nvidia, GpuVendor::Amd]));
    (
        1..4u32,
        cards,
        prop::option::of(select(vec![10, 16, 24, 30, 40, 48, 70])),
        vendor,
        prop::bool::weighted(0.2),
    )
        .prop_map(|(count, cards, gib, vendor, is_recent)| {
            let mut request = cards.into_iter().fold(GpuRequest::new(count), GpuRequest::card);
            (request.memory, request.vendor) = (gib.map(Memory::gib), vendor);
            if is_recent && vendor.is_none() { request.capability(8, 0) } else { request }
        })
}

fn satisfies(real: Real, gib: u64, request: &GpuRequest) -> bool {
    real.card != "slice"
        && (request.cards.is_empty() || request.cards.iter().any(|card| card.eq_ignore_ascii_case(real.card)))
        && request.memory <= Some(Memory::gib(gib))
        && request.vendor.is_none_or(|vendor| (vendor == GpuVendor::Amd) == (real.card == "mi250"))
        && request.capability.is_none_or(|least| least.major <= real.capability)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_gpu_that_could_be_picked_is_right_and_nothing_possible_is_refused(machines in prop::collection::vec(machine(), 1..7), request in request()) {
        let nodes: Vec<Node> = machines.iter().enumerate().map(|(number, machine)| machine.node(number)).collect();
        let (profile, spec) = (Profile::default(), JobSpec::new("work").gpus(request.clone()));
        let submission = match Submission::resolve(spec, &hpc_core::testing::rules(), &profile, Some(&Inventory::new(&nodes, Vec::new(), &profile))) {
            Ok(submission) => submission,
            Err(error) => {
                let would_do = |machine: &Machine| machine.cards.iter().any(|&(real, name, count)| count >= request.count && satisfies(real, machine.evident_gib(real, name), &request));
                prop_assert!(!machines.iter().any(would_do), "{}", error);
                return Ok(());
            }
        };
        let (spec, plan) = (submission.spec(), submission.gpus().unwrap());
        let excluded = hostlist::expand(&spec.excluded_nodes.join(",")).unwrap();
        let mut can_run = false;
        for (machine, node) in machines.iter().zip(&nodes) {
            let is_allowed = !excluded.contains(&node.name) && spec.features.iter().all(|group| group.iter().any(|feature| node.features.contains(feature)));
            let pickable: Vec<_> = machine.cards.iter().filter(|(_, name, _)| is_allowed && plan.card.as_deref().is_none_or(|card| card == *name)).collect();
            can_run |= pickable.iter().map(|card| card.2).sum::<u32>() >= request.count;
            prop_assert!(pickable.iter().all(|(real, ..)| satisfies(*real, real.gib, &request)), "{:?} on {:?}", plan, node);
        }
        prop_assert!(can_run && plan.count == request.count);
    }
}
