//! One caller's specs, from the time that they are taken in until each has its result.
//!
//! They wait in a backlog for each quota that they count against, and leave it in rounds.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    pin::{Pin, pin},
    time::Duration,
};

use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, mpsc},
    time::{Instant, sleep, timeout},
};

use super::{Report, Submitter, gate::QuotaScope, pack::Item, round::Round};
use crate::{
    Error, ErrorKind, Event, JobQuery, Result,
    client::{background::shut_down, cluster::Site, track::Tracked},
};

/// No more specs are taken from the caller's stream while so many wait.
const MOST_WAITING: usize = 100_000;
/// So many different templates go into one round, which bounds what is in doubt if the process dies.
const MOST_TEMPLATES_A_ROUND: usize = 512;

type Input = Pin<Box<dyn Stream<Item = (usize, Result<Item>)> + Send>>;

/// The caller's end of a batch.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    submitter: &'a Submitter,
    reports: &'a mpsc::UnboundedSender<Report>,
}

impl Caller<'_> {
    pub(super) fn finish(&self, item: &Item, result: Result<Tracked>) {
        let result =
            result.map_err(|error| error.during(format!("submit {:?}", item.template.spec.display_name())));
        let _ = self.reports.send(Report::Result(item.place, result));
    }

    pub(super) fn fail(&self, items: impl IntoIterator<Item = Item>, error: &Error) {
        for item in items {
            self.finish(&item, Err(error.clone()));
        }
    }

    /// Whether nothing more is to be sent.
    pub(super) fn has_gone(&self) -> bool {
        self.reports.is_closed() || self.submitter.background.is_shut_down()
    }

    pub(super) async fn until_gone(&self) {
        tokio::select! {
            biased;
            () = self.reports.closed() => {}
            () = self.submitter.background.until_shut_down() => {}
        }
    }
}

/// The items that count against one quota.
#[derive(Default)]
struct Backlog {
    /// By template.
    items: BTreeMap<usize, VecDeque<Item>>,
    /// After a refusal, how many items the next round tries.
    window: Option<usize>,
    is_waiting_for_room: bool,
    pause: Duration,
    quota_lock: Option<OwnedMutexGuard<()>>,
    /// The templates that the site has taken, so that no limit on each job is against them.
    taken: HashSet<usize>,
    refused_since: Option<Instant>,
}

impl Backlog {
    fn first(&self) -> Option<&Item> {
        self.items.values().next()?.front()
    }

    /// Takes items for a round, while they queue no more than `room` jobs and tasks. The first is always taken.
    fn take(&mut self, mut room: usize) -> Vec<Item> {
        let mut taken = Vec::new();
        for _ in 0..MOST_TEMPLATES_A_ROUND {
            let Some(mut entry) = self.items.first_entry() else { break };
            let tasks = entry.get().front().map_or(1, Item::tasks);
            let fitting = (room / tasks.max(1)).max(usize::from(taken.is_empty()));
            let count = fitting.min(self.window.unwrap_or(usize::MAX) - taken.len()).min(entry.get().len());
            taken.extend(entry.get_mut().drain(..count));
            room = room.saturating_sub(count * tasks);
            if !entry.get().is_empty() {
                break;
            }
            entry.remove();
        }
        taken
    }

    fn put_back(&mut self, mut items: Vec<Item>) {
        items.sort_by_key(|item| item.place);
        for item in items.into_iter().rev() {
            self.items.entry(item.template.serial).or_default().push_front(item);
        }
    }
}

pub(super) struct Batch<'a> {
    submitter: &'a Submitter,
    caller: Caller<'a>,
    backlogs: BTreeMap<QuotaScope, Backlog>,
    waiting: usize,
    /// Set once the scheduler has been away for longer than the patience, which all the specs at hand share.
    outage: Option<Error>,
    has_queued: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(submitter: &'a Submitter, reports: &'a mpsc::UnboundedSender<Report>) -> Self {
        let caller = Caller { submitter, reports };
        Self { submitter, caller, backlogs: BTreeMap::new(), waiting: 0, outage: None, has_queued: false }
    }

    pub(super) async fn run(mut self, input: Input) {
        let mut input = Some(input);
        let mut waits = FuturesUnordered::<BoxFuture<'a, (QuotaScope, OwnedMutexGuard<()>)>>::new();
        loop {
            self.take_in_ready(&mut input);
            while let Some(Some((scope, lock))) = waits.next().now_or_never() {
                self.end_wait(&scope, lock);
            }
            if self.caller.has_gone() {
                return drop(self.caller.reports.send(Report::Stopped(shut_down())));
            }
            // The oldest spec goes first.
            let ready = self.backlogs.iter().filter(|(_, backlog)| !backlog.is_waiting_for_room);
            if let Some((scope, _)) = ready.min_by_key(|(_, backlog)| backlog.first().map(|item| item.place))
            {
                let scope = scope.clone();
                waits.extend(self.round(scope).await);
                tokio::task::coop::consume_budget().await;
                continue;
            }
            self.sweep().await;
            if input.is_none() && self.backlogs.is_empty() {
                return;
            }
            let next = async {
                match &mut input {
                    Some(input) if self.waiting < MOST_WAITING => input.next().await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                () = self.caller.until_gone() => {}
                Some((scope, lock)) = waits.next() => self.end_wait(&scope, lock),
                next = next => {
                    self.outage = None;
                    match next {
                        Some(next) => {
                            let _ = self.caller.reports.send(Report::Taken(1));
                            self.take_in(next);
                        }
                        None => input = None,
                    }
                }
            }
        }
    }

    /// Takes in the specs that the stream has ready, so that they can be packed together.
    fn take_in_ready(&mut self, input: &mut Option<Input>) {
        let mut ready = Vec::new();
        // Topping up only now and then keeps arrays large.
        while let Some(stream) =
            input.as_mut().filter(|_| self.waiting <= MOST_WAITING / 2 && ready.len() < MOST_WAITING)
        {
            // tokio's channels would otherwise give way after a hundred or so.
            match tokio::task::coop::unconstrained(stream.next()).now_or_never() {
                Some(Some(next)) => ready.push(next),
                Some(None) => *input = None,
                None => break,
            }
        }
        if !ready.is_empty() {
            let _ = self.caller.reports.send(Report::Taken(ready.len()));
        }
        for next in ready {
            self.take_in(next);
        }
    }

    fn take_in(&mut self, (place, item): (usize, Result<Item>)) {
        let item = match item {
            Ok(item) => item,
            Err(error) => return drop(self.caller.reports.send(Report::Result(place, Err(error)))),
        };
        let backlog = self.backlogs.entry(QuotaScope::of(&item.template.spec)).or_default();
        backlog.items.entry(item.template.serial).or_default().push_back(item);
        self.waiting += 1;
    }

    fn end_wait(&mut self, scope: &QuotaScope, lock: OwnedMutexGuard<()>) {
        if let Some(backlog) = self.backlogs.get_mut(scope) {
            (backlog.is_waiting_for_room, backlog.quota_lock) = (false, Some(lock));
        }
    }

    async fn sweep(&mut self) {
        if std::mem::take(&mut self.has_queued)
            && let Ok(site) = self.submitter.cluster.site().await
            && let Err(error) = self.submitter.sweep_if_due(site).await
        {
            tracing::warn!(%error, "old notes stay for now");
        }
    }

    /// Runs a round for one backlog. If its quota is full, this gives the wait until it may try again.
    async fn round(&mut self, scope: QuotaScope) -> Option<BoxFuture<'a, (QuotaScope, OwnedMutexGuard<()>)>> {
        let mut backlog = self.backlogs.remove(&scope)?;
        let refusal = match self.try_round(&mut backlog).await {
            Ok(refusal) => refusal,
            Err(error) => {
                self.fail_templates(&mut backlog, |_| true, &error);
                None
            }
        };
        if backlog.items.is_empty() {
            return None;
        }
        let wait = refusal.map(|refusal| {
            self.submitter.tracker.tell(&Event::WaitingForRoom(refusal));
            self.wait_for_room(scope.clone(), &mut backlog)
        });
        self.backlogs.insert(scope, backlog);
        wait
    }

    fn fail_templates(&mut self, backlog: &mut Backlog, is_failed: impl Fn(usize) -> bool, error: &Error) {
        for (_, items) in backlog.items.extract_if(.., |serial, _| is_failed(*serial)) {
            self.waiting -= items.len();
            self.caller.fail(items, error);
        }
    }

    /// Gives the refusal, if the quota has no room for even one job. An error is that of the whole backlog.
    async fn try_round(&mut self, backlog: &mut Backlog) -> Result<Option<Error>> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let site: &Site = self.submitter.cluster.site().await?;
        let slots = self.wait_for_cap(backlog).await?;
        let items = backlog.take(slots.as_ref().map_or(usize::MAX, OwnedSemaphorePermit::num_permits));
        self.waiting -= items.len();

        let end = Round::new(self.submitter, site, self.caller, slots).run(items).await;
        self.waiting += end.again.len();
        backlog.put_back(end.again);
        self.outage = end.outage;
        if !end.taken.is_empty() {
            (self.has_queued, backlog.refused_since) = (true, None);
            backlog.taken.extend(end.taken);
        }
        // A stream may never end.
        if backlog.taken.len() > MOST_WAITING {
            backlog.taken.clear();
        }

        let Some(full) = end.full else {
            backlog.window = backlog.window.map(|window| window.saturating_mul(2));
            return Ok(None);
        };
        backlog.window = Some((full.items / 2).max(1));
        if full.items > 1 {
            return Ok(None);
        }
        match self.why_no_room_will_come(backlog, full.template, full.is_array, &full.refusal).await {
            Some(error) => {
                self.fail_templates(backlog, |serial| serial == full.template, &error);
                Ok(None)
            }
            None => Ok(Some(full.refusal)),
        }
    }

    /// Takes room under the profile's cap on queued jobs, if it has one.
    async fn wait_for_cap(&self, backlog: &Backlog) -> Result<Option<OwnedSemaphorePermit>> {
        let Submitter { gate, tracker, cluster, .. } = self.submitter;
        let (Some(cap), Some(first)) = (gate.cap(), backlog.first().map(Item::tasks)) else {
            return Ok(None);
        };
        let most = first.saturating_add(backlog.window.unwrap_or(self.waiting).min(self.waiting) - 1);
        let mut slots = pin!(gate.slots(first, most));
        if let Some(slots) = (&mut slots).now_or_never() {
            return Ok(slots);
        }
        let full =
            Error::new(ErrorKind::QuotaFull, format!("the profile's cap of {cap} queued jobs is reached"));
        tracker.tell(&Event::WaitingForRoom(full.clone()));
        let limits = &cluster.profile().limits;
        loop {
            tokio::select! {
                biased;
                slots = &mut slots => return Ok(slots),
                () = self.caller.until_gone() => return Err(shut_down()),
                error = tracker.next_failure() => return Err(error.during("wait for room")),
                () = sleep(limits.patience.max(limits.poll_interval)) => if tracker.is_cap_filled_by_held_jobs() {
                    return Err(full.with_hint("they are all held: release or cancel some, or raise `limits.max_queued`"));
                }
            }
        }
    }

    /// The error to give up with, if waiting cannot make room for a template that was refused alone.
    async fn why_no_room_will_come(
        &self,
        backlog: &mut Backlog,
        template: usize,
        is_array: bool,
        refusal: &Error,
    ) -> Option<Error> {
        if backlog.taken.contains(&template) {
            return None;
        }
        let Submitter { cluster, tracker, .. } = self.submitter;
        let is_overdue = backlog.refused_since.get_or_insert_with(Instant::now).elapsed()
            >= cluster.profile().limits.patience;
        let has_own_jobs = tracker.has_jobs();
        if refusal.kind() == ErrorKind::Policy {
            return (!has_own_jobs || is_overdue).then(|| refusal.clone());
        }
        // Others in the account may be using the quota up, or it may be 0.
        let is_cluster_full = refusal.kind() == ErrorKind::ClusterFull;
        if has_own_jobs || !(is_overdue || (is_array && !is_cluster_full)) {
            return None;
        }
        let queued = cluster.jobs(&JobQuery::mine()).await.ok()?;
        let hint = match is_array {
            _ if is_cluster_full => {
                "none of your jobs is queued; submit it again later, or in smaller arrays"
            }
            true => "the array alone is over the quota: use `submit_all`, which splits",
            false => "none of your jobs is queued, so check the limits of the account",
        };
        queued.states().all(|(_, state)| state.is_final()).then(|| refusal.clone().with_hint(hint))
    }

    fn wait_for_room(
        &self,
        scope: QuotaScope,
        backlog: &mut Backlog,
    ) -> BoxFuture<'a, (QuotaScope, OwnedMutexGuard<()>)> {
        let submitter = self.submitter;
        let interval = submitter.cluster.profile().limits.poll_interval;
        backlog.pause = (backlog.pause * 2).clamp(interval / 10, interval * 3);
        backlog.is_waiting_for_room = true;
        let (held, pause, some_end) =
            (backlog.quota_lock.take(), backlog.pause, submitter.tracker.next_end());
        Box::pin(async move {
            let lock = match held {
                Some(lock) => lock,
                None => submitter.gate.quota_lock(&scope).lock_owned().await,
            };
            let _ = timeout(pause, some_end).await;
            (scope, lock)
        })
    }
}
