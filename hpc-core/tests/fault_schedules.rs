//! Seeded storms of faults on the fake cluster. `HPC_SEED=N cargo test --test fault_schedules` replays one.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use hpc_core::{
    JobRecord,
    prelude::*,
    testing::{Call, FakeCluster, Fault, Run},
};

const JOBS: usize = 12;

fn number(spec: &JobSpec) -> usize {
    spec.args[0].parse().unwrap()
}

/// What went wrong, if anything did.
async fn storm(cluster: &FakeCluster) -> Result<(), String> {
    cluster.script(|spec, _| {
        Some(Run::exits((number(spec) % 3) as i32, Duration::from_secs(20 + 40 * number(spec) as u64)))
    });
    // A storm can outlast the usual patience, and a submission then fails although nothing is wrong with it.
    let client = Client::with_profile(cluster.clone(), "[limits]\npatience = \"1h\"".parse().unwrap());
    let spec = |number: usize| JobSpec::new("work").arg(number.to_string()).requeue(number % 4 != 1);
    let (mut jobs, singles) = tokio::join!(
        client.submit_all((0..JOBS / 2).map(spec)),
        join_all((JOBS / 2..JOBS).map(|number| client.submit(spec(number))))
    );
    jobs.extend(singles);
    let jobs = jobs.into_iter().collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
    tokio::time::sleep(Duration::from_secs(200)).await;
    jobs[JOBS - 1].cancel().await.map_err(|error| error.to_string())?;
    let outcomes = join_all(jobs.iter().map(Job::wait)).await;
    tokio::time::sleep(Duration::from_secs(3600)).await;

    let truth = cluster.all_jobs();
    for (place, outcome) in outcomes.into_iter().enumerate() {
        let outcome = outcome.map_err(|error| error.to_string())?;
        let real =
            truth.iter().find(|record| record.id == *outcome.id()).ok_or("a job that does not exist")?;
        if (real.state, real.exit_code, number(&cluster.spec(&real.id).unwrap()))
            != (outcome.state(), outcome.exit_code(), place)
        {
            return Err(format!("job {place} was reported as {outcome}, and is {real:?}"));
        }
    }
    // The stated limit: a twin that lands after both looks, and is over before the next is answered, has run.
    let faults = cluster.faults();
    let was_too_late =
        faults.iter().any(|fault| matches!(fault, Fault::LandsLate(delay) if delay.as_secs() >= 20));
    let outages =
        faults.iter().map(|fault| if let Fault::Outage(time) = fault { *time } else { Duration::ZERO });
    let blind = Duration::from_secs(20) + outages.sum();
    let is_excused = |record: &JobRecord| {
        was_too_late && record.ended.is_some_and(|end| end <= record.submitted.unwrap() + blind)
    };
    let is_stray = |record: &&JobRecord| {
        jobs.iter().all(|job| *job.id() != record.id)
            && record.state != JobState::Cancelled
            && !is_excused(record)
    };
    let twins = truth.iter().filter(|record| {
        jobs.iter().all(|job| *job.id() != record.id) && record.state != JobState::Cancelled
    });
    twins.take(1).for_each(|twin| println!("job {} is a twin that was not cancelled", twin.id));
    match truth.iter().find(is_stray) {
        Some(stray) => Err(format!("a duplicate or an orphan: {stray:?}")),
        None if cluster.strangers_touched().is_empty() => Ok(()),
        None => Err("someone else's job was cancelled".into()),
    }
}

fn run(cluster: impl FnOnce() -> FakeCluster) -> (Result<(), String>, Vec<Fault>, Vec<Call>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let cluster = cluster();
        (storm(&cluster).await, cluster.faults(), cluster.calls())
    })
}

fn stormy(seed: u64) -> FakeCluster {
    // Some sites forget an ended job almost at once.
    FakeCluster::new()
        .keeps_ended_jobs(Duration::from_secs([5, 300][seed as usize % 2]))
        .random_faults(seed, 0.25)
}

#[test]
fn no_schedule_loses_doubles_or_misreports_a_job() {
    let seeds =
        std::env::var("HPC_SEED").map_or(0..=999, |seed| seed.parse().map(|seed| seed..=seed).unwrap());
    let (mut kinds, mut failures) = (HashSet::new(), Vec::new());
    for seed in seeds.clone() {
        let (result, faults, _) = run(|| stormy(seed));
        kinds.extend(faults.iter().map(std::mem::discriminant));
        failures.extend(result.err().map(|failure| format!("seed {seed}: {failure}")));
    }
    assert!(
        failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(8)].join("\n")
    );
    assert!(seeds.count() == 1 || kinds.len() == 10, "only {} kinds of fault fired", kinds.len());
}

#[test]
fn a_seed_replays() {
    for seed in 0..20 {
        let (first, again) = (run(|| stormy(seed)), run(|| stormy(seed)));
        assert_eq!((first.1, first.2), (again.1, again.2), "seed {seed}");
    }
}

#[test]
fn without_tags_to_look_up_the_same_schedules_double_jobs() {
    assert!((0..100).any(|seed| {
        run(|| stormy(seed).without_comments()).0.is_err_and(|failure| failure.contains("duplicate"))
    }));
}
