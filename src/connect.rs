//! Choosing a backend at run time.

use std::{env, ops::Deref, str::FromStr, sync::Arc};

use hpc_core::{
    Client, Error, ErrorKind, Family, JobSpec, Local, LocalGpu, Profile, Result, Scheduler,
    diagnosis::{Finding, Severity},
    runner::{Command, CommandRunner, Ssh},
};
use hpc_lsf::Lsf;
use hpc_slurm::{Slurm, SlurmRest, Token};
use strum::VariantArray;

use crate::history_only::HistoryOnly;

/// A way of running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Backend {
    /// Slurm's commands.
    Slurm,
    /// slurmrestd.
    SlurmRest,
    /// LSF's commands.
    Lsf,
    /// Child processes of this one.
    Local,
}

impl Backend {
    /// The kind of scheduler behind it.
    pub fn family(self) -> Family {
        match self {
            Self::Slurm | Self::SlurmRest => Family::Slurm,
            Self::Lsf => Family::Lsf,
            Self::Local => Family::Local,
        }
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::VARIANTS
            .iter()
            .copied()
            .find(|backend| backend.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                Error::new(ErrorKind::Config, format!("there is no scheduler {text:?}"))
                    .with_hint("use slurm, slurm-rest, lsf or local")
            })
    }
}

/// A [`Client`], with the backend that was picked for it and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The client, which a connection also dereferences to.
    pub client: Client,
    /// The backend.
    pub backend: Backend,
    /// Why it was picked, such as `sbatch is on PATH`.
    pub reason: String,
    /// Whether jobs run on this machine only because no scheduler was found. Users should be told.
    pub is_fallback: bool,
    /// Whether the GPUs are those of [`Connect::pretend_gpus`]. Users should be told.
    pub has_pretend_gpus: bool,
}

impl Connection {
    /// The findings of [`Client::doctor`], with the choice of backend and a look at this host's GPUs.
    pub async fn doctor(&self, spec: Option<&JobSpec>) -> Vec<Finding> {
        let mut findings = vec![
            Finding::new(Severity::Ok, format!("the backend is {}", self.backend)).evidence(&self.reason),
        ];
        findings.extend(self.client.doctor(spec).await);
        let mut here = hpc_gpu::Host::new().doctor().await;
        // A login node needs no GPU of its own.
        if self.backend != Backend::Local && hpc_gpu::Allocation::current().is_none() {
            (here.severity, here.cause) = (here.severity.min(Severity::Note), None);
        }
        findings.push(here);
        findings
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Picks a backend, and checks that it answers. The first of these decides:
///
/// 1. `HPC_SCHEDULER`.
/// 2. The profile in `HPC_PROFILE`, or else `~/.config/hpc/profile.toml`.
/// 3. `sbatch` or `bsub` on `PATH`.
/// 4. `SLURMRESTD_URL` and `SLURM_JWT`, both set.
/// 5. This machine.
///
/// A scheduler that is found but fails is an error. It is never replaced by this machine.
pub async fn connect() -> Result<Connection> {
    let connection = Connect::new().open().await?;
    let action = format!("use {}, although {}", connection.backend, connection.reason);
    connection.capabilities().await.map_err(|error| error.during(action))?;
    Ok(connection)
}

/// [`connect`], with choices made by the program. They outrank the environment.
///
/// ```
/// use hpc_sdk::{Backend, Connect};
///
/// # #[tokio::main] async fn main() -> hpc_sdk::Result<()> {
/// let connection = Connect::new().backend(Backend::Local).label("sweep-7").open().await?;
/// assert_eq!((connection.backend, connection.label()), (Backend::Local, "sweep-7"));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Connect {
    backend: Option<Backend>,
    ssh: Option<String>,
    profile: Option<Profile>,
    label: Option<String>,
    pretend: Option<(String, u8)>,
    is_history_only: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Connect {
    /// No choices yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this backend.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Runs the scheduler's commands on this host.
    pub fn ssh(self, host: impl Into<String>) -> Self {
        Self { ssh: Some(host.into()), ..self }
    }

    /// Uses this profile, and not the user's.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Marks the jobs with this label.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// If jobs run on this machine and it has no GPU, declares some that do not exist.
    pub fn pretend_gpus(self, card: impl Into<String>, count: u8) -> Self {
        Self { pretend: Some((card.into(), count)), ..self }
    }

    /// Reads jobs from accounting alone, for when the scheduler's controller is away.
    ///
    /// Jobs that have ended can be found, with their logs and usage. The others' state is unknown, and nothing can be
    /// submitted or controlled.
    pub fn history_only(self) -> Self {
        Self { is_history_only: true, ..self }
    }

    /// The user's profile: the file in `HPC_PROFILE`, else `hpc/profile.toml` in the configuration folder, else
    /// the defaults.
    pub async fn users_profile() -> Result<Profile> {
        match (variable("HPC_PROFILE"), Profile::users_path()) {
            (Some(path), _) => Profile::load(path).await,
            (None, Some(path)) if tokio::fs::try_exists(&path).await.unwrap_or(false) => {
                Profile::load(path).await
            }
            _ => Ok(Profile::default()),
        }
    }

    /// Picks the backend, without calling the scheduler.
    pub async fn open(self) -> Result<Connection> {
        let mut profile = match self.profile.clone() {
            Some(profile) => profile,
            None => Self::users_profile().await?,
        };
        profile.label = self.label.clone().or(profile.label);
        let ssh = self.ssh.clone().or(profile.ssh.clone()).map(Ssh::new);
        let found = self.choose(&profile, ssh.as_ref()).await?;
        let is_fallback = found.is_none();
        let (backend, reason) = found.unwrap_or((Backend::Local, "no scheduler was found".into()));
        if self.ssh.is_some() && matches!(backend, Backend::Local | Backend::SlurmRest) {
            return Err(Error::new(ErrorKind::Config, format!("{backend} cannot be used over SSH"))
                .with_hint("choose slurm or lsf, or leave SSH out"));
        }
        if is_fallback {
            tracing::warn!("no scheduler was found, so jobs run on this machine");
        }
        let mut has_pretend_gpus = false;
        let mut scheduler: Arc<dyn Scheduler> = match backend {
            Backend::Slurm => {
                let slurm =
                    if self.is_history_only { Slurm::new().without_controller() } else { Slurm::new() };
                Arc::new(
                    ssh.into_iter()
                        .fold(profile.commands.iter().fold(slurm, Slurm::commands_in), Slurm::runner),
                )
            }
            Backend::SlurmRest => Arc::new(rest(&profile)?),
            Backend::Lsf => Arc::new(
                ssh.into_iter().fold(profile.commands.iter().fold(Lsf::new(), Lsf::commands_in), Lsf::runner),
            ),
            Backend::Local => Arc::new(match (hpc_gpu::Host::new().visible().await, &self.pretend) {
                (Ok(devices), _) if !devices.is_empty() => {
                    Local::new().gpus(devices.iter().map(LocalGpu::from))
                }
                (_, Some((card, count))) => {
                    has_pretend_gpus = true;
                    Local::new().pretend_gpus(card, *count)
                }
                (Ok(_), None) => Local::new(),
                (Err(error), None) => Local::new().without_gpus_because(error),
            }),
        };
        if self.is_history_only {
            scheduler = Arc::new(HistoryOnly(scheduler));
        }
        Ok(Connection {
            client: Client::shared(scheduler, profile),
            backend,
            reason,
            is_fallback,
            has_pretend_gpus,
        })
    }

    async fn choose(&self, profile: &Profile, ssh: Option<&Ssh>) -> Result<Option<(Backend, String)>> {
        let stated = [
            (self.backend.map(|backend| backend.to_string()), "it was asked for"),
            (variable("HPC_SCHEDULER"), "HPC_SCHEDULER says so"),
            (profile.scheduler.clone(), "the profile says so"),
            (
                profile.url.as_ref().filter(|_| ssh.is_none()).map(|_| "slurm-rest".into()),
                "the profile has its address",
            ),
        ];
        if let Some((name, reason)) = stated.into_iter().find_map(|(name, reason)| Some((name?, reason))) {
            return Ok(Some((name.parse()?, reason.into())));
        }
        let place = ssh
            .map(|ssh| format!("on {}", ssh.host()))
            .or(profile.commands.as_ref().map(|folder| format!("in {folder}")));
        for (backend, program) in [(Backend::Slurm, "sbatch"), (Backend::Lsf, "bsub")] {
            if is_installed(program, profile.commands.as_deref(), ssh).await? {
                return Ok(Some((
                    backend,
                    format!("{program} is {}", place.as_deref().unwrap_or("on PATH")),
                )));
            }
        }
        if let Some(place) = place {
            return Err(Error::new(ErrorKind::Config, format!("neither sbatch nor bsub is {place}"))
                .with_hint("put them on the login shell's PATH, or set `commands` in the profile"));
        }
        Ok(variable("SLURMRESTD_URL")
            .and(variable("SLURM_JWT"))
            .map(|_| (Backend::SlurmRest, "SLURMRESTD_URL and SLURM_JWT are set".into())))
    }
}

async fn is_installed(program: &str, folder: Option<&str>, ssh: Option<&Ssh>) -> Result<bool> {
    let path = folder.map_or_else(|| program.to_owned(), |folder| format!("{folder}/{program}"));
    if let Some(ssh) = ssh {
        return Ok(ssh
            .run(&Command::new("sh", ["-c", r#"command -v "$0" || exit 1"#, &path]))
            .await?
            .is_success());
    }
    let is_there = move || which::which(path).is_ok();
    tokio::task::spawn_blocking(is_there).await.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
}

fn rest(profile: &Profile) -> Result<SlurmRest> {
    let from_command =
        profile.token_command.split_first().map(|(program, args)| Token::from_command(program, args));
    let token = from_command.or(profile.token_file.as_ref().map(Token::from_file));
    let slurm = match (profile.url.clone().or_else(|| variable("SLURMRESTD_URL")), token) {
        (Some(url), Some(token)) => SlurmRest::new(url).token(token),
        (Some(url), None) if profile.url.is_some() => {
            variable("SLURM_JWT").map(Token::new).into_iter().fold(SlurmRest::new(url), SlurmRest::token)
        }
        _ => SlurmRest::from_env()?,
    };
    let slurm = profile.user.iter().fold(slurm, SlurmRest::user).bearer(profile.bearer);
    match &profile.ca_file {
        None => Ok(slurm),
        #[cfg(feature = "tls")]
        Some(path) => Ok(slurm.ca_file(path)),
        #[cfg(not(feature = "tls"))]
        Some(_) => {
            Err(Error::new(ErrorKind::Config, "the profile has a `ca_file`, and this program has no TLS")
                .with_hint("build it with the `tls` feature"))
        }
    }
}
