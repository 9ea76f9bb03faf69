//! Running a graph.
//!
//! The engine stores nothing. Each attempt of a step has a key, so after a crash it simply starts again: a key
//! that was used gives the job that exists, running or long ended, and the same decisions follow.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use futures_util::stream::poll_fn;
use hpc_sdk::prelude::*;

use crate::{Fallible, graph::Step};

const MOST_ATTEMPTS: u32 = 6;

/// Gives the job of the step that ended last.
pub(crate) async fn run(client: &Client, mut waiting: Vec<Step>, folder: &Path) -> Fallible<Option<Job>> {
    let (specs, mut unsent) = tokio::sync::mpsc::unbounded_channel();
    let mut events = client.events();
    let mut accepted = client.submit_stream(poll_fn(move |context| unsent.poll_recv(context)));
    let (total, mut done, mut last) = (waiting.len(), HashSet::new(), None);
    let (mut due, mut sent, mut running) = (Vec::new(), HashMap::new(), HashMap::new());
    loop {
        due.extend(waiting.extract_if(.., |step| step.is_ready(&done)).map(|step| (step, 1)));
        for (step, number) in due.drain(..) {
            let key = format!("{}/{}/{number}", client.label(), step.name);
            specs.send(step.spec().workdir(folder).key(&key))?;
            sent.insert(key, (step, number));
        }
        while !sent.is_empty() {
            let job = accepted.next().await.ok_or("the client has stopped")?.1?;
            let (key, (step, number)) = job.key().and_then(|key| sent.remove_entry(key)).ok_or("no key")?;
            println!("[{}/{total}] {} is job {}", done.len(), step.name, job.id());
            running.insert(key, (step, number, job.state().is_final(), job));
        }
        let event = if running.is_empty() { break } else { events.next().await };
        let Some(Event::Ended(outcome)) = event else { continue };
        let ended = outcome.key().and_then(|key| running.remove(key));
        let Some((mut step, number, is_from_before, job)) = ended else { continue };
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
        due.push((step, number + 1));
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
