use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, JobRecord, Result};

/// The mark on one submission, by which it is found again: `hpc:LABEL:RUN:NUMBER`.
///
/// The label is the caller's, and the run stands for one [`Client`](crate::Client).
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Tag(Arc<str>);

const PREFIX: &str = "hpc:";

impl Tag {
    pub(crate) fn new(label: &str, run: &str, number: u64) -> Self {
        Self(format!("{PREFIX}{label}:{run}:{number}").into())
    }

    /// The tag in a job's comment or name.
    pub fn of(record: &JobRecord) -> Option<Self> {
        let within =
            |text: &String| text[text.find(PREFIX)?..].split_whitespace().find_map(|word| word.parse().ok());
        record.comment.iter().chain(&record.name).find_map(within)
    }

    fn part(&self, place: usize) -> &str {
        self.0.split(':').nth(place).unwrap_or_default()
    }

    /// The label of the client that made the submission.
    pub fn label(&self) -> &str {
        self.part(1)
    }

    pub(crate) fn run(&self) -> &str {
        self.part(2)
    }

    pub(crate) fn number(&self) -> &str {
        self.part(3)
    }
}

/// The parts of a tag become parts of paths, and come back from other people's jobs.
pub(crate) fn is_label(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
}

impl FromStr for Tag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_prefix(PREFIX) {
            Some(parts) if parts.split(':').count() == 3 && parts.split(':').all(is_label) => {
                Ok(Self(text.into()))
            }
            _ => Err(Error::invalid("tag", format!("{text:?} is not a tag"))
                .with_hint("a tag looks like hpc:LABEL:RUN:NUMBER")),
        }
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<String> for Tag {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Tag> for String {
    fn from(tag: Tag) -> Self {
        tag.to_string()
    }
}
