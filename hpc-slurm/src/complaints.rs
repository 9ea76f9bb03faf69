//! From what Slurm says went wrong in a batch to a result for each job.

use std::collections::HashMap;

use hpc_core::{Error, ErrorKind, JobId, Result};

use crate::ids;

#[derive(Default)]
pub(crate) struct Complaints(HashMap<JobId, Error>);

impl Complaints {
    /// Notes a failure of the jobs that Slurm names, such as `41` or `41_[2-4]`.
    pub(crate) fn add(&mut self, named: &str, cluster: Option<&str>, error: &Error) {
        for id in ids::expand(named).unwrap_or_default() {
            let id = cluster.iter().fold(id, |id, cluster| id.on_cluster(*cluster));
            // Acting on an array passes over its ended tasks, and that is no failure.
            if id.index().is_some() && !matches!(error.kind(), ErrorKind::AlreadyEnded | ErrorKind::NotFound)
            {
                self.0.entry(id.whole()).or_insert_with(|| error.clone());
            }
            self.0.insert(id, error.clone());
        }
    }

    pub(crate) fn results(&self, ids: &[JobId]) -> Vec<Result<()>> {
        let of_its_array = |id: &JobId| {
            self.0
                .get(&id.whole())
                .filter(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied))
        };
        ids.iter()
            .map(|id| self.0.get(id).or_else(|| of_its_array(id)).cloned().map_or(Ok(()), Err))
            .collect()
    }
}
