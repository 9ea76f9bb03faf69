use std::collections::BTreeMap;

use crate::{JobRecord, JobState, Reason, Rules};

/// The GPUs that all users' jobs wait for, in one queue and of one card. See [`Client::gpu_demand`](crate::Client::gpu_demand).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuDemand {
    /// The queue, or several with commas between.
    pub queue: Option<String>,
    /// The scheduler's name for the card. `None` for jobs that name none.
    pub card: Option<String>,
    /// How many jobs and tasks wait.
    pub jobs: u64,
    /// How many GPUs they ask for in all.
    pub gpus: u64,
}

impl GpuDemand {
    pub(crate) fn of(records: &[JobRecord], rules: &Rules) -> Vec<Self> {
        let could_use_a_free_gpu =
            |reason| matches!(reason, Reason::Priority | Reason::Resources | Reason::Unavailable);
        let mut all = BTreeMap::<_, Self>::new();
        for record in records {
            if record.state != JobState::Pending || !rules.reasons_of(record).all(could_use_a_free_gpu) {
                continue;
            }
            for wanted in &record.requested_gpus {
                let new =
                    || Self { queue: record.queue.clone(), card: wanted.card.clone(), ..Self::default() };
                let demand = all.entry((&record.queue, &wanted.card)).or_insert_with(new);
                demand.jobs += 1;
                demand.gpus += u64::from(wanted.count);
            }
        }
        all.into_values().collect()
    }

    /// Whether these jobs may start in this queue.
    pub fn is_in(&self, queue: &str) -> bool {
        self.queue.iter().flat_map(|list| list.split(',')).any(|own| own == queue)
    }
}
