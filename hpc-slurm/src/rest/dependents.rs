//! Jobs that wait for a single task of an array.
//!
//! Waiting tasks share a record. One that is cancelled just drops out of it, and Slurm then takes a dependency
//! on it as met. An update to the task gives it a record of its own, but only v0.0.38 can send one. Without that
//! version, the jobs that wait for a task are cancelled before it is.

use std::{collections::BTreeSet, sync::PoisonError};

use hpc_core::{JobId, JobState, Result, backend::JobQuery};
use reqwest::Method;
use serde::Deserialize;

use super::SlurmRest;
use crate::{
    ids,
    wire::{Number, Text},
};

/// Past this many tasks, a cancel is kept to one request, unless one of them is known to be awaited.
const MOST_TASKS_CHECKED: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Dependent {
    job_id: Number,
    user_name: Text,
    dependency: Text,
    flags: Text,
}

impl Dependent {
    /// Whether Slurm would cancel it, if it knew that these tasks had been cancelled.
    fn is_doomed_without(&self, tasks: &BTreeSet<JobId>) -> bool {
        self.flags.split(',').any(|flag| flag == "KILL_INVALID_DEPENDENCY")
            && !self.dependency.contains('?')
            && !ids::tasks_to_succeed(&self.dependency).is_disjoint(tasks)
    }
}

impl SlurmRest {
    /// Gives each task that a new job waits for a record of its own, where the server can, or else notes it.
    pub(super) async fn give_own_records(&self, dependency: &str) -> Result<()> {
        let tasks = ids::tasks_to_succeed(dependency);
        if tasks.is_empty() || !self.serves_38().await? {
            let mut awaited = self.learnt.awaited.lock().unwrap_or_else(PoisonError::into_inner);
            awaited.extend(tasks.iter().map(JobId::number));
            return Ok(());
        }
        for task in tasks {
            // The reply tells of an error even when the update was made.
            let reply = self
                .call_in(38, Method::POST, &format!("job/{}", ids::plain(&task)), Some("{}".into()))
                .await;
            reply.map_err(|error| error.with_may_have_applied(false))?;
        }
        Ok(())
    }

    /// The caller's jobs that would wrongly start once these are cancelled.
    pub(super) async fn doomed_without(&self, cancelled: &[JobId]) -> Result<Vec<JobId>> {
        let mut tasks: BTreeSet<JobId> =
            cancelled.iter().filter(|id| id.index().is_some()).cloned().collect();
        if tasks.len() > MOST_TASKS_CHECKED {
            let awaited = self.learnt.awaited.lock().unwrap_or_else(PoisonError::into_inner);
            tasks.retain(|task| awaited.contains(&task.number()));
        }
        if tasks.is_empty() || self.serves_38().await? {
            return Ok(Vec::new());
        }
        // The listing below is heavy, and a task that has started needs none.
        if let Some(listing) = self.states(&JobQuery::ids(&tasks).state_only(), &tasks).await? {
            let waiting = listing
                .brief
                .into_iter()
                .filter(|(_, state)| matches!(state, JobState::Pending | JobState::Held));
            tasks = waiting.map(|(id, _)| id).collect();
        }
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let user = self.caller().await?;
        let mut jobs: Vec<Dependent> = self.rows("jobs?flags=ALL".into()).await?;
        jobs.retain(|job| user.may_be(&job.user_name));
        jobs.retain(|job| job.is_doomed_without(&tasks));
        Ok(jobs.iter().filter_map(|job| job.job_id.0).map(JobId::new).collect())
    }
}
