use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::{Error, Memory, Native, Result, text::serde_as_text};

/// The GPUs that a job needs. Every field is honoured or refused; none is dropped.
///
/// A bare request is for any whole GPU, never a MIG slice.
///
/// ```
/// use hpc_core::{GpuRequest, Memory};
///
/// let gpus = GpuRequest::new(2).card("a100").card("h100").memory(Memory::gib(40));
/// assert_eq!(gpus.to_string(), "2 a100 or h100 GPUs with 40G");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GpuRequest {
    /// How many, for each [`scope`](Self::scope).
    pub count: u32,
    /// What the count is for.
    #[serde(default)]
    pub scope: GpuScope,
    /// The cards that would do, as a person types them. Empty means any.
    #[serde(default)]
    pub cards: Vec<String>,
    /// The least nominal memory of each device or, when it is shared, the job's part of it.
    pub memory: Option<Memory>,
    /// The maker.
    pub vendor: Option<GpuVendor>,
    /// The least CUDA compute capability.
    pub capability: Option<ComputeCapability>,
    /// The MIG slice, such as `1g.10gb`.
    pub mig: Option<String>,
    /// Who else may use the card.
    #[serde(default)]
    pub mode: GpuMode,
    /// The directive that this was read from, which its own kind of scheduler gets in place of the rest.
    /// Every setter clears it.
    pub as_written: Option<Native>,
}

impl GpuRequest {
    /// This many GPUs on each node.
    pub fn new(count: u32) -> Self {
        Self {
            count,
            scope: GpuScope::Node,
            cards: Vec::new(),
            memory: None,
            vendor: None,
            capability: None,
            mig: None,
            mode: GpuMode::Dedicated,
            as_written: None,
        }
    }

    /// Whether any whole GPU would do.
    /// Whether it names no card, memory, vendor, capability or slice.
    pub fn is_for_any_gpu(&self) -> bool {
        self.cards.is_empty()
            && (self.memory, self.vendor, self.capability, &self.mig) == (None, None, None, &None)
    }

    /// Counts for each task instead.
    pub fn per_task(self) -> Self {
        Self { scope: GpuScope::Task, as_written: None, ..self }
    }

    /// Counts for the whole job instead.
    pub fn per_job(self) -> Self {
        Self { scope: GpuScope::Job, as_written: None, ..self }
    }

    /// Adds a card that would do, such as `A100`, `a100-80gb` or `mi250`.
    pub fn card(mut self, card: impl Into<String>) -> Self {
        self.cards.push(card.into());
        Self { as_written: None, ..self }
    }

    /// Sets the least device memory. 80 GiB matches an A100 that reports 79.3.
    pub fn memory(self, memory: Memory) -> Self {
        Self { memory: Some(memory), as_written: None, ..self }
    }

    /// Sets the maker.
    pub fn vendor(self, vendor: GpuVendor) -> Self {
        Self { vendor: Some(vendor), as_written: None, ..self }
    }

    /// Sets the least CUDA compute capability.
    pub fn capability(self, major: u8, minor: u8) -> Self {
        Self { capability: Some(ComputeCapability { major, minor }), as_written: None, ..self }
    }

    /// Asks for MIG slices of this profile, such as `1g.10gb`.
    pub fn mig(self, slice: impl Into<String>) -> Self {
        Self { mig: Some(slice.into()), as_written: None, ..self }
    }

    /// Sets who else may use the card.
    pub fn mode(self, mode: GpuMode) -> Self {
        Self { mode, as_written: None, ..self }
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.count == 1 { "" } else { "s" };
        write!(f, "{} ", self.count)?;
        if self.mode != GpuMode::Dedicated {
            write!(f, "{} ", self.mode)?;
        }
        self.vendor.iter().try_for_each(|vendor| write!(f, "{vendor} "))?;
        if !self.cards.is_empty() {
            write!(f, "{} ", self.cards.join(" or "))?;
        }
        match &self.mig {
            Some(slice) => write!(f, "{slice} slice{plural}")?,
            None => write!(f, "GPU{plural}")?,
        }
        self.memory.iter().try_for_each(|memory| write!(f, " with {memory:#}"))?;
        self.capability.iter().try_for_each(|least| write!(f, " of capability {least} or more"))?;
        match self.scope {
            GpuScope::Node => Ok(()),
            GpuScope::Task => f.write_str(" a task"),
            GpuScope::Job => f.write_str(" in all"),
        }
    }
}

/// What a count of GPUs is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuScope {
    /// Each node.
    #[default]
    Node,
    /// Each task.
    Task,
    /// The whole job.
    Job,
}

impl GpuScope {
    pub(crate) fn per_node(self, count: u32, tasks: u32, nodes: u32) -> u32 {
        match self {
            Self::Node => count,
            Self::Task => count.saturating_mul(tasks),
            Self::Job => count.div_ceil(nodes.max(1)),
        }
    }
}

/// Who else may use a job's GPU.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum GpuMode {
    /// The job's own card, for any number of its processes.
    #[default]
    Dedicated,
    /// The job's own card, for one process.
    ExclusiveProcess,
    /// Other jobs may use the card. Memory is reserved, but nothing enforces it.
    Shared,
    /// Through NVIDIA's Multi-Process Service.
    Mps,
}

impl FromStr for GpuMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase().replace('_', "-");
        Self::VARIANTS.iter().copied().find(|mode| mode.to_string() == name).ok_or_else(|| {
            Error::invalid("gpus.mode", format!("there is no mode {text:?}"))
                .with_hint("use dedicated, exclusive-process, shared or mps")
        })
    }
}

/// Who makes a GPU.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum GpuVendor {
    /// NVIDIA.
    Nvidia,
    /// AMD.
    Amd,
    /// Intel.
    Intel,
}

impl FromStr for GpuVendor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::VARIANTS
            .iter()
            .copied()
            .find(|vendor| vendor.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| {
                Error::invalid("gpus.vendor", format!("there is no vendor {text:?}"))
                    .with_hint("use nvidia or amd")
            })
    }
}

/// A CUDA compute capability, such as 8.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ComputeCapability {
    /// The number before the point.
    pub major: u8,
    /// The number after it.
    pub minor: u8,
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl FromStr for ComputeCapability {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        match (major.parse(), minor.parse()) {
            (Ok(major), Ok(minor)) => Ok(Self { major, minor }),
            _ => Err(Error::invalid("gpus.capability", format!("{text:?} is not a compute capability"))
                .with_hint("write it like 8.0")),
        }
    }
}

serde_as_text!(ComputeCapability);
