//! Locks between processes. None is waited for without end, since its holder may have been stopped.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use super::shards::create;

/// Holds a file's lock until it is dropped.
#[derive(Debug)]
pub(super) struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started holds a copy.
        let _ = self.0.unlock();
    }
}

/// `None` if another holds it.
fn try_lock(path: &Path) -> io::Result<Option<Locked>> {
    let file = create(path, File::options().read(true).append(true))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(Locked(file))),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A lock that is held briefly. Callers that queue up behind a stopped holder share one wait.
#[derive(Debug)]
pub(super) struct FileLock {
    path: PathBuf,
    patience: Duration,
    /// When the last wait was given up.
    gave_up: Option<Instant>,
}

impl FileLock {
    pub(super) fn new(path: PathBuf, patience: Duration) -> Self {
        Self { path, patience, gave_up: None }
    }

    /// Fails with [`io::ErrorKind::WouldBlock`] if another process keeps it for too long.
    pub(super) fn lock(&mut self) -> io::Result<Locked> {
        let has_just_given_up = self.gave_up.is_some_and(|time| time.elapsed() < self.patience);
        let start = Instant::now();
        loop {
            if let Some(locked) = try_lock(&self.path)? {
                self.gave_up = None;
                return Ok(locked);
            }
            if has_just_given_up {
                break;
            }
            if start.elapsed() >= self.patience {
                self.gave_up = Some(Instant::now());
                break;
            }
            sleep((start.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(10)));
        }
        let cause =
            format!("another process has held {} for {} s", self.path.display(), self.patience.as_secs());
        Err(io::Error::new(io::ErrorKind::WouldBlock, cause))
    }
}

/// Shows other processes that its holder is alive, and still sending the submissions that name it.
#[derive(Debug)]
pub(super) struct SenderLock {
    path: PathBuf,
    _locked: Locked,
}

impl SenderLock {
    pub(super) fn take(path: PathBuf) -> io::Result<Self> {
        let locked = try_lock(&path)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(Self { path, _locked: locked })
    }

    pub(super) fn is_held(path: &Path) -> io::Result<bool> {
        if !path.try_exists()? {
            return Ok(false);
        }
        match try_lock(path)? {
            Some(locked) => Self { path: path.to_owned(), _locked: locked }.release(),
            None => return Ok(true),
        }
        Ok(false)
    }

    pub(super) fn release(self) {
        let _ = fs::remove_file(&self.path);
    }
}
