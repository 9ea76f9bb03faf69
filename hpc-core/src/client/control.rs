//! Cancelling, signalling, holding, releasing and requeueing.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    Client, Job,
    calls::{briefly, patiently},
    poll::Depth,
    watch::Watch,
};
use crate::{Action, Control, Error, ErrorKind, JobId, JobQuery, JobState, Result, state::journal::Entry};

impl Client {
    /// Acts on any jobs by id, in one batch, and gives a result for each, in order.
    ///
    /// Cancelling a job that has ended is no error. If the future is dropped, some jobs may have been acted on.
    pub async fn control<I: Into<JobId>>(
        &self,
        action: Action,
        ids: impl IntoIterator<Item = I>,
    ) -> Vec<Result<()>> {
        let request = Control::new(action, ids);
        let mut results = self.send_control(&request).await;
        // A scheduler that has forgotten a job cannot tell it from one that never was.
        let unknown = |(at, result): (usize, &Result<()>)| {
            (result.as_ref().err()?.kind() == ErrorKind::NotFound).then_some(at)
        };
        let unknown: Vec<usize> = results.iter().enumerate().filter_map(unknown).collect();
        let looked_up = self.status(unknown.iter().map(|at| &request.ids[*at])).await;
        for (at, records) in unknown.into_iter().zip(looked_up) {
            if records.is_ok_and(|records| records.iter().all(|record| record.state.is_final())) {
                results[at] = has_ended(action, &request.ids[at]);
            }
        }
        results
    }

    /// Cancels jobs in one batch, and gives a result for each, in order.
    pub async fn cancel_all<'a>(&self, jobs: impl IntoIterator<Item = &'a Job>) -> Vec<Result<()>> {
        self.control_jobs(Action::Cancel, jobs).await
    }

    /// Cancels the caller's jobs that carry a label, whichever process submitted them, and gives their ids.
    pub async fn cancel_labelled(&self, label: &str) -> Result<Vec<JobId>> {
        let live = self.live_with_label(label).await?;
        let mut ids: Vec<JobId> =
            live.iter().filter(|record| !record.state.is_final()).map(|record| record.id.whole()).collect();
        ids.sort_unstable();
        ids.dedup();
        self.control(Action::Cancel, &ids).await.into_iter().collect::<Result<()>>().map(|()| ids)
    }

    pub(super) async fn control_jobs<'a>(
        &self,
        action: Action,
        jobs: impl IntoIterator<Item = &'a Job>,
    ) -> Vec<Result<()>> {
        let jobs: Vec<&Job> = jobs.into_iter().collect();
        if let Err(error) = self.check_identities(&jobs).await {
            return jobs
                .iter()
                .map(|job| Err(error.clone().during(format!("{action} job {}", job.id))))
                .collect();
        }
        // The id of a job that has left the queue may be another job's by now.
        let keeps = self.0.site.get().map(|site| site.capabilities.keeps_ended_jobs).unwrap_or_default();
        let is_there = |watch: &Arc<Watch>| {
            let status = watch.status();
            status.absent_since.is_none()
                && (!status.state.is_final() || (action == Action::Requeue && status.seen.elapsed() < keeps))
        };
        let is_there: Vec<bool> = jobs.iter().map(|job| job.watches.iter().any(is_there)).collect();
        let there = || jobs.iter().zip(&is_there).filter(|(_, is_there)| **is_there).map(|(job, _)| *job);
        let results = self.send_control(&Control::new(action, there())).await;
        if action == Action::Requeue {
            let requeued = there().zip(&results).filter(|(_, result)| result.is_ok());
            requeued
                .flat_map(|(job, _)| job.watches.iter())
                .filter(|watch| watch.state().is_final())
                .for_each(|watch| self.revive(watch));
        }
        let mut results = results.into_iter();
        let result = |(job, is_there): (&&Job, &bool)| match is_there.then(|| results.next()).flatten() {
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => has_ended(action, &job.id),
            Some(result) => result,
            None => has_ended(action, &job.id),
        };
        jobs.iter().zip(&is_there).map(result).collect()
    }

    /// Looks again at jobs that have been out of sight for long enough to be purged and replaced.
    async fn check_identities(&self, jobs: &[&Job]) -> Result<()> {
        let site = self.site().await?;
        let too_long = site.capabilities.keeps_ended_jobs.max(self.profile().limits.poll_interval * 12);
        let is_stale = |watch: &&Arc<Watch>| {
            let status = watch.status();
            !status.state.is_final() && status.absent_since.is_none() && status.seen.elapsed() > too_long
        };
        let stale: Vec<_> =
            jobs.iter().flat_map(|job| job.watches.iter()).filter(is_stale).cloned().collect();
        patiently(
            Instant::now() + self.profile().limits.patience,
            |_| true,
            || self.poll(site, &stale, Depth::Full),
        )
        .await
        .map(drop)
    }

    pub(super) async fn send_control(&self, request: &Control) -> Vec<Result<()>> {
        if request.ids.is_empty() {
            return Vec::new();
        }
        let action = request.action;
        let results = async {
            let _goes_first = (action == Action::Cancel).then(|| self.0.throttle.cancelling());
            let site = self.site().await?;
            let call = || self.0.calls.control(request);
            let results = match action {
                Action::Cancel => {
                    patiently(Instant::now() + self.profile().limits.patience, |_| true, call).await?
                }
                Action::Hold | Action::Release => briefly(call).await?,
                Action::Signal(_) => self.signal_running(request).await?,
                Action::Requeue => call().await?,
            };
            let done =
                || request.ids.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(id, _)| id);
            self.note_control(action, done());
            if action == Action::Cancel {
                site.journal.note(done().map(|id| Entry::Cancelled { id: id.clone() }).collect()).await;
            }
            Ok(results)
        };
        let results = results.await.unwrap_or_else(|error: Error| vec![Err(error); request.ids.len()]);
        let named = |(id, result): (&JobId, Result<()>)| match result {
            Err(error) if error.kind() == ErrorKind::AlreadyEnded => has_ended(action, id),
            result => result.map_err(|error| error.during(format!("{action} job {id}"))),
        };
        request.ids.iter().zip(results).map(named).collect()
    }

    /// Signals the jobs and tasks that are running. Asked to signal any other, Slurm tries again for minutes.
    async fn signal_running(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let query = JobQuery::ids(&request.ids);
        let listing = briefly(|| self.0.calls.jobs(&query)).await?;
        let states: BTreeMap<&JobId, JobState> = listing.states().collect();
        let running = states.iter().filter(|(_, state)| **state == JobState::Running).map(|(id, _)| *id);
        let running = Control::new(request.action, running);
        let sent = if running.ids.is_empty() { Vec::new() } else { self.0.calls.control(&running).await? };
        let sent: HashMap<&JobId, Result<()>> = running.ids.iter().zip(sent).collect();

        let mut results = Vec::new();
        for id in &request.ids {
            let tasks: Vec<_> =
                states.range::<JobId, _>(id..).take_while(|(task, _)| id.covers(task)).collect();
            let signalled: Vec<&Result<()>> = tasks.iter().filter_map(|(task, _)| sent.get(**task)).collect();
            let has_not_just_ended = |result: &&&Result<()>| !matches!(result, Err(error) if error.kind() == ErrorKind::AlreadyEnded);
            let failure = signalled.iter().filter(has_not_just_ended).find(|result| result.is_err());
            let waiting = tasks.iter().map(|(_, state)| **state).find(|state| !state.is_final());
            results.push(match (failure, waiting) {
                (Some(failure), _) => (*failure).clone(),
                _ if signalled.iter().any(|result| result.is_ok()) => Ok(()),
                _ if tasks.is_empty() => {
                    Err(Error::new(ErrorKind::NotFound, "there is no such job in the queue"))
                }
                (_, None | Some(JobState::Running)) => has_ended(request.action, id),
                (_, Some(state)) => {
                    Err(Error::new(ErrorKind::Rejected, format!("it is {state}, not running"))
                        .with_hint("signal it once it runs, or cancel it"))
                }
            });
        }
        Ok(results)
    }

    fn note_control<'a>(&self, action: Action, ids: impl Iterator<Item = &'a JobId>) {
        let watches: HashMap<_, _> = ids
            .flat_map(|id| self.0.watched.covered_by(id))
            .map(|watch| (Arc::as_ptr(&watch), watch))
            .collect();
        let tick = self.0.watched.tick();
        for watch in watches.values() {
            let mut status = watch.status();
            let next = match (action, status.state) {
                (Action::Hold, JobState::Pending) => JobState::Held,
                (Action::Release, JobState::Held) => JobState::Pending,
                _ => {
                    status.is_cancelled |= action == Action::Cancel && status.absent_since.is_none();
                    continue;
                }
            };
            status.valid_from = tick;
            drop(status);
            self.update(watch, next, None);
        }
        if matches!(action, Action::Cancel | Action::Requeue) {
            self.expect_end(watches.into_values());
        }
    }

    fn revive(&self, watch: &Arc<Watch>) {
        let mut status = watch.status();
        (status.state, status.attempt) = (JobState::Pending, status.attempt + 1);
        (status.is_cancelled, status.valid_from) = (false, self.0.watched.tick());
        drop(status);
        self.0.watched.restore(watch);
        self.follow(&mut [watch.clone()]);
        self.announce(watch);
    }
}

fn has_ended(action: Action, id: &JobId) -> Result<()> {
    match action {
        Action::Cancel => Ok(()),
        _ => Err(Error::new(ErrorKind::AlreadyEnded, "it has ended")
            .during(format!("{action} job {id}"))
            .with_hint("submit it again")),
    }
}
