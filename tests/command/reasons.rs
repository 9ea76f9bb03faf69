//! Each backend's words for why a job waits.

use hpc_sdk::{
    JobRecord,
    backend::{Capabilities, Listing, Rules},
    diagnosis::Cause,
    prelude::*,
    testing::MockScheduler,
};

async fn why(rules: Rules, reason: &'static str) -> (Cause, Option<bool>) {
    let mut mock = MockScheduler::new();
    mock.expect_capabilities().returning(move || Ok(Capabilities::new(rules.clone(), "mock")));
    let record = JobRecord::new(JobId::new(1), JobState::Pending).with_reason(reason);
    mock.expect_jobs().returning(move |_| Ok(Listing::new([record.clone()])));
    let client = Client::with_profile(mock, "keeps_state = false".parse().unwrap());
    let why = client.job(JobId::new(1)).await.unwrap().why().await.unwrap();
    (why.cause, why.can_start)
}

#[tokio::test]
async fn a_blocked_job_is_told_from_one_that_waits_its_turn() {
    for (rules, reason, cause, can_start) in [
        (Slurm::rules(), "Priority", Cause::Priority, Some(true)),
        (Slurm::rules(), "AssocMaxWallDurationPerJobLimit", Cause::OverLimit, Some(false)),
        (Slurm::rules(), "QOSMaxJobsPerUserLimit", Cause::Limit, None),
        (Slurm::rules(), "DependencyNeverSatisfied", Cause::DependencyFailed, Some(false)),
        (Slurm::rules(), "ReqNodeNotAvail, UnavailableNodes:gpu[1-2]", Cause::Unavailable, None),
        (Lsf::rules(), "There are no suitable hosts for the job", Cause::Impossible, Some(false)),
        (Lsf::rules(), "Job dependency condition not satisfied", Cause::Dependency, Some(true)),
        (Lsf::rules(), "BadConstraints", Cause::Unknown, None),
    ] {
        assert_eq!(why(rules, reason).await, (cause, can_start), "{reason}");
    }
}
