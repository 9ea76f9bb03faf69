use std::time::Duration;

use crate::JobId;

/// Something that goes wrong on a [`FakeCluster`](super::FakeCluster).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The next submission is queued, and its caller gets a timeout.
    AcceptedThenTimedOut,
    /// The next submission times out, and is queued this long after it was sent.
    LandsLate(Duration),
    /// The next submission times out, and is never queued.
    NeverArrives,
    /// Every call fails for this long. Jobs go on running.
    Outage(Duration),
    /// History fails for this long.
    AccountingOutage(Duration),
    /// From now on, history shows an end this long after it.
    AccountingLag(Duration),
    /// Every job that has ended leaves the live queue now.
    Purge,
    /// A running job is preempted.
    Preemption(JobId),
    /// A node is down for this long, and the jobs on it fail.
    NodeFailure(String, Duration),
    /// For this long, submissions are refused as over quota.
    QuotaFull(Duration),
    /// Once this job has left the live queue, its id goes to a job of someone else's, which completes.
    IdReuse(JobId),
}

impl Fault {
    /// A fault of any kind but [`Purge`](Self::Purge), which would break the cluster's word on how long it
    /// keeps ended jobs. `running` is a job with one of its nodes.
    pub(super) fn random(random: &mut fastrand::Rng, running: Option<(JobId, String)>) -> Option<Self> {
        let kind = random.u8(0..10);
        let mut up_to = |seconds| Duration::from_secs(random.u64(1..=seconds));
        Some(match kind {
            0 => Self::AcceptedThenTimedOut,
            1 => Self::LandsLate(up_to(45)),
            2 => Self::NeverArrives,
            3 => Self::Outage(up_to(100)),
            4 => Self::AccountingOutage(up_to(100)),
            5 => Self::AccountingLag(up_to(25)),
            6 => Self::QuotaFull(up_to(60)),
            7 => Self::Preemption(running?.0),
            8 => Self::NodeFailure(running?.1, up_to(120)),
            _ => Self::IdReuse(running?.0),
        })
    }
}
