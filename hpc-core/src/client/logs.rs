//! Reading what a job wrote.

use std::{path::PathBuf, time::Duration};

use tokio::time::{Instant, timeout};

use super::Job;
use crate::{Error, ErrorKind, JobState, Result};

/// One of a job's output streams. Unless the spec parts them, both are the same file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

const CHUNK_BYTES: u64 = 8 << 20;
const MAX_WHOLE_BYTES: usize = 1 << 30;

/// Reads a log as it grows. Following asks nothing of the scheduler.
#[derive(Debug)]
pub struct LogFollower {
    job: Job,
    path: PathBuf,
    offset: u64,
    pause: Duration,
    missing_since: Option<Instant>,
}

impl Job {
    /// The file, on the cluster, that holds a stream.
    pub async fn log_path(&self, log: Log) -> Result<PathBuf> {
        let refuse = |kind, cause, hint| {
            Error::new(kind, cause).with_hint(hint).during(format!("find the log of job {}", self.id))
        };
        if self.is_array() {
            return Err(refuse(ErrorKind::Invalid, "it is an array", "name one of its tasks"));
        }
        if let Some(streams) = self.watches[0].streams.as_ref().filter(|streams| !streams.are_native) {
            return Ok(streams
                .stderr
                .as_ref()
                .filter(|_| log == Log::Stderr)
                .unwrap_or(&streams.stdout)
                .for_job(&self.id));
        }
        let noted =
            self.client.site().await?.journal.streams(&self.id, self.watches[0].origin.tag.clone()).await;
        let (stdout, stderr) = match noted.filter(|streams| !streams.are_native) {
            Some(streams) => {
                (Some(streams.stdout.for_job(&self.id)), streams.stderr.map(|path| path.for_job(&self.id)))
            }
            None => {
                let record = self.record();
                let record = if record.stdout.is_some() { (*record).clone() } else { self.status().await? };
                (record.stdout, record.stderr)
            }
        };
        stderr.filter(|_| log == Log::Stderr).or(stdout).ok_or_else(|| {
            refuse(
                ErrorKind::NotFound,
                "the scheduler does not say where it is",
                "keep the job's reference, which holds the path",
            )
        })
    }

    /// What the job has written so far, up to 1 GiB. Before it starts, that is nothing.
    ///
    /// A shared file system can be slow to show a file, so after the job's end one is waited for.
    pub async fn logs(&self, log: Log) -> Result<String> {
        let mut follower = self.follow_logs(log).await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = follower.read(false).await? {
            bytes.extend(chunk);
            if bytes.len() > MAX_WHOLE_BYTES {
                let error = Error::new(ErrorKind::Invalid, "it is over 1 GiB")
                    .with_hint("use `follow_logs` or `log_tail`");
                return Err(error.during(format!("read {}", follower.path.display())));
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The last bytes of a log, or `None` if there is no such file.
    pub async fn log_tail(&self, log: Log, bytes: u32) -> Result<Option<String>> {
        let chunk =
            self.client.site().await?.files.read(&self.log_path(log).await?, None, bytes.into()).await?;
        Ok(chunk.map(|chunk| String::from_utf8_lossy(&chunk.bytes).into_owned()))
    }

    /// Follows a log from its start until the job has ended.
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
    pub async fn follow_logs(&self, log: Log) -> Result<LogFollower> {
        let path = self.log_path(log).await?;
        Ok(LogFollower { job: self.clone(), path, offset: 0, pause: Duration::ZERO, missing_since: None })
    }

    /// Deletes the job's logs.
    pub async fn remove_logs(&self) -> Result<()> {
        let mut paths = vec![self.log_path(Log::Stdout).await?, self.log_path(Log::Stderr).await?];
        paths.retain(|path| !path.starts_with("/dev"));
        self.client.site().await?.files.remove(paths).await
    }
}

impl LogFollower {
    /// The next bytes, or `None` once the job has ended and all is read. Dropping the future loses none.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        self.read(true).await
    }

    /// The next bytes that are there already, without waiting for the job.
    pub async fn next_written(&mut self) -> Result<Option<Vec<u8>>> {
        self.read(false).await
    }

    async fn read(&mut self, waits: bool) -> Result<Option<Vec<u8>>> {
        let site = self.job.client.site().await?;
        let (shortest, longest) = if site.files.is_remote() { (500, 3000) } else { (20, 500) };
        loop {
            // Taken before the read, so that the last read comes after the last write.
            let record = self.job.record();
            let has_ended = record.state.is_final();
            match site.files.read(&self.path, Some(self.offset), CHUNK_BYTES).await {
                Ok(Some(chunk)) if !chunk.bytes.is_empty() => {
                    (self.offset, self.pause) = (chunk.offset + chunk.bytes.len() as u64, Duration::ZERO);
                    return Ok(Some(chunk.bytes));
                }
                Ok(None) if has_ended && self.offset == 0 => {
                    let has_run = record.state == JobState::Completed || record.exit_code.is_some();
                    if !has_run {
                        return Ok(None);
                    }
                    let grace = if site.capabilities.changes.is_some() {
                        Duration::ZERO
                    } else {
                        self.job.client.profile().limits.grace
                    };
                    let since_end = record.ended.and_then(|time| time.elapsed().ok()).unwrap_or_default();
                    if self.missing_since.get_or_insert_with(Instant::now).elapsed().max(since_end) >= grace {
                        return Err(Error::new(ErrorKind::NotFound, "there is no such file here")
                            .during(format!("read {}", self.path.display()))
                            .with_hint("logs must be on a file system that this host, or the SSH host, shares with the nodes"));
                    }
                }
                Ok(_) if has_ended || !waits => return Ok(None),
                Err(error) if has_ended || !waits || !error.is_temporary() => return Err(error),
                Ok(_) | Err(_) => {}
            }
            self.pause =
                (self.pause * 3 / 2).clamp(Duration::from_millis(shortest), Duration::from_millis(longest));
            if has_ended {
                tokio::time::sleep(self.pause).await;
            } else if let Ok(Err(error)) = timeout(self.pause, self.job.wait()).await {
                return Err(error);
            }
        }
    }
}
