//! Races between the job script and the program that it wraps.

use std::time::Duration;

use hpc_core::{prelude::*, testing::FakeCluster};

/// Slurm signals each process in turn, and the wrapper may come last.
#[tokio::test]
async fn a_program_that_ends_before_its_wrapper_is_told_leaves_no_receipt_of_success() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = FakeCluster::new().running_programs().without_accounting().keeps_ended_jobs(Duration::ZERO);
    let spec = JobSpec::shell("kill -CONT $WRAPPER; (sleep 0.3; kill -TERM $WRAPPER) & sleep 0.1")
        .setup("export WRAPPER=$$")
        .workdir(folder.path());
    let job = Client::with_profile(cluster, Profile::default().state_folder(folder.path()))
        .submit(spec)
        .await
        .unwrap();
    assert!(!job.wait().await.unwrap().is_success());
}

/// LSF signals all of a job's processes at once.
#[tokio::test]
async fn a_program_that_ends_as_its_wrapper_is_signalled_keeps_its_code() {
    let spec = JobSpec::shell("renice 19 $WRAPPER; trap 'exit 7' USR1; kill -USR1 0")
        .setup("export WRAPPER=$$")
        .stdout("/dev/null");
    for job in Client::new(Local::new().cpus(30)).submit_all(vec![spec; 60]).await {
        assert_eq!(job.unwrap().wait().await.unwrap().exit_code(), Some(7));
    }
}
