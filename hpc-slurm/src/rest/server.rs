//! Which slurmrestd this is, and what that release gets wrong. docs/backends.md has the table.

use hpc_core::{Error, ErrorKind, Result};
use reqwest::Method;

use super::SlurmRest;
use crate::wire::Pings;

/// The API versions that are served, as the N of v0.0.N.
pub(super) const VERSIONS: std::ops::RangeInclusive<u8> = 38..=45;

#[derive(Debug, Default)]
pub(super) struct Server {
    pub(super) version: u8,
    /// Such as `23.11.4`. Empty if the server does not say.
    pub(super) release: String,
    pub(super) cluster: String,
    pub(super) controller: Option<String>,
    /// Whom it says it serves. Behind a token that is `root`, whoever calls.
    pub(super) user: String,
}

impl Server {
    /// Such as `23.11`. If the server does not say, the release that brought its API version.
    fn series(&self) -> &str {
        self.release.get(..5).unwrap_or(match self.version {
            38 => "22.05",
            39 => "23.02",
            40 => "23.11",
            41 => "24.05",
            _ => "24.11",
        })
    }

    /// Whether `DELETE job/41_3` acts on every task of array 41.
    pub(super) fn drops_task_index(&self) -> bool {
        self.version > 38 && self.series() < "24.11"
    }

    /// Whether a query of history works with a flag in it. On 23.11, it then finds nothing.
    pub(super) fn takes_history_flags(&self) -> bool {
        self.version >= 40 && self.series() >= "24.05"
    }

    /// Whether it reads each value of a repeated parameter, and not only the last.
    pub(super) fn takes_lists(&self) -> bool {
        let patch = self.release.get(6..).and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
        self.series() > "23.11" || (self.series() == "23.11" && patch >= Some(5))
    }

    /// Whether the daemon aborts when it is sent this option of sbatch, or cannot read it.
    pub(super) fn cannot_parse(&self, option: &str) -> bool {
        match option {
            "--nice" => self.version == 39 || self.series() == "23.02",
            "--distribution" => {
                self.cannot_parse("--nice") || (self.version == 40 && self.series() == "23.11")
            }
            _ => false,
        }
    }

    /// Whether it may serve v0.0.38 as well as the version in use.
    fn may_serve_38(&self) -> bool {
        self.series() < "24.05"
    }
}

impl SlurmRest {
    pub(super) async fn server(&self) -> Result<&Server> {
        self.learnt.server.get_or_try_init(|| self.discover()).await
    }

    /// Whether v0.0.38 can be used, which alone can name any single task of an array in every kind of request.
    pub(super) async fn serves_38(&self) -> Result<bool> {
        let server = self.server().await?;
        if server.version == 38 || self.version.is_some() || !server.may_serve_38() {
            return Ok(server.version == 38);
        }
        let ask = async || Ok(!self.call_in(38, Method::GET, "ping", None).await?.is_unknown_path());
        self.learnt.serves_38.get_or_try_init(ask).await.copied()
    }

    async fn discover(&self) -> Result<Server> {
        let versions = VERSIONS.rev().filter(|version| self.version.is_none_or(|wanted| wanted == *version));
        let mut last = String::new();
        for version in versions {
            let reply = self.call_in(version, Method::GET, "ping", None).await?;
            if reply.is_unknown_path() {
                last = reply.text;
                continue;
            }
            let meta = reply.checked()?.meta;
            let pings = reply.read::<Pings>().unwrap_or_default().pings;
            return Ok(Server {
                controller: pings.first().and_then(|primary| crate::values::owned(&primary.hostname)),
                version,
                release: meta.slurm.release.0,
                cluster: meta.slurm.cluster.0,
                user: meta.client.user.0,
            });
        }
        let wanted = self
            .version
            .map_or_else(|| "any API version from v0.0.38 to v0.0.45".into(), |n| format!("API v0.0.{n}"));
        Err(Error::new(ErrorKind::Config, format!("{} does not serve {wanted}", self.url))
            .with_reply(&last)
            .with_hint("give the server's address alone, with no /slurm path; this release speaks v0.0.38 to v0.0.45"))
    }
}
