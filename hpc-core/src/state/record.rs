//! The lines that a job leaves as it starts and as it ends. `script/records.sh` writes them.
//!
//! A line is `name=value` fields, each ended by a tab, with `%09`, `%0A` and `%25` for a tab, a line break and `%`.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::trace::{Trace, TracedAttempt};
use crate::{
    FailedRank, JobId, JobRecord, JobState, SeenGpu, Signal, StartFailure, hostlist, usage::samples::Samples,
};

/// What one attempt of a job says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub(crate) attempt: u32,
    /// By the node's clock.
    pub(crate) started: Option<SystemTime>,
    pub(crate) logs: FoundLogs,
    /// Whether standard output and standard error were empty as it started.
    pub(crate) logs_were_empty: [bool; 2],
    nodes: Vec<String>,
    gpus: Vec<SeenGpu>,
    gpu_count: Option<u32>,
    samples: Vec<Samples>,
    /// For a job with a number of attempts, why this one is left unfinished.
    stopped_by: Option<JobState>,
    /// `None` while it runs.
    pub(crate) end: Option<End>,
    /// The attempts before this one.
    earlier: Vec<TracedAttempt>,
}

/// What only the node knows of a job's standard output and standard error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FoundLogs {
    /// The files, where the scheduler filled in a pattern of its own.
    pub(crate) paths: [Option<PathBuf>; 2],
    /// How much of each was there before the job's first attempt.
    pub(crate) offsets: [u64; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct End {
    code: i32,
    /// How long the attempt took.
    took: Duration,
    /// The signal with which the scheduler ended the job. One that the program only handled is not here.
    pub(crate) signal: Option<Signal>,
    is_out_of_time: bool,
    is_requeued: bool,
    failure: Option<(StartFailure, String)>,
    rank: Option<Box<FailedRank>>,
}

struct Fields<'a>(&'a str);

impl Fields<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let value = self.0.split('\t').find_map(|field| field.strip_prefix(name)?.strip_prefix('='))?;
        Some(value.replace("%09", "\t").replace("%0A", "\n").replace("%25", "%"))
    }

    fn parsed<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }
}

impl Receipt {
    /// The file's name, and what it says. A line that is still being written lacks its last field.
    pub(crate) fn parse(line: &str) -> Option<(String, Self)> {
        let fields = Fields(line);
        fields.text("rocr")?;
        if fields.text("format")? != "1" {
            return None;
        }
        let listed = fields.text("nodes").and_then(|list| hostlist::expand(&list).ok()).unwrap_or_default();
        let offsets = fields.text("offsets").unwrap_or_default();
        let offsets = offsets.split_once(',').unwrap_or_default();
        let empty = fields.text("empty").unwrap_or_default();
        let receipt = Self {
            attempt: fields.parsed("attempt").unwrap_or(0),
            started: fields
                .parsed("started")
                .and_then(|epoch| UNIX_EPOCH.checked_add(Duration::from_secs(epoch))),
            logs: FoundLogs {
                paths: ["stdout", "stderr"]
                    .map(|name| fields.text(name).filter(|path| path.starts_with('/')).map(PathBuf::from)),
                offsets: [offsets.0, offsets.1].map(|offset| offset.parse().unwrap_or(0)),
            },
            logs_were_empty: ["stdout", "stderr"].map(|name| empty.contains(name)),
            nodes: if listed.is_empty() { vec![fields.text("host")?] } else { listed },
            gpus: fields.text("gpus").unwrap_or_default().split(';').filter_map(SeenGpu::parse).collect(),
            gpu_count: fields.parsed("count"),
            samples: Vec::new(),
            stopped_by: fields.parsed("stopped"),
            end: End::parse(&fields),
            earlier: Vec::new(),
        };
        Some((fields.text("file")?, receipt))
    }

    /// When the attempt ended, by the node's clock.
    pub(crate) fn ended(&self) -> Option<SystemTime> {
        self.started?.checked_add(self.end.as_ref()?.took)
    }

    /// Takes in the job's previous record, of this attempt or an earlier one.
    pub(super) fn follow(&mut self, mut before: Self) {
        self.earlier = std::mem::take(&mut before.earlier);
        if before.attempt < self.attempt {
            self.earlier.push(before.traced());
        }
    }

    pub(super) fn add_samples(&mut self, attempt: u32, samples: Samples) {
        let (nodes, all) = match self.earlier.iter_mut().find(|earlier| earlier.number == attempt) {
            Some(earlier) => (&earlier.nodes, &mut earlier.samples),
            None if attempt == self.attempt => (&self.nodes, &mut self.samples),
            None => return,
        };
        let place = if nodes.first() == Some(&samples.node) { 0 } else { all.len() };
        all.insert(place, samples);
    }

    fn traced(&self) -> TracedAttempt {
        let record = self.of_attempt(&JobId::new(1));
        let is_explained = !matches!(record.state, JobState::Running | JobState::Cancelled);
        TracedAttempt {
            number: self.attempt,
            state: if is_explained { record.state } else { self.stopped_by.unwrap_or(JobState::Unknown) },
            code: self.end.as_ref().map(|end| end.code),
            started: self.started.and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())),
            seconds: self.end.as_ref().map(|end| end.took.as_secs()),
            nodes: self.nodes.clone(),
            gpus: self.gpu_count.unwrap_or(0),
            samples: self.samples.clone(),
        }
    }

    /// The job as this tells of it.
    pub(crate) fn record(&self, id: &JobId) -> JobRecord {
        let mut record = self.of_attempt(id);
        if self.end.as_ref().is_some_and(|end| end.is_requeued) {
            record = JobRecord {
                attempt: self.attempt.saturating_add(1),
                ..JobRecord::new(id.clone(), JobState::Pending)
            };
        }
        if record.attempt > 0 || self.gpu_count.is_some() || !self.samples.is_empty() {
            let attempts = self.earlier.iter().cloned().chain([self.traced()]);
            record.trace = Some(Arc::new(Trace(attempts.collect())));
        }
        record
    }

    /// An attempt that the scheduler ended is never completed, whatever its code.
    fn of_attempt(&self, id: &JobId) -> JobRecord {
        let mut record = JobRecord::new(id.clone(), JobState::Running);
        (record.attempt, record.started, record.nodes) = (self.attempt, self.started, self.nodes.clone());
        let Some(end) = &self.end else { return record };
        record.state = match (end.signal, end.code) {
            _ if let Some(state) = self.stopped_by => state,
            (Some(_), _) if end.is_out_of_time => JobState::Timeout,
            (Some(_), _) => JobState::Cancelled,
            (None, 0) => JobState::Completed,
            (None, _) => JobState::Failed,
        };
        (record.ended, record.seen_gpus) = (self.ended(), self.gpus.clone());
        record.signal = end.signal.map(Signal::number);
        if record.signal.map(|signal| signal + 128) != Some(end.code) {
            record.exit_code = Some(end.code);
        }
        record.reason = Some("read from the job's receipt".into());
        if let (JobState::Failed, Some((failure, message))) = (record.state, &end.failure) {
            (record.start_failure, record.reason) = (Some(*failure), Some(message.clone()));
        }
        if record.state == JobState::Failed {
            record.failed_rank.clone_from(&end.rank);
        }
        record.without_placeholders()
    }
}

impl End {
    fn parse(fields: &Fields<'_>) -> Option<Self> {
        let (seconds, limit): (u64, u64) = (fields.parsed("seconds")?, fields.parsed("limit").unwrap_or(0));
        Some(Self {
            code: fields.parsed("code")?,
            took: Duration::from_secs(seconds),
            signal: fields.parsed("signal"),
            is_requeued: fields.text("requeued").is_some(),
            rank: fields.text("rank").and_then(|text| FailedRank::parse(&text)).map(Box::new),
            is_out_of_time: limit > 0 && seconds.saturating_add(2) >= limit,
            failure: fields
                .text("failure")
                .and_then(|name| StartFailure::named(&name))
                .zip(fields.text("message")),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn state(code: i32, signal: &str, seconds: u32) -> (JobState, Option<i32>, Option<i32>) {
        let line = format!(
            "format=1\tfile=1-7\tcode={code}\tsignal={signal}\tseconds={seconds}\tlimit=60\thost=n\tcuda=\trocr=\t"
        );
        let record = Receipt::parse(&line).unwrap().1.record(&JobId::new(7));
        (record.state, record.exit_code, record.signal)
    }

    #[test]
    fn only_an_undisturbed_exit_0_is_completed() {
        assert_eq!(state(0, "", 5), (JobState::Completed, Some(0), None));
        assert_eq!(state(3, "", 5), (JobState::Failed, Some(3), None));
        assert_eq!(state(0, "TERM", 5), (JobState::Cancelled, None, Some(15)));
        assert_eq!(state(143, "TERM", 81), (JobState::Timeout, None, Some(15)));
    }

    #[test]
    fn a_cut_line_is_no_receipt() {
        assert_eq!(Receipt::parse("format=1\tfile=1-7\tcode=0\tsignal=\tseconds=1\tlimit=0\thost=n"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_path_comes_back_as_the_job_wrote_it(path in "/(%|09|0A|25|\t|\n|=|&|\\\\|\\PC){0,10}") {
            let bash = format!("{}\nhpc_found_stdout=$0; hpc_write_record /dev/stdout", include_str!("../backend/script/records.sh"));
            let line = std::process::Command::new("bash").args(["-c", &bash, &path]).output().unwrap().stdout;
            let line = String::from_utf8(line).unwrap();
            prop_assert_eq!(line.lines().count(), 1);
            prop_assert_eq!(&Receipt::parse(&line).unwrap().1.logs.paths[0], &Some(path.into()));
        }
    }
}
