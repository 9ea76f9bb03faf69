//! A job's container, in the terms of its nodes.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Launcher, Profile, Result, Rules, Submission, submission::expand_home};

/// Images that Apptainer reads through a transport, with no `//` after its name.
const ARCHIVE_PREFIXES: [&str; 4] = ["docker-archive:", "docker-daemon:", "oci:", "oci-archive:"];

/// What starts containers at a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum ContainerRuntime {
    /// The `apptainer` command.
    Apptainer,
    /// The `singularity` command.
    Singularity,
    /// NVIDIA's plugin for `srun`.
    Pyxis,
}

/// A [`Submission`]'s container.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Container {
    /// The runtime that the profile names. Otherwise the node's Apptainer or Singularity is used.
    pub runtime: Option<ContainerRuntime>,
    /// An absolute path, or else a name for the runtime to fetch.
    pub image: String,
    /// The mounts, with absolute paths.
    pub mounts: Vec<ResolvedMount>,
}

/// A [`Mount`](crate::Mount) with both paths absolute.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResolvedMount {
    /// Its path on the node.
    pub source: String,
    /// Its path in the container.
    pub target: String,
    /// Whether the job is kept from writing to it.
    pub is_read_only: bool,
}

impl Submission {
    /// The container that the job runs in.
    pub fn container(&self) -> Option<Container> {
        let absolute = |path: &Path| {
            let path = Path::new(self.workdir()).join(expand_home(path, self.remote_home.as_deref()));
            std::path::absolute(&path).unwrap_or(path).display().to_string()
        };
        let image = self.spec.container.as_deref()?;
        let is_path = if self.launcher_starts_container() {
            image.starts_with(['/', '.', '~']) || image.ends_with(".sqsh")
        } else {
            !image.contains("://") && !ARCHIVE_PREFIXES.iter().any(|prefix| image.starts_with(prefix))
        };
        let mounts = self.spec.mounts.iter().map(|mount| ResolvedMount {
            source: absolute(&mount.source),
            target: absolute(mount.target.as_ref().unwrap_or(&mount.source)),
            is_read_only: mount.is_read_only,
        });
        Some(Container {
            runtime: self.container_runtime,
            image: if is_path { absolute(image.as_ref()) } else { image.to_owned() },
            mounts: mounts.collect(),
        })
    }

    pub(crate) fn launcher_starts_container(&self) -> bool {
        self.container_runtime == Some(ContainerRuntime::Pyxis)
    }

    pub(crate) fn choose_container_runtime(&mut self, profile: &Profile, rules: &Rules) -> Result<()> {
        if self.spec.container.is_none() || !rules.takes_site_options {
            return Ok(());
        }
        self.container_runtime = profile.container_runtime;
        if !self.launcher_starts_container() {
            return Ok(());
        }
        if !rules.launcher_starts_containers {
            return Err(Error::unsupported(
                "container",
                format!("the profile names Pyxis, which {} lacks", rules.family),
            )
            .with_hint("remove `container_runtime` from the profile"));
        }
        if self.spec.launcher.as_ref().is_some_and(|launcher| *launcher != Launcher::Srun) {
            return Err(Error::unsupported(
                "launcher",
                "only the scheduler's own launcher starts a container with Pyxis",
            )
            .with_hint("use that one, or make this launcher the program"));
        }
        Ok(())
    }
}
