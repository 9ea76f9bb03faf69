use std::path::{Path, PathBuf};

use crate::{JobId, Result, spec::validate::path_text};

/// The absolute path of a job's input or output, with places for the job's number and array index.
///
/// In a spec, `{id}` is the job's id. In an array that is the task's own, such as `41_3`, unless the path
/// has `{index}` too, and then it is `41`. Either way no two tasks share a file.
///
/// `{rank}` gives each rank of a distributed job a log. That of rank 0 is also the job's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct LogPath(Vec<PathPart>);

/// A piece of a [`LogPath`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
enum PathPart {
    /// Literal text.
    Text(String),
    /// The job's number, which an array's tasks share.
    Number,
    /// The array index.
    Index,
    /// The rank.
    Rank,
}

impl LogPath {
    /// Placeholders count in `pattern` alone: the working directory is literal.
    pub(crate) fn new(field: &str, pattern: &Path, workdir: &str, is_array: bool) -> Result<Self> {
        let mut rest = path_text(field, pattern)?;
        let needs_index = is_array && !rest.contains("{index}");
        let mut parts = Vec::new();
        let mut text = if rest.starts_with('/') {
            String::new()
        } else {
            workdir.trim_end_matches('/').to_owned() + "/"
        };
        while let Some((before, after)) = rest.split_once('{') {
            text.push_str(before);
            rest = after;
            if let Some(after) = rest.strip_prefix("id}") {
                parts.extend([PathPart::Text(std::mem::take(&mut text)), PathPart::Number]);
                if needs_index {
                    parts.extend([PathPart::Text("_".into()), PathPart::Index]);
                }
                rest = after;
            } else if let Some(after) = rest.strip_prefix("index}") {
                parts.extend([PathPart::Text(std::mem::take(&mut text)), PathPart::Index]);
                rest = after;
            } else if let Some(after) = rest.strip_prefix("rank}") {
                parts.extend([PathPart::Text(std::mem::take(&mut text)), PathPart::Rank]);
                rest = after;
            } else {
                text.push('{');
            }
        }
        parts.push(PathPart::Text(text + rest));
        Ok(Self(parts))
    }

    /// Whether the path holds the job's number, so that no other job has used it.
    pub fn has_number(&self) -> bool {
        self.0.contains(&PathPart::Number)
    }

    /// The path in another notation: text goes through `escape`, and the places become `number` and `index`.
    pub fn render(&self, escape: impl Fn(&str) -> String, number: &str, index: &str) -> String {
        let parts = self.0.iter().map(|part| match part {
            PathPart::Text(text) if text.is_empty() => String::new(),
            PathPart::Text(text) => escape(text),
            PathPart::Number => number.to_owned(),
            PathPart::Index => index.to_owned(),
            PathPart::Rank => "0".to_owned(),
        });
        parts.collect()
    }

    /// The pieces between which the rank goes. A path with no rank is one piece.
    pub(crate) fn split_at_rank(&self) -> Vec<Self> {
        self.0.split(|part| *part == PathPart::Rank).map(|parts| Self(parts.to_vec())).collect()
    }

    /// The file of one rank of this job or task.
    pub(crate) fn for_rank(&self, id: &JobId, rank: u32) -> PathBuf {
        let pieces = self.split_at_rank().into_iter().map(|piece| piece.for_job(id).display().to_string());
        pieces.collect::<Vec<_>>().join(&rank.to_string()).into()
    }

    /// The file of this job or task.
    pub fn for_job(&self, id: &JobId) -> PathBuf {
        self.render(str::to_owned, &id.number().to_string(), &id.index().unwrap_or(0).to_string()).into()
    }
}

/// Where a job's standard streams are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Streams {
    /// Standard input. `None` is empty.
    pub stdin: Option<LogPath>,
    /// Standard output.
    pub stdout: LogPath,
    /// Standard error. `None` joins standard output.
    pub stderr: Option<LogPath>,
    /// Whether a native option names a stream, so that only the scheduler knows where the logs are.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) are_native: bool,
    /// Whether a native option keeps what earlier jobs wrote to the logs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) are_appended_to: bool,
}

impl Streams {
    /// Whether only the node can tell which files the logs are, or where in them the job's output begins.
    pub(crate) fn need_the_node(&self) -> bool {
        self.are_native || self.are_appended_to
    }
}
