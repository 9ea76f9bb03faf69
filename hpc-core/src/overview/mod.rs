//! Looking over many jobs at once: picking them, folding arrays, and counting the GPUs that wait.
//!
//! ```
//! use hpc_core::{overview::{JobFilter, JobGroup}, prelude::*};
//!
//! # #[tokio::main] async fn main() -> hpc_core::Result<()> {
//! let client = Client::new(Local::new());
//! client.submit(JobSpec::new("fit").array(Array::new(500)).hold(true)).await?;
//!
//! let records = client.select(&JobFilter::new().name("fit")).await?;
//! let groups: Vec<JobGroup> = JobGroup::fold(&records).collect();
//! assert_eq!((groups.len(), groups[0].by_state()[&JobState::Held].len()), (1, 500));
//! # Ok(()) }
//! ```

mod demand;
mod filter;
mod group;
mod ranges;

pub use demand::GpuDemand;
pub use filter::JobFilter;
pub use group::JobGroup;
pub use ranges::{IdOrRange, fold_ids};
