//! Telling whether a key is used for the same job as before.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::JobSpec;
use crate::state::checksum;

/// Makes keys for a list of jobs that may be edited between submissions.
///
/// A key goes by an entry's text, and not by its place, so adding, removing or moving one leaves the others' keys
/// as they were. Equal entries get a key each.
///
/// ```
/// use hpc_core::ContentKeys;
///
/// let (mut before, mut after) = (ContentKeys::new("sweep"), ContentKeys::new("sweep"));
/// after.key_for("./fit --new");
/// assert_eq!(after.key_for("./fit --old"), before.key_for("./fit --old"));
/// assert_ne!(before.key_for("./fit --twice"), before.key_for("./fit --twice"));
/// ```
#[derive(Clone, Debug)]
pub struct ContentKeys {
    list: String,
    counts: HashMap<Uuid, u32>,
}

impl ContentKeys {
    /// Keys for the list with this name.
    pub fn new(list: impl Into<String>) -> Self {
        Self { list: list.into(), counts: HashMap::new() }
    }

    /// The key of the list's next entry.
    pub fn key_for(&mut self, entry: &str) -> String {
        let content = Uuid::new_v5(&Uuid::NAMESPACE_OID, entry.as_bytes());
        let count = self.counts.entry(content).or_default();
        *count += 1;
        format!("{}:{}:{count}", self.list, content.simple())
    }

    /// For a key that was made here, its list and how many equal entries came before.
    pub(crate) fn parse(key: &str) -> Option<(&str, usize)> {
        let (rest, count) = key.rsplit_once(':')?;
        let (list, content) = rest.rsplit_once(':')?;
        Uuid::try_parse(content).ok()?;
        Some((list, count.parse::<usize>().ok()?.checked_sub(1)?))
    }
}

/// What is stored of a spec with its key. It holds none of the spec's text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) digest: Uuid,
    /// `NAME=CHECKSUM` for each field that is set, with spaces between. Format 1 did not store these.
    #[serde(default)]
    fields: String,
}

/// The fields that say where and when a job runs, and not what it does.
const RESOURCES: [&str; 16] = [
    "queue",
    "account",
    "qos",
    "reservation",
    "cpus_per_task",
    "memory",
    "gpus",
    "time_limit",
    "start_time",
    "features",
    "excluded_nodes",
    "exclusive",
    "dependencies",
    "hold",
    "requeue",
    "attempts",
];

impl Fingerprint {
    pub(crate) fn from_digest(digest: Uuid) -> Self {
        Self { digest, fields: String::new() }
    }

    /// Unset fields are left out, so that a later release with more fields gets the same digest.
    pub(crate) fn of(spec: &JobSpec) -> Self {
        let mut value = without_unset(serde_json::to_value(spec).unwrap_or_default());
        let mut fields = Vec::new();
        if let Value::Object(object) = &mut value {
            // None of these makes it another job.
            object
                .retain(|name, _| !["key", "retry_failed", "label", "script_file"].contains(&name.as_str()));
            for dependency in
                object.get_mut("dependencies").and_then(Value::as_array_mut).into_iter().flatten()
            {
                if let Value::Object(dependency) = dependency {
                    dependency.remove("origin");
                }
            }
            for (name, value) in object.iter().filter(|(name, _)| *name != "format") {
                let sum = checksum::of(value.to_string().as_bytes());
                fields.push(format!("{name}={:x}", sum >> 32));
            }
        }
        Self {
            digest: Uuid::new_v5(&Uuid::NAMESPACE_OID, value.to_string().as_bytes()),
            fields: fields.join(" "),
        }
    }

    /// The names of the fields that differ, as far as they can be told.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        if self.fields.is_empty() || other.fields.is_empty() {
            return Vec::new();
        }
        let mut names = Vec::new();
        for (one, another) in [(self, other), (other, self)] {
            for field in one.fields.split(' ') {
                if !another.fields.split(' ').any(|same| same == field) {
                    names.extend(field.split('=').next());
                }
            }
        }
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Whether both are for one job, given that they run in the same directory, however that is spelt.
    pub(crate) fn is_same_job(&self, other: &Self, resources_may_differ: bool) -> bool {
        let names = self.differences(other);
        let may_differ =
            |name: &&str| *name == "workdir" || (resources_may_differ && RESOURCES.contains(name));
        self.digest == other.digest || (!names.is_empty() && names.iter().all(may_differ))
    }
}

fn without_unset(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let mut sorted = BTreeMap::new();
    for (name, value) in fields {
        let is_unset =
            matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty);
        if !is_unset {
            sorted.insert(name, without_unset(value));
        }
    }
    Value::Object(sorted.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Memory;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_content_key_gives_back_its_list(list in "(:|1|\n|\\PC){0,8}", entry in "\\PC{0,8}") {
            let mut keys = ContentKeys::new(&list);
            for earlier in 0..3 {
                let key = keys.key_for(&entry);
                prop_assert_eq!(ContentKeys::parse(&key), Some((list.as_str(), earlier)));
            }
        }
    }

    #[test]
    fn the_fields_that_differ_are_named() {
        let spec = JobSpec::new("fit").arg("1");
        let print = Fingerprint::of(&spec);
        assert_eq!(Fingerprint::of(&spec.clone().key("k").label("l").retry_failed(true)), print);

        let larger = Fingerprint::of(&spec.clone().memory(Memory::gib(8)));
        assert_eq!((print.differences(&larger), print.is_same_job(&larger, true)), (vec!["memory"], true));
        let other = Fingerprint::of(&spec.arg("2").queue("gpu"));
        assert_eq!(
            (print.differences(&other), print.is_same_job(&other, true)),
            (vec!["args", "queue"], false)
        );
    }
}
