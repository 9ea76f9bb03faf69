//! Dependencies on jobs that have already ended.
//!
//! Once it has purged a job, Slurm 22.05 takes any dependency on it as met, and other schedulers refuse.

use std::collections::HashMap;

use super::{Client, site::Site};
use crate::{Dependency, Error, ErrorKind, JobId, JobRecord, JobState, Result};

/// The states of the jobs that others depend on, where they may have ended, and whether they are arrays.
pub(super) struct Antecedents(HashMap<JobId, Result<(Vec<JobState>, bool)>>);

impl Client {
    pub(super) async fn antecedents(&self, site: &Site, mut ids: Vec<JobId>) -> Antecedents {
        ids.sort_unstable();
        ids.dedup();
        let is_surely_in_the_queue = |id: &JobId| {
            let watches = self.0.watched.covered_by(id);
            // An array's ended tasks are not among its watches, and one of them may have failed.
            matches!(&watches[..], [watch] if watch.id == *id && {
                let status = watch.status();
                !status.state.is_final() && status.absent_since.is_none() && status.seen.elapsed() * 2 < site.capabilities.keeps_ended_jobs
            })
        };
        ids.retain(|id| !is_surely_in_the_queue(id));
        let summary = |(id, records): (&JobId, Result<Vec<JobRecord>>)| {
            let summary = records.map(|records| {
                (
                    records.iter().map(|record| record.state).collect(),
                    records.iter().any(|record| record.id != *id),
                )
            });
            (id.clone(), summary)
        };
        Antecedents(ids.iter().zip(self.status(&ids).await).map(summary).collect())
    }
}

impl Antecedents {
    /// The dependencies that are still open. One that can no longer be met is an error.
    pub(super) fn still_open(&self, dependencies: &[Dependency]) -> Result<Vec<Dependency>> {
        let mut open = Vec::new();
        for dependency in dependencies {
            let (states, is_on_array) = match self.0.get(&dependency.job) {
                Some(Ok((states, is_array))) => (&states[..], *is_array),
                Some(Err(error)) => return Err(error.clone().with_field("dependencies")),
                None => (&[JobState::Pending][..], false),
            };
            // Nobody knows whether a lost job failed.
            let is_met = dependency.condition.is_met(states.iter().copied());
            let is_met = is_met.map(|is_met| {
                is_met
                    && !(dependency.condition == crate::Condition::Failed && states.contains(&JobState::Lost))
            });
            match is_met {
                None => open.push(Dependency { is_on_array, ..dependency.clone() }),
                Some(true) => {}
                Some(false) => {
                    let state = states
                        .iter()
                        .find(|state| state.is_final() && **state != JobState::Completed)
                        .unwrap_or(&JobState::Completed);
                    return Err(Error::new(
                        ErrorKind::DependencyFailed,
                        format!("job {} has already ended as {state}", dependency.job),
                    )
                    .with_field("dependencies")
                    .with_hint("run that job again and depend on the new one, or drop the dependency"));
                }
            }
        }
        Ok(open)
    }
}
