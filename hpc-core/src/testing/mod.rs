//! Test an engine against a misbehaving cluster, in milliseconds and with no cluster.
//!
//! - [`FakeCluster`] schedules by capacity on tokio's paused clock, with scripted outcomes and faults.
//! - [`MockScheduler`] is for assertions on calls.
//! - [`ScriptedRunner`] stands in for a scheduler's commands.
//! - [`conformance`] is the suite that every backend passes.

pub mod conformance;
mod fake;
mod fault;
mod run;
mod runner;

pub use fake::{Call, FakeCluster};
pub use fault::Fault;
pub use run::Run;
pub use runner::ScriptedRunner;

pub use crate::scheduler::MockScheduler;
use crate::{Capabilities, Family};

impl MockScheduler {
    /// A mock that already answers what a [`Client`](crate::Client) asks of any cluster: its capabilities,
    /// and an empty inventory.
    ///
    /// ```
    /// use hpc_core::{Accepted, prelude::*, testing::MockScheduler};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let mut mock = MockScheduler::cluster();
    /// mock.expect_submit()
    ///     .withf(|submission| submission.spec().args == ["--fast"])
    ///     .once()
    ///     .returning(|_| Ok(Accepted::new(JobId::new(41))));
    /// let job = Client::new(mock).submit(JobSpec::new("train").arg("--fast")).await?;
    /// assert_eq!(job.id().to_string(), "41");
    /// # Ok(()) }
    /// ```
    pub fn cluster() -> Self {
        let mut mock = Self::new();
        mock.expect_capabilities().returning(|| Ok(Capabilities::new(Family::Other, "mock")));
        mock.expect_nodes().returning(|| Ok(Vec::new()));
        mock.expect_queues().returning(|| Ok(Vec::new()));
        mock
    }
}
