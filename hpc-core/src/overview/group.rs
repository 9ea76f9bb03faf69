use std::{collections::BTreeMap, fmt};

use crate::{JobId, JobRecord, JobState, Pool, Tag};

/// Jobs that a person thinks of as one: a job, an array, the arrays of one sweep, or a pool's workers.
///
/// `Display` gives its id, such as `41`, or its range of ids, such as `41-50`.
#[derive(Clone, Copy, Debug)]
pub struct JobGroup<'a>(&'a [JobRecord]);

impl<'a> JobGroup<'a> {
    /// Divides records, which are in order of id, into groups.
    pub fn fold(records: &'a [JobRecord]) -> impl Iterator<Item = Self> {
        records.chunk_by(belong_together).map(Self)
    }

    /// Its jobs or tasks. There is at least one.
    pub fn records(self) -> &'a [JobRecord] {
        self.0
    }

    /// The ids of its jobs or whole arrays.
    pub fn ids(self) -> Vec<JobId> {
        self.0.chunk_by(|a, b| a.id.number() == b.id.number()).map(|tasks| tasks[0].id.whole()).collect()
    }

    /// Its jobs or tasks in each state.
    pub fn by_state(self) -> BTreeMap<JobState, Vec<&'a JobRecord>> {
        let mut states = BTreeMap::<_, Vec<_>>::new();
        for record in self.0 {
            states.entry(record.state).or_default().push(record);
        }
        states
    }
}

/// Only neighbouring numbers are joined, so that a group's range takes in no other job.
fn belong_together(one: &JobRecord, next: &JobRecord) -> bool {
    if one.id.cluster() != next.id.cluster() {
        return false;
    }
    if one.id.number() == next.id.number() {
        return true;
    }
    if one.id.number().checked_add(1) != Some(next.id.number()) || one.given_name() != next.given_name() {
        return false;
    }
    if Pool::is_worker(one) {
        return Pool::is_worker(next);
    }
    let are_tasks = one.id.index().is_some() && next.id.index().is_some();
    are_tasks && Tag::of(one).zip(Tag::of(next)).is_some_and(|(one, next)| one.run() == next.run())
}

impl fmt::Display for JobGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (&self.0[0].id, &self.0[self.0.len() - 1].id);
        match (first.number() == last.number(), first.cluster()) {
            (true, _) => write!(f, "{}", first.whole()),
            (false, None) => write!(f, "{}-{}", first.number(), last.number()),
            (false, Some(cluster)) => write!(f, "{}-{};{cluster}", first.number(), last.number()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_are_joined_if_one_client_sent_them_in_a_row() {
        let record = |(id, run): (&str, &str)| JobRecord {
            tag: Some(Tag::new("job", run, 1)),
            ..JobRecord::new(id.parse().unwrap(), JobState::Pending)
        };
        let ids =
            [("1", "a"), ("2", "a"), ("3_0", "a"), ("3_1", "a"), ("4_0", "a"), ("5_0", "b"), ("7_0", "b")];
        let records = ids.map(record);
        let groups: Vec<String> = JobGroup::fold(&records).map(|group| group.to_string()).collect();
        assert_eq!(groups, ["1", "2", "3-4", "5", "7"]);
    }
}
