//! Job and GPU types, the [`Scheduler`] trait and the [`Client`] that every backend shares.
//!
//! ```
//! use hpc_core::prelude::*;
//!
//! # #[tokio::main] async fn main() -> hpc_core::Result<()> {
//! let client = Client::new(Local::new());
//! let job = client.submit(JobSpec::shell("exit 3").stdout("/dev/null")).await?;
//! let outcome = job.wait().await?;
//! assert_eq!((outcome.state(), outcome.exit_code()), (JobState::Failed, Some(3)));
//! # Ok(()) }
//! ```
//!
//! For a cluster, depend on `hpc-slurm` or `hpc-lsf`, which re-export all of this. To support another scheduler, see
//! [`backend`]. The crates are for Unix.

pub mod backend;
pub mod batch;
mod client;
mod clock;
mod container;
pub mod diagnosis;
mod error;
mod family;
mod files;
mod format;
mod gpu;
pub mod hostlist;
mod id;
mod inprocess;
mod inventory;
mod local;
mod log_path;
mod origin;
mod pool;
pub mod profile;
mod queue;
mod record;
pub mod runner;
mod signal;
mod spec;
mod state;
mod submission;
mod tag;
#[cfg(feature = "testing")]
pub mod testing;
pub mod text;
pub mod units;
pub mod usage;
mod xdg;

use backend::*;
pub use backend::{
    Accepted, Scheduler, Submission,
    scheduler::{Action, Preview},
};
pub use client::{Client, Event, Events, Job, JobRef, Log, LogFollower, Submissions};
pub use error::{Error, ErrorKind, Result};
pub use family::Family;
pub use gpu::{
    Card, ComputeCapability, GpuFacts, GpuMode, GpuRequest, GpuScope, GpuVendor, MemorySource, SeenGpu,
};
pub use id::JobId;
pub use inventory::{Node, NodeGpus, NodeState, Shares};
pub use local::{Local, LocalGpu};
pub use pool::Pool;
pub use profile::Profile;
pub use queue::{Queue, QueueAccess, Restriction};
pub use record::{AllocatedGpus, FailedRank, JobRecord, JobState, Outcome, StartFailure};
pub use signal::Signal;
pub use spec::{
    Array, Condition, ContentKeys, Dependency, EnvValue, HostMemory, JobSpec, Launcher, Mount, Native,
    Program, ScriptFile, Warning,
};
pub use tag::Tag;
pub use units::Memory;
pub use usage::Usage;

/// What most programs need. It leaves `Result` and `Error` alone.
pub mod prelude {
    pub use crate::{
        Array, Client, Condition, ErrorKind, Event, GpuMode, GpuRequest, GpuVendor, HostMemory, Job, JobId,
        JobRef, JobSpec, JobState, Launcher, Local, LocalGpu, Log, Memory, Mount, Native, Outcome, Profile,
        Scheduler, Signal, runner::Ssh,
    };
}

/// Nothing here panics while it holds a lock, and what a lock guards is whole between statements.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
