//! What a scenario works with, on either cluster.

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use hpc_sdk::{Events, Result, prelude::*};
use hpc_slurm::testing::{FakeCluster, Fault, Run};
use tokio::time::sleep;

use crate::common::Place;

#[derive(Clone, Copy)]
pub(super) enum Cluster<'a> {
    Fake(&'a FakeCluster),
    Lab,
}

/// A program, as bash for Slurm and as a script for the fake.
pub(super) struct Program {
    traps: String,
    body: String,
    run: Run,
}

pub(super) fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

impl Program {
    pub(super) fn exits(code: i32, after: u64) -> Self {
        let body = format!("while ((SECONDS < {after})); do sleep 1; done 2>/dev/null; exit {code}");
        Self { traps: String::new(), body, run: Run::exits(code, seconds(after)) }
    }

    /// Long enough to be seen running.
    pub(super) fn brief(code: i32) -> Self {
        Self::exits(code, 20)
    }

    pub(super) fn endless() -> Self {
        Self::exits(0, 3600)
    }

    pub(super) fn exits_on(self, signal: Signal, code: i32) -> Self {
        let traps = format!("{}trap 'exit {code}' {signal}; ", self.traps);
        Self { traps, run: self.run.exits_on(signal, code, Duration::ZERO), ..self }
    }

    pub(super) fn ignores(self, signal: Signal) -> Self {
        Self { traps: format!("{}trap '' {signal}; ", self.traps), run: self.run.ignores(signal), ..self }
    }

    pub(super) fn prints(self, out: &'static str, errors: &'static str) -> Self {
        let body = format!("printf '{out}'; printf '{errors}' >&2; {}", self.body);
        Self { body, run: self.run.prints(out).prints_errors(errors), ..self }
    }
}

pub(super) fn profile(place: &Place) -> Profile {
    let mut profile = Profile::default().state_folder(place.path("state"));
    profile.limits.poll_interval = seconds(2);
    profile
}

pub(super) struct World<'a> {
    name: &'static str,
    place: &'a Place,
    cluster: Cluster<'a>,
    pub(super) client: Client,
    programs: Cell<u32>,
    told: RefCell<Vec<String>>,
}

/// A job, with its events from the moment that it was queued.
pub(super) struct Watched {
    pub(super) job: Job,
    events: Events,
}

impl<'a> World<'a> {
    pub(super) fn new(name: &'static str, place: &'a Place, cluster: Cluster<'a>, client: Client) -> Self {
        std::fs::create_dir(place.path(name)).unwrap();
        Self { name, place, cluster, client, programs: Cell::new(0), told: RefCell::default() }
    }

    pub(super) fn tell(&self, what: impl ToString) {
        self.told.borrow_mut().push(what.to_string());
    }

    pub(super) fn tell_result<T>(&self, result: Result<T>) {
        match result {
            Ok(_) => self.tell("ok"),
            Err(error) => {
                self.tell(format!("{:?} {}", error.kind(), error.field().unwrap_or_default()).trim_end())
            }
        }
    }

    pub(super) fn told(&self) -> String {
        self.told.borrow().join("; ")
    }

    pub(super) fn path(&self, file: &str) -> PathBuf {
        self.place.path(self.name).join(file)
    }

    pub(super) fn now(&self) -> SystemTime {
        match self.cluster {
            Cluster::Fake(fake) => fake.now(),
            Cluster::Lab => SystemTime::now(),
        }
    }

    pub(super) fn spec(&self, program: Program) -> JobSpec {
        let name = format!("{}-{}", self.name, self.programs.replace(self.programs.get() + 1));
        if let Cluster::Fake(fake) = self.cluster {
            fake.on(&name, [program.run]);
        }
        let line = format!("{}touch ready-$HPC_JOB_ID; {}", program.traps, program.body);
        JobSpec::shell(line).name(name).workdir(self.path(""))
    }

    /// Queues a job on hold and releases it, so that no event comes before there is a reader.
    pub(super) async fn submit(&self, spec: JobSpec) -> Watched {
        let stays_held = spec.hold;
        let job = self.client.submit(spec.hold(true)).await.unwrap();
        let events = job.events();
        if !stays_held {
            job.release().await.unwrap();
        }
        Watched { job, events }
    }

    /// Submits a job, and tells its events until its program runs.
    pub(super) async fn start(&self, spec: JobSpec) -> Watched {
        let mut watched = self.submit(spec).await;
        self.follow(&mut watched, |state, _| state == JobState::Running).await;
        self.until_ready(&watched.job).await;
        watched
    }

    /// Waits until a program has set its traps.
    pub(super) async fn until_ready(&self, job: &Job) {
        while matches!(self.cluster, Cluster::Lab) && !self.path(&format!("ready-{}", job.id())).exists() {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Tells a job's events until one passes a test, or the job has ended.
    ///
    /// A reader may skip a state that passes quickly, so the wait of a first attempt is not told.
    pub(super) async fn follow(&self, watched: &mut Watched, is_last: impl Fn(JobState, u32) -> bool) {
        while let Some(event) = watched.events.next().await {
            match event {
                Event::Changed(record) => {
                    match (record.state, record.attempt) {
                        (JobState::Held | JobState::Pending, 0) => {}
                        (state, 0) => self.tell(state),
                        (state, attempt) => self.tell(format!("{state} #{attempt}")),
                    }
                    if is_last(record.state, record.attempt) {
                        return;
                    }
                }
                Event::Ended(outcome) => return self.tell_end(&outcome),
                other => self.tell(format!("{other:?}")),
            }
        }
    }

    pub(super) async fn finish(&self, mut watched: Watched) -> Job {
        self.follow(&mut watched, |_, _| false).await;
        watched.job
    }

    pub(super) async fn run(&self, spec: JobSpec) -> Job {
        self.finish(self.submit(spec).await).await
    }

    pub(super) fn tell_end(&self, outcome: &Outcome) {
        let mut text = outcome.state().to_string();
        text.extend(outcome.start_failure().map(|failure| format!(" at {failure:?}")));
        text.extend(outcome.exit_code().map(|code| format!(" code {code}")));
        text.extend(outcome.signal().map(|signal| format!(" signal {signal}")));
        self.tell(text);
    }

    pub(super) async fn tell_why(&self, job: &Job) {
        let mut why = job.why().await.unwrap();
        // Slurm gives a waiting job its reason when it next schedules.
        while why.record.state == JobState::Pending && why.record.reason.is_none() {
            sleep(seconds(1)).await;
            why = job.why().await.unwrap();
        }
        self.tell(format!("{} for {:?}", why.record.state, why.cause));
    }

    pub(super) fn fail_node(&self, node: &str) {
        match self.cluster {
            Cluster::Fake(fake) => fake.inject(Fault::NodeFailure(node.into(), seconds(3600))),
            Cluster::Lab => {
                _ = self.place.out(&format!("scontrol update NodeName={node} State=DOWN Reason=test"))
            }
        }
    }
}
