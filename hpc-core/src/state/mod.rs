//! The private state folder.
//!
//! `journal/USER@CLUSTER/DAY.v1.jsonl` notes what was submitted, cancelled and seen to end.
//! `runs/RUN/` holds what jobs write: their fences and receipts.

pub(crate) mod journal;
pub(crate) mod receipt;
pub(crate) mod record;
pub(crate) mod watcher;

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

const EXPIRY: Duration = Duration::from_secs(30 * 86_400);

pub(crate) fn default_folder() -> Option<PathBuf> {
    let stated = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(stated.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("hpc"))
}

/// Removes the entries of a folder that have not changed for 30 days, if `is_ours` knows their names.
fn expire(folder: &Path, is_ours: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|about| about.modified()).ok().and_then(|time| time.elapsed().ok());
        if age > Some(EXPIRY) && entry.file_name().to_str().is_some_and(&is_ours) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}
