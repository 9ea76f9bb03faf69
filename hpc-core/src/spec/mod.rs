mod array;
mod env;
mod feature;
mod key;
mod layout;
mod mount;
mod parts;
mod ranks;
mod script_file;
pub(crate) mod validate;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

pub use array::Array;
pub use env::EnvValue;
pub use feature::Feature;
pub use key::ContentKeys;
pub(crate) use key::Fingerprint;
pub use layout::Layout;
pub(crate) use layout::NodeNeed;
pub use mount::Mount;
pub use parts::{Condition, Dependency, HostMemory, Launcher, Native, Program, Warning};
pub use script_file::ScriptFile;

use crate::{GpuRequest, JobId, Memory, Signal, format::Format};

/// What to run and what it needs, in terms that every backend understands.
///
/// Each field has a setter, and those for lists add one entry. What is left unset is left to the scheduler.
/// Paths are literal, apart from `{id}`, `{index}` and `{rank}` in those of the logs.
///
/// ```
/// use hpc_core::{GpuRequest, JobSpec, Memory};
/// use std::time::Duration;
///
/// let spec = JobSpec::new("python")
///     .args(["train.py", "--epochs", "3"])
///     .gpus(GpuRequest::new(1).card("a100"))
///     .memory(Memory::gib(32))
///     .time_limit(Duration::from_secs(3600))
///     .stdout("train-{id}.log");
/// spec.validate()?;
/// assert_eq!(spec.display_name(), "python");
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobSpec {
    #[serde(default)]
    format: Format,
    /// What to run.
    pub program: Program,
    /// Its arguments.
    #[serde(default)]
    pub args: Vec<String>,
    /// The job's name. By default, the program's.
    pub name: Option<String>,
    /// The partition or queue.
    pub queue: Option<String>,
    /// The account or project to charge.
    pub account: Option<String>,
    /// The quality of service.
    pub qos: Option<String>,
    /// The reservation to run in.
    pub reservation: Option<String>,
    /// How many nodes.
    pub nodes: Option<u32>,
    /// How many tasks, in all.
    pub tasks: Option<u32>,
    /// How many tasks on each node.
    pub tasks_per_node: Option<u32>,
    /// How many CPUs for each task.
    pub cpus_per_task: Option<u32>,
    /// Host memory.
    pub memory: Option<HostMemory>,
    /// GPUs.
    pub gpus: Option<GpuRequest>,
    /// How long it may run. Clusters round this up to a minute.
    pub time_limit: Option<Duration>,
    /// The earliest time at which it may start.
    pub start_time: Option<SystemTime>,
    /// Where it runs. By default the caller's directory or, over SSH, the home directory.
    pub workdir: Option<PathBuf>,
    /// The file that it reads as standard input.
    pub stdin: Option<PathBuf>,
    /// The file for standard output. By default the backend's, such as `slurm-{id}.out`.
    pub stdout: Option<PathBuf>,
    /// The file for standard error. By default, that of standard output.
    pub stderr: Option<PathBuf>,
    /// Variables, added to the user's own.
    #[serde(default)]
    pub env: BTreeMap<String, EnvValue>,
    /// Whether the user's login profile is read first. For modules it is read anyway, if `module` is missing.
    #[serde(default)]
    pub login_shell: bool,
    /// Environment modules to load.
    #[serde(default)]
    pub modules: Vec<String>,
    /// Lines of bash that run after the modules. The job fails if one does.
    #[serde(default)]
    pub setup: Vec<String>,
    /// How the tasks are started.
    pub launcher: Option<Launcher>,
    /// Options for the launcher, such as `--cpu-bind=none`. The local backend's own launcher has none, and ignores them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub launcher_options: Vec<String>,
    /// Whether each task is a rank, which gets the variables that PyTorch reads. See [`distributed`](Self::distributed()).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub distributed: bool,
    /// The image that each task runs in: a path on the nodes, or a name such as `docker://python:3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// What that container sees of the node, besides the working directory and what the site mounts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// Node features. A node needs one feature of each group.
    #[serde(default)]
    pub features: Vec<Vec<String>>,
    /// Nodes to stay off, as names or ranges such as `gpu[01-04]`.
    #[serde(default)]
    pub excluded_nodes: Vec<String>,
    /// Whether other jobs are kept off its nodes.
    #[serde(default)]
    pub exclusive: bool,
    /// Runs it once for each index.
    pub array: Option<Array>,
    /// Jobs to wait for.
    #[serde(default)]
    pub dependencies: Vec<Dependency>,
    /// Whether it waits to be released.
    #[serde(default)]
    pub hold: bool,
    /// Whether the scheduler may run it again after preemption or a node failure.
    pub requeue: Option<bool>,
    /// How many times it may run in all. See [`attempts`](Self::attempts()).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// A signal before the time limit.
    pub warning: Option<Warning>,
    /// Options for one kind of scheduler.
    #[serde(default)]
    pub native: Vec<Native>,
    /// The caller's name for this submission. Submitting it again returns the same job, also after a restart.
    pub key: Option<String>,
    /// Whether its key gives a new job if the one that it stands for has ended without completing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retry_failed: bool,
    /// What [`Client::labelled`](crate::Client::labelled) finds it by. By default, the client's label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// For a batch script that was read, where it came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script_file: Option<Box<ScriptFile>>,
}

macro_rules! optional_setters {
    ($($field:ident: $value:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        pub fn $field(mut self, $field: $value) -> Self {
            self.$field = Some($field.into());
            self
        }
    )*};
}

impl JobSpec {
    /// A job that runs this program.
    pub fn new(program: impl Into<String>) -> Self {
        Self::running(Program::Command(program.into()))
    }

    /// A job that runs this script. Directives in it are comments here, and have no effect.
    pub fn script(text: impl Into<String>) -> Self {
        Self::running(Program::Script(text.into()))
    }

    /// A job that runs this command line in bash.
    pub fn shell(command: impl Into<String>) -> Self {
        Self::new("bash").arg("-c").arg(command)
    }

    fn running(program: Program) -> Self {
        Self {
            format: Format,
            program,
            args: Vec::new(),
            name: None,
            queue: None,
            account: None,
            qos: None,
            reservation: None,
            nodes: None,
            tasks: None,
            tasks_per_node: None,
            cpus_per_task: None,
            memory: None,
            gpus: None,
            time_limit: None,
            start_time: None,
            workdir: None,
            stdin: None,
            stdout: None,
            stderr: None,
            env: BTreeMap::new(),
            login_shell: false,
            modules: Vec::new(),
            setup: Vec::new(),
            launcher: None,
            launcher_options: Vec::new(),
            distributed: false,
            container: None,
            mounts: Vec::new(),
            features: Vec::new(),
            excluded_nodes: Vec::new(),
            exclusive: false,
            array: None,
            dependencies: Vec::new(),
            hold: false,
            requeue: None,
            attempts: None,
            warning: None,
            native: Vec::new(),
            key: None,
            retry_failed: false,
            label: None,
            script_file: None,
        }
    }

    optional_setters! {
        name: impl Into<String>,
        queue: impl Into<String>,
        account: impl Into<String>,
        qos: impl Into<String>,
        reservation: impl Into<String>,
        nodes: u32,
        tasks: u32,
        tasks_per_node: u32,
        cpus_per_task: u32,
        gpus: GpuRequest,
        time_limit: Duration,
        start_time: SystemTime,
        workdir: impl Into<PathBuf>,
        stdin: impl Into<PathBuf>,
        stdout: impl Into<PathBuf>,
        stderr: impl Into<PathBuf>,
        launcher: Launcher,
        container: impl Into<String>,
        array: Array,
        requeue: bool,
        key: impl Into<String>,
        label: impl Into<String>,
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<String>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Adds arguments.
    pub fn args<S: Into<String>>(mut self, args: impl IntoIterator<Item = S>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets the host memory for each node.
    pub fn memory(self, size: Memory) -> Self {
        Self { memory: Some(HostMemory::PerNode(size)), ..self }
    }

    /// Sets the host memory for each task.
    pub fn memory_per_task(self, size: Memory) -> Self {
        Self { memory: Some(HostMemory::PerTask(size)), ..self }
    }

    /// Sets the host memory for each CPU.
    pub fn memory_per_cpu(self, size: Memory) -> Self {
        Self { memory: Some(HostMemory::PerCpu(size)), ..self }
    }

    /// Sets the host memory for each GPU. For the GPU's own, see [`GpuRequest::memory`].
    pub fn memory_per_gpu(self, size: Memory) -> Self {
        Self { memory: Some(HostMemory::PerGpu(size)), ..self }
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), EnvValue::plain(value));
        self
    }

    /// Sets a variable whose value is never written to a script, a preview or a stored spec.
    pub fn secret_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), EnvValue::secret(value));
        self
    }

    /// Sets whether the user's login profile is read first.
    pub fn login_shell(self, login_shell: bool) -> Self {
        Self { login_shell, ..self }
    }

    /// Adds a module to load.
    pub fn module(mut self, module: impl Into<String>) -> Self {
        self.modules.push(module.into());
        self
    }

    /// Adds a line of bash to run before the program, such as `source venv/bin/activate`.
    pub fn setup(mut self, line: impl Into<String>) -> Self {
        self.setup.push(line.into());
        self
    }

    /// Adds an option for the launcher.
    pub fn launcher_option(mut self, option: impl Into<String>) -> Self {
        self.launcher_options.push(option.into());
        self
    }

    /// Sets whether the program runs once for each task, as the ranks of one training run.
    ///
    /// Each gets `MASTER_ADDR`, `MASTER_PORT`, `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `LOCAL_WORLD_SIZE` and `NODE_RANK`,
    /// and sees all the job's GPUs on its node. With no count of tasks, there is one for each GPU. The first rank to
    /// fail ends the job.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// let client = Client::new(Local::new().cpus(2).pretend_gpus("a100", 2));
    /// let spec = JobSpec::shell("echo $RANK of $WORLD_SIZE").gpus(GpuRequest::new(2)).distributed(true);
    /// let job = client.submit(spec.stdout(folder.path().join("{rank}.log"))).await?;
    /// job.wait().await?;
    /// assert_eq!(job.rank(1).logs(Log::Stdout).await?, "1 of 2\n");
    /// # Ok(()) }
    /// ```
    pub fn distributed(self, distributed: bool) -> Self {
        Self { distributed, ..self }
    }

    /// Adds a mount to the container.
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Requires a node feature.
    pub fn feature(self, feature: impl Into<String>) -> Self {
        self.any_feature([feature])
    }

    /// Requires one of these node features.
    pub fn any_feature<S: Into<String>>(mut self, features: impl IntoIterator<Item = S>) -> Self {
        self.features.push(features.into_iter().map(Into::into).collect());
        self
    }

    /// Stays off a node, or a range such as `gpu[01-04]`.
    pub fn exclude_node(mut self, node: impl Into<String>) -> Self {
        self.excluded_nodes.push(node.into());
        self
    }

    /// Sets whether other jobs are kept off its nodes.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self { exclusive, ..self }
    }

    /// Starts only once that job has completed.
    pub fn after(self, job: impl Into<JobId>) -> Self {
        self.depends_on(job, Condition::Succeeded)
    }

    /// Starts only once that job meets the condition.
    pub fn depends_on(mut self, job: impl Into<JobId>, condition: Condition) -> Self {
        self.dependencies.push(Dependency { job: job.into(), condition, is_on_array: false });
        self
    }

    /// Sets whether it waits to be released.
    pub fn hold(self, hold: bool) -> Self {
        Self { hold, ..self }
    }

    /// Sets whether its key gives a new job if the one that it stands for has ended without completing.
    ///
    /// The spec may then ask for other resources than before, such as more memory.
    pub fn retry_failed(self, retry_failed: bool) -> Self {
        Self { retry_failed, ..self }
    }

    /// Has the job run again after its time limit, preemption or a node failure, this many times in all.
    ///
    /// It keeps its id and its logs, and needs no client meanwhile. A program that ends after its
    /// [warning](Self::warning()) has not finished, whatever its exit code. A cancel or any other failure ends the job.
    /// The program finds its attempt, counted from 0, in `HPC_ATTEMPT`, and its end in `HPC_END_TIME`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use hpc_core::{prelude::*, testing::{FakeCluster, Run}};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
    /// let (cluster, hour) = (FakeCluster::new(), Duration::from_secs(3600));
    /// cluster.on("train", [Run::completes(hour * 9), Run::completes(hour)]);
    ///
    /// let job = Client::new(cluster).submit(JobSpec::new("train").time_limit(hour * 8).attempts(3)).await?;
    /// assert!(job.wait().await?.is_success());
    /// assert_eq!(job.attempts().await?[0].state, JobState::Timeout);
    /// # Ok(()) }
    /// ```
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts: Some(attempts), ..self }
    }

    /// Sends the program a signal this long before its time limit.
    pub fn warning(self, signal: Signal, before: Duration) -> Self {
        Self { warning: Some(Warning { signal, before }), ..self }
    }

    /// Adds an option that has no typed field.
    pub fn native(mut self, option: Native) -> Self {
        self.native.push(option);
        self
    }

    /// The name that the scheduler shows: the one that was set, or else the program's.
    ///
    /// A shell is named `shell`, since training frameworks take a job named `bash` for an interactive one.
    pub fn display_name(&self) -> &str {
        let is_plain = |name: &&str| {
            name.len() <= 64
                && name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        };
        match (&self.name, &self.program) {
            (Some(name), _) => name,
            (None, Program::Command(path)) => match path.rsplit('/').next().filter(is_plain) {
                Some("bash" | "sh" | "zsh") => "shell",
                name => name.unwrap_or("job"),
            },
            (None, Program::Script(_)) => "script",
        }
    }
}
