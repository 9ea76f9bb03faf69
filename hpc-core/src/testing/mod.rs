//! Test an engine against a misbehaving cluster, in milliseconds and with no cluster.
//!
//! - [`FakeCluster`] schedules by capacity on tokio's paused clock, with scripted outcomes and faults.
//! - [`MockScheduler`] is for assertions on calls.
//! - [`ScriptedRunner`] stands in for a scheduler's commands.
//! - [`kill`] stops a client as a crash would, and [`replay`] makes a run with a state folder repeatable.
//! - [`conformance`] is the suite that every backend passes.

pub mod conformance;
pub(crate) mod fake;
mod runner;

pub use fake::{Call, FakeCluster, Fault, Model, Run};
pub use runner::ScriptedRunner;

pub use crate::backend::scheduler::MockScheduler;
use crate::{
    Capabilities, Client, Family, Feature, GpuMode, Rules, StateKeeping, files::IS_REPLAYING, inprocess,
};

/// The rules of a plain fake or mock. It takes every field and every scheduler's native options, and keeps nothing in
/// the user's home.
pub fn rules() -> Rules {
    let mut rules = inprocess::rules(Family::Other);
    rules.features.insert(Feature::Native);
    rules.takes_any_family = true;
    rules.default_log = "fake-{id}.out";
    rules.state = StateKeeping::InNamedFolder;
    rules.gpus.modes = &[GpuMode::Dedicated, GpuMode::ExclusiveProcess, GpuMode::Shared, GpuMode::Mps];
    rules.gpus.guards_by_features = true;
    rules
}

/// Stops a client and its clones wherever they are, as if their process had died. Their locks are freed, and nothing
/// more is sent or noted.
pub fn kill(client: &Client) {
    client.kill();
}

/// Runs a test on a paused clock, with the state folder read and written in place of on other threads. A
/// [`FakeCluster`] with the same seed then gives the same run, step by step.
///
/// ```
/// use hpc_core::{prelude::*, testing::{self, FakeCluster}};
///
/// let state = tempfile::tempdir()?;
/// let profile = Profile::default().state_folder(state.path());
/// testing::replay(async {
///     let (cluster, spec) = (FakeCluster::new(), JobSpec::new("train").key("step-1"));
///     let first = Client::with_profile(cluster.clone(), profile.clone());
///     let job = first.submit(spec.clone()).await.unwrap();
///     testing::kill(&first);
///     assert_eq!(Client::with_profile(cluster, profile).submit(spec).await.unwrap(), job);
/// })?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Errors
///
/// If no runtime can be built.
pub fn replay<T>(test: impl Future<Output = T>) -> std::io::Result<T> {
    struct Replaying;
    impl Drop for Replaying {
        fn drop(&mut self) {
            IS_REPLAYING.set(false);
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    IS_REPLAYING.set(true);
    let _replaying = Replaying;
    Ok(runtime.block_on(test))
}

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
        mock.expect_capabilities().returning(|| Ok(Capabilities::new(rules(), "mock")));
        mock.expect_nodes().returning(|| Ok(Vec::new()));
        mock.expect_queues().returning(|| Ok(Vec::new()));
        mock
    }
}
