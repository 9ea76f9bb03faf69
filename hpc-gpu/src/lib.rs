//! The GPUs that this host has, and which of them this process may use. For Unix.
//!
//! It builds with no CUDA or ROCm, and runs where there is no driver. NVIDIA cards are read through NVML, which
//! is loaded at run time, and AMD cards through sysfs.
//!
//! # List the GPUs that this process may use
//!
//! ```
//! for device in hpc_gpu::visible()? {
//!     println!("{} {:?}", device.name, device.memory_total);
//! }
//! # Ok::<(), hpc_gpu::Error>(())
//! ```
//!
//! The functions here block, for up to 10 s. In async code, use the methods of [`Host`].
//!
//! # Other tasks
//!
//! | To | Use |
//! |---|---|
//! | List every GPU of the host, with its MIG slices | [`devices`] |
//! | Check that a job got what it asked for | [`verify`] |
//! | Measure memory, utilisation and energy over time | [`Host::sample`] |
//! | Learn a job's rank, attempt and time left, from inside it | [`Allocation`] |
//! | Test with no GPU | The `testing` module, with the feature `testing` |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod allocation;
mod amd;
mod cuda;
mod device;
mod doctor;
mod host;
mod nvidia;
mod processes;
mod sampling;
#[cfg(feature = "testing")]
pub mod testing;
mod verify;
mod visibility;

pub use allocation::Allocation;
pub use amd::Amd;
pub use cuda::CudaProperties;
pub use device::{ComputeMode, Device, DeviceSource, Partition, Process, Usage};
pub use host::Host;
pub use hpc_core::{ComputeCapability, Error, ErrorKind, GpuMode, GpuRequest, GpuVendor, Memory, Result};
pub use nvidia::Nvidia;
pub use sampling::{Sampler, Summary};
pub use verify::Verdict;

/// This host's GPUs, each followed by its MIG slices.
///
/// With no GPU the list is empty. A driver that is present but broken is an error.
pub fn devices() -> Result<Vec<Device>> {
    Host::new().wait_for(Host::list)
}

/// The devices that this process may use, in its runtime's order. See [`Host::visible`].
pub fn visible() -> Result<Vec<Device>> {
    Host::new().wait_for(Host::list_visible)
}

/// Whether the visible GPUs meet a request. See [`Host::verify`].
pub fn verify(request: &GpuRequest) -> Result<Verdict> {
    visible().map(|devices| Verdict::of(devices, request))
}
