use std::{
    fmt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures_util::{FutureExt, future::BoxFuture};
use hpc_core::{
    Error, ErrorKind, Result,
    runner::{Command, CommandRunner, EnvFilter, LocalRunner},
};
use tokio::sync::Mutex;

use crate::jwt::Claims;

/// The token in use, and when to replace it.
type Held = (Arc<str>, Option<SystemTime>);
type Source = dyn Fn() -> BoxFuture<'static, Result<String>> + Send + Sync;

/// Where slurmrestd's tokens come from. A token never appears in a log, an error or `Debug` output.
///
/// The source is asked again shortly before a token expires, and once after the server refuses one.
///
/// ```
/// use hpc_slurm::Token;
///
/// let token = Token::from_command("ssh", ["login.example.org", "scontrol", "token"]);
/// assert_eq!(format!("{token:?}"), "Token");
/// ```
#[derive(Clone)]
pub struct Token {
    source: Arc<Source>,
    held: Arc<Mutex<Option<Held>>>,
}

impl Token {
    /// One token for ever.
    pub fn new(token: impl Into<String>) -> Self {
        let token = token.into();
        Self::from_fn(move || std::future::ready(Ok(token.clone())))
    }

    /// The token in a file, alone or as `SLURM_JWT=...`.
    pub fn from_file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::from_fn(move || {
            let path = path.clone();
            async move { hpc_core::text::read_file(&path, 1 << 20).await }
        })
    }

    /// The token that a command prints, such as `scontrol token`.
    pub fn from_command<S: Into<String>>(program: &str, args: impl IntoIterator<Item = S>) -> Self {
        let mut command = Command::new(program, args);
        // With an expired token set, scontrol could not ask for a new one.
        command.filter = EnvFilter { remove: &["SLURM_JWT"], keep: &[] };
        Self::from_fn(move || {
            let command = command.clone();
            async move {
                match LocalRunner.run(&command).await? {
                    output if output.is_success() => Ok(output.text().into_owned()),
                    output => Err(crate::failure::recognise(&output.stderr).unwrap_or_else(|| {
                        Error::new(ErrorKind::Auth, format!("{} failed", command.program))
                            .with_reply(&output.stderr)
                    })),
                }
            }
        })
    }

    /// The token that a function gives.
    pub fn from_fn<F: Future<Output = Result<String>> + Send + 'static>(
        source: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        Self { source: Arc::new(move || source().boxed()), held: Arc::default() }
    }

    pub(super) async fn current(&self) -> Result<Arc<str>> {
        self.other_than(None).await
    }

    /// Of many requests that were refused at once, only the first asks the source.
    pub(super) async fn other_than(&self, refused: Option<&str>) -> Result<Arc<str>> {
        let mut held = self.held.lock().await;
        let now = SystemTime::now();
        if let Some((token, renew_at)) = &*held
            && Some(&**token) != refused
            && renew_at.is_none_or(|time| now < time)
        {
            return Ok(token.clone());
        }
        let token = match (self.source)().await.and_then(|text| token_in(&text)) {
            Ok(token) => token,
            Err(error) => {
                match held.as_ref().filter(|(token, _)| refused.is_none() && expiry(token) > Some(now)) {
                    Some((token, _)) => token.clone(),
                    None => return Err(error.with_may_have_applied(false).during("get a token")),
                }
            }
        };
        let life_left = expiry(&token).map(|time| time.duration_since(now).unwrap_or_default());
        let renew_at = life_left.and_then(|left| {
            now.checked_add((left - (left / 4).min(Duration::from_secs(300))).max(Duration::from_secs(1)))
        });
        Ok(held.insert((token, renew_at)).0.clone())
    }
}

pub(super) fn expiry(token: &str) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(Claims::of(token).expiry()?))
}

fn token_in(text: &str) -> Result<Arc<str>> {
    let assigned = text.lines().find_map(|line| Some(line.split_once("SLURM_JWT=")?.1));
    let token = assigned.unwrap_or(text).trim().trim_matches(['"', '\'']);
    if token.is_empty() || !token.bytes().all(|b| b.is_ascii_graphic()) {
        return Err(Error::new(ErrorKind::Auth, "what was given is not a token")
            .with_hint("give one line, as `scontrol token` prints it"));
    }
    Ok(token.into())
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}
