//! Attaching to more jobs than slurmrestd can describe quickly.

use std::time::{Duration, SystemTime};

use hpc_sdk::prelude::*;

use crate::{Lab, release};

/// Two arrays of tasks that wait for an hour.
async fn submit_many(lab: &Lab, is_held: bool) -> Vec<Job> {
    let [_, rest] = lab.clients();
    let in_an_hour = SystemTime::now() + Duration::from_secs(3600);
    let spec = lab.shell("true").hold(is_held).start_time(in_an_hour).array(Array::new(600));
    rest.submit_all([spec.clone(), spec]).await.into_iter().map(Result::unwrap).collect()
}

async fn states_on_attaching(lab: &Lab, jobs: &[Job]) -> Vec<JobState> {
    let [_, rest] = lab.clients();
    let references: Vec<JobRef> = jobs.iter().map(Job::reference).collect();
    rest.attach_all(&references).await.into_iter().map(|job| job.unwrap().state()).collect()
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn many_jobs_get_their_states_without_their_records() {
    let lab = Lab::up("--no-accounting");
    let [cli, _] = lab.clients();
    let mut jobs = submit_many(&lab, true).await;
    jobs[1].release().await.unwrap();
    for command in ["touch up; sleep 600", "exit 3"] {
        jobs.push(cli.submit(lab.shell(command)).await.unwrap());
    }
    jobs[3].wait().await.unwrap();
    lab.until("test -e up");
    cli.shutdown().await;

    use JobState::*;
    assert_eq!(states_on_attaching(&lab, &jobs).await, [Held, Pending, Running, Failed]);
    let [_, rest] = lab.clients();
    let references: Vec<JobRef> = jobs.iter().map(Job::reference).collect();
    let running = rest.attach_all(&references).await.remove(2).unwrap();
    assert_eq!(running.record().name.is_none(), release().as_str() >= "24.11");
    assert!(running.status().await.unwrap().name.is_some());
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn after_a_reset_no_job_is_taken_for_one_with_its_id() {
    let lab = Lab::up("--no-accounting");
    let old = submit_many(&lab, false).await;
    lab.daemon("stop", "slurmctld");
    lab.out("rm -r $SLURM_LAB_DIR/spool/ctld/job_state*");
    lab.daemon("start", "slurmctld");
    let new = submit_many(&lab, false).await;
    assert_eq!(old[0].id().number(), new[0].id().number());

    assert_eq!(states_on_attaching(&lab, &new).await, [JobState::Pending; 2]);
    assert_eq!(states_on_attaching(&lab, &old).await, [JobState::Unknown; 2]);
}
