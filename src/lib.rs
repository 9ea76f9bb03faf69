//! Run GPU jobs on whatever scheduler is at hand: Slurm, LSF or this machine. For Unix.
//!
//! All of [`hpc_core`] is re-exported. That crate's front page goes on to sweeps, restarts and logs.
//!
//! # Run a job wherever the program is started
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
//! # Other tasks
//!
//! | To | Use |
//! |---|---|
//! | Choose the backend, an SSH host or a profile | [`Connect`] |
//! | Read a script for either scheduler, or translate it | [`batch`] |
//! | Use one scheduler's own settings | [`slurm`], [`lsf`]. A program for just one can depend on that crate alone |
//! | Query this host's GPUs | [`gpu`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | The `hpc` command. A library has no need of it |
//! | `tls` (default) | HTTPS to slurmrestd |
//! | `testing` | A fake cluster, mocks and the conformance suite |

#![cfg_attr(docsrs, feature(doc_cfg))]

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
#[doc = include_str!("../docs/engines.md")]
#[doc = include_str!("../docs/gpus.md")]
#[doc = include_str!("../docs/guarantees.md")]
#[doc = include_str!("../docs/jobspec.md")]
#[doc = include_str!("../docs/pools.md")]
#[doc = include_str!("../docs/testing.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/tutorial.md")]
mod manual {}
