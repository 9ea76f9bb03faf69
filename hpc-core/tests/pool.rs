//! A pool over local processes. In seeded storms its workers are killed and its clients dropped; `HPC_STORMS` says how many.

use std::{collections::BTreeSet, path::Path, time::Duration};

use hpc_core::{Pool, prelude::*};
use tokio::time::{sleep, timeout};

const TASKS_A_ROUND: usize = 30;
/// One fewer than a task has attempts, so that every task has to complete.
const ROUNDS: usize = 4;

fn pool(cluster: &Client, folder: &Path) -> Client {
    Pool::new(cluster.clone(), 2).tasks_per_worker(2).folder(folder.join("pool")).into_client()
}

fn cluster() -> Client {
    let mut profile = Profile::default();
    profile.limits.poll_interval = Duration::from_millis(100);
    Client::with_profile(Local::new().cpus(8), profile)
}

fn task(folder: &Path, command: &str) -> JobSpec {
    JobSpec::shell(format!("echo $HPC_JOB_ID $HPC_ATTEMPT >>started; {command}"))
        .workdir(folder)
        .stdout("/dev/null")
}

async fn until_started(folder: &Path) {
    while !folder.join("started").exists() {
        sleep(Duration::from_millis(20)).await;
    }
}

async fn running_workers(cluster: &Client) -> Vec<Job> {
    let mut workers = cluster.labelled("pool-worker").await.unwrap();
    workers.retain(|worker| worker.state() == JobState::Running);
    workers
}

async fn storm(seed: u64) {
    let (folder, cluster, mut random) =
        (tempfile::tempdir().unwrap(), cluster(), fastrand::Rng::with_seed(seed));
    let (folder, mut ids) = (folder.path(), Vec::new());
    for _ in 0..ROUNDS {
        let client = pool(&cluster, folder);
        let specs: Vec<_> =
            (0..TASKS_A_ROUND).map(|_| task(folder, &format!("sleep 0.0{}", random.u8(..10)))).collect();
        ids.extend(client.submit_all(specs).await.into_iter().map(|job| job.unwrap().id().clone()));
        sleep(Duration::from_millis(random.u64(..400))).await;
        // A worker may end by itself meanwhile.
        for worker in running_workers(&cluster).await {
            let _ = match random.u8(..3) {
                0 => worker.signal(Signal::Kill).await,
                1 => worker.cancel().await,
                _ => continue,
            };
        }
        sleep(Duration::from_millis(random.u64(..100))).await;
    }

    let mut last_attempts = Vec::new();
    for job in pool(&cluster, folder).jobs(&ids).await {
        let outcome = job.unwrap().wait().await.unwrap();
        assert!(outcome.is_success(), "seed {seed}: {outcome:?}");
        last_attempts.push(format!("{} {}", outcome.record().id, outcome.record().attempt));
    }
    let started = std::fs::read_to_string(folder.join("started")).unwrap();
    let attempts: BTreeSet<&str> = started.lines().collect();
    assert_eq!(attempts.len(), started.lines().count(), "seed {seed}: an attempt ran twice");
    assert!(last_attempts.iter().all(|last| attempts.contains(&**last)), "seed {seed}: a task never ran");
}

#[tokio::test]
async fn no_task_is_lost_or_doubled() {
    for seed in 0..std::env::var("HPC_STORMS").map_or(3, |count| count.parse().unwrap()) {
        timeout(Duration::from_secs(120), storm(seed)).await.unwrap_or_else(|_| panic!("seed {seed} hangs"));
    }
}

#[tokio::test]
async fn a_task_that_forbids_a_requeue_ends_with_its_worker() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), cluster());
    let job =
        pool(&cluster, folder.path()).submit(task(folder.path(), "sleep 600").requeue(false)).await.unwrap();
    until_started(folder.path()).await;
    cluster.cancel_labelled("pool-worker").await.unwrap();

    assert_eq!(job.wait().await.unwrap().state(), JobState::NodeFailure);
    assert_eq!(std::fs::read_to_string(folder.path().join("started")).unwrap().lines().count(), 1);
}

#[tokio::test]
async fn every_attempt_of_a_task_is_listed() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), cluster());
    let job = pool(&cluster, folder.path())
        .submit(task(folder.path(), "((HPC_ATTEMPT)) || sleep 600"))
        .await
        .unwrap();
    until_started(folder.path()).await;
    cluster.cancel_labelled("pool-worker").await.unwrap();
    job.wait().await.unwrap();

    let states: Vec<_> = job.attempts().await.unwrap().iter().map(|attempt| attempt.state).collect();
    assert_eq!(states, [JobState::NodeFailure, JobState::Completed]);
}

#[tokio::test]
async fn a_task_leaves_no_process_for_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let client = Pool::new(cluster(), 1).folder(folder.path().join("pool")).into_client();
    let spec = |command: &str| JobSpec::shell(command).workdir(folder.path()).stdout("/dev/null");
    let cancelled =
        client.submit(spec("timeout 600 flock lock sh -c 'touch started; sleep 600'; true")).await.unwrap();
    until_started(folder.path()).await;
    cancelled.cancel().await.unwrap();
    for command in ["flock -n lock true && { setsid flock lock sleep 600 & sleep 1; }", "flock -n lock true"]
    {
        assert!(client.submit(spec(command)).await.unwrap().wait().await.unwrap().is_success(), "{command}");
    }
}

#[tokio::test]
async fn a_task_enters_its_folder_by_path_and_no_inherited_value_is_stored() {
    let folder = tempfile::tempdir().unwrap();
    let (client, workdir) = (pool(&cluster(), folder.path()), folder.path().join("work"));
    let path = std::env::var("PATH").unwrap();
    for text in ["old", "new"] {
        std::fs::create_dir(&workdir).unwrap();
        std::fs::write(workdir.join("data"), text).unwrap();
        let job = client
            .submit(JobSpec::new("cat").arg("data").env("PATH", &path).workdir(&workdir))
            .await
            .unwrap();
        job.wait().await.unwrap();
        assert_eq!(job.logs(Log::Stdout).await.unwrap(), text);
        std::fs::rename(&workdir, folder.path().join(text)).unwrap();
    }
    let search =
        std::process::Command::new("grep").args(["-rlF", &path]).arg(folder.path()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&search.stdout), "");
}

#[tokio::test]
async fn a_worker_leaves_when_its_folder_is_removed() {
    for command in ["sleep 600", "true"] {
        let (folder, cluster) = (tempfile::tempdir().unwrap(), cluster());
        pool(&cluster, folder.path()).submit(task(folder.path(), command)).await.unwrap();
        until_started(folder.path()).await;
        let workers = running_workers(&cluster).await;
        std::fs::rename(folder.path().join("pool"), folder.path().join("gone")).unwrap();
        assert_eq!(workers[0].wait().await.unwrap().state(), JobState::Failed);
    }
}

#[tokio::test]
async fn a_line_that_needs_no_shell_runs_as_it_would_in_one() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), cluster());
    std::fs::write(folder.path().join("start"), "export A=started").unwrap();
    let lines = [
        "true",
        "  printenv   A ",
        "A=/bin/sh printenv A",
        "printenv A; printenv A",
        "exit 3",
        "kill -l 9",
        "time -p missing",
        "echo --version",
        "basename st*",
        "missing-program now",
        "./start",
        "/bin",
        " ",
    ];
    let mut specs: Vec<JobSpec> =
        lines.iter().map(|line| JobSpec::shell(*line).workdir(folder.path()).env("A", "given")).collect();
    specs.push(specs[1].clone().env("BASH_ENV", "./start"));
    specs.push(JobSpec::shell("printenv:A").workdir(folder.path()).env("IFS", ":"));
    let results = async |client: Client| {
        let mut results = Vec::new();
        for job in client.submit_all(specs.clone()).await.into_iter().map(Result::unwrap) {
            let code = job.wait().await.unwrap().exit_code();
            results.push((code, job.logs(Log::Stdout).await.unwrap().lines().next().map(str::to_owned)));
        }
        results
    };
    let pooled = results(pool(&cluster, folder.path())).await;
    assert_eq!(pooled, results(cluster).await);
    assert_eq!(pooled[1], (Some(0), Some("given".into())));
}
