//! The flags that describe a job.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use hpc_sdk::{
    Array, ComputeCapability, GpuMode, GpuRequest, GpuScope, GpuVendor, JobId, JobSpec, Launcher, Memory,
    Mount, Warning, units::parse_duration,
};

use super::parsed;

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
    pub(crate) name: Option<String>,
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
    pub(crate) workdir: Option<PathBuf>,
    /// The file for standard output; {id}, {index} and {rank} are filled in
    #[arg(long, value_name = "FILE")]
    stdout: Option<PathBuf>,
    /// The file for standard error
    #[arg(long, value_name = "FILE")]
    stderr: Option<PathBuf>,
    /// The file to read as standard input
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Set a variable; K alone passes on your own value, and keeps it out of argument lists
    #[arg(long, value_name = "K=V", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Load an environment module
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Run once for each index, such as 0-99%8
    #[arg(long, value_name = "INDICES", value_parser = parsed::<Array>)]
    array: Option<Array>,
    /// Start only once this job, array or task has completed
    #[arg(long, value_name = "ID")]
    pub(crate) after: Vec<String>,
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

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Ok((
            text.to_owned(),
            std::env::var(text).map_err(|_| "write K=V, or name a variable that is set")?,
        )),
    }
}

impl JobArgs {
    pub(crate) fn gpus_on_each_node(&self) -> Option<u32> {
        self.gpus.filter(|_| self.gpus_per.is_none())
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
        set(&mut spec.stdin, &self.stdin);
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
