use std::time::Duration;

use hpc_core::{Memory, Node, Queue};
use serde::Deserialize;

use super::shapes::{Number, Text};
use crate::{
    access::{self, Association, Lists, Partition},
    gres, values,
};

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
    partitions: Vec<WirePartition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WirePartition {
    name: Text,
    /// v0.0.39 to v0.0.43 do not say which partition is the default.
    flags: Text,
    state: Text,
    partition: PartitionState,
    max_time_limit: Number,
    maximums: Maximums,
    nodes: Detailed<PartitionNodes>,
    groups: WireLists,
    accounts: WireLists,
    qos: Detailed<WireLists>,
    // As v0.0.38 has them.
    allowed_allocation_nodes: Text,
    total_nodes: Number,
    allowed_groups: Text,
    allowed_accounts: Text,
    denied_accounts: Text,
    allowed_qos: Text,
    denied_qos: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireLists {
    allowed: Text,
    deny: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartitionNodes {
    total: Number,
    allowed_allocation: Text,
}

/// An object, under a key that has a name or a list of hosts in v0.0.38.
#[derive(Default, Deserialize)]
#[serde(untagged)]
enum Detailed<T> {
    Object(T),
    Other(serde::de::IgnoredAny),
    #[default]
    #[serde(skip)]
    Absent,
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
    pub(crate) fn read(self) -> Vec<Partition> {
        let partition = |wire: WirePartition| {
            let has_flag = |name: &str| wire.flags.split(',').any(|flag| flag.eq_ignore_ascii_case(name));
            let mut queue = Queue::new(&*wire.name);
            queue.is_default = has_flag("default");
            queue.is_open = [&wire.state, &wire.partition.state]
                .iter()
                .all(|state| matches!(state.0.as_str(), "" | "UP"));
            let minutes = wire
                .max_time_limit
                .0
                .or(wire.maximums.time.0)
                .filter(|minutes| *minutes < u64::from(u32::MAX) - 1);
            queue.max_time = minutes.map(|minutes| Duration::from_secs(minutes * 60));
            let qos = if let Detailed::Object(lists) = wire.qos { lists } else { WireLists::default() };
            let nodes =
                if let Detailed::Object(nodes) = wire.nodes { nodes } else { PartitionNodes::default() };
            queue.nodes = nodes.total.0.or(wire.total_nodes.0).and_then(|count| count.try_into().ok());
            let either = |new: &Text, old: &Text| format!("{},{}", new.0, old.0);
            Partition {
                queue,
                is_set_apart: ["hidden", "root_only", "reservation_required", "req_resv"]
                    .into_iter()
                    .any(has_flag),
                is_for_some_hosts: !access::names(&either(
                    &nodes.allowed_allocation,
                    &wire.allowed_allocation_nodes,
                ))
                .is_empty(),
                is_for_some_users: !access::names(&either(&wire.groups.allowed, &wire.allowed_groups))
                    .is_empty(),
                accounts: Lists::new(
                    &either(&wire.accounts.allowed, &wire.allowed_accounts),
                    &either(&wire.accounts.deny, &wire.denied_accounts),
                ),
                qos: Lists::new(
                    &either(&qos.allowed, &wire.allowed_qos),
                    &either(&qos.deny, &wire.denied_qos),
                ),
            }
        };
        self.partitions.into_iter().map(partition).collect()
    }
}

#[derive(Deserialize)]
pub(crate) struct Associations {
    associations: Vec<WireAssociation>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireAssociation {
    account: Text,
    cluster: Text,
    user: Text,
    lineage: Text,
    is_default: serde_json::Value,
    #[serde(alias = "QOS")]
    qos: Text,
    default: Defaults,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Defaults {
    qos: Text,
}

impl Associations {
    /// Those of one user, on one cluster if its name is known. Older servers give everyone's.
    pub(crate) fn of(mut self, user: &str, cluster: &str) -> Vec<Association> {
        self.associations
            .retain(|wire| *wire.user == *user && (cluster.is_empty() || *wire.cluster == *cluster));
        let association = |wire: WireAssociation| Association {
            is_default: wire.is_default == true || wire.is_default == 1,
            qos: access::names(&wire.qos),
            default_qos: values::owned(&wire.default.qos),
            account: wire.account.0,
            lineage: wire.lineage.0,
        };
        self.associations.into_iter().map(association).collect()
    }
}
