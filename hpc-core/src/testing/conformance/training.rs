//! Ranks and attempts.
#![allow(missing_docs)]

use std::time::Duration;

use super::Harness;
use crate::{GpuRequest, Job, JobSpec, JobState, Launcher, Log, Signal};

pub async fn a_launcher_runs_a_script(h: Harness) {
    let script =
        JobSpec::script("#!/bin/sh\necho \"$1 $SET_UP\"\n").arg("$(a b)").setup("export SET_UP=once");
    assert_eq!(
        h.output(h.spec(script).nodes(1).tasks(2).launcher(Launcher::Srun)).await,
        "$(a b) once\n".repeat(2)
    );
    let own =
        h.shell("echo $BY").launcher(Launcher::Command(vec!["env".into()])).launcher_option("BY=option");
    assert_eq!(h.output(own).await, "option\n");
}

pub async fn ranks_know_their_places(h: Harness) {
    let places = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $NODE_RANK";
    let spec = h.shell(&format!("echo {places} $MASTER_ADDR $MASTER_PORT $CUDA_VISIBLE_DEVICES >&2"));
    let gpus = h.target.card.iter().fold(GpuRequest::new(2), GpuRequest::card);
    let job = h.submit(h.with_gpus(spec, gpus).distributed(true).stdout("it's {rank}")).await;
    assert!(job.wait().await.unwrap().is_success());

    let (first, second) =
        (job.logs(Log::Stdout).await.unwrap(), job.rank(1).logs(Log::Stderr).await.unwrap());
    let shared = first.strip_prefix("0 0 2 2 0 127.0.0.1 ").unwrap_or_else(|| panic!("{first}"));
    assert_eq!(second, format!("1 1 2 2 0 127.0.0.1 {shared}"));
    let (port, devices) = shared.split_once(' ').unwrap();
    assert!(port.parse::<u16>().unwrap() > 1024 && devices.split(',').count() == 2, "{shared}");
    assert_eq!(h.read("it's 1"), second);
}

pub async fn the_first_rank_to_fail_ends_the_job(h: Harness) {
    let ranks = "case $RANK in
        0) exec sleep 600 ;;
        1) echo broken >&2; touch failed; exit 3 ;;
        2) until [ -e failed ]; do sleep 0.1; done; sleep 3; exit 9 ;;
    esac";
    let job = h.submit(h.shell(ranks).tasks(3).distributed(true).stderr("errors-{rank}")).await;
    let outcome = job.wait().await.unwrap();
    assert_eq!((outcome.state(), outcome.exit_code()), (JobState::Failed, Some(3)));
    let why = job.why().await.unwrap();
    assert!(why.summary.starts_with("rank 1 on "), "{why}");
    assert_eq!(why.stderr_tail.as_deref(), Some("broken"));
}

pub async fn every_rank_has_time_to_save(h: Harness) {
    // Where every process is signalled, `sleep` may die first. With no loop, the shell could then end before its turn.
    let ranks = "trap 'sleep $((RANK * 2)); touch saved$RANK; exit' INT TERM; touch ready$RANK
        while :; do sleep 600 & wait; done";
    let job = h.submit(h.shell(ranks).tasks(2).distributed(true)).await;
    h.until_there_is("ready0").await;
    h.until_there_is("ready1").await;
    job.cancel().await.unwrap();
    h.until_there_is("saved0").await;
    h.until_there_is("saved1").await;
    assert_eq!(job.wait().await.unwrap().state(), JobState::Cancelled);
}

/// A job whose first attempt saves its work on the warning and exits with 0, once it has been sent that.
async fn warned(h: &Harness, attempts: u32) -> Job {
    let program = "echo $HPC_ATTEMPT of $HPC_ATTEMPTS $((HPC_END_TIME > $(date +%s) + 3000))
        ((HPC_ATTEMPT == 0)) || exit 0
        trap 'echo saved; exit 0' USR1; touch started; while :; do sleep 0.2; done 2>/dev/null";
    let spec = h.shell(program).time_limit(Duration::from_secs(3600)).attempts(attempts);
    let job = h.submit(spec.warning(Signal::Usr1, Duration::from_secs(60))).await;
    h.until_there_is("started").await;
    h.until(&job, JobState::Running).await;
    job.signal(Signal::Usr1).await.unwrap();
    job
}

pub async fn a_warned_attempt_is_run_again(h: Harness) {
    let job = warned(&h, 3).await;
    assert!(job.wait().await.unwrap().is_success());
    assert_eq!(
        job.logs(Log::Stdout)
            .await
            .unwrap()
            .lines()
            .filter(|line| !line.contains("CANCELLED"))
            .collect::<Vec<_>>(),
        ["0 of 3 1", "saved", "1 of 3 1"]
    );
    let states: Vec<_> = job.attempts().await.unwrap().iter().map(|attempt| attempt.state).collect();
    assert_eq!(states, [JobState::Timeout, JobState::Completed]);
    assert_eq!(job.status().await.unwrap().attempt, 1);
}

pub async fn an_unfinished_last_attempt_is_no_success(h: Harness) {
    assert_eq!(warned(&h, 1).await.wait().await.unwrap().state(), JobState::Timeout);
}

pub async fn a_cancel_or_a_failure_ends_all_attempts(h: Harness) {
    let failed = h.outcome(h.shell("exit 4").attempts(3)).await;
    assert_eq!((failed.exit_code(), failed.record().attempt), (Some(4), 0));

    let job = h.submit(h.shell("touch started; sleep 600").attempts(3)).await;
    h.until_there_is("started").await;
    job.cancel().await.unwrap();
    let cancelled = job.wait().await.unwrap();
    assert_eq!((cancelled.state(), cancelled.record().attempt), (JobState::Cancelled, 0));
}
