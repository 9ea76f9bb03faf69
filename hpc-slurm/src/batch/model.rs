//! Slurm for a fake cluster to stand for.

use hpc_core::{Error, ErrorKind, JobSpec, Result, Submission, backend::Word, testing::Model};

use super::{arguments::lay_over, read::Directive};
use crate::{Slurm, lower, options};

impl Slurm {
    /// Slurm, for [`FakeCluster::standing_for`](hpc_core::testing::FakeCluster::standing_for).
    ///
    /// ```
    /// use hpc_slurm::{prelude::*, testing::{FakeCluster, Run}};
    /// use std::time::Duration;
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_slurm::Result<()> {
    /// let cluster = FakeCluster::new().standing_for(Slurm::model());
    /// cluster.on("train", [Run::completes(Duration::from_secs(3600))]);
    /// let job = Client::new(cluster).submit(JobSpec::new("train").native(Native::slurm("--time=30"))).await?;
    /// assert_eq!(job.wait().await?.state(), JobState::Timeout);
    /// # Ok(()) }
    /// ```
    pub fn model() -> Model {
        let mut model = Model::new(Self::rules());
        model.interpret = interpret;
        model.log_failure_signal = Some(53);
        model
    }
}

fn interpret(submission: &Submission) -> Result<JobSpec> {
    lower::lower(submission)?;
    let mut spec = submission.spec().clone();
    let mut directives = Vec::new();
    for option in std::mem::take(&mut spec.native) {
        let Some(option) = lower::checked(&option, submission.spec())? else { continue };
        let Some(known) = options::find(&option.name)? else {
            let error = Error::new(ErrorKind::Rejected, format!("sbatch does not take {option}"));
            return Err(error
                .with_field("native")
                .with_hint("check its spelling; a plain fake takes a site's own options"));
        };
        // Without `B:`, a signal goes to job steps alone.
        if known.long == "signal" && !option.value.as_ref().is_some_and(|value| value.starts_with("B:")) {
            continue;
        }
        directives.push(Directive::new(known.long, option.value.as_deref(), &Word::new(&option.name, 0)));
    }
    // Native options add to these, which may be what selects the GPU.
    let (features, excluded) = (std::mem::take(&mut spec.features), std::mem::take(&mut spec.excluded_nodes));
    let mut spec =
        lay_over(spec, directives, false).map_err(|error| error.with_kind(ErrorKind::Rejected))?.spec;
    spec.features.extend(features);
    spec.excluded_nodes.extend(excluded);
    Ok(spec)
}
