//! Cancelling, signalling, holding, releasing and requeueing.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Event, NewTask, Task, Tracked, Tracker, task::Phase};
use crate::{
    Action, Control, Error, ErrorKind, JobId, JobQuery, JobState, Result,
    client::{
        cluster::{
            Site,
            retry::{briefly, patiently},
        },
        fate::Fate,
    },
    lock,
    state::notes::{Draft, TaskEvent},
};

/// No scheduler is reset and hands an id out again within this time.
const ID_STAYS_FOR: Duration = Duration::from_secs(1);
/// A reset touches all ids at once, so it shows in so many of them.
const SAMPLE: usize = 20;

impl Tracker {
    /// Acts on jobs by id. Where an id remembers its submission, only that job is acted on.
    pub(in crate::client) async fn control_ids(
        self: &Arc<Self>,
        action: Action,
        ids: &[JobId],
    ) -> Vec<Result<()>> {
        let (known, bare): (Vec<JobId>, Vec<JobId>) =
            ids.iter().cloned().partition(|id| id.origin().is_some());
        let attached = self.attach_known(&known).await;
        let jobs: Vec<&Tracked> = attached.iter().flatten().collect();
        let mut of_jobs = self.control(action, &jobs).await.into_iter();
        let mut of_bare = self.control_bare(action, &bare).await.into_iter();

        let mut attached = attached.iter();
        let mut results = Vec::with_capacity(ids.len());
        for id in ids {
            results.extend(match id.origin().and_then(|_| attached.next()) {
                None => of_bare.next(),
                Some(Ok(_)) => of_jobs.next(),
                Some(Err(error)) => Some(named(action, id, Err(error.clone()))),
            });
        }
        results
    }

    /// [`attach`](Self::attach) by ids that remember their submissions.
    pub(in crate::client) async fn attach_known(self: &Arc<Self>, ids: &[JobId]) -> Vec<Result<Tracked>> {
        let mut jobs = Vec::with_capacity(ids.len());
        for id in ids {
            let origin = id.origin().cloned().unwrap_or_default();
            let tasks = || origin.tasks_of(id).into_iter().map(|task| NewTask::new(task, &origin)).collect();
            jobs.push(self.check_is_here(id).await.map(|()| (id.clone(), tasks())));
        }
        self.attach_jobs(jobs).await
    }

    /// [`attach`](Self::attach) for many jobs, each with its id and its tasks, in one batch.
    pub(in crate::client) async fn attach_jobs(
        self: &Arc<Self>,
        jobs: Vec<Result<(JobId, Vec<NewTask>)>>,
    ) -> Vec<Result<Tracked>> {
        let (mut new, mut shapes) = (Vec::new(), Vec::with_capacity(jobs.len()));
        for job in jobs {
            shapes.push(job.and_then(|(id, tasks)| {
                let count = tasks.len();
                new.extend(tasks);
                if count == 0 { Err(Error::invalid("array", "it has no task")) } else { Ok((id, count)) }
            }));
        }
        let mut tasks = self.attach(new).await.map(Vec::into_iter);
        let tracked = |shape: Result<(JobId, usize)>| {
            let (id, count) = shape?;
            Ok(Tracked::new(&id, tasks.as_mut().map_err(|error| error.clone())?.take(count).collect()))
        };
        shapes.into_iter().map(tracked).collect()
    }

    /// Acts on jobs that this tracker follows, or has followed.
    pub(in crate::client) async fn control(
        self: &Arc<Self>,
        action: Action,
        jobs: &[&Tracked],
    ) -> Vec<Result<()>> {
        if jobs.is_empty() {
            return Vec::new();
        }
        let results = self.repeat(action, || self.control_once(action, jobs)).await;
        let results = results.unwrap_or_else(|error| vec![Err(error); jobs.len()]);
        jobs.iter().zip(results).map(|(job, result)| named(action, &job.id, result)).collect()
    }

    /// Tries an action as often as is safe and worth it.
    async fn repeat<T, F>(&self, action: Action, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let may_pass = |error: &Error| {
            let may_pass = error.is_temporary() && !self.background.is_shut_down();
            if may_pass {
                self.tell(&Event::WaitingForScheduler(error.clone()));
            }
            may_pass
        };
        match action {
            Action::Cancel => patiently(self.cluster.end_of_patience(), may_pass, attempt).await,
            Action::Hold | Action::Release => briefly(attempt).await,
            Action::Signal(_) | Action::Requeue => attempt().await,
        }
    }

    async fn control_once(self: &Arc<Self>, action: Action, jobs: &[&Tracked]) -> Result<Vec<Result<()>>> {
        let site = self.cluster.site().await?;
        self.confirm_ids(site, jobs).await?;
        // The id of a job that has left the queue may be another job's by now.
        let is_there = |task: &Arc<Task>| {
            let status = task.status();
            let may_be_requeued =
                action == Action::Requeue && status.seen.elapsed() < site.capabilities.keeps_ended_jobs;
            !matches!(status.phase, Phase::Absent(_)) && (!status.state.is_final() || may_be_requeued)
        };
        let places: Vec<usize> =
            (0..jobs.len()).filter(|place| jobs[*place].tasks.iter().any(is_there)).collect();
        let sent = self.send(&Control::new(action, places.iter().map(|place| &jobs[*place].id))).await?;

        let mut results = vec![Err(has_ended()); jobs.len()];
        let (mut tasks, mut done) = (Vec::new(), Vec::new());
        for (place, result) in places.into_iter().zip(sent) {
            match result {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => results[place] = Err(error),
                Ok(()) => {
                    results[place] = Ok(());
                    tasks.extend(jobs[place].tasks.iter().cloned());
                    done.push(jobs[place].id.clone());
                }
            }
        }
        self.note_control(site, action, &tasks, &done).await;
        Ok(results)
    }

    /// Makes sure that ids still mean these jobs. Polls of states alone do not show that.
    async fn confirm_ids(&self, site: &Site, jobs: &[&Tracked]) -> Result<()> {
        let now = Instant::now();
        let unseen_limit =
            site.capabilities.keeps_ended_jobs.max(self.cluster.profile().limits.poll_interval * 12);
        let (mut unconfirmed, mut has_unseen) = (Vec::new(), false);
        for task in jobs.iter().flat_map(|job| job.tasks.iter()) {
            let status = task.status();
            if !status.state.is_final()
                && !matches!(status.phase, Phase::Absent(_))
                && now - status.confirmed > ID_STAYS_FOR
            {
                has_unseen |= now - status.seen > unseen_limit;
                unconfirmed.push(task.clone());
            }
        }
        if !has_unseen && unconfirmed.len() > SAMPLE {
            let mut sample: Vec<_> =
                unconfirmed.iter().step_by(unconfirmed.len().div_ceil(SAMPLE)).cloned().collect();
            // One task speaks for its array.
            sample.dedup_by_key(|task| task.id.whole());
            self.inquire(site, sample.clone(), Vec::new(), self.tick())
                .await
                .queue_error
                .map_or(Ok(()), Err)?;
            if sample.iter().all(|task| !matches!(task.status().phase, Phase::Absent(_))) {
                return Ok(());
            }
        }
        self.inquire(site, unconfirmed, Vec::new(), self.tick()).await.queue_error.map_or(Ok(()), Err)
    }

    /// Acts on whichever jobs have these ids.
    async fn control_bare(self: &Arc<Self>, action: Action, ids: &[JobId]) -> Vec<Result<()>> {
        if ids.is_empty() {
            return Vec::new();
        }
        let request = Control::new(action, ids);
        let sent = async {
            let site = self.cluster.site().await?;
            let results = self.repeat(action, || self.send(&request)).await?;
            let done: Vec<JobId> = ids
                .iter()
                .zip(&results)
                .filter(|(_, result)| result.is_ok())
                .map(|(id, _)| id.clone())
                .collect();
            self.note_control(site, action, &[], &done).await;
            Ok(results)
        };
        let mut results = sent.await.unwrap_or_else(|error: Error| vec![Err(error); ids.len()]);

        // A scheduler that has forgotten a job cannot tell it from one that never was.
        let is_unknown =
            |place: &usize| results[*place].as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let places: Vec<usize> = (0..ids.len()).filter(is_unknown).collect();
        let unknown: Vec<JobId> = places.iter().map(|place| ids[*place].clone()).collect();
        let is_over = |fate: &Fate| !matches!(fate, Fate::InQueue(record) if !record.state.is_final());
        for (place, found) in places.into_iter().zip(self.identify(&unknown).await) {
            if found.is_ok_and(|tasks| tasks.iter().all(|(_, fate)| is_over(fate))) {
                results[place] = Err(has_ended());
            }
        }
        ids.iter().zip(results).map(|(id, result)| named(action, id, result)).collect()
    }

    async fn send(&self, request: &Control) -> Result<Vec<Result<()>>> {
        match request.action {
            Action::Signal(_) => self.signal_running(request).await,
            _ => self.cluster.control(request).await,
        }
    }

    /// Signals the jobs and tasks that are running. Asked to signal any other, Slurm tries again for minutes.
    async fn signal_running(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let query = JobQuery::ids(&request.ids);
        let listing = briefly(|| self.cluster.jobs(&query)).await?;
        let states: BTreeMap<&JobId, JobState> = listing.states().collect();
        let running = states.iter().filter(|(_, state)| **state == JobState::Running).map(|(id, _)| *id);
        let running = Control::new(request.action, running);
        let sent: HashMap<&JobId, Result<()>> =
            running.ids.iter().zip(self.cluster.control(&running).await?).collect();

        let mut results = Vec::new();
        for id in &request.ids {
            let tasks: Vec<_> =
                states.range::<JobId, _>(id..).take_while(|(task, _)| id.covers(task)).collect();
            let signalled: Vec<&Result<()>> = tasks.iter().filter_map(|(task, _)| sent.get(**task)).collect();
            let mut failures = signalled.iter().filter_map(|result| result.as_ref().err());
            let failure = failures.find(|error| error.kind() != ErrorKind::AlreadyEnded);
            let waiting = tasks.iter().map(|(_, state)| **state).find(|state| !state.is_final());
            results.push(match (failure, waiting) {
                (Some(failure), _) => Err(failure.clone()),
                _ if signalled.iter().any(|result| result.is_ok()) => Ok(()),
                _ if tasks.is_empty() => {
                    Err(Error::new(ErrorKind::NotFound, "there is no such job in the queue"))
                }
                (_, None | Some(JobState::Running)) => Err(has_ended()),
                (_, Some(state)) => {
                    Err(Error::new(ErrorKind::Rejected, format!("it is {state}, not running"))
                        .with_hint("signal it once it runs, or cancel it"))
                }
            });
        }
        Ok(results)
    }

    /// Tells the table and the store that the scheduler has acted on these ids, and so on these tasks and any others
    /// that are followed under them.
    async fn note_control(self: &Arc<Self>, site: &Site, action: Action, tasks: &[Arc<Task>], ids: &[JobId]) {
        let mut all: BTreeMap<u64, Arc<Task>> =
            tasks.iter().map(|task| (task.serial, task.clone())).collect();
        {
            let table = lock(&self.table);
            all.extend(
                ids.iter().flat_map(|id| table.covered_by(id)).map(|task| (task.serial, task.clone())),
            );
        }
        let tasks: Vec<_> = all.into_values().collect();
        let (_, changed) = self.change(|table| {
            for task in &tasks {
                table.observe_control(task, action);
            }
        });
        let event = match action {
            Action::Cancel => TaskEvent::Cancelled,
            Action::Requeue => TaskEvent::Requeued,
            Action::Hold => TaskEvent::Held,
            Action::Release => TaskEvent::Released,
            Action::Signal(_) => return,
        };
        if matches!(action, Action::Cancel | Action::Requeue) {
            self.start_polling(site, &changed, true);
            self.expect_end(&tasks);
        }

        let Some(store) = self.cluster.store().await.ok().filter(|store| store.keeps_notes()) else { return };
        let bare: Vec<JobId> = ids.iter().filter(|id| id.origin().is_none()).map(JobId::whole).collect();
        let noted = store.read(move |notes| notes.latest_with_ids(&bare)).await.unwrap_or_default();
        let mut events = Vec::new();
        for id in ids {
            let tag = match id.origin() {
                Some(origin) => origin.tag.as_ref(),
                None => noted.get(&id.whole()).map(|submitted| &submitted.tag),
            };
            events.push((id, tag, event.clone()));
        }
        let mut draft = Draft::default();
        draft.events(events);
        store.write(draft).await;
    }
}

fn has_ended() -> Error {
    Error::new(ErrorKind::AlreadyEnded, "it has ended")
}

/// The result as the caller gets it. Cancelling a job that has ended is no error.
fn named(action: Action, id: &JobId, result: Result<()>) -> Result<()> {
    let error = match result {
        Err(error) if error.kind() != ErrorKind::AlreadyEnded => error,
        Err(_) if action != Action::Cancel => has_ended().with_hint("submit it again"),
        _ => return Ok(()),
    };
    Err(error.during(format!("{action} job {id}")))
}
