//! Rows of JSON, spread over files so that a look-up reads a small part of them.
//!
//! A line is 16 hexadecimal digits for its topic, a space and the row. A topic's rows are in one file, oldest first.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{File, OpenOptions},
    io::{self, BufRead},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::checksum;
use crate::{JobId, Tag, files::create_private_folder};

pub(super) const SHARDS: usize = 128;
const TOPIC_DIGITS: usize = 16;
/// So many consecutive submissions or ids share a file, so that a batch writes to few.
const NEIGHBOURS: u64 = 256;

/// What rows are looked up by. Two topics can collide, so a reader checks the row as well.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Topic {
    hash: u64,
    shard: usize,
}

impl Topic {
    fn new(name: &str, group: &str) -> Self {
        Self {
            hash: checksum::of(name.as_bytes()),
            shard: (checksum::of(group.as_bytes()) % SHARDS as u64) as usize,
        }
    }

    pub(super) fn named(kind: &str, name: &str) -> Self {
        let name = format!("{kind} {name}");
        Self::new(&name, &name)
    }

    pub(super) fn of_tag(tag: &Tag) -> Self {
        let block = tag.number().parse::<u64>().unwrap_or(0) / NEIGHBOURS;
        Self::new(&tag.to_string(), &format!("{} {block}", tag.run()))
    }

    pub(super) fn of_id(id: &JobId) -> Self {
        Self::new(&id.whole().portable(), &(id.number() / NEIGHBOURS).to_string())
    }
}

/// Lines to be appended, by shard.
#[derive(Default)]
pub(super) struct Lines(pub(super) BTreeMap<usize, Vec<u8>>);

impl Lines {
    pub(super) fn push(&mut self, topic: Topic, row: &impl Serialize) {
        // Only a path that is not UTF-8 or a time before 1970 cannot be written, and rows hold neither.
        if let Ok(json) = serde_json::to_string(row) {
            let line = format!("{:016x} {json}\n", topic.hash);
            self.0.entry(topic.shard).or_default().extend(line.bytes());
        }
    }
}

/// The topics to read in one shard.
#[derive(Default)]
pub(super) struct Wanted(HashSet<u64>);

pub(super) fn by_shard(topics: impl IntoIterator<Item = Topic>) -> BTreeMap<usize, Wanted> {
    let mut shards = BTreeMap::<usize, Wanted>::new();
    for topic in topics {
        shards.entry(topic.shard).or_default().0.insert(topic.hash);
    }
    shards
}

impl Wanted {
    pub(super) fn has(&self, line: &[u8]) -> bool {
        let digits = line.get(..TOPIC_DIGITS).and_then(|digits| str::from_utf8(digits).ok());
        digits
            .and_then(|digits| u64::from_str_radix(digits, 16).ok())
            .is_some_and(|hash| self.0.contains(&hash))
    }
}

pub(super) fn parse<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Option<T> {
    serde_json::from_slice(line.get(TOPIC_DIGITS..)?).ok()
}

/// Calls `each` with every line, and its line break where it has one.
pub(super) fn for_each_line(mut file: impl BufRead, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 {
        each(&line);
        line.clear();
    }
    Ok(())
}

/// Opens a private file, and makes it and its folder if they are missing.
pub(super) fn create(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    options.create(true).mode(0o600);
    match (options.open(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == io::ErrorKind::NotFound => {
            create_private_folder(folder)?;
            options.open(path)
        }
        (file, _) => file,
    }
}

/// Gives a file new contents, so that a reader sees the old or the new. The caller holds a lock.
pub(super) fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("draft");
    let mut file = create(&draft, File::options().write(true).truncate(true))?;
    io::Write::write_all(&mut file, contents)?;
    file.sync_data()?;
    std::fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_row_is_one_line_and_no_part_of_it_is_a_row(text in "(\n|\"|\\\\|\\PC){0,12}") {
            let (topic, mut lines) = (Topic::named("key", &text), Lines::default());
            lines.push(topic, &[&text]);
            let line = &lines.0[&topic.shard];
            prop_assert_eq!(line.iter().position(|byte| *byte == b'\n'), Some(line.len() - 1));
            prop_assert!(by_shard([topic])[&topic.shard].has(line));
            prop_assert_eq!(parse(line), Some([text]));
            for length in 0..line.len() - 1 {
                prop_assert_eq!(parse::<[String; 1]>(&line[..length]), None);
            }
        }
    }
}
