//! The folder in which jobs leave their receipts.
//!
//! | File in `RUN/` | Written |
//! |---|---|
//! | `NUMBER.SEND.fence` | By the first of a job, as it starts, and a client that gives that sending up as void |
//! | `NUMBER-JOB.start` | As an attempt starts. It goes when the attempt ends |
//! | `NUMBER-JOB` | As an attempt ends. It goes when the next starts, or once a client has noted the end |

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::PathBuf,
};

use super::record::Receipt;
use crate::{
    Error, JobId, Result, Tag,
    files::{Files, blocking, create_private_folder},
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
    /// How many times the submission has been sent in doubt. Each sending has a fence of its own.
    resent: u32,
}

impl JobPaths {
    pub(crate) fn fence(&self) -> String {
        format!("{}.{}.fence", self.prefix.trim_end_matches('-'), self.resent)
    }

    pub(crate) fn use_next_fence(&mut self) {
        self.resent += 1;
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

    pub(crate) fn job_paths(&self, tag: &Tag) -> JobPaths {
        JobPaths { prefix: self.prefix(tag), resent: 0 }
    }

    /// The files of a job that has ended. The tasks of an array share a fence, which therefore stays.
    pub(crate) fn files_of(&self, tag: &Tag, id: &JobId) -> Vec<PathBuf> {
        let end = self.path(tag, id);
        let mut paths = vec![format!("{}{START_SUFFIX}", end.display()).into(), end];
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
        for run in tags.iter().map(|tag| tag.run()).collect::<BTreeSet<_>>() {
            let numbers = tags.iter().filter(|tag| tag.run() == run).map(|tag| tag.number().to_owned());
            let folder = self.folder.join(run);
            let text = self.read_run(folder.clone(), numbers.collect()).await?;
            let text = String::from_utf8_lossy(&text);
            for (name, receipt) in text.lines().filter_map(Receipt::parse) {
                let path = folder.join(name.strip_suffix(START_SUFFIX).unwrap_or(&name));
                let progress = |receipt: &Receipt| (receipt.attempt, receipt.end.is_some());
                if receipts.get(&path).is_none_or(|other| progress(other) < progress(&receipt)) {
                    receipts.insert(path, receipt);
                }
            }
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
