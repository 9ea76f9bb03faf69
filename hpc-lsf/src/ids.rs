//! LSF's names for jobs. It counts an array's elements from 1, so task `41_3` is `41[4]`.

use hpc_core::{JobId, backend::IdSpelling};

pub(crate) fn name_of(id: &JobId) -> String {
    match id.index() {
        Some(index) => format!("{}[{}]", id.number(), u64::from(index) + 1),
        None => id.number().to_string(),
    }
}

/// Reads `41` or `41[4]`.
pub(crate) fn read(name: &str) -> Option<JobId> {
    let Some((number, element)) = name.split_once('[') else { return name.parse().ok() };
    let index = element.strip_suffix(']')?.parse::<u32>().ok()?.checked_sub(1)?;
    Some(number.parse::<JobId>().ok()?.task(index))
}

/// LSF's names are read. Ids are shown with the index that the spec gave, as jobs and their logs have it.
#[derive(Debug)]
pub(crate) struct Spelling;

impl IdSpelling for Spelling {
    fn read(&self, text: &str) -> Option<JobId> {
        read(text)
    }

    fn write(&self, id: &JobId) -> String {
        id.portable()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_name_is_read_back(number in 1u64.., index in proptest::option::of(0..u32::MAX)) {
            let id = index.map_or(JobId::new(number), |index| JobId::new(number).task(index));
            prop_assert_eq!(read(&name_of(&id)), Some(id));
        }
    }
}
