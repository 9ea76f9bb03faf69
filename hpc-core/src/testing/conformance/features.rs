//! What a spec can ask for.
#![allow(missing_docs)]

use std::time::{Duration, SystemTime};

use super::Harness;
use crate::{Array, Condition, ErrorKind, GpuRequest, JobQuery, JobSpec, JobState, Launcher, Log};

pub async fn streams_go_to_their_files(h: Harness) {
    std::fs::write(h.path("in"), "fed\n").unwrap();
    let job =
        h.submit(h.shell("cat; echo $HPC_JOB_ID >&2").stdin("in").stdout("o-{id}").stderr("e-{id}")).await;
    let mut follower = job.follow_logs(Log::Stdout).await.unwrap();
    assert_eq!(follower.next().await.unwrap().unwrap(), b"fed\n");
    assert_eq!(follower.next().await.unwrap(), None);
    assert_eq!(h.read(format!("e-{}", job.id().portable())), format!("{}\n", job.id().portable()));
    assert_eq!(h.output(h.shell("cat; echo out; echo err >&2")).await, "out\nerr\n");
}

pub async fn a_follower_shows_no_earlier_run(h: Harness) {
    // A name can hold a job's number by chance.
    let log = "log-1-2-3";
    std::fs::write(h.path(log), "an earlier run\n").unwrap();
    std::fs::set_permissions(h.path(log), std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
    let job = h.submit(h.shell("echo this run").stdout(log).hold(true)).await;
    let mut follower = job.follow_logs(Log::Stdout).await.unwrap();
    assert_eq!(follower.next_written().await.unwrap(), None);
    job.release().await.unwrap();
    assert_eq!(follower.next().await.unwrap().unwrap(), b"this run\n");
    assert_eq!(follower.next().await.unwrap(), None);

    let never_ran = h.submit(h.shell("true").stdout(log).hold(true)).await;
    never_ran.cancel().await.unwrap();
    never_ran.wait().await.unwrap();
    assert_eq!(never_ran.logs(Log::Stdout).await.unwrap(), "");
}

pub async fn scripts_and_set_up_lines_run(h: Harness) {
    let script =
        JobSpec::script("#!/bin/sh -e\n#SBATCH --hold\n#BSUB -H\necho \"$1 $SET_UP\"\n").arg("first");
    assert_eq!(h.output(h.spec(script).setup("export SET_UP=done")).await, "first done\n");
    assert_eq!(
        h.output(h.shell("echo ok >login").login_shell(true).stdout("/dev/null")).await + &h.read("login"),
        "ok\n"
    );
    assert_eq!(h.outcome(h.shell("touch ran").setup("(exit 9)")).await.exit_code(), Some(9));
    assert_eq!(h.outcome(h.spec(JobSpec::new("no-such-program"))).await.exit_code(), Some(127));
    assert!(!h.path("ran").exists());
}

pub async fn arrays_count_from_0_and_keep_their_throttle(h: Harness) {
    let spec = h.shell(
        "mkdir alone || exit 9; echo $HPC_JOB_ID; sleep 0.5; rmdir alone; exit $((HPC_ARRAY_INDEX == 5))",
    );
    let array = h.submit(spec.array(Array::of([0, 1, 5]).max_running(1)).stdout("task-{index}")).await;
    let outcome = array.wait().await.unwrap();
    assert_eq!((outcome.id(), outcome.state(), outcome.exit_code()), (array.id(), JobState::Failed, Some(1)));
    for index in [0, 1, 5] {
        assert_eq!(h.read(format!("task-{index}")), format!("{}\n", array.id().task(index).portable()));
    }
    let states: Vec<_> = h
        .client
        .status([array.id()])
        .await
        .remove(0)
        .unwrap()
        .iter()
        .map(|task| (task.id.index(), task.state))
        .collect();
    assert_eq!(
        states,
        [(Some(0), JobState::Completed), (Some(1), JobState::Completed), (Some(5), JobState::Failed)]
    );
}

pub async fn dependencies_order_jobs_or_cancel_them(h: Harness) {
    let first = h.submit(h.shell("sleep 1; touch first; exit 1").hold(true)).await;
    let clean_up = h.submit(h.shell("test -e first").depends_on(&first, Condition::Failed)).await;
    let always = h.submit(h.shell("test -e first").depends_on(&first, Condition::Ended)).await;
    let never = h.submit(h.shell("touch never").after(&first)).await;
    first.release().await.unwrap();
    assert!(clean_up.wait().await.unwrap().is_success() && always.wait().await.unwrap().is_success());
    assert_eq!(never.wait().await.unwrap().state(), JobState::Cancelled);

    first.wait().await.unwrap();
    assert_eq!(
        h.client.submit(h.shell("touch never").after(&first)).await.unwrap_err().kind(),
        ErrorKind::DependencyFailed
    );
    assert!(h.outcome(h.shell("true").after(&always)).await.is_success());
    assert!(!h.path("never").exists());
}

pub async fn gpus_are_given_or_refused(h: Harness) {
    let gpus = h.target.card.iter().fold(GpuRequest::new(2), GpuRequest::card);
    let job = h.submit(h.with_gpus(h.shell("echo $CUDA_VISIBLE_DEVICES"), gpus)).await;
    let outcome = job.wait().await.unwrap();
    assert_eq!(job.logs(Log::Stdout).await.unwrap().trim().split(',').count(), 2);
    assert_eq!(outcome.record().gpus.iter().map(|gpus| gpus.count).sum::<u32>(), 2);

    let nodes = h.client.nodes().await.unwrap();
    assert!(nodes.iter().flat_map(|node| &node.gpus).any(|gpus| gpus.total >= 2));
    for impossible in [GpuRequest::new(1).card("no-such-card"), GpuRequest::new(999)] {
        let error = h.client.submit(h.with_gpus(h.shell("true"), impossible)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsatisfiable, "{error}");
    }
}

pub async fn a_launcher_starts_each_task(h: Harness) {
    let spec = h
        .spec(JobSpec::new("echo").arg("a task"))
        .nodes(1)
        .tasks(2)
        .cpus_per_task(2)
        .launcher(Launcher::Srun);
    assert_eq!(h.output(spec).await, "a task\na task\n");
    let own = Launcher::Command(vec!["env".into(), "BY=launcher".into()]);
    assert_eq!(h.output(h.shell("echo $BY").launcher(own)).await, "launcher\n");
}

pub async fn a_start_time_is_kept(h: Harness) {
    let job = h.submit(h.shell("true").start_time(SystemTime::now() + Duration::from_secs(86_400))).await;
    assert!(
        h.outcome(h.shell("true").start_time(SystemTime::now() - Duration::from_secs(60))).await.is_success()
    );
    let record = job.status().await.unwrap();
    assert_eq!((record.state, record.exit_code, record.reason.is_some()), (JobState::Pending, None, true));
}

pub async fn records_tell_where_and_when(h: Harness) {
    let job = h.submit(h.shell("sleep 1; exit 2").name("timed")).await;
    let outcome = job.wait().await.unwrap();
    let record = outcome.record();
    assert_eq!((record.name.as_deref(), record.nodes.len()), (Some("timed"), 1));
    assert!(
        record.submitted.is_some() && record.submitted <= record.started && record.started <= record.ended,
        "{record:?}"
    );
    assert_eq!(
        h.client.job(job.id()).await.unwrap().log_path(Log::Stdout).await,
        job.log_path(Log::Stdout).await
    );
    loop {
        match h
            .scheduler
            .history(&JobQuery::ids([job.id()]))
            .await
            .map(|listing| listing.records.into_iter().last())
        {
            Ok(Some(past)) if past.state.is_final() => {
                return assert_eq!((past.state, &past.nodes), (JobState::Failed, &record.nodes));
            }
            Ok(_) => tokio::time::sleep(Duration::from_millis(500)).await,
            Err(error) => return assert_eq!(error.kind(), ErrorKind::Unsupported),
        }
    }
}

pub async fn packed_jobs_keep_their_own_arguments(h: Harness) {
    let spec = |n: usize| {
        h.shell("echo \"$0 $N ${HPC_ARRAY_INDEX-plain}\"; exit $N")
            .arg(format!("it's\n#BSUB {n}"))
            .env("N", n.to_string())
    };
    let specs = (0..3).map(|n| spec(n).stdout(format!("own {n}"))).chain([spec(3).nodes(0)]);
    let mut jobs = h.client.submit_all(specs).await;
    assert_eq!(jobs.pop().unwrap().unwrap_err().field(), Some("nodes"));
    let jobs: Vec<_> = jobs.into_iter().map(Result::unwrap).collect();
    let after_one = h.submit(h.shell("cat 'own 0'").after(&jobs[0])).await;
    for (n, job) in jobs.iter().enumerate() {
        assert_eq!(job.id(), &jobs[0].id().whole().task(n as u32));
        assert_eq!(job.wait().await.unwrap().exit_code(), Some(n as i32));
        assert_eq!(job.logs(Log::Stdout).await.unwrap(), format!("it's\n#BSUB {n} {n} plain\n"));
    }
    assert!(after_one.wait().await.unwrap().is_success());
}
