use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use hpc_core::{Action, Error, ErrorKind, JobId, Result, Signal, backend::Control};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::{SlurmRest, http::Reply, listing::AT_ONCE};
use crate::{
    complaints::Complaints,
    failure, ids, values,
    wire::{Number, Text},
};

const IDS_A_REQUEST: usize = 5000;

/// What happened to each job. It comes under HTTP 200, failures too.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Statuses {
    status: Option<Vec<Status>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    /// In spite of its name, the job.
    step_id: Text,
    error: Failure,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: Number,
    string: Text,
}

/// The jobs that a reply says were not acted on. Trouble with the controller fails the whole call.
fn failures(reply: &Reply, asked: &str) -> Result<Vec<(String, Error)>> {
    // v0.0.38 reports a change to an array as an error with no code, and makes it.
    let is_harmless = |envelope: &crate::wire::Envelope| {
        !envelope.errors.is_empty()
            && envelope.errors.iter().all(|problem| {
                problem.code().is_none() && problem.description.starts_with("job array update")
            })
    };
    let failures: Vec<(String, Error)> = match reply.checked() {
        Err(_) if reply.envelope().is_some_and(|envelope| is_harmless(&envelope)) => Vec::new(),
        Err(error) if asked.is_empty() || matches!(error.kind(), ErrorKind::Auth | ErrorKind::Config) => {
            return Err(error);
        }
        Err(error) => vec![(asked.to_owned(), error)],
        Ok(_) => {
            let statuses = reply.read::<Statuses>()?.status.unwrap_or_default().into_iter();
            let failed = statuses.filter(|status| status.error.code.0.is_some_and(|code| code != 0));
            failed.map(|status| (status.step_id.0, failure::classify(&status.error.string))).collect()
        }
    };
    failures
        .iter()
        .find(|(_, error)| error.is_temporary())
        .map(|(_, error)| error.clone())
        .map_or(Ok(failures), Err)
}

impl SlurmRest {
    pub(super) async fn act(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let version = self.server().await?.version;
        let found: Vec<(String, Error)> = match request.action {
            Action::Requeue if version < 45 => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("API v0.0.{version} has no way to requeue a job"),
                )
                .with_hint("use Slurm's commands, or `scontrol requeue` inside the job"));
            }
            Action::Cancel if version >= 41 => {
                let mut found = Vec::new();
                for words in ids::folded(&request.ids).chunks(IDS_A_REQUEST) {
                    let reply = self
                        .call(
                            Method::DELETE,
                            "jobs/",
                            Some(json!({"jobs": words, "flags": ["VERBOSE"]}).to_string()),
                        )
                        .await?;
                    found.append(&mut failures(&reply, "")?);
                }
                found
            }
            action => {
                let requests: Vec<_> =
                    request.ids.iter().map(|id| self.act_on(action, id, version).boxed()).collect();
                stream::iter(requests).buffer_unordered(AT_ONCE).try_concat().await?
            }
        };
        let mut complaints = Complaints::default();
        found.iter().for_each(|(named, error)| complaints.add(named, None, error));
        Ok(complaints.results(&request.ids))
    }

    async fn act_on(&self, action: Action, id: &JobId, version: u8) -> Result<Vec<(String, Error)>> {
        let name = ids::plain(id);
        let path = format!("job/{name}");
        let reply = match action {
            Action::Cancel => self.call(Method::DELETE, &path, None).await?,
            Action::Signal(signal) => {
                let flags = match signal {
                    _ if version < 40 => "",
                    Signal::Kill => "&flags=FULL_JOB",
                    _ => "&flags=BATCH_JOB",
                };
                self.call(
                    Method::DELETE,
                    &format!("{path}?signal={}{flags}", values::signal_word(signal)),
                    None,
                )
                .await?
            }
            Action::Hold | Action::Release if id.index().is_some() && version >= 39 => {
                let error =
                    Error::new(ErrorKind::Unsupported, "slurmrestd holds and releases whole arrays only");
                return Ok(vec![(
                    name,
                    error.with_hint(format!("{action} job {}, or use Slurm's commands", id.whole())),
                )]);
            }
            Action::Hold | Action::Release => {
                self.call(Method::POST, &path, Some(json!({"hold": action == Action::Hold}).to_string()))
                    .await?
            }
            Action::Requeue => {
                self.call(Method::POST, "jobs/requeue", Some(json!({"jobs": [name]}).to_string())).await?
            }
        };
        failures(&reply, &name)
    }
}
