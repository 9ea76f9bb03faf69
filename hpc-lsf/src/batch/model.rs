//! LSF for a fake cluster to stand for.

use std::{sync::Arc, time::Duration};

use hpc_core::{ErrorKind, JobSpec, Result, Signal, Submission, backend::Word, testing::Model};

use super::{arguments::lay_over, read::options};
use crate::{Lsf, bsub, ids, settings::Settings};

impl Lsf {
    /// LSF in current syntax, for [`FakeCluster::standing_for`](hpc_core::testing::FakeCluster::standing_for).
    ///
    /// Like the backend, it rests on IBM's manuals and has not been compared with a live cluster.
    ///
    /// ```
    /// use hpc_lsf::{prelude::*, testing::FakeCluster};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_lsf::Result<()> {
    /// let client = Client::new(FakeCluster::new().standing_for(Lsf::model()));
    /// assert_eq!(client.submit(JobSpec::new("train").qos("high")).await.unwrap_err().field(), Some("qos"));
    /// let job = client.submit(JobSpec::new("train").native(Native::lsf("-gpu").value("num=2"))).await?;
    /// assert_eq!(job.wait().await?.record().gpus[0].count, 2);
    /// # Ok(()) }
    /// ```
    pub fn model() -> Model {
        let mut model = Model::new(Self::rules());
        model.id_spelling = Some(Arc::new(ids::Spelling));
        model.interpret = interpret;
        // bkill sends INT, TERM and KILL, 10 seconds apart.
        (model.stop_signals, model.kill_wait) = (&[Signal::Int, Signal::Term], Duration::from_secs(10));
        (model.requeue_delay, model.requeues_by_default) = (Duration::ZERO, false);
        model.cancels_on_kill = false;
        model
    }
}

fn interpret(submission: &Submission) -> Result<JobSpec> {
    let sent = bsub::options(submission, &Settings::default(), None)?;
    let mut spec = submission.spec().clone();
    let mut arguments = Vec::new();
    for option in std::mem::take(&mut spec.native) {
        // Beside a request for GPUs, `-gpu` only adds keys that no field has.
        let is_sent = match option.name.as_str() {
            "-gpu" => submission.gpus().is_none(),
            "-w" => true,
            _ => sent.contains(&(option.name.clone(), option.value.clone())),
        };
        if is_sent {
            arguments.extend([option.name].into_iter().chain(option.value));
        }
    }
    let read =
        Word::of_arguments(arguments).and_then(options).and_then(|options| lay_over(spec, options, false));
    Ok(read.map_err(|error| error.with_kind(ErrorKind::Rejected))?.spec)
}
