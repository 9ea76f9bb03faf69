//! Many ids in few characters.

use crate::{Array, Client, Error, ErrorKind, JobId, Result};

/// Each number of a range is asked about.
const MOST_IN_A_RANGE: u64 = 100_000;

/// What a person has named. See [`Client::parse_ids`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IdOrRange {
    /// A job, an array or a task.
    Id(JobId),
    /// Those of these ids that are the caller's jobs, which [`Client::own_among`] finds.
    Range(Vec<JobId>),
}

/// Writes ids, which are in order, as [`Client::parse_ids`] reads them: a word for each job or array.
///
/// ```
/// use hpc_core::{JobId, overview::fold_ids};
///
/// let array = JobId::new(41);
/// assert_eq!(fold_ids(&[array.task(1), array.task(2), array.task(7), JobId::new(42)]), "41_[1-2,7] 42");
/// ```
pub fn fold_ids(ids: &[JobId]) -> String {
    let word = |tasks: &[JobId]| {
        if let [id] = tasks {
            return id.to_string();
        }
        let cluster = tasks[0].cluster().map(|name| format!(";{name}")).unwrap_or_default();
        format!(
            "{}_[{}]{cluster}",
            tasks[0].number(),
            Array::of(tasks.iter().filter_map(JobId::index)).ranges(0)
        )
    };
    let arrays = ids.chunk_by(|a, b| a.index().is_some() && a.whole() == b.whole());
    arrays.map(word).collect::<Vec<_>>().join(" ")
}

/// `None` if the text is no range.
fn parse_range(text: &str) -> Result<Option<Vec<IdOrRange>>> {
    let (jobs, cluster) = text.split_at(text.find(';').unwrap_or(text.len()));
    let id =
        |number: &str| format!("{number}{cluster}").parse::<JobId>().ok().filter(|id| id.index().is_none());
    if let Some((number, indices)) = jobs.split_once('_') {
        let indices = indices.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(indices);
        let (Some(array), Ok(indices)) = (id(number), indices.parse::<Array>()) else { return Ok(None) };
        return Ok(Some(
            indices.indices().into_iter().map(|index| IdOrRange::Id(array.task(index))).collect(),
        ));
    }
    let Some((Some(first), Some(last))) = jobs.split_once('-').map(|(first, last)| (id(first), id(last)))
    else {
        return Ok(None);
    };
    if last < first || last.number() - first.number() >= MOST_IN_A_RANGE {
        return Err(Error::new(ErrorKind::Invalid, format!("{text:?} is not a range of jobs"))
            .with_hint(format!("put the lower id first, and span at most {MOST_IN_A_RANGE}")));
    }
    let ids = (first.number()..=last.number()).filter_map(|number| id(&number.to_string()));
    Ok(Some(vec![IdOrRange::Range(ids.collect())]))
}

impl Client {
    /// Reads an id as [`parse_id`](Self::parse_id) does, or several: `41,43`, the tasks `41_[0-3,7]`, or the jobs `41-50`.
    ///
    /// ```
    /// use hpc_core::{overview::IdOrRange, prelude::*};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let named = Client::new(Local::new()).parse_ids("41_[3-4]").await?;
    /// assert_eq!(named, [3, 4].map(|index| IdOrRange::Id(JobId::new(41).task(index))));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for anything else, and for a range of over 100,000 jobs.
    pub async fn parse_ids(&self, text: &str) -> Result<Vec<IdOrRange>> {
        let mut is_in_brackets = false;
        let parts = text.split(move |c| {
            is_in_brackets = c == '[' || (is_in_brackets && c != ']');
            c == ',' && !is_in_brackets
        });
        let mut named = Vec::new();
        for part in parts {
            match parse_range(part.trim())? {
                Some(several) => named.extend(several),
                None => named.push(IdOrRange::Id(self.parse_id(part).await?)),
            }
        }
        Ok(named)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn folded_tasks_are_read_back(indices in prop::collection::btree_set(0..40u32, 1..20), is_elsewhere: bool) {
            let array = if is_elsewhere { JobId::new(41).on_cluster("far-west") } else { JobId::new(41) };
            let ids: Vec<JobId> = indices.into_iter().map(|index| array.task(index)).collect();
            let read = parse_range(&fold_ids(&ids)).unwrap();
            prop_assert_eq!(read, Some(ids.into_iter().map(IdOrRange::Id).collect()));
        }

        #[test]
        fn a_range_has_both_its_ends_or_is_refused(first in 1..50u64, last in 1..50u64) {
            let expected = vec![IdOrRange::Range((first..=last).map(JobId::new).collect())];
            prop_assert_eq!(parse_range(&format!("{first}-{last}")).ok(), (first <= last).then_some(Some(expected)));
        }
    }
}
