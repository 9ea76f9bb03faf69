use crate::{Error, GpuMode, GpuRequest, GpuScope, GpuVendor, Memory, Result};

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

/// A [`GpuRequest`] in one site's terms, which a backend only has to write down.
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

    /// Takes the count and one card's name as written.
    pub(crate) fn as_written(request: &GpuRequest) -> Result<Self> {
        let GpuRequest { count, scope, cards, memory, vendor, capability, mig, mode } = request;
        let needs_resolving = [
            ("gpus.card", cards.len() > 1),
            ("gpus.memory", memory.is_some()),
            ("gpus.vendor", vendor.is_some()),
            ("gpus.capability", capability.is_some()),
            ("gpus.mig", mig.is_some()),
            ("gpus.mode", *mode != GpuMode::Dedicated),
        ];
        if let Some((field, _)) = needs_resolving.iter().find(|(_, is_set)| *is_set) {
            return Err(Error::unsupported(field, "this cannot be put to the scheduler")
                .with_hint("ask for a count and one card, by the scheduler's own name for it"));
        }
        Ok(Self {
            count: *count,
            unit: GpuUnit::Device,
            scope: *scope,
            card: cards.first().cloned(),
            mode: *mode,
            memory: None,
            vendor: None,
            mig: None,
            option: None,
        })
    }
}
