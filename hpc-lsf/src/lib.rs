//! Run GPU jobs on IBM Spectrum LSF 10.1, from Fix Pack 2, locally or over SSH. For Unix.
//!
//! **This backend has never run against a live LSF cluster.** It rests on IBM's manuals and on output captured from real
//! ones, and is tested against stand-in commands.
//!
//! All of [`hpc_core`] is re-exported. That crate's front page goes on to sweeps, restarts and logs.
//!
//! # Run a job
//!
//! ```no_run
//! use hpc_lsf::prelude::*;
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let client = Client::new(Lsf::new());
//!     let gpus = GpuRequest::new(2).card("a100").memory(Memory::gib(40));
//!     let outcome = client.submit(JobSpec::new("python").arg("train.py").gpus(gpus)).await?.wait().await?;
//!     println!("{outcome}");
//!     Ok(())
//! }
//! ```
//!
//! For SSH, or for commands that are not on `PATH`, see [`Lsf`].
//!
//! # Use an existing script
//!
//! [`batch`] reads `#BSUB` lines, or the arguments of `bsub`, into a spec.
//!
//! ```
//! use hpc_lsf::batch::{self, Source};
//!
//! let spec = batch::read(&Source::new("#!/bin/bash\n#BSUB -q gpu\n./train\n"))?.spec;
//! assert_eq!(spec.queue.as_deref(), Some("gpu"));
//! # Ok::<(), hpc_lsf::Error>(())
//! ```
//!
//! # Find out why LSF sees no GPU
//!
//! [`Client::doctor`] checks the Fix Pack and the site's GPU settings.
//!
//! # Features
//!
//! `testing` adds a fake cluster that can stand for LSF, mocks and the conformance suite.

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod batch;
mod bjobs;
mod bsub;
mod control;
mod doctor;
mod failure;
pub mod gpu;
mod history;
mod ids;
mod inventory;
mod resources;
mod rules;
mod scheduler;
mod settings;
mod values;
mod variables;

pub use hpc_core::*;
pub use scheduler::Lsf;

/// What most programs need.
pub mod prelude {
    pub use hpc_core::prelude::*;

    pub use crate::Lsf;
}
