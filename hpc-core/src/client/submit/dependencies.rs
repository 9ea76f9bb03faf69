//! Dependencies on jobs that have already ended.
//!
//! Once it has purged a job, Slurm 22.05 takes any dependency on it as met, and other schedulers refuse.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Condition, Dependency, Error, ErrorKind, JobId, JobState, Result, Tag,
    client::track::{Tracked, Tracker},
};

/// The jobs that others depend on, by id and submission.
pub(super) struct Antecedents(BTreeMap<(JobId, Option<Tag>), Result<Tracked>>);

fn identity(id: &JobId) -> (JobId, Option<Tag>) {
    (id.clone(), id.origin().and_then(|origin| origin.tag.clone()))
}

impl Antecedents {
    pub(super) async fn find<'a>(tracker: &Arc<Tracker>, ids: impl Iterator<Item = &'a JobId>) -> Self {
        let distinct: BTreeMap<_, _> = ids.map(|id| (identity(id), id.clone())).collect();
        let (known, bare): (Vec<JobId>, Vec<JobId>) =
            distinct.into_values().partition(|id| id.origin().is_some());
        let mut jobs = tracker.attach_known(&known).await;
        if !bare.is_empty() {
            jobs.extend(tracker.attach_ids(&bare).await);
        }
        let tasks: Vec<_> = jobs.iter().flatten().flat_map(|job| job.tasks.iter().cloned()).collect();
        tracker.wait_until_settled(&tasks).await;
        Self(known.iter().chain(&bare).map(identity).zip(jobs).collect())
    }

    /// The dependencies that are still open. One that can no longer be met is an error.
    pub(super) fn still_open(&self, dependencies: &[Dependency]) -> Result<Vec<Dependency>> {
        let mut open = Vec::new();
        for dependency in dependencies {
            let id = &dependency.job;
            let Some(job) = self.0.get(&identity(id)) else { continue };
            let job = job
                .as_ref()
                .map_err(|error| error.clone().during(format!("find job {id}")).with_field("dependencies"))?;
            if job.tasks.iter().any(|task| task.is_unsettled()) {
                let cause = format!("job {id} has left the queue, and how it ended is not known yet");
                return Err(Error::new(ErrorKind::Unavailable, cause)
                    .with_field("dependencies")
                    .with_hint("try again later"));
            }
            let states: Vec<JobState> = job.tasks.iter().map(|task| task.state()).collect();
            // Nobody knows whether a lost job failed.
            let is_moot = dependency.condition == Condition::Failed && states.contains(&JobState::Lost);
            match dependency.condition.is_met(states.iter().copied()) {
                None => open.push(Dependency { is_on_array: job.tasks[0].id != *id, ..dependency.clone() }),
                Some(true) if !is_moot => {}
                Some(_) => {
                    let wrong =
                        states.iter().find(|state| state.is_final() && **state != JobState::Completed);
                    let cause =
                        format!("job {id} has already ended as {}", wrong.unwrap_or(&JobState::Completed));
                    return Err(Error::new(ErrorKind::DependencyFailed, cause)
                        .with_field("dependencies")
                        .with_hint("run that job again and depend on the new one, or drop the dependency"));
                }
            }
        }
        Ok(open)
    }
}
