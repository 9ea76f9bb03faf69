//! Where a scripted job's output goes.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use crate::{
    files::{Chunk, blocking},
    lock,
};

/// Logs by their paths. One that nothing was written to is empty, and takes no room.
#[derive(Debug, Default)]
pub(crate) struct MemoryLogs(Mutex<HashMap<PathBuf, (Vec<u8>, SystemTime)>>);

impl MemoryLogs {
    /// As [`Files::read`](crate::files::Files::read).
    pub(crate) fn read(&self, path: &Path, offset: Option<u64>, most: u64) -> Chunk {
        let logs = lock(&self.0);
        let (bytes, modified) = logs.get(path).map_or((&[][..], UNIX_EPOCH), |(bytes, time)| (bytes, *time));
        let size = bytes.len() as u64;
        let start = offset.unwrap_or(size.saturating_sub(most)).min(size);
        let end = start.saturating_add(most).min(size);
        Chunk { bytes: bytes[start as usize..end as usize].to_vec(), size, modified }
    }

    pub(crate) fn remove(&self, paths: &[PathBuf]) {
        let mut logs = lock(&self.0);
        for path in paths {
            logs.remove(path);
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Logs {
    InMemory(Arc<MemoryLogs>),
    OnDisk,
}

impl Default for Logs {
    fn default() -> Self {
        Self::InMemory(Arc::default())
    }
}

impl Logs {
    /// Whether a job that prints nothing can leave its logs alone.
    pub(super) fn are_all_empty(&self) -> bool {
        matches!(self, Self::InMemory(logs) if lock(&logs.0).is_empty())
    }

    pub(super) async fn open(&self, path: PathBuf, keeps_text: bool) -> io::Result<()> {
        match self {
            Self::InMemory(_) if keeps_text => Ok(()),
            Self::InMemory(logs) => {
                logs.remove(&[path]);
                Ok(())
            }
            Self::OnDisk => {
                blocking(move || {
                    path.parent().map_or(Ok(()), fs::create_dir_all)?;
                    fs::File::options().create(true).write(true).truncate(!keeps_text).open(path).map(drop)
                })
                .await
            }
        }
    }

    /// Writes at a time on the cluster's clock. Like most programs, a job goes on if it cannot.
    pub(super) async fn append(&self, path: PathBuf, text: String, time: SystemTime) {
        match self {
            Self::InMemory(logs) => {
                let mut logs = lock(&logs.0);
                let (bytes, modified) = logs.entry(path).or_insert((Vec::new(), UNIX_EPOCH));
                bytes.extend(text.bytes());
                *modified = time;
            }
            Self::OnDisk => {
                let write = move || {
                    let mut file = fs::File::options().append(true).open(path)?;
                    file.write_all(text.as_bytes())?;
                    file.set_modified(time)
                };
                let _ = blocking(write).await;
            }
        }
    }
}
