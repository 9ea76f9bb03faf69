//! Ranks and attempts.
#![allow(missing_docs)]

use super::Harness;
use crate::{GpuRequest, JobSpec, JobState, Launcher, Log};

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
