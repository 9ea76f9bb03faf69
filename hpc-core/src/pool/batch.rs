//! One submission to a pool: the table that workers read, and the manifest that clients do.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::settings::is_set_by_worker;
use crate::{
    EnvValue, JobId, Program, Submission, Tag,
    backend::{
        LogPath, Streams,
        shell::{interpreter, join, quote},
    },
};

/// A task whose worker dies is started this often at most, since it may be what kills them.
const MOST_ATTEMPTS: u32 = 5;

/// What a client needs to know of a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) group: String,
    pub(super) name: String,
    pub(super) comment: Option<String>,
    pub(super) submitted: SystemTime,
    /// Those of an array. A task's position is its place among these.
    pub(super) array: Option<crate::Array>,
    streams: Streams,
    /// By index, the streams of tasks that have their own.
    own_streams: BTreeMap<u32, Streams>,
    pub(super) most_attempts: u32,
    /// How many workers its submitter allowed.
    pub(super) workers: u32,
}

impl Manifest {
    pub(super) fn of(submission: &Submission, group: &str, workers: u32) -> Self {
        let spec = submission.spec();
        let indices = spec.array.iter().flat_map(|array| array.indices());
        let own_streams = indices.map(|index| (index, submission.task_streams(Some(index))));
        let own_streams = own_streams.filter(|(_, own)| *own != submission.streams());
        Self {
            streams: submission.streams().clone(),
            own_streams: own_streams.map(|(index, own)| (index, own.clone())).collect(),
            group: group.to_owned(),
            name: spec.display_name().to_owned(),
            comment: submission.comment().map(Into::into),
            submitted: SystemTime::now(),
            array: spec.array.clone(),
            most_attempts: if spec.requeue == Some(false) { 1 } else { MOST_ATTEMPTS },
            workers,
        }
    }

    /// The id of each task, by position.
    pub(super) fn ids(&self, number: u64) -> Vec<JobId> {
        let id = JobId::new(number);
        match &self.array {
            Some(array) => array.indices().into_iter().map(|index| id.task(index)).collect(),
            None => vec![id],
        }
    }

    pub(super) fn streams_of(&self, id: &JobId) -> &Streams {
        id.index().and_then(|index| self.own_streams.get(&index)).unwrap_or(&self.streams)
    }

    pub(super) fn has_label(&self, label: &str) -> bool {
        let tag = self.comment.as_ref().and_then(|comment| comment.parse::<Tag>().ok());
        tag.is_some_and(|tag| tag.label() == label)
    }

    pub(super) fn throttle(&self) -> Option<u32> {
        self.array.as_ref()?.throttle()
    }
}

/// The bash that tells `worker.sh` what to run: a line for the batch, and then one for each task.
///
/// A script is expected in `scripts/`, under the batch's number.
pub(super) fn table(submission: &Submission, manifest: &Manifest) -> String {
    let spec = submission.spec();
    let indices = spec.array.as_ref().map(|array| array.indices());
    let flag = |is_set: bool| if is_set { "1" } else { "" };
    let program = match &spec.program {
        Program::Command(program) => quote(program).into_owned(),
        Program::Script(text) => format!(r#"{} "$hpc_group/scripts/$hpc_number""#, join(interpreter(text))),
    };
    let shared = spec.env.iter().filter(|(name, value)| !is_set_by_worker(spec, name, value));
    let batch = [
        format!("hpc_count={}", indices.as_ref().map_or(1, Vec::len)),
        format!("hpc_has_index={}", flag(indices.is_some())),
        format!("hpc_is_array={}", flag(indices.is_some() && !submission.is_packed())),
        format!("hpc_throttle={}", manifest.throttle().unwrap_or(0)),
        format!("hpc_most_attempts={}", manifest.most_attempts),
        format!("hpc_command=({program} {})", join(&spec.args)),
        format!("hpc_variables=({})", assignments(shared)),
        format!("hpc_name_streams() {{ {}; }}", paths(submission.streams())),
    ];
    let mut text = batch.join("; ") + "\n";
    for (position, index) in (0..).zip(indices.unwrap_or(vec![0])) {
        if submission.is_packed() {
            text += &own_settings(submission, index).join("; ");
        } else if index != position {
            text += &format!("hpc_index={index}; hpc_name_streams");
        }
        text.push('\n');
    }
    text
}

/// What a packed task does not share with the others.
fn own_settings(submission: &Submission, index: u32) -> Vec<String> {
    let (spec, task) = (submission.spec(), submission.task_spec(Some(index)));
    let mut settings = Vec::new();
    let args = &task.args[spec.args.len()..];
    if !args.is_empty() {
        settings.push(format!("hpc_args=({})", join(args)));
    }
    let variables = assignments(task.env.iter().filter(|(name, _)| !spec.env.contains_key(*name)));
    if !variables.is_empty() {
        settings.push(format!("hpc_own_variables=({variables})"));
    }
    let streams = submission.task_streams(Some(index));
    if streams != submission.streams() {
        settings.push(paths(streams));
    }
    settings
}

/// Secrets are in the worker's environment, and never in a file.
fn assignments<'a>(variables: impl Iterator<Item = (&'a String, &'a EnvValue)>) -> String {
    let plain = variables.filter(|(_, value)| !value.is_secret());
    join(plain.map(|(name, value)| format!("{name}={}", value.expose().unwrap_or_default())))
}

fn paths(streams: &Streams) -> String {
    let path = |path: &LogPath| path.render(|text| quote(text).into(), "${hpc_number}", "${hpc_index}");
    let [stdin, stderr] =
        [&streams.stdin, &streams.stderr].map(|stream| stream.as_ref().map(path).unwrap_or_default());
    format!("hpc_stdin={stdin} hpc_stdout={} hpc_stderr={stderr}", path(&streams.stdout))
}
