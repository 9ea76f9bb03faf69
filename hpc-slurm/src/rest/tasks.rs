//! Cancelling and signalling tasks through a server that takes `41_3` for all of array 41.
//!
//! A task that has a record of its own has a number of its own, and is named by that. One task keeps the array's
//! number, and needs a flag. Waiting tasks share a record, and can only be cancelled with the whole array.

use std::collections::HashMap;

use hpc_core::{Action, Error, ErrorKind, JobId, Result};

use super::SlurmRest;
use crate::wire::LiveJob;

/// One request, and the jobs that it is for.
pub(super) struct Target {
    pub(super) ids: Vec<JobId>,
    /// What the server is to be told, or why it cannot be.
    pub(super) name: Result<String>,
    /// Whether the name is the array's number, and must be flagged as meaning one task.
    pub(super) is_one_task: bool,
}

impl Target {
    pub(super) fn new(ids: Vec<JobId>, name: Result<String>) -> Self {
        Self { ids, name, is_one_task: false }
    }
}

impl SlurmRest {
    /// `tasks` are of one array, and in order.
    pub(super) async fn targets_by_number(&self, action: Action, tasks: &[JobId]) -> Result<Vec<Target>> {
        let Some(array) = tasks.first().map(JobId::number) else { return Ok(Vec::new()) };
        let records: Vec<LiveJob> = self.rows(format!("job/{array}")).await?;
        // A signal has a flag of its own already.
        let server = self.server().await?;
        let takes_flag = server.version >= 40 && (action == Action::Cancel || server.takes_lists());
        Ok(targets(action, tasks, &records, takes_flag))
    }
}

fn targets(action: Action, tasks: &[JobId], records: &[LiveJob], takes_flag: bool) -> Vec<Target> {
    let array = tasks[0].whole();
    let is_asked = |id: &JobId| tasks.binary_search(id).is_ok();
    let is_covered = |job: &LiveJob| {
        job.record(array.clone()).state.is_final() || job.ids().is_some_and(|ids| ids.iter().all(is_asked))
    };
    let is_array = records.iter().any(|job| job.array_job_id.0 == Some(array.number()));
    if action == Action::Cancel && is_array && records.iter().all(is_covered) {
        return vec![Target::new(tasks.to_vec(), Ok(array.number().to_string()))];
    }
    let (mut numbers, mut shared, mut is_cut) = (HashMap::new(), Vec::new(), false);
    for job in records {
        match job.ids() {
            Some(ids) if job.array_task_string.is_empty() => {
                numbers.extend(ids.into_iter().zip(job.job_id.0))
            }
            Some(ids) => shared.extend(ids),
            None => is_cut = true,
        }
    }
    shared.sort();
    let target = |id: &JobId| {
        let name = match numbers.get(id) {
            Some(number) if *number != array.number() || takes_flag => Ok(number.to_string()),
            None if !is_cut && shared.binary_search(id).is_err() => {
                Err(Error::new(ErrorKind::NotFound, "there is no such job in the queue"))
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "this slurmrestd would act on every task of the array",
            )
            .with_hint(format!("{action} all of job {array}, or use Slurm's commands"))),
        };
        Target {
            is_one_task: numbers.get(id) == Some(&array.number()),
            ..Target::new(vec![id.clone()], name)
        }
    };
    tasks.iter().map(target).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_request_reaches_a_task_that_was_not_named() {
        let own = |number, index, state| json!({"job_id": number, "array_job_id": 41, "array_task_id": index, "job_state": state});
        let waiting =
            json!({"job_id": 41, "array_job_id": 41, "array_task_string": "2-3", "job_state": "PENDING"});
        let started = json!([own(42, 0, "COMPLETED"), own(43, 1, "RUNNING"), own(41, 2, "RUNNING")]);
        let partly = json!([own(42, 0, "COMPLETED"), own(43, 1, "RUNNING"), waiting]);
        for (records, indices, takes_flag, expected) in [
            (&started, &[1][..], true, "43"),
            (&started, &[2], true, "41 alone"),
            (&started, &[2], false, "Unsupported"),
            (&started, &[1, 2], false, "41"),
            (&started, &[9], true, "NotFound"),
            (&partly, &[1, 2], true, "43, Unsupported"),
            (&partly, &[1, 2, 3], true, "41"),
        ] {
            let records: Vec<LiveJob> = serde_json::from_value(records.clone()).unwrap();
            let tasks: Vec<JobId> = indices.iter().map(|index| JobId::new(41).task(*index)).collect();
            let shown = |target: Target| match target.name {
                Ok(name) if target.is_one_task => name + " alone",
                Ok(name) => name,
                Err(error) => format!("{:?}", error.kind()),
            };
            let targets = targets(Action::Cancel, &tasks, &records, takes_flag);
            assert_eq!(
                targets.into_iter().map(shown).collect::<Vec<_>>().join(", "),
                expected,
                "{indices:?}"
            );
        }
    }
}
