//! `hpc cancel`, `hold`, `release`, `requeue` and `signal`.

use hpc_sdk::{Action, ErrorKind, JobId, JobRecord, JobState, Result, overview::fold_ids};

use crate::{
    clients::Clients,
    output::{self, Output, progress, remark, successes},
    pick::Pick,
};

const MOST_CHARS_OF_IDS: usize = 200;

pub(crate) async fn cancel(clients: &Clients, pick: Pick, takes_all: bool, out: Output) -> Result<u8> {
    if !takes_all {
        pick.require_some(", --all")?;
    }
    let Some(label) = pick.label_alone() else {
        return match act(clients, Action::Cancel, &pick, out).await {
            Err(error) if error.kind() == ErrorKind::NotFound && pick.is_empty() => Ok(0),
            result => result,
        };
    };
    let ids = clients.collect(async |client| client.cancel_labelled(label).await).await?;
    if ids.is_empty() {
        pick.jobs(clients).await?;
    }
    show_result(clients, &ids, out).await.map(|()| 0)
}

pub(crate) async fn control(clients: &Clients, action: Action, pick: Pick, out: Output) -> Result<u8> {
    pick.require_some("")?;
    act(clients, action, &pick, out).await
}

/// Whether a job that a search has found is one to act on.
fn applies(action: Action, record: &JobRecord) -> bool {
    match action {
        Action::Cancel => !record.state.is_final(),
        Action::Hold => record.state == JobState::Pending,
        Action::Release => record.state == JobState::Held,
        Action::Signal(_) => record.state == JobState::Running,
        Action::Requeue => !matches!(record.state, JobState::Pending | JobState::Held),
    }
}

async fn act(clients: &Clients, action: Action, pick: &Pick, out: Output) -> Result<u8> {
    let picked = pick.ids(clients, |record| applies(action, record)).await?;
    if picked.found.is_empty() && picked.code == 0 {
        remark(format_args!("none of those jobs is in a state to {action}"));
    }
    // A pool's tasks are asked about first, so no new worker is sent for those that are cancelled.
    let control = clients.ask(&picked.found, async |client, ids| client.control(action, ids).await);
    let results = progress::with_notices(&clients.cluster, control).await;
    let (done, code) =
        successes(results.into_iter().zip(picked.found).map(|(result, id)| result.map(|()| id)));
    if !pick.has_ids() && !done.is_empty() {
        let mut sorted = done.clone();
        sorted.sort();
        let words = fold_ids(&sorted);
        remark(format_args!(
            "{action}: {}",
            if words.len() > MOST_CHARS_OF_IDS { format!("{} jobs", done.len()) } else { words }
        ));
    }
    show_result(clients, &done, out).await.map(|()| code.max(picked.code))
}

async fn show_result(clients: &Clients, ids: &[JobId], out: Output) -> Result<()> {
    if !out.json {
        return Ok(());
    }
    let records = clients.ask(ids, async |client, ids| client.status(ids).await).await;
    output::lines(records.iter().flatten().flatten().map(output::job_object))
}
