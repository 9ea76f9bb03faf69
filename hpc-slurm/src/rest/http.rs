//! Requests, and what every kind of failure means.

use std::time::{Duration, SystemTime};

use hpc_core::{Error, ErrorKind, Result};
use reqwest::{Method, Url, header::HeaderValue, redirect::Policy};
use serde::de::DeserializeOwned;

use super::{SlurmRest, token::expiry};
use crate::{
    failure,
    jwt::Claims,
    wire::{Envelope, Problem},
};

/// Twice the listing of 100,000 jobs.
const MAX_BODY_BYTES: usize = 2 << 30;

#[derive(Debug)]
pub(super) struct Transport {
    client: reqwest::Client,
    base: String,
}

pub(super) struct Reply {
    pub(super) status: u16,
    pub(super) text: String,
    changes_things: bool,
}

pub(super) fn socket_in(url: &str) -> Option<&str> {
    url.strip_prefix("unix://").or_else(|| url.strip_prefix("unix:"))
}

/// A text as it must stand in a URL.
pub(super) fn encoded(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

impl SlurmRest {
    async fn connect(&self) -> Result<Transport> {
        let refuse = |cause: &str, hint: &str| {
            Error::new(ErrorKind::Config, format!("the address of slurmrestd {cause}")).with_hint(hint)
        };
        let socket = socket_in(self.url.trim()).map(std::path::PathBuf::from);
        let url = Url::parse(if socket.is_some() { "http://localhost" } else { self.url.trim() });
        let url = url.ok().filter(|url| {
            matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none()
        });
        let url = url.ok_or_else(|| {
            refuse(
                "is not a URL",
                "write it like http://HOST:6820, https://HOST or unix:/run/slurmrestd.socket",
            )
        })?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(refuse("holds a user or password", "give a token instead"));
        }
        if url.scheme() == "https" && !cfg!(feature = "tls") {
            return Err(refuse("needs TLS", "turn on the `tls` feature of hpc-slurm"));
        }
        let (ca_file, deadline) = (self.ca_file.clone(), self.deadline);
        let is_plain = url.scheme() == "http";
        // Loading the system's certificates reads files.
        let build = move || -> Result<reqwest::Client, Box<dyn std::error::Error + Send + Sync>> {
            // A redirect would carry the token to another host, and so would a proxy on plain HTTP.
            let mut builder = reqwest::Client::builder()
                .redirect(Policy::none())
                .timeout(deadline)
                .connect_timeout(deadline.min(Duration::from_secs(15)) * 9 / 10);
            if is_plain {
                builder = builder.no_proxy();
            }
            if let Some(socket) = socket {
                builder = builder.unix_socket(socket);
            }
            #[cfg(feature = "tls")]
            if let Some(path) = ca_file {
                let pem = std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
                builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
            } else if is_plain {
                builder = builder.tls_certs_only([]);
            }
            #[cfg(not(feature = "tls"))]
            let _ = ca_file;
            Ok(builder.pool_idle_timeout(Duration::from_secs(5)).build()?)
        };
        let client = tokio::task::spawn_blocking(build).await.unwrap_or_else(|error| Err(error.into()));
        let client = client.map_err(|error| {
            Error::new(ErrorKind::Config, causes(&*error))
                .with_hint("check the CA file")
                .during("set up HTTP")
        })?;
        Ok(Transport { client, base: url.as_str().trim_end_matches('/').to_owned() })
    }

    /// One request or, if its token is refused and another can be had, two.
    pub(super) async fn request(&self, method: Method, path: &str, body: Option<String>) -> Result<Reply> {
        let Some(source) = &self.token else { return self.attempt(method, path, body, None).await };
        let token = source.current().await?;
        let reply = self.attempt(method.clone(), path, body.clone(), Some(&token)).await?;
        let has_expired = expiry(&token).is_some_and(|time| time <= SystemTime::now());
        if !reply.may_be_a_refused_token() {
            return Ok(reply);
        }
        match source.other_than(Some(&token)).await? {
            // Only what cannot have been done is sent again.
            fresh
                if fresh != token
                    && (!reply.changes_things
                        || has_expired
                        || reply.failure().kind() == ErrorKind::Auth) =>
            {
                self.attempt(method, path, body, Some(&fresh)).await
            }
            _ if has_expired => Err(Error::new(ErrorKind::Auth, "the token has expired")
                .with_hint("get a new one with `scontrol token`; `Token::from_command` does so by itself")),
            _ => Ok(reply),
        }
    }

    async fn attempt(
        &self,
        method: Method,
        path: &str,
        body: Option<String>,
        token: Option<&str>,
    ) -> Result<Reply> {
        let transport = self.learnt.transport.get_or_try_init(|| self.connect()).await?;
        let changes_things = method != Method::GET;
        let mut request = transport
            .client
            .request(method, format!("{}{path}", transport.base))
            .header("Accept", "application/json");
        let (header, scheme) =
            if self.is_bearer { ("Authorization", "Bearer ") } else { ("X-SLURM-USER-TOKEN", "") };
        if let Some(mut value) =
            token.and_then(|token| HeaderValue::from_str(&format!("{scheme}{token}")).ok())
        {
            value.set_sensitive(true);
            request = request.header(header, value);
        }
        if let Some(user) = self.user.clone().or_else(|| Claims::of(token?).user()) {
            request = request.header("X-SLURM-USER-NAME", user);
        }
        if let Some(body) = body {
            request = request.header("Content-Type", "application/json").body(body);
        }
        let broken = |error| self.transport_failure(error, changes_things);
        let mut response = request.send().await.map_err(broken)?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MAX_BODY_BYTES {
                return Err(Error::protocol("slurmrestd's reply is over 2 GiB", "")
                    .with_may_have_applied(changes_things));
            }
        }
        // One job with a name that is not UTF-8 spoils the whole reply. A proxy's page may quote the request.
        let text = String::from_utf8_lossy(&bytes);
        let text = token
            .filter(|token| text.contains(token))
            .map_or_else(|| text.to_string(), |token| text.replace(token, "<token>"));
        Ok(Reply { status: response.status().as_u16(), text, changes_things })
    }

    fn transport_failure(&self, error: reqwest::Error, changes_things: bool) -> Error {
        let (is_connect, is_timeout, is_builder) =
            (error.is_connect(), error.is_timeout(), error.is_builder());
        let words = causes(&error.without_url());
        let (kind, cause, hint) = if is_builder {
            (ErrorKind::Config, "cannot be sent this request", "check the user's name")
        } else if is_connect && words.contains("certificate") {
            (
                ErrorKind::Config,
                "has a certificate that is not trusted",
                "give the site's CA with `ca_file`, and use the name in the certificate",
            )
        } else if is_connect {
            (ErrorKind::Unavailable, "cannot be reached", "check the address, and that slurmrestd runs")
        } else if is_timeout {
            (ErrorKind::Timeout, "gave no answer in time", "it may be busy; try later")
        } else {
            (ErrorKind::Unavailable, "cut its reply off", "it may have been restarted; try again")
        };
        let error = Error::new(kind, format!("slurmrestd at {} {cause}", self.url))
            .with_reply(&words)
            .with_hint(hint);
        error.with_may_have_applied(changes_things && !is_connect && !is_builder)
    }
}

/// Asked for no job, or for one that is not there.
const NOTHING_FOUND: [u64; 2] = [2017, 9003];

impl Reply {
    pub(super) fn envelope(&self) -> Option<Envelope> {
        serde_json::from_str(&self.text).ok()
    }

    pub(super) fn is_unknown_path(&self) -> bool {
        self.status == 404
            && self
                .envelope()
                .is_none_or(|envelope| envelope.errors.iter().all(|problem| problem.code() != Some(2017)))
    }

    /// Before 24.05, a bad token looks like any other fault.
    fn may_be_a_refused_token(&self) -> bool {
        matches!(self.status, 401 | 403 | 511)
            || (self.status == 500
                && ["Unspecified error", "uthentication", "connect to database"]
                    .iter()
                    .any(|words| self.text.contains(words)))
    }

    /// The words of Slurm's errors in it.
    pub(super) fn complaints(&self) -> String {
        let problems = self.envelope().map(|envelope| envelope.errors).unwrap_or_default();
        problems.iter().map(Problem::words).collect::<Vec<_>>().join("\n")
    }

    pub(super) fn finds_nothing(&self) -> bool {
        let is_nothing = |problem: &Problem| problem.code().is_some_and(|code| NOTHING_FOUND.contains(&code));
        self.text.len() < 10_000
            && self.envelope().is_some_and(|envelope| envelope.errors.iter().any(is_nothing))
    }

    /// The envelope of a reply that tells of no failure, whatever its status says.
    pub(super) fn checked(&self) -> Result<Envelope> {
        self.envelope()
            .filter(|envelope| self.status == 200 && envelope.errors.is_empty())
            .ok_or_else(|| self.failure())
    }

    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T> {
        // Errors come first or last, so a large reply that has none is parsed only once.
        if self.status != 200
            || self.text.contains("\"error_number\"")
            || self.text.contains("\"error_code\"")
        {
            self.checked()?;
        }
        serde_json::from_str(&self.text).map_err(|error| match self.envelope() {
            Some(envelope) if envelope.errors.is_empty() => {
                Error::protocol(format!("slurmrestd's reply has an unknown shape: {error}"), "")
            }
            _ => self.failure(),
        })
    }

    pub(super) fn failure(&self) -> Error {
        let problems = self.envelope().map(|envelope| envelope.errors).unwrap_or_default();
        let words = self.complaints();
        let error = match self.status {
            _ if !problems.is_empty() => {
                failure::recognise(&words).unwrap_or_else(|| self.unspecific(&problems).with_reply(&words))
            }
            status => self.not_from_slurm(status).with_reply(&self.text),
        };
        let may_have_applied = self.changes_things && error.may_have_applied();
        error.with_may_have_applied(may_have_applied)
    }

    fn unspecific(&self, problems: &[Problem]) -> Error {
        match self.status {
            401 | 403 | 511 => Error::new(ErrorKind::Auth, "slurmrestd does not accept the token").with_hint("get a new one with `scontrol token`"),
            500 if problems.iter().all(|problem| problem.code().is_none()) => {
                Error::new(ErrorKind::Unavailable, "slurmrestd failed and does not say why; before 23.02 that is a bad token, or a controller that is away")
                    .with_hint("get a new token with `scontrol token`, and check `scontrol ping`")
                    .with_may_have_applied(true)
            }
            502..=504 => Error::new(ErrorKind::Unavailable, "slurmrestd cannot reach Slurm").with_may_have_applied(true),
            _ => Error::new(ErrorKind::Rejected, "Slurm refused"),
        }
    }

    fn not_from_slurm(&self, status: u16) -> Error {
        let error = |kind, cause: &str, hint: &str| {
            Error::new(kind, format!("{cause} (HTTP {status})")).with_hint(hint)
        };
        let is_page = self.text.trim_start().starts_with('<');
        match status {
            401 | 403 | 407 | 511 => error(
                ErrorKind::Auth,
                "the server does not accept the credentials",
                "give a token from `scontrol token`; if the site has a proxy, it may want `bearer`",
            ),
            _ if self.text.starts_with("Authentication") => {
                error(ErrorKind::Auth, "slurmrestd wants a token", "give one from `scontrol token`")
            }
            300..=399 => error(
                ErrorKind::Config,
                "the server redirects, and a token is never sent on",
                "use the address that it redirects to",
            ),
            429 => error(ErrorKind::Unavailable, "the server asks for fewer requests", "try later"),
            // A proxy may have passed the request on before it gave up.
            408 => error(ErrorKind::Timeout, "the server gave up on the request", "try later")
                .with_may_have_applied(true),
            400..=499 => error(
                ErrorKind::Rejected,
                "the server refused the request",
                "check the address, and any proxy's limits",
            ),
            _ if is_page => error(
                if status >= 502 { ErrorKind::Unavailable } else { ErrorKind::Protocol },
                "a web page came in place of slurmrestd's reply",
                "check the address, and any proxy in between",
            )
            .with_may_have_applied(true),
            _ => error(
                if status >= 502 { ErrorKind::Unavailable } else { ErrorKind::Protocol },
                "the reply is not slurmrestd's, or is incomplete",
                "check the address, and any proxy in between",
            )
            .with_may_have_applied(true),
        }
    }
}
