//! Running a scheduler's commands, with a deadline.

mod local;
mod ssh;

use std::{borrow::Cow, fmt, time::Duration};

use async_trait::async_trait;

pub(crate) use local::GroupGuard;
pub use local::LocalRunner;
pub use ssh::Ssh;

use crate::{Result, script::GPU_VARIABLES, shell};

/// Runs commands where the scheduler's are installed.
#[async_trait]
pub trait CommandRunner: fmt::Debug + Send + Sync + 'static {
    /// Runs a command once. A code other than 0 is an [`Output`], not an error.
    ///
    /// At the deadline, or when the future is dropped, the command is killed.
    async fn run(&self, command: &Command) -> Result<Output>;

    /// Whether commands run on this host and see its files.
    fn is_local(&self) -> bool;

    /// The remote host on which commands run, as the user named it. `None` where there is none to name.
    fn destination(&self) -> Option<&str> {
        None
    }
}

/// Variables that a command must not inherit. A pattern is a name, or the start of one followed by `*`.
#[derive(Clone, Copy, Debug, Default)]
pub struct EnvFilter {
    /// What is removed, besides the variables of the job that the caller runs in.
    pub remove: &'static [&'static str],
    /// Names that are kept all the same.
    pub keep: &'static [&'static str],
}

/// What a job's environment says about that job. A child job that saw it would be misled.
const PARENT_JOB: &[&str] = &[
    "HPC_ARRAY_INDEX",
    "HPC_ATTEMPT",
    "HPC_ATTEMPTS",
    "HPC_BATCH_PID",
    "HPC_END_TIME",
    "HPC_ENV_*",
    "HPC_JOB_ID",
    "HPC_LOCAL_*",
    "HPC_NODE",
    "HPC_SLOT",
    "HPC_TASK_RANK",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_VISIBLE_DEVICES*",
    "PMI_FD",
    "PMI_JOBID",
    "PMI_RANK",
    "PMI_SIZE",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_SERVER_*",
    "SRUN_DEBUG",
    "SLURMD_*",
    "SLURM_ACCEL_BIND",
    "SLURM_ACCTG_FREQ",
    "SLURM_ARRAY_*",
    "SLURM_CLUSTER_NAME",
    "SLURM_CORE*",
    "SLURM_CPU*",
    "SLURM_DIST*",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_EXPORT_ENV",
    "SLURM_GET_USER_ENV",
    "SLURM_GPU*",
    "SLURM_GRES*",
    "SLURM_GTIDS",
    "SLURM_HET_*",
    "SLURM_HINT",
    "SLURM_JOB*",
    "SLURM_LAUNCH_*",
    "SLURM_LOCALID",
    "SLURM_MEM_*",
    "SLURM_NETWORK",
    "SLURM_NNODES",
    "SLURM_NODE*",
    "SLURM_NPROCS",
    "SLURM_NTASKS*",
    "SLURM_OOM_*",
    "SLURM_OPEN_MODE",
    "SLURM_OVER*",
    "SLURM_PMI*",
    "SLURM_PRIO_PROCESS",
    "SLURM_PROCID",
    "SLURM_PROFILE",
    "SLURM_PTY_*",
    "SLURM_RESTART_COUNT",
    "SLURM_RLIMIT_*",
    "SLURM_SCRIPT_CONTEXT",
    "SLURM_SHARDS_*",
    "SLURM_SRUN_*",
    "SLURM_STEP*",
    "SLURM_SUBMIT_*",
    "SLURM_TASK*",
    "SLURM_THREADS*",
    "SLURM_TOPOLOGY_*",
    "SLURM_TRES_*",
    "SLURM_UMASK",
    "LSB_AFFINITY_HOSTFILE",
    "LSB_BATCH_JID",
    "LSB_BIND_*",
    "LSB_DJOB_HOSTFILE",
    "LSB_DJOB_NUMPROC",
    "LSB_DJOB_RANKFILE",
    "LSB_EFFECTIVE_RSRCREQ",
    "LSB_ERRORFILE",
    "LSB_HOSTS",
    "LSB_JOBID",
    "LSB_JOBINDEX*",
    "LSB_JOBNAME",
    "LSB_MCPU_HOSTS",
    "LSB_OUTPUTFILE",
    "LSB_QUEUE",
    "LS_SUBCWD",
];

impl EnvFilter {
    fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.remove.iter().chain(PARENT_JOB).chain(&GPU_VARIABLES).copied()
    }

    /// Whether a command would run without this variable.
    pub fn hides(&self, name: &str) -> bool {
        let matches = |pattern: &str| {
            pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
        };
        self.patterns().any(matches) && !self.keep.contains(&name)
    }

    pub(crate) fn apply(&self, command: &mut tokio::process::Command) {
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(|n| self.hides(n)))
        {
            command.env_remove(name);
        }
    }
}

/// A command to run. No shell reads it. `Display` and `Debug` show the program and its arguments alone.
#[derive(Clone)]
#[non_exhaustive]
pub struct Command {
    /// The program, by path or found on `PATH`.
    pub program: String,
    /// Its arguments.
    pub args: Vec<String>,
    /// Its standard input.
    pub stdin: String,
    /// The directory to run in. Where there is no such directory, it runs in the usual one.
    pub directory: Option<String>,
    /// Variables to set.
    pub env: Vec<(String, String)>,
    /// Variables to remove first.
    pub filter: EnvFilter,
    /// How long it may take.
    pub deadline: Duration,
    /// Words on standard error by which it says that it will sleep and try again. A runner that can kills it there,
    /// and gives an [`Output`] with no code.
    pub stops_at: Option<&'static str>,
}

impl Command {
    /// A command with these arguments, and a minute to run.
    pub fn new<S: Into<String>>(program: impl Into<String>, args: impl IntoIterator<Item = S>) -> Self {
        Self {
            program: program.into(),
            args: args.into_iter().map(Into::into).collect(),
            stdin: String::new(),
            directory: None,
            env: Vec::new(),
            filter: EnvFilter::default(),
            deadline: Duration::from_secs(60),
            stops_at: None,
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shell::join([&self.program].into_iter().chain(&self.args)))
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a command did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// Its exit code, or `None` if a signal killed it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// A command that exited with this code.
    pub fn new(code: i32, stdout: impl Into<Vec<u8>>, stderr: impl Into<String>) -> Self {
        Self { code: Some(code), stdout: stdout.into(), stderr: stderr.into() }
    }

    /// Whether the code is 0.
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }

    /// Standard output as text.
    pub fn text(&self) -> Cow<'_, str> {
        // The strict check is several times faster, which counts for a listing of megabytes.
        str::from_utf8(&self.stdout).map_or_else(|_| String::from_utf8_lossy(&self.stdout), Cow::Borrowed)
    }
}
