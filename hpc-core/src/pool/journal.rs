//! What slots write down. Each has a journal of its own, since appends from two hosts are not safe on NFS.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    str::FromStr,
    sync::Arc,
};

/// One of a group's workers. When it has to be replaced, the next generation takes its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WorkerName {
    pub(super) place: u32,
    pub(super) generation: u32,
}

/// One attempt of a worker's job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WorkerRun {
    pub(super) worker: WorkerName,
    pub(super) attempt: u32,
}

impl std::fmt::Display for WorkerName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.place, self.generation)
    }
}

impl WorkerName {
    /// Reads the start of `PLACE.GENERATION…`.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.split('.');
        Some(Self { place: next(&mut numbers)?, generation: next(&mut numbers)? })
    }
}

impl WorkerRun {
    /// Reads the start of `PLACE.GENERATION.ATTEMPT…`.
    pub(super) fn parse(name: &str) -> Option<Self> {
        Some(Self { worker: WorkerName::parse(name)?, attempt: name.split('.').nth(2)?.parse().ok()? })
    }
}

fn next<'a, T: FromStr>(words: &mut impl Iterator<Item = &'a str>) -> Option<T> {
    words.next()?.parse().ok()
}

/// One attempt of one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TaskAttempt {
    pub(super) number: u64,
    pub(super) position: usize,
    pub(super) attempt: u32,
}

/// Why a task ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Verdict {
    Exited,
    Cancelled,
    Timeout,
    /// It had been cancelled, and was not started.
    Skipped,
    /// Its logs or its input could not be opened.
    Log,
}

/// A line of a journal. Times are in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Start { task: TaskAttempt, time: u64 },
    End { task: TaskAttempt, time: u64, code: i32, verdict: Verdict },
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let event = words.next()?;
        let task = TaskAttempt {
            number: next(&mut words)?,
            position: next(&mut words)?,
            attempt: next(&mut words)?,
        };
        let time = next(&mut words)?;
        match event {
            "start" => Some(Self::Start { task, time }),
            "end" => Some(Self::End { task, time, code: next(&mut words)?, verdict: next(&mut words)? }),
            _ => None,
        }
    }
}

/// Who writes a journal.
#[derive(Debug)]
pub(super) struct Author {
    pub(super) run: WorkerRun,
    pub(super) node: String,
}

/// How far a journal has been read.
#[derive(Default)]
pub(super) struct Journal {
    offset: u64,
    author: Option<Arc<Author>>,
}

impl Journal {
    /// The whole lines that have been added since the last call. It blocks.
    pub(super) fn read_on(&mut self, path: &Path, run: WorkerRun) -> io::Result<Vec<(Arc<Author>, Entry)>> {
        // Opening a file is what makes NFS look for changes to it.
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(self.offset))?;
        file.read_to_end(&mut bytes)?;
        Ok(self.take_in(&bytes, run))
    }

    fn take_in(&mut self, bytes: &[u8], run: WorkerRun) -> Vec<(Arc<Author>, Entry)> {
        // While another host writes, NFS can show a stretch of NUL bytes that is filled in later.
        let written = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        let whole = written.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        self.offset += whole as u64;
        let mut entries = Vec::new();
        for line in String::from_utf8_lossy(&bytes[..whole]).lines() {
            if let Some(node) = line.strip_prefix("node ") {
                self.author = Some(Arc::new(Author { run, node: node.to_owned() }));
            } else if let Some((author, entry)) = self.author.as_ref().zip(Entry::parse(line)) {
                entries.push((author.clone(), entry));
            }
        }
        entries
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const TEXT: &str = "node a100\nstart 7 12 0 100\nend 7 12 0 103 137 timeout\nstart 7 13 0 103\n";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_journal_reads_the_same_wherever_it_was_cut(cut in 0..TEXT.len(), has_hole: bool) {
            let (mut journal, run) = (Journal::default(), WorkerRun::parse("1.0.2.3").unwrap());
            let hole = if has_hole { "\0\0 exited\n" } else { "" };
            let mut entries = journal.take_in(format!("{}{hole}", &TEXT[..cut]).as_bytes(), run);
            entries.extend(journal.take_in(&TEXT.as_bytes()[journal.offset as usize..], run));

            let task = TaskAttempt { number: 7, position: 12, attempt: 0 };
            prop_assert_eq!(entries.len(), 3);
            prop_assert_eq!(entries[1].1, Entry::End { task, time: 103, code: 137, verdict: Verdict::Timeout });
            prop_assert_eq!((&*entries[2].0.node, entries[2].0.run.attempt), ("a100", 2));
        }
    }
}
