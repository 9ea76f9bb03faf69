use std::time::SystemTime;

use crate::{JobRecord, JobState, Tag};

/// Which of the caller's jobs [`Client::select`](crate::Client::select) gives. A job must meet all that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobFilter {
    /// Jobs that had not ended by this time. With `None`, those in the live queue.
    pub since: Option<SystemTime>,
    /// Jobs in one of these states. With none, any state.
    pub states: Vec<JobState>,
    /// Jobs with just this name.
    pub name: Option<String>,
    /// Jobs in this queue or partition.
    pub queue: Option<String>,
    /// Jobs with this label.
    pub label: Option<String>,
    /// Whether each job's owner, account, QOS and logs may be left out, which makes a long listing faster.
    pub skips_details: bool,
}

impl JobFilter {
    /// All the caller's jobs in the live queue.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`since`](#structfield.since).
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Adds to [`states`](#structfield.states).
    pub fn state(mut self, state: JobState) -> Self {
        self.states.push(state);
        self
    }

    /// Sets [`name`](#structfield.name).
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets [`queue`](#structfield.queue).
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: Some(queue.into()), ..self }
    }

    /// Sets [`label`](#structfield.label).
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Whether a job meets it.
    pub fn matches(&self, record: &JobRecord) -> bool {
        // A job that waits may be in several queues.
        let is_in =
            |queue: &String| record.queue.iter().flat_map(|list| list.split(',')).any(|own| own == queue);
        (self.states.is_empty() || self.states.contains(&record.state))
            && self.since.zip(record.ended).is_none_or(|(since, ended)| ended >= since)
            && self.name.as_deref().is_none_or(|name| record.given_name() == Some(name))
            && self.queue.as_ref().is_none_or(is_in)
            && self.label.as_ref().is_none_or(|label| Tag::of(record).is_some_and(|tag| tag.label() == label))
    }
}
