//! What an engine builds on: streams, labels, history, attempts and shutdown, and that no wait is silent and endless.

use std::{error::Error as _, time::Duration};

use futures_util::{StreamExt, stream};
use hpc_core::{
    Accepted, Error,
    prelude::*,
    testing::{Call, FakeCluster, Fault, MockScheduler, Run},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

const MINUTE: Duration = Duration::from_secs(60);

fn work(number: usize) -> JobSpec {
    JobSpec::new("work").arg(number.to_string())
}

fn accepting_mock() -> MockScheduler {
    let mut mock = MockScheduler::cluster();
    mock.expect_submit().returning(|_| Ok(Accepted::new(JobId::new(1))));
    mock
}

#[tokio::test(start_paused = true)]
async fn a_stream_yields_jobs_before_it_ends_and_packs_what_is_ready() {
    let (cluster, (specs, mut unsent)) = (FakeCluster::new(), mpsc::unbounded_channel());
    let client = Client::new(cluster.clone());
    let mut accepted = client.submit_stream(stream::poll_fn(move |context| unsent.poll_recv(context)));
    for numbers in [0..500, 500..501] {
        for number in numbers.clone() {
            specs.send(work(number)).unwrap();
        }
        for number in numbers {
            let (place, job) = accepted.next().await.unwrap();
            assert_eq!((place, cluster.spec(job.unwrap().id()).unwrap().args), (number, work(number).args));
        }
    }
    drop(specs);
    assert!(accepted.next().await.is_none());
    assert_eq!(cluster.calls().iter().filter(|call| **call == Call::Submit).count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_stream_yields_the_first_jobs_while_the_rest_wait_for_room() {
    let (start, client) = (Instant::now(), Client::new(FakeCluster::new().quota(10)));
    let mut accepted = client.submit_stream(stream::iter((0..100).map(work)));
    accepted.next().await.unwrap().1.unwrap();
    assert!(start.elapsed() < MINUTE);
    assert_eq!(accepted.filter(|(_, job)| std::future::ready(job.is_ok())).count().await, 99);
}

#[tokio::test(start_paused = true)]
async fn each_job_has_its_own_label() {
    let client = Client::new(FakeCluster::new());
    let jobs = client.submit_all([work(0).label("a"), work(1).label("b"), work(2).label("a")]).await;
    assert_eq!(client.labelled("a").await.unwrap().len(), 2);
    client.cancel_labelled("a").await.unwrap();
    let mut states = Vec::new();
    for job in jobs {
        states.push(job.unwrap().wait().await.unwrap().state());
    }
    assert_eq!(states, [JobState::Cancelled, JobState::Completed, JobState::Cancelled]);
}

#[tokio::test(start_paused = true)]
async fn history_has_the_jobs_that_had_not_ended_by_a_time() {
    let client = Client::new(FakeCluster::new());
    let mut starts = Vec::new();
    for number in 0..3 {
        let outcome = client.submit(work(number)).await.unwrap().wait().await.unwrap();
        starts.extend(outcome.record().started);
        sleep(60 * MINUTE).await;
    }
    client.submit(work(3).hold(true)).await.unwrap();
    let records = client.history(starts[1]).await.unwrap();
    assert_eq!(records.iter().map(|record| record.id.number()).collect::<Vec<_>>(), [2, 3, 4]);

    let without = Client::new(FakeCluster::new().without_accounting());
    assert_eq!(without.history(starts[0]).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test(start_paused = true)]
async fn each_attempt_has_its_times_and_cause() {
    let cluster = FakeCluster::new();
    cluster.on("work", [Run::preempted(5 * MINUTE), Run::exits(3, 2 * MINUTE)]);
    let job = Client::new(cluster).submit(work(0)).await.unwrap();
    job.wait().await.unwrap();
    let mut attempts = Vec::new();
    for record in job.attempts().await.unwrap() {
        let time = record.ended.unwrap().duration_since(record.started.unwrap()).unwrap();
        attempts.push((record.attempt, record.state, time));
    }
    assert_eq!(attempts, [(0, JobState::Preempted, 5 * MINUTE), (1, JobState::Failed, 2 * MINUTE)]);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_ends_waits_and_streams_and_cancels_nothing() {
    let cluster = FakeCluster::new().quota(1);
    let client = Client::new(cluster.clone());
    let (events, job) = (client.events(), client.submit(work(0).hold(true)).await.unwrap());
    let (waited, unsent, _, ()) = tokio::join!(job.wait(), client.submit(work(1)), events.count(), async {
        sleep(MINUTE).await;
        client.shutdown().await;
    });
    assert_eq!([waited.unwrap_err().kind(), unsent.unwrap_err().kind()], [ErrorKind::ShutDown; 2]);

    let calls = cluster.calls();
    sleep(60 * MINUTE).await;
    assert_eq!(cluster.calls(), calls);
    assert_eq!(cluster.all_jobs().iter().map(|job| job.state).collect::<Vec<_>>(), [JobState::Held]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_told_and_a_shutdown_ends_the_wait_for_it() {
    for cancels in [true, false] {
        let (cluster, start) = (FakeCluster::new(), Instant::now());
        let client = Client::new(cluster.clone());
        let (job, mut events) = (client.submit(work(0)).await.unwrap(), client.events());
        cluster.inject(Fault::Outage(600 * MINUTE));
        let call =
            async { if cancels { job.cancel().await } else { client.submit(work(1)).await.map(drop) } };
        let (result, ()) = tokio::join!(call, async {
            while !matches!(events.next().await, Some(Event::WaitingForScheduler(_))) {}
            client.shutdown().await;
        });
        assert!(result.is_err() && start.elapsed() < MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_panics_in_a_poll_fails_the_wait() {
    let mut mock = accepting_mock();
    mock.expect_jobs().returning(|_| panic!("a fault of the backend"));
    let job = Client::new(mock).submit(work(0)).await.unwrap();
    assert_eq!(job.wait().await.unwrap_err().kind(), ErrorKind::Internal);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_panics_gives_an_error() {
    let specs = stream::iter(0..2).then(async |number| {
        sleep(MINUTE).await;
        assert_eq!(number, 0, "a fault of the engine");
        work(number)
    });
    let results: Vec<_> = Client::new(FakeCluster::new()).submit_stream(specs).collect().await;
    let kinds: Vec<_> = results.iter().map(|(_, job)| job.as_ref().err().map(Error::kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::Internal)]);
}

#[tokio::test(start_paused = true)]
async fn replies_that_never_parse_fail_the_wait() {
    let mut mock = accepting_mock();
    mock.expect_jobs().returning(|_| Err(Error::new(ErrorKind::Protocol, "the reply cannot be read")));
    let (start, job) = (Instant::now(), Client::new(mock).submit(work(0)).await.unwrap());
    assert_eq!(job.wait().await.unwrap_err().kind(), ErrorKind::Protocol);
    assert!(start.elapsed() < 10 * MINUTE && job.state() == JobState::Pending);
}

#[tokio::test(start_paused = true)]
async fn a_cap_that_held_jobs_fill_is_told_and_then_refused() {
    let client = Client::with_profile(FakeCluster::new(), "limits.max_queued = 2".parse().unwrap());
    let events = client.events();
    let results = client.submit_all((0..3).map(|number| work(number).hold(true))).await;
    assert!(results[1].is_ok() && results[2].as_ref().unwrap_err().hint().unwrap().contains("all held"));
    client.shutdown().await;
    assert!(events.any(async |event| matches!(event, Event::WaitingForRoom(_))).await);
}

#[tokio::test]
async fn an_error_keeps_its_source() {
    let error = Profile::load("/no/such/profile.toml").await.unwrap_err();
    let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::NotFound);
}
