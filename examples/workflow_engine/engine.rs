//! Running a graph.
//!
//! The engine stores nothing. Each attempt of a step has a key, so after a crash it simply starts again: a key
//! that was used gives the job that exists, running or long ended, and the same decisions follow.

use std::{collections::HashSet, error::Error, path::Path};

use hpc_sdk::prelude::*;
use tokio::task::JoinSet;

use crate::graph::Step;

const MOST_ATTEMPTS: u32 = 6;

struct Attempt {
    step: Step,
    number: u32,
}

/// Gives the job of the step that ended last.
pub(crate) async fn run(
    client: &Client,
    mut waiting: Vec<Step>,
    folder: &Path,
) -> Result<Option<Job>, Box<dyn Error>> {
    let (total, mut done, mut last) = (waiting.len(), HashSet::new(), None);
    let (mut due, mut running) = (Vec::new(), JoinSet::new());
    loop {
        due.extend(
            waiting.extract_if(.., |step| step.is_ready(&done)).map(|step| Attempt { step, number: 1 }),
        );
        let spec = |Attempt { step, number }: &Attempt| {
            step.spec().workdir(folder).key(format!("{}/{}/{number}", client.label(), step.name))
        };
        let jobs = client.submit_all(due.iter().map(spec)).await;
        for (attempt, job) in due.drain(..).zip(jobs) {
            let job = job?;
            println!("[{}/{total}] {} is job {}", done.len(), attempt.step.name, job.id());
            let is_from_before = job.state().is_final();
            running.spawn(
                async move { job.wait().await.map(|outcome| (attempt, job, outcome, is_from_before)) },
            );
        }

        let Some(ended) = running.join_next().await else { break };
        let (Attempt { mut step, number }, job, outcome, is_from_before) = ended??;
        println!("[{}/{total}] {}: {outcome}", done.len() + usize::from(outcome.is_success()), step.name);
        match outcome.state() {
            JobState::Completed => {
                done.insert(step.name);
                last = Some(job);
                continue;
            }
            JobState::OutOfMemory if number < MOST_ATTEMPTS => step.memory_mib *= 2,
            JobState::NodeFailure | JobState::Preempted if number < MOST_ATTEMPTS => {}
            // Whoever starts a run again wants what failed or was interrupted to be tried again.
            _ if is_from_before => {}
            _ => return Err(format!("step {} went wrong: {}", step.name, job.why().await?).into()),
        }
        due.push(Attempt { step, number: number + 1 });
    }
    match waiting.first() {
        Some(step) => Err(format!("step {} needs itself, or a step that does not exist", step.name).into()),
        None => Ok(last),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hpc_sdk::testing::{FakeCluster, Run};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_step_that_runs_out_of_memory_gets_more() {
        let cluster = FakeCluster::new();
        let is_too_small =
            |spec: &JobSpec| spec.args[1].contains("train-3") && spec.memory.unwrap().size() < Memory::gib(1);
        cluster.script(move |spec, _| {
            is_too_small(spec).then_some(Run::out_of_memory(Duration::from_secs(600)))
        });

        run(&Client::new(cluster.clone()), crate::graph::built_in(), Path::new("/work")).await.unwrap();
        let count = |state| cluster.all_jobs().iter().filter(|job| job.state == state).count();
        assert_eq!([JobState::Completed, JobState::OutOfMemory].map(count), [6, 2]);
    }
}
