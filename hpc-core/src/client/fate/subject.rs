//! A job that is asked about, and how its records are told from those of another job with its id.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::{JobId, JobRecord, JobState, Tag, origin::Origin};

/// One job or task, with what the asker knows of it already.
#[derive(Clone, Debug)]
pub(in crate::client) struct Subject {
    pub(in crate::client) id: JobId,
    pub(in crate::client) origin: Arc<Origin>,
    /// A record that is known to be of this job.
    pub(in crate::client) known: Option<Arc<JobRecord>>,
    pub(in crate::client) last_state: JobState,
    /// Whether the scheduler is known to have cancelled it.
    pub(in crate::client) was_cancelled: bool,
    /// How long the asker has known it to be gone from the queue.
    pub(in crate::client) absent_for: Duration,
    /// Whether the queue has just been seen without it, and need not be asked.
    pub(in crate::client) is_absent: bool,
}

/// Whether a record is of a subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    No,
    /// It is, if clocks are apart or the job was changed. Nothing else speaks against it.
    Likely,
    Yes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Queue,
    History,
}

impl Subject {
    pub(in crate::client) fn new(id: JobId, origin: Arc<Origin>) -> Self {
        Self {
            id: id.with_origin(&origin),
            origin,
            known: None,
            last_state: JobState::Unknown,
            was_cancelled: false,
            absent_for: Duration::ZERO,
            is_absent: false,
        }
    }

    pub(in crate::client) fn tag(&self) -> Option<&Tag> {
        self.origin.tag.as_ref()
    }

    /// Whether a record from history may be of this job.
    pub(in crate::client) fn may_have(&self, record: &JobRecord) -> bool {
        record.id == self.id && self.matches(record, Source::History) != Match::No
    }

    /// The tag decides. Accounting may leave it out, and anyone may change a comment, so then the rest does.
    pub(super) fn matches(&self, record: &JobRecord, source: Source) -> Match {
        if let Some(tag) = Tag::of(record) {
            return if self.tag() == Some(&tag) { Match::Yes } else { Match::No };
        }
        let known = self.known.as_deref();
        if differ(known.and_then(|known| known.user.as_ref()), record.user.as_ref()) {
            return Match::No;
        }
        let name = known.and_then(|known| known.name.as_ref()).or(self.origin.name.as_ref());
        // Some sites add to a name, and some schedulers add an index.
        let has_same_name =
            name.zip(record.name.as_ref()).map(|(ours, theirs)| theirs.contains(ours.as_str()));
        let exact = known.and_then(|known| known.submitted);
        let (Some(ours), Some(theirs)) = (exact.or(self.origin.submitted), record.submitted) else {
            return Match::Yes;
        };
        let later = seconds_between(ours, theirs);
        // Slurm moves the time of submission at each requeue, and accounting may not count attempts.
        let may_be_requeued = later > 0 && has_same_name != Some(false);
        match (exact.is_some(), has_same_name) {
            _ if may_be_requeued && record.attempt > 0 => Match::Yes,
            (true, _) if later.abs() <= 1 => Match::Yes,
            (true, _) if source == Source::Queue => Match::No,
            (_, Some(true) | None) if later.abs() <= 60 => Match::Yes,
            (true, _) if may_be_requeued => Match::Likely,
            (true, _) => Match::No,
            (false, Some(true)) => Match::Likely,
            (false, None) if later.abs() <= 86_400 => Match::Likely,
            // It was queued while the reply was awaited, and the site renamed it.
            (false, Some(false)) if (-12..=0).contains(&later) => Match::Likely,
            (false, _) => Match::No,
        }
    }
}

pub(super) fn differ<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.is_some() && other.is_some() && one != other
}

fn seconds_between(from: SystemTime, to: SystemTime) -> i128 {
    match to.duration_since(from) {
        Ok(later) => i128::from(later.as_secs()),
        Err(earlier) => -i128::from(earlier.duration().as_secs()),
    }
}

#[cfg(test)]
mod tests {
    use super::{Match::*, Source::*, *};

    fn at(seconds: i64) -> Option<SystemTime> {
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs((1_000_000_000 + seconds) as u64))
    }

    fn record(name: &str, submitted: i64) -> JobRecord {
        let (name, user) = (Some(name.into()), Some("me".into()));
        JobRecord { name, user, submitted: at(submitted), ..JobRecord::new(JobId::new(7), JobState::Pending) }
    }

    #[test]
    fn a_record_is_matched_by_tag_and_else_by_user_name_and_time() {
        let tag = Some(Tag::new("job", "a", 1));
        let origin = Origin { tag, name: Some("fit".into()), submitted: at(0), ..Origin::default() };
        let unseen = Subject::new(JobId::new(7), Arc::new(origin));
        let seen = Subject { known: Some(Arc::new(record("fit", 0))), ..unseen.clone() };
        let tagged = |tag: &str| JobRecord { comment: Some(tag.into()), ..record("other", 9999) };
        let table = [
            (&unseen, tagged("hpc:job:a:1"), Queue, Yes),
            (&unseen, tagged("hpc:job:a:2"), Queue, No),
            (&unseen, record("fit", -3), History, Yes),
            (&unseen, record("fit", -45 * 86_400), History, Likely),
            (&unseen, record("renamed", -1), Queue, Likely),
            (&unseen, record("other", 3), Queue, No),
            (&seen, record("renamed", 0), Queue, Yes),
            (&seen, record("fit", 30), Queue, No),
            (&seen, JobRecord { attempt: 1, ..record("fit", 900) }, Queue, Yes),
            (&seen, JobRecord { attempt: 1, ..record("other", 900) }, Queue, No),
            (&seen, record("fit", 900), History, Likely),
            (&seen, record("fit", -900), History, No),
            (&seen, JobRecord { user: Some("you".into()), ..record("fit", 0) }, History, No),
        ];
        for (row, (subject, record, source, expected)) in table.into_iter().enumerate() {
            assert_eq!(subject.matches(&record, source), expected, "row {row}");
        }
    }
}
