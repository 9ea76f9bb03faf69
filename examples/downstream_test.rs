//! An engine's function, and its tests. Run them with `cargo test --example downstream_test`.

use hpc_slurm::prelude::*;

/// Trains, and says how many attempts that took.
async fn train(client: &Client) -> hpc_slurm::Result<Option<u32>> {
    let outcome = client.submit(JobSpec::new("train").gpus(GpuRequest::new(2))).await?.wait().await?;
    Ok(outcome.is_success().then_some(outcome.record().attempt + 1))
}

#[tokio::main]
async fn main() -> hpc_slurm::Result<()> {
    println!("{:?}", train(&Client::new(Slurm::new())).await?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hpc_slurm::{
        Error,
        testing::{FakeCluster, Fault, MockScheduler, Run},
    };

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_day_of_training_survives_preemption_and_a_lost_reply() {
        let hours = |hours: u64| Duration::from_secs(hours * 3600);
        let cluster = FakeCluster::new();
        cluster.on("train", [Run::preempted(hours(5)), Run::completes(hours(24))]);
        cluster.inject(Fault::AcceptedThenTimedOut);

        assert_eq!(train(&Client::new(cluster.clone())).await, Ok(Some(2)));
        assert_eq!(cluster.all_jobs().len(), 1);
    }

    #[tokio::test]
    async fn a_refusal_is_not_sent_again() {
        let mut mock = MockScheduler::cluster();
        mock.expect_submit()
            .withf(|job| job.gpus().is_some_and(|gpus| gpus.count == 2))
            .once()
            .returning(|_| Err(Error::new(ErrorKind::Rejected, "the account is closed")));

        assert_eq!(train(&Client::new(mock)).await.unwrap_err().kind(), ErrorKind::Rejected);
    }
}
