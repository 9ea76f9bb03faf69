//! What has become of each task of a batch. Nothing here reads a file.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::{
    batch::Manifest,
    journal::{Author, Entry, Verdict},
};
use crate::{JobId, JobRecord, JobState, StartFailure};

/// An end that no slot saw: a cancel, or what happened to the workers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct GivenEnd {
    pub(super) state: JobState,
    pub(super) code: Option<i32>,
    pub(super) start_failure: Option<StartFailure>,
    pub(super) reason: Option<String>,
}

impl GivenEnd {
    pub(super) fn cancelled() -> Self {
        Self { state: JobState::Cancelled, code: None, start_failure: None, reason: None }
    }

    /// For a task whose worker was stopped, where nothing says why.
    pub(super) fn lost_its_worker() -> Self {
        Self {
            state: JobState::NodeFailure,
            reason: Some("its worker was stopped".into()),
            ..Self::cancelled()
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) enum Phase {
    #[default]
    Waiting,
    Running {
        author: Arc<Author>,
        started: u64,
    },
    Ended {
        author: Arc<Author>,
        started: u64,
        ended: u64,
        code: i32,
        verdict: Verdict,
    },
    /// Its worker died, and it may not run again.
    GivenUp(Arc<GivenEnd>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Task {
    pub(super) attempt: u32,
    pub(super) phase: Phase,
    pub(super) is_cancelled: bool,
    /// The attempts whose workers died: their numbers, workers and starts.
    interrupted: Vec<(u32, Arc<Author>, u64)>,
}

impl Task {
    fn advance_to(&mut self, attempt: u32) {
        if let (Phase::Running { author, started }, true) = (&self.phase, self.attempt < attempt) {
            self.interrupted.push((self.attempt, author.clone(), *started));
        }
        self.attempt = attempt;
    }
}

fn time(seconds: &u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(*seconds))
}

pub(super) struct Batch {
    pub(super) manifest: Manifest,
    /// By position, as are the tasks.
    pub(super) ids: Vec<JobId>,
    pub(super) tasks: Vec<Task>,
    /// What becomes of all its tasks that have not started.
    pub(super) end_of_all: Option<GivenEnd>,
    /// Whether anything has happened to any task.
    pub(super) is_touched: bool,
    /// Whether all have been seen to end.
    pub(super) is_finished: bool,
}

impl Batch {
    pub(super) fn new(number: u64, manifest: Manifest) -> Self {
        let ids = manifest.ids(number);
        Self {
            tasks: vec![Task::default(); ids.len()],
            ids,
            manifest,
            end_of_all: None,
            is_touched: false,
            is_finished: false,
        }
    }

    /// The positions of the tasks that an id means.
    pub(super) fn positions(&self, id: &JobId) -> std::ops::Range<usize> {
        match id.index() {
            None => 0..self.ids.len(),
            index => self.ids.binary_search_by_key(&index, JobId::index).map_or(0..0, |at| at..at + 1),
        }
    }

    /// The journals of different attempts are read in any order, and the latest attempt counts.
    pub(super) fn observe(&mut self, author: Arc<Author>, entry: Entry) {
        let (Entry::Start { task: of, .. } | Entry::End { task: of, .. }) = entry;
        let Some(task) = self.tasks.get_mut(of.position) else { return };
        if of.attempt < task.attempt {
            if let Entry::Start { time, .. } = entry {
                task.interrupted.push((of.attempt, author, time));
            }
            return;
        }
        task.advance_to(of.attempt);
        task.phase = match (entry, &task.phase) {
            (Entry::Start { time, .. }, _) => Phase::Running { author, started: time },
            (Entry::End { time, code, verdict, .. }, phase) => {
                let started = if let Phase::Running { started, .. } = phase { *started } else { time };
                Phase::Ended { author, started, ended: time, code, verdict }
            }
        };
        self.is_touched = true;
    }

    /// Takes in that a task was put back for this attempt. `cause` is only asked for if that is one too many.
    pub(super) fn observe_put_back(
        &mut self,
        position: usize,
        attempt: u32,
        cause: impl FnOnce() -> GivenEnd,
    ) {
        let Some(task) = self.tasks.get_mut(position).filter(|task| task.attempt < attempt) else { return };
        task.advance_to(attempt);
        task.phase = if attempt < self.manifest.most_attempts {
            Phase::Waiting
        } else {
            Phase::GivenUp(Arc::new(cause()))
        };
        self.is_touched = true;
    }

    pub(super) fn state(&self, position: usize) -> JobState {
        let task = &self.tasks[position];
        match &task.phase {
            Phase::Waiting | Phase::GivenUp(_) if task.is_cancelled => JobState::Cancelled,
            Phase::Waiting | Phase::Ended { verdict: Verdict::Skipped, .. }
                if let Some(end) = &self.end_of_all =>
            {
                end.state
            }
            Phase::Waiting => JobState::Pending,
            Phase::Running { .. } => JobState::Running,
            Phase::GivenUp(end) => end.state,
            Phase::Ended { verdict: Verdict::Exited, code: 0, .. } => JobState::Completed,
            Phase::Ended { verdict: Verdict::Exited | Verdict::Log, .. } => JobState::Failed,
            Phase::Ended { verdict: Verdict::Cancelled | Verdict::Skipped, .. } => JobState::Cancelled,
            Phase::Ended { verdict: Verdict::Timeout, .. } => JobState::Timeout,
        }
    }

    /// When a task ended, if it ran, or else when it was submitted.
    pub(super) fn last_time(&self, position: usize) -> Option<SystemTime> {
        match &self.tasks[position].phase {
            Phase::Ended { ended, verdict, .. } if *verdict != Verdict::Skipped => time(ended),
            _ => Some(self.manifest.submitted),
        }
    }

    /// The records of the attempts before the one that `last` is of, oldest first.
    pub(super) fn earlier_records(&self, position: usize, last: &JobRecord) -> Vec<JobRecord> {
        let mut records = Vec::new();
        for (attempt, author, started) in &self.tasks[position].interrupted {
            let (mut record, end) = (last.clone(), GivenEnd::lost_its_worker());
            (record.attempt, record.state, record.reason) = (*attempt, end.state, end.reason);
            (record.nodes, record.started) = (vec![author.node.clone()], time(started));
            (record.ended, record.exit_code, record.start_failure) = (None, None, None);
            records.push(record);
        }
        records.retain(|record| record.attempt < last.attempt);
        records.sort_by_key(|record| record.attempt);
        records
    }

    /// `template` has what all the group's tasks have in common.
    pub(super) fn record(&self, position: usize, template: &JobRecord) -> JobRecord {
        let (task, mut record) = (&self.tasks[position], template.clone());
        (record.id, record.state, record.attempt) =
            (self.ids[position].clone(), self.state(position), task.attempt);
        (record.name, record.comment) = (Some(self.manifest.name.clone()), self.manifest.comment.clone());
        let streams = self.manifest.streams_of(&record.id);
        record.stdout = Some(streams.stdout.for_job(&record.id));
        record.stderr = streams.stderr.as_ref().map(|path| path.for_job(&record.id));
        // Slots tell the time in whole seconds.
        record.submitted =
            self.manifest.submitted.duration_since(UNIX_EPOCH).ok().and_then(|since| time(&since.as_secs()));
        let mut given = None;
        match &task.phase {
            Phase::Waiting if !record.state.is_final() => return record.without_placeholders(),
            Phase::Waiting | Phase::Ended { verdict: Verdict::Skipped, .. } => {
                given = self.end_of_all.as_ref()
            }
            Phase::GivenUp(end) => (given, record.attempt) = (Some(&**end), task.attempt - 1),
            Phase::Running { author, started } => {
                (record.nodes, record.started) = (vec![author.node.clone()], time(started))
            }
            Phase::Ended { author, started, ended, code, verdict } => {
                (record.nodes, record.started, record.ended) =
                    (vec![author.node.clone()], time(started), time(ended));
                (record.exit_code, record.start_failure) =
                    (Some(*code), (*verdict == Verdict::Log).then_some(StartFailure::Log));
            }
        }
        if let Some((_, author, started)) =
            task.interrupted.iter().find(|(attempt, ..)| *attempt == record.attempt)
        {
            (record.nodes, record.started) = (vec![author.node.clone()], time(started));
        }
        record.reason = record.start_failure.map(|_| {
            let paths = [Some(&streams.stdout), streams.stderr.as_ref(), streams.stdin.as_ref()]
                .into_iter()
                .flatten();
            let paths: Vec<String> =
                paths.map(|path| path.for_job(&record.id).display().to_string()).collect();
            format!("cannot open {}", paths.join(" or "))
        });
        if let Some(end) = given.filter(|end| end.state == record.state) {
            (record.exit_code, record.start_failure, record.reason) =
                (end.code, end.start_failure, end.reason.clone());
        }
        record.without_placeholders()
    }
}
