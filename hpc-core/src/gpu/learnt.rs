//! What jobs have seen of a cluster's GPUs.
//!
//! A job appends `HOST`, `TYPE` and a [`SeenGpu`], each ended by a tab, to a file of reports, unless that line is there.
//! A client takes the lines in as it lists the nodes, and removes the file. Each report is kept with the listing that
//! its node had before, and goes when that changes.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{Card, GpuFacts, Node, SeenGpu, hostlist};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Learnt {
    /// The hosts that had each listing when the nodes were last listed.
    hosts: BTreeMap<String, String>,
    /// By host, and by the place of the GPUs among the node's.
    seen: BTreeMap<String, BTreeMap<usize, SeenGpu>>,
}

/// What makes nodes be of one kind.
fn listing(node: &Node) -> String {
    let gpus: Vec<String> = node
        .gpus
        .iter()
        .map(|gpus| format!("{}:{}", gpus.card.as_deref().unwrap_or_default(), gpus.total))
        .collect();
    let mut features = node.features.clone();
    features.sort();
    let mib = node.memory.unwrap_or_default().as_mib();
    format!("gpus={} features={} cpus={} mib={mib}", gpus.join(","), features.join(","), node.cpus)
}

/// Which of a node's GPUs a job saw, if that can be told.
fn place_of(seen: &SeenGpu, asked_type: &str, node: &Node) -> Option<usize> {
    if node.gpus.len() == 1 {
        return Some(0);
    }
    if !asked_type.is_empty() {
        return node.gpus.iter().position(|gpus| gpus.card.as_deref() == Some(asked_type));
    }
    let (real, listed) = (GpuFacts::of_seen(seen), GpuFacts::of_node(node));
    let mut alike = (0..listed.len())
        .filter(|place| listed[*place].card == real.card && listed[*place].slice == real.slice);
    alike.next().filter(|_| alike.next().is_none())
}

impl Learnt {
    /// Takes in the jobs' reports and the present listing.
    pub(crate) fn update(&mut self, nodes: &[Node], reports: &str) {
        let mut kinds = BTreeMap::<String, Vec<&Node>>::new();
        for node in nodes.iter().filter(|node| !node.gpus.is_empty()) {
            kinds.entry(listing(node)).or_default().push(node);
        }
        let mut unchanged = HashMap::new();
        for (listing, nodes) in &kinds {
            let before = self.hosts.get(listing).and_then(|hosts| hostlist::expand(hosts).ok());
            let before: HashSet<String> = before.into_iter().flatten().collect();
            unchanged.extend(
                nodes.iter().filter(|node| before.contains(&node.name)).map(|node| (&*node.name, *node)),
            );
        }
        self.seen.retain(|host, _| unchanged.contains_key(host.as_str()));
        for line in reports.lines() {
            let [host, asked_type, seen, ""] = line.split('\t').collect::<Vec<_>>()[..] else { continue };
            let node = unchanged.get(host).or_else(|| unchanged.get(host.split('.').next()?));
            if let Some((node, seen)) = node.zip(SeenGpu::parse(seen))
                && let Some(place) = place_of(&seen, asked_type, node)
            {
                self.seen.entry(node.name.clone()).or_default().insert(place, seen);
            }
        }
        let folded = |nodes: Vec<&Node>| hostlist::fold(nodes.iter().map(|node| &node.name));
        self.hosts = kinds.into_iter().map(|(listing, nodes)| (listing, folded(nodes))).collect();
    }

    /// Gives each node what was seen on it, or else the least that was seen on nodes of its kind.
    pub(crate) fn apply(&self, nodes: &mut [Node]) {
        if self.seen.is_empty() {
            return;
        }
        let mut by_kind = HashMap::<(String, usize), Vec<&SeenGpu>>::new();
        for node in nodes.iter() {
            for (place, seen) in self.seen.get(&node.name).into_iter().flatten() {
                by_kind.entry((listing(node), *place)).or_default().push(seen);
            }
        }
        let mut usual = HashMap::new();
        for node in nodes.iter_mut().filter(|node| !node.gpus.is_empty()) {
            let (listing, own) = (listing(node), self.seen.get(&node.name));
            for place in 0..node.gpus.len() {
                let key = (listing.clone(), place);
                let Some(all) = by_kind.get(&key) else { continue };
                let usual =
                    *usual.entry(key).or_insert_with(|| usual_of(all, GpuFacts::of_node(node)[place].card));
                node.gpus[place].seen = own.and_then(|own| own.get(&place)).or(usual).cloned();
            }
        }
    }
}

/// What to expect of the other nodes of a kind. One node with another card than is listed says nothing of them.
fn usual_of<'a>(all: &[&'a SeenGpu], listed: Option<&Card>) -> Option<&'a SeenGpu> {
    let distinct: HashSet<&SeenGpu> = all.iter().copied().collect();
    let mut known: Vec<_> = distinct.into_iter().map(|seen| (seen, GpuFacts::of_seen(seen))).collect();
    let is_as_listed =
        |facts: &GpuFacts| listed.zip(facts.card).is_none_or(|(listed, real)| real.stands_in_for(listed));
    if all.len() == 1 || known.iter().any(|(_, facts)| is_as_listed(facts)) {
        known.retain(|(_, facts)| is_as_listed(facts));
    }
    known.into_iter().min_by_key(|(seen, facts)| (facts.memory, &seen.name)).map(|(seen, _)| seen)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeGpus;

    fn nodes(card: &str) -> Vec<Node> {
        ["n1", "n2", "n3"].map(|name| Node::new(name, 8).gpus(NodeGpus::new(card, 4))).to_vec()
    }

    fn sizes(learnt: &Learnt, mut nodes: Vec<Node>) -> Vec<u64> {
        learnt.apply(&mut nodes);
        nodes.iter().map(|node| GpuFacts::of_node(node)[0].memory.unwrap().as_mib() / 1024).collect()
    }

    fn after(card: &str, reports: &str) -> Learnt {
        let mut learnt = Learnt::default();
        learnt.update(&nodes(card), "");
        learnt.update(&nodes(card), reports);
        learnt
    }

    #[test]
    fn a_report_counts_for_its_kind_of_node_until_the_listing_changes() {
        let mut learnt = after("v100", "n1.example.org\t\tTesla V100-SXM2|32768||\t\nn2\t\tcut off");
        assert_eq!(sizes(&learnt, nodes("v100")), [32, 32, 32]);

        learnt.update(&nodes("v100"), "n2\t\tTesla V100-SXM2|16384||\t\n");
        assert_eq!(sizes(&learnt, nodes("v100")), [32, 16, 16]);

        learnt.update(&nodes("a100"), "n3\t\tTesla V100-SXM2|32768||\t\n");
        assert_eq!(sizes(&learnt, nodes("a100")), [40, 40, 40]);
    }

    #[test]
    fn one_wrong_node_does_not_rule_out_its_kind() {
        let t4 = |host: &str| format!("{host}\ta100\tTesla T4|15360||\t\n");
        assert_eq!(sizes(&after("a100", &t4("n1")), nodes("a100")), [16, 40, 40]);
        assert_eq!(sizes(&after("a100", &(t4("n1") + &t4("n2"))), nodes("a100")), [16, 16, 16]);
    }
}
