//! A job's identity in a form that can be stored.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::track::{NewTask, Tracked};
use crate::{
    Array, ClusterAddress, JobId, Streams, Tag,
    format::Format,
    origin::{ClusterIdentity, Origin},
};

/// A job's identity in a form that can be stored, for [`Client::attach`](super::Client::attach).
///
/// It holds the cluster, the tag and the time of submission, so it never matches a later job with the same id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobRef {
    format: Format,
    cluster: String,
    #[serde(default)]
    address: ClusterAddress,
    id: JobId,
    array: Option<Array>,
    tag: Option<Tag>,
    submitted: Option<SystemTime>,
    streams: Option<Arc<Streams>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<Arc<str>>,
}

impl JobRef {
    pub(super) fn of(job: &Tracked) -> Self {
        let first = &job.tasks[0];
        let cluster = first.origin.cluster.as_deref().cloned().unwrap_or_default();
        Self {
            format: Format,
            cluster: cluster.name,
            address: cluster.address,
            id: job.id.clone(),
            array: (job.id != first.id)
                .then(|| Array::of(job.tasks.iter().filter_map(|task| task.id.index()))),
            tag: first.origin.tag.clone(),
            submitted: first.record().submitted.or(first.origin.submitted),
            streams: first.streams.clone(),
            name: first.origin.name.clone(),
            key: first.key.clone(),
        }
    }

    /// The job's id.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    pub(super) fn cluster_identity(&self) -> ClusterIdentity {
        ClusterIdentity { name: self.cluster.clone(), address: self.address.clone() }
    }

    /// Its job or tasks, on the cluster that it has been found to mean.
    pub(super) fn tasks(&self, cluster: &Arc<ClusterIdentity>) -> Vec<NewTask> {
        let origin = Arc::new(Origin {
            cluster: Some(cluster.clone()),
            tag: self.tag.clone(),
            submitted: self.submitted,
            name: self.name.clone(),
            array: self.array.clone(),
            ..Origin::default()
        });
        let task = |id| NewTask {
            streams: self.streams.clone(),
            key: self.key.clone(),
            ..NewTask::new(id, &origin)
        };
        origin.tasks_of(&self.id).into_iter().map(task).collect()
    }
}
