use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use hpc_core::{Action, Error, ErrorKind, JobId, Result, Signal, backend::Control};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::{
    SlurmRest,
    http::{Reply, encoded},
    listing::AT_ONCE,
    tasks::Target,
};
use crate::{
    complaints::Complaints,
    failure, ids, values,
    wire::{Number, Text},
};

const IDS_A_REQUEST: usize = 5000;
/// Even if no two are in a row, so many stay within the 8 KiB that proxies allow.
const TASKS_IN_A_URL: usize = 700;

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
                let (version, targets) = self.targets(action, &request.ids).await?;
                let requests: Vec<_> =
                    targets.iter().map(|target| self.act_on(action, target, version).boxed()).collect();
                stream::iter(requests).buffer_unordered(AT_ONCE).try_concat().await?
            }
        };
        let mut complaints = Complaints::default();
        for (named, error) in &found {
            complaints.add(named, None, error);
        }
        Ok(complaints.results(&request.ids))
    }

    /// The requests that an action takes, and the API version to send them in.
    async fn targets(&self, action: Action, ids: &[JobId]) -> Result<(u8, Vec<Target>)> {
        let (server, mut ids) = (self.server().await?, ids.to_vec());
        ids.sort();
        let has_tasks = ids.iter().any(|id| id.index().is_some());
        // From v0.0.40 a signal can go to the batch shell alone, and v0.0.38 would lose that.
        let needs_flags = matches!(action, Action::Signal(_)) && server.version >= 40;
        let version = if has_tasks && !needs_flags && self.serves_38().await? { 38 } else { server.version };
        let mut targets = Vec::new();
        for same in ids.chunk_by(|a, b| a.index().is_some() && a.number() == b.number()) {
            let alone = |id: &JobId| Target::new(vec![id.clone()], Ok(ids::plain(id)));
            match action {
                _ if same[0].index().is_none() => targets.push(alone(&same[0])),
                Action::Cancel if version == 38 => {
                    for chunk in same.chunks(TASKS_IN_A_URL) {
                        targets.push(Target::new(chunk.to_vec(), Ok(ids::folded(chunk).concat())));
                    }
                }
                Action::Cancel | Action::Signal(_) if version > 38 && server.drops_task_index() => {
                    targets.append(&mut self.targets_by_number(action, same).await?);
                }
                Action::Hold | Action::Release if version > 38 => {
                    let error =
                        Error::new(ErrorKind::Unsupported, "slurmrestd holds and releases whole arrays only")
                            .with_hint(format!("{action} job {}, or use Slurm's commands", same[0].whole()));
                    targets.push(Target::new(same.to_vec(), Err(error)));
                }
                _ => targets.extend(same.iter().map(alone)),
            }
        }
        Ok((version, targets))
    }

    async fn act_on(&self, action: Action, target: &Target, version: u8) -> Result<Vec<(String, Error)>> {
        let asked = ids::folded(&target.ids);
        let is_for_a_task = target.ids.iter().all(|id| id.index().is_some());
        let read = |reply: Reply, asked: &str| match action {
            // The controller says so of an array's waiting tasks, and signals the running one all the same.
            Action::Signal(_) if is_for_a_task && reply.text.contains("can not be altered now") => {
                Ok(Vec::new())
            }
            _ => failures(&reply, asked),
        };
        let errors = match &target.name {
            // v0.0.38 can name the task, though it signals all its processes.
            Err(_)
                if let [id] = &target.ids[..]
                    && matches!(action, Action::Signal(_))
                    && self.serves_38().await? =>
            {
                read(self.send_action(action, &ids::plain(id), false, 38).await?, &asked.concat())?
            }
            Ok(name) => read(self.send_action(action, name, target.is_one_task, version).await?, name)?,
            Err(error) => vec![(String::new(), error.clone())],
        };
        Ok(errors
            .into_iter()
            .flat_map(|(_, error)| asked.iter().map(move |word| (word.clone(), error.clone())))
            .collect())
    }

    async fn send_action(&self, action: Action, name: &str, is_one_task: bool, version: u8) -> Result<Reply> {
        let path = format!("job/{}", encoded(name));
        let (method, path, body) = match action {
            Action::Cancel if is_one_task => (Method::DELETE, path + "?flags=ARRAY_TASK", None),
            Action::Cancel => (Method::DELETE, path, None),
            Action::Signal(signal) => {
                let reach = match signal {
                    _ if version < 40 => "",
                    Signal::Kill => "&flags=FULL_JOB",
                    _ => "&flags=BATCH_JOB",
                };
                let alone = if is_one_task { "&flags=ARRAY_TASK" } else { "" };
                (Method::DELETE, format!("{path}?signal={}{reach}{alone}", values::signal_word(signal)), None)
            }
            Action::Hold | Action::Release => {
                let mut body = json!({"hold": action == Action::Hold});
                // v0.0.39 demands one in every description of a job. An update does nothing with it.
                if version == 39 {
                    body["environment"] = json!(["UNUSED=1"]);
                }
                (Method::POST, path, Some(body))
            }
            Action::Requeue => (Method::POST, "jobs/requeue".to_owned(), Some(json!({"jobs": [name]}))),
        };
        self.call_in(version, method, &path, body.map(|body| body.to_string())).await
    }
}
