use std::collections::HashMap;

use hpc_core::{Error, Memory, Node, Queue, Result};

use super::{Slurm, rows::Mark};
use crate::{gres, values};

pub(crate) const FIELDS: [&str; 9] = [
    "NodeList",
    "Partition",
    "StateComplete",
    "CPUsState",
    "Memory",
    "Gres",
    "GresUsed",
    "Features",
    "Reason",
];

impl Slurm {
    pub(super) async fn read_nodes(&self) -> Result<Vec<Node>> {
        let mark = Mark::new();
        let args = [
            "--noheader".into(),
            "--all".into(),
            "--Node".into(),
            format!("--Format={}", mark.format(&FIELDS)),
        ];
        nodes(&self.read(self.prepare("sinfo", None, args)).await?.text(), &mark)
    }
}

/// sinfo has a row for each node in each partition.
fn nodes(text: &str, mark: &Mark) -> Result<Vec<Node>> {
    let (mut nodes, mut places) = (Vec::<Node>::new(), HashMap::new());
    let cut_off = mark.rows(
        text,
        |[name, partition, state, cpus, memory, configured, used, features, reason], cluster| {
            let place = *places.entry((cluster, name)).or_insert_with(|| {
                let count =
                    |place| cpus.split('/').nth(place).and_then(|count| count.parse().ok()).unwrap_or(0);
                let mut node = Node::new(name, count(3))
                    .features(values::present(features).into_iter().flat_map(|list| list.split(',')));
                (node.state, node.reason, node.cpus_used) =
                    (values::node_state(state), values::owned(reason), count(0));
                node.memory = memory.parse().ok().map(Memory::mib);
                node.gpus = gres::node_gpus(configured, used);
                nodes.push(node);
                nodes.len() - 1
            });
            nodes[place].queues.push(partition.trim_end_matches('*').to_owned());
        },
    );
    cut_off.map_or(Ok(nodes), |rest| Err(Error::protocol("sinfo's reply cannot be read", rest)))
}

pub(super) fn queues(text: &str) -> Vec<Queue> {
    let queue = |line: &str| {
        let field = |name: &str| line.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let mut queue = Queue::new(field("PartitionName")?);
        (queue.is_default, queue.is_open) = (field("Default") == Some("YES"), field("State") == Some("UP"));
        queue.max_time = field("MaxTime").and_then(values::duration);
        Some(queue)
    };
    text.lines().filter_map(queue).collect()
}
