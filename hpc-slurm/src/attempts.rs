//! Accounting has a row for each attempt of a job. This turns the rows into records.

use std::time::SystemTime;

use hpc_core::{JobRecord, JobState, Memory, backend::JobQuery};

/// The reason of an attempt whose row says `REQUEUED`.
const REQUEUED: &str = "requeued";

/// Makes the record of a `REQUEUED` row tell of the attempt that ended. It must have its exit code already.
pub(crate) fn end_as_requeued(record: &mut JobRecord) {
    // An attempt that is stopped has no code in its row, whatever its program then exits with.
    let has_failed = record.exit_code.is_some_and(|code| code != 0);
    record.state = if has_failed { JobState::Failed } else { JobState::Cancelled };
    record.reason = Some(REQUEUED.to_owned());
}

fn is_requeued(record: &JobRecord) -> bool {
    record.reason.as_deref() == Some(REQUEUED)
}

/// Before 26.05, requeueing a job that has ended writes over its state and end. Its batch step still has them.
pub(crate) fn restore_own_end(record: &mut JobRecord, step_state: JobState, step_end: Option<SystemTime>) {
    let ended_first = step_end.is_some() && step_end < record.ended;
    if is_requeued(record) && ended_first && matches!(step_state, JobState::Completed | JobState::Failed) {
        (record.state, record.ended) = (step_state, step_end);
        if step_state == JobState::Completed {
            (record.exit_code, record.signal) = (Some(0), None);
        }
    }
}

/// How one step of a job ended.
pub(crate) struct StepEnd {
    pub(crate) state: JobState,
    /// The most memory that one of its tasks used.
    pub(crate) peak: Option<Memory>,
    pub(crate) tasks: u32,
    /// The memory of all its tasks.
    pub(crate) limit: Option<Memory>,
}

impl StepEnd {
    /// With `OverMemoryKill`, Slurm cancels a step that is over its memory, and says only that the job failed.
    pub(crate) fn note_memory_kill(&self, record: &mut JobRecord) {
        // Before 25.05, sacct's text gives the code 137 as 9. The slurmrestd of 22.05 gives no code at all.
        let was_killed = matches!(
            (record.signal, record.exit_code),
            (Some(9), _) | (_, Some(9 | 137)) | (None, None | Some(0))
        );
        let is_over = self.peak.zip(self.limit).is_some_and(|(peak, limit)| peak * self.tasks > limit);
        let is_the_cause =
            self.state == JobState::OutOfMemory || (self.state == JobState::Cancelled && is_over);
        if record.state == JobState::Failed && was_killed && is_the_cause {
            record.state = JobState::OutOfMemory;
            record.exit_code = record.exit_code.map(|_| 137);
        }
    }
}

/// What one step used of its GPUs: for each task its highest reading, added up over the step's tasks and GPUs.
pub(crate) struct StepGpus {
    pub(crate) count: u32,
    pub(crate) utilization: Option<u64>,
    pub(crate) memory: Option<Memory>,
}

impl StepGpus {
    /// Where Slurm cannot read the cards it writes 0 for both, so a step with no memory tells nothing.
    pub(crate) fn add_to(&self, record: &mut JobRecord) {
        let of_job = record.gpus.iter().map(|gpus| gpus.count).fold(0, u32::saturating_add);
        let count = u64::from(if self.count > 0 { self.count } else { of_job });
        let Some(memory) = self.memory.filter(|_| count > 0) else { return };
        record.peak_gpu_memory = record.peak_gpu_memory.max(Some(Memory::bytes(memory.as_bytes() / count)));
        let utilization = self.utilization.map(|total| (total / count).min(100) as u8);
        record.peak_gpu_utilization = record.peak_gpu_utilization.max(utilization);
    }
}

/// Puts the rows in order and numbers them, unless accounting `has_counts` of its own, as it does from 24.11.
pub(crate) fn arrange(mut rows: Vec<JobRecord>, query: &JobQuery, has_counts: bool) -> Vec<JobRecord> {
    let has_left_the_queue = |row: &JobRecord| row.started.is_some() || row.state.is_final();
    rows.sort_by(|a, b| {
        (&a.id, a.submitted, has_left_the_queue(a)).cmp(&(&b.id, b.submitted, has_left_the_queue(b)))
    });
    rows.dedup();
    if has_counts {
        for same in rows.chunk_by_mut(|a, b| a.id == b.id) {
            correct_counts(same, query.ids.is_some());
        }
    }
    let mut records = Vec::with_capacity(rows.len());
    let mut rows = rows.into_iter().peekable();
    while let Some(row) = rows.next() {
        let Some(next) = rows.peek_mut().filter(|next| next.id == row.id) else {
            // The next attempt has no row until this one's processes have gone.
            if is_requeued(&row) {
                let next = waiting(&row, row.attempt.saturating_add(1));
                if query.every_attempt {
                    records.push(row);
                }
                records.push(next);
            } else {
                records.push(row);
            }
            continue;
        };
        if !has_counts {
            next.attempt = attempt_after(&row);
        }
        if query.every_attempt {
            // A row with no end is no attempt. It is from before a resize or, on 22.05, for a range of
            // waiting tasks that this one has left.
            if row.state.is_final() {
                records.push(row);
            }
        } else if is_requeued(&row) {
            records.push(waiting(&row, row.attempt));
        } else {
            records.push(row);
        }
    }
    records
}

/// An update to a requeued job whose processes are still ending writes the next attempt's count in the old row.
fn correct_counts(rows: &mut [JobRecord], are_all_rows: bool) {
    if let [earlier @ .., last] = rows
        && are_all_rows
        && is_requeued(last)
    {
        last.attempt = last.attempt.min(earlier.len() as u32);
    }
    for at in (1..rows.len()).rev() {
        if rows[at - 1].state.is_final()
            && let Some(most) = rows[at].attempt.checked_sub(1)
        {
            rows[at - 1].attempt = rows[at - 1].attempt.min(most);
        }
    }
}

/// The attempt that the row after this one is for. After an end for good, it is a new job with the same id.
fn attempt_after(row: &JobRecord) -> u32 {
    if is_requeued(row) || matches!(row.state, JobState::NodeFailure | JobState::Preempted) {
        row.attempt.saturating_add(1)
    } else if row.state.is_final() {
        0
    } else {
        row.attempt
    }
}

/// The job of this row, back in the queue.
fn waiting(row: &JobRecord, attempt: u32) -> JobRecord {
    let mut record = row.clone();
    (record.state, record.attempt, record.reason, record.started) = (JobState::Pending, attempt, None, None);
    (record.start_failure, record.cpu_time, record.peak_memory) = (None, None, None);
    (record.peak_gpu_utilization, record.peak_gpu_memory) = (None, None);
    record.without_placeholders()
}

#[cfg(test)]
mod tests {
    use hpc_core::JobId;

    use super::*;
    use crate::values;

    /// Rows are a state and a time of submission, as from 22.05.
    fn arranged(rows: &[(&str, u64)], every_attempt: bool) -> String {
        let row = |&(state, submitted): &(&str, u64)| {
            let mut record = values::record(JobId::new(1), [state], "");
            record.submitted = values::time(submitted);
            record.started = record.submitted.filter(|_| state != "PENDING");
            if state == "REQUEUED" {
                end_as_requeued(&mut record);
            }
            record
        };
        let mut query = JobQuery::mine();
        query.every_attempt = every_attempt;
        let records = arrange(rows.iter().map(row).collect(), &query, false);
        Vec::from_iter(records.iter().map(|record| format!("{} {}", record.attempt, record.state))).join(", ")
    }

    #[test]
    fn attempts_are_counted_from_the_rows() {
        let rows = [("COMPLETED", 4), ("REQUEUED", 1), ("PENDING", 1), ("PREEMPTED", 2), ("RESIZING", 3)];
        assert_eq!(arranged(&rows, true), "0 cancelled, 1 preempted, 2 completed");
        assert!(arranged(&rows, false).ends_with("2 completed"));
    }

    #[test]
    fn a_job_whose_last_row_is_requeued_has_not_ended() {
        assert_eq!(arranged(&[("REQUEUED", 1)], true), "0 cancelled, 1 pending");
        assert_eq!(arranged(&[("REQUEUED", 1)], false), "1 pending");
    }

    #[test]
    fn a_count_that_was_written_too_soon_is_corrected() {
        let row = |attempt| {
            let mut record = JobRecord::new(JobId::new(1), JobState::Pending);
            end_as_requeued(&mut record);
            record.attempt = attempt;
            record
        };
        let mut rows = [row(1), row(2)];
        correct_counts(&mut rows, true);
        assert_eq!(rows.map(|row| row.attempt), [0, 1]);
    }

    #[test]
    fn a_reused_id_counts_from_0() {
        let rows = [("NODE_FAIL", 1), ("FAILED", 2), ("RUNNING", 900)];
        assert_eq!(arranged(&rows, true), "0 node_failure, 1 failed, 0 running");
    }
}
