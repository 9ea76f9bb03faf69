//! One poll: the live queue, then history, then the evidence in the state folder.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Client, site::Site, watch::Watch};
use crate::{
    Error, Family, JobId, JobQuery, JobRecord, JobState, Listing, Result,
    state::{journal::Entry, record::FoundLogs},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// The lightest query, and details only for jobs that changed.
    States,
    Full,
}

/// Up to this many jobs that changed without ending get their details too.
const FEW: usize = 100;

/// Slurm shows NODE_FAIL and PREEMPTED for a moment before it requeues a job.
const DOUBT: Duration = Duration::from_secs(1);

struct Poll<'a> {
    client: &'a Client,
    site: &'a Site,
    tick: u64,
    ended: Vec<&'a Arc<Watch>>,
    has_changes: bool,
}

fn query<'a>(watches: impl Iterator<Item = &'a Arc<Watch>>, id: impl Fn(&JobId) -> JobId) -> JobQuery {
    // The tasks of an array share their origin, and mostly their id here.
    let (mut ids, mut origins) = (Vec::new(), Vec::new());
    for watch in watches {
        let id = id(&watch.id);
        if ids.last() != Some(&id) {
            ids.push(id);
        }
        if origins.last().is_none_or(|last| !Arc::ptr_eq(last, &watch.origin)) {
            origins.push(watch.origin.clone());
        }
    }
    let since = origins.iter().map(|origin| origin.submitted).min().flatten();
    JobQuery {
        own: origins.iter().all(|origin| origin.is_first_hand),
        // The scheduler's clock may be behind ours.
        since: since.and_then(|time| time.checked_sub(Duration::from_secs(86_400))),
        ..JobQuery::ids(ids)
    }
}

fn unreadable(listing: &Listing) -> Option<Error> {
    listing
        .unreadable
        .first()
        .map(|row| Error::protocol("a row of the scheduler's reply cannot be read", row))
}

fn is_waiting(state: JobState) -> bool {
    matches!(state, JobState::Pending | JobState::Held)
}

impl Client {
    /// Whether any job changed. A failure leaves every job that it touches as it was.
    pub(super) async fn poll(&self, site: &Site, watches: &[Arc<Watch>], depth: Depth) -> Result<bool> {
        let mut poll =
            Poll { client: self, site, tick: self.0.watched.tick(), ended: Vec::new(), has_changes: false };
        let result = poll.run(watches, depth).await;
        poll.fold_receipts().await;
        result.map(|()| poll.has_changes)
    }
}

impl<'a> Poll<'a> {
    async fn run(&mut self, watches: &'a [Arc<Watch>], depth: Depth) -> Result<()> {
        let mut absent = Vec::new();
        let changed = match depth {
            Depth::States => self.read_states(watches, &mut absent).await?,
            Depth::Full => watches.iter().collect(),
        };
        self.read_details(changed, &mut absent).await?;
        if absent.is_empty() { Ok(()) } else { self.settle(absent).await }
    }

    /// Gives the jobs whose details are needed.
    async fn read_states(
        &mut self,
        watches: &'a [Arc<Watch>],
        absent: &mut Vec<&'a Arc<Watch>>,
    ) -> Result<Vec<&'a Arc<Watch>>> {
        let listing = self.client.0.calls.jobs(&query(watches.iter(), JobId::whole).state_only()).await?;
        let problem = unreadable(&listing);
        let mut states = listing.brief;
        states.extend(listing.records.into_iter().map(|record| (record.id, record.state)));
        states.sort_by(|a, b| a.0.cmp(&b.0));
        let from = |id: &JobId| states.partition_point(|(other, _)| other < id);
        let has_tasks =
            |array: &JobId| states.get(from(&array.task(0))).is_some_and(|(id, _)| array.covers(id));
        // Watches come in order of id too, so the next row is mostly the right one.
        let mut next = 0;
        let mut state_of = |id: &JobId| {
            let at = if states.get(next).is_some_and(|row| row.0 == *id) { next } else { from(id) };
            next = at + 1;
            states.get(at).filter(|row| row.0 == *id).map(|row| row.1)
        };
        let (mut need_details, mut moved, now) = (Vec::new(), Vec::new(), Instant::now());
        for watch in watches {
            let mut status = watch.status();
            match state_of(&watch.id) {
                Some(state) if state.is_final() || status.absent_since.is_some() => need_details.push(watch),
                Some(state)
                    if (state == status.state && !status.lacks_details)
                        || (state, status.state) == (JobState::Pending, JobState::Held) =>
                {
                    status.seen = now
                }
                Some(state) => {
                    (status.seen, status.lacks_details) = (now, false);
                    moved.push((watch, state));
                }
                // Asked for by name, the job is either read or reported as unreadable.
                None if problem.is_some() => need_details.push(watch),
                None => {
                    let is_too_soon_for_a_purge = now - status.seen < self.site.capabilities.keeps_ended_jobs;
                    // On Slurm, a waiting task that is cancelled alone leaves no record anywhere.
                    status.is_cancelled |= self.site.capabilities.family == Family::Slurm
                        && is_waiting(status.state)
                        && status.absent_since.is_none()
                        && watch.origin.is_first_hand
                        && is_too_soon_for_a_purge
                        && has_tasks(&watch.id.whole());
                    absent.push(watch);
                }
            }
        }
        if moved.len() <= FEW {
            need_details.extend(moved.into_iter().map(|(watch, _)| watch));
        } else {
            moved.into_iter().for_each(|(watch, state)| self.apply(watch, state, None));
        }
        Ok(need_details)
    }

    async fn read_details(
        &mut self,
        watches: Vec<&'a Arc<Watch>>,
        absent: &mut Vec<&'a Arc<Watch>>,
    ) -> Result<()> {
        let listing = self.client.0.calls.jobs(&query(watches.iter().copied(), JobId::clone)).await?;
        let problem = unreadable(&listing);
        let records: HashMap<JobId, Arc<JobRecord>> =
            listing.records.into_iter().map(|record| (record.id.clone(), Arc::new(record))).collect();
        let (mut missing, mut failed) = (Vec::new(), Vec::new());
        for watch in watches {
            match records.get(&watch.id).filter(|record| watch.is(record, true)) {
                Some(record) => {
                    let mut status = watch.status();
                    (status.seen, status.absent_since) = (Instant::now(), None);
                    drop(status);
                    if record.state == JobState::Failed {
                        failed.push((watch, record.clone()));
                    } else {
                        self.apply(watch, record.state, Some(record.clone()));
                    }
                }
                None => missing.push(watch),
            }
        }
        self.apply_failures(failed).await;
        match problem {
            Some(error) if !missing.is_empty() => Err(error),
            _ => {
                absent.append(&mut missing);
                Ok(())
            }
        }
    }

    fn apply(&mut self, watch: &'a Arc<Watch>, state: JobState, record: Option<Arc<JobRecord>>) {
        let mut status = watch.status();
        if status.valid_from > self.tick || status.state.is_final() {
            return;
        }
        self.has_changes |= state != status.state;
        let may_be_requeued =
            matches!(state, JobState::NodeFailure | JobState::Preempted) && status.absent_since.is_none();
        if may_be_requeued && status.doubted_since.get_or_insert_with(Instant::now).elapsed() < DOUBT {
            return;
        }
        drop(status);
        self.client.update(watch, state, record);
        if state.is_final() {
            self.ended.push(watch);
        }
    }

    /// Finds out what became of jobs that the live queue does not have.
    async fn settle(&mut self, absent: Vec<&'a Arc<Watch>>) -> Result<()> {
        absent.iter().for_each(|watch| _ = watch.status().absent_since.get_or_insert_with(Instant::now));
        let history = self.client.0.calls.history(&query(absent.iter().copied(), JobId::whole)).await;
        let keeps_history = !matches!(history, Ok(None));
        let problem = history
            .as_ref()
            .map_or_else(|error| Some(error.clone()), |listing| unreadable(listing.as_ref()?));
        let mut records = HashMap::<JobId, Vec<Arc<JobRecord>>>::new();
        for record in history.into_iter().flatten().flat_map(|listing| listing.records) {
            records.entry(record.id.clone()).or_insert_with(|| Vec::with_capacity(1)).push(Arc::new(record));
        }
        let arrays: HashSet<JobId> =
            records.keys().filter(|id| id.index().is_some()).map(JobId::whole).collect();

        let grace = self.client.profile().limits.grace;
        let (mut open, mut failed) = (Vec::new(), Vec::new());
        for watch in absent {
            let latest = records.get(&watch.id).into_iter().flatten().rfind(|record| watch.is(record, false));
            let status = watch.status();
            let is_overdue = status.absent_since.is_some_and(|since| since.elapsed() >= grace);
            let was_cancelled_waiting = status.is_cancelled && is_waiting(status.state);
            drop(status);
            let has_started = latest.is_some_and(|record| !is_waiting(record.state));
            match latest.filter(|record| record.state.is_final()) {
                Some(record) if record.state == JobState::Failed => failed.push((watch, record.clone())),
                Some(record) => self.apply(watch, record.state, Some(record.clone())),
                // The scheduler's verdict outranks a receipt, so history gets time to catch up.
                None if keeps_history && !is_overdue && (has_started || !was_cancelled_waiting) => {}
                None => open.push((watch, is_overdue, !has_started && arrays.contains(&watch.id.whole()))),
            }
        }

        self.apply_failures(failed).await;

        let wanted: Vec<_> = open
            .iter()
            .map(|(watch, ..)| (watch.id.clone(), watch.origin.tag.clone(), watch.status().is_cancelled))
            .collect();
        let evidence = self.site.evidence(&wanted).await?;
        for ((watch, is_overdue, siblings_are_on_record), evidence) in open.into_iter().zip(evidence) {
            let record = |state, reason| JobRecord::new(watch.id.clone(), state).with_reason(reason);
            let record = match evidence {
                Some(record) => record,
                None if !is_overdue || problem.is_some() => continue,
                None if siblings_are_on_record && self.site.capabilities.family == Family::Slurm => {
                    record(JobState::Cancelled, "removed from its array before it started")
                }
                None => record(JobState::Lost, "the scheduler has no record of it, and it left no receipt"),
            };
            self.apply(watch, record.state, Some(Arc::new(record)));
        }
        problem.map_or(Ok(()), Err)
    }

    async fn apply_failures(&mut self, mut failed: Vec<(&'a Arc<Watch>, Arc<JobRecord>)>) {
        let records =
            failed.iter_mut().map(|(watch, record)| (Arc::make_mut(record), watch.origin.tag.clone()));
        self.site.complete_failures(records.collect()).await;
        for (watch, record) in failed {
            self.apply(watch, record.state, Some(record));
        }
    }

    /// Moves what receipts say into the journal.
    async fn fold_receipts(&self) {
        let ours = || self.ended.iter().filter_map(|watch| Some((watch, watch.origin.tag.as_ref()?)));
        let mut logs = self.logs_found_on_nodes().await;
        let mut entries = Vec::new();
        for (watch, tag) in ours().filter(|(watch, _)| watch.state() != JobState::Lost) {
            let record = watch.record();
            entries.push(Entry::Ended {
                id: record.id.clone(),
                tag: Some(tag.clone()),
                state: record.state,
                code: record.exit_code,
                signal: record.signal,
                failure: record
                    .start_failure
                    .map(|failure| (failure, record.reason.clone().unwrap_or_default())),
                logs: logs.remove(&record.id).map(Box::new),
            });
        }
        if self.site.journal.note(entries).await
            && let Some(receipts) = &self.site.receipts
        {
            let paths = ours().flat_map(|(watch, tag)| receipts.files_of(tag, &watch.id));
            let _ = receipts.files.remove(paths.collect()).await;
        }
    }

    /// What the jobs that have ended say of their logs, where that is more than their specs do.
    async fn logs_found_on_nodes(&self) -> HashMap<JobId, FoundLogs> {
        let jobs: Vec<_> = self
            .ended
            .iter()
            .filter(|watch| {
                self.site.capabilities.appends_to_logs
                    || watch.streams.as_ref().is_none_or(|streams| streams.need_the_node())
            })
            .map(|watch| (&watch.id, watch.origin.tag.as_ref()))
            .collect();
        let receipts = self.site.receipts_of(&jobs).await.unwrap_or_default();
        let found =
            jobs.iter().zip(receipts).filter_map(|((id, _), receipt)| Some(((*id).clone(), receipt?.logs)));
        found.filter(|(_, logs)| *logs != FoundLogs::default()).collect()
    }
}
