//! The one task that polls. It runs while there is a job to follow.

use std::{
    collections::BTreeSet,
    future::pending,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Event, Findings, Task, Tracker,
    schedule::{EARLY_PAUSES, Poll, Schedule},
};
use crate::{
    Error, ErrorKind, JobId, Result,
    client::cluster::Site,
    lock,
    profile::Limits,
    state::watcher::{News, Watcher},
};

pub(super) struct Poller {
    state: Mutex<State>,
    wake: Notify,
}

struct State {
    is_running: bool,
    schedule: Schedule,
    /// The runs whose receipts tell of the jobs, and those of them that the task does not watch yet.
    runs: BTreeSet<String>,
    new_runs: Vec<String>,
    /// The clusters, other than the default one, that have jobs. A receipt does not name its own.
    named_clusters: BTreeSet<String>,
}

impl Poller {
    pub(super) fn new(limits: &Limits) -> Self {
        let state = State {
            is_running: false,
            schedule: Schedule::new(limits, Instant::now()),
            runs: BTreeSet::new(),
            new_runs: Vec::new(),
            named_clusters: BTreeSet::new(),
        };
        Self { state: Mutex::new(state), wake: Notify::new() }
    }
}

/// Lets the task be started again if it ends without having stopped itself, as when its runtime is shut down.
struct Running(Option<Arc<Tracker>>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(tracker) = &self.0 {
            lock(&tracker.poller.state).is_running = false;
        }
    }
}

impl Tracker {
    /// Changes the poller's state, and starts or wakes its task as that needs.
    fn request(self: &Arc<Self>, change: impl FnOnce(&mut State, Instant)) {
        let (mut state, now) = (lock(&self.poller.state), Instant::now());
        let must_start = !std::mem::replace(&mut state.is_running, true);
        if must_start {
            state.schedule.restart(now);
            state.new_runs = state.runs.iter().cloned().collect();
        }
        let before = state.schedule.next_poll();
        change(&mut state, now);
        let must_wake = state.schedule.next_poll() != before || !state.new_runs.is_empty();
        drop(state);
        if must_start {
            self.spawn_poller();
        } else if must_wake {
            self.poller.wake.notify_one();
        }
    }

    pub(super) fn count_submission(&self) {
        lock(&self.poller.state).schedule.earn();
    }

    pub(super) fn ensure_polling(self: &Arc<Self>) {
        self.request(|_, _| {});
    }

    pub(super) fn start_polling(self: &Arc<Self>, site: &Site, tasks: &[Arc<Task>], leaves_receipts: bool) {
        let mut open: Vec<_> = tasks.iter().filter(|task| !task.state().is_final()).collect();
        open.dedup_by(|a, b| Arc::ptr_eq(&a.origin, &b.origin));
        if open.is_empty() {
            return;
        }
        let interval = self.cluster.profile().limits.poll_interval;
        let first_poll = match site.local_receipts() {
            _ if site.is_in_process() => Duration::ZERO,
            Some(_) if leaves_receipts => interval,
            _ => interval / 10,
        };
        self.request(|state, now| {
            state.schedule.poll_within(first_poll, now);
            for task in open {
                state.named_clusters.extend(task.id.cluster().map(str::to_owned));
                if let Some(tag) = &task.origin.tag
                    && !state.runs.contains(tag.run())
                {
                    state.runs.insert(tag.run().to_owned());
                    state.new_runs.push(tag.run().to_owned());
                }
            }
        });
    }

    /// The clusters, other than the default one, on which this client has followed jobs.
    pub(in crate::client) fn named_clusters(&self) -> BTreeSet<String> {
        lock(&self.poller.state).named_clusters.clone()
    }

    /// Asks for early polls of jobs that seem to be ending.
    pub(super) fn expect_end(self: &Arc<Self>, tasks: &[Arc<Task>]) {
        let mut is_any_followed = false;
        let mut table = lock(&self.table);
        for task in tasks {
            is_any_followed |= table.expect_end(task);
        }
        drop(table);
        if is_any_followed {
            self.request(|state, now| state.schedule.poll_early(0, now));
        }
    }

    fn fail_waiters(&self, error: Error) {
        // Whoever waits for an event would otherwise wait for ever.
        if error.kind() == ErrorKind::Internal {
            self.readers.end_streams();
        }
        self.failure.send_replace(Some(error));
    }

    fn spawn_poller(self: &Arc<Self>) {
        let (tracker, mut running) = (self.clone(), Running(Some(self.clone())));
        self.background.spawn(async move {
            let polling = AssertUnwindSafe(tracker.keep_polling()).catch_unwind();
            let result = tokio::select! {
                biased;
                () = tracker.background.until_shut_down() => return,
                result = polling => result,
            };
            let error = match result {
                Ok(Ok(())) => return drop(running.0.take()),
                Ok(Err(error)) => error,
                Err(_) => Error::new(ErrorKind::Internal, "the poller panicked")
                    .with_hint("the jobs go on; report it"),
            };
            drop(running);
            tracker.readers.tell(&Event::PollFailed(error.clone()));
            tracker.fail_waiters(error);
        });
    }

    /// Returns once no job is left, having marked the poller as stopped.
    async fn keep_polling(self: &Arc<Self>) -> Result<()> {
        let site = self.cluster.site().await?;
        let mut watcher = Watcher::new();
        let mut changes = site.capabilities.changes.clone();
        loop {
            let runs = std::mem::take(&mut lock(&self.poller.state).new_runs);
            if let Some(receipts) = site.local_receipts() {
                for run in runs {
                    watcher.add(receipts.folder.join(run)).await;
                }
            }
            let due = lock(&self.poller.state).schedule.next_poll().unwrap_or_else(Instant::now);
            let changed = async {
                match &mut changes {
                    Some(changes) => changes.changed().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(due) => {}
                Ok(()) = changed => lock(&self.poller.state).schedule.poll_within(Duration::ZERO, Instant::now()),
                () = self.poller.wake.notified() => continue,
                news = watcher.next() => {
                    self.observe_receipts(site, news).await;
                    continue;
                }
            }
            let started = std::time::Instant::now();
            self.poll_as_scheduled(site).await;
            if self.stop_if_idle() {
                return Ok(());
            }
            if site.is_in_process() {
                sleep(started.elapsed() * 4).await;
            }
        }
    }

    fn stop_if_idle(&self) -> bool {
        let mut state = lock(&self.poller.state);
        state.is_running = self.has_jobs();
        if !state.is_running {
            state.runs.clear();
        }
        !state.is_running
    }

    async fn observe_receipts(self: &Arc<Self>, site: &Site, news: News) {
        let Some(receipts) = &site.receipts else { return };
        let clusters = self.named_clusters();
        let on_any_cluster = |id: &JobId| -> Vec<JobId> {
            clusters.iter().map(|name| id.clone().on_cluster(name.as_str())).chain([id.clone()]).collect()
        };
        let (ended, _) = self.change(|table| {
            let tasks_with = |table: &super::Table, id: &JobId| -> Vec<Arc<Task>> {
                on_any_cluster(id).iter().flat_map(|id| table.covered_by(id)).cloned().collect()
            };
            for (id, path, receipt) in &news.started {
                for task in tasks_with(table, id) {
                    if task.origin.tag.as_ref().is_some_and(|tag| receipts.path(tag, &task.id) == *path) {
                        table.observe_start(&task, receipt);
                    }
                }
            }
            news.ended.iter().flat_map(|id| tasks_with(table, id)).collect::<Vec<_>>()
        });
        self.expect_end(&ended);
        if let Ok(store) = self.cluster.store().await {
            store.note_nodes_reach(&receipts.folder).await;
        }
    }

    async fn poll_as_scheduled(&self, site: &Site) {
        let jobs = lock(&self.table).len();
        let poll =
            lock(&self.poller.state).schedule.begin(jobs, site.capabilities.keeps_ended_jobs, Instant::now());
        let findings = self.poll(site, poll).await;

        let (jobs, early_polls) = {
            let table = lock(&self.table);
            (table.len(), table.fewest_early_polls())
        };
        let (mut state, now) = (lock(&self.poller.state), Instant::now());
        let schedule = &mut state.schedule;
        schedule.finish(poll, jobs, findings.as_ref().is_some_and(|findings| findings.has_changes), now);
        if let Some(polls) = early_polls {
            schedule.poll_early(polls, now);
        }
        let Some(findings) = findings else { return };
        if !site.is_in_process() {
            schedule.spend(poll, now);
        }
        match findings.error() {
            None if poll == Poll::Early => {}
            None => schedule.note_answer(now),
            Some(error) => {
                let error = error.clone().during("poll");
                let is_persistent = schedule.note_failure(&error, now);
                drop(state);
                tracing::warn!(%error, "states are kept as they were");
                self.readers.tell(&Event::PollFailed(error.clone()));
                if is_persistent {
                    self.fail_waiters(error);
                }
            }
        }
    }

    /// Polls the states of all jobs now, whatever the schedule says.
    pub(in crate::client) async fn poll_now(&self) -> Result<()> {
        let findings = self.poll(self.cluster.site().await?, Poll::States).await;
        findings.and_then(|findings| findings.error().cloned()).map_or(Ok(()), Err)
    }

    /// `None` if there was no job to ask about. A failure leaves every job that it touches as it was.
    async fn poll(&self, site: &Site, poll: Poll) -> Option<Findings> {
        let has_event_readers = self.readers.follow_all_jobs();
        let (tick, in_full, query) = {
            let mut table = lock(&self.table);
            if matches!(poll, Poll::States | Poll::Details) {
                table.forget_unwanted(has_event_readers);
            }
            let ending = table.count_early_poll(EARLY_PAUSES.len() as u8);
            let tick = table.tick();
            match poll {
                Poll::Early => (tick, ending, None),
                Poll::Details => (tick, table.tasks().cloned().collect(), None),
                Poll::States | Poll::Started => {
                    (tick, Vec::new(), Some(table.states_query(poll == Poll::Started)))
                }
            }
        };
        let Some(query) = query.filter(|query| !query.is_empty()) else {
            return if in_full.is_empty() {
                None
            } else {
                Some(self.inquire(site, in_full, Vec::new(), tick).await)
            };
        };
        let listing = match self.cluster.jobs(&query).await {
            Ok(listing) => listing,
            Err(error) => return Some(Findings { queue_error: Some(error), ..Findings::default() }),
        };
        let (questions, changed) = self.change(|table| {
            // The backend could not leave out waiting jobs, so all are gone through anyway.
            if poll == Poll::Started && listing.states().any(|(_, state)| state.is_waiting()) {
                table.forget_unwanted(has_event_readers);
            }
            table.observe_states(listing, query.skips_waiting, &site.capabilities, tick, Instant::now())
        });
        let findings = self.inquire(site, questions.need_details, questions.absent, tick).await;
        Some(Findings { has_changes: findings.has_changes || !changed.is_empty(), ..findings })
    }
}
