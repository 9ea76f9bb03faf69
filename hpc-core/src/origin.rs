//! What tells a job from another with the same id: its cluster and its submission.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Array, ClusterAddress, JobId, JobRecord, Tag};

/// A cluster, as one client sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClusterIdentity {
    pub(crate) name: String,
    pub(crate) address: ClusterAddress,
}

impl ClusterAddress {
    /// Whether nothing that both addresses tell of the controller differs.
    pub(crate) fn may_be(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_none() || other.is_none() || one == other
        }
        agree(&self.host, &other.host) && agree(&self.port, &other.port)
    }
}

/// The submission that a job came from. The tasks of an array share it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// `None` for a job that was only asked about.
    pub(crate) cluster: Option<Arc<ClusterIdentity>>,
    pub(crate) tag: Option<Tag>,
    /// When the scheduler took it, perhaps by the submitting host's clock.
    pub(crate) submitted: Option<SystemTime>,
    /// The name that the scheduler is sure to have been given.
    pub(crate) name: Option<String>,
    pub(crate) array: Option<Array>,
    /// Whether this process submitted it.
    #[serde(skip)]
    pub(crate) is_first_hand: bool,
    /// Choices that were made for the caller, and what the site said as it took the job.
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
}

impl Origin {
    /// The submission that a scheduler's record tells of.
    pub(crate) fn of(record: &JobRecord, cluster: Option<Arc<ClusterIdentity>>) -> Self {
        Self {
            cluster,
            tag: Tag::of(record),
            submitted: record.submitted,
            name: record.name.clone(),
            ..Self::default()
        }
    }

    /// The tasks that an id of this submission stands for, or else the job itself.
    pub(crate) fn tasks_of(self: &Arc<Self>, id: &JobId) -> Vec<JobId> {
        let id = id.clone().with_origin(self);
        match &self.array {
            Some(array) if id.index().is_none() => {
                array.indices().into_iter().map(|index| id.task(index)).collect()
            }
            _ => vec![id],
        }
    }
}
