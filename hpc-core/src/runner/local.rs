use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    os::unix::fs::OpenOptionsExt,
    process::Stdio,
};

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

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
        process.stdin(input_for(command).await?);
        process.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = process.spawn().map_err(|error| cannot_start(&command.program, &error))?;
        let mut guard = GroupGuard::of(&child);

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let out = drain(child.stdout.take(), &mut stdout, None);
        let err = drain(child.stderr.take(), &mut stderr, command.stops_at);
        let whole = async { tokio::try_join!(out, err, child.wait()) };
        let result = tokio::time::timeout(command.deadline, whole).await;
        let stderr = String::from_utf8_lossy(&stderr).into_owned();
        let error = match result {
            Ok(Ok((.., status))) => {
                guard.0 = None;
                return Ok(Output { code: status.code(), stdout, stderr });
            }
            Ok(Err(error)) if error.kind() == STOPPED => return Ok(Output { code: None, stdout, stderr }),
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

/// The command's input, all written before it starts. Through a pipe, a command that outlived this process
/// would take the part that it had been sent for the whole.
async fn input_for(command: &Command) -> Result<Stdio> {
    if command.stdin.is_empty() {
        return Ok(Stdio::null());
    }
    let text = command.stdin.clone();
    let file = blocking(move || {
        let mut file = nameless_file()?;
        file.write_all(text.as_bytes())?;
        file.rewind()?;
        Ok(file)
    });
    file.await
        .map(Stdio::from)
        .map_err(|error| Error::io(format!("store the input of {}", command.program), &error))
}

/// A file that nobody else can open. It is in memory where the system allows, since input can hold secrets.
fn nameless_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    if let Ok(file) = rustix::fs::memfd_create("hpc-input", rustix::fs::MemfdFlags::CLOEXEC) {
        return Ok(file.into());
    }
    let path = std::env::temp_dir().join(format!("hpc-input-{}", uuid::Uuid::new_v4()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

/// How [`drain`] tells that it has read the words at which the command is stopped.
const STOPPED: io::ErrorKind = io::ErrorKind::Interrupted;

async fn drain(
    pipe: Option<impl AsyncRead + Unpin>,
    into: &mut Vec<u8>,
    stop: Option<&str>,
) -> io::Result<()> {
    let Some(pipe) = pipe else { return Ok(()) };
    let mut pipe = pipe.take(MAX_OUTPUT_BYTES);
    if let Some(words) = stop {
        let (mut lines, mut start) = (BufReader::new(&mut pipe), 0);
        while lines.read_until(b'\n', into).await? > 0 {
            if String::from_utf8_lossy(&into[start..]).contains(words) {
                return Err(STOPPED.into());
            }
            start = into.len();
        }
    }
    pipe.read_to_end(into).await?;
    if pipe.limit() == 0 {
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_reader_that_outlives_the_call_gets_all_its_input() {
        let folder = tempfile::tempdir().unwrap();
        // With job control, the reader has a process group of its own, and is not killed with the command.
        let script = "set -m; { touch up; until [ -e go ] || [ ! -e up ]; do sleep 0.02; done; wc -c >n; mv n count; } <&0 & wait";
        let mut command = Command::new("bash", ["-c", script]);
        (command.stdin, command.directory) =
            ("x".repeat(1_000_000), Some(folder.path().display().to_string()));
        let appears = async |name: &str| {
            while !folder.path().join(name).exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            output = LocalRunner.run(&command) => panic!("it ended too soon: {output:?}"),
            () = appears("up") => {}
        }
        fs::write(folder.path().join("go"), "").unwrap();
        tokio::time::timeout(Duration::from_secs(60), appears("count")).await.unwrap();
        assert_eq!(fs::read_to_string(folder.path().join("count")).unwrap().trim(), "1000000");
    }
}
