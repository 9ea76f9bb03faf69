//! What is learnt about a cluster once: what it can do, and where its files are.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use super::{Cluster, retry::briefly};
use crate::{
    Capabilities, Error, JobId, JobSpec, Presence, Result, Rules, StateKeeping,
    files::Files,
    id::Place,
    lock,
    origin::ClusterIdentity,
    state::{self, receipt::Receipts},
    submission::expand_home,
};

/// Asking a remote host costs as much as a submission, so a folder that was seen counts as there for this long.
const FOLDER_STAYS_FOR: Duration = Duration::from_secs(10);

pub(in crate::client) struct Site {
    pub(in crate::client) capabilities: Capabilities,
    pub(in crate::client) identity: Arc<ClusterIdentity>,
    pub(in crate::client) files: Files,
    pub(in crate::client) receipts: Option<Receipts>,
    pub(super) state_folder: Option<PathBuf>,
    pub(super) remote_user: Option<String>,
    remote_home: Option<PathBuf>,
    /// Set where the cluster has its own spelling of ids.
    place: Option<Arc<Place>>,
    last_folder_seen: Mutex<Option<(PathBuf, Instant)>>,
}

impl Site {
    pub(super) async fn learn(cluster: &Cluster) -> Result<Self> {
        let profile = cluster.profile();
        profile.validate()?;
        let mut capabilities = briefly(|| cluster.capabilities()).await?;
        if let Some(name) = &profile.cluster
            && (!capabilities.is_name_known || capabilities.is_named_by_route)
        {
            (capabilities.cluster, capabilities.is_name_known) = (name.clone(), true);
        }
        let files = Files::of(&capabilities);

        const HOMES: &str =
            r#"printf '%s\0' "$HOME" "${XDG_STATE_HOME:-$HOME/.local/state}/hpc" "$(id -un)""#;
        let homes = briefly(|| files.remote(HOMES, &[], String::new())).await?.unwrap_or_default();
        let mut homes = homes
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(|path| PathBuf::from(OsStr::from_bytes(path)));
        let (remote_home, remote_state, remote_user) = (homes.next(), homes.next(), homes.next());

        let state = match capabilities.rules.state {
            _ if !profile.keeps_state => None,
            StateKeeping::Never => None,
            StateKeeping::InNamedFolder => profile.state_folder.clone(),
            StateKeeping::Always => profile.state_folder.clone().or_else(state::default_folder),
        };
        let state_folder = state.and_then(|folder| std::path::absolute(folder).ok());
        let receipts = profile
            .receipts_folder
            .clone()
            .or_else(|| Some(remote_state.or(state_folder.clone())?.join("runs")));
        let receipts = receipts.filter(|folder| {
            let are_written = profile.receipts && profile.keeps_state && !capabilities.rules.passes_specs_on;
            are_written && folder.is_absolute() && folder.to_str().is_some()
        });
        let identity =
            ClusterIdentity { name: capabilities.cluster.clone(), address: capabilities.address.clone() };
        Ok(Self {
            identity: Arc::new(identity),
            receipts: receipts.map(|folder| Receipts { files: files.clone(), folder }),
            remote_user: remote_user.map(|name| name.display().to_string()),
            last_folder_seen: Mutex::default(),
            place: capabilities.id_spelling.clone().map(Place::spelt),
            capabilities,
            files,
            state_folder,
            remote_home,
        })
    }

    pub(in crate::client) fn rules(&self) -> &Rules {
        &self.capabilities.rules
    }

    /// Has an id shown as this cluster writes it.
    pub(in crate::client) fn spell(&self, id: &mut JobId) {
        if let Some(place) = &self.place {
            id.spell_as_in(place);
        }
    }

    pub(in crate::client) fn remote_home(&self) -> Option<&Path> {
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
    pub(in crate::client) fn workdir(&self, spec: &JobSpec) -> Result<PathBuf> {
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
    pub(in crate::client) fn local_receipts(&self) -> Option<&Receipts> {
        self.receipts.as_ref().filter(|_| !self.files.is_remote())
    }

    /// Whether the scheduler is in this process, and tells of each change.
    pub(in crate::client) fn is_in_process(&self) -> bool {
        self.capabilities.changes.is_some()
    }
}
