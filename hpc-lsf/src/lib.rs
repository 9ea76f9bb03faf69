//! Run GPU jobs on IBM Spectrum LSF 10.1, from Fix Pack 2, locally or over SSH. For Unix.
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
//! This backend has never run against a live LSF cluster. It rests on IBM's manuals and on output captured
//! from real ones, and is tested against stand-in commands.
//!
//! All of `hpc-core` is re-exported. The `testing` feature adds its testing kit.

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
