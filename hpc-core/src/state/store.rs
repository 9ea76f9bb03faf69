//! What is stored for one user on one cluster, shared by all of that user's processes.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{
    format_1,
    key_table::KeyTable,
    keys::Keys,
    locks::{FileLock, SenderLock},
    notes::{Draft, Notes},
    shards::{self, Lines},
};
use crate::{Error, ErrorKind, Result, files::blocking, lock};

const KEYS_PATIENCE: Duration = Duration::from_secs(10);
const NOTES_PATIENCE: Duration = Duration::from_secs(1);

/// With no folder, only keys are kept, in memory.
pub(crate) struct Store {
    pub(super) folder: Option<Arc<Folder>>,
    memory: Mutex<Lines>,
    /// The senders of this client that have yet to store their answers.
    senders: Arc<Mutex<HashSet<String>>>,
    /// Callers queue here, and not each on a thread.
    keys_turn: tokio::sync::Mutex<()>,
    notes_turn: tokio::sync::Mutex<()>,
    has_noted_reach: AtomicBool,
}

/// A store's files. Its methods block.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// Where format 1 kept the same user's and cluster's journal.
    pub(super) journal: PathBuf,
    keys_lock: Mutex<FileLock>,
    notes_lock: Mutex<FileLock>,
    is_imported: AtomicBool,
}

impl Folder {
    pub(super) fn keys(&self) -> PathBuf {
        self.path.join("keys")
    }

    pub(super) fn notes(&self) -> PathBuf {
        self.path.join("notes")
    }

    pub(super) fn with_keys<T>(&self, work: impl FnOnce(&mut Keys<'_>) -> io::Result<T>) -> io::Result<T> {
        let _locked = lock(&self.keys_lock).lock()?;
        work(&mut Keys(KeyTable::open(&self.keys())?))
    }

    /// Holds the notes' lock meanwhile.
    pub(super) fn with_notes<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _locked = lock(&self.notes_lock).lock()?;
        work()
    }

    /// Appending is not atomic on a network file system, hence the lock. Where there are no locks, or the holder has
    /// been stopped, a note that may be garbled is better than none.
    pub(super) fn append(&self, draft: Draft) -> io::Result<()> {
        let _locked = lock(&self.notes_lock).lock();
        draft.append_to(&self.notes())
    }

    fn import(&self) -> io::Result<()> {
        if !self.is_imported.load(Ordering::Relaxed) {
            format_1::import(self)?;
            self.is_imported.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// While this lives, others who use the same keys wait for its holder's answers.
pub(crate) struct Sender {
    name: String,
    senders: Arc<Mutex<HashSet<String>>>,
    lock: Option<SenderLock>,
}

impl Sender {
    pub(crate) async fn finish(mut self) {
        if let Some(lock) = self.lock.take() {
            let _ = blocking(move || {
                lock.release();
                Ok(())
            })
            .await;
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        lock(&self.senders).remove(&self.name);
    }
}

impl Store {
    pub(crate) fn in_memory() -> Self {
        Self {
            folder: None,
            memory: Mutex::default(),
            senders: Arc::default(),
            keys_turn: tokio::sync::Mutex::new(()),
            notes_turn: tokio::sync::Mutex::new(()),
            has_noted_reach: AtomicBool::new(false),
        }
    }

    pub(super) fn in_folder(path: PathBuf, journal: PathBuf) -> Self {
        let folder = Folder {
            keys_lock: Mutex::new(FileLock::new(path.join("keys/lock"), KEYS_PATIENCE)),
            notes_lock: Mutex::new(FileLock::new(path.join("notes/lock"), NOTES_PATIENCE)),
            is_imported: AtomicBool::new(false),
            path,
            journal,
        };
        Self { folder: Some(Arc::new(folder)), ..Self::in_memory() }
    }

    pub(crate) fn keeps_notes(&self) -> bool {
        self.folder.is_some()
    }

    /// Writes notes, and says whether it did. Jobs run without them, so a failure is only logged.
    pub(crate) async fn write(&self, draft: Draft) -> bool {
        let Some(folder) = self.folder.clone() else { return false };
        if draft.is_empty() {
            return true;
        }
        let _turn = self.notes_turn.lock().await;
        let written = blocking(move || {
            // Older notes come first. If they cannot be taken in, whoever uses a key is told.
            let _ = folder.import();
            folder.append(draft)
        });
        written.await.inspect_err(|error| tracing::warn!(%error, "cannot write to the state folder")).is_ok()
    }

    /// Reads notes. With no folder there are none.
    pub(crate) async fn read<T: Default + Send + 'static>(
        &self,
        read: impl FnOnce(Notes<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(folder) = self.folder.clone() else { return Ok(T::default()) };
        let found = blocking(move || {
            let _ = folder.import();
            read(Notes(&folder.notes()))
        });
        match found.await {
            // Nothing can have been noted there either.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(T::default()),
            found => found.map_err(|error| Error::io("read the state folder", &error)),
        }
    }

    /// Reads or changes keys, with no other process in between.
    pub(crate) async fn keys<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Keys<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = match self.folder.clone() {
            None => work(&mut Keys(KeyTable::Memory(&mut lock(&self.memory)))),
            Some(folder) => {
                let _turn = self.keys_turn.lock().await;
                blocking(move || folder.import().and_then(|()| folder.with_keys(work))).await
            }
        };
        result.map_err(|error| self.key_error(&error))
    }

    fn key_error(&self, error: &io::Error) -> Error {
        let folder = self.folder.as_ref().map(|folder| folder.keys()).unwrap_or_default();
        let failure = Error::io(format!("keep keys in {}", folder.display()), error);
        match error.kind() {
            io::ErrorKind::WouldBlock => failure
                .with_kind(ErrorKind::Unavailable)
                .with_hint("it may have been stopped, as by Ctrl-Z: continue or end it, and try again"),
            io::ErrorKind::InvalidData => failure.with_hint(
                "restore that folder from a backup, or delete it to forget all its keys, whose jobs can then run again",
            ),
            _ => failure.with_hint(
                "set XDG_STATE_HOME, or `state_folder` in the profile, to a folder that you can write and that has file locks",
            ),
        }
    }

    fn sender_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.keys().join(format!("{name}.sender")))
    }

    pub(crate) async fn start_sender(&self, name: String) -> Result<Sender> {
        let mut file_lock = None;
        if let Some(path) = self.sender_path(&name) {
            file_lock =
                Some(blocking(move || SenderLock::take(path)).await.map_err(|error| self.key_error(&error))?);
        }
        lock(&self.senders).insert(name.clone());
        Ok(Sender { name, senders: self.senders.clone(), lock: file_lock })
    }

    /// Whether a sender is still at work, in this process or another.
    pub(crate) async fn is_sending(&self, name: &str) -> Result<bool> {
        if lock(&self.senders).contains(name) {
            return Ok(true);
        }
        let Some(path) = self.sender_path(name) else { return Ok(false) };
        blocking(move || SenderLock::is_held(&path)).await.map_err(|error| self.key_error(&error))
    }

    fn reach_path(&self) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.path.join("nodes-reach"))
    }

    /// Whether a job has been seen to write to this folder of receipts.
    pub(crate) async fn nodes_reach(&self, receipts: &Path) -> bool {
        let Some(path) = self.reach_path() else { return self.has_noted_reach.load(Ordering::Relaxed) };
        blocking(move || fs::read_to_string(path)).await.is_ok_and(|noted| Path::new(&noted) == receipts)
    }

    pub(crate) async fn note_nodes_reach(&self, receipts: &Path) {
        if self.has_noted_reach.swap(true, Ordering::Relaxed) || self.nodes_reach(receipts).await {
            return;
        }
        if let Some(path) = self.reach_path() {
            let text = receipts.to_string_lossy().into_owned();
            let _ = blocking(move || shards::replace(&path, text.as_bytes())).await;
        }
    }
}
