//! Slurm's notation for jobs and ranges of array tasks.

use std::collections::{BTreeMap, BTreeSet};

use hpc_core::{
    Array, JobId, JobRecord,
    backend::{JobQuery, Listing},
};

/// The jobs that `41`, `41_3` or `41_[2-4,9%2]` stands for. A range that was cut short is `None`.
pub(crate) fn expand(text: &str) -> Option<Vec<JobId>> {
    let Some((number, range)) = text.split_once("_[") else {
        // The parts of a heterogeneous job have ids in sequence.
        let (first, offset) = text.split_once('+').unwrap_or((text, "0"));
        let id: JobId = first.parse().ok()?;
        return Some(vec![if offset == "0" {
            id
        } else {
            JobId::new(id.number().checked_add(offset.parse().ok()?)?)
        }]);
    };
    tasks(number.parse().ok()?, range.strip_suffix(']')?)
}

pub(crate) fn tasks(number: u64, range: &str) -> Option<Vec<JobId>> {
    let range = range.split_once('%').map_or(range, |(range, _)| range);
    Some(
        range
            .parse::<Array>()
            .ok()?
            .indices()
            .into_iter()
            .map(|index| JobId::new(number).task(index))
            .collect(),
    )
}

/// In a federation, the top six bits of an id name its cluster, and all clusters know it.
pub(crate) fn is_federated(id: &JobId) -> bool {
    id.number() >= 1 << 26
}

/// An id as Slurm's commands take it, without its cluster.
pub(crate) fn plain(id: &JobId) -> String {
    id.index().map_or_else(|| id.number().to_string(), |index| format!("{}_{index}", id.number()))
}

/// The single array tasks that have to succeed, in a dependency such as `afterok:41_3:42,afterany:43(unfulfilled)`.
pub(crate) fn tasks_to_succeed(dependency: &str) -> BTreeSet<JobId> {
    let lists = dependency.split([',', '?']).filter_map(|term| term.strip_prefix("afterok:"));
    let words = lists.flat_map(|list| list.split(':')).filter_map(|word| word.split('(').next());
    words.filter_map(|word| word.parse::<JobId>().ok()).filter(|id| id.index().is_some()).collect()
}

/// The fewest words that name these jobs, each short enough for an argument.
pub(crate) fn folded<'a>(ids: impl IntoIterator<Item = &'a JobId>) -> Vec<String> {
    let mut arrays = BTreeMap::<u64, Vec<Option<u32>>>::new();
    ids.into_iter().for_each(|id| arrays.entry(id.number()).or_default().push(id.index()));
    let words = |(number, indices): (u64, Vec<Option<u32>>)| match indices
        .into_iter()
        .collect::<Option<Vec<u32>>>()
    {
        None => vec![number.to_string()],
        Some(indices) => {
            let word = |chunk: &[u32]| match chunk {
                [index] => format!("{number}_{index}"),
                _ => format!("{number}_[{}]", Array::of(chunk.iter().copied())),
            };
            indices.chunks(10_000).map(word).collect()
        }
    };
    arrays.into_iter().flat_map(words).collect()
}

/// Those of a row's jobs that the query asks for.
fn wanted(query: &JobQuery, cluster: Option<&str>, ids: Vec<JobId>) -> impl Iterator<Item = JobId> {
    ids.into_iter()
        .map(move |id| cluster.into_iter().fold(id, JobId::on_cluster))
        .filter(|id| query.wants(id))
}

/// Adds a row's record for each of its jobs that the query asks for.
pub(crate) fn push_wanted(
    listing: &mut Listing,
    query: &JobQuery,
    cluster: Option<&str>,
    ids: Vec<JobId>,
    record: impl Fn(JobId) -> JobRecord,
) {
    listing.records.extend(wanted(query, cluster, ids).map(record));
}

/// The same for a row that has only a state and its flags.
pub(crate) fn push_states(
    listing: &mut Listing,
    query: &JobQuery,
    cluster: Option<&str>,
    ids: Vec<JobId>,
    words: &str,
) {
    let state = crate::values::state(words.split(','));
    listing.brief.extend(wanted(query, cluster, ids).map(|id| (id, state)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_expand_unless_they_were_cut() {
        assert_eq!(expand("41_[3-5,8-9%2]").unwrap().len(), 5);
        assert_eq!(expand("140_[0-20:4]").unwrap().len(), 6);
        assert_eq!(expand("41_[1,3,5,..."), None);
        assert_eq!(expand("41_[0-4000000000]"), None);
    }

    #[test]
    fn only_single_tasks_that_must_succeed_are_picked_from_a_dependency() {
        let tasks =
            tasks_to_succeed("afterok:41_3:42:43_*,afterany:44_1,afterok:45_0(unfulfilled),singleton");
        assert_eq!(Vec::from_iter(tasks), [JobId::new(41).task(3), JobId::new(45).task(0)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn folding_keeps_the_tasks(tasks in prop::collection::btree_set((1u64..4, 0u32..40), 0..60)) {
            let ids: Vec<_> = tasks.into_iter().map(|(number, index)| JobId::new(number).task(index)).collect();
            prop_assert_eq!(folded(&ids).iter().flat_map(|word| expand(word).unwrap()).collect::<Vec<_>>(), ids);
        }
    }
}
