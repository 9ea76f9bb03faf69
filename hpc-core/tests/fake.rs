//! What can be scripted on the fake, and what a mock does with a call that it does not expect.
//!
//! tests/lab/like_the_fake compares the fake with real Slurm.

use std::time::Duration;

use hpc_core::{
    Accepted, Error, JobRecord, Node, NodeGpus, Queue, StartFailure,
    backend::Listing,
    prelude::*,
    testing::{FakeCluster, MockScheduler, Run},
};
use tokio::time::{sleep, timeout};

const MINUTE: Duration = Duration::from_secs(60);

async fn run(cluster: &FakeCluster, spec: JobSpec) -> (Job, Outcome) {
    let job = Client::new(cluster.clone()).submit(spec).await.unwrap();
    let outcome = job.wait().await.unwrap();
    (job, outcome)
}

#[tokio::test(start_paused = true)]
async fn output_comes_line_by_line_and_each_packed_job_has_its_own() {
    let cluster = FakeCluster::new();
    cluster.script(|spec, _| {
        Some(Run::completes(10 * MINUTE).prints(format!("{}\nhalf\n", spec.args[0]).leak()))
    });
    let specs = ["a", "b"].map(|name| JobSpec::new("work").arg(name).stdout(format!("{name}.log")));
    let job = Client::new(cluster).submit_all(specs).await.remove(1).unwrap();
    sleep(2 * MINUTE).await;
    assert_eq!(job.logs(Log::Stdout).await.unwrap(), "b\n");
    job.wait().await.unwrap();
    assert_eq!(job.logs(Log::Stdout).await.unwrap(), "b\nhalf\n");
    assert!(!job.log_path(Log::Stdout).await.unwrap().exists());
}

#[tokio::test(start_paused = true)]
async fn logs_can_be_real_files_and_a_later_attempt_appends() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), FakeCluster::new().writing_logs());
    cluster.on(
        "work",
        [Run::preempted(MINUTE).prints("first\n"), Run::exits(1, MINUTE).prints_errors("second\n")],
    );
    let (job, _) = run(&cluster, JobSpec::new("work").workdir(folder.path()).stdout("logs/out")).await;
    assert_eq!(std::fs::read_to_string(folder.path().join("logs/out")).unwrap(), "first\nsecond\n");
    assert_eq!(job.why().await.unwrap().stderr_tail.unwrap(), "first\nsecond");
}

#[tokio::test(start_paused = true)]
async fn a_job_needs_the_memory_that_it_uses() {
    let cluster = FakeCluster::new();
    cluster.on("work", [Run::completes(MINUTE).uses_memory(Memory::gib(12))]);
    for (asked, state, peak) in [(8, JobState::OutOfMemory, 8), (16, JobState::Completed, 12)] {
        let (_, outcome) = run(&cluster, JobSpec::new("work").memory(Memory::gib(asked))).await;
        assert_eq!((outcome.state(), outcome.record().peak_memory), (state, Some(Memory::gib(peak))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_needs_the_gpu_memory_that_it_uses() {
    let nodes = ["t4", "h100"].map(|card| Node::new(card, 8).gpus(NodeGpus::new(card, 1)));
    let cluster = FakeCluster::with(nodes, []);
    cluster.on("work", [Run::completes(MINUTE).uses_gpu_memory(Memory::gib(40))]);
    let spec = JobSpec::new("work");
    for (spec, code, log) in [
        (spec.clone(), 1, "no GPU was found\n"),
        (
            spec.clone().gpus(GpuRequest::new(1).card("t4")),
            1,
            "out of GPU memory: 40G is needed, and the card has 16G\n",
        ),
        (spec.gpus(GpuRequest::new(1).memory(Memory::gib(40))), 0, ""),
    ] {
        let (job, outcome) = run(&cluster, spec).await;
        assert_eq!((outcome.exit_code(), &*job.logs(Log::Stderr).await.unwrap()), (Some(code), log));
    }
}

#[tokio::test(start_paused = true)]
async fn its_clock_can_be_read_and_a_queue_gives_its_limit() {
    let cluster =
        FakeCluster::with([Node::new("n1", 1)], [Queue::new("short").default_queue().max_time(30 * MINUTE)]);
    cluster.on("work", [Run::completes(Duration::MAX)]);
    let start = cluster.now() + 600 * MINUTE;
    let (_, outcome) = run(&cluster, JobSpec::new("work").start_time(start)).await;
    let record = outcome.record();
    assert_eq!(record.state, JobState::Timeout);
    assert_eq!([record.started, record.ended], [Some(start), Some(start + 30 * MINUTE)]);
}

#[tokio::test(start_paused = true)]
async fn a_folder_can_be_pretended() {
    let spec = JobSpec::new("work").workdir("/scratch/project/run").stdin("input");
    assert_eq!(run(&FakeCluster::new(), spec.clone()).await.1.start_failure(), Some(StartFailure::Workdir));
    assert!(run(&FakeCluster::new().pretend_folder("/scratch/project"), spec).await.1.is_success());
}

#[tokio::test(start_paused = true)]
async fn a_plain_fake_takes_any_native_option_and_is_no_other_fake() {
    let cluster = FakeCluster::new().named("west");
    let options = [Native::slurm("--mail-type=END"), Native::lsf("-M").value("4000")];
    let spec = options
        .iter()
        .cloned()
        .fold(JobSpec::new("work").gpus(GpuRequest::new(1).memory(Memory::gib(40))), JobSpec::native);
    let (job, outcome) = run(&cluster, spec).await;
    assert!(outcome.is_success());
    assert_eq!(cluster.spec(job.id()).unwrap().native, options);

    assert_eq!(job.reference().cluster(), "west");
    let namesake = Client::new(FakeCluster::new().named("west"));
    assert_eq!(namesake.attach(&job.reference()).await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn a_card_has_the_size_that_its_nodes_features_tell() {
    let cluster =
        FakeCluster::with([Node::new("n1", 8).features(["gpumem80g"]).gpus(NodeGpus::new("a100", 1))], []);
    cluster.on("work", [Run::completes(MINUTE).uses_gpu_memory(Memory::gib(60))]);
    assert!(
        run(&cluster, JobSpec::new("work").gpus(GpuRequest::new(1).memory(Memory::gib(70))))
            .await
            .1
            .is_success()
    );
}

#[tokio::test(start_paused = true)]
async fn a_script_that_panics_fails_the_wait() {
    let cluster = FakeCluster::new();
    cluster.script(|_, _| panic!("a fault of the test"));
    let job = Client::new(cluster).submit(JobSpec::new("work")).await.unwrap();
    assert_eq!(job.wait().await.unwrap_err().kind(), ErrorKind::Internal);
}

/// A mock on which a job vanishes from the queue and is found in history, unless one of those calls is left out.
fn mock_without(call: &str) -> MockScheduler {
    let mut mock = if call == "capabilities" { MockScheduler::new() } else { MockScheduler::cluster() };
    if call != "submit" {
        mock.expect_submit().returning(|_| Ok(Accepted::new(JobId::new(1))));
    }
    if call != "jobs" {
        mock.expect_jobs().returning(|_| Ok(Listing::default()));
    }
    if call != "history" {
        mock.expect_history()
            .returning(|_| Ok(Listing::new([JobRecord::new(JobId::new(1), JobState::Completed)])));
    }
    mock
}

/// Each way in which an engine may wait for a job's end.
async fn wait_by(way: &str, client: Client) -> Result<(), Option<Error>> {
    let mut all_events = client.events();
    let job = client.submit(JobSpec::new("work").stdout("/dev/null")).await?;
    let mut own_events = job.events();
    let events = match way {
        "wait" => return Ok(job.wait().await.map(drop)?),
        "logs" => return Ok(job.follow_logs(Log::Stdout).await?.next().await.map(drop)?),
        "its events" => &mut own_events,
        _ => &mut all_events,
    };
    let mut error = None;
    while let Some(event) = events.next().await {
        match event {
            Event::Ended(_) => return Ok(()),
            other => error = other.cause_of_wait().cloned().or(error),
        }
    }
    Err(error)
}

#[tokio::test(start_paused = true)]
async fn a_mock_with_a_missing_expectation_gives_an_error_and_no_hang() {
    for way in ["wait", "logs", "its events", "all events"] {
        wait_by(way, Client::new(mock_without(""))).await.unwrap();
        for call in ["capabilities", "submit", "jobs", "history"] {
            let result = timeout(30 * MINUTE, wait_by(way, Client::new(mock_without(call)))).await;
            let error =
                result.unwrap_or_else(|_| panic!("{way} hangs without {call}")).expect_err(call).expect(way);
            assert!(error.to_string().contains(&format!("MockScheduler::{call}")), "{way}: {error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_script_sees_each_jobs_key() {
    let cluster = FakeCluster::new();
    cluster.script(|spec, _| {
        (spec.key.as_deref() == Some("b")).then_some(Run::exits(3, Duration::from_secs(1)))
    });
    let client = Client::new(cluster.clone());
    for (job, code) in
        client.submit_all(["a", "b"].map(|key| JobSpec::new("fit").key(key))).await.into_iter().zip([0, 3])
    {
        assert_eq!(job.unwrap().wait().await.unwrap().exit_code(), Some(code));
    }
    let alone = client.submit(JobSpec::new("fit").key("c").array(Array::new(2))).await.unwrap();
    assert_eq!(cluster.spec(&alone.id().task(1)).unwrap().key.as_deref(), Some("c"));
}
