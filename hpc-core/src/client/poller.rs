//! The one task that decides when to poll. It runs while there is a job to follow.

use std::{
    collections::BTreeSet,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};

use super::{Client, Event, budget::Budget, poll::Depth, site::Site, watch::Watch};
use crate::{
    Error, JobId, Result, lock,
    state::watcher::{News, Watcher},
};

/// Slurm knows of an end about 25 ms after the receipt. An epilog can take seconds.
const EARLY_LOOKS: [Duration; 4] = [
    Duration::from_millis(40),
    Duration::from_millis(120),
    Duration::from_millis(900),
    Duration::from_secs(4),
];

/// A failure that will not pass by itself reaches those who wait once it has come this often in a row.
const PERSISTENT: u32 = 3;

/// The lightest query does not show a hold or a second attempt, so some polls ask for more.
const FULL_POLL_EVERY: u32 = 8;
/// A poll of very many jobs weighs on the scheduler, so each so many add an interval to the pause.
const JOBS_AN_INTERVAL: usize = 20_000;

#[derive(Default)]
pub(super) struct Poller {
    requests: Mutex<Requests>,
    wake: Notify,
    pub(super) failure: watch::Sender<Option<Error>>,
}

#[derive(Default)]
struct Requests {
    is_running: bool,
    /// Kept between runs of the task, so that short jobs one after another cannot overspend.
    budget: Option<Budget>,
    has_new_jobs: bool,
    has_jobs_without_receipts: bool,
    has_signs_of_an_end: bool,
    runs: BTreeSet<String>,
    new_runs: Vec<String>,
}

/// Lets the task be started again if its runtime is shut down under it.
struct Running(Option<Client>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter().for_each(|client| lock(&client.0.poller.requests).is_running = false);
    }
}

struct Schedule {
    interval: Duration,
    pause: Duration,
    regular: Instant,
    early: Option<Instant>,
    polls: u32,
    failures: u32,
    last_answer: Instant,
}

impl Client {
    /// Starts following jobs. Where one is followed already, its watch takes the new one's place.
    pub(super) fn follow(&self, watches: &mut [Arc<Watch>]) {
        let mut last_run = None;
        for watch in watches.iter_mut().filter(|watch| !watch.state().is_final()) {
            *watch = self.0.watched.add(watch.clone());
            let tag = watch.origin.tag.as_ref().filter(|tag| last_run.as_ref() != Some(*tag));
            if let Some(tag) = tag {
                let mut requests = lock(&self.0.poller.requests);
                if !requests.runs.contains(tag.run()) {
                    requests.runs.insert(tag.run().to_owned());
                    requests.new_runs.push(tag.run().to_owned());
                }
                last_run = Some(tag.clone());
            }
        }
        self.rouse(|requests| requests.has_new_jobs = true);
    }

    /// Starts with short pauses, for a job that will not tell of its own end.
    pub(super) fn poll_soon(&self) {
        lock(&self.0.poller.requests).has_jobs_without_receipts = true;
    }

    /// Asks for early looks at jobs that seem to be ending.
    pub(super) fn expect_end(&self, watches: impl IntoIterator<Item = Arc<Watch>>) {
        if watches.into_iter().map(|watch| watch.status().looks_due = EARLY_LOOKS.len() as u8).count() > 0 {
            self.rouse(|requests| requests.has_signs_of_an_end = true);
        }
    }

    pub(super) fn ensure_polling(&self) {
        self.rouse(|_| {});
    }

    fn rouse(&self, request: impl FnOnce(&mut Requests)) {
        let mut requests = lock(&self.0.poller.requests);
        request(&mut requests);
        let must_start = !std::mem::replace(&mut requests.is_running, true);
        if must_start {
            requests.new_runs = requests.runs.iter().cloned().collect();
        }
        let has_news = requests.has_new_jobs || requests.has_signs_of_an_end;
        drop(requests);
        if must_start {
            let mut running = Running(Some(self.clone()));
            let client = self.clone();
            tokio::spawn(async move {
                if let Ok(site) = client.site().await {
                    client.keep_polling(site).await;
                    running.0.take();
                }
            });
        } else if has_news {
            self.0.poller.wake.notify_one();
        }
    }

    /// Polls all the jobs that this client follows, now, whatever the load budget says.
    ///
    /// Nothing needs this: states are kept up to date in the background.
    pub async fn refresh(&self) -> Result<()> {
        let site = self.site().await?;
        self.poll(site, &self.followed(), Depth::States).await.map(drop).map_err(|error| error.during("poll"))
    }

    fn followed(&self) -> Vec<Arc<Watch>> {
        self.0.watched.prune(self.0.subscribers.follow_all_jobs())
    }

    async fn keep_polling(&self, site: &Site) {
        let interval = self.profile().limits.poll_interval;
        let now = Instant::now();
        let mut schedule = Schedule {
            interval,
            pause: interval,
            regular: now + interval,
            early: None,
            polls: 0,
            failures: 0,
            last_answer: now,
        };
        let mut watcher = Watcher::new();
        let mut changes = site.capabilities.changes.clone();
        loop {
            let budget = self.take_requests(site, &mut schedule, &mut watcher).await;
            let regular =
                if changes.is_some() { schedule.regular } else { budget.allows(schedule.regular, false) };
            let due = schedule.early.map_or(regular, |early| budget.allows(early, true).min(regular));
            let changed = async {
                match &mut changes {
                    Some(changes) => changes.changed().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(due) => {}
                Ok(()) = changed => schedule.regular = Instant::now(),
                () = self.0.poller.wake.notified() => continue,
                news = watcher.next() => {
                    self.note_receipts(site, news, &mut schedule);
                    continue;
                }
            }
            let started = std::time::Instant::now();
            self.poll_as_scheduled(site, &mut schedule).await;
            if !self.0.watched.has_open(self.0.subscribers.follow_all_jobs()) && self.stop_if_idle() {
                return;
            }
            if changes.is_some() {
                sleep(started.elapsed() * 4).await;
            }
        }
    }

    fn stop_if_idle(&self) -> bool {
        let mut requests = lock(&self.0.poller.requests);
        requests.is_running = !self.0.watched.is_empty();
        !requests.is_running
    }

    async fn take_requests(&self, site: &Site, schedule: &mut Schedule, watcher: &mut Watcher) -> Budget {
        let (budget, runs) = {
            let mut requests = lock(&self.0.poller.requests);
            if std::mem::take(&mut requests.has_new_jobs) {
                let first = match site.local_receipts() {
                    _ if site.capabilities.changes.is_some() => Duration::ZERO,
                    Some(_) if !std::mem::take(&mut requests.has_jobs_without_receipts) => schedule.interval,
                    _ => schedule.interval / 10,
                };
                schedule.pause = schedule.pause.min(first.max(schedule.interval / 10));
                schedule.regular = schedule.regular.min(Instant::now() + first);
            }
            if std::mem::take(&mut requests.has_signs_of_an_end) {
                schedule.look_early(EARLY_LOOKS[0]);
            }
            (
                *requests.budget.get_or_insert(Budget::new(schedule.interval)),
                std::mem::take(&mut requests.new_runs),
            )
        };
        for (receipts, run) in runs.iter().filter_map(|run| Some((site.local_receipts()?, run))) {
            watcher.add(receipts.folder.join(run)).await;
        }
        budget
    }

    fn note_receipts(&self, site: &Site, news: News, schedule: &mut Schedule) {
        let clusters = self.0.sending.named_clusters();
        let on_any_cluster = |id: &JobId| -> Vec<JobId> {
            clusters.iter().map(|name| id.clone().on_cluster(name.as_str())).chain([id.clone()]).collect()
        };
        for (id, path, receipt) in news.started {
            for watch in on_any_cluster(&id).iter().flat_map(|id| self.0.watched.covered_by(id)) {
                if site.receipt_path(&watch.id, watch.origin.tag.as_ref()).as_ref() == Some(&path) {
                    self.note_start(&watch, &receipt);
                }
            }
        }
        for watch in news.ended.iter().flat_map(on_any_cluster).flat_map(|id| self.0.watched.covered_by(&id))
        {
            watch.status().looks_due = EARLY_LOOKS.len() as u8;
            schedule.look_early(EARLY_LOOKS[0]);
        }
    }

    async fn poll_as_scheduled(&self, site: &Site, schedule: &mut Schedule) {
        let is_regular = schedule.regular <= Instant::now();
        let mut watches = self.followed();
        if !is_regular {
            watches.retain(|watch| watch.status().looks_due > 0);
        }
        schedule.early = None;
        if watches.is_empty() {
            return;
        }
        if site.capabilities.changes.is_none() {
            lock(&self.0.poller.requests).budget.iter_mut().for_each(Budget::spend);
        }
        schedule.polls += u32::from(is_regular);
        // After a long silence an id may have passed to another job, which only a full record shows.
        let was_silent =
            schedule.last_answer.elapsed() > site.capabilities.keeps_ended_jobs.max(schedule.interval * 12);
        let is_full = !is_regular
            || was_silent
            || (schedule.polls.is_multiple_of(FULL_POLL_EVERY) && watches.len() <= 100);
        let mut expected = Vec::new();
        for watch in &watches {
            let mut status = watch.status();
            expected.extend((status.looks_due > 1).then_some(watch));
            status.looks_due = status.looks_due.saturating_sub(1);
        }
        let result = self.poll(site, &watches, if is_full { Depth::Full } else { Depth::States }).await;

        let most_due = expected
            .iter()
            .map(|watch| watch.status())
            .filter(|status| !status.state.is_final())
            .map(|status| status.looks_due)
            .max();
        if let Some(pause) = EARLY_LOOKS.get(EARLY_LOOKS.len() - usize::from(most_due.unwrap_or(0))) {
            schedule.look_early(*pause);
        }
        if is_regular {
            let when_busy = schedule.interval.saturating_mul(1 + (watches.len() / JOBS_AN_INTERVAL) as u32);
            let longest = (schedule.interval * 9 / 2).min(if matches!(result, Ok(true)) {
                when_busy
            } else {
                Duration::MAX
            });
            schedule.pause = (schedule.pause * 2).min(longest);
            schedule.regular = Instant::now() + schedule.pause;
        }
        match result {
            Ok(_) if is_regular => (schedule.failures, schedule.last_answer) = (0, Instant::now()),
            Ok(_) => {}
            Err(error) => self.report_failure(error.during("poll"), schedule),
        }
    }

    fn report_failure(&self, error: Error, schedule: &mut Schedule) {
        tracing::warn!(%error, "states are kept as they were");
        self.0.subscribers.tell(&Event::PollFailed(error.clone()));
        schedule.failures = if error.is_temporary() { 0 } else { schedule.failures + 1 };
        if schedule.failures >= PERSISTENT {
            self.0.poller.failure.send_replace(Some(error));
        }
    }
}

impl Schedule {
    fn look_early(&mut self, after: Duration) {
        let time = Instant::now() + after;
        self.early = Some(self.early.map_or(time, |early| early.min(time)));
    }
}
