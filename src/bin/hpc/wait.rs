//! `hpc wait`.

use std::{collections::HashSet, time::SystemTime};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hpc_sdk::{Client, Job, JobRecord, Result};

use crate::{
    clients::Clients,
    output::{self, Output, job_table, progress},
    pick::{DAY, Pick},
};

pub(crate) async fn wait(clients: &Clients, mut pick: Pick, out: Output) -> Result<u8> {
    pick.require_some("")?;
    pick.look_back(DAY);
    let picked = pick.jobs(clients).await?;
    let tasks = tasks_of(&picked.found);
    let code = until_ended(&clients.cluster, &tasks, out).await?;
    if !out.json && !tasks.is_empty() {
        let records: Vec<JobRecord> = tasks.iter().map(|task| (*task.record()).clone()).collect();
        job_table::folded(&records, SystemTime::now()).print()?;
    }
    Ok(if code == 0 { picked.code } else { code })
}

/// The jobs and their tasks, each once.
pub(crate) fn tasks_of(jobs: &[Job]) -> Vec<Job> {
    let mut seen = HashSet::new();
    jobs.iter().flat_map(Job::tasks).filter(|task| seen.insert(task.id().clone())).collect()
}

/// Gives the exit code of the first that did not complete. In JSON, each end is printed as it comes.
pub(crate) async fn until_ended(client: &Client, tasks: &[Job], out: Output) -> Result<u8> {
    const LINES_AT_ONCE: usize = 1000;
    let wait = async {
        if out.json {
            let mut ends =
                FuturesUnordered::from_iter(tasks.iter().map(Job::wait)).ready_chunks(LINES_AT_ONCE);
            while let Some(outcomes) = ends.next().await {
                output::lines(outcomes.iter().flatten().map(|outcome| output::job_object(outcome.record())))?;
                outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
            }
        }
        let mut code = 0;
        for task in tasks {
            let outcome = task.wait().await?;
            if code == 0 {
                code = outcome.shell_status();
            }
        }
        Ok(code)
    };
    let what = || match tasks {
        [job] => Some(format!("job {}, which is {}", job.id(), job.state())),
        _ => Some(format!(
            "{} of {} jobs",
            tasks.iter().filter(|task| !task.state().is_final()).count(),
            tasks.len()
        )),
    };
    progress::with_notices(client, progress::showing(what, wait)).await
}
