//! Run GPU jobs on Slurm, by its commands or through slurmrestd. For Unix.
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
//! All of `hpc-core` is re-exported, so this crate and tokio are all that a program needs.
//!
//! | Feature | Adds |
//! |---|---|
//! | `rest` (default) | `SlurmRest`, over HTTP or a Unix socket |
//! | `tls` (default) | HTTPS |
//! | `testing` | A fake cluster, a mock scheduler, a mock slurmrestd and the conformance suite |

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
