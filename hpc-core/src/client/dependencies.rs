//! Dependencies on jobs that have already ended.
//!
//! Once it has purged a job, Slurm 22.05 takes any dependency on it as met, and other schedulers refuse.

use std::collections::HashMap;

use super::{Client, site::Site};
use crate::{Dependency, Error, ErrorKind, JobId, JobState, Result};

/// The states of the jobs that others depend on, where they may have ended.
pub(super) struct Antecedents(HashMap<JobId, Result<Vec<JobState>>>);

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
        let states = self
            .status(&ids)
            .await
            .into_iter()
            .map(|records| Ok(records?.iter().map(|record| record.state).collect()));
        Antecedents(ids.into_iter().zip(states).collect())
    }
}

impl Antecedents {
    /// The dependencies that are still open. One that can no longer be met is an error.
    pub(super) fn still_open(&self, dependencies: &[Dependency]) -> Result<Vec<Dependency>> {
        let mut open = Vec::new();
        for dependency in dependencies {
            let states = self
                .0
                .get(&dependency.job)
                .map(|states| states.as_ref().map_err(|error| error.clone().with_field("dependencies")));
            let states = states.transpose()?.map_or(&[JobState::Pending][..], Vec::as_slice);
            // Nobody knows whether a lost job failed.
            let is_met = dependency.condition.is_met(states.iter().copied());
            let is_met = is_met.map(|is_met| {
                is_met
                    && !(dependency.condition == crate::Condition::Failed && states.contains(&JobState::Lost))
            });
            match is_met {
                None => open.push(dependency.clone()),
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
