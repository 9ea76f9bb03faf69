use crate::{GpuMode, GpuScope, GpuVendor, Layout, Memory};

/// What a count in a [`GpuPlan`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuUnit {
    /// Whole GPUs or MIG slices.
    Device,
    /// Shards of one GPU.
    Shard,
    /// MPS shares of one GPU.
    MpsShare,
}

/// The option with which a site wants GPUs asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GpuOption {
    /// Slurm's `--gres`.
    Gres,
    /// Slurm's `--gpus` and its kin.
    Gpus,
    /// LSF's older `rusage[ngpus_...]`.
    Rusage,
}

/// A [`GpuRequest`](crate::GpuRequest) in one site's terms, which a backend only has to write down.
///
/// Features, excluded nodes and options that the request needs are already in the submission's spec.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuPlan {
    /// How many units, for each scope.
    pub count: u32,
    /// What is counted.
    pub unit: GpuUnit,
    /// What the count is for.
    pub scope: GpuScope,
    /// The scheduler's exact name for the card.
    pub card: Option<String>,
    /// The mode, where the scheduler has to set it.
    pub mode: GpuMode,
    /// Memory to reserve on each device, where the scheduler does that itself.
    pub memory: Option<Memory>,
    /// The vendor, where the scheduler selects by it.
    pub vendor: Option<GpuVendor>,
    /// The MIG slice, where the scheduler selects by it.
    pub mig: Option<String>,
    /// The option that the site wants GPUs asked for with, if it has a preference.
    pub option: Option<GpuOption>,
}

impl GpuPlan {
    /// The units on the busiest node, which has this many of the tasks and is one of this many nodes.
    pub(crate) fn per_node(&self, tasks: u32, nodes: u32) -> u32 {
        self.scope.per_node(self.count, tasks, nodes)
    }

    /// The units of the whole job, at least.
    pub(crate) fn in_all(&self, layout: Layout) -> u64 {
        u64::from(self.count)
            * u64::from(match self.scope {
                GpuScope::Node => layout.nodes.unwrap_or(1),
                GpuScope::Task => layout.tasks,
                GpuScope::Job => 1,
            })
    }

    /// The units that each of the job's nodes must have.
    pub(crate) fn least_per_node(&self) -> u32 {
        if self.scope == GpuScope::Job { 1 } else { self.count }
    }

    pub(crate) fn new(count: u32, scope: GpuScope) -> Self {
        Self {
            count,
            unit: GpuUnit::Device,
            scope,
            card: None,
            mode: GpuMode::Dedicated,
            memory: None,
            vendor: None,
            mig: None,
            option: None,
        }
    }
}
