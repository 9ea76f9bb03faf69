//! Streams of changes. Each reader has its own queue, with at most one entry for a job.

use std::{
    collections::{HashSet, VecDeque},
    fmt,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
};

use futures_util::{Stream, StreamExt};

use super::{Client, watch::Watch};
use crate::{Error, JobRecord, Outcome, lock};

/// Something that happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A job or task has a new state or attempt, and has not ended.
    Changed(Arc<JobRecord>),
    /// A job or task has ended.
    Ended(Outcome),
    /// A poll failed. No state was changed, and polling goes on.
    PollFailed(Error),
    /// Submissions are waiting, because the site's quota is full.
    WaitingForRoom(Error),
}

/// A stream of [`Event`]s.
///
/// A slow reader holds up nobody. It skips states that have passed, and never misses an end.
pub struct Events {
    queue: Arc<Queue>,
    /// For one job: its tasks that have yet to end.
    open: Option<HashSet<usize>>,
    _held: (Client, Arc<[Arc<Watch>]>),
}

#[derive(Default)]
pub(super) struct Queue(Mutex<Unread>);

#[derive(Default)]
struct Unread {
    notices: Vec<Event>,
    jobs: VecDeque<Arc<Watch>>,
    queued: HashSet<usize>,
    reader: Option<Waker>,
}

fn address(watch: &Arc<Watch>) -> usize {
    Arc::as_ptr(watch).addr()
}

impl Queue {
    fn push(&self, add: impl FnOnce(&mut Unread)) {
        let mut unread = lock(&self.0);
        add(&mut unread);
        unread.reader.take().into_iter().for_each(Waker::wake);
    }

    fn push_job(&self, watch: &Arc<Watch>) {
        self.push(|unread| {
            if unread.queued.insert(address(watch)) {
                unread.jobs.push_back(watch.clone());
            }
        });
    }
}

#[derive(Default)]
pub(super) struct Subscribers {
    to_all_jobs: Mutex<Vec<Weak<Queue>>>,
    to_notices: Mutex<Vec<Weak<Queue>>>,
}

fn alive(queues: &mut Vec<Weak<Queue>>) -> Vec<Arc<Queue>> {
    queues.retain(|queue| queue.strong_count() > 0);
    queues.iter().filter_map(Weak::upgrade).collect()
}

impl Subscribers {
    pub(super) fn follow_all_jobs(&self) -> bool {
        !alive(&mut lock(&self.to_all_jobs)).is_empty()
    }

    pub(super) fn tell_of(&self, watch: &Arc<Watch>) {
        let own = alive(&mut watch.status().followers);
        own.into_iter().chain(alive(&mut lock(&self.to_all_jobs))).for_each(|queue| queue.push_job(watch));
    }

    pub(super) fn tell(&self, notice: &Event) {
        for queue in alive(&mut lock(&self.to_notices)) {
            queue.push(|unread| {
                unread.notices.retain(|old| std::mem::discriminant(old) != std::mem::discriminant(notice));
                unread.notices.push(notice.clone());
            });
        }
    }
}

impl Client {
    /// Changes to every job that this client submits or attaches to, from now on. The stream never ends.
    ///
    /// While it exists, jobs are followed even after their handles are dropped.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// let mut events = client.events();
    /// client.submit(JobSpec::new("true").stdout("/dev/null")).await?;
    /// while let Some(event) = events.next().await {
    ///     if let Event::Ended(outcome) = event {
    ///         assert!(outcome.is_success());
    ///         break;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> Events {
        let events = self.subscribe(Arc::new([]), None);
        lock(&self.0.subscribers.to_all_jobs).push(Arc::downgrade(&events.queue));
        events
    }

    pub(super) fn events_of(&self, watches: Arc<[Arc<Watch>]>) -> Events {
        let events = self.subscribe(watches.clone(), Some(watches.iter().map(address).collect()));
        for watch in watches.iter() {
            watch.status().followers.push(Arc::downgrade(&events.queue));
            events.queue.push_job(watch);
        }
        events
    }

    fn subscribe(&self, watches: Arc<[Arc<Watch>]>, open: Option<HashSet<usize>>) -> Events {
        let queue = Arc::<Queue>::default();
        let mut queues = lock(&self.0.subscribers.to_notices);
        // Clearing out only when the list would have to grow keeps many subscriptions linear.
        if queues.len() == queues.capacity() {
            queues.retain(|queue| queue.strong_count() > 0);
        }
        queues.push(Arc::downgrade(&queue));
        Events { queue, open, _held: (self.clone(), watches) }
    }
}

impl Events {
    /// The next event. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Event> {
        StreamExt::next(self).await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let Self { queue, open, .. } = self.get_mut();
        if open.as_ref().is_some_and(HashSet::is_empty) {
            return Poll::Ready(None);
        }
        let mut unread = lock(&queue.0);
        if let Some(notice) = unread.notices.pop() {
            return Poll::Ready(Some(notice));
        }
        let Some(watch) = unread.jobs.pop_front() else {
            unread.queued.shrink_to_fit();
            unread.jobs.shrink_to_fit();
            unread.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        unread.queued.remove(&address(&watch));
        let record = watch.record();
        if !record.state.is_final() {
            return Poll::Ready(Some(Event::Changed(record)));
        }
        open.iter_mut().for_each(|open| _ = open.remove(&address(&watch)));
        Poll::Ready(Some(Event::Ended(Outcome(record))))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
