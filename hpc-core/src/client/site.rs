//! What is learnt about a cluster once, and preparing a spec for it.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::OnceCell, time::Instant};

use super::{Client, calls::briefly};
use crate::{
    Capabilities, Error, Family, JobSpec, Presence, Result, Submission, Tag,
    files::Files,
    lock,
    runner::{Command, CommandRunner, LocalRunner, Output},
    state::{self, journal::Journal, receipt::Receipts},
    submission::expand_home,
};

/// Asking a remote host costs as much as a submission, so a folder that was seen counts as there for this long.
const FOLDER_STAYS_FOR: Duration = Duration::from_secs(10);

pub(super) struct Site {
    pub(super) capabilities: Capabilities,
    pub(super) cluster: Arc<str>,
    pub(super) files: Files,
    pub(super) journal: Journal,
    pub(super) receipts: Option<Receipts>,
    /// Whether this run's folder of receipts could be made.
    takes_receipts: OnceCell<bool>,
    remote_home: Option<PathBuf>,
    last_folder_seen: Mutex<Option<(PathBuf, Instant)>>,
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

    pub(super) fn remote_home(&self) -> Option<&Path> {
        self.remote_home.as_deref()
    }

    /// The directory that relative paths start from.
    pub(super) fn caller_dir(&self) -> Result<PathBuf> {
        match &self.remote_home {
            Some(home) => Ok(home.clone()),
            None => std::env::current_dir()
                .map_err(|error| Error::io("find the current directory", &error).with_hint("set `workdir`")),
        }
    }

    /// The absolute directory in which a job runs.
    pub(super) fn workdir(&self, spec: &JobSpec) -> Result<PathBuf> {
        match spec.workdir.as_deref().map(|path| expand_home(path, self.remote_home())) {
            Some(workdir) if workdir.is_absolute() => Ok(workdir),
            Some(workdir) => Ok(self.caller_dir()?.join(workdir)),
            None => self.caller_dir(),
        }
    }

    pub(super) async fn presence_of(&self, folder: &Path) -> Presence {
        let was_just_seen = lock(&self.last_folder_seen)
            .as_ref()
            .is_some_and(|(last, seen)| last == folder && seen.elapsed() < FOLDER_STAYS_FOR);
        if was_just_seen || self.remote_home() == Some(folder) {
            return Presence::Present;
        }
        match self.files.is_folder(folder).await {
            Ok(true) => {
                if self.files.is_remote() {
                    *lock(&self.last_folder_seen) = Some((folder.to_owned(), Instant::now()));
                }
                Presence::Present
            }
            Ok(false) if self.capabilities.shares_files => Presence::Missing,
            _ => Presence::Unknown,
        }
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
            last_folder_seen: Mutex::default(),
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
        submission.receipt = receipts.map(|receipts| receipts.job_paths(tag));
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
