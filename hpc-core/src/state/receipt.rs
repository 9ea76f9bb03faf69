//! The line that a job leaves as it ends.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::PathBuf,
    time::Duration,
};

use crate::{
    Error, JobId, JobRecord, JobState, Result, Signal, Tag,
    files::{Files, blocking, create_private_folder},
};

/// The length of a run's name, which is all hexadecimal digits.
pub(crate) const RUN_DIGITS: usize = 12;

/// Bash that prints a receipt: tab-separated `name=value` pairs on one line.
pub(crate) fn printer(time_limit: Option<Duration>) -> String {
    // With none of its own, a job has its queue's limit, which newer releases of Slurm tell.
    let limit = time_limit
        .map_or("$((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))".into(), |limit| limit.as_secs().to_string());
    format!(
        r#"printf '%s\t' format=1 "file=${{hpc_receipt##*/}}" "code=$hpc_code" "signal=$hpc_signal" "seconds=$SECONDS" limit={limit} "host=$HOSTNAME" "cuda=$CUDA_VISIBLE_DEVICES" "rocr=$ROCR_VISIBLE_DEVICES" $'\n'"#
    )
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub(crate) code: i32,
    pub(crate) signal: Option<Signal>,
    is_out_of_time: bool,
    host: String,
}

impl Receipt {
    /// The file's name, and what it says. A line that is still being written lacks its last fields.
    fn parse(line: &str) -> Option<(&str, Self)> {
        let field = |name: &str| line.split('\t').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let (seconds, limit): (u64, u64) = (field("seconds")?.parse().ok()?, field("limit")?.parse().ok()?);
        let receipt = Self {
            code: field("code")?.parse().ok()?,
            signal: field("signal")?.parse().ok(),
            is_out_of_time: limit > 0 && seconds.saturating_add(2) >= limit,
            host: field("host")?.to_owned(),
        };
        field("rocr").and(field("file")).filter(|_| field("format") == Some("1")).map(|name| (name, receipt))
    }

    /// A job that was told to end is never completed, whatever its code.
    pub(crate) fn record(&self, id: &JobId) -> JobRecord {
        let state = match (self.signal, self.code) {
            (Some(_), _) if self.is_out_of_time => JobState::Timeout,
            (Some(_), _) => JobState::Cancelled,
            (None, 0) => JobState::Completed,
            (None, _) => JobState::Failed,
        };
        let mut record = JobRecord::new(id.clone(), state).with_reason("read from the job's receipt");
        record.signal = self.signal.map(Signal::number);
        record.exit_code =
            Some(self.code).filter(|code| record.signal.map(|signal| signal + 128) != Some(*code));
        record.nodes = vec![self.host.clone()];
        record.without_placeholders()
    }
}

/// The job in a receipt's name, which never names a cluster.
pub(crate) fn job_in(name: &str) -> Option<JobId> {
    name.split_once('-')?.1.parse().ok()
}

/// The folder of all runs' receipts.
#[derive(Clone, Debug)]
pub(crate) struct Receipts {
    pub(crate) files: Files,
    pub(crate) folder: PathBuf,
}

impl Receipts {
    /// Makes a run's folder. Jobs never do, so that they leave nothing where the client cannot look.
    pub(crate) async fn create(&self, run: &str) -> Result<()> {
        let folder = self.folder.join(run);
        if self.files.is_remote() {
            const CREATE: &str = r#"umask 077; mkdir -p "$1/$2" || exit
                find "$1" -mindepth 1 -maxdepth 1 -name '????????????' ! -name '*[!0-9a-f]*' -mtime +30 -exec rm -rf {} + || :"#;
            return self
                .files
                .remote(CREATE, &[&self.folder.to_string_lossy(), run], String::new())
                .await
                .map(drop);
        }
        blocking(move || create_private_folder(&folder))
            .await
            .map_err(|error| Error::io("keep receipts", &error))
    }

    /// The path of a submission's receipts, up to the job's id.
    pub(crate) fn prefix(&self, tag: &Tag) -> String {
        format!("{}/{}/{}-", self.folder.display(), tag.run(), tag.number())
    }

    pub(crate) fn path(&self, tag: &Tag, id: &JobId) -> PathBuf {
        let index = id.index().map_or_else(String::new, |index| format!("_{index}"));
        format!("{}{}{index}", self.prefix(tag), id.number()).into()
    }

    /// The receipts of these submissions, by path.
    pub(crate) async fn read(&self, tags: &BTreeSet<&Tag>) -> Result<HashMap<PathBuf, Receipt>> {
        let mut receipts = HashMap::new();
        for run in tags.iter().map(|tag| tag.run()).collect::<BTreeSet<_>>() {
            let numbers = tags.iter().filter(|tag| tag.run() == run).map(|tag| tag.number().to_owned());
            let folder = self.folder.join(run);
            let text = self.read_run(folder.clone(), numbers.collect()).await?;
            let text = String::from_utf8_lossy(&text);
            receipts.extend(
                text.lines().filter_map(Receipt::parse).map(|(name, receipt)| (folder.join(name), receipt)),
            );
        }
        Ok(receipts)
    }

    async fn read_run(&self, folder: PathBuf, numbers: BTreeSet<String>) -> Result<Vec<u8>> {
        if self.files.is_remote() {
            const READ: &str = r#"[ -d "$1" ] || exit 44; find "$1" -type f -exec cat {} + || :"#;
            return Ok(self
                .files
                .remote(READ, &[&folder.to_string_lossy()], String::new())
                .await?
                .unwrap_or_default());
        }
        let text = blocking(move || {
            let is_wanted =
                |name: &str| name.split_once('-').is_some_and(|(number, _)| numbers.contains(number));
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let wanted = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_wanted));
            Ok(wanted.filter_map(|entry| fs::read(entry.path()).ok()).collect::<Vec<_>>().join(&b'\n'))
        });
        text.await.map_err(|error| Error::io("read receipts", &error))
    }
}

#[cfg(test)]
mod tests {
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
}
