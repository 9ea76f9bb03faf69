//! Who holds which CPUs, memory and GPUs.

use crate::{
    AllocatedGpus, GpuFacts, GpuMode, GpuPlan, GpuUnit, Node, NodeGpus, NodeState, Submission, hostlist,
    spec::NodeNeed,
};

/// The load of a device that one job has to itself.
const WHOLE: u32 = 1_000_000;

pub(super) struct Slots {
    pub(super) nodes: Vec<Node>,
    usage: Vec<Usage>,
}

#[derive(Clone)]
struct Usage {
    cpus: u32,
    memory: u64,
    /// For each card, for each device.
    loads: Vec<Vec<u32>>,
}

impl Usage {
    fn idle(node: &Node) -> Self {
        Self {
            cpus: 0,
            memory: 0,
            loads: node.gpus.iter().map(|gpus| vec![0; gpus.total.min(4096) as usize]).collect(),
        }
    }
}

/// What a job holds on one node.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) node: usize,
    cpus: u32,
    memory: u64,
    /// Card, device and load.
    pub(super) gpus: Vec<(usize, usize, u32)>,
}

impl Slots {
    pub(super) fn new(nodes: Vec<Node>) -> Self {
        Self { usage: nodes.iter().map(Usage::idle).collect(), nodes }
    }

    pub(super) fn has_a_free_cpu(&self) -> bool {
        self.nodes.iter().zip(&self.usage).any(|(node, usage)| usage.cpus < node.cpus)
    }

    /// Where a job would go now or, with `when_idle`, on the empty cluster with every node up.
    pub(super) fn place(
        &self,
        submission: &Submission,
        queue: Option<&str>,
        when_idle: bool,
    ) -> Option<Vec<Grant>> {
        let spec = submission.spec();
        let excluded = hostlist::expand(&spec.excluded_nodes.join(",")).unwrap_or_default();
        let is_eligible = |node: &Node| {
            (when_idle || matches!(node.state, NodeState::Up | NodeState::PoweredOff))
                && queue.is_none_or(|queue| {
                    node.queues.is_empty()
                        || queue.split(',').any(|queue| node.queues.iter().any(|name| name == queue))
                })
                && spec
                    .features
                    .iter()
                    .all(|group| group.iter().any(|feature| node.features.contains(feature)))
                && !excluded.contains(&node.name)
        };
        let layout = spec.layout();
        let counts =
            layout.nodes.map_or(1..=layout.tasks.min(self.nodes.len() as u32), |nodes| nodes..=nodes);
        counts.into_iter().find_map(|count| {
            let mut need = spec.per_node(count);
            need.gpus =
                submission.gpus().map_or(0, |plan| plan.per_node(layout.tasks.div_ceil(count), count));
            let grant = |(at, node): (usize, &Node)| match when_idle {
                true => fit(at, node, &Usage::idle(node), &need, submission),
                false => fit(at, node, &self.usage[at], &need, submission),
            };
            let grants: Vec<Grant> = self
                .nodes
                .iter()
                .enumerate()
                .filter(|(_, node)| is_eligible(node))
                .filter_map(grant)
                .take(count as usize)
                .collect();
            (grants.len() == count as usize).then_some(grants)
        })
    }

    pub(super) fn take(&mut self, grants: &[Grant]) {
        for grant in grants {
            let usage = &mut self.usage[grant.node];
            usage.cpus += grant.cpus;
            usage.memory += grant.memory;
            grant.gpus.iter().for_each(|&(card, device, load)| usage.loads[card][device] += load);
        }
    }

    pub(super) fn give_back(&mut self, grants: &[Grant]) {
        for grant in grants {
            let usage = &mut self.usage[grant.node];
            usage.cpus -= grant.cpus;
            usage.memory -= grant.memory;
            grant.gpus.iter().for_each(|&(card, device, load)| usage.loads[card][device] -= load);
        }
    }

    pub(super) fn gpus_of(&self, grants: &[Grant]) -> Vec<AllocatedGpus> {
        let mut cards: Vec<_> = grants
            .iter()
            .flat_map(|grant| grant.gpus.iter().map(|gpu| &self.nodes[grant.node].gpus[gpu.0].card))
            .collect();
        cards.sort();
        cards
            .chunk_by(|a, b| a == b)
            .map(|same| AllocatedGpus::new(same[0].clone(), same.len() as u32))
            .collect()
    }

    /// The nodes, with what is in use.
    pub(super) fn snapshot(&self) -> Vec<Node> {
        let mut nodes = self.nodes.clone();
        for (node, usage) in nodes.iter_mut().zip(&self.usage) {
            node.cpus_used = usage.cpus;
            for (gpus, loads) in node.gpus.iter_mut().zip(&usage.loads) {
                gpus.used = loads.iter().filter(|load| **load > 0).count() as u32;
                let (load, devices) =
                    (loads.iter().map(|load| u64::from(*load)).sum::<u64>(), u64::from(gpus.total.max(1)));
                for shares in gpus.shards.iter_mut().chain(&mut gpus.mps) {
                    shares.used =
                        (load * u64::from(shares.total)).div_ceil(devices * u64::from(WHOLE)) as u32;
                }
            }
        }
        nodes
    }
}

fn fit(at: usize, node: &Node, usage: &Usage, need: &NodeNeed, submission: &Submission) -> Option<Grant> {
    let cpus = if submission.spec().exclusive { node.cpus.max(need.cpus) } else { need.cpus };
    let memory = node.memory.map_or(0, |_| need.memory.as_bytes());
    if cpus > node.cpus - usage.cpus
        || node.memory.is_some_and(|total| memory > total.as_bytes() - usage.memory)
    {
        return None;
    }
    let gpus =
        submission.gpus().map_or(Some(Vec::new()), |plan| pick(plan, need.gpus, &node.gpus, &usage.loads))?;
    Some(Grant { node: at, cpus, memory, gpus })
}

fn pick(
    plan: &GpuPlan,
    count: u32,
    cards: &[NodeGpus],
    loads: &[Vec<u32>],
) -> Option<Vec<(usize, usize, u32)>> {
    let is_selected = |gpus: &NodeGpus| {
        if plan.memory.is_none() && plan.vendor.is_none() {
            return true;
        }
        let facts = GpuFacts::of(gpus);
        facts.memory >= plan.memory && (plan.vendor.is_none() || facts.vendor == plan.vendor)
    };
    let named = cards
        .iter()
        .enumerate()
        .filter(|(_, gpus)| (plan.card.is_none() || plan.card == gpus.card) && is_selected(gpus));
    let loaded = named.filter_map(|(card, gpus)| {
        let of_one = |total: u32| {
            u32::try_from(
                u64::from(count) * u64::from(WHOLE) * u64::from(gpus.total) / u64::from(total.max(1)),
            )
            .ok()
        };
        match plan.unit {
            // Without shards, a shared GPU is taken only as far as its memory is reserved.
            GpuUnit::Device if plan.mode == GpuMode::Shared => {
                let part = plan.memory.zip(GpuFacts::of(gpus).memory).map_or(0, |(reserved, all)| {
                    reserved.as_mib().saturating_mul(WHOLE.into()) / all.as_mib().max(1)
                });
                Some((card, u32::try_from(part).ok()?.max(1)))
            }
            GpuUnit::Device => Some((card, WHOLE)),
            GpuUnit::Shard => Some((card, of_one(gpus.shards?.total)?)),
            GpuUnit::MpsShare => Some((card, of_one(gpus.mps?.total)?)),
        }
    });
    let free = loaded.flat_map(|(card, load)| {
        loads[card]
            .iter()
            .enumerate()
            .filter(move |(_, used)| load <= WHOLE - **used)
            .map(move |(device, _)| (card, device, load))
    });
    let wanted = if plan.unit == GpuUnit::Device { count as usize } else { 1 };
    Some(free.take(wanted).collect::<Vec<_>>()).filter(|picked| picked.len() == wanted)
}
