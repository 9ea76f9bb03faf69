//! Run GPU jobs on whatever scheduler is at hand: Slurm, LSF or this machine. For Unix.
//!
//! ```no_run
//! use hpc_sdk::prelude::*;
//!
//! # #[tokio::main] async fn main() -> hpc_sdk::Result<()> {
//! let cluster = hpc_sdk::connect().await?;
//! println!("{}, because {}", cluster.backend, cluster.reason);
//! let outcome = cluster.submit(JobSpec::new("nvidia-smi").gpus(GpuRequest::new(1))).await?.wait().await?;
//! println!("{outcome}");
//! # Ok(()) }
//! ```
//!
//! A program for one kind of scheduler can depend on `hpc-slurm` or `hpc-lsf` alone.

pub mod batch;
mod connect;
mod history_only;

pub use connect::{Backend, Connect, Connection, connect};
pub use hpc_core::*;
pub use hpc_gpu as gpu;
pub use hpc_lsf as lsf;
pub use hpc_slurm as slurm;

/// What most programs need.
pub mod prelude {
    pub use hpc_lsf::Lsf;
    pub use hpc_slurm::prelude::*;

    pub use crate::{Backend, Connect};
}

/// The manual's examples run as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/backends.md")]
#[doc = include_str!("../docs/gpus.md")]
#[doc = include_str!("../docs/guarantees.md")]
#[doc = include_str!("../docs/pools.md")]
#[doc = include_str!("../docs/testing.md")]
#[doc = include_str!("../docs/training.md")]
mod manual {}
