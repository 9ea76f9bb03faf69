//! The tracker: the only writer of job state.
//!
//! The [table] holds the jobs, the [schedule] says when to ask, and the [poller] is the task that does.

mod control;
mod events;
mod poller;
mod schedule;
mod table;
mod task;

use std::{
    collections::{BTreeSet, HashMap},
    pin::pin,
    sync::{Arc, Mutex},
};

use tokio::{
    sync::{Notify, futures::Notified, watch},
    time::{Instant, sleep, timeout},
};

pub use self::events::{Event, Events};
pub(super) use self::task::{NewTask, Task, Tracked};
use self::{
    events::Readers,
    poller::Poller,
    table::{DOUBT, Table},
    task::Phase,
};
use super::{
    background::{Background, shut_down},
    cluster::{Cluster, Site, retry::briefly},
    fate::{self, ByState, Fate, Subject},
};
use crate::{Error, JobId, JobState, Result, Tag, lock, origin::Origin};

/// So many full records take half a second where they are slow.
const MOST_ATTACHED_IN_FULL: usize = 1_000;

pub(super) struct Tracker {
    cluster: Arc<Cluster>,
    background: Background,
    table: Mutex<Table>,
    poller: Poller,
    readers: Readers,
    /// The latest failure of polling that will not pass by itself.
    failure: watch::Sender<Option<Error>>,
    some_job_ended: Notify,
}

/// What asking about some jobs has shown.
#[derive(Default)]
struct Findings {
    has_changes: bool,
    /// Why the queue could not be read.
    queue_error: Option<Error>,
    /// Why a job that has left it could not be settled.
    other_error: Option<Error>,
}

impl Findings {
    fn error(&self) -> Option<&Error> {
        self.queue_error.as_ref().or(self.other_error.as_ref())
    }
}

impl Tracker {
    pub(super) fn new(cluster: Arc<Cluster>, background: Background) -> Self {
        Self {
            poller: Poller::new(&cluster.profile().limits),
            cluster,
            background,
            table: Mutex::default(),
            readers: Readers::default(),
            failure: watch::Sender::new(None),
            some_job_ended: Notify::new(),
        }
    }

    /// Changes the table, and then tells whoever waits. It also gives the tasks that changed.
    fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> (T, Vec<Arc<Task>>) {
        let mut table = lock(&self.table);
        let result = change(&mut table);
        let changed = std::mem::take(&mut table.changed);
        drop(table);
        for task in &changed {
            task.changed.notify_waiters();
        }
        self.readers.tell_of(&changed);
        if changed.iter().any(|task| task.state().is_final()) {
            self.some_job_ended.notify_waiters();
        }
        (result, changed)
    }

    pub(super) fn notices(&self) -> Events {
        self.readers.of_no_job()
    }

    fn add(&self, mut new: Vec<NewTask>) -> Vec<Arc<Task>> {
        self.cluster.spell(new.iter_mut().map(|task| &mut task.id));
        let (mut table, now) = (lock(&self.table), Instant::now());
        new.into_iter().map(|new| table.add(new, now)).collect()
    }

    /// Follows jobs that the scheduler has just accepted.
    pub(super) fn follow_new(
        self: &Arc<Self>,
        site: &Site,
        new: Vec<NewTask>,
        leaves_receipts: bool,
    ) -> Vec<Arc<Task>> {
        let tasks = self.add(new);
        self.publish(&tasks);
        self.count_submission();
        self.start_polling(site, &tasks, leaves_receipts);
        tasks
    }

    /// Follows jobs whose submissions are known, once the queue has answered for them.
    ///
    /// The client's events leave them out until they are [published](Self::publish).
    pub(super) async fn attach(self: &Arc<Self>, mut new: Vec<NewTask>) -> Result<Vec<Arc<Task>>> {
        if new.is_empty() {
            return Ok(Vec::new());
        }
        let site = self.cluster.site().await?;
        self.add_details(&mut new).await;
        let tasks = self.add(new);
        let is_fresh = |task: &&Arc<Task>| {
            let status = task.status();
            let is_surely_queued = status.seen.elapsed() * 2 < site.capabilities.keeps_ended_jobs;
            status.state != JobState::Unknown && status.phase == Phase::Queued && is_surely_queued
        };
        let mut stale: Vec<_> = tasks.iter().filter(|task| !is_fresh(task)).cloned().collect();
        if site.capabilities.has_slow_records && stale.len() > MOST_ATTACHED_IN_FULL {
            stale = self.check_by_states(site, stale).await;
        }
        // Once the queue has answered, history can be asked again later.
        briefly(|| async { self.check(site, &stale).await.queue_error.map_or(Ok(()), Err) }).await?;
        self.start_polling(site, &tasks, true);
        Ok(tasks)
    }

    /// Settles what it can of these jobs without their full records from the queue, and gives the rest.
    async fn check_by_states(&self, site: &Site, tasks: Vec<Arc<Task>>) -> Vec<Arc<Task>> {
        let (mut rest, new): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|task| task.state() != JobState::Unknown);
        let (tick, now) = (self.tick(), Instant::now());
        let subjects: Vec<Subject> = new.iter().map(|task| task.subject(now)).collect();
        let Some(findings) = fate::by_states(&self.cluster, &subjects).await else {
            return [rest, new].concat();
        };
        let mut absent = Vec::new();
        self.change(|table| {
            for (task, finding) in new.into_iter().zip(findings) {
                match finding {
                    ByState::InQueue(state) => table.observe_first_state(&task, state),
                    ByState::Absent => absent.push(task),
                    ByState::NeedsRecord => rest.push(task),
                }
            }
        });
        self.inquire(site, Vec::new(), absent, tick).await;
        rest
    }

    /// Follows jobs that have just been asked about, as [`attach`](Self::attach) does.
    async fn adopt(self: &Arc<Self>, site: &Site, found: Vec<(Subject, Fate)>, tick: u64) -> Vec<Arc<Task>> {
        let mut new = Vec::with_capacity(found.len());
        let mut last: Option<(&Arc<Origin>, Arc<Origin>)> = None;
        for (subject, _) in &found {
            let origin = match last.take().filter(|(from, _)| Arc::ptr_eq(from, &subject.origin)) {
                Some((_, origin)) => origin,
                None => {
                    Arc::new(Origin { cluster: Some(site.identity.clone()), ..(*subject.origin).clone() })
                }
            };
            new.push(NewTask::new(subject.id.clone(), &origin));
            last = Some((&subject.origin, origin));
        }
        self.add_details(&mut new).await;
        let tasks = self.add(new);
        self.observe(site, &tasks, found.into_iter().map(|(_, fate)| fate).collect(), tick).await;
        self.check_doubted(site, &tasks).await;
        self.start_polling(site, &tasks, true);
        tasks
    }

    /// Follows whichever jobs these ids mean, as [`attach`](Self::attach) does.
    pub(super) async fn attach_ids(self: &Arc<Self>, ids: &[JobId]) -> Vec<Result<Tracked>> {
        let tick = lock(&self.table).tick();
        let (site, identified) = tokio::join!(self.cluster.site(), self.identify(ids));
        let site = match site {
            Ok(site) => site,
            Err(error) => return vec![Err(error); ids.len()],
        };
        let (mut found, mut counts) = (Vec::new(), Vec::new());
        for tasks in identified {
            counts.push(tasks.map(|tasks| {
                let count = tasks.len();
                found.extend(tasks);
                count
            }));
        }
        let mut tasks = self.adopt(site, found, tick).await.into_iter();
        let tracked = |(id, count): (&JobId, Result<usize>)| {
            Ok(Tracked::new(id, tasks.by_ref().take(count?).collect()))
        };
        ids.iter().zip(counts).map(tracked).collect()
    }

    /// Follows jobs that the queue has just listed, as [`attach`](Self::attach) does.
    pub(super) async fn attach_listed(
        self: &Arc<Self>,
        site: &Site,
        records: Vec<crate::JobRecord>,
        tick: u64,
    ) -> Vec<Arc<Task>> {
        self.adopt(site, fate::of_listed(&self.cluster, records).await, tick).await
    }

    /// Marks the time before a listing is asked for, so that it cannot undo what is learnt meanwhile.
    pub(super) fn tick(&self) -> u64 {
        lock(&self.table).tick()
    }

    /// What has become of the jobs that these ids mean. Nothing is followed.
    pub(super) async fn identify(&self, ids: &[JobId]) -> Vec<Result<Vec<(Subject, Fate)>>> {
        let (mut own, mut checks) = (Vec::new(), Vec::new());
        for id in ids {
            let check = self.check_is_here(id).await;
            if check.is_ok() {
                own.push(id.clone());
            }
            checks.push(check);
        }
        let recall = |subject: Subject| match lock(&self.table).find(&subject.id, &subject.origin) {
            Some(task) => {
                let followed = task.subject(Instant::now());
                Subject { known: subject.known.or(followed.known.clone()), ..followed }
            }
            None => subject,
        };
        let mut found = fate::identify(&self.cluster, &own, recall).await.into_iter();
        let mut results = Vec::with_capacity(ids.len());
        for check in checks {
            let result = match check {
                Ok(()) => found.next().unwrap_or(Ok(Vec::new())),
                Err(error) => Err(error),
            };
            results.push(result.and_then(|tasks| {
                match tasks
                    .iter()
                    .find_map(|(_, fate)| if let Fate::Unknown(error) = fate { Some(error) } else { None })
                {
                    Some(error) => Err(error.clone()),
                    None => Ok(tasks),
                }
            }));
        }
        results
    }

    /// Refuses an id that is known to be another cluster's.
    pub(super) async fn check_is_here(&self, id: &JobId) -> Result<()> {
        match id.origin().and_then(|origin| origin.cluster.as_ref()) {
            Some(cluster) => self.cluster.check_is(cluster).await,
            None => Ok(()),
        }
    }

    /// Fills in the streams and keys that the store has for these jobs.
    async fn add_details(&self, new: &mut [NewTask]) {
        let lacking = new.iter().filter(|new| new.streams.is_none());
        let tags: BTreeSet<Tag> = lacking.filter_map(|new| new.origin.tag.clone()).collect();
        if tags.is_empty() {
            return;
        }
        let Ok(store) = self.cluster.store().await else { return };
        let details: HashMap<_, _> =
            store.read(move |notes| notes.details(&Vec::from_iter(tags))).await.unwrap_or_default();
        for new in new {
            if let Some(details) = new.origin.tag.as_ref().and_then(|tag| details.get(tag)) {
                new.streams = new.streams.take().or_else(|| details.streams_of(&new.id));
                new.key = new.key.take().or_else(|| details.key_of(&new.id));
            }
        }
    }

    /// Has the client's events tell of these jobs, starting with their present state.
    pub(super) fn publish(&self, tasks: &[Arc<Task>]) {
        for task in tasks {
            task.status().is_published = true;
        }
        self.readers.tell_of(tasks);
    }

    /// Asks the scheduler about these jobs now.
    pub(super) async fn refresh(&self, tasks: &[Arc<Task>]) -> Result<()> {
        let site = self.cluster.site().await?;
        briefly(|| async { self.check(site, tasks).await.error().cloned().map_or(Ok(()), Err) }).await
    }

    async fn check(&self, site: &Site, tasks: &[Arc<Task>]) -> Findings {
        let open: Vec<_> = tasks.iter().filter(|task| !task.state().is_final()).cloned().collect();
        let findings = self.inquire(site, open, Vec::new(), self.tick()).await;
        self.check_doubted(site, tasks).await;
        findings
    }

    /// Asks again about jobs whose end may be turned into a requeue.
    async fn check_doubted(&self, site: &Site, tasks: &[Arc<Task>]) {
        let doubted: Vec<_> =
            tasks.iter().filter(|task| matches!(task.status().phase, Phase::Doubted(_))).cloned().collect();
        if !doubted.is_empty() {
            sleep(DOUBT).await;
            self.inquire(site, doubted, Vec::new(), self.tick()).await;
        }
    }

    /// Finds out what has become of some jobs, and of others that the queue has just been seen without.
    async fn inquire(
        &self,
        site: &Site,
        mut tasks: Vec<Arc<Task>>,
        absent: Vec<Arc<Task>>,
        tick: u64,
    ) -> Findings {
        let now = Instant::now();
        let mut subjects: Vec<Subject> = tasks.iter().map(|task| task.subject(now)).collect();
        subjects.extend(absent.iter().map(|task| Subject { is_absent: true, ..task.subject(now) }));
        tasks.extend(absent);
        let fates = fate::investigate(&self.cluster, &subjects).await;
        drop(subjects);
        self.observe(site, &tasks, fates, tick).await
    }

    async fn observe(&self, site: &Site, tasks: &[Arc<Task>], fates: Vec<Fate>, tick: u64) -> Findings {
        let (mut findings, now) = (Findings::default(), Instant::now());
        let ((), changed) = self.change(|table| {
            for (task, fate) in tasks.iter().zip(fates) {
                match &fate {
                    Fate::Unknown(error) => _ = findings.queue_error.get_or_insert_with(|| error.clone()),
                    Fate::Unsettled(Some(error)) => {
                        _ = findings.other_error.get_or_insert_with(|| error.clone())
                    }
                    _ => {}
                }
                table.observe_fate(task, fate, tick, now);
            }
        });
        findings.has_changes = !changed.is_empty();

        let mut ended = Vec::new();
        for task in changed.iter().filter(|task| task.state().is_final()) {
            let logs_need_the_node = task.streams.as_ref().is_none_or(|streams| streams.need_the_node());
            ended.push((task.subject(now), logs_need_the_node || site.capabilities.appends_to_logs));
        }
        fate::note_ends(&self.cluster, site, ended).await;
        findings
    }

    /// Waits until a job has ended. The error is that of polls which fail for a cause that will not pass.
    pub(super) async fn wait(self: &Arc<Self>, task: &Task) -> Result<()> {
        if task.state().is_final() {
            return Ok(());
        }
        let mut failures = self.failure.subscribe();
        loop {
            let changed = pin!(task.changed.notified());
            if task.state().is_final() {
                return Ok(());
            }
            self.ensure_polling();
            tokio::select! {
                biased;
                () = changed => {}
                () = self.background.until_shut_down() => return Err(shut_down()),
                _ = failures.changed() => if let Some(error) = failures.borrow().clone() {
                    return Err(error);
                }
            }
        }
    }

    /// Gives jobs that any client has cancelled the time to end.
    pub(super) async fn wait_for_cancelled(self: &Arc<Self>, tasks: &[Arc<Task>]) {
        let open: Vec<_> = tasks.iter().filter(|task| !task.state().is_final()).collect();
        let subjects: Vec<Subject> = open.iter().map(|task| task.subject(Instant::now())).collect();
        let notes = fate::notes_of(&self.cluster, &Vec::from_iter(&subjects)).await.unwrap_or_default();
        let mut cancelled = Vec::new();
        for (place, task) in open.into_iter().enumerate() {
            if subjects[place].was_cancelled || notes.get(place).is_some_and(|notes| notes.was_cancelled) {
                cancelled.push(task.clone());
            }
        }
        self.expect_end(&cancelled);
        self.wait_a_while(cancelled).await;
    }

    /// Gives jobs that have left the queue the time that evidence of their end may take.
    pub(super) async fn wait_until_settled(self: &Arc<Self>, tasks: &[Arc<Task>]) {
        self.wait_a_while(tasks.iter().filter(|task| task.is_unsettled()).cloned().collect()).await;
    }

    async fn wait_a_while(self: &Arc<Self>, tasks: Vec<Arc<Task>>) {
        let limits = &self.cluster.profile().limits;
        let all = async {
            for task in &tasks {
                if self.wait(task).await.is_err() {
                    return;
                }
            }
        };
        let _ = timeout(limits.grace + limits.poll_interval * 10, all).await;
    }

    /// Completes at the next failure of polling that will not pass.
    pub(super) async fn next_failure(&self) -> Error {
        let mut failures = self.failure.subscribe();
        while failures.changed().await.is_ok() {
            if let Some(error) = failures.borrow().clone() {
                return error;
            }
        }
        shut_down()
    }

    /// Completes when any job ends after this call.
    pub(super) fn next_end(&self) -> Notified<'_> {
        self.some_job_ended.notified()
    }

    pub(super) fn has_jobs(&self) -> bool {
        lock(&self.table).len() > 0
    }

    /// Whether all the jobs that count against the cap are held, so that none will end by itself.
    pub(super) fn is_cap_filled_by_held_jobs(&self) -> bool {
        let table = lock(&self.table);
        let mut counted = table.tasks().filter(|task| task.status().slot.is_some()).peekable();
        counted.peek().is_some() && counted.all(|task| task.state() == JobState::Held)
    }

    /// Tells readers of events something that is about no one job.
    pub(super) fn tell(&self, notice: &Event) {
        self.readers.tell(notice);
    }

    /// The events of all published jobs.
    pub(super) fn events(&self) -> Events {
        self.readers.of_all_jobs()
    }

    pub(super) fn events_of(&self, tasks: Arc<[Arc<Task>]>) -> Events {
        self.readers.of_tasks(tasks)
    }

    /// Ends all streams of events, once they have been read.
    pub(super) fn close_events(&self) {
        self.readers.close();
    }
}
