//! What the client promises, and how many calls that takes, on the fake cluster.

use std::time::Duration;

use hpc_core::{
    Action, JobRecord, Node, Queue,
    backend::Listing,
    prelude::*,
    testing::{Call, FakeCluster, Fault, MockScheduler, Run},
};
use tokio::time::{Instant, sleep, timeout};

const MINUTE: Duration = Duration::from_secs(60);

fn sweep(count: usize) -> impl Iterator<Item = JobSpec> {
    (0..count).map(|number| JobSpec::new("work").arg(number.to_string()))
}

fn count(cluster: &FakeCluster, calls: &[Call]) -> usize {
    cluster.calls().iter().filter(|call| calls.contains(call)).count()
}

async fn submit_all(client: &Client, specs: impl IntoIterator<Item = JobSpec>) -> Vec<Job> {
    client.submit_all(specs).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test(start_paused = true)]
async fn a_sweep_is_one_submission_and_one_cancel() {
    let cluster = FakeCluster::new();
    let client = Client::new(cluster.clone());
    let jobs = submit_all(&client, sweep(5000).map(|spec| spec.gpus(GpuRequest::new(1)))).await;
    assert_eq!(cluster.spec(jobs[4321].id()).unwrap().args, ["4321"]);
    assert!(client.cancel_all(&jobs).await.iter().all(Result::is_ok));
    assert_eq!(
        cluster.calls(),
        [Call::Capabilities, Call::Nodes, Call::Queues, Call::Submit, Call::Control(Action::Cancel, 5000)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_warm_inventory_costs_no_call() {
    let cluster = FakeCluster::new();
    let client = Client::new(cluster.clone());
    for gib in 1..50 {
        client.submit(JobSpec::new("work").gpus(GpuRequest::new(1).memory(Memory::gib(gib)))).await.unwrap();
    }
    assert_eq!(count(&cluster, &[Call::Nodes]), 1);
}

#[tokio::test(start_paused = true)]
async fn polls_keep_to_the_budget_however_many_jobs_end() {
    let cluster = FakeCluster::new();
    cluster.script(|spec, _| {
        Some(Run::completes(Duration::from_secs(spec.args[0].parse::<u64>().unwrap() * 7 % 900)))
    });
    let (start, client) = (Instant::now(), Client::new(cluster.clone()));
    for job in submit_all(&client, sweep(2000)).await {
        job.wait().await.unwrap();
    }
    assert!(count(&cluster, &[Call::States]) as u64 <= start.elapsed().as_secs() / 10 + 10);

    cluster.on("idle", [Run::completes(600 * MINUTE)]);
    let (job, before) = (client.submit(JobSpec::new("idle")).await.unwrap(), cluster.calls().len());
    job.wait().await.unwrap();
    assert!((600..=1200).contains(&(cluster.calls().len() - before)));
}

#[tokio::test(start_paused = true)]
async fn limits_that_cannot_be_read_are_learnt() {
    let cluster = FakeCluster::new().max_array_tasks(40).quota(100);
    let jobs = submit_all(&Client::new(cluster.clone()), sweep(150)).await;
    for (number, job) in jobs.iter().enumerate() {
        assert!(job.wait().await.unwrap().is_success());
        assert_eq!(cluster.spec(job.id()).unwrap().args, [number.to_string()]);
    }
    assert_eq!(cluster.all_jobs().len(), 150);
}

#[tokio::test(start_paused = true)]
async fn a_cap_and_a_rate_are_kept() {
    let cluster = FakeCluster::new();
    let client = Client::with_profile(
        cluster.clone(),
        "[limits]\nmax_queued = 10\nsubmits_per_second = 0.5".parse().unwrap(),
    );
    let watching = async {
        loop {
            assert!(cluster.all_jobs().iter().filter(|job| !job.state.is_final()).count() <= 10);
            sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        jobs = submit_all(&client, (0..25).map(|number| JobSpec::new(format!("program{number}")))) => assert_eq!(jobs.len(), 25),
        () = watching => {}
    }
    let times: Vec<_> = cluster.all_jobs().iter().map(|job| job.submitted.unwrap()).collect();
    assert!(times.windows(2).all(|pair| pair[0] + Duration::from_secs(2) <= pair[1]));
}

#[tokio::test(start_paused = true)]
async fn a_job_with_no_evidence_is_lost_and_never_a_success() {
    let cluster = FakeCluster::new().without_accounting().keeps_ended_jobs(Duration::ZERO);
    let client = Client::new(cluster);
    let (vanishes, cancelled) =
        (client.submit(JobSpec::new("a")).await.unwrap(), client.submit(JobSpec::new("b")).await.unwrap());
    cancelled.cancel().await.unwrap();
    assert_eq!(vanishes.wait().await.unwrap().state(), JobState::Lost);
    assert_eq!(cancelled.wait().await.unwrap().state(), JobState::Cancelled);
}

#[tokio::test(start_paused = true)]
async fn an_unsettled_submission_carries_what_finds_it() {
    let cluster = FakeCluster::new();
    let client = Client::new(cluster.clone());
    cluster.inject(Fault::AcceptedThenTimedOut);
    let (error, ()) = tokio::join!(client.submit(JobSpec::new("work")), async {
        sleep(Duration::from_secs(1)).await;
        cluster.inject(Fault::Outage(10 * MINUTE));
    });
    let error = error.unwrap_err();
    assert!(error.may_have_applied(), "{error}");
    sleep(10 * MINUTE).await;
    assert_eq!(client.find(error.tag().unwrap()).await.unwrap().unwrap().id(), &cluster.all_jobs()[0].id);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_submission_is_found_by_its_label() {
    let cluster = FakeCluster::new();
    let client = Client::with_profile(cluster.clone(), Profile::default().label("run-1"));
    cluster.inject(Fault::AcceptedThenTimedOut);
    assert!(timeout(Duration::from_secs(1), client.submit(JobSpec::new("work"))).await.is_err());
    drop(client);
    assert_eq!(Client::new(cluster).cancel_labelled("run-1").await.unwrap(), [JobId::new(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_reused_id_never_attaches_to_the_stranger() {
    let cluster = FakeCluster::new();
    cluster.on("work", [Run::exits(3, MINUTE)]);
    let reference = Client::new(cluster.clone()).submit(JobSpec::new("work")).await.unwrap().reference();
    cluster.inject(Fault::IdReuse(reference.id().clone()));
    sleep(8 * MINUTE).await;
    let job = Client::new(cluster.clone()).attach(&reference).await.unwrap();
    job.cancel().await.unwrap();
    assert_eq!((job.wait().await.unwrap().exit_code(), cluster.strangers_touched()), (Some(3), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_misses_no_end() {
    let client = Client::new(FakeCluster::new());
    let mut events = client.events();
    drop(submit_all(&client, sweep(600)).await);
    sleep(60 * MINUTE).await;
    for _ in 0..600 {
        assert!(matches!(events.next().await, Some(Event::Ended(outcome)) if outcome.is_success()));
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_queue_that_fits_is_used_and_several_are_listed() {
    let cluster = |queues: &[&str]| {
        let gpu_node =
            |queue: &&str| Node::new(*queue, 8).queue(*queue).gpus(hpc_core::NodeGpus::new("t4", 1));
        let nodes = queues.iter().map(gpu_node).chain([Node::new("plain", 8).queue("cpu")]);
        Client::new(FakeCluster::with(
            nodes,
            queues.iter().copied().map(Queue::new).chain([Queue::new("cpu").default_queue()]),
        ))
    };
    let spec = JobSpec::new("work").gpus(GpuRequest::new(1));
    assert!(cluster(&["gpu"]).submit(spec.clone()).await.unwrap().notes()[0].contains("queue \"gpu\""));
    assert_eq!(
        cluster(&["long", "short"]).submit(spec).await.unwrap_err().hint(),
        Some("name one of long, short")
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_shares_its_patience() {
    for gpus in [None, Some(GpuRequest::new(1))] {
        let (cluster, start) = (FakeCluster::new(), Instant::now());
        cluster.inject(Fault::Outage(600 * MINUTE));
        let specs = (0..500).map(|number| {
            gpus.clone().into_iter().fold(JobSpec::new(format!("program{number}")), JobSpec::gpus)
        });
        let results = Client::new(cluster).submit_all(specs).await;
        assert!(results.iter().all(|result| {
            result.as_ref().is_err_and(|error| error.is_temporary() && !error.may_have_applied())
        }));
        assert!(start.elapsed() < 7 * MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_of_0_is_not_waited_for_without_end() {
    let error = Client::new(FakeCluster::new().quota(0)).submit(JobSpec::new("work")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::QuotaFull && error.hint().unwrap().contains("account"));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_history_cannot_rule_out_is_not_sent_again() {
    let cluster = FakeCluster::new().without_comments().keeps_ended_jobs(Duration::ZERO);
    cluster.on("work", [Run::completes(Duration::from_secs(1))]);
    cluster.inject(Fault::AcceptedThenTimedOut);
    assert!(Client::new(cluster.clone()).submit(JobSpec::new("work")).await.unwrap_err().may_have_applied());
    assert_eq!(cluster.all_jobs().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_array_is_not_listed_as_one_of_its_own_tasks() {
    let array = JobId::new(7);
    let task = JobRecord::new(array.task(3), JobState::Completed);
    let history = Listing::new([JobRecord::new(array.clone(), JobState::Pending), task.clone()]);
    let mut mock = MockScheduler::cluster();
    mock.expect_jobs().returning(|_| Ok(Listing::default()));
    mock.expect_history().returning(move |_| Ok(history.clone()));
    let client = Client::new(mock);
    assert_eq!(client.status([array]).await.remove(0).unwrap(), [task]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_accounting_lists_is_not_taken_for_the_job() {
    let mut mock = MockScheduler::new();
    let mut rules = hpc_core::testing::rules();
    rules.lists_refusals = true;
    mock.expect_capabilities()
        .returning(move || Ok(hpc_core::backend::Capabilities::new(rules.clone(), "mock")));
    let (tags, sent) = std::sync::mpsc::channel();
    mock.expect_submit().once().returning(move |submission| {
        tags.send(submission.comment().unwrap().to_owned()).unwrap();
        Err(hpc_core::Error::new(ErrorKind::Timeout, "no reply").with_may_have_applied(true))
    });
    mock.expect_jobs().returning(|_| Ok(Listing::default()));
    let mut refusal = JobRecord::new(JobId::new(1), JobState::Failed);
    (refusal.submitted, refusal.ended) = (Some(std::time::UNIX_EPOCH), Some(std::time::UNIX_EPOCH));
    mock.expect_history().returning(move |_| {
        refusal.comment = refusal.comment.take().or_else(|| sent.try_recv().ok());
        Ok(Listing::new([refusal.clone()]))
    });
    mock.expect_submit().once().returning(|_| Ok(hpc_core::Accepted::new(JobId::new(2))));
    let client = Client::with_profile(mock, "keeps_state = false".parse().unwrap());
    assert_eq!(client.submit(JobSpec::new("work")).await.unwrap().id(), &JobId::new(2));
}
