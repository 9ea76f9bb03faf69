use std::time::Duration;

use hpc_core::{Memory, Node, Queue};
use serde::Deserialize;

use super::shapes::{Number, Text};
use crate::{gres, values};

#[derive(Deserialize)]
pub(crate) struct Nodes {
    nodes: Vec<WireNode>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireNode {
    name: Text,
    state: Text,
    state_flags: Text,
    reason: Text,
    partitions: Text,
    cpus: Number,
    alloc_cpus: Number,
    real_memory: Number,
    features: Text,
    gres: Text,
    gres_used: Text,
}

impl Nodes {
    /// Those that are in a partition, as sinfo lists them.
    pub(crate) fn read(self) -> Vec<Node> {
        let list = |text: &Text| text.split(',').filter_map(values::owned).collect::<Vec<_>>();
        let node = |wire: WireNode| {
            let mut node =
                Node::new(&*wire.name, wire.cpus.0.unwrap_or(0) as u32).features(list(&wire.features));
            node.state =
                values::node_state(&format!("{},{}", &*wire.state, &*wire.state_flags).replace(',', "+"));
            (node.reason, node.queues) = (values::owned(&wire.reason), list(&wire.partitions));
            (node.cpus_used, node.memory) =
                (wire.alloc_cpus.0.unwrap_or(0) as u32, wire.real_memory.0.map(Memory::mib));
            node.gpus = gres::node_gpus(&wire.gres, &wire.gres_used);
            node
        };
        self.nodes.into_iter().filter(|node| !node.partitions.is_empty()).map(node).collect()
    }
}

#[derive(Deserialize)]
pub(crate) struct Partitions {
    partitions: Vec<Partition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Partition {
    name: Text,
    /// v0.0.39 to v0.0.43 do not say which partition is the default.
    flags: Text,
    state: Text,
    partition: PartitionState,
    max_time_limit: Number,
    maximums: Maximums,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartitionState {
    state: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Maximums {
    time: Number,
}

impl Partitions {
    pub(crate) fn read(self) -> Vec<Queue> {
        let queue = |wire: Partition| {
            let mut queue = Queue::new(&*wire.name);
            queue.is_default = wire.flags.split(',').any(|flag| flag.eq_ignore_ascii_case("default"));
            queue.is_open = [&wire.state, &wire.partition.state]
                .iter()
                .all(|state| matches!(state.0.as_str(), "" | "UP"));
            let minutes = wire
                .max_time_limit
                .0
                .or(wire.maximums.time.0)
                .filter(|minutes| *minutes < u64::from(u32::MAX) - 1);
            queue.max_time = minutes.map(|minutes| Duration::from_secs(minutes * 60));
            queue
        };
        self.partitions.into_iter().map(queue).collect()
    }
}
