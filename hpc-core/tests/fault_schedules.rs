//! Seeded storms of faults on the fake cluster, against the promises of docs/guarantees.md.
//!
//! `HPC_SEED=N cargo test --test fault_schedules` replays one, and `HPC_STORMS=N` runs so many in place of 1,000.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures_util::future::{join_all, try_join_all};
use hpc_core::{
    Accepted, Error, JobRecord, Node, Preview, Queue, Submission,
    backend::{Capabilities, Control, JobQuery, Listing, async_trait},
    prelude::*,
    testing::{self, Call, FakeCluster, Fault, Run},
};
use tokio::{
    sync::Notify,
    task::yield_now,
    time::{sleep, timeout},
};

const JOBS: usize = 8;
const HOUR: Duration = Duration::from_secs(3600);
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Folder {
    /// The nodes reach it, and the whole promise holds.
    Shared,
    Unseen,
    Unwritable,
    /// It is deleted after this many seconds.
    Deleted(u64),
    None,
}

/// Where a client dies: so many steps after so many of its scheduler's calls have begun or ended.
#[derive(Clone, Copy, Debug)]
struct Death {
    calls: i64,
    steps: u32,
}

#[derive(Debug)]
struct Weather {
    folder: Folder,
    has_keys: bool,
    /// Each client's deaths. Several clients submit the same keys at once.
    clients: Vec<Vec<Death>>,
    has_accounting: bool,
    keeps_ended_jobs: u64,
    /// How many seconds the clients' clock is ahead of the scheduler's.
    clock_error: i64,
}

impl Weather {
    fn of(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed ^ 0x5707);
        let others = [Folder::Unseen, Folder::Unwritable, Folder::Deleted(random.u64(0..90)), Folder::None];
        let folder = others.get(random.usize(0..10)).copied().unwrap_or(Folder::Shared);
        let outlives_clients = matches!(folder, Folder::Shared | Folder::Unseen);
        let has_keys = folder != Folder::Unwritable && random.u8(0..3) > 0;
        let mut clients =
            vec![Vec::new(); if has_keys && outlives_clients { random.usize(1..=2) } else { 1 }];
        for deaths in &mut clients {
            for _ in 0..if outlives_clients { random.u8(0..3) } else { 0 } {
                let latest = [8, 40][random.usize(0..2)];
                deaths.push(Death { calls: random.i64(1..latest), steps: random.u32(0..20) });
            }
        }
        Self {
            folder,
            has_keys,
            clients,
            has_accounting: folder != Folder::Shared || random.u8(0..4) > 0,
            // Some sites forget an ended job almost at once.
            keeps_ended_jobs: [5, 300][random.usize(0..2)],
            clock_error: [0, 0, 300, 45 * 86_400, -45 * 86_400][random.usize(0..5)],
        }
    }
}

/// The fake as one client reaches it, with the scheduler's clock set wrong and the calls counted down.
struct Line {
    cluster: FakeCluster,
    clock_error: i64,
    calls_left: AtomicI64,
    no_calls_left: Notify,
}

impl Line {
    async fn counted<T>(&self, call: impl Future<Output = T>) -> T {
        let count = async || {
            if self.calls_left.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.no_calls_left.notify_one();
            }
            yield_now().await;
        };
        count().await;
        let answer = call.await;
        count().await;
        answer
    }

    fn on_schedulers_clock(&self, mut listing: Listing, since: Option<SystemTime>) -> Listing {
        let error = Duration::from_secs(self.clock_error.unsigned_abs());
        for record in &mut listing.records {
            for time in [&mut record.submitted, &mut record.started, &mut record.ended].into_iter().flatten()
            {
                *time = if self.clock_error > 0 { *time - error } else { *time + error };
            }
        }
        listing.records.retain(|record| record.ended.is_none() || record.ended >= since);
        listing
    }
}

#[async_trait]
impl Scheduler for Line {
    async fn capabilities(&self) -> hpc_core::Result<Capabilities> {
        self.counted(self.cluster.capabilities()).await
    }
    async fn preview(&self, submission: &Submission) -> hpc_core::Result<Preview> {
        self.cluster.preview(submission).await
    }
    async fn submit(&self, submission: &Submission) -> hpc_core::Result<Accepted> {
        self.counted(self.cluster.submit(submission)).await
    }
    async fn jobs(&self, query: &JobQuery) -> hpc_core::Result<Listing> {
        Ok(self.on_schedulers_clock(self.counted(self.cluster.jobs(query)).await?, None))
    }
    async fn history(&self, query: &JobQuery) -> hpc_core::Result<Listing> {
        Ok(self.on_schedulers_clock(self.counted(self.cluster.history(query)).await?, query.since))
    }
    async fn control(&self, request: &Control) -> hpc_core::Result<Vec<hpc_core::Result<()>>> {
        self.counted(self.cluster.control(request)).await
    }
    async fn nodes(&self) -> hpc_core::Result<Vec<Node>> {
        self.cluster.nodes().await
    }
    async fn queues(&self) -> hpc_core::Result<Vec<Queue>> {
        self.cluster.queues().await
    }
}

struct Storm {
    weather: Weather,
    cluster: FakeCluster,
    profile: Profile,
    /// How often each program has been started as a new job.
    runs: Arc<Mutex<BTreeMap<usize, usize>>>,
}

fn number(spec: &JobSpec) -> usize {
    spec.args[0].parse().unwrap()
}

type Checked<T = ()> = Result<T, String>;

fn check(holds: bool, otherwise: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Storm {
    fn new(seed: u64, weather: Weather, state: &Path) -> Self {
        let mut cluster = FakeCluster::new().keeps_ended_jobs(Duration::from_secs(weather.keeps_ended_jobs));
        if !weather.has_accounting {
            cluster = cluster.without_accounting();
        }
        // A storm can outlast the usual patience, and a submission then fails although nothing is wrong with it.
        let mut profile: Profile = "label = \"storm\"\n[limits]\npatience = \"1h\"".parse().unwrap();
        profile.state_folder = (weather.folder != Folder::None).then(|| state.join("hpc"));
        match weather.folder {
            Folder::Unseen => cluster = cluster.without_shared_files(),
            Folder::Unwritable => std::fs::write(state.join("hpc"), "").unwrap(),
            Folder::Deleted(after) => {
                let folder = state.join("hpc");
                tokio::spawn(async move {
                    sleep(Duration::from_secs(after)).await;
                    let _ = std::fs::remove_dir_all(folder);
                });
            }
            Folder::Shared | Folder::None => {}
        }
        let runs = Arc::<Mutex<BTreeMap<usize, usize>>>::default();
        let counted = runs.clone();
        cluster.script(move |spec, attempt| {
            *counted.lock().unwrap().entry(number(spec)).or_default() += usize::from(attempt == 0);
            Some(Run::exits((number(spec) % 3) as i32, Duration::from_secs(2 + 35 * number(spec) as u64)))
        });
        Self { weather, cluster: cluster.random_faults(seed, 0.25), profile, runs }
    }

    fn spec(&self, number: usize) -> JobSpec {
        // Only accounting tells a preemption that is not followed by a requeue from a cancel.
        let spec = JobSpec::new("work")
            .arg(number.to_string())
            .requeue(number % 4 != 1 || !self.weather.has_accounting);
        if self.weather.has_keys { spec.key(format!("step-{number}")) } else { spec }
    }

    fn client(&self, calls_left: i64) -> (Client, Arc<Line>) {
        let (cluster, clock_error) = (self.cluster.clone(), self.weather.clock_error);
        let line = Arc::new(Line {
            cluster,
            clock_error,
            calls_left: calls_left.into(),
            no_calls_left: Notify::new(),
        });
        (Client::shared(line.clone(), self.profile.clone()), line)
    }

    /// Submits a spec again for as long as its error says that this is safe and may help.
    async fn persist(
        &self,
        client: &Client,
        number: usize,
        mut result: Result<Job, Error>,
    ) -> Result<Job, Error> {
        while result.as_ref().is_err_and(|error| error.is_temporary() && !error.may_have_applied()) {
            result = client.submit(self.spec(number)).await;
        }
        result
    }

    /// What an engine does: submits, cancels the last job after a while, and waits. It gives each program's job.
    async fn engine(&self, client: &Client) -> Checked<Vec<Option<JobId>>> {
        let (mut results, singles) = tokio::join!(
            client.submit_all((0..JOBS / 2).map(|number| self.spec(number))),
            join_all((JOBS / 2..JOBS).map(|number| client.submit(self.spec(number))))
        );
        results.extend(singles);
        let results = join_all(
            results.into_iter().enumerate().map(|(number, result)| self.persist(client, number, result)),
        )
        .await;
        let mut jobs = Vec::new();
        for result in results {
            // With no accounting, and before any job has shown that it reaches the folder, doubt can be an error.
            let may_stay_in_doubt = !self.weather.has_accounting;
            jobs.push(match result {
                Err(error) if error.may_have_applied() && may_stay_in_doubt => None,
                result => Some(result.map_err(|error| error.to_string())?),
            });
        }
        sleep(Duration::from_secs(200)).await;
        if let Some(last) = &jobs[JOBS - 1] {
            last.cancel().await.map_err(|error| error.to_string())?;
        }
        for (place, job) in jobs.iter().enumerate() {
            let Some(job) = job else { continue };
            check(self.number_of(job.id()) == Some(place), || {
                format!("program {place} was given job {}", job.id())
            })?;
            self.check_outcome(job).await?;
        }
        Ok(jobs.iter().map(|job| Some(job.as_ref()?.id().clone())).collect())
    }

    fn number_of(&self, id: &JobId) -> Option<usize> {
        self.cluster.spec(id).as_ref().map(number)
    }

    async fn check_outcome(&self, job: &Job) -> Checked {
        let outcome = job.wait().await.map_err(|error| error.to_string())?;
        let truth = self.cluster.all_jobs().into_iter().find(|record| record.id == *job.id());
        let is_true =
            |real: &JobRecord| (real.state, real.exit_code) == (outcome.state(), outcome.exit_code());
        check(truth.as_ref().is_some_and(is_true), || {
            format!("job {} was reported as {outcome}, and is {truth:?}", job.id())
        })?;
        let own_code = self.number_of(job.id()).map(|number| (number % 3) as i32);
        check(outcome.exit_code().is_none() || outcome.exit_code() == own_code, || {
            format!("job {} never ran its program", job.id())
        })
    }

    /// Runs the engine, again after each death. Without keys it cannot be run again, and gives nothing.
    async fn lives(&self, deaths: &[Death]) -> Checked<Option<Vec<Option<JobId>>>> {
        for death in deaths {
            let (client, line) = self.client(death.calls);
            let dying = async {
                line.no_calls_left.notified().await;
                for _ in 0..death.steps {
                    yield_now().await;
                }
                testing::kill(&client);
            };
            tokio::select! {
                biased;
                () = dying => if !self.weather.has_keys { return Ok(None) },
                jobs = self.engine(&client) => return jobs.map(Some),
            }
        }
        self.engine(&self.client(0).0).await.map(Some)
    }

    /// What went wrong, if anything did.
    async fn blow(&self) -> Checked {
        let all = try_join_all(self.weather.clients.iter().map(|deaths| self.lives(deaths))).await?;
        sleep(HOUR).await;
        let runs = self.runs.lock().unwrap().clone();
        for number in 0..JOBS {
            let ids: BTreeSet<&JobId> =
                all.iter().flatten().filter_map(|jobs| jobs[number].as_ref()).collect();
            check(ids.len() <= 1, || format!("one key gave the jobs {ids:?}"))?;
            let was_due = !ids.is_empty() && number != JOBS - 1;
            check(!was_due || runs.contains_key(&number), || format!("program {number} never ran"))?;
        }

        let duplicates = runs.values().max().map_or(0, |most| most.saturating_sub(1));
        let is_late = |fault: &&Fault| matches!(fault, Fault::LandsLate(delay) if *delay >= MESSAGE_TIMEOUT);
        let most_duplicates = match self.weather.folder {
            Folder::Shared => 0,
            // With no fence, the promise is only for requests that the scheduler queues within a message timeout.
            _ => self.cluster.faults().iter().filter(is_late).count(),
        };
        check(duplicates <= most_duplicates, || format!("a duplicate ran: {runs:?}"))?;
        check(self.cluster.strangers_touched().is_empty(), || "someone else's job was cancelled".into())?;
        if self.weather.folder == Folder::Shared { self.check_label(&runs).await } else { Ok(()) }
    }

    /// Whatever died, the label finds one job for each program that ran, with its true outcome.
    async fn check_label(&self, runs: &BTreeMap<usize, usize>) -> Checked {
        let (client, _) = self.client(0);
        let jobs = loop {
            match client.labelled("storm").await {
                Err(error) if error.is_temporary() => {}
                jobs => break jobs.map_err(|error| error.to_string())?,
            }
        };
        for job in &jobs {
            self.check_outcome(job).await?;
        }
        let mut found: Vec<usize> = jobs.iter().filter_map(|job| self.number_of(job.id())).collect();
        found.sort_unstable();
        found.retain(|number| *number != JOBS - 1 || runs.contains_key(number));
        check(found.iter().eq(runs.keys()), || format!("the label has programs {found:?}, and {runs:?} ran"))
    }
}

fn run(
    seed: u64,
    weather: Weather,
    change: fn(FakeCluster) -> FakeCluster,
) -> (Checked, Vec<Fault>, Vec<Call>) {
    let state = tempfile::tempdir().unwrap();
    let storm = async {
        let mut storm = Storm::new(seed, weather, state.path());
        storm.cluster = change(storm.cluster);
        let result = timeout(24 * HOUR, storm.blow()).await.unwrap_or_else(|_| Err("it never ended".into()));
        (result, storm.cluster.faults(), storm.cluster.calls())
    };
    testing::replay(storm).unwrap()
}

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|number| number.parse().unwrap())
}

#[test]
fn no_storm_loses_doubles_or_misreports_a_job() {
    let seeds =
        number_in("HPC_SEED").map_or(0..number_in("HPC_STORMS").unwrap_or(1000), |seed| seed..seed + 1);
    let (mut kinds, mut folders, mut failures) = (HashSet::new(), HashSet::new(), Vec::new());
    for seed in seeds.clone() {
        let (result, faults, _) = run(seed, Weather::of(seed), |cluster| cluster);
        kinds.extend(faults.iter().map(std::mem::discriminant));
        folders.insert(std::mem::discriminant(&Weather::of(seed).folder));
        if let Err(failure) = result {
            failures.push(format!("seed {seed}, {:?}: {failure}", Weather::of(seed)));
        }
    }
    assert!(
        failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(12)].join("\n")
    );
    assert!(seeds.count() == 1 || (kinds.len(), folders.len()) == (10, 5), "some kind of fault never came");
}

/// Jobs that still ran made history look complete, although a clock that was far ahead had hidden those that had ended.
#[test]
fn storms_that_once_doubled_a_job_do_not() {
    for seed in [1797, 5526, 9146] {
        assert_eq!(run(seed, Weather::of(seed), |cluster| cluster).0, Ok(()), "seed {seed}");
    }
}

#[test]
fn a_seed_replays() {
    for seed in 0..30 {
        let [first, again] = [(); 2].map(|()| run(seed, Weather::of(seed), |cluster| cluster));
        assert_eq!((first.1, first.2), (again.1, again.2), "seed {seed}");
    }
}

#[test]
fn the_storms_notice_a_fence_that_stops_nothing() {
    let has_duplicate = |seed| {
        let weather = Weather { folder: Folder::Shared, has_accounting: true, ..Weather::of(seed) };
        run(seed, weather, FakeCluster::without_shared_files)
            .0
            .is_err_and(|failure| failure.contains("duplicate"))
    };
    assert!((0..300).any(has_duplicate));
}
