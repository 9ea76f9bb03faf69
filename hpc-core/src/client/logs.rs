//! Reading what a job wrote.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::time::Instant;

use super::{Job, LogFollower, fate};
use crate::{Error, ErrorKind, LogPath, Result, Streams, state::record::FoundLogs};

/// One of a job's output streams. Unless the spec parts them, both are the same file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

const MAX_WHOLE_BYTES: usize = 1 << 30;

impl Log {
    /// Its place in a pair that has standard output first.
    pub(super) fn index(self) -> usize {
        usize::from(self == Self::Stderr)
    }

    pub(super) fn path_in(self, streams: &Streams) -> &LogPath {
        match (self, &streams.stderr) {
            (Self::Stderr, Some(stderr)) => stderr,
            _ => &streams.stdout,
        }
    }
}

/// Whether a path, such as `/dev/stdout`, means another file in each process.
pub(super) fn is_device(path: &Path) -> bool {
    (path.starts_with("/dev") && !path.starts_with("/dev/shm")) || path.starts_with("/proc")
}

impl Job {
    /// A handle to the same job that reads the logs of one rank, where their paths have `{rank}`. Others read rank 0's.
    ///
    /// [`JobSpec::distributed`](crate::JobSpec::distributed()) has an example.
    pub fn rank(&self, rank: u32) -> Self {
        Self { rank, ..self.clone() }
    }

    /// The file, on the cluster, that holds a stream.
    ///
    /// A name with one of the scheduler's own patterns, such as the node's, may be known only once the job starts.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::shell("echo hello").workdir(folder.path())).await?;
    /// job.wait().await?;
    /// assert!(job.log_path(Log::Stdout).await?.starts_with(folder.path()));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for a whole array, whose [tasks](Self::tasks) each have their own; and
    /// [`NotFound`](ErrorKind::NotFound) if nothing says where the log is.
    pub async fn log_path(&self, log: Log) -> Result<PathBuf> {
        let mut path = self.known_log_path(log).await?;
        if path.is_none() {
            self.status().await?;
            path = self.known_log_path(log).await?;
        }
        path.ok_or_else(|| self.has_no_log_path())
    }

    pub(super) fn has_no_log_path(&self) -> Error {
        Error::new(ErrorKind::NotFound, "the scheduler does not say where it is")
            .with_hint("if the job has not started, ask again then; a job's reference keeps the path")
            .during(format!("find the log of job {}", self.id()))
    }

    /// Where the job's spec sent its streams, if it was submitted through this state folder.
    pub(super) fn streams(&self) -> Result<Option<Arc<Streams>>> {
        if self.is_array() {
            let error = Error::new(ErrorKind::Invalid, "it is an array").with_hint("name one of its tasks");
            return Err(error.during(format!("find the log of job {}", self.id())));
        }
        Ok(self.first().streams.clone())
    }

    /// What the node has said of the logs.
    pub(super) async fn found_logs(&self) -> Option<FoundLogs> {
        fate::found_logs(&self.client.0.cluster, &self.first().subject(Instant::now())).await
    }

    /// The path by the spec, else by the node, else by the scheduler's last record. It asks the scheduler nothing.
    pub(super) async fn known_log_path(&self, log: Log) -> Result<Option<PathBuf>> {
        if let Some(streams) = self.streams()?.filter(|streams| !streams.are_native) {
            return Ok(Some(log.path_in(&streams).for_rank(self.id(), self.rank)));
        }
        let found = self.found_logs().await;
        if let Some(path) = found.and_then(|found| found.paths[log.index()].clone()) {
            return Ok(Some(path));
        }
        let record = self.record();
        Ok(match (log, &record.stderr) {
            (Log::Stderr, Some(stderr)) => Some(stderr.clone()),
            _ => record.stdout.clone(),
        })
    }

    /// What the job has written so far, up to 1 GiB. Before it starts, that is nothing.
    ///
    /// A shared file system can be slow to show a file, so after the job's end one is waited for.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::shell("echo hello").workdir(folder.path())).await?;
    /// job.wait().await?;
    /// assert_eq!(job.logs(Log::Stdout).await?, "hello\n");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`log_path`](Self::log_path); [`NotFound`](ErrorKind::NotFound) if a job that has run has no log on this
    /// host; and [`Invalid`](ErrorKind::Invalid) if the log is too large.
    pub async fn logs(&self, log: Log) -> Result<String> {
        let mut follower = self.follow_logs(log).await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = follower.next_written().await? {
            bytes.extend(chunk);
            if bytes.len() > MAX_WHOLE_BYTES {
                let error = Error::new(ErrorKind::Invalid, "it is over 1 GiB")
                    .with_hint("use `follow_logs` or `log_tail`");
                return Err(error.during(format!("read the log of job {}", self.id())));
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The last bytes of a log, or `None` if there is no such file.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::shell("echo hello").workdir(folder.path())).await?;
    /// job.wait().await?;
    /// assert_eq!(job.log_tail(Log::Stdout, 3).await?.as_deref(), Some("lo\n"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`log_path`](Self::log_path), or [`Io`](ErrorKind::Io) if the file cannot be read.
    pub async fn log_tail(&self, log: Log, bytes: u32) -> Result<Option<String>> {
        let path = self.log_path(log).await?;
        if is_device(&path) {
            return Ok(Some(String::new()));
        }
        let chunk = self.client.0.cluster.site().await?.files.read(&path, None, bytes.into()).await?;
        Ok(chunk.map(|chunk| String::from_utf8_lossy(&chunk.bytes).into_owned()))
    }

    /// Follows what this job writes to a log, through any requeue, until the job has ended.
    ///
    /// Text that an earlier job left at the same path is not shown.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// let job = Client::new(Local::new()).submit(JobSpec::shell("echo hello").workdir(folder.path())).await?;
    /// let mut output = job.follow_logs(Log::Stdout).await?;
    /// while let Some(bytes) = output.next().await? {
    ///     assert_eq!(bytes, b"hello\n");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for a whole array, which [`follow_all`](Self::follow_all) takes.
    pub async fn follow_logs(&self, log: Log) -> Result<LogFollower> {
        LogFollower::new(self.clone(), log).await
    }

    /// Deletes the job's logs.
    ///
    /// If the future is dropped, they may still be deleted.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::shell("echo hello").workdir(folder.path())).await?;
    /// job.wait().await?;
    /// job.remove_logs().await?;
    /// assert_eq!(job.log_tail(Log::Stdout, 100).await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`log_path`](Self::log_path), or [`Io`](ErrorKind::Io). A log that is gone already is no error.
    pub async fn remove_logs(&self) -> Result<()> {
        let mut paths = vec![self.log_path(Log::Stdout).await?, self.log_path(Log::Stderr).await?];
        paths.retain(|path| !is_device(path));
        self.client.0.cluster.site().await?.files.remove(paths).await
    }
}
