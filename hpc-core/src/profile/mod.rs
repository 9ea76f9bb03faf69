//! Site profiles: what the SDK cannot find out by asking a cluster. Every key is optional.

mod draft;
mod gpus;
mod limits;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use draft::draft;
pub use gpus::{LeastMemory, SiteCard, SiteGpus, Spelling};
pub use limits::Limits;

pub use crate::container::ContainerRuntime;

use crate::{Error, ErrorKind, Result, format::Format, text};

/// Settings for one site.
///
/// ```
/// use hpc_core::Profile;
///
/// let profile: Profile = "account = \"physics\"\n[limits]\nmax_queued = 100".parse()?;
/// assert_eq!(profile.limits.max_queued, Some(100));
/// assert!("acount = \"physics\"".parse::<Profile>().unwrap_err().to_string().contains("line 1"));
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    format: Format,
    /// The backend that `hpc_sdk::connect` uses: `slurm`, `slurm-rest`, `lsf` or `local`.
    pub scheduler: Option<String>,
    /// The host on which the scheduler's commands are run.
    pub ssh: Option<String>,
    /// The folder that holds the scheduler's commands.
    pub commands: Option<String>,
    /// The address of slurmrestd.
    pub url: Option<String>,
    /// A file that holds the token for slurmrestd.
    pub token_file: Option<PathBuf>,
    /// A command, word by word, that prints the token.
    pub token_command: Vec<String>,
    /// Whether the token is sent as `Authorization: Bearer`, as a proxy in front of slurmrestd may want.
    pub bearer: bool,
    /// The user whom slurmrestd takes the caller for, where the token does not say.
    pub user: Option<String>,
    /// The certificates by which slurmrestd is trusted.
    pub ca_file: Option<PathBuf>,
    /// The cluster's name, for a site whose scheduler does not tell it to users. Keys need one.
    pub cluster: Option<String>,
    /// The queue of jobs that name none.
    pub queue: Option<String>,
    /// The account of jobs that name none.
    pub account: Option<String>,
    /// Options for every job, each with its value, such as `-G physics`.
    pub options: Vec<String>,
    /// Whether a job's memory is also a condition on its hosts, as `select[mem>N]` is, which some LSF sites demand.
    pub select_by_memory: bool,
    /// The only form in which the site takes host memory. Others are converted, and rounded up.
    pub memory_form: Option<MemoryForm>,
    /// What starts containers. By default, Apptainer or Singularity, whichever the node has.
    pub container_runtime: Option<ContainerRuntime>,
    /// Whether a job that can never run is refused before it is sent.
    pub preflight: bool,
    /// Marks this client's jobs, so that they can be listed and cancelled together from any process.
    pub label: Option<String>,
    /// Where a submission's tag goes.
    pub tag: TagPlace,
    /// Whether there is a state folder. Without one there are no receipts, and keys last as long as the client.
    pub keeps_state: bool,
    /// The state folder on this host. By default `$XDG_STATE_HOME/hpc`, else `~/.local/state/hpc`.
    pub state_folder: Option<PathBuf>,
    /// Whether jobs leave receipts.
    pub receipts: bool,
    /// Where on the cluster they leave them. By default, in the state folder there.
    pub receipts_folder: Option<PathBuf>,
    /// Limits on load and on waiting.
    pub limits: Limits,
    /// How the site spells GPUs.
    pub gpus: SiteGpus,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            format: Format,
            scheduler: None,
            ssh: None,
            commands: None,
            url: None,
            token_file: None,
            token_command: Vec::new(),
            bearer: false,
            user: None,
            ca_file: None,
            cluster: None,
            queue: None,
            account: None,
            options: Vec::new(),
            select_by_memory: false,
            memory_form: None,
            container_runtime: None,
            preflight: true,
            gpus: SiteGpus::default(),
            label: None,
            tag: TagPlace::Comment,
            keeps_state: true,
            state_folder: None,
            receipts: true,
            receipts_folder: None,
            limits: Limits::default(),
        }
    }
}

/// What a site counts host memory for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MemoryForm {
    /// Each node.
    PerNode,
    /// Each CPU.
    PerCpu,
    /// Each GPU, in jobs that have one.
    PerGpu,
}

/// Where a submission's [`Tag`](crate::Tag) goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TagPlace {
    /// In Slurm's comment or LSF's job description.
    Comment,
    /// After the job's name, for sites that use the comment themselves.
    Name,
}

impl Profile {
    /// Where the user's own profile is kept: `hpc/profile.toml` in `$XDG_CONFIG_HOME`, or else in `~/.config`.
    pub fn users_path() -> Option<PathBuf> {
        Some(crate::xdg::folder("XDG_CONFIG_HOME", ".config")?.join("profile.toml"))
    }

    const MAX_BYTES: u64 = 1 << 20;

    /// Reads a TOML file of up to 1 MiB.
    pub async fn load(path: impl AsRef<Path>) -> Result<Self> {
        let text = text::read_file(path.as_ref(), Self::MAX_BYTES).await?;
        text.parse().map_err(|error: Error| error.during(format!("read {}", path.as_ref().display())))
    }

    /// Sets the label: up to 64 letters, digits and `_.-`.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Sets the state folder.
    pub fn state_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_folder: Some(folder.into()), ..self }
    }

    pub(crate) fn label_or_default(&self) -> &str {
        self.label.as_deref().unwrap_or("job")
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(label) = self.label.as_deref().filter(|label| !crate::tag::is_label(label)) {
            let error =
                Error::new(ErrorKind::Config, format!("{label:?} cannot be a label")).with_field("label");
            return Err(error.with_hint(crate::tag::LABEL_HINT));
        }
        check_options(&self.options)?;
        self.limits.validate().and(self.gpus.validate())
    }
}

fn check_options<'a>(options: impl IntoIterator<Item = &'a String>) -> Result<()> {
    match options.into_iter().find(|option| !option.starts_with('-') || option.contains(char::is_control)) {
        Some(option) => Err(Error::new(ErrorKind::Config, format!("{option:?} is not an option"))
            .with_field("options")
            .with_hint("write each with its value, such as \"-G physics\"")),
        None => Ok(()),
    }
}

impl std::str::FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text::clean(text);
        let mut profile: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let number = before.matches('\n').count();
            Error::new(ErrorKind::Config, format!("line {}: {}", number + 1, error.message()))
                .with_reply(text.lines().nth(number).unwrap_or_default())
                .with_hint(
                    "a profile is TOML with lower-case keys and plain quotes; `hpc profile` drafts one",
                )
        })?;
        let table: toml::Table = text.parse().unwrap_or_default();
        profile.limits.has_own_poll_interval =
            table.get("limits").is_some_and(|limits| limits.get("poll_interval").is_some());
        profile.validate().map(|()| profile)
    }
}
