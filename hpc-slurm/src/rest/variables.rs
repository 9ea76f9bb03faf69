//! The variables that sbatch adds to a job's environment. slurmrestd leaves them to its client.

use hpc_core::{
    Memory, Submission,
    runner::{Command, CommandRunner, LocalRunner},
};

use super::implied::Options;
use crate::export::Export;

/// Options whose value becomes a variable, by the option's name in capitals.
const AS_WRITTEN: [&str; 15] = [
    "container",
    "container-id",
    "cpus-per-gpu",
    "cpus-per-task",
    "distribution",
    "gpu-freq",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "hint",
    "ntasks-per-core",
    "ntasks-per-gpu",
    "ntasks-per-node",
    "ntasks-per-socket",
    "threads-per-core",
];

/// What sbatch would take from the process that runs it.
#[derive(Debug, Default)]
pub(super) struct Caller {
    umask: Option<String>,
    host: Option<String>,
}

impl Caller {
    /// The umask can only be read by changing it, which a child can do safely.
    pub(super) async fn of_this_process() -> Self {
        let Ok(output) = LocalRunner.run(&Command::new("sh", ["-c", "umask; uname -n"])).await else {
            return Self::default();
        };
        let text = output.text();
        let mut lines = text.lines().map(str::to_owned);
        Self { umask: lines.next(), host: lines.next() }
    }
}

pub(super) fn of(submission: &Submission, options: &Options, caller: &Caller) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    let mut set = |name: &str, value: Option<String>| {
        variables.extend(value.map(|value| (format!("SLURM_{name}"), value)));
    };
    set("SUBMIT_DIR", Some(submission.submit_dir().to_owned()));
    set("SUBMIT_HOST", caller.host.clone());
    set("UMASK", caller.umask.clone());
    set("PRIO_PROCESS", Some("0".into()));
    set("NTASKS", options.tasks().map(|tasks| tasks.to_string()));
    set("NPROCS", options.tasks().map(|tasks| tasks.to_string()));
    for long in AS_WRITTEN {
        set(&long.replace('-', "_").to_uppercase(), options.get(long).map(Into::into));
    }
    let mib = |size| Some(Memory::parse_in(size, Memory::mib(1)).ok()?.as_mib().to_string());
    set("MEM_PER_GPU", options.get("mem-per-gpu").and_then(mib));
    set("JOB_DEPENDENCY", options.get("dependency").map(Into::into));
    if let Some(size) = options.get("distribution").and_then(|how| how.strip_prefix("plane=")) {
        set("DISTRIBUTION", Some("plane".into()));
        set("DIST_PLANESIZE", Some(size.into()));
    }
    if matches!(options.get("hint"), Some("nomultithread" | "memory_bound" | "compute_bound")) {
        set("THREADS_PER_CORE", Some("1".into()));
    }
    if options.has_tres {
        set("TRES_PER_TASK", options.tres_per_task());
        set("TRES_BIND", options.tres_bind());
    } else {
        set("GPUS_PER_TASK", options.get("gpus-per-task").map(Into::into));
        set("GPU_BIND", options.get("gpu-bind").map(Into::into));
    }

    if let Some(list) = options.get("export").filter(|list| !list.eq_ignore_ascii_case("ALL")) {
        set("EXPORT_ENV", Some(list.into()));
        for entry in Export::parse(list).entries.into_iter().filter(|entry| *entry != "SLURM_JWT") {
            match entry.split_once('=') {
                Some((name, value)) => variables.push((name.into(), value.into())),
                None => variables.extend(std::env::var(entry).map(|value| (entry.into(), value))),
            }
        }
    }
    variables
}
