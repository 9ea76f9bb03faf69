use std::{io, process::Stdio};

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::{Command, CommandRunner, Output};
use crate::{Error, ErrorKind, Result, files::blocking, units::format_duration};

/// Ten times the longest listing of a large cluster.
const MAX_OUTPUT_BYTES: u64 = 2 << 30;

/// Runs commands on this host.
///
/// ```
/// use hpc_core::runner::{Command, CommandRunner, LocalRunner};
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// let output = LocalRunner.run(&Command::new("echo", ["$HOME"])).await?;
/// assert_eq!(output.text(), "$HOME\n");
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalRunner;

/// Kills a child's process group when dropped. A scheduler's command is often a site's wrapper around
/// the real one, which killing the child alone would leave running.
#[derive(Debug)]
pub(crate) struct GroupGuard(pub(crate) Option<Pid>);

impl GroupGuard {
    pub(crate) fn of(child: &tokio::process::Child) -> Self {
        Self(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)))
    }
}

impl Drop for GroupGuard {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

#[async_trait]
impl CommandRunner for LocalRunner {
    async fn run(&self, command: &Command) -> Result<Output> {
        let mut process = tokio::process::Command::new(&command.program);
        command.filter.apply(&mut process);
        process.args(&command.args).envs(command.env.iter().map(|(name, value)| (name, value)));
        if let Some(directory) = command.directory.clone()
            && let Ok(directory) = blocking(move || std::fs::canonicalize(directory)).await
        {
            process.current_dir(directory);
        }
        process.stdin(if command.stdin.is_empty() { Stdio::null() } else { Stdio::piped() });
        process.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = process.spawn().map_err(|error| cannot_start(&command.program, &error))?;
        let mut guard = GroupGuard::of(&child);

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let input = child.stdin.take();
        let feed = async {
            // A command that refuses its options exits without reading, and says why itself.
            if let Some(mut input) = input {
                let _ = input.write_all(command.stdin.as_bytes()).await;
            }
            Ok(())
        };
        let (out, err) = (drain(child.stdout.take(), &mut stdout), drain(child.stderr.take(), &mut stderr));
        let whole = async { tokio::try_join!(feed, out, err, child.wait()) };
        let result = tokio::time::timeout(command.deadline, whole).await;

        let stderr = String::from_utf8_lossy(&stderr).into_owned();
        let error = match result {
            Ok(Ok((.., status))) => {
                guard.0 = None;
                return Ok(Output { code: status.code(), stdout, stderr });
            }
            Ok(Err(error)) => Error::new(ErrorKind::Protocol, format!("{}: {error}", command.program)),
            Err(_) => {
                let cause =
                    format!("{} gave no answer in {}", command.program, format_duration(command.deadline));
                Error::new(ErrorKind::Timeout, cause)
                    .with_hint("the scheduler may be busy or down; try later")
            }
        };
        Err(error.with_reply(&stderr).with_may_have_applied(true))
    }

    fn is_local(&self) -> bool {
        true
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) -> io::Result<()> {
    let Some(pipe) = pipe else { return Ok(()) };
    if pipe.take(MAX_OUTPUT_BYTES).read_to_end(into).await? as u64 == MAX_OUTPUT_BYTES {
        return Err(io::Error::other("it printed over 2 GiB"));
    }
    Ok(())
}

fn cannot_start(program: &str, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
            not_installed(program, &error.to_string())
        }
        io::ErrorKind::ArgumentListTooLong | io::ErrorKind::InvalidInput => {
            Error::new(ErrorKind::Invalid, format!("{program} cannot be started: {error}"))
                .with_hint("pass large values in a file")
        }
        _ => Error::new(ErrorKind::Unavailable, format!("{program} cannot be started: {error}")),
    }
}

pub(super) fn not_installed(program: &str, cause: &str) -> Error {
    Error::new(ErrorKind::Config, format!("{program} cannot be started: {cause}"))
        .with_hint("put the scheduler's commands on PATH, or give the backend their directory")
}
