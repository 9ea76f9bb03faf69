//! Why each of many tasks is in its state, with those that share a cause together.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::why::{Why, summary_of};
use crate::{
    Client, Job, JobId, JobState, Result,
    overview::fold_ids,
    text::{printable, shortened},
};

/// Up to this many tasks that failed in the same way are also told apart by the ends of their logs.
const MOST_LOGS_READ: usize = 200;
/// With more kinds of last line than this, the lines are taken for the tasks' own output, and not for errors.
const MOST_KINDS_OF_ERROR: usize = 8;
const LOGS_AT_ONCE: usize = 8;
const MOST_CHARS_OF_IDS: usize = 300;

/// Jobs or tasks that are in one state for one cause. `Display` writes it for a person.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedCause {
    /// The jobs or tasks, in the order in which they were given.
    pub ids: Vec<JobId>,
    /// The answer for the first of them.
    pub why: Why,
}

fn has_gone_wrong(state: JobState) -> bool {
    state.is_final() && state != JobState::Completed
}

/// The last line of a job's log, without the numbers in which the same error differs from task to task.
fn kind_of_error(why: &Why) -> String {
    let line = why.stderr_tail.iter().flat_map(|tail| tail.lines()).next_back();
    line.unwrap_or_default().replace(|c: char| c.is_ascii_digit() || c == '.', "")
}

impl Client {
    /// [`Job::why`] for the tasks of arrays and for many jobs, by their last known records. What went wrong comes first.
    ///
    /// Where up to 200 have failed with one exit code, the last lines of their logs divide them further.
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// let spec = JobSpec::shell("exit $((HPC_ARRAY_INDEX % 2))").array(Array::new(5)).stdout("/dev/null");
    /// let array = client.submit(spec).await?;
    /// array.wait().await?;
    ///
    /// let failed = &client.why_all(&[array.clone()]).await?[0];
    /// assert_eq!(failed.ids, [1, 3].map(|index| array.id().task(index)));
    /// assert_eq!(failed.why.summary, "it exited with code 1");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if the client has not reached it yet and cannot. A log that cannot be read is no error.
    pub async fn why_all(&self, jobs: &[Job]) -> Result<Vec<SharedCause>> {
        let rules = &self.capabilities().await?.rules;
        let mut by_summary = BTreeMap::<_, Vec<Job>>::new();
        for task in jobs.iter().flat_map(Job::tasks) {
            let record = task.record();
            let node_says = record.start_failure.and(record.reason.clone());
            by_summary.entry((record.state, summary_of(&record, rules), node_says)).or_default().push(task);
        }
        let mut causes = Vec::new();
        for tasks in by_summary.into_values() {
            causes.extend(divide_by_error(tasks).await?);
        }
        causes.sort_by_key(|cause| {
            (!has_gone_wrong(cause.why.record.state), Reverse(cause.ids.len()), cause.ids[0].clone())
        });
        let went_wrong = causes
            .iter_mut()
            .map(|cause| &mut cause.why.record)
            .filter(|record| has_gone_wrong(record.state));
        self.describe(Vec::from_iter(went_wrong)).await;
        Ok(causes)
    }
}

async fn divide_by_error(tasks: Vec<Job>) -> Result<Vec<SharedCause>> {
    let ids: Vec<JobId> = tasks.iter().map(JobId::from).collect();
    let reads_all = tasks.len() <= MOST_LOGS_READ && tasks[0].state() == JobState::Failed;
    let asked = tasks.into_iter().take(if reads_all { MOST_LOGS_READ } else { 1 });
    let answers =
        stream::iter(asked).map(|task| async move { task.why_as_of((*task.record()).clone()).await });
    let mut answers: Vec<Why> = answers.buffered(LOGS_AT_ONCE).try_collect().await?;

    let mut by_error = BTreeMap::new();
    for why in &answers {
        let new = || SharedCause { ids: Vec::new(), why: why.clone() };
        by_error.entry(kind_of_error(why)).or_insert_with(new).ids.push(why.record.id.clone());
    }
    if reads_all && by_error.len() <= MOST_KINDS_OF_ERROR {
        return Ok(by_error.into_values().collect());
    }
    Ok(vec![SharedCause { ids, why: answers.swap_remove(0) }])
}

impl fmt::Display for SharedCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, Why { record, summary, .. }) = (self.ids.len(), &self.why);
        write!(f, "{count} {}: {}", record.state, shortened(&fold_ids(&self.ids), MOST_CHARS_OF_IDS))?;
        if matches!(record.state, JobState::Running | JobState::Completed) {
            return Ok(());
        }
        write!(f, "\n  {}", printable(summary))?;
        self.why.write_details(f)
    }
}
