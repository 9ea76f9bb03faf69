//! The command line.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use hpc_sdk::{
    Array, Backend, ComputeCapability, Connection, GpuMode, GpuRequest, GpuScope, GpuVendor, JobId, JobSpec,
    Launcher, Memory, Mount, Signal, Warning,
    batch::{self, Source},
    units::parse_duration,
};

const EXAMPLES: &str = "\
Examples:
  hpc run --gpus 1 --gpu-memory 40G --time 2h -- python train.py
  hpc submit job.sh
  hpc submit --each commands.txt | xargs hpc wait
  hpc --ssh login.example.org gpus

Exit codes: 0 done; 1 refused or failed; 2 bad usage or settings;
75 the scheduler is away; 130 interrupted. `run` and `wait` pass on the job's own.";

/// Run GPU jobs on Slurm, LSF or this machine
#[derive(Parser)]
#[command(name = "hpc", version, after_help = EXAMPLES)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) global: Global,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub(crate) struct Global {
    /// slurm, slurm-rest, lsf or local [default: the one that is found]
    #[arg(long, global = true, value_name = "NAME", value_parser = parsed::<Backend>)]
    pub(crate) scheduler: Option<Backend>,
    /// Run the scheduler's commands on this host
    #[arg(long, global = true, value_name = "HOST")]
    pub(crate) ssh: Option<String>,
    /// A site profile [default: $HPC_PROFILE, or ~/.config/hpc/profile.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) profile: Option<PathBuf>,
    /// Mark new jobs with this label; with status, wait and cancel, take the jobs that carry it
    #[arg(long, global = true)]
    pub(crate) label: Option<String>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Submit a job, follow its output, and exit with its code. Ctrl-C cancels it
    #[command(after_help = "Example:\n  hpc run --queue gpu --gpus 2 --card a100 -- python train.py")]
    Run(RunArgs),
    /// Submit jobs, and print their ids
    #[command(
        after_help = "Examples:\n  hpc submit --gpus 1 -- python train.py\n  hpc submit --time 4h job.sh\n  hpc submit --each commands.txt"
    )]
    Submit(SubmitArgs),
    /// Show jobs; with no id, yours in the queue and those that ended lately
    Status {
        #[arg(value_name = "ID")]
        ids: Vec<String>,
    },
    /// Wait for jobs to end, and exit with the code of the first that did not complete
    Wait {
        #[arg(value_name = "ID")]
        ids: Vec<String>,
    },
    /// Cancel jobs
    Cancel {
        #[arg(value_name = "ID")]
        ids: Vec<String>,
    },
    /// Keep jobs from starting
    Hold {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Let held jobs start
    Release {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Stop jobs and queue them again
    Requeue {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Send running jobs a signal, such as USR1
    Signal {
        #[arg(value_parser = parsed::<Signal>)]
        signal: Signal,
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Print what a job has written
    Logs {
        id: String,
        /// Go on until the job ends
        #[arg(long, short)]
        follow: bool,
        /// Print standard error, where that is a file of its own
        #[arg(long)]
        stderr: bool,
        /// Print this rank's log, where the path has {rank}
        #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
        rank: u32,
    },
    /// Show one job in full: its attempts, what it has used, and advice
    Show { id: String },
    /// Say why jobs wait, or why they failed
    Why {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Show the cluster's GPUs; in the bars, # is in use, x out of service and . free
    Gpus {
        /// First run a short job on each kind of node whose cards are not known, and remember them
        #[arg(long)]
        probe: bool,
    },
    /// Show this host's GPUs
    Devices {
        /// Only those that this process may use, in its order
        #[arg(long)]
        visible: bool,
        /// Read AMD cards from the tree under this folder, in place of this host's GPUs
        #[arg(long, value_name = "DIR")]
        sysfs_root: Option<PathBuf>,
    },
    /// Check the scheduler, its GPUs and this host, and whether a job would see a GPU
    #[command(
        after_help = "Examples:\n  hpc doctor\n  hpc doctor --probe --gpus 2 --card a100\n  hpc doctor job.sh"
    )]
    Doctor(DoctorArgs),
    /// Draft a site profile from the cluster
    #[command(after_help = "Example:\n  hpc profile >site.toml")]
    Profile,
    /// Translate a batch script, and list on standard error what has no equivalent
    #[command(after_help = "Example:\n  hpc convert --to lsf job.sh >job.lsf")]
    Convert {
        /// The scheduler to write for
        #[arg(long, ignore_case = true)]
        to: Dialect,
        script: PathBuf,
    },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(hpc completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// Print what would be sent, and send nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// The program and its arguments
    #[arg(required_unless_present = "script", trailing_var_arg = true, value_name = "PROGRAM")]
    pub(crate) program: Vec<String>,
    /// Run a batch script, with its directives, in place of a program
    #[arg(long, value_name = "FILE")]
    pub(crate) script: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)))]
pub(crate) struct SubmitArgs {
    /// A batch script with #SBATCH or #BSUB lines, and its arguments; those that start with - go after --. Flags override its directives
    #[arg(group = "what")]
    pub(crate) script: Vec<String>,
    /// The program and its arguments
    #[arg(last = true, group = "what", value_name = "PROGRAM")]
    pub(crate) program: Vec<String>,
    /// A file with a shell command on each line, or - for standard input
    #[arg(long, group = "what", conflicts_with_all = ["script", "program"], value_name = "FILE")]
    pub(crate) each: Option<PathBuf>,
    /// Run the commands as tasks of a pool, inside this many jobs. The job flags describe one task
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub(crate) workers: Option<u32>,
    /// How many tasks each worker runs at once, each on its own GPUs
    #[arg(long, requires = "workers", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub(crate) tasks_per_worker: Option<u32>,
    /// Print what would be sent, and send nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Wait for `hpc release`
    #[arg(long)]
    pub(crate) hold: bool,
    /// Submitting again with this key prints the same id, and queues nothing
    #[arg(long)]
    pub(crate) key: Option<String>,
    /// Queue again what ended under this key without completing, and nothing else
    #[arg(long, requires = "key")]
    pub(crate) retry_failed: bool,
    /// Free the key, so that the same submission gives new jobs the next time, and queue nothing
    #[arg(long, requires = "key", conflicts_with_all = ["retry_failed", "dry_run"])]
    pub(crate) forget: bool,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// A batch script to check
    pub(crate) script: Option<PathBuf>,
    #[arg(last = true, hide = true)]
    pub(crate) program: Vec<String>,
    /// Also run a short job, and see what it is given
    #[arg(long)]
    pub(crate) probe: bool,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Dialect {
    Slurm,
    Lsf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scope {
    Node,
    Task,
    Job,
}

#[derive(Clone, Copy, ValueEnum)]
enum LauncherName {
    Srun,
    Mpirun,
}

#[derive(Args)]
#[command(next_help_heading = "The job")]
pub(crate) struct JobArgs {
    /// The job's name
    #[arg(long, alias = "job-name")]
    name: Option<String>,
    /// The partition or queue
    #[arg(long, alias = "partition")]
    queue: Option<String>,
    /// The account or project to charge
    #[arg(long)]
    account: Option<String>,
    /// The quality of service
    #[arg(long)]
    qos: Option<String>,
    /// How many nodes
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// How many tasks, in all
    #[arg(long, alias = "ntasks", value_name = "N")]
    tasks: Option<u32>,
    /// How many tasks on each node
    #[arg(long, alias = "ntasks-per-node", value_name = "N")]
    tasks_per_node: Option<u32>,
    /// How many CPUs for each task
    #[arg(long, alias = "cpus", value_name = "N")]
    cpus_per_task: Option<u32>,
    /// Start a copy of the program for each task
    #[arg(long)]
    launcher: Option<LauncherName>,
    /// An option for the launcher, such as --cpu-bind=none
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    launcher_option: Vec<String>,
    /// Start a copy for each task, with the variables that PyTorch reads [default tasks: one for each GPU]
    #[arg(long)]
    distributed: bool,
    /// Run each task in this image: a path, or a name such as docker://python:3
    #[arg(long, value_name = "IMAGE")]
    container: Option<String>,
    /// Let the container see a folder of the node
    #[arg(long, value_name = "FROM[:TO[:ro]]", value_parser = parsed::<Mount>)]
    mount: Vec<Mount>,
    /// Host memory for each node, such as 512M or 10G
    #[arg(long, alias = "mem", value_name = "SIZE", value_parser = parsed::<Memory>)]
    memory: Option<Memory>,
    /// The time limit, such as 90m, 2h or 01:30:00
    #[arg(long, value_parser = |text: &str| parse_duration(text).map_err(|error| error.to_string()))]
    time: Option<Duration>,
    /// Run again after a time limit, preemption or node failure, N times in all
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// Send a signal so long before the time limit, such as USR1@5m
    #[arg(long, value_name = "SIGNAL@TIME", value_parser = parsed::<Warning>)]
    warn: Option<Warning>,
    /// Where it runs
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// The file for standard output; {id}, {index} and {rank} are filled in
    #[arg(long, value_name = "FILE")]
    stdout: Option<PathBuf>,
    /// The file for standard error
    #[arg(long, value_name = "FILE")]
    stderr: Option<PathBuf>,
    /// Set a variable; K alone passes on your own value, and keeps it out of argument lists
    #[arg(long, value_name = "K=V", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Load an environment module
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Run once for each index, such as 0-99%8
    #[arg(long, value_name = "INDICES", value_parser = parsed::<Array>)]
    array: Option<Array>,
    /// Start only once this job has completed
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// How many GPUs on each node; the other GPU flags imply 1
    #[arg(long, value_name = "N", help_heading = "Its GPUs", value_parser = |text: &str| text.parse::<u32>().map_err(|_| "give a number, and name a card with --card"))]
    gpus: Option<u32>,
    /// Count the GPUs for something else
    #[arg(long, value_name = "SCOPE", help_heading = "Its GPUs")]
    gpus_per: Option<Scope>,
    /// Cards that would do, such as a100,h100
    #[arg(long, value_delimiter = ',', help_heading = "Its GPUs")]
    card: Vec<String>,
    /// The least memory of each GPU, or the share of a shared one
    #[arg(long, value_name = "SIZE", value_parser = parsed::<Memory>, help_heading = "Its GPUs")]
    gpu_memory: Option<Memory>,
    /// nvidia or amd
    #[arg(long, value_name = "VENDOR", value_parser = parsed::<GpuVendor>, help_heading = "Its GPUs")]
    gpu_vendor: Option<GpuVendor>,
    /// dedicated, exclusive-process, shared or mps
    #[arg(long, value_name = "MODE", value_parser = parsed::<GpuMode>, help_heading = "Its GPUs")]
    gpu_mode: Option<GpuMode>,
    /// The least CUDA compute capability, such as 8.0
    #[arg(long, value_name = "X.Y", value_parser = parsed::<ComputeCapability>, help_heading = "Its GPUs")]
    gpu_capability: Option<ComputeCapability>,
    /// A MIG slice, such as 1g.10gb
    #[arg(long, value_name = "SLICE", help_heading = "Its GPUs")]
    mig: Option<String>,
}

fn parsed<T: std::str::FromStr<Err = hpc_sdk::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: hpc_sdk::Error| error.to_string())
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Ok((
            text.to_owned(),
            std::env::var(text).map_err(|_| "write K=V, or name a variable that is set")?,
        )),
    }
}

/// A spec for a program and its arguments.
pub(crate) fn program(words: &[String]) -> JobSpec {
    JobSpec::new(words.first().cloned().unwrap_or_default()).args(words.iter().skip(1))
}

impl JobArgs {
    /// The job that a script asks for, before the flags.
    pub(crate) async fn read_script(&self, cluster: &Connection, path: &Path) -> hpc_sdk::Result<JobSpec> {
        let as_program = |error: hpc_sdk::Error| {
            if error.kind() == hpc_sdk::ErrorKind::Io {
                error.with_hint("check the path; a program goes after --")
            } else {
                error
            }
        };
        let mut source = Source::load(path).await.map_err(as_program)?.target(cluster.backend.family());
        source.name.clone_from(&self.name);
        if let Some(runner) = &cluster.capabilities().await?.remote {
            source = source.with_variables_of(&**runner).await?;
        }
        let reading = batch::read(&source)?;
        reading.remarks.iter().for_each(|remark| crate::output::remark(format_args!("{remark}")));
        Ok(reading.spec)
    }

    /// The jobs of `--after`, whose ids only the cluster can read.
    pub(crate) async fn awaited(&self, cluster: &Connection) -> hpc_sdk::Result<Vec<JobId>> {
        let mut ids = Vec::new();
        for text in &self.after {
            ids.push(cluster.parse_id(text).await?);
        }
        Ok(ids)
    }

    /// Sets the fields for which there is a flag.
    pub(crate) fn apply(&self, awaited: &[JobId], mut spec: JobSpec) -> JobSpec {
        fn set<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
            *field = flag.clone().or(field.take());
        }
        set(&mut spec.name, &self.name);
        set(&mut spec.queue, &self.queue);
        set(&mut spec.account, &self.account);
        set(&mut spec.qos, &self.qos);
        set(&mut spec.nodes, &self.nodes);
        set(&mut spec.tasks, &self.tasks);
        set(&mut spec.tasks_per_node, &self.tasks_per_node);
        set(&mut spec.cpus_per_task, &self.cpus_per_task);
        set(&mut spec.time_limit, &self.time);
        set(&mut spec.attempts, &self.attempts);
        set(&mut spec.warning, &self.warn);
        set(&mut spec.workdir, &self.workdir);
        set(&mut spec.stdout, &self.stdout);
        set(&mut spec.stderr, &self.stderr);
        set(&mut spec.array, &self.array);
        set(&mut spec.memory, &self.memory.map(hpc_sdk::HostMemory::PerNode));
        let launcher = self.launcher.map(|name| match name {
            LauncherName::Srun => Launcher::Srun,
            LauncherName::Mpirun => Launcher::Mpirun,
        });
        set(&mut spec.launcher, &launcher);
        spec.launcher_options.extend_from_slice(&self.launcher_option);
        set(&mut spec.container, &self.container);
        spec.mounts.extend_from_slice(&self.mount);
        spec.distributed |= self.distributed;
        spec.gpus = self.gpu_request(spec.gpus.take());
        spec = self.env.iter().fold(spec, |spec, (name, value)| spec.env(name, value));
        awaited.iter().fold(self.module.iter().fold(spec, JobSpec::module), JobSpec::after)
    }

    fn gpu_request(&self, base: Option<GpuRequest>) -> Option<GpuRequest> {
        let mut gpus = base.clone().unwrap_or(GpuRequest::new(1));
        gpus.count = self.gpus.unwrap_or(gpus.count);
        gpus.scope = match self.gpus_per {
            Some(Scope::Task) => GpuScope::Task,
            Some(Scope::Job) => GpuScope::Job,
            None if self.gpus.is_none() => gpus.scope,
            _ => GpuScope::Node,
        };
        if !self.card.is_empty() {
            gpus.cards.clone_from(&self.card);
        }
        gpus.memory = self.gpu_memory.or(gpus.memory);
        gpus.vendor = self.gpu_vendor.or(gpus.vendor);
        gpus.mode = self.gpu_mode.unwrap_or(gpus.mode);
        gpus.capability = self.gpu_capability.or(gpus.capability);
        gpus.mig = self.mig.clone().or(gpus.mig);
        let is_changed = base.as_ref() != Some(&gpus);
        let is_asked_for = self.gpus.is_some()
            || self.gpu_mode.is_some()
            || self.gpus_per.is_some()
            || gpus != GpuRequest::new(1);
        gpus.as_written.take_if(|_| is_changed);
        (is_asked_for || base.is_some()).then_some(gpus)
    }
}
