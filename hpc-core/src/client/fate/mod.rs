//! What became of a job. Waiting, status, events, keys, labels and dependencies all get their answer from [`decide`].
//!
//! [`gather`] collects the evidence, and [`identify`] first finds out which submission a bare id means.

mod by_state;
mod gather;
mod identify;
mod subject;

use std::{sync::Arc, time::Duration};

pub(super) use by_state::{ByState, by_states};
pub(super) use gather::{
    found_logs, investigate, mark_memory_kills, note_ends, notes_of, of_listed, query_for, traces_of,
    with_own_word,
};
pub(super) use identify::{
    fits_without_tag, identify, origin_of, restore_tags, restore_tags_of_other_routes,
};
pub(super) use subject::Subject;

use super::cluster::retry::is_an_outage;
use crate::{Error, JobRecord, JobState, state::notes::TaskNotes};

/// What one source says.
#[derive(Clone, Debug, Default)]
enum Evidence<T> {
    Found(T),
    /// The source was read, and has nothing.
    #[default]
    Absent,
    /// The source could not be read. That proves nothing.
    Unknown(Error),
}

impl<T> Evidence<T> {
    fn found(&self) -> Option<&T> {
        if let Self::Found(value) = self { Some(value) } else { None }
    }

    fn error(&self) -> Option<&Error> {
        if let Self::Unknown(error) = self { Some(error) } else { None }
    }
}

/// All that is known of one job at one time.
#[derive(Clone, Debug, Default)]
struct Facts {
    queue: Evidence<Arc<JobRecord>>,
    /// `None` where the cluster keeps none.
    history: Option<Evidence<Arc<JobRecord>>>,
    /// Whether that record was matched without a tag or an exact time.
    is_history_likely_only: bool,
    /// Whether the job is a task that history lacks although it has others of its array, on a scheduler that
    /// forgets cancelled tasks.
    was_dropped_from_array: bool,
    /// The job's latest receipt, as a record.
    receipt: Evidence<Box<JobRecord>>,
    /// How long ago that receipt says the job ended.
    receipt_age: Duration,
    notes: Evidence<TaskNotes>,
    /// How long it has been gone from the queue.
    absent_for: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// The live queue has it, ended or not.
    InQueue(Arc<JobRecord>),
    /// It has left the queue, and this is how it ended.
    Ended(Arc<JobRecord>),
    /// It has left the queue, and evidence may still come. The error is that of a source that could not be read.
    Unsettled(Option<Error>),
    /// The queue could not be read.
    Unknown(Error),
}

/// The scheduler's word comes first: the queue, and then history. History gets `grace` to catch up before the job's
/// own word counts, and only when every source has been read and has nothing is the job lost.
fn decide(subject: &Subject, facts: &Facts, grace: Duration) -> Fate {
    match &facts.queue {
        Evidence::Found(record) => return Fate::InQueue(completed(record, subject, facts)),
        Evidence::Unknown(error) => return Fate::Unknown(error.clone()),
        Evidence::Absent => {}
    }
    let is_overdue = facts.absent_for >= grace;
    let history = facts.history.as_ref().and_then(Evidence::found);
    if let Some(record) = history
        && record.state.is_final()
        && (is_overdue || !facts.is_history_likely_only)
    {
        return Fate::Ended(completed(record, subject, facts));
    }

    let history_error = facts.history.as_ref().and_then(Evidence::error);
    let error = history_error.or(facts.receipt.error()).or(facts.notes.error()).cloned();
    let has_started = history.is_some_and(|record| !record.state.is_waiting());
    let was_cancelled = subject.was_cancelled || facts.notes.found().is_some_and(|notes| notes.was_cancelled);
    let has_waited = is_overdue || facts.history.is_none();

    let own = match own_word(subject, facts) {
        // Another client has weighed the evidence already.
        Some(OwnWord::Noted(record)) => Some(record),
        Some(OwnWord::Receipt(record)) if record.signal.is_none() => {
            (has_waited || facts.receipt_age >= grace).then_some(record)
        }
        Some(OwnWord::Receipt(record)) if was_cancelled => {
            has_waited.then_some(JobRecord { state: JobState::Cancelled, ..record })
        }
        // Only the scheduler knows why it sent the signal.
        Some(OwnWord::Receipt(record)) => {
            (has_waited && !history_error.is_some_and(is_an_outage)).then_some(record)
        }
        None if facts.receipt.error().is_some() => None,
        None if was_cancelled => {
            let never_ran = subject.was_cancelled && subject.last_state.is_waiting() && !has_started;
            (has_waited || never_ran).then(|| JobRecord::new(subject.id.clone(), JobState::Cancelled))
        }
        None if !is_overdue || error.is_some() => None,
        None if facts.was_dropped_from_array && !has_started && facts.receipt.found().is_none() => {
            let record = JobRecord::new(subject.id.clone(), JobState::Cancelled);
            Some(record.with_reason("removed from its array before it started"))
        }
        None => {
            let record = JobRecord::new(subject.id.clone(), JobState::Lost);
            Some(record.with_reason("the scheduler has no record of its end, and it left no receipt of one"))
        }
    };
    match own {
        Some(record) => {
            let trace = record.trace.clone().or_else(|| facts.receipt.found()?.trace.clone());
            Fate::Ended(Arc::new(JobRecord {
                comment: subject.tag().map(ToString::to_string),
                trace,
                ..record
            }))
        }
        None => Fate::Unsettled(error),
    }
}

/// What the state folder says of the end of a job's last attempt.
enum OwnWord {
    Receipt(JobRecord),
    Noted(JobRecord),
}

fn own_word(subject: &Subject, facts: &Facts) -> Option<OwnWord> {
    let noted = facts.notes.found().and_then(|notes| notes.end.as_ref());
    match (&facts.receipt, noted) {
        (Evidence::Unknown(_), _) => None,
        // An attempt that was killed outright leaves the receipt of its start behind.
        (Evidence::Found(receipt), Some(noted))
            if receipt.attempt <= noted.attempt && !receipt.state.is_final() =>
        {
            Some(OwnWord::Noted(noted.record(&subject.id)))
        }
        (Evidence::Found(receipt), _) => {
            receipt.state.is_final().then(|| OwnWord::Receipt((**receipt).clone()))
        }
        (Evidence::Absent, noted) => Some(OwnWord::Noted(noted?.record(&subject.id))),
    }
}

/// Whether the job itself may know more of its failure than this record does.
fn may_lack_cause(record: &JobRecord) -> bool {
    record.state == JobState::Failed && (record.signal.is_none() || record.start_failure.is_some())
}

/// After a preemption with a grace time, Slurm 24.11 calls every later attempt preempted, also one that ends by itself.
/// Only a job with a number of attempts says that it was preempted, and such a one knows when it has finished.
fn is_still_marked_preempted(record: &JobRecord, own: &JobRecord) -> bool {
    let mut attempts = own.trace.iter().flat_map(|trace| &trace.0);
    record.state == JobState::Preempted
        && matches!(own.state, JobState::Completed | JobState::Failed)
        && attempts.any(|attempt| attempt.state == JobState::Preempted)
}

/// Adds what the job saw and used, why it never started or finished, and its true exit code, which accounting on some
/// releases drops or alters.
fn completed(record: &Arc<JobRecord>, subject: &Subject, facts: &Facts) -> Arc<JobRecord> {
    let mut record = record.clone();
    if !record.state.is_final() {
        return record;
    }
    let own = own_word(subject, facts).map(|(OwnWord::Receipt(own) | OwnWord::Noted(own))| own);
    let traces = own.iter().chain(facts.receipt.found().map(Box::as_ref)).map(|own| &own.trace);
    if let (None, Some(trace)) = (&record.trace, traces.flatten().next()) {
        Arc::make_mut(&mut record).trace = Some(trace.clone());
    }
    let Some(own) = own.filter(|own| own.attempt >= record.attempt) else { return record };
    if own.attempt > record.attempt {
        Arc::make_mut(&mut record).attempt = own.attempt;
    }
    if !own.seen_gpus.is_empty() {
        Arc::make_mut(&mut record).seen_gpus.clone_from(&own.seen_gpus);
    }
    let is_unfinished =
        may_lack_cause(&record) && matches!(own.state, JobState::Timeout | JobState::Preempted);
    if may_lack_cause(&record) && own.state == JobState::Failed {
        let record = Arc::make_mut(&mut record);
        if record.signal.is_none() {
            record.exit_code = own.exit_code.or(record.exit_code);
        }
        record.failed_rank = own.failed_rank;
        if own.start_failure.is_some() {
            (record.start_failure, record.reason) = (own.start_failure, own.reason);
        }
    } else if is_unfinished || is_still_marked_preempted(&record, &own) {
        let record = Arc::make_mut(&mut record);
        (record.state, record.exit_code) = (own.state, own.exit_code);
    }
    record
}

#[cfg(test)]
mod tests {
    use super::{Evidence::*, *};
    use crate::{ErrorKind, JobId, JobState::*, state::notes::NotedEnd};

    const GRACE: Duration = Duration::from_secs(60);

    fn record(state: JobState) -> JobRecord {
        JobRecord::new(JobId::new(7), state)
    }

    fn listed(state: JobState) -> Evidence<Arc<JobRecord>> {
        Found(Arc::new(record(state)))
    }

    fn receipt(state: JobState, attempt: u32, signal: Option<i32>) -> Evidence<Box<JobRecord>> {
        Found(Box::new(JobRecord { attempt, signal, ..record(state) }))
    }

    fn noted(state: JobState) -> Evidence<TaskNotes> {
        Found(TaskNotes { end: Some(NotedEnd::of(&record(state), None)), ..TaskNotes::default() })
    }

    fn down<T>() -> Evidence<T> {
        Evidence::Unknown(Error::new(ErrorKind::Unavailable, "down"))
    }

    fn told(subject: &Subject, facts: &Facts) -> String {
        match decide(subject, facts, GRACE) {
            Fate::InQueue(record) => format!("queued as {}", record.state),
            Fate::Ended(record) => record.state.to_string(),
            Fate::Unsettled(_) => "unsettled".into(),
            Fate::Unknown(_) => "unknown".into(),
        }
    }

    #[test]
    fn each_kind_of_evidence_has_its_rank_and_its_time() {
        let subject = Subject::new(JobId::new(7), Arc::default());
        let none = Facts::default;
        let kept = |history| Facts { history: Some(history), ..none() };
        let cancel = || Found(TaskNotes { was_cancelled: true, ..TaskNotes::default() });
        // The facts, and what is told at once and after the grace.
        let table = [
            (
                Facts { queue: listed(Running), ..kept(listed(Failed)) },
                "queued as running",
                "queued as running",
            ),
            (Facts { queue: down(), ..kept(listed(Failed)) }, "unknown", "unknown"),
            (Facts { receipt: receipt(Completed, 0, None), ..kept(listed(Timeout)) }, "timeout", "timeout"),
            (Facts { is_history_likely_only: true, ..kept(listed(Failed)) }, "unsettled", "failed"),
            (Facts { receipt: receipt(Completed, 0, None), ..kept(Absent) }, "unsettled", "completed"),
            (
                Facts { receipt: receipt(Failed, 0, None), receipt_age: GRACE, ..kept(down()) },
                "failed",
                "failed",
            ),
            (Facts { receipt: receipt(Completed, 0, None), ..none() }, "completed", "completed"),
            (Facts { receipt: receipt(Timeout, 0, Some(15)), ..kept(down()) }, "unsettled", "unsettled"),
            (
                Facts { receipt: receipt(Timeout, 0, Some(15)), notes: cancel(), ..none() },
                "cancelled",
                "cancelled",
            ),
            (
                Facts { receipt: receipt(Completed, 0, None), notes: cancel(), ..none() },
                "completed",
                "completed",
            ),
            (Facts { notes: cancel(), ..kept(Absent) }, "unsettled", "cancelled"),
            (Facts { notes: noted(OutOfMemory), ..kept(Absent) }, "out_of_memory", "out_of_memory"),
            (
                Facts { notes: noted(Failed), receipt: receipt(Running, 0, None), ..none() },
                "failed",
                "failed",
            ),
            (
                Facts { notes: noted(Completed), receipt: receipt(Running, 1, None), ..none() },
                "unsettled",
                "lost",
            ),
            (Facts { notes: noted(Completed), receipt: down(), ..none() }, "unsettled", "unsettled"),
            (Facts { notes: down(), ..none() }, "unsettled", "unsettled"),
            (kept(down()), "unsettled", "unsettled"),
            (kept(listed(Running)), "unsettled", "lost"),
            (Facts { was_dropped_from_array: true, ..kept(Absent) }, "unsettled", "cancelled"),
            (none(), "unsettled", "lost"),
        ];
        for (row, (facts, at_once, later)) in table.into_iter().enumerate() {
            let overdue = Facts { absent_for: GRACE, ..facts.clone() };
            assert_eq!((&*told(&subject, &facts), &*told(&subject, &overdue)), (at_once, later), "row {row}");
        }
    }

    #[test]
    fn a_job_that_was_cancelled_while_it_waited_needs_no_history() {
        let subject = Subject {
            was_cancelled: true,
            last_state: Pending,
            ..Subject::new(JobId::new(7), Arc::default())
        };
        assert_eq!(told(&subject, &Facts { history: Some(Absent), ..Facts::default() }), "cancelled");
        assert_eq!(
            told(&subject, &Facts { history: Some(listed(Running)), ..Facts::default() }),
            "unsettled"
        );
    }

    #[test]
    fn a_failure_takes_its_exit_code_from_the_receipt() {
        let facts = Facts {
            history: Some(Found(Arc::new(record(Failed).with_exit_code(11)))),
            receipt: Found(Box::new(record(Failed).with_exit_code(139))),
            ..Facts::default()
        };
        let fate = decide(&Subject::new(JobId::new(7), Arc::default()), &facts, GRACE);
        assert_eq!(fate, Fate::Ended(Arc::new(record(Failed).with_exit_code(139))));
    }
}
