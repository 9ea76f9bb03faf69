//! The jobs that work for one group. Keys make sure that each is submitted once, however many processes try.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use futures_util::stream;
use tokio::time::{Instant, timeout_at};

use super::{
    group::{Needs, names_in},
    in_folder,
    journal::{WorkerName, WorkerRun},
    progress::GivenEnd,
    settings::Settings,
};
use crate::{
    Client, Error, ErrorKind, Job, JobSpec, JobState, Mount, Result, Signal, StartFailure, backend::Feature,
};

/// What `worker.sh` exits with when it cannot see its folder.
const UNREACHABLE: i32 = 78;
/// A worker's job is run again at its time limit, for as long as there is work.
const ATTEMPTS: u32 = 10_000;
/// So many workers for each place may fail in a row, with no task started, before the tasks fail too.
const MOST_FAILURES: u32 = 3;
/// Tasks are not kept waiting for longer while a quota has no room for more workers.
const SUBMITTING_FOR: Duration = Duration::from_secs(3);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

pub(super) struct Workers {
    cluster: Client,
    folder: PathBuf,
    pub(super) settings: Settings,
    jobs: BTreeMap<WorkerName, Job>,
    /// The latest generation in each place.
    latest: BTreeMap<u32, u32>,
    /// How many have failed since the journals last had this many entries.
    failures: (u32, u64),
    not_before: Instant,
}

/// Whether the caller is adding tasks, and so must hear of a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    Submission,
    Poll,
    /// A poll by a client that sends no workers.
    Reading,
}

/// Why a group's tasks cannot run.
pub(super) enum Obstacle {
    /// Workers cannot be had, or cannot start. The tasks end in this way.
    Lasting(GivenEnd),
    /// Only a process with the submitter's environment can send more. These variables differ here.
    WrongProcess(Vec<String>),
    /// None is left, and this client sends none.
    NoWorker,
}

impl Workers {
    pub(super) fn new(cluster: Client, folder: PathBuf, settings: Settings) -> Self {
        let (jobs, latest) = Default::default();
        Self { cluster, folder, settings, jobs, latest, failures: (0, 0), not_before: Instant::now() }
    }

    fn key(&self, name: WorkerName) -> String {
        format!("pool-worker:{}:{name}", self.folder.display())
    }

    /// Finds the jobs of the latest workers and of those that hold tasks, whichever process has sent them.
    pub(super) async fn look_up(&mut self, needs: &Needs) -> Result<()> {
        let folder = self.folder.join("workers");
        for name in
            in_folder(move || names_in(&folder)).await?.iter().filter_map(|name| WorkerName::parse(name))
        {
            let latest = self.latest.entry(name.place).or_default();
            *latest = name.generation.max(*latest);
        }
        let mut wanted: Vec<WorkerName> =
            self.latest_names().chain(needs.holders.iter().map(|run| run.worker)).collect();
        self.jobs.retain(|name, _| wanted.contains(name));
        wanted.retain(|name| !self.jobs.contains_key(name));
        if wanted.is_empty() || Instant::now() < self.not_before {
            return Ok(());
        }
        let keys: Vec<String> = wanted.iter().map(|name| self.key(*name)).collect();
        for (name, job) in wanted.into_iter().zip(self.cluster.jobs_for_keys(keys).await) {
            self.jobs.extend(job?.map(|job| (name, job)));
        }
        Ok(())
    }

    fn latest_names(&self) -> impl Iterator<Item = WorkerName> {
        self.latest.iter().map(|(place, generation)| WorkerName { place: *place, generation: *generation })
    }

    /// Those that hold tasks and have ended, with what becomes of a task that may not run again.
    pub(super) fn dead(&self, needs: &Needs) -> BTreeMap<WorkerRun, GivenEnd> {
        let mut dead = BTreeMap::new();
        for run in &needs.holders {
            let Some(record) = self.jobs.get(&run.worker).map(Job::record) else { continue };
            let mut end = GivenEnd::lost_its_worker();
            if record.attempt <= run.attempt && record.state.is_final() {
                end.reason = Some(format!("its worker, job {}, ended as {}", record.id, record.state));
                if !matches!(record.state, JobState::Completed | JobState::Lost | JobState::Cancelled) {
                    (end.state, end.code) =
                        (record.state, record.exit_code.or(record.signal.map(|signal| signal + 128)));
                }
            }
            if record.attempt > run.attempt || record.state.is_final() {
                dead.insert(*run, end);
            }
        }
        dead
    }

    /// The workers that have yet to start.
    pub(super) fn waiting(&self) -> Vec<(WorkerName, Job)> {
        let waiting =
            self.jobs.iter().filter(|(_, job)| matches!(job.state(), JobState::Pending | JobState::Held));
        waiting.map(|(name, job)| (*name, job.clone())).collect()
    }

    /// Fills the places that the group needs, and says if its tasks cannot run.
    pub(super) async fn fill(&mut self, needs: &Needs, occasion: Occasion) -> Result<Option<Obstacle>> {
        if occasion == Occasion::Submission || self.failures.1 != needs.entries {
            self.failures = (0, needs.entries);
        }
        let (mut missing, mut failure, mut has_any) = (Vec::new(), None, false);
        for place in 0..needs.workers {
            let name = WorkerName { place, generation: self.latest.get(&place).copied().unwrap_or(0) };
            let next = WorkerName { generation: name.generation.saturating_add(1), ..name };
            match self.jobs.get(&name) {
                None => missing.push(name),
                Some(job)
                    if occasion != Occasion::Submission
                        && let Some(end) = self.failure_of(job, needs) =>
                {
                    failure = Some(end)
                }
                Some(job) if job.state().is_final() || needs.left.contains(&name) => missing.push(next),
                Some(_) => has_any = true,
            }
        }
        if missing.is_empty() {
            return Ok(failure.filter(|_| !has_any && needs.holders.is_empty()).map(Obstacle::Lasting));
        }
        if occasion == Occasion::Reading {
            return Ok((!has_any).then_some(Obstacle::NoWorker));
        }
        let differences = self.settings.differences_here();
        if !differences.is_empty() {
            let is_stranded = !has_any && self.jobs.values().all(|job| job.state().is_final());
            return Ok(is_stranded.then_some(Obstacle::WrongProcess(differences)));
        }
        if Instant::now() < self.not_before && (has_any || occasion == Occasion::Poll) {
            return Ok(None);
        }
        let must_wait = occasion == Occasion::Submission && !has_any;
        match self.submit(&missing, must_wait).await {
            Err(error)
                if must_wait && self.settings.slots > 1 && error.kind() == ErrorKind::Unsatisfiable =>
            {
                let slots = self.settings.slots;
                Err(error.with_hint(format!("a worker asks for the resources of {slots} tasks: ask for less, or run fewer tasks on each")))
            }
            Err(error) if must_wait => Err(error),
            Err(error)
                if !has_any
                    && needs.holders.is_empty()
                    && !error.is_temporary()
                    && !error.may_have_applied() =>
            {
                let reason = Some(format!("no worker can be had: {}", error.cause_text()));
                Ok(Some(Obstacle::Lasting(GivenEnd {
                    state: JobState::Failed,
                    reason,
                    ..GivenEnd::cancelled()
                })))
            }
            _ => Ok(None),
        }
    }

    /// How the tasks end, if this worker has failed in a way that another would too.
    fn failure_of(&self, job: &Job, needs: &Needs) -> Option<GivenEnd> {
        let record = job.record();
        let (start_failure, reason) = match record.start_failure {
            _ if record.state != JobState::Failed => return None,
            Some(StartFailure::Log) => (Some(StartFailure::Environment), self.unreachable()),
            None if record.exit_code == Some(UNREACHABLE) => {
                (Some(StartFailure::Environment), self.unreachable())
            }
            None | Some(StartFailure::Gpu) if self.failures.0 < MOST_FAILURES * needs.workers => return None,
            failure => {
                let words = record.reason.as_deref().unwrap_or("it failed");
                (failure, format!("its worker, job {}, could not work: {words}", record.id))
            }
        };
        Some(GivenEnd {
            state: JobState::Failed,
            code: start_failure.and(record.exit_code),
            start_failure,
            reason: Some(reason),
        })
    }

    fn unreachable(&self) -> String {
        format!(
            "the nodes cannot write to the pool's folder {}; set `receipts_folder` in the profile to one that they share",
            self.folder.display()
        )
    }

    /// Sends workers. With `must_wait`, it waits for the first however long that takes.
    async fn submit(&mut self, names: &[WorkerName], must_wait: bool) -> Result<()> {
        let paths: Vec<PathBuf> =
            names.iter().map(|name| self.folder.join(format!("workers/{name}"))).collect();
        in_folder(move || paths.iter().try_for_each(|path| std::fs::write(path, ""))).await?;
        for name in names {
            let before = self
                .latest
                .insert(name.place, name.generation)
                .map(|generation| WorkerName { generation, ..*name });
            let has_failed = before
                .and_then(|before| self.jobs.get(&before))
                .is_some_and(|job| job.state() == JobState::Failed);
            self.failures.0 += u32::from(has_failed);
        }
        let mut result = Ok(());
        for limit in self.settings.time_limits() {
            result = self.submit_with(names, limit, must_wait).await;
            let is_too_long = |error: &Error| {
                error.field() == Some("time_limit")
                    || matches!(error.kind(), ErrorKind::Policy | ErrorKind::Unsatisfiable)
            };
            if !result.as_ref().is_err_and(is_too_long) {
                break;
            }
        }
        if names.iter().any(|name| !self.jobs.contains_key(name)) && !(must_wait && result.is_err()) {
            self.not_before = Instant::now() + PAUSE_AFTER_FAILURE;
        }
        result
    }

    /// The error is that of the first worker, if none was accepted.
    async fn submit_with(
        &mut self,
        names: &[WorkerName],
        limit: Option<Duration>,
        must_wait: bool,
    ) -> Result<()> {
        let template = self.spec(limit).await?;
        let specs: Vec<JobSpec> = names.iter().map(|name| self.named(&template, *name)).collect();
        let mut results = self.cluster.submit_stream(stream::iter(specs));
        let (mut end, mut first_error, mut is_any_accepted) = (Instant::now() + SUBMITTING_FOR, None, false);
        loop {
            let next = if must_wait && !is_any_accepted {
                Ok(results.next().await)
            } else {
                timeout_at(end, results.next()).await
            };
            match next {
                Ok(Some((place, Ok(job)))) => {
                    self.jobs.insert(names[place], job);
                    (end, is_any_accepted) = (Instant::now() + SUBMITTING_FOR, true);
                }
                // Another process has sent this worker, with another time limit.
                Ok(Some((_, Err(error)))) if error.kind() == ErrorKind::KeyConflict => is_any_accepted = true,
                Ok(Some((_, Err(error)))) => first_error = first_error.or(Some(error)),
                Ok(None) | Err(_) => return first_error.filter(|_| !is_any_accepted).map_or(Ok(()), Err),
            }
        }
    }

    pub(super) async fn spec(&self, time_limit: Option<Duration>) -> Result<JobSpec> {
        let mut spec = self.settings.worker().stdout(self.folder.join("logs/{id}.out"));
        spec.time_limit = time_limit;
        if spec.container.is_some() {
            spec = spec.mount(Mount::new(&self.folder));
        }
        // By this signal, which tasks ignore, a worker that is short of time asks for a new attempt.
        let rules = &self.cluster.capabilities().await?.rules;
        if rules.supports(Feature::Attempts)
            && rules.supports(Feature::Warning)
            && time_limit.is_none_or(|limit| limit.as_secs() > 1)
        {
            spec = spec.attempts(ATTEMPTS).warning(Signal::Urg, Duration::from_secs(1));
        }
        Ok(spec)
    }

    fn named(&self, template: &JobSpec, name: WorkerName) -> JobSpec {
        let limit = self.settings.task.time_limit.map_or(0, |limit| limit.as_secs_f64().ceil() as u64);
        let args = [
            self.folder.display().to_string(),
            name.to_string(),
            self.settings.slots.to_string(),
            limit.to_string(),
        ];
        template.clone().args(args).key(self.key(name))
    }
}
