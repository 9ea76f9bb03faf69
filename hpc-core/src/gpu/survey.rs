//! A cluster's nodes, sorted into a few classes so that a request is resolved in microseconds.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::facts::{Feature, GpuFacts};
use crate::{GpuVendor, JobSpec, Memory, Node, NodeGpus, NodeState, Profile, Queue, QueueAccess, hostlist};

/// What a cluster has, ready for [`Submission::resolve`](crate::Submission::resolve).
///
/// Nodes that are busy, down or switched off count like any other. What is free only decides between cards that would all do.
#[derive(Clone, Debug)]
pub struct Inventory {
    pub(crate) classes: Vec<Class>,
    pub(crate) queues: Vec<Queue>,
}

/// Nodes that are alike in all that matters here.
#[derive(Clone, Debug)]
pub(crate) struct Class {
    pub(crate) hosts: String,
    pub(crate) nodes: u32,
    pub(crate) queues: Vec<String>,
    pub(crate) cpus: u32,
    pub(crate) memory: Option<Memory>,
    pub(crate) kinds: Vec<Kind>,
    is_reserved: bool,
    /// The features that name a card or its memory. Every node of the class has them.
    pub(crate) gpu_features: Vec<String>,
    /// The features that any node of the class has.
    any_features: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Kind {
    pub(crate) gpus: NodeGpus,
    pub(crate) facts: GpuFacts,
    /// How many were free on each node, as the cluster was surveyed.
    pub(crate) free: Vec<u32>,
}

/// What the nodes of a class have in common.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    queues: &'a Vec<String>,
    cpus: u32,
    memory: Option<Memory>,
    gpus: Vec<NodeGpus>,
    /// The features that say something about GPUs.
    texts: Vec<&'a String>,
    is_reserved: bool,
}

/// How likely a job is to be let onto some nodes, from the worst case up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Availability {
    /// Their queues are hidden, closed or for others.
    Closed,
    /// A reservation has them for now.
    Reserved,
    /// Their queues may be for others.
    Uncertain,
    Open,
}

impl Availability {
    pub(crate) const BEST_FIRST: [Self; 4] = [Self::Open, Self::Uncertain, Self::Reserved, Self::Closed];
}

impl Inventory {
    /// Surveys a cluster. The profile's cards say what the nodes' own names and features do not.
    pub fn new(nodes: &[Node], queues: Vec<Queue>, profile: &Profile) -> Self {
        let mut read = HashMap::<&str, Option<Feature>>::new();
        let mut groups = HashMap::<_, Vec<&Node>>::new();
        let in_profile: BTreeSet<&String> =
            profile.gpus.cards.iter().flat_map(|card| &card.features).collect();
        for node in nodes {
            let features = node.features.iter().filter(|_| !node.gpus.is_empty());
            let features = features.filter(|text| {
                read.entry(text).or_insert_with(|| Feature::read(text)).is_some() || in_profile.contains(text)
            });
            let gpus: Vec<NodeGpus> = node.gpus.iter().map(NodeGpus::idle).collect();
            groups
                .entry(Likeness {
                    queues: &node.queues,
                    cpus: node.cpus,
                    memory: node.memory,
                    gpus,
                    texts: features.collect(),
                    is_reserved: node.state == NodeState::Reserved,
                })
                .or_default()
                .push(node);
        }
        let mut classes: Vec<Class> = Vec::new();
        for (Likeness { queues, cpus, memory, gpus, texts, is_reserved }, nodes) in groups {
            let features: Vec<Feature> =
                texts.iter().filter_map(|text| read.get(text.as_str())?.clone()).collect();
            let is_alone = gpus.len() == 1;
            let kind = |(place, (facts, gpus)): (usize, (GpuFacts, NodeGpus))| {
                let is_it = |card: &&crate::profile::SiteCard| match &card.r#type {
                    Some(name) if gpus.card.as_ref() != Some(name) => false,
                    None if !is_alone
                        || facts.slice.is_some()
                        || (card.features.is_empty() && card.queue.is_none()) =>
                    {
                        false
                    }
                    _ => {
                        card.features.iter().all(|feature| texts.contains(&feature))
                            && card.queue.iter().all(|queue| queues.contains(queue))
                    }
                };
                let entry = profile.gpus.cards.iter().filter(is_it).max_by_key(|card| card.features.len());
                Kind {
                    facts: entry.iter().fold(facts.clone(), |facts, card| facts.corrected(&card.facts())),
                    free: nodes.iter().map(|node| node.free(&node.gpus[place])).collect(),
                    gpus,
                }
            };
            classes.push(Class {
                hosts: hostlist::fold(nodes.iter().map(|node| &node.name)),
                nodes: nodes.len() as u32,
                queues: queues.clone(),
                cpus,
                memory,
                is_reserved,
                kinds: GpuFacts::of_all(&gpus, &features)
                    .into_iter()
                    .zip(gpus.iter().cloned())
                    .enumerate()
                    .map(kind)
                    .collect(),
                gpu_features: features
                    .into_iter()
                    .filter(Feature::names_a_card_or_size)
                    .map(|feature| feature.text)
                    .collect(),
                any_features: nodes
                    .iter()
                    .flat_map(|node| &node.features)
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .cloned()
                    .collect(),
            });
        }
        classes.sort_by(|a, b| a.hosts.cmp(&b.hosts));
        Self { classes, queues }
    }

    /// The classes that a job in these queues can run on. With none named, a site may send it anywhere.
    pub(crate) fn scope(&self, queues: Option<&str>) -> Vec<&Class> {
        self.classes
            .iter()
            .filter(|class| queues.is_none_or(|queues| queues.split(',').any(|queue| class.is_in(queue))))
            .collect()
    }

    /// How available a class is to a job, through one queue or else through the best of those that it may be sent to.
    pub(crate) fn availability(&self, class: &Class, queue: Option<&str>, spec: &JobSpec) -> Availability {
        let through = |name: &str| match self.queues.iter().find(|queue| queue.name == name) {
            // A queue that the caller has named is for the scheduler to judge.
            Some(queue) if spec.queue.is_none() => match queue.access_for(spec) {
                _ if !queue.is_open || queue.max_time.is_some_and(|most| spec.time_limit > Some(most)) => {
                    Availability::Closed
                }
                QueueAccess::Allowed => Availability::Open,
                QueueAccess::Unknown => Availability::Uncertain,
                QueueAccess::Denied => Availability::Closed,
            },
            _ => Availability::Open,
        };
        let best = match queue {
            Some(name) if class.is_in(name) => through(name),
            Some(_) => Availability::Closed,
            None => class.queues.iter().map(|name| through(name)).max().unwrap_or(Availability::Open),
        };
        // A job that names a reservation can have no other nodes.
        if class.is_reserved == spec.reservation.is_some() { best } else { best.min(Availability::Reserved) }
    }

    /// Whether any of these queues has more nodes than are listed, as where cloud nodes are hidden until they run.
    pub(crate) fn has_unlisted_nodes(&self, names: Option<&str>) -> bool {
        let is_meant =
            |queue: &&Queue| names.is_none_or(|names| names.split(',').any(|name| name == queue.name));
        let listed =
            |queue: &Queue| self.scope(Some(&queue.name)).iter().map(|class| class.nodes).sum::<u32>();
        self.queues.iter().filter(is_meant).any(|queue| queue.nodes > Some(listed(queue)))
    }

    pub(crate) fn default_queue(&self) -> Option<&str> {
        self.queues.iter().find(|queue| queue.is_default).map(|queue| queue.name.as_str())
    }
}

impl Class {
    pub(crate) fn is_in(&self, queue: &str) -> bool {
        self.queues.is_empty() || self.queues.iter().any(|name| name == queue)
    }

    pub(crate) fn may_have_features(&self, spec: &JobSpec) -> bool {
        spec.features.iter().all(|group| group.iter().any(|feature| self.any_features.contains(feature)))
    }

    /// Whether one node has the CPUs and memory, with the job spread over this many.
    pub(crate) fn has_room(&self, spec: &JobSpec, nodes: u32) -> bool {
        let need = spec.per_node(nodes);
        (self.cpus == 0 || need.cpus <= self.cpus) && self.memory.is_none_or(|memory| need.memory <= memory)
    }
}

impl Kind {
    pub(crate) fn is_amd(&self) -> bool {
        self.facts.vendor == Some(GpuVendor::Amd)
    }

    /// Its maker, unless that is NVIDIA or not known.
    pub(crate) fn other_vendor(&self) -> Option<GpuVendor> {
        self.facts.vendor.filter(|vendor| *vendor != GpuVendor::Nvidia)
    }

    /// What GPUs must share to count as the same card.
    pub(crate) fn model(&self) -> (Option<&str>, Option<Memory>) {
        (self.facts.card.map(|card| card.name).or(self.gpus.card.as_deref()), self.facts.memory)
    }

    pub(crate) fn title(&self) -> String {
        let (listed, real) = (self.gpus.card.as_deref(), self.facts.card.map(|card| card.name));
        let name = listed.or(real).unwrap_or("unnamed GPUs");
        if let Some(seen) = &self.gpus.seen
            && crate::Card::named(name).is_some_and(|card| Some(card.name) != real || seen.slice.is_some())
        {
            return format!("{name} (a job found {seen})");
        }
        match self.facts.memory {
            _ if self.facts.slice.as_ref().is_some_and(|slice| !slice.contains('.')) => {
                format!("{name} (taken for a slice)")
            }
            Some(memory) if self.facts.may_have_more => format!("{name} ({memory:#} or more)"),
            Some(memory) if self.facts.slice.is_none() => format!("{name} ({memory:#})"),
            _ => name.to_owned(),
        }
    }
}

/// The GPUs of these classes in a sentence, such as `4 a100 (80G), 2 t4 (16G)`, by the most on one node.
pub(crate) fn offer(classes: &[&Class]) -> String {
    let mut most = BTreeMap::<String, u32>::new();
    for kind in classes.iter().flat_map(|class| &class.kinds) {
        let count = most.entry(kind.title()).or_default();
        *count = kind.gpus.total.max(*count);
    }
    most.iter().map(|(title, count)| format!("{count} {title}")).collect::<Vec<_>>().join(", ")
}
