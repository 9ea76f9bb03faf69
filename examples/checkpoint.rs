//! Training in a container for longer than a queue allows. It goes on in a new attempt whenever it is stopped.
//!
//! `train.py` must write a checkpoint on SIGUSR1 and exit, and read one at the start.

use std::time::Duration;

use hpc_sdk::prelude::*;

fn training(image: &str) -> JobSpec {
    JobSpec::new("python")
        .args(["train.py", "--checkpoint", "state.pt"])
        .name("train")
        .container(image)
        .gpus(GpuRequest::new(2).memory(Memory::gib(40)))
        .distributed(true)
        .time_limit(Duration::from_secs(4 * 3600))
        .warning(Signal::Usr1, Duration::from_secs(300))
        .attempts(6)
}

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let image = std::env::args().nth(1).unwrap_or("pytorch.sif".into());
    let job = hpc_sdk::connect().await?.submit(training(&image)).await?;
    println!("job {} ended as {}", job.id(), job.wait().await?);

    let usage = job.usage().await?;
    for attempt in &usage.attempts {
        println!("attempt {}: {}", attempt.attempt, attempt.state);
    }
    for advice in &usage.advice {
        println!("{advice}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hpc_sdk::testing::{FakeCluster, Run};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    async fn train(attempts: impl IntoIterator<Item = Run>) -> (Outcome, hpc_sdk::Usage) {
        let cluster = FakeCluster::new().pretend_folder("/images");
        cluster.on("train", attempts.into_iter().map(|run| run.exits_on(Signal::Usr1, 0, HOUR / 60)));
        let job = Client::new(cluster).submit(training("/images/pytorch.sif")).await.unwrap();
        (job.wait().await.unwrap(), job.usage().await.unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn it_outlives_its_time_limit_and_a_failed_node() {
        let (outcome, usage) =
            train([Run::completes(HOUR * 9), Run::node_fails(HOUR), Run::completes(HOUR * 2)]).await;
        assert!(outcome.is_success());
        let states: Vec<_> = usage.attempts.iter().map(|attempt| attempt.state).collect();
        assert_eq!(states, [JobState::Timeout, JobState::NodeFailure, JobState::Completed]);
        assert_eq!(usage.gpu_seconds, Some(2 * (7 * 3600 - 240)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_that_never_finishes_is_no_success_although_it_exits_with_0() {
        let (outcome, usage) = train([Run::completes(HOUR * 9)]).await;
        assert_eq!((outcome.state(), usage.attempts.len()), (JobState::Timeout, 6));
    }
}
