//! The jobs that have not ended, and the rules by which observations change them.
//!
//! Nothing here waits or reads a clock. A tick is a number that is higher each time, and orders observations.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::task::{NewTask, Phase, Task};
use crate::{
    Action, Capabilities, JobId, JobQuery, JobRecord, JobState, Listing,
    client::fate::{Fate, query_for},
    origin::Origin,
    state::record::Receipt,
};

/// Slurm shows NODE_FAIL and PREEMPTED for a moment before it requeues a job.
pub(super) const DOUBT: Duration = Duration::from_secs(1);

/// Up to this many jobs that changed without ending get their details too.
pub(super) const FEW: usize = 100;

type Key = (JobId, u64);

fn key(task: &Task) -> Key {
    (task.id.clone(), task.serial)
}

#[derive(Default)]
pub(super) struct Table {
    open: BTreeMap<Key, Arc<Task>>,
    /// Those that are not known to be waiting in the queue.
    active: BTreeSet<Key>,
    /// Those that seem to be ending, with how many early polls each has had.
    ending: BTreeMap<Key, u8>,
    /// By whole id: how many tasks are open, and the origin of one.
    jobs: BTreeMap<JobId, (usize, Arc<Origin>)>,
    tick: u64,
    /// Those whose state or attempt has changed since this was last emptied.
    pub(super) changed: Vec<Arc<Task>>,
}

/// The jobs that a listing of states has left questions about.
#[derive(Default)]
pub(super) struct Questions {
    pub(super) need_details: Vec<Arc<Task>>,
    pub(super) absent: Vec<Arc<Task>>,
}

impl Table {
    pub(super) fn tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn tasks(&self) -> impl Iterator<Item = &Arc<Task>> {
        self.open.values()
    }

    /// A job, or the tasks of an array.
    pub(super) fn covered_by<'a>(&'a self, id: &'a JobId) -> impl Iterator<Item = &'a Arc<Task>> {
        self.open.range((id.clone(), 0)..).map(|(_, task)| task).take_while(|task| id.covers(&task.id))
    }

    pub(super) fn find(&self, id: &JobId, origin: &Origin) -> Option<Arc<Task>> {
        let is_same = |other: &Origin| {
            other.tag == origin.tag && (origin.tag.is_some() || other.submitted == origin.submitted)
        };
        self.covered_by(id).find(|task| task.id == *id && is_same(&task.origin)).cloned()
    }

    /// Adds a task, or gives the one that already follows the same job.
    pub(super) fn add(&mut self, new: NewTask, now: Instant) -> Arc<Task> {
        if new.slot.is_none()
            && let Some(task) = self.find(&new.id, &new.origin)
        {
            return task;
        }
        let task = Arc::new(Task::new(new, self.tick(), now));
        self.insert(&task);
        task
    }

    fn insert(&mut self, task: &Arc<Task>) {
        if self.open.insert(key(task), task.clone()).is_none() {
            self.jobs.entry(task.id.whole()).or_insert_with(|| (0, task.origin.clone())).0 += 1;
        }
        if !task.state().is_waiting() {
            self.active.insert(key(task));
        }
    }

    fn remove(&mut self, key: &Key) {
        self.active.remove(key);
        self.ending.remove(key);
        let whole = key.0.whole();
        if self.open.remove(key).is_some()
            && let Some((count, _)) = self.jobs.get_mut(&whole)
        {
            *count -= 1;
            if *count == 0 {
                self.jobs.remove(&whole);
            }
        }
    }

    /// Stops following the jobs to which nobody has a handle, unless a cap counts them or events are to tell of them.
    pub(super) fn forget_unwanted(&mut self, has_event_readers: bool) {
        let is_wanted = |task: &Arc<Task>| {
            Arc::strong_count(task) > 1 || {
                let status = task.status();
                status.slot.is_some() || (has_event_readers && status.is_published)
            }
        };
        let unwanted: Vec<Key> = self.tasks().filter(|task| !is_wanted(task)).map(|task| key(task)).collect();
        for key in unwanted {
            self.remove(&key);
        }
    }

    pub(super) fn states_query(&self, skips_waiting: bool) -> JobQuery {
        let query = query_for(self.jobs.iter().map(|(id, (_, origin))| (id.clone(), &**origin)));
        JobQuery { skips_waiting, ..query.state_only() }
    }

    /// Takes in the answer to a [`states_query`](Self::states_query) that was made at this tick.
    pub(super) fn observe_states(
        &mut self,
        listing: Listing,
        skips_waiting: bool,
        capabilities: &Capabilities,
        tick: u64,
        now: Instant,
    ) -> Questions {
        let has_unreadable_rows = !listing.unreadable.is_empty();
        let mut rows = States::new(listing);
        let is_complete = !skips_waiting || rows.rows.iter().any(|(_, state)| state.is_waiting());
        let in_part;
        let tasks: Box<dyn Iterator<Item = &Arc<Task>>> = if is_complete {
            Box::new(self.open.values())
        } else {
            let listed = rows.rows.iter().flat_map(|(id, _)| self.covered_by(id)).map(|task| key(task));
            in_part = listed.chain(self.active.iter().cloned()).collect::<BTreeSet<Key>>();
            Box::new(in_part.iter().filter_map(|key| self.open.get(key)))
        };

        let (mut questions, mut moved) = (Questions::default(), Vec::new());
        for task in tasks.filter(|task| task.serial < tick) {
            let mut status = task.status();
            match rows.state_of(&task.id) {
                Some(state) if state.is_final() || status.phase != Phase::Queued => {
                    questions.need_details.push(task.clone())
                }
                Some(state) => {
                    status.seen = now;
                    let may_be_held = (state, status.state) == (JobState::Pending, JobState::Held);
                    if !may_be_held && (state != status.state || status.lacks_details) {
                        status.lacks_details = false;
                        moved.push((task.clone(), state));
                    }
                }
                // Asked for by name, the job is either read or reported as unreadable. It may also wait again.
                None if has_unreadable_rows || !is_complete => questions.need_details.push(task.clone()),
                None => {
                    status.was_cancelled |= capabilities.forgets_cancelled_tasks
                        && status.state.is_waiting()
                        && status.phase == Phase::Queued
                        && task.origin.is_first_hand
                        && now - status.seen < capabilities.keeps_ended_jobs
                        && rows.has_tasks_of(&task.id);
                    questions.absent.push(task.clone());
                }
            }
        }
        if moved.len() <= FEW {
            questions.need_details.extend(moved.into_iter().map(|(task, _)| task));
        } else {
            for (task, state) in moved {
                if task.status().valid_from < tick {
                    self.set(&task, state, None);
                }
            }
        }
        questions
    }

    /// Takes in what was found of a job by questions that were asked at this tick.
    pub(super) fn observe_fate(&mut self, task: &Arc<Task>, fate: Fate, tick: u64, now: Instant) {
        let mut status = task.status();
        if status.valid_from > tick || status.state.is_final() {
            return;
        }
        let record = match (fate, status.phase) {
            (Fate::Unknown(_), _) | (Fate::Unsettled(_), Phase::Absent(_)) => return,
            (Fate::Unsettled(_), _) => {
                status.phase = Phase::Absent(now);
                self.active.insert(key(task));
                return;
            }
            (Fate::Ended(record), _) => {
                status.phase = Phase::Absent(now);
                record
            }
            (Fate::InQueue(record), phase) => {
                (status.seen, status.confirmed, status.phase) = (now, now, Phase::Queued);
                let since = if let Phase::Doubted(since) = phase { since } else { now };
                if matches!(record.state, JobState::NodeFailure | JobState::Preempted) && now - since < DOUBT
                {
                    status.phase = Phase::Doubted(since);
                    self.active.insert(key(task));
                    return;
                }
                record
            }
        };
        drop(status);
        self.set(task, record.state, Some(record));
    }

    /// Takes in the first state of a job, unless something else has told it meanwhile.
    pub(super) fn observe_first_state(&mut self, task: &Arc<Task>, state: JobState) {
        if task.state() == JobState::Unknown {
            self.set(task, state, None);
        }
    }

    /// Takes a job's own word that it has started.
    pub(super) fn observe_start(&mut self, task: &Arc<Task>, receipt: &Arc<Receipt>) {
        let mut status = task.status();
        if receipt.attempt < status.attempt
            || status.state.is_final()
            || matches!(status.phase, Phase::Absent(_))
        {
            return;
        }
        status.start = Some(receipt.clone());
        if !status.state.is_waiting() && receipt.attempt == status.attempt {
            return;
        }
        let own = receipt.record(&task.id);
        let record = match status.record.as_deref().cloned() {
            Some(known) => JobRecord {
                state: own.state,
                reason: None,
                attempt: own.attempt,
                started: own.started,
                nodes: own.nodes,
                ..known
            },
            None => own,
        };
        (status.valid_from, status.lacks_details) = (self.tick(), true);
        drop(status);
        self.set(task, JobState::Running, Some(Arc::new(record)));
    }

    /// Takes in that the scheduler has done what the caller asked.
    pub(super) fn observe_control(&mut self, task: &Arc<Task>, action: Action) {
        let mut status = task.status();
        let state = match (action, status.state) {
            (Action::Hold, JobState::Pending) => JobState::Held,
            (Action::Release, JobState::Held) => JobState::Pending,
            (Action::Requeue, state) if state.is_final() => {
                let last = status.record.clone();
                status.earlier.extend(last);
                (status.state, status.attempt, status.phase) =
                    (JobState::Pending, status.attempt + 1, Phase::Queued);
                (status.was_cancelled, status.valid_from) = (false, self.tick());
                drop(status);
                self.insert(task);
                return self.changed.push(task.clone());
            }
            (Action::Cancel, _) => return status.was_cancelled |= !matches!(status.phase, Phase::Absent(_)),
            _ => return,
        };
        status.valid_from = self.tick();
        drop(status);
        self.set(task, state, None);
    }

    /// Gives a job that has not ended a new state.
    fn set(&mut self, task: &Arc<Task>, state: JobState, record: Option<Arc<JobRecord>>) {
        let mut status = task.status();
        let has_gone_back =
            matches!(status.state, JobState::Running | JobState::Suspended) && state.is_waiting();
        let counted = record.as_ref().map(|record| record.attempt).filter(|attempt| *attempt > 0);
        let attempt = counted.unwrap_or(status.attempt + u32::from(has_gone_back));
        if (state, attempt) != (status.state, status.attempt) {
            self.changed.push(task.clone());
        }
        if attempt != status.attempt {
            let last = status
                .record
                .clone()
                .filter(|last| last.attempt == status.attempt && !last.state.is_waiting());
            status.earlier.extend(last);
            status.was_cancelled = false;
        }
        (status.state, status.attempt) = (state, attempt);
        if let Some(mut record) = record {
            let own = Arc::make_mut(&mut record);
            (own.id, own.attempt, own.key) = (task.id.clone(), attempt, task.key.as_deref().map(Into::into));
            status.record = Some(record);
        }
        if state.is_final() {
            status.slot = None;
            self.remove(&key(task));
        } else if state.is_waiting() {
            self.active.remove(&key(task));
        } else if self.open.contains_key(&key(task)) {
            self.active.insert(key(task));
        }
    }

    /// Marks a job for early polls, and says whether it is still followed.
    pub(super) fn expect_end(&mut self, task: &Task) -> bool {
        let is_open = self.open.contains_key(&key(task));
        if is_open {
            self.ending.insert(key(task), 0);
        }
        is_open
    }

    /// Counts a poll for the jobs that seem to be ending, and gives them. Those that have had `most` get no more.
    pub(super) fn count_early_poll(&mut self, most: u8) -> Vec<Arc<Task>> {
        let tasks = self.ending.keys().filter_map(|key| self.open.get(key).cloned()).collect();
        self.ending.retain(|_, polls| {
            *polls += 1;
            *polls < most
        });
        tasks
    }

    /// The fewest early polls that a job which is due another has had.
    pub(super) fn fewest_early_polls(&self) -> Option<u8> {
        self.ending.values().min().copied()
    }
}

/// A listing's ids and states, in order of id.
struct States {
    rows: Vec<(JobId, JobState)>,
    /// Tasks are looked up in order too, so the next row is mostly the right one.
    next: usize,
}

impl States {
    fn new(listing: Listing) -> Self {
        let mut rows = listing.brief;
        rows.extend(listing.records.into_iter().map(|record| (record.id, record.state)));
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        Self { rows, next: 0 }
    }

    fn place_of(&self, id: &JobId) -> usize {
        self.rows.partition_point(|(other, _)| other < id)
    }

    fn state_of(&mut self, id: &JobId) -> Option<JobState> {
        let is_next = self.rows.get(self.next).is_some_and(|row| row.0 == *id);
        let place = if is_next { self.next } else { self.place_of(id) };
        self.next = place + 1;
        self.rows.get(place).filter(|row| row.0 == *id).map(|row| row.1)
    }

    fn has_tasks_of(&self, id: &JobId) -> bool {
        self.rows.get(self.place_of(&id.task(0))).is_some_and(|(other, _)| id.whole().covers(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, ErrorKind, JobState::*};

    /// Something that is observed of task `7_0`, a second after the last.
    #[derive(Clone, Copy)]
    enum Step {
        Listed(JobState),
        /// From a question that was asked before the step before.
        ListedLate(JobState),
        Left,
        Accounted(JobState),
        QueueDown,
        Asked(Action),
    }

    fn add(table: &mut Table, index: u32, state: JobState, now: Instant) -> Arc<Task> {
        let origin = Arc::new(Origin { is_first_hand: true, ..Origin::default() });
        table.add(NewTask { state, ..NewTask::new(JobId::new(7).task(index), &origin) }, now)
    }

    fn play(steps: &[Step]) -> (JobState, u32, usize, bool) {
        let (mut table, mut now) = (Table::default(), Instant::now());
        let task = add(&mut table, 0, Pending, now);
        let record = |state| Arc::new(JobRecord::new(task.id.clone(), state));
        let mut last_tick = 0;
        for step in steps {
            now += Duration::from_secs(1);
            let tick = table.tick();
            match *step {
                Step::Listed(state) => table.observe_fate(&task, Fate::InQueue(record(state)), tick, now),
                Step::ListedLate(state) => {
                    table.observe_fate(&task, Fate::InQueue(record(state)), last_tick, now)
                }
                Step::Left => table.observe_fate(&task, Fate::Unsettled(None), tick, now),
                Step::Accounted(state) => table.observe_fate(&task, Fate::Ended(record(state)), tick, now),
                Step::QueueDown => {
                    table.observe_fate(&task, Fate::Unknown(Error::new(ErrorKind::Timeout, "")), tick, now)
                }
                Step::Asked(action) => table.observe_control(&task, action),
            }
            last_tick = tick;
        }
        (task.state(), task.record().attempt, table.changed.len(), table.len() == 1)
    }

    #[test]
    fn observations_give_a_state_an_attempt_and_so_many_events() {
        use Step::*;
        // The steps; and the state, the attempt, how many changes were told, and whether it is still followed.
        let table: [(&[Step], _); 12] = [
            (&[Listed(Pending), Listed(Running), Listed(Running)], (Running, 0, 1, true)),
            (&[Listed(Running), Listed(Failed), Listed(Running)], (Failed, 0, 2, false)),
            (&[Listed(Running), Listed(Pending)], (Pending, 1, 2, true)),
            (&[Listed(Running), QueueDown, Left], (Running, 0, 1, true)),
            (&[Left, Accounted(Completed)], (Completed, 0, 1, false)),
            (&[Listed(Running), Listed(Preempted)], (Running, 0, 1, true)),
            (&[Listed(Running), Listed(Preempted), Listed(Pending)], (Pending, 1, 2, true)),
            (&[Listed(Running), Listed(Preempted), Listed(Preempted)], (Preempted, 0, 2, false)),
            (&[Accounted(NodeFailure)], (NodeFailure, 0, 1, false)),
            (&[Asked(Action::Hold), ListedLate(Pending)], (Held, 0, 1, true)),
            (&[Asked(Action::Cancel)], (Pending, 0, 0, true)),
            (&[Listed(Failed), Asked(Action::Requeue), ListedLate(Failed)], (Pending, 1, 2, true)),
        ];
        for (row, (steps, expected)) in table.into_iter().enumerate() {
            assert_eq!(play(steps), expected, "row {row}");
        }
    }

    #[test]
    fn a_listing_of_states_leaves_only_the_questions_that_it_cannot_answer() {
        let capabilities = Capabilities {
            forgets_cancelled_tasks: true,
            keeps_ended_jobs: Duration::from_secs(300),
            ..Capabilities::new(crate::testing::rules(), "")
        };
        // The task's state, its row and whether waiting jobs were skipped; and what follows.
        let rows = [
            (Pending, Some(Pending), false, "nothing"),
            (Held, Some(Pending), false, "nothing"),
            (Pending, Some(Running), false, "details"),
            (Running, Some(Completed), false, "details"),
            (Running, None, false, "absent"),
            (Pending, None, false, "cancelled"),
            (Pending, None, true, "nothing"),
            (Pending, Some(Running), true, "details"),
            (Running, None, true, "details"),
        ];
        for (row, (state, listed, skips_waiting, expected)) in rows.into_iter().enumerate() {
            let (mut table, now) = (Table::default(), Instant::now());
            let task = add(&mut table, 0, state, now);
            let tick = table.tick();
            let _added_meanwhile = add(&mut table, 2, Pending, now);
            let mut listing = Listing { brief: vec![(task.id.task(1), Running)], ..Listing::default() };
            listing.brief.extend(listed.map(|state| (task.id.clone(), state)));
            let questions = table.observe_states(listing, skips_waiting, &capabilities, tick, now);
            let follows =
                match (questions.need_details.len(), questions.absent.len(), task.status().was_cancelled) {
                    (0, 0, false) => "nothing",
                    (1, 0, false) => "details",
                    (0, 1, false) => "absent",
                    (0, 1, true) => "cancelled",
                    _ => "more",
                };
            assert_eq!(follows, expected, "row {row}");
        }
    }

    #[test]
    fn a_job_is_followed_once_and_only_while_it_is_wanted() {
        let (mut table, now) = (Table::default(), Instant::now());
        let held = add(&mut table, 0, Pending, now);
        assert!(Arc::ptr_eq(&held, &add(&mut table, 0, Unknown, now)));
        add(&mut table, 1, Pending, now).status().is_published = true;
        add(&mut table, 2, Pending, now);
        table.forget_unwanted(true);
        assert_eq!(table.len(), 2);
        table.forget_unwanted(false);
        assert_eq!(table.len(), 1);
        drop(held);
        table.forget_unwanted(false);
        assert!(table.states_query(false).is_empty());
    }
}
