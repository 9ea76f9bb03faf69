use std::{fmt::Write, sync::Arc};

use async_trait::async_trait;
use tokio::sync::{Mutex, OnceCell, Semaphore};

use super::{Command, CommandRunner, LocalRunner, Output, local::not_installed};
use crate::{
    Error, ErrorKind, Result,
    files::{blocking, create_private_folder},
    shell::quote,
};

/// sshd allows ten sessions on a connection, and the user may have some open.
const MAX_SESSIONS: usize = 8;

/// The lines between which a command's own output lies. Banners and login scripts print outside them.
const BEGIN: &str = "--hpc-begin--";
const END: &str = "--hpc-end--";

/// Reads the script to its end, and then runs it.
const RUN_INPUT: &str = r#"eval "$(cat)""#;

/// Runs commands on another host, through the system's `ssh`.
///
/// The user's configuration applies, with its jump hosts and host-key checks. Nothing is ever prompted for:
/// where a site wants a second factor, open a master connection first. If the configuration names no
/// `ControlPath`, one connection is opened and kept for a minute after its last use.
///
/// Commands run in the user's login environment. Values travel on standard input, never as arguments.
///
/// ```
/// let login = hpc_core::runner::Ssh::new("me@login.example.org").option("Port=2222");
/// assert_eq!(login.host(), "me@login.example.org");
/// ```
#[derive(Clone, Debug)]
pub struct Ssh {
    host: String,
    args: Vec<String>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    sharing: OnceCell<Vec<String>>,
    /// Whether a command has got through. Until then they go one at a time, so that one master starts.
    is_open: Mutex<bool>,
    sessions: Semaphore,
}

impl Ssh {
    /// A host as `ssh` takes it: a name, `user@name`, or an alias from the user's configuration.
    pub fn new(host: impl Into<String>) -> Self {
        let shared = Shared {
            sharing: OnceCell::new(),
            is_open: Mutex::new(false),
            sessions: Semaphore::new(MAX_SESSIONS),
        };
        Self { host: host.into(), args: Vec::new(), shared: Arc::new(shared) }
    }

    /// Adds an option as for `ssh -o`, such as `Port=2222`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.args.extend(["-o".to_owned(), option.into()]);
        self
    }

    /// Reads this file instead of `~/.ssh/config`.
    pub fn config_file(mut self, path: impl Into<String>) -> Self {
        self.args.extend(["-F".to_owned(), path.into()]);
        self
    }

    /// The host.
    pub fn host(&self) -> &str {
        &self.host
    }

    fn ssh(&self, first: &[String]) -> Command {
        let fixed = [
            "-T",
            "-o",
            "BatchMode=yes",
            "-o",
            "RemoteCommand=none",
            "-o",
            "ClearAllForwardings=yes",
            "--",
            &self.host,
        ];
        Command::new("ssh", self.args.iter().chain(first).map(String::as_str).chain(fixed))
    }

    async fn sharing_options(&self) -> Result<Vec<String>> {
        if self.host.is_empty() || self.host.starts_with('-') || self.host.contains(char::is_whitespace) {
            return Err(Error::new(ErrorKind::Config, format!("{:?} is not a host", self.host))
                .with_hint("give a name, user@name, or an alias from ~/.ssh/config"));
        }
        let settings = LocalRunner.run(&self.ssh(&["-G".to_owned()])).await?;
        if !settings.is_success() {
            return Err(
                Error::new(ErrorKind::Config, "ssh refuses its settings").with_reply(&settings.stderr)
            );
        }
        let has = |start: &str| settings.text().lines().any(|line| line.starts_with(start));
        let mut options = Vec::new();
        if has("serveraliveinterval 0") {
            options.push("ServerAliveInterval=15".to_owned());
        }
        if !has("controlpath ")
            && let Some(folder) = socket_folder().await
        {
            options.extend([
                "ControlMaster=auto".into(),
                "ControlPersist=60".into(),
                format!("ControlPath=\"{folder}/%C\""),
            ]);
        } else if has("controlmaster false") || has("controlpersist no") {
            options.extend(["ControlMaster=auto".into(), "ControlPersist=60".into()]);
        }
        Ok(options.into_iter().flat_map(|option| ["-o".to_owned(), option]).collect())
    }

    fn read(&self, command: &Command, output: Output) -> Result<Output> {
        let Some((stdout, code)) = between_marks(&output.stdout) else {
            return Err(self.failure(&output));
        };
        let stderr = output.stderr.split_once(BEGIN).map_or(&*output.stderr, |(_, own)| own);
        let stderr = stderr.rsplit_once(END).map_or(stderr, |(own, _)| own).trim_start_matches('\n');
        match code {
            126 | 127 => Err(not_installed(&command.program, &format!("{} does not have it", self.host))
                .with_reply(stderr)),
            _ => Ok(Output {
                code: Some(code).filter(|code| !matches!(code, 137 | 143)),
                stdout: stdout.to_vec(),
                stderr: stderr.to_owned(),
            }),
        }
    }

    fn failure(&self, output: &Output) -> Error {
        let says = |texts: &[&str]| texts.iter().any(|text| output.stderr.contains(text));
        let has_begun = output.text().contains(BEGIN);
        let (kind, cause, hint, may_have_run) = if !has_begun && says(&["Host key verification failed"]) {
            (
                ErrorKind::Auth,
                "its host key is unknown or has changed",
                "connect once by hand, and check the key",
                false,
            )
        } else if !has_begun && says(&["Permission denied (", "Too many authentication failures"]) {
            (
                ErrorKind::Auth,
                "it refused the login",
                "load your key into ssh-agent, or open a master connection first",
                false,
            )
        } else if !has_begun
            && says(&["Could not resolve hostname", "ssh: connect to host", "kex_exchange_identification"])
        {
            (ErrorKind::Unavailable, "it cannot be reached", "check the name and the network", false)
        } else {
            (
                ErrorKind::Unavailable,
                "the connection ended before the command did",
                "check that `ssh HOST bash -l` works",
                true,
            )
        };
        Error::new(kind, format!("ssh to {}: {cause}", self.host))
            .with_reply(&output.stderr)
            .with_hint(hint)
            .with_may_have_applied(may_have_run)
    }
}

/// A socket's path has room for about 100 bytes, of which ssh takes 58.
async fn socket_folder() -> Option<String> {
    let folder = crate::xdg::folder("XDG_RUNTIME_DIR", ".ssh")?;
    let text =
        folder.to_str().filter(|text| text.len() <= 44 && !text.contains(['%', '"', '$', '\\']))?.to_owned();
    blocking(move || create_private_folder(&folder)).await.ok().map(|()| text)
}

/// The braces make bash read it all first, so that a connection that is cut runs nothing.
fn remote_script(command: &Command) -> String {
    let mut script = String::from("{\nunalias -a; set +eu\n");
    let hidden: Vec<_> = command.filter.patterns().collect();
    let kept = ["-"].iter().chain(command.filter.keep).copied().collect::<Vec<_>>().join("|");
    let _ = writeln!(
        script,
        "for hpc_v in $(compgen -e); do case $hpc_v in {kept});; {}) unset $hpc_v;; esac; done",
        hidden.join("|")
    );
    for (name, value) in &command.env {
        let _ = writeln!(script, "export {}", quote(&format!("{name}={value}")));
    }
    if let Some(directory) = &command.directory {
        let _ = writeln!(script, "builtin cd -- {} 2>/dev/null", quote(directory));
    }
    let _ = writeln!(script, "printf '\\n%s\\n' {BEGIN}; printf '\\n%s\\n' {BEGIN} >&2");
    let _ = match command.stdin.as_str() {
        "" => writeln!(script, "{command} </dev/null; hpc_code=$?"),
        stdin => writeln!(script, "printf %s {} | {command}; hpc_code=${{PIPESTATUS[1]}}", quote(stdin)),
    };
    let _ = writeln!(script, "printf '%s %s\\n' {END} $hpc_code; printf %s {END} >&2\n}}");
    script
}

fn between_marks(stdout: &[u8]) -> Option<(&[u8], i32)> {
    let start = stdout.windows(BEGIN.len()).position(|window| window == BEGIN.as_bytes())? + BEGIN.len() + 1;
    let end = stdout.windows(END.len()).rposition(|window| window == END.as_bytes())?;
    let code = String::from_utf8_lossy(&stdout[end + END.len()..]).split_once('\n')?.0.trim().parse().ok()?;
    Some((stdout.get(start..end)?, code))
}

#[async_trait]
impl CommandRunner for Ssh {
    async fn run(&self, command: &Command) -> Result<Output> {
        let mut ssh = self.ssh(self.shared.sharing.get_or_try_init(|| self.sharing_options()).await?);
        // Every login shell, csh included, passes this on unchanged.
        ssh.args.push(format!("bash -lc '{RUN_INPUT}'"));
        (ssh.stdin, ssh.deadline) = (remote_script(command), command.deadline);

        let _session = self.shared.sessions.acquire().await;
        let mut opening = Some(self.shared.is_open.lock().await).filter(|is_open| !**is_open);
        let output = LocalRunner.run(&ssh).await?;
        if let Some(is_open) = &mut opening {
            **is_open = output.is_success();
        }
        self.read(command, output)
    }

    fn is_local(&self) -> bool {
        false
    }

    fn destination(&self) -> Option<&str> {
        Some(&self.host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_script_that_is_cut_runs_nothing() {
        let mut command = Command::new::<&str>("cat", []);
        command.stdin = "f() {\n:\n}\necho 'a'\n}\n".into();
        let script = remote_script(&command);
        let run = async |text: &str| {
            let mut shell = Command::new("bash", ["-c", RUN_INPUT]);
            shell.stdin = text.into();
            LocalRunner.run(&shell).await.unwrap().stdout
        };
        assert_eq!(between_marks(&run(&script).await), Some((command.stdin.as_bytes(), 0)));
        let line_ends = script.trim_end().match_indices('\n').map(|(at, _)| at + 1);
        for cut in line_ends {
            assert_eq!(run(&script[..cut]).await, b"", "{}", &script[..cut]);
        }
    }
}
