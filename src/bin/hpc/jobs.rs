//! Commands on jobs that exist.

use std::{
    collections::{HashMap, HashSet},
    io,
    time::Duration,
};

use hpc_sdk::{Action, Client, Error, ErrorKind, Job, JobId, JobRecord, Log, Result};
use serde_json::json;

use crate::{
    clients::Clients,
    output::{self, Output},
    report,
};

/// Reports each failure, and gives the rest with the exit code.
pub(crate) fn successes<T>(results: impl IntoIterator<Item = Result<T>>) -> (Vec<T>, u8) {
    const MOST_REPORTED: usize = 20;
    let (mut values, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        result.map(|value| values.push(value)).unwrap_or_else(|error| errors.push(error));
    }
    let failed = errors.len();
    errors.dedup();
    let code = errors.iter().take(MOST_REPORTED).map(report).max().unwrap_or(0);
    if failed > errors.len().min(MOST_REPORTED) {
        output::remark(format_args!("{failed} failed in all"));
    }
    (values, code)
}

fn nothing_named() -> Error {
    Error::new(ErrorKind::Invalid, "no job is named").with_hint("give ids, or --label")
}

/// A label that was mistyped must not pass for jobs that all went well.
async fn labelled(clients: &Clients, label: Option<&str>) -> Result<Vec<Job>> {
    let label = label.ok_or_else(nothing_named)?;
    let none = || {
        Error::new(ErrorKind::NotFound, format!("no job has the label {label:?}"))
            .with_hint("check its spelling")
    };
    let jobs = clients.collect(async |client| client.labelled(label).await).await?;
    Some(jobs).filter(|jobs| !jobs.is_empty()).ok_or_else(none)
}

/// Leaves out a job whose key has passed to a later one, as by a retry. They come in order of id.
fn without_replaced(mut jobs: Vec<Job>) -> Vec<Job> {
    let holders: HashMap<String, JobId> =
        jobs.iter().filter_map(|job| Some((job.key()?.to_owned(), job.id().whole()))).collect();
    jobs.retain(|job| job.key().is_none_or(|key| holders[key] == job.id().whole()));
    jobs
}

async fn records_of(clients: &Clients, ids: &[JobId]) -> Vec<Result<Vec<JobRecord>>> {
    clients.ask(ids, async |client, ids| client.status(ids).await).await
}

pub(crate) async fn status(clients: &Clients, ids: &[JobId], label: Option<&str>, out: Output) -> Result<u8> {
    let (records, code) = match (ids, label) {
        ([], None) => (vec![clients.collect(async |client| client.list().await).await?], 0),
        ([], Some(_)) => {
            (vec![labelled(clients, label).await?.iter().map(|job| (*job.record()).clone()).collect()], 0)
        }
        _ => successes(records_of(clients, ids).await),
    };
    if !records.is_empty() {
        out.jobs(records.iter().flatten())?;
    }
    Ok(code)
}

pub(crate) async fn wait(clients: &Clients, ids: &[JobId], label: Option<&str>, out: Output) -> Result<u8> {
    let (jobs, code) = match ids {
        [] => (without_replaced(labelled(clients, label).await?), 0),
        _ => successes(clients.ask(ids, async |client, ids| client.jobs(ids).await).await),
    };
    let mut seen = HashSet::new();
    let tasks: Vec<Job> =
        jobs.iter().flat_map(Job::tasks).filter(|task| seen.insert(task.id().clone())).collect();
    let wait = async {
        let mut outcomes = Vec::new();
        for task in &tasks {
            outcomes.push(task.wait().await?);
        }
        Ok(outcomes)
    };
    let show = || {
        output::progress(format_args!(
            "{} of {} ended",
            tasks.iter().filter(|task| task.state().is_final()).count(),
            tasks.len()
        ))
    };
    let outcomes: Result<Vec<_>> = with_progress(&clients.cluster, wait, show).await;
    let outcomes = outcomes?;
    if !outcomes.is_empty() {
        out.jobs(outcomes.iter().map(|outcome| outcome.record()))?;
    }
    Ok(outcomes.iter().map(|outcome| outcome.shell_status()).find(|code| *code != 0).unwrap_or(code))
}

/// Runs a future, showing progress and passing on what the client has to say meanwhile.
pub(crate) async fn with_progress<T>(
    client: &Client,
    work: impl Future<Output = T>,
    mut show: impl FnMut(),
) -> T {
    let mut events = client.events();
    let commentary = async {
        let mut ticks = tokio::time::interval_at(
            tokio::time::Instant::now() + Duration::from_millis(300),
            Duration::from_millis(500),
        );
        let mut last = None;
        loop {
            tokio::select! {
                _ = ticks.tick() => show(),
                Some(event) = events.next() => if let Some(error) = event.cause_of_wait()
                    && last.replace(error.kind()) != Some(error.kind())
                {
                    output::remark(format_args!("still waiting: {}", error.cause_text()));
                },
            }
        }
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        never = commentary => never,
    };
    output::progress(format_args!(""));
    result
}

pub(crate) async fn cancel(clients: &Clients, ids: &[JobId], label: Option<&str>, out: Output) -> Result<u8> {
    if !ids.is_empty() {
        return control(clients, Action::Cancel, ids, out).await;
    }
    let name = label.ok_or_else(nothing_named)?;
    let ids = clients.collect(async |client| client.cancel_labelled(name).await).await?;
    if ids.is_empty() {
        labelled(clients, label).await?;
    }
    show_result(clients, &ids, out).await.map(|()| 0)
}

pub(crate) async fn control(clients: &Clients, action: Action, ids: &[JobId], out: Output) -> Result<u8> {
    let control = clients.ask(ids, async |client, ids| client.control(action, ids).await);
    let results = with_progress(&clients.cluster, control, || {}).await;
    let (done, code) =
        successes(results.into_iter().zip(ids).map(|(result, id)| result.map(|()| id.clone())));
    show_result(clients, &done, out).await.map(|()| code)
}

async fn show_result(clients: &Clients, ids: &[JobId], out: Output) -> Result<()> {
    if out.json { out.jobs(records_of(clients, ids).await.iter().flatten().flatten()) } else { Ok(()) }
}

pub(crate) async fn logs(
    client: &Client,
    id: JobId,
    follow: bool,
    stderr: bool,
    rank: u32,
    out: Output,
) -> Result<u8> {
    let job = client.job(id).await?;
    for task in job.tasks() {
        if job.is_array() && !out.json {
            output::print(&format!("==> {} <==\n", task.id()))?;
        }
        let mut log = task.rank(rank).follow_logs(if stderr { Log::Stderr } else { Log::Stdout }).await?;
        while let Some(mut bytes) = if follow { log.next().await? } else { log.next_written().await? } {
            if out.json {
                bytes =
                    format!("{}\n", json!({"id": task.id(), "text": String::from_utf8_lossy(&bytes)})).into();
            }
            if !output::write(&mut io::stdout(), &bytes)? {
                return Ok(0);
            }
        }
    }
    Ok(0)
}
