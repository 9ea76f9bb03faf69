use std::{fmt, path::PathBuf};

use hpc_core::{ComputeCapability, GpuFacts, GpuVendor, LocalGpu, Memory, NodeGpus, Result};
use serde::Serialize;

/// Where devices come from. Calls may block: a [`Host`](crate::Host) makes them on a thread of their own.
pub trait DeviceSource: fmt::Debug + Send + Sync + 'static {
    /// Every device, in the driver's order.
    fn devices(&self) -> Result<Vec<Device>>;

    /// What one of those devices is doing now.
    fn usage(&self, device: &Device) -> Usage;
}

/// A GPU, a MIG slice or an AMD partition. What it cannot report is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// The driver's name for it.
    pub name: String,
    /// Its maker.
    pub vendor: GpuVendor,
    /// Its number in NVML or ROCr, before any variable applies. A MIG slice has its GPU's. `None` where the
    /// compute runtime does not have the device.
    pub index: Option<u32>,
    /// Its UUID, as the visibility variables take it. The partitions of an AMD card share one.
    pub uuid: Option<String>,
    /// Its PCI address, such as `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// Its memory. Parts that use the host's have none of their own.
    pub memory_total: Option<Memory>,
    /// Its CUDA compute capability.
    pub capability: Option<ComputeCapability>,
    /// Its AMD target, such as `gfx90a`.
    pub gfx_target: Option<String>,
    /// An AMD device's compute units, or a MIG slice's multiprocessors.
    pub compute_units: Option<u32>,
    /// Who may create a context on it.
    pub compute_mode: Option<ComputeMode>,
    /// The driver's version.
    pub driver_version: Option<String>,
    /// What it is doing.
    #[serde(flatten)]
    pub usage: Usage,
    /// Its temperature, in °C.
    pub temperature: Option<f64>,
    /// Memory errors that were corrected, since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    /// Memory errors that could not be corrected.
    pub ecc_uncorrected: Option<u64>,
    /// The processes that use it, from [`Nvidia::with_processes`](crate::Nvidia::with_processes).
    pub processes: Option<Vec<Process>>,
    /// Whether it is in MIG mode, so that only its slices can be used.
    pub is_divided: bool,
    /// Which part of a card it is.
    pub partition: Option<Partition>,
    /// Why it cannot be used.
    pub fault: Option<String>,
    #[serde(skip)]
    pub(crate) sysfs_folder: Option<PathBuf>,
}

/// What a device is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The memory in use.
    pub memory_used: Option<Memory>,
    /// The memory that can still be had.
    pub memory_free: Option<Memory>,
    /// The share of the time in which it was busy, in percent.
    pub utilisation: Option<u32>,
    /// The power that it draws, in watts.
    pub power: Option<f64>,
}

/// Who may create a context on an NVIDIA card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ComputeMode {
    /// Any number of processes.
    Default,
    /// One process at a time.
    ExclusiveProcess,
    /// Nobody.
    Prohibited,
}

/// Which part of a card a device is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Partition {
    /// A MIG slice. Slices of one GPU instance share its memory.
    Mig {
        /// Its place among its GPU's slices.
        slot: u32,
        /// Its GPU instance.
        gpu_instance: Option<u32>,
        /// Its compute instance.
        compute_instance: Option<u32>,
    },
    /// A compute partition of an AMD card.
    Amd {
        /// Its number on the card.
        number: u32,
        /// The card's mode, such as `CPX`.
        mode: Option<String>,
    },
}

/// A process on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// Its id on the host, which inside a container is not its own.
    pub pid: u32,
    /// The device memory that it holds.
    pub memory: Option<Memory>,
    /// Whether it is a client of MPS.
    pub is_mps: bool,
}

impl Device {
    /// A device of which nothing else is known.
    pub fn new(vendor: GpuVendor, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            vendor,
            index: None,
            uuid: None,
            pci_address: None,
            memory_total: None,
            capability: None,
            gfx_target: None,
            compute_units: None,
            compute_mode: None,
            driver_version: None,
            usage: Usage::default(),
            temperature: None,
            ecc_corrected: None,
            ecc_uncorrected: None,
            processes: None,
            is_divided: false,
            partition: None,
            fault: None,
            sysfs_folder: None,
        }
    }

    /// Its card and nominal memory, as a request would name them.
    pub fn facts(&self) -> GpuFacts {
        let mut gpus = NodeGpus::new(&self.name, 1).vendor(self.vendor);
        (gpus.memory, gpus.capability) = (self.memory_total, self.capability);
        GpuFacts::of(&gpus)
    }
}

/// A slot for the local backend.
impl From<&Device> for LocalGpu {
    fn from(device: &Device) -> Self {
        // CUDA numbers devices its own way, and AMD's partitions share a UUID.
        let uuid = device.uuid.clone().filter(|_| device.vendor == GpuVendor::Nvidia);
        let mut slot = Self::new(&device.name, uuid.unwrap_or_else(|| device.index.unwrap_or(0).to_string()));
        (slot.vendor, slot.memory, slot.capability) =
            (Some(device.vendor), device.memory_total, device.capability);
        slot
    }
}
