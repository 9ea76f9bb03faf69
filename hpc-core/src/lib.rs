//! Job and GPU types, the [`Scheduler`] trait and the [`Client`] that every backend shares. The crates are for Unix.
//!
//! For a cluster, depend on `hpc-slurm` or `hpc-lsf`, which re-export all of this. The examples here use [`Local`], which
//! runs jobs on this machine.
//!
//! # Run a job
//!
//! A [`JobSpec`] says what to run, and a [`GpuRequest`] what GPUs it needs. A [`Client`] submits it, and gives a [`Job`].
//!
//! ```
//! use hpc_core::prelude::*;
//!
//! # #[tokio::main] async fn main() -> hpc_core::Result<()> {
//! let client = Client::new(Local::new().pretend_gpus("a100", 1));
//! let spec = JobSpec::shell("exit 3").gpus(GpuRequest::new(1).card("a100")).stdout("/dev/null");
//! let outcome = client.submit(spec).await?.wait().await?;
//! assert_eq!((outcome.state(), outcome.exit_code()), (JobState::Failed, Some(3)));
//! # Ok(()) }
//! ```
//!
//! A job that failed is an [`Outcome`]. An [`Error`] means that the client could not do what was asked.
//!
//! # Run many, and survive a restart
//!
//! [`Client::submit_all`] packs similar specs into arrays. A spec with a [key](JobSpec::key()) is queued only once, so a
//! program that has crashed can submit everything again.
//!
//! ```
//! use hpc_core::prelude::*;
//!
//! # #[tokio::main] async fn main() -> hpc_core::Result<()> {
//! let client = Client::new(Local::new());
//! let specs = || (0..3).map(|seed| JobSpec::new("true").stdout("/dev/null").key(format!("run-7/{seed}")));
//! let first = client.submit_all(specs()).await;
//! assert_eq!(client.submit_all(specs()).await, first);
//! # Ok(()) }
//! ```
//!
//! # Other tasks
//!
//! | To | Use |
//! |---|---|
//! | Hear of every start and end | [`Client::events`] |
//! | Read or follow a log | [`Job::logs`], [`Job::follow_logs`] |
//! | Order jobs | [`JobSpec::after`], [`JobSpec::depends_on`] |
//! | Train on many GPUs, and resume | [`JobSpec::distributed()`], [`JobSpec::attempts()`] |
//! | Run thousands of short tasks | [`Pool`] |
//! | Find out why a job waits or failed, and what it used | [`Job::why`], [`Job::usage`] |
//! | List and add up past jobs | [`overview`] |
//! | Describe a site | [`Profile`] |
//! | Support another scheduler | [`backend`] |
//! | Test with no cluster | The `testing` module, with the feature `testing` |

#![cfg_attr(docsrs, feature(doc_cfg))]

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
pub mod overview;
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
pub use client::{Client, Event, Events, Job, JobInput, JobRef, Log, LogFollower, Submissions};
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
