//! `hpc why`.

use std::collections::HashMap;

use hpc_sdk::{
    Job, JobId, JobState, Result,
    diagnosis::{SharedCause, Why},
};
use serde_json::{Value, json};

use crate::{
    clients::Clients,
    output::{self, Output, flags::in_flags, remark, successes},
    pick::Pick,
};

/// Each job that is asked about alone costs the scheduler a query or two.
const MOST_ASKED_ALONE: usize = 20;

pub(crate) async fn why(clients: &Clients, pick: Pick, out: Output) -> Result<u8> {
    let has_ids = pick.has_ids();
    let picked = pick.jobs_or_latest(clients).await?;
    let jobs = picked.found;
    if out.json && !has_ids && jobs.len() > MOST_ASKED_ALONE && !jobs.iter().any(Job::is_array) {
        return output::lines(objects_by_cause(clients, &jobs).await?).map(|()| picked.code);
    }
    if out.json {
        let mut objects = Vec::new();
        for job in &jobs {
            objects.push(object_for(clients, job).await);
        }
        let (objects, code) = successes(objects);
        return output::lines(objects).map(|()| code.max(picked.code));
    }
    match &jobs[..] {
        [] => {}
        [job] if !job.is_array() => output::print(&in_flags(&format!("{}\n", job.why().await?)))?,
        _ => {
            let causes = causes_of(clients, &jobs).await?;
            output::print(&in_flags(&causes.iter().map(|cause| format!("{cause}\n")).collect::<String>()))?;
            let mut states = causes.iter().map(|cause| &cause.why.record);
            if let Some(failed) = states.find(|job| job.state.is_final() && job.state != JobState::Completed)
            {
                let advice = match failed.key {
                    Some(_) => "to run only those again, repeat the `hpc submit` with --retry-failed",
                    None => {
                        "`hpc status --tasks --state failed` lists the commands; a sweep with a --key can be retried"
                    }
                };
                remark(format_args!("{advice}"));
            }
        }
    }
    Ok(picked.code)
}

async fn causes_of(clients: &Clients, jobs: &[Job]) -> Result<Vec<SharedCause>> {
    let mut causes = Vec::new();
    for same in jobs.chunk_by(|a, b| hpc_sdk::Pool::is_task(a.id()) == hpc_sdk::Pool::is_task(b.id())) {
        causes.extend(clients.owner_of(same[0].id()).await.why_all(same).await?);
    }
    Ok(causes)
}

/// An object for each job. Only the first with each cause has the end of its log.
async fn objects_by_cause(clients: &Clients, jobs: &[Job]) -> Result<Vec<Value>> {
    let causes = causes_of(clients, jobs).await?;
    let answers: HashMap<&JobId, &Why> =
        causes.iter().flat_map(|cause| cause.ids.iter().map(|id| (id, &cause.why))).collect();
    let object = |job: &Job| {
        let mut why = (*answers.get(job.id())?).clone();
        if why.record.id != *job.id() {
            (why.record, why.stderr_tail, why.estimated_start) = ((*job.record()).clone(), None, None);
        }
        Some(object_of(&why))
    };
    Ok(jobs.iter().filter_map(object).collect())
}

async fn object_for(clients: &Clients, job: &Job) -> Result<Value> {
    let mut object = object_of(&job.why().await?);
    if job.is_array() {
        let with_ids = |cause: &SharedCause| {
            let mut object = object_of(&cause.why);
            object["ids"] = json!(cause.ids);
            object
        };
        object["causes"] =
            causes_of(clients, std::slice::from_ref(job)).await?.iter().map(with_ids).collect();
    }
    Ok(object)
}

fn object_of(why: &Why) -> Value {
    let mut object = output::job_object(&why.record);
    object["cause"] = json!(why.cause);
    object["summary"] = json!(why.summary);
    object["can_start"] = json!(why.can_start);
    object["estimated_start"] = json!(output::epoch(why.estimated_start));
    object["stderr_tail"] = json!(why.stderr_tail);
    object["hint"] = json!(why.hint.map(in_flags));
    object
}
