//! Queues, and who may use them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{JobSpec, Node, NodeState};

/// A Slurm partition or an LSF queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queue {
    /// Its name.
    pub name: String,
    /// Whether jobs that name no queue go here.
    pub is_default: bool,
    /// Whether it takes jobs and starts them.
    pub is_open: bool,
    /// The longest time limit it allows.
    pub max_time: Option<Duration>,
    /// How many nodes it has, where the scheduler says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    /// Whether the caller may use it.
    #[serde(default)]
    pub access: QueueAccess,
    /// Set where it takes only some accounts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accounts: Option<Restriction>,
    /// Set where it takes only some qualities of service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qos: Option<Restriction>,
}

impl Queue {
    /// A queue that is open to all, with no time limit.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            is_default: false,
            is_open: true,
            max_time: None,
            nodes: None,
            access: QueueAccess::Allowed,
            accounts: None,
            qos: None,
        }
    }

    /// Makes it the default.
    pub fn default_queue(self) -> Self {
        Self { is_default: true, ..self }
    }

    /// Sets the longest time limit.
    pub fn max_time(self, limit: Duration) -> Self {
        Self { max_time: Some(limit), ..self }
    }

    /// Sets whether the caller may use it.
    pub fn access(self, access: QueueAccess) -> Self {
        Self { access, ..self }
    }

    /// Whether it takes this job of the caller's.
    pub(crate) fn access_for(&self, spec: &JobSpec) -> QueueAccess {
        let is_met = |restriction: &Option<Restriction>, named: &Option<String>| match (restriction, named) {
            (None, _) => true,
            (Some(restriction), None) => restriction.is_met_by_default,
            (Some(restriction), Some(name)) => {
                restriction.names.iter().any(|own| own.eq_ignore_ascii_case(name))
            }
        };
        if is_met(&self.accounts, &spec.account) && is_met(&self.qos, &spec.qos) {
            self.access
        } else {
            QueueAccess::Denied
        }
    }

    fn takes_no_job_of_the_callers(&self) -> bool {
        self.access == QueueAccess::Denied
            || !self.is_open
            || [&self.accounts, &self.qos]
                .into_iter()
                .flatten()
                .any(|restriction| restriction.names.is_empty())
    }
}

/// Whether the caller may use a queue. The client never chooses a denied one, but sends a job that names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QueueAccess {
    /// Nothing speaks against it.
    #[default]
    Allowed,
    /// It is for some users only, and the scheduler does not say whether the caller is one.
    Unknown,
    /// It is hidden, or for other users.
    Denied,
}

/// Which of the caller's accounts, or qualities of service, a queue takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restriction {
    /// Those that it takes.
    pub names: Vec<String>,
    /// Whether a job that names none gets one of them.
    pub is_met_by_default: bool,
}

impl Restriction {
    /// A queue takes these, and perhaps the caller's default among them.
    pub fn new(names: Vec<String>, is_met_by_default: bool) -> Self {
        Self { names, is_met_by_default }
    }
}

/// Marks the nodes that are only in queues which the caller may not use.
pub(crate) fn mark_reserved(nodes: &mut [Node], queues: &[Queue]) {
    let closed: Vec<&String> =
        queues.iter().filter(|queue| queue.takes_no_job_of_the_callers()).map(|queue| &queue.name).collect();
    for node in nodes.iter_mut().filter(|node| matches!(node.state, NodeState::Up | NodeState::PoweredOff)) {
        if !node.queues.is_empty() && node.queues.iter().all(|queue| closed.contains(&queue)) {
            (node.state, node.reason) =
                (NodeState::Reserved, Some("its queues are hidden, closed or for other users".into()));
        }
    }
}
