//! Streams of changes. Each reader has its own inbox, with at most one entry for a job.

use std::{
    collections::{HashSet, VecDeque},
    fmt,
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
};

use futures_util::{Stream, StreamExt};

use super::Task;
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
    /// Submissions are waiting, because the site's quota or the profile's cap is full.
    WaitingForRoom(Error),
    /// Submissions are waiting, because another process is submitting with the same keys.
    WaitingForKey(Error),
    /// A submission or a cancel is waiting, because the scheduler does not answer.
    WaitingForScheduler(Error),
}

impl Event {
    /// The key of the job that it is about, if it is about one that has a key.
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Changed(record) => record.key.as_deref(),
            Self::Ended(outcome) => outcome.key(),
            _ => None,
        }
    }

    /// What holds the client up, if the event is about that. Show it to whoever is waiting.
    pub fn cause_of_wait(&self) -> Option<&Error> {
        match self {
            Self::Changed(_) | Self::Ended(_) => None,
            Self::PollFailed(error)
            | Self::WaitingForRoom(error)
            | Self::WaitingForKey(error)
            | Self::WaitingForScheduler(error) => Some(error),
        }
    }
}

/// A stream of [`Event`]s.
///
/// A slow reader holds up nobody. It skips states that have passed, and never misses an end.
///
/// It ends early if the client is shut down, or after [`Event::PollFailed`] if the backend keeps panicking, as a mock
/// does on a call that it does not expect.
pub struct Events {
    inbox: Arc<Inbox>,
    /// For one job: the serials of its tasks that have yet to end.
    open: Option<HashSet<u64>>,
    /// Those tasks, which stay followed.
    _tasks: Arc<[Arc<Task>]>,
}

#[derive(Default)]
pub(super) struct Inbox(Mutex<Unread>);

#[derive(Default)]
struct Unread {
    notices: Vec<Event>,
    tasks: VecDeque<Arc<Task>>,
    serials: HashSet<u64>,
    is_closed: bool,
    reader: Option<Waker>,
}

impl Inbox {
    fn deliver(&self, add: impl FnOnce(&mut Unread)) {
        let mut unread = lock(&self.0);
        add(&mut unread);
        if let Some(reader) = unread.reader.take() {
            reader.wake();
        }
    }

    fn deliver_task(&self, task: &Arc<Task>) {
        self.deliver(|unread| {
            if unread.serials.insert(task.serial) {
                unread.tasks.push_back(task.clone());
            }
        });
    }
}

#[derive(Default)]
pub(super) struct Readers(Mutex<Inboxes>);

#[derive(Default)]
struct Inboxes {
    all: Vec<Weak<Inbox>>,
    of_all_jobs: Vec<Weak<Inbox>>,
    is_closed: bool,
}

fn alive(inboxes: &mut Vec<Weak<Inbox>>) -> Vec<Arc<Inbox>> {
    inboxes.retain(|inbox| inbox.strong_count() > 0);
    inboxes.iter().filter_map(Weak::upgrade).collect()
}

impl Readers {
    pub(super) fn follow_all_jobs(&self) -> bool {
        !alive(&mut lock(&self.0).of_all_jobs).is_empty()
    }

    pub(super) fn tell_of(&self, tasks: &[Arc<Task>]) {
        let of_all_jobs = alive(&mut lock(&self.0).of_all_jobs);
        for task in tasks {
            let mut status = task.status();
            let (own, is_published) = (alive(&mut status.readers), status.is_published);
            drop(status);
            for inbox in own.iter().chain(if is_published { &of_all_jobs[..] } else { &[] }) {
                inbox.deliver_task(task);
            }
        }
    }

    pub(super) fn tell(&self, notice: &Event) {
        let inboxes = alive(&mut lock(&self.0).all);
        for inbox in inboxes {
            inbox.deliver(|unread| {
                unread.notices.retain(|old| std::mem::discriminant(old) != std::mem::discriminant(notice));
                unread.notices.push(notice.clone());
            });
        }
    }

    pub(super) fn close(&self) {
        lock(&self.0).is_closed = true;
        self.end_streams();
    }

    /// Ends the streams that are open, once they have been read.
    pub(super) fn end_streams(&self) {
        for inbox in alive(&mut lock(&self.0).all) {
            inbox.deliver(|unread| unread.is_closed = true);
        }
    }

    fn open_inbox(&self) -> Arc<Inbox> {
        let mut inboxes = lock(&self.0);
        let inbox = Arc::new(Inbox(Mutex::new(Unread { is_closed: inboxes.is_closed, ..Unread::default() })));
        // Clearing out only when the list would have to grow keeps many subscriptions linear.
        if inboxes.all.len() == inboxes.all.capacity() {
            inboxes.all.retain(|inbox| inbox.strong_count() > 0);
        }
        inboxes.all.push(Arc::downgrade(&inbox));
        inbox
    }

    pub(super) fn of_no_job(&self) -> Events {
        Events { inbox: self.open_inbox(), open: None, _tasks: Arc::new([]) }
    }

    pub(super) fn of_all_jobs(&self) -> Events {
        let inbox = self.open_inbox();
        lock(&self.0).of_all_jobs.push(Arc::downgrade(&inbox));
        Events { inbox, open: None, _tasks: Arc::new([]) }
    }

    pub(super) fn of_tasks(&self, tasks: Arc<[Arc<Task>]>) -> Events {
        let inbox = self.open_inbox();
        for task in tasks.iter() {
            task.status().readers.push(Arc::downgrade(&inbox));
            inbox.deliver_task(task);
        }
        let open = tasks.iter().map(|task| task.serial).collect();
        Events { inbox, open: Some(open), _tasks: tasks }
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
        let Self { inbox, open, .. } = self.get_mut();
        if open.as_ref().is_some_and(HashSet::is_empty) {
            return Poll::Ready(None);
        }
        let mut unread = lock(&inbox.0);
        if let Some(notice) = unread.notices.pop() {
            return Poll::Ready(Some(notice));
        }
        let Some(task) = unread.tasks.pop_front() else {
            if unread.is_closed {
                return Poll::Ready(None);
            }
            unread.serials.shrink_to_fit();
            unread.tasks.shrink_to_fit();
            unread.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        unread.serials.remove(&task.serial);
        let record = task.record();
        if !record.state.is_final() {
            return Poll::Ready(Some(Event::Changed(record)));
        }
        if let Some(open) = open {
            open.remove(&task.serial);
        }
        Poll::Ready(Some(Event::Ended(Outcome(record))))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
