//! The cluster's files, on this host or through a remote runner.

use std::{
    fs,
    io::{self, Read, Seek},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Error, ErrorKind, Result,
    runner::{Command, CommandRunner},
};

#[derive(Clone, Debug)]
pub(crate) struct Files(pub(crate) Option<Arc<dyn CommandRunner>>);

/// Runs file work off the async runtime.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

const MISSING: i32 = 44;

impl Files {
    pub(crate) fn is_remote(&self) -> bool {
        self.0.is_some()
    }

    /// Runs a line of sh on the remote host. `None` if there is none, or if the line exits with `MISSING`.
    pub(crate) async fn remote(&self, line: &str, args: &[&str], stdin: String) -> Result<Option<Vec<u8>>> {
        let Some(runner) = &self.0 else { return Ok(None) };
        let mut command = Command::new("sh", ["-c", line, "sh"].iter().chain(args).copied());
        command.stdin = stdin;
        let output = runner.run(&command).await?;
        match output.code {
            Some(0) => Ok(Some(output.stdout)),
            Some(MISSING) => Ok(None),
            _ => Err(Error::new(ErrorKind::Io, "the remote host refused").with_reply(&output.stderr)),
        }
    }

    /// Up to `most` bytes from `offset` or, with none, from the end. `None` if there is no such file.
    /// A file that has become shorter than `offset` was written anew, and is read from its start.
    pub(crate) async fn read(&self, path: &Path, offset: Option<u64>, most: u64) -> Result<Option<Chunk>> {
        let action = || format!("read {}", path.display());
        if self.is_remote() {
            const READ: &str = r#"[ -e "$1" ] || exit 44; size=$(wc -c <"$1") || exit; from=${2:-$((size - $3))}
                [ "$from" -ge 0 ] && [ "$from" -le $size ] || from=0; echo "$from"; tail -c +$((from + 1)) "$1" | head -c "$3""#;
            let args = [
                &*path.to_string_lossy(),
                &offset.map_or_else(String::new, |n| n.to_string()),
                &most.to_string(),
            ];
            let reply =
                self.remote(READ, &args, String::new()).await.map_err(|error| error.during(action()))?;
            return Ok(reply.and_then(|mut reply| {
                let bytes = reply.split_off(reply.iter().position(|byte| *byte == b'\n')? + 1);
                Some(Chunk { offset: String::from_utf8_lossy(&reply).trim().parse().ok()?, bytes })
            }));
        }
        let owned = path.to_owned();
        let chunk = blocking(move || {
            let mut file = fs::File::open(owned)?;
            let size = file.metadata()?.len();
            let offset =
                Some(offset.unwrap_or(size.saturating_sub(most))).filter(|from| *from <= size).unwrap_or(0);
            let mut bytes = Vec::new();
            file.seek(io::SeekFrom::Start(offset))?;
            file.take(most).read_to_end(&mut bytes)?;
            Ok(Chunk { offset, bytes })
        });
        match chunk.await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            chunk => chunk.map(Some).map_err(|error| Error::io(action(), &error)),
        }
    }

    /// Removes those of these files that exist.
    pub(crate) async fn remove(&self, paths: Vec<PathBuf>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        if self.is_remote() {
            let lines = paths
                .iter()
                .map(|path| format!("rm -f -- {}\n", crate::shell::quote(&path.to_string_lossy())));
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
    pub(crate) offset: u64,
    pub(crate) bytes: Vec<u8>,
}
