//! The cluster's files, on this host or through a remote runner.

use std::{
    fs,
    io::{self, Read, Seek, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{
    Capabilities, Error, ErrorKind, Result,
    runner::{Command, CommandRunner},
};

#[derive(Clone, Debug)]
pub(crate) struct Files {
    runner: Option<Arc<dyn CommandRunner>>,
    #[cfg(feature = "testing")]
    fake_logs: Option<Arc<crate::testing::fake::MemoryLogs>>,
}

/// Runs file work off the async runtime.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if is_replaying() {
        tokio::task::yield_now().await;
        return work();
    }
    tokio::task::spawn_blocking(work).await?
}

#[cfg(feature = "testing")]
thread_local! {
    /// Set by [`replay`](crate::testing::replay), under which nothing may depend on threads or real time.
    pub(crate) static IS_REPLAYING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

pub(crate) fn is_replaying() -> bool {
    #[cfg(feature = "testing")]
    return IS_REPLAYING.get();
    #[cfg(not(feature = "testing"))]
    false
}

/// Whether an error only says that there is no such file.
pub(crate) fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

const MISSING: i32 = 44;

impl Files {
    pub(crate) fn of(cluster: &Capabilities) -> Self {
        Self {
            runner: cluster.remote.clone(),
            #[cfg(feature = "testing")]
            fake_logs: cluster.fake_logs.clone(),
        }
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.runner.is_some()
    }

    /// Runs a line of sh on the remote host. `None` if there is none, or if the line exits with `MISSING`.
    pub(crate) async fn remote(&self, line: &str, args: &[&str], stdin: String) -> Result<Option<Vec<u8>>> {
        let Some(runner) = &self.runner else { return Ok(None) };
        let mut command = Command::new("sh", ["-c", line, "sh"].iter().chain(args).copied());
        command.stdin = stdin;
        let output = runner.run(&command).await?;
        match output.code {
            Some(0) => Ok(Some(output.stdout)),
            Some(MISSING) => Ok(None),
            _ => Err(Error::new(ErrorKind::Io, "the remote host refused").with_reply(&output.stderr)),
        }
    }

    pub(crate) async fn is_folder(&self, path: &Path) -> Result<bool> {
        if self.is_remote() {
            let reply =
                self.remote(r#"[ -d "$1" ] || exit 44"#, &[&path.to_string_lossy()], String::new()).await?;
            return Ok(reply.is_some());
        }
        let path = path.to_owned();
        blocking(move || Ok(path.is_dir())).await.map_err(|error| Error::io("look at a folder", &error))
    }

    /// Up to `most` bytes from `offset` or, with none, from the end. `None` if there is no such file.
    /// A pipe or a device, such as `/dev/null`, reads as empty.
    pub(crate) async fn read(&self, path: &Path, offset: Option<u64>, most: u64) -> Result<Option<Chunk>> {
        #[cfg(feature = "testing")]
        if let Some(logs) = &self.fake_logs {
            return Ok(Some(logs.read(path, offset, most)));
        }
        let action = || format!("read {}", path.display());
        if self.is_remote() {
            return self.read_remote(path, offset, most).await.map_err(|error| error.during(action()));
        }
        let owned = path.to_owned();
        let chunk = blocking(move || {
            let mut chunk = Chunk { bytes: Vec::new(), size: 0, modified: UNIX_EPOCH };
            if fs::metadata(&owned)?.is_file() {
                // Opening a file is what makes NFS look for changes to it.
                let mut file = fs::File::open(owned)?;
                let about = file.metadata()?;
                (chunk.size, chunk.modified) = (about.len(), about.modified()?);
                file.seek(io::SeekFrom::Start(offset.unwrap_or(about.len().saturating_sub(most))))?;
                file.take(most).read_to_end(&mut chunk.bytes)?;
            }
            Ok(chunk)
        });
        match chunk.await {
            Err(error) if is_missing(&error) => Ok(None),
            chunk => chunk.map(Some).map_err(|error| Error::io(action(), &error)),
        }
    }

    async fn read_remote(&self, path: &Path, offset: Option<u64>, most: u64) -> Result<Option<Chunk>> {
        const READ: &str = r#"[ -e "$1" ] || exit 44; [ -f "$1" ] || { echo 0 0; exit; }; : <"$1" && stat -Lc '%s %Y' "$1" || exit
            if [ -n "$2" ]; then tail -c +$(($2 + 1)) "$1" | head -c "$3"; else tail -c "$3" "$1"; fi"#;
        let offset = offset.map(|offset| offset.to_string()).unwrap_or_default();
        let reply =
            self.remote(READ, &[&path.to_string_lossy(), &offset, &most.to_string()], String::new()).await?;
        Ok(reply.and_then(|mut reply| {
            let bytes = reply.split_off(reply.iter().position(|byte| *byte == b'\n')? + 1);
            let about = String::from_utf8_lossy(&reply);
            let (size, seconds) = about.trim().split_once(' ')?;
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(seconds.parse().ok()?))?;
            Some(Chunk { bytes, size: size.parse().ok()?, modified })
        }))
    }

    /// Adds to a file that only its owner can read, and creates it if need be.
    pub(crate) async fn append(&self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        if self.is_remote() {
            let (line, text) = (r#"umask 077; base64 -d >>"$1""#, BASE64_STANDARD.encode(bytes));
            return self.remote(line, &[&path.to_string_lossy()], text).await.map(drop);
        }
        let (action, bytes) = (format!("write {}", path.display()), bytes.to_vec());
        blocking(move || {
            fs::File::options().append(true).create(true).mode(0o600).open(path)?.write_all(&bytes)
        })
        .await
        .map_err(|error| Error::io(action, &error))
    }

    /// Removes those of these files that exist.
    pub(crate) async fn remove(&self, paths: Vec<PathBuf>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        #[cfg(feature = "testing")]
        if let Some(logs) = &self.fake_logs {
            logs.remove(&paths);
        }
        if self.is_remote() {
            const PATHS_A_PROCESS: usize = 200;
            let lines = paths.chunks(PATHS_A_PROCESS).map(|some| {
                format!("rm -f -- {}\n", crate::shell::join(some.iter().map(|path| path.to_string_lossy())))
            });
            return self.remote("exec bash", &[], lines.collect()).await.map(drop);
        }
        let remove = |path: &PathBuf| {
            fs::remove_file(path)
                .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
        };
        blocking(move || paths.iter().try_for_each(remove))
            .await
            .map_err(|error| Error::io("remove a file", &error))
    }
}

pub(crate) struct Chunk {
    pub(crate) bytes: Vec<u8>,
    /// The size of the whole file.
    pub(crate) size: u64,
    /// When the file was last written, by its file system's clock.
    pub(crate) modified: SystemTime,
}
