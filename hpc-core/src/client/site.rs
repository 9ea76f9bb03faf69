//! What is learnt about a cluster once, and preparing a spec for it.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf, sync::Arc};

use tokio::sync::OnceCell;

use super::{Client, calls::briefly};
use crate::{
    Capabilities, Error, Family, JobSpec, Result, Submission, Tag,
    files::Files,
    runner::{Command, CommandRunner, LocalRunner, Output},
    state::{self, journal::Journal, receipt::Receipts},
};

pub(super) struct Site {
    pub(super) capabilities: Capabilities,
    pub(super) cluster: Arc<str>,
    pub(super) files: Files,
    pub(super) journal: Journal,
    pub(super) receipts: Option<Receipts>,
    /// Whether this run's folder of receipts could be made.
    takes_receipts: OnceCell<bool>,
    remote_home: Option<PathBuf>,
}

impl Site {
    pub(super) async fn open_receipts(&self, run: &str) {
        let Some(receipts) = &self.receipts else { return };
        let create = || async {
            receipts
                .create(run)
                .await
                .inspect_err(|error| tracing::warn!(%error, "jobs will leave no receipts"))
                .is_ok()
        };
        self.takes_receipts.get_or_init(create).await;
    }

    /// The absolute directory in which a job runs.
    pub(super) fn workdir(&self, spec: &JobSpec) -> Result<PathBuf> {
        let base = match (&spec.workdir, &self.remote_home) {
            (Some(workdir), _) if workdir.is_absolute() => return Ok(workdir.clone()),
            (_, Some(home)) => home.clone(),
            (_, None) => std::env::current_dir().map_err(|error| {
                Error::io("find the current directory", &error).with_hint("set `workdir`")
            })?,
        };
        Ok(spec.workdir.iter().fold(base, |base, workdir| base.join(workdir)))
    }

    /// The receipts that can be watched from this host.
    pub(super) fn local_receipts(&self) -> Option<&Receipts> {
        self.receipts
            .as_ref()
            .filter(|_| !self.files.is_remote() && self.takes_receipts.get() != Some(&false))
    }
}

impl Client {
    pub(super) async fn site(&self) -> Result<&Site> {
        self.0.site.get_or_try_init(|| Box::pin(self.learn_site())).await
    }

    /// What the cluster is and what it can do. It is asked once.
    pub async fn capabilities(&self) -> Result<&Capabilities> {
        Ok(&self.site().await?.capabilities)
    }

    async fn learn_site(&self) -> Result<Site> {
        let profile = self.profile();
        profile.validate()?;
        let capabilities = briefly(|| self.0.calls.capabilities()).await?;
        let files = Files(capabilities.remote.clone());

        const HOMES: &str =
            r#"printf '%s\0' "$HOME" "${XDG_STATE_HOME:-$HOME/.local/state}/hpc" "$(id -un)""#;
        let homes = briefly(|| files.remote(HOMES, &[], String::new())).await?.unwrap_or_default();
        let mut homes = homes
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(|path| PathBuf::from(OsStr::from_bytes(path)));
        let (remote_home, remote_state) = (homes.next(), homes.next());

        // Local jobs die with this process, and a test's fake must not leave anything in the user's home.
        let state = match capabilities.family {
            Family::Local => None,
            Family::Other => profile.state_folder.clone(),
            Family::Slurm | Family::Lsf => profile.state_folder.clone().or_else(state::default_folder),
        };
        let state = state.filter(|_| profile.keeps_state).and_then(|folder| std::path::absolute(folder).ok());
        let receipts =
            profile.receipts_folder.clone().or_else(|| Some(remote_state.or(state.clone())?.join("runs")));
        let receipts = receipts.filter(|folder| {
            profile.receipts && profile.keeps_state && folder.is_absolute() && folder.to_str().is_some()
        });
        let user = match capabilities.user.clone().or(homes.next().map(|name| name.display().to_string())) {
            Some(user) => user,
            None => local_user(capabilities.family).await,
        };
        Ok(Site {
            cluster: capabilities.cluster.as_str().into(),
            journal: Journal::new(state.as_deref(), &capabilities.cluster, &user),
            receipts: receipts.map(|folder| Receipts { files: files.clone(), folder }),
            takes_receipts: OnceCell::new(),
            capabilities,
            files,
            remote_home,
        })
    }

    pub(super) fn array_limit(&self, site: &Site) -> usize {
        self.0
            .throttle
            .array_limit()
            .min(site.capabilities.max_array_tasks.map_or(usize::MAX, |limit| limit as usize))
    }

    pub(super) fn mark(&self, submission: &mut Submission, tag: &Tag, site: &Site) {
        submission.tag(tag, self.profile().tag);
        let receipts = site.receipts.as_ref().filter(|_| site.takes_receipts.get() != Some(&false));
        submission.receipt = receipts.map(|receipts| receipts.prefix(tag));
    }
}

/// By name, as a token gives it, so that keys are the same however the cluster is reached.
async fn local_user(family: Family) -> String {
    let id = match family {
        Family::Slurm | Family::Lsf => LocalRunner.run(&Command::new("id", ["-un"])).await.ok(),
        Family::Local | Family::Other => None,
    };
    id.filter(Output::is_success)
        .map_or_else(|| rustix::process::geteuid().as_raw().to_string(), |id| id.text().trim().to_owned())
}
