use serde::{Deserialize, Serialize};

use crate::{ComputeCapability, GpuVendor, Memory};

/// Whether a node takes jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    /// It takes jobs, or will when it has room.
    Up,
    /// An administrator has closed it to new jobs.
    Drained,
    /// It has failed or does not answer.
    Down,
    /// It is switched off to save power, and starts on demand.
    PoweredOff,
    /// It is kept for others: by a reservation, or because the caller may use none of its queues.
    Reserved,
}

/// One host of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Whether it takes jobs.
    pub state: NodeState,
    /// Why it takes no jobs.
    pub reason: Option<String>,
    /// The queues that use it. Empty where the scheduler does not say.
    pub queues: Vec<String>,
    /// Its CPUs, or 0 where the scheduler does not say.
    pub cpus: u32,
    /// The CPUs that jobs hold.
    pub cpus_used: u32,
    /// Its host memory.
    pub memory: Option<Memory>,
    /// Slurm's features or LSF's boolean resources.
    pub features: Vec<String>,
    /// Its GPUs, an entry for each card.
    pub gpus: Vec<NodeGpus>,
}

impl Node {
    /// A node that is up, with this many CPUs.
    pub fn new(name: impl Into<String>, cpus: u32) -> Self {
        Self {
            name: name.into(),
            state: NodeState::Up,
            reason: None,
            queues: Vec::new(),
            cpus,
            cpus_used: 0,
            memory: None,
            features: Vec::new(),
            gpus: Vec::new(),
        }
    }

    /// Puts it in a queue.
    pub fn queue(mut self, queue: impl Into<String>) -> Self {
        self.queues.push(queue.into());
        self
    }

    /// Sets its host memory.
    pub fn memory(self, memory: Memory) -> Self {
        Self { memory: Some(memory), ..self }
    }

    /// Adds features.
    pub fn features<S: Into<String>>(mut self, features: impl IntoIterator<Item = S>) -> Self {
        self.features.extend(features.into_iter().map(Into::into));
        self
    }

    /// Adds GPUs of one card.
    pub fn gpus(mut self, gpus: NodeGpus) -> Self {
        self.gpus.push(gpus);
        self
    }

    /// How many of these GPUs a job could get now. A node that is drained, down or reserved has none free.
    pub fn free(&self, gpus: &NodeGpus) -> u32 {
        if self.takes_jobs() { gpus.total.saturating_sub(gpus.used) } else { 0 }
    }

    /// How many of these shards or MPS shares a job could get now.
    pub fn free_shares(&self, shares: Shares) -> u32 {
        if self.takes_jobs() { shares.total.saturating_sub(shares.used) } else { 0 }
    }

    fn takes_jobs(&self) -> bool {
        matches!(self.state, NodeState::Up | NodeState::PoweredOff)
    }
}

/// The devices or MIG slices of one card on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeGpus {
    /// The scheduler's name for the card: Slurm's GRES type or LSF's model.
    pub card: Option<String>,
    /// How many there are.
    pub total: u32,
    /// How many are in use, whole or in part.
    pub used: u32,
    /// The memory of each, where the scheduler reports it.
    pub memory: Option<Memory>,
    /// The vendor, where the scheduler reports it.
    pub vendor: Option<GpuVendor>,
    /// The compute capability, where the scheduler reports it.
    pub capability: Option<ComputeCapability>,
    /// The shards that these GPUs are divided into.
    pub shards: Option<Shares>,
    /// The MPS shares that these GPUs are divided into.
    pub mps: Option<Shares>,
    /// What a job has found one of them to be, on this node or on one like it. The client fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<crate::SeenGpu>,
}

impl NodeGpus {
    /// This many idle GPUs of a card. An empty name is a site that does not name its cards.
    pub fn new(card: impl Into<String>, total: u32) -> Self {
        Self { card: Some(card.into()).filter(|card| !card.is_empty()), total, ..Self::default() }
    }

    /// The same GPUs with nothing in use.
    pub(crate) fn idle(&self) -> Self {
        let idle = |shares: Option<Shares>| shares.map(|shares| Shares::new(shares.total, 0));
        Self { used: 0, shards: idle(self.shards), mps: idle(self.mps), ..self.clone() }
    }

    /// Sets the memory of each.
    pub fn memory(self, memory: Memory) -> Self {
        Self { memory: Some(memory), ..self }
    }

    /// Sets the vendor.
    pub fn vendor(self, vendor: GpuVendor) -> Self {
        Self { vendor: Some(vendor), ..self }
    }

    /// Divides them into this many shards in all.
    pub fn shards(self, total: u32) -> Self {
        Self { shards: Some(Shares::new(total, 0)), ..self }
    }

    /// Divides them into this many MPS shares in all.
    pub fn mps(self, total: u32) -> Self {
        Self { mps: Some(Shares::new(total, 0)), ..self }
    }
}

/// Parts of GPUs that the scheduler hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shares {
    /// How many there are, over all the GPUs.
    pub total: u32,
    /// How many are in use, or on a GPU that a job holds whole.
    pub used: u32,
}

impl Shares {
    /// `used` of `total`.
    pub fn new(total: u32, used: u32) -> Self {
        Self { total, used }
    }
}
