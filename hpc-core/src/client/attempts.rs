//! A job's attempts, from what the client has seen, from history, and from the job's own records.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    cluster::{Cluster, retry::briefly},
    fate::{self, Subject, query_for},
    track::Task,
};
use crate::{JobId, JobQuery, JobRecord, JobState, Result, origin::Origin, state::trace::Trace};

/// Each attempt of a job, oldest first.
pub(super) async fn of_task(cluster: &Cluster, task: &Task) -> Result<Vec<JobRecord>> {
    let mut records = Vec::new();
    for seen in task.earlier_attempts() {
        let mut record = Arc::unwrap_or_clone(seen);
        if !record.state.is_final() {
            (record.state, record.reason) = (JobState::Unknown, Some("requeued".into()));
        }
        records.push(record);
    }
    let job = KnownAttempts {
        subject: task.subject(tokio::time::Instant::now()),
        earlier: records,
        last: Arc::unwrap_or_clone(task.record()),
    };
    Ok(complete_all(cluster, vec![job]).await?.pop().unwrap_or_default())
}

/// The same for each job of a listing.
pub(super) async fn of_listed(cluster: &Cluster, records: Vec<JobRecord>) -> Result<Vec<Vec<JobRecord>>> {
    let known = |last: JobRecord| KnownAttempts {
        subject: Subject::new(last.id.clone(), Arc::new(Origin::of(&last, None))),
        earlier: Vec::new(),
        last,
    };
    complete_all(cluster, records.into_iter().map(known).collect()).await
}

/// What has been seen of a job's attempts.
struct KnownAttempts {
    subject: Subject,
    earlier: Vec<JobRecord>,
    last: JobRecord,
}

/// Adds what history and the jobs themselves say.
async fn complete_all(cluster: &Cluster, mut jobs: Vec<KnownAttempts>) -> Result<Vec<Vec<JobRecord>>> {
    let query = query_for(jobs.iter().map(|job| (job.last.id.clone(), &*job.subject.origin)));
    let query = JobQuery { every_attempt: true, ..query };
    let mut history = BTreeMap::<JobId, Vec<JobRecord>>::new();
    for record in briefly(|| cluster.history(&query)).await?.unwrap_or_default().records {
        history.entry(record.id.clone()).or_default().push(record);
    }
    // Each attempt has its own time of submission, so the known one says nothing about the others.
    for job in &mut jobs {
        job.subject.known = None;
    }
    let traces = fate::traces_of(cluster, &Vec::from_iter(jobs.iter().map(|job| &job.subject))).await?;
    let complete = |(job, trace): (KnownAttempts, _)| {
        let accounted = history.remove(&job.last.id).unwrap_or_default();
        job.merge(accounted, trace)
    };
    Ok(jobs.into_iter().zip(traces).map(complete).collect())
}

impl KnownAttempts {
    fn merge(self, history: Vec<JobRecord>, trace: Option<Arc<Trace>>) -> Vec<JobRecord> {
        let Self { subject, earlier, last } = self;
        let mut attempts: BTreeMap<u32, JobRecord> =
            earlier.into_iter().map(|record| (record.attempt, record)).collect();
        for record in history.into_iter().filter(|record| record.state.is_final() && subject.may_have(record))
        {
            attempts.insert(record.attempt, JobRecord { key: last.key.clone(), ..record });
        }
        // A history that does not count attempts has the job's success for its first.
        let has_success = last.state == JobState::Completed;
        attempts.retain(|number, record| {
            !(has_success && *number < last.attempt && record.state == JobState::Completed)
        });
        let id = last.id.clone();
        match attempts.get(&last.attempt) {
            // The job has been requeued, or has ended, since it was last asked about.
            Some(_) if !last.state.is_final() => {}
            Some(accounted) => _ = attempts.insert(last.attempt, last.or(accounted)),
            None => _ = attempts.insert(last.attempt, last),
        }
        for traced in trace.iter().flat_map(|trace| &trace.0) {
            let mut record = match attempts.remove(&traced.number) {
                Some(record) => traced.complete(record),
                None => traced.record(&id),
            };
            record.trace = record.trace.or_else(|| trace.clone());
            attempts.insert(traced.number, record);
        }
        attempts.into_values().collect()
    }
}
