//! The folder in which jobs leave their receipts.
//!
//! | File in `RUN/` | Written |
//! |---|---|
//! | `NUMBER.fence` | By the job as it starts, or by a client in doubt. See [`fence`](super::fence) |
//! | `NUMBER-JOB.start` | As an attempt starts. It goes when the attempt ends |
//! | `NUMBER-JOB` | As an attempt ends. It goes when the next starts, or once a client has noted the end |
//! | `NUMBER-JOB.earlier` | As a later attempt starts: the last record of each earlier one. It goes with the last |
//! | `NUMBER-JOB.ATTEMPT.NODE.usage` | While a GPU job runs, over and over. It goes with the last record |

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs, io,
    path::PathBuf,
};

use super::record::Receipt;
use crate::{
    Error, JobId, JobRecord, Result, Tag,
    files::{Files, blocking, create_private_folder, is_missing},
    shell::quote,
    usage::samples::Samples,
};

/// The length of a run's name, which is all hexadecimal digits.
pub(crate) const RUN_DIGITS: usize = 12;

pub(crate) const START_SUFFIX: &str = ".start";

/// The job in a receipt's name, which never names a cluster.
pub(crate) fn job_in(name: &str) -> Option<JobId> {
    name.strip_suffix(START_SUFFIX).unwrap_or(name).split_once('-')?.1.parse().ok()
}

/// Where one submission's job writes.
#[derive(Clone, Debug)]
pub(crate) struct JobPaths {
    /// The path of a receipt, up to the job's id.
    pub(crate) prefix: String,
}

impl JobPaths {
    pub(crate) fn fence(&self) -> String {
        format!("{}.fence", self.prefix.trim_end_matches('-'))
    }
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
            let folder = folder.to_string_lossy();
            return self
                .files
                .remote(r#"umask 077; mkdir -p "$1""#, &[&folder], String::new())
                .await
                .map(drop);
        }
        blocking(move || create_private_folder(&folder))
            .await
            .map_err(|error| Error::io("keep receipts", &error))
    }

    /// Removes the folders of these runs.
    pub(crate) async fn remove_runs(&self, mut runs: Vec<String>) -> Result<()> {
        runs.retain(|run| run.len() == RUN_DIGITS && run.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let folders: Vec<PathBuf> = runs.iter().map(|run| self.folder.join(run)).collect();
        if self.files.is_remote() {
            let lines =
                folders.iter().map(|folder| format!("rm -rf -- {}\n", quote(&folder.to_string_lossy())));
            return self.files.remote("exec bash", &[], lines.collect()).await.map(drop);
        }
        let removed = blocking(move || {
            for folder in folders.iter().filter(|folder| folder.exists()) {
                fs::remove_dir_all(folder)?;
            }
            Ok(())
        });
        removed.await.map_err(|error| Error::io("remove receipts", &error))
    }

    /// The path of a submission's receipts, up to the job's id.
    pub(crate) fn prefix(&self, tag: &Tag) -> String {
        format!("{}/{}/{}-", self.folder.display(), tag.run(), tag.number())
    }

    pub(crate) fn job_paths(&self, tag: &Tag) -> JobPaths {
        JobPaths { prefix: self.prefix(tag) }
    }

    /// The files of a job that has ended. The tasks of an array share a fence, which therefore stays.
    pub(crate) fn files_of(&self, tag: &Tag, record: &JobRecord) -> Vec<PathBuf> {
        let (id, end) = (&record.id, self.path(tag, &record.id));
        let with_suffix = |suffix: &str| PathBuf::from(format!("{}{suffix}", end.display()));
        let mut paths = vec![with_suffix(START_SUFFIX), end.clone()];
        if record.attempt > 0 {
            paths.push(with_suffix(".earlier"));
        }
        for attempt in record.trace.iter().flat_map(|trace| &trace.0) {
            let names =
                attempt.samples.iter().map(|samples| format!(".{}.{}.usage", attempt.number, samples.node));
            paths.extend(names.filter(|name| !name.contains('/')).map(|name| with_suffix(&name)));
        }
        if id.index().is_none() {
            paths.push(self.job_paths(tag).fence().into());
        }
        paths
    }

    pub(crate) fn path(&self, tag: &Tag, id: &JobId) -> PathBuf {
        let index = id.index().map_or_else(String::new, |index| format!("_{index}"));
        format!("{}{}{index}", self.prefix(tag), id.number()).into()
    }

    /// The latest receipt of each job of these submissions, by [`path`](Self::path).
    pub(crate) async fn read(&self, tags: &BTreeSet<&Tag>) -> Result<HashMap<PathBuf, Receipt>> {
        let mut receipts = HashMap::new();
        let mut runs = BTreeMap::<&str, BTreeSet<String>>::new();
        for tag in tags {
            runs.entry(tag.run()).or_default().insert(tag.number().to_owned());
        }
        for (run, numbers) in runs {
            let folder = self.folder.join(run);
            let text = self.read_run(folder.clone(), numbers).await?;
            let text = String::from_utf8_lossy(&text);
            let mut all: Vec<(String, Receipt)> = text.lines().filter_map(Receipt::parse).collect();
            all.sort_by_key(|(_, receipt)| (receipt.attempt, receipt.end.is_some()));
            for (name, mut receipt) in all {
                let path = folder.join(name.strip_suffix(START_SUFFIX).unwrap_or(&name));
                if let Some(before) = receipts.remove(&path) {
                    receipt.follow(before);
                }
                receipts.insert(path, receipt);
            }
            for (name, line) in text.lines().filter_map(|line| line.strip_prefix("samples ")?.split_once(' '))
            {
                if let Some((receipt, (attempt, samples))) =
                    receipts.get_mut(&folder.join(name)).zip(Samples::parse(line))
                {
                    receipt.add_samples(attempt, samples);
                }
            }
        }
        Ok(receipts)
    }

    /// Whether any job of a run has left a receipt.
    pub(crate) async fn has_any(&self, run: &str) -> bool {
        let folder = self.folder.join(run);
        if self.files.is_remote() {
            const ANY: &str = r#"ls "$1" | grep -q -e - || exit 44"#;
            return matches!(
                self.files.remote(ANY, &[&folder.to_string_lossy()], String::new()).await,
                Ok(Some(_))
            );
        }
        let is_receipt = |entry: fs::DirEntry| entry.file_name().to_str().and_then(job_in).is_some();
        blocking(move || Ok(fs::read_dir(folder)?.flatten().any(is_receipt))).await.unwrap_or(false)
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
            let entries = match fs::read_dir(folder) {
                // No job can have written there either.
                Err(error) if is_missing(&error) || error.kind() == io::ErrorKind::PermissionDenied => {
                    return Ok(Vec::new());
                }
                entries => entries?,
            };
            let mut text = Vec::new();
            for entry in entries {
                let entry = entry?;
                if entry.file_name().to_str().is_some_and(is_wanted) {
                    match fs::read(entry.path()) {
                        Err(error) if is_missing(&error) => {}
                        bytes => text.extend(bytes?.into_iter().chain(*b"\n")),
                    }
                }
            }
            Ok(text)
        });
        text.await.map_err(|error| Error::io("read receipts", &error))
    }
}
