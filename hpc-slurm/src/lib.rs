//! Run GPU jobs on Slurm, by its commands or through slurmrestd. For Unix.
//!
//! All of [`hpc_core`] is re-exported, so this crate and tokio are all that a program needs. That crate's front page goes on to
//! sweeps, restarts and logs.
//!
//! # Run a job
//!
//! ```no_run
//! use hpc_slurm::prelude::*;
//! use std::time::Duration;
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let client = Client::new(Slurm::new());
//!     let spec = JobSpec::new("python")
//!         .args(["train.py", "--epochs", "3"])
//!         .queue("gpu")
//!         .gpus(GpuRequest::new(2).card("a100"))
//!         .time_limit(Duration::from_secs(3600));
//!
//!     let outcome = client.submit(spec).await?.wait().await?;
//!     println!("{} {:?}", outcome.state(), outcome.exit_code());
//!     Ok(())
//! }
//! ```
//!
//! # Reach the cluster
//!
//! [`Slurm`] runs Slurm's commands, here or over SSH. `SlurmRest` talks to slurmrestd. A spec means the same for each.
//!
//! ```
//! use hpc_slurm::prelude::*;
//!
//! let on_a_login_node = Client::new(Slurm::new());
//! let from_a_laptop = Client::new(Slurm::new().runner(Ssh::new("login.example.org")));
//! ```
//!
//! # Use an existing script
//!
//! [`batch`] reads `#SBATCH` lines, or the arguments of `sbatch`, into a spec.
//!
//! ```
//! use hpc_slurm::batch::{self, Source};
//!
//! let spec = batch::read(&Source::new("#!/bin/bash\n#SBATCH -p gpu\n./train\n"))?.spec;
//! assert_eq!(spec.queue.as_deref(), Some("gpu"));
//! # Ok::<(), hpc_slurm::Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `rest` (default) | `SlurmRest`, over HTTP or a Unix socket |
//! | `tls` (default) | HTTPS |
//! | `testing` | A fake cluster, a mock scheduler, a mock slurmrestd and the conformance suite |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod access;
mod attempts;
pub mod batch;
mod breadth;
mod cli;
mod complaints;
mod export;
mod failure;
mod gres;
mod ids;
mod job_script;
mod jwt;
mod lower;
mod options;
#[cfg(feature = "rest")]
mod rest;
mod rules;
#[cfg(feature = "testing")]
pub mod testing;
mod values;
mod wire;

pub use cli::Slurm;
pub use hpc_core::*;
#[cfg(feature = "rest")]
pub use rest::{SlurmRest, Token};

/// What most programs need.
pub mod prelude {
    pub use hpc_core::prelude::*;

    pub use crate::Slurm;
    #[cfg(feature = "rest")]
    pub use crate::{SlurmRest, Token};
}
