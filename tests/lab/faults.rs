//! Trouble on a real cluster, met by the commands and by REST at once, with default settings.

use std::time::Duration;

use futures_util::future::join_all;
use hpc_sdk::prelude::*;
use tokio::time::sleep;

use crate::{BY_REST, Lab};

const SECOND: Duration = Duration::from_secs(1);

async fn submit(clients: &[Client; 2], spec: JobSpec) -> Vec<Job> {
    join_all(clients.iter().map(|client| client.submit(spec.clone())))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

async fn outcomes(jobs: &[Job]) -> Vec<String> {
    join_all(jobs.iter().map(Job::wait))
        .await
        .into_iter()
        .map(|outcome| outcome.unwrap().to_string())
        .collect()
}

fn runs(lab: &Lab) -> usize {
    lab.read("runs").lines().count()
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_frozen_controller_doubles_nothing() {
    let lab = Lab::up("");
    let clients = lab.clients();
    outcomes(&submit(&clients, lab.shell("true")).await).await;
    lab.daemon("pause", "slurmctld");
    let thaw = async {
        sleep(25 * SECOND).await;
        lab.daemon("resume", "slurmctld");
    };
    let (jobs, ()) =
        tokio::join!(join_all((0..3).map(|_| submit(&clients, lab.shell("echo >>runs; exit 3")))), thaw);
    assert_eq!(outcomes(&jobs.concat()).await, ["failed (exit code 3)"; 6]);
    // A submission that was made void may still be queued at the thaw. It runs nothing, and is not listed.
    lab.until(r#"test -z "$(squeue -h)""#);
    assert_eq!((clients[0].list().await.unwrap().len(), runs(&lab)), (8, 6));
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_controller_that_is_away_for_100_s_changes_no_state() {
    let lab = Lab::up("");
    let jobs = submit(&lab.clients(), lab.shell("echo >>runs; sleep 10; exit 3")).await;
    lab.until("test $(wc -l <runs) = 2");
    lab.daemon("stop", "slurmctld");
    sleep(100 * SECOND).await;
    assert!(jobs.iter().all(|job| !job.state().is_final()));
    lab.daemon("start", "slurmctld");
    assert_eq!((outcomes(&jobs).await, runs(&lab)), (vec!["failed (exit code 3)".to_owned(); 2], 2));
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn jobs_run_while_accounting_is_down_and_slurmrestd_restarts() {
    let lab = Lab::up("");
    let clients = lab.clients();
    lab.daemon("stop", "slurmdbd");
    let mut jobs = submit(&clients, lab.shell("echo >>runs; sleep 3; exit 3")).await;
    // With no accounting, only the fence can settle a cut reply, and a job has to show first that the nodes reach it.
    while jobs.iter().any(|job| job.state() == JobState::Pending) {
        sleep(SECOND / 10).await;
    }
    lab.daemon("stop", "slurmrestd");
    let restart = async {
        sleep(8 * SECOND).await;
        lab.daemon("start", "slurmrestd");
    };
    jobs.extend(tokio::join!(submit(&clients, lab.shell("echo >>runs; exit 3")), restart).0);
    assert_eq!((outcomes(&jobs).await, runs(&lab)), (vec!["failed (exit code 3)".to_owned(); 4], 4));
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_client_that_is_killed_mid_batch_goes_on_with_the_same_keys() {
    let lab = Lab::up("");
    lab.out("echo 'limits = { max_array_tasks = 2, submits_per_second = 10 }' | tee -a rest.toml >cli.toml");
    for (name, way) in [("cli", "HPC_PROFILE=cli.toml"), ("rest", BY_REST)] {
        lab.out(&format!("seq 60 | sed 's/.*/echo & >>{name}-runs/' >commands"));
        let line = format!("{way} exec hpc submit --name {name} --key {name} --each commands");
        let mut hpc = lab.command(&line).spawn().unwrap();
        lab.until(&format!("test $(squeue -h -r -t all -n {name} | wc -l) -ge 10"));
        hpc.kill().and_then(|()| hpc.wait()).unwrap();
        assert!(lab.out(&format!("squeue -h -r -t all -n {name}")).lines().count() < 60);

        let ids = lab.out(&line);
        lab.out(&format!("{way} hpc wait {}", ids.replace('\n', " ")));
        assert_eq!((lab.out(&line), lab.out(&format!("sort -n {name}-runs"))), (ids, lab.out("seq 60")));
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_purged_job_with_no_accounting_is_never_a_success_without_evidence() {
    let lab = Lab::up("--no-accounting --min-job-age 2");
    let mut jobs = Vec::new();
    let commands = ["exit 3", "trap 'exit 0' TERM; echo >>runs; sleep 99 & wait", "true"];
    for command in commands {
        jobs.extend(submit(&lab.clients(), lab.shell(command)).await);
    }
    jobs.extend(submit(&lab.clients(), lab.shell("true").hold(true)).await);
    // While this thread blocks, the clients cannot poll.
    lab.until("test $(wc -l <runs) = 2");
    lab.out(&format!("scancel {}", [2, 3, 6, 7].map(|place| jobs[place].id().to_string()).join(" ")));
    lab.until("test -z \"$(squeue -h -t all)\"");
    let expected = ["failed (exit code 3)", "cancelled (signal 15)", "completed", "lost"];
    assert_eq!(outcomes(&jobs).await, expected.map(|outcome| [outcome; 2]).concat());
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_requeue_and_a_task_cancelled_from_outside_are_followed() {
    let lab = Lab::up("");
    let clients = lab.clients();
    let jobs =
        submit(&clients, lab.shell("echo >>runs; [ -n \"$SLURM_RESTART_COUNT\" ] || sleep 99").requeue(true))
            .await;
    let arrays = submit(&clients, lab.shell("true").array(Array::new(3)).hold(true)).await;
    lab.until("test $(wc -l <runs) = 2");
    for (job, array) in jobs.iter().zip(&arrays) {
        lab.out(&format!("scontrol requeue {0}; scancel {1}_1; scontrol release {1}", job.id(), array.id()));
    }
    for (job, array) in jobs.iter().zip(&arrays) {
        let outcome = job.wait().await.unwrap();
        assert_eq!((outcome.state(), outcome.record().attempt), (JobState::Completed, 1));
        assert_eq!(outcomes(&array.tasks()).await, ["completed", "cancelled", "completed"]);
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_sweep_of_150_gets_through_a_quota_of_100() {
    let lab = Lab::up("--set AccountingStorageEnforce=limits");
    lab.out("sacctmgr -i modify user root set MaxSubmitJobs=100");
    lab.until("! sbatch --test-only --array=0-100 --wrap true");
    for client in lab.clients() {
        lab.write("runs", "");
        let jobs = client
            .submit_all(
                (1..=150)
                    .map(|number| lab.shell("echo $0 >>runs").arg(number.to_string()).stdout("/dev/null")),
            )
            .await;
        assert_eq!(
            outcomes(&jobs.into_iter().map(Result::unwrap).collect::<Vec<_>>()).await,
            ["completed"; 150]
        );
        assert_eq!(lab.out("sort -n runs"), lab.out("seq 150"));
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn two_thousand_jobs_each_run_once() {
    let lab = Lab::up("--set MaxArraySize=301");
    let spec = |number: usize| {
        lab.shell("echo $0 >>runs; exit $(($0 % 2))")
            .arg(number.to_string())
            .queue("cpu,gpu")
            // By REST, each job would first run this machine's login files, which can take seconds.
            .native(Native::new(hpc_sdk::Family::Slurm, "--export").value("NIL"))
            .stdout("/dev/null")
    };
    let [cli, rest] = lab.clients();
    let (first, second) =
        tokio::join!(cli.submit_all((0..1000).map(spec)), rest.submit_all((1000..2000).map(spec)));
    for (number, job) in (0..).zip(first.into_iter().chain(second)) {
        assert_eq!(job.unwrap().wait().await.unwrap().exit_code(), Some(number % 2));
    }
    assert_eq!(lab.out("sort -n runs"), lab.out("seq 0 1999"));
}
