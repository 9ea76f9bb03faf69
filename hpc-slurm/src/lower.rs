//! A submission in Slurm's terms. The commands and slurmrestd each only write this down.

use std::time::UNIX_EPOCH;

use hpc_core::{
    Condition, Error, GpuScope, HostMemory, JobSpec, Native, Result, Submission, Warning,
    backend::{GpuOption, GpuUnit, LogPath},
    units::whole_minutes,
};

use crate::{
    ids,
    options::{self, Takes},
};

/// Both renderers take this apart without `..`, so a new field does not compile until both handle it.
#[derive(Clone)]
pub(crate) struct Lowered {
    pub(crate) name: String,
    pub(crate) comment: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) qos: Option<String>,
    pub(crate) reservation: Option<String>,
    pub(crate) nodes: Option<u32>,
    pub(crate) tasks: Option<u32>,
    pub(crate) tasks_per_node: Option<u32>,
    pub(crate) cpus_per_task: Option<u32>,
    pub(crate) memory: Option<(MemoryScope, u64)>,
    /// Generic resources for each node, such as `gpu:a100:2`.
    pub(crate) gres: Vec<String>,
    /// GPUs that `--gres` does not ask for, such as `a100:2`.
    pub(crate) gpus: Option<(GpuScope, String)>,
    pub(crate) minutes: Option<u64>,
    pub(crate) begin: Option<u64>,
    pub(crate) workdir: String,
    pub(crate) stdin: Option<String>,
    pub(crate) stdout: Option<String>,
    pub(crate) stderr: Option<String>,
    pub(crate) constraint: Option<String>,
    pub(crate) exclude: Option<String>,
    pub(crate) exclusive: bool,
    pub(crate) array: Option<String>,
    pub(crate) dependency: Option<String>,
    pub(crate) hold: bool,
    pub(crate) requeue: Option<bool>,
    pub(crate) warning: Option<Warning>,
    /// Under their full long names, where we know them.
    pub(crate) native: Vec<Native>,
}

/// What a number of MiB is counted for.
#[derive(Clone, Copy)]
pub(crate) enum MemoryScope {
    Node,
    Cpu,
    Gpu,
}

impl Lowered {
    /// The value of a native option, or an empty one if it has none.
    pub(crate) fn native_value(&self, name: &str) -> Option<&str> {
        let option = self.native.iter().rfind(|option| option.name == name)?;
        Some(option.value.as_deref().unwrap_or_default())
    }

    /// The pattern for `--output` or `--error`, whether a field or a native option gives it.
    pub(crate) fn log(&self, name: &str) -> Option<&str> {
        let typed = if name == "--output" { &self.stdout } else { &self.stderr };
        typed.as_deref().or(self.native_value(name))
    }
}

pub(crate) fn lower(submission: &Submission) -> Result<Lowered> {
    let (spec, streams) = (submission.spec(), submission.streams());
    let mut native = submission
        .native()
        .iter()
        .filter_map(|option| checked(option, spec).transpose())
        .collect::<Result<Vec<_>>>()?;
    let mut merged = |name: &str| -> Vec<String> {
        native.extract_if(.., |option| option.name == name).filter_map(|option| option.value).collect()
    };
    let list = |items: Vec<String>, separator| Some(items.join(separator)).filter(|list| !list.is_empty());

    let (mut gres, gpus) = gpus(submission);
    gres.extend(
        merged("--gres")
            .iter()
            .flat_map(|list| list.split(','))
            .filter(|entry| !entry.eq_ignore_ascii_case("none"))
            .map(Into::into),
    );
    // Slurm reads from left to right, so an OR in the caller's text must not come after ours.
    let features =
        merged("--constraint").into_iter().chain(spec.features.iter().map(|group| group.join("|")));
    let exclude = list(spec.excluded_nodes.iter().cloned().chain(merged("--exclude")).collect(), ",");
    let dependency = list(dependencies(spec)?.into_iter().chain(merged("--dependency")).collect(), ",");

    let path = |field, option: &str, path: Option<&LogPath>| {
        path.filter(|_| native.iter().all(|native| native.name != option))
            .map(|path| pattern(field, path, spec.array.is_some()))
            .transpose()
    };
    let needs_tasks = matches!(gpus, Some((GpuScope::Task, _)))
        && native.iter().all(|option| !option.name.starts_with("--ntasks"));
    Ok(Lowered {
        name: spec.display_name().to_owned(),
        comment: submission.comment().map(Into::into),
        partition: spec.queue.clone(),
        account: spec.account.clone(),
        qos: spec.qos.clone(),
        reservation: spec.reservation.clone(),
        nodes: spec.nodes,
        tasks: spec.tasks.or(needs_tasks.then(|| spec.layout().tasks)),
        tasks_per_node: spec.tasks_per_node,
        cpus_per_task: spec.cpus_per_task,
        memory: spec.memory.map(|memory| match memory {
            HostMemory::PerNode(size) => (MemoryScope::Node, size.as_mib()),
            HostMemory::PerTask(size) => {
                (MemoryScope::Cpu, size.as_mib().div_ceil(spec.layout().cpus_per_task.into()))
            }
            HostMemory::PerCpu(size) => (MemoryScope::Cpu, size.as_mib()),
            HostMemory::PerGpu(size) => (MemoryScope::Gpu, size.as_mib()),
        }),
        gres,
        gpus,
        minutes: spec.time_limit.map(whole_minutes),
        begin: spec
            .start_time
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .map(|time| time.as_secs() + u64::from(time.subsec_nanos() > 0))
            .filter(|time| *time > 1_000_000_000),
        workdir: submission.workdir().to_owned(),
        stdin: path("stdin", "--input", streams.stdin.as_ref())?,
        stdout: path("stdout", "--output", Some(&streams.stdout))?,
        stderr: path(
            "stderr",
            "--error",
            streams.stderr.as_ref().or(spec.stderr.as_ref().and(Some(&streams.stdout))),
        )?,
        constraint: constraint(features.collect()),
        exclude,
        exclusive: spec.exclusive,
        array: spec.array.as_ref().map(ToString::to_string),
        dependency,
        hold: spec.hold,
        requeue: spec.requeue,
        warning: spec.warning,
        native,
    })
}

fn gpus(submission: &Submission) -> (Vec<String>, Option<(GpuScope, String)>) {
    let Some(plan) = submission.gpus() else { return (Vec::new(), None) };
    let amount = plan.card.iter().fold(plan.count.to_string(), |count, card| format!("{card}:{count}"));
    match (plan.unit, plan.scope, plan.option) {
        (GpuUnit::Shard, ..) => (vec![format!("shard:{amount}")], None),
        (GpuUnit::MpsShare, ..) => (vec![format!("mps:{amount}")], None),
        (_, GpuScope::Node, Some(GpuOption::Gpus)) if submission.spec().layout().nodes == Some(1) => {
            (Vec::new(), Some((GpuScope::Job, amount)))
        }
        (_, GpuScope::Node, option) if option != Some(GpuOption::Gpus) => {
            (vec![format!("gpu:{amount}")], None)
        }
        (_, scope, _) => (Vec::new(), Some((scope, amount))),
    }
}

fn constraint(mut groups: Vec<String>) -> Option<String> {
    if groups.len() > 1 {
        groups
            .iter_mut()
            .filter(|group| group.contains('|') && !group.contains(['(', '[']))
            .for_each(|group| *group = format!("({group})"));
    }
    Some(groups.join("&")).filter(|text| !text.is_empty())
}

fn dependencies(spec: &JobSpec) -> Result<Vec<String>> {
    let is_or = |option: &&Native| option.value.as_ref().is_some_and(|value| value.contains('?'));
    let alternatives = spec.native.iter().filter(is_or).find(|option| {
        options::find(&option.name).is_ok_and(|known| known.is_some_and(|known| known.long == "dependency"))
    });
    if let Some(option) = alternatives.filter(|_| !spec.dependencies.is_empty()) {
        return Err(clash(option, "dependencies"));
    }
    let word = |condition| match condition {
        Condition::Succeeded => "afterok",
        Condition::Failed => "afternotok",
        Condition::Ended => "afterany",
        Condition::Started => "after",
    };
    Ok(spec
        .dependencies
        .iter()
        .map(|dependency| format!("{}:{}", word(dependency.condition), ids::plain(&dependency.job)))
        .collect())
}

fn pattern(field: &str, path: &LogPath, is_array: bool) -> Result<String> {
    let pattern = path.render(|text| text.replace('%', "%%"), if is_array { "%A" } else { "%j" }, "%a");
    if pattern.contains('\\') {
        return Err(Error::unsupported(field, "Slurm drops a backslash from this path")
            .with_hint("use a path, and a working directory, without one"));
    }
    Ok(pattern)
}

fn clash(option: &Native, field: &str) -> Error {
    Error::invalid("native", format!("{option} clashes with `{field}`"))
        .with_hint(format!("set `{field}` alone"))
}

/// Gives an option its full name, and refuses it where it would undo a field. One from a script gives way instead.
pub(crate) fn checked(option: &Native, spec: &JobSpec) -> Result<Option<Native>> {
    let Some(known) = options::find(&option.name)? else { return Ok(Some(option.clone())) };
    let refuse =
        |cause: &str, hint: &str| Err(Error::invalid("native", format!("{option} {cause}")).with_hint(hint));
    let names_gpus = || {
        option
            .value
            .iter()
            .flat_map(|list| list.split([',', ':', '/', '=']))
            .any(|word| matches!(word, "gpu" | "shard" | "mps"))
    };
    let (field, is_set) = match known.long {
        "help" | "usage" | "version" | "parsable" | "quiet" | "test-only" | "wait" | "wrap"
        | "export-file" | "uid" | "gid" => {
            return refuse("changes what sbatch does, not the job", "leave it out");
        }
        "array" => ("array", true),
        "chdir" => ("workdir", true),
        "hold" => ("hold", true),
        "job-name" => ("name", true),
        "input" => ("stdin", spec.stdin.is_some()),
        "output" => ("stdout", spec.stdout.is_some()),
        "error" => ("stderr", spec.stderr.is_some()),
        "partition" => ("queue", spec.queue.is_some()),
        "account" => ("account", spec.account.is_some()),
        "qos" => ("qos", spec.qos.is_some()),
        "reservation" => ("reservation", spec.reservation.is_some()),
        "nodes" => ("nodes", spec.nodes.is_some()),
        "ntasks" => ("tasks", spec.tasks.is_some()),
        "ntasks-per-node" => ("tasks_per_node", spec.tasks_per_node.is_some()),
        "cpus-per-task" | "cpus-per-gpu" => ("cpus_per_task", spec.cpus_per_task.is_some()),
        "mem" | "mem-per-cpu" | "mem-per-gpu" => ("memory", spec.memory.is_some()),
        "gpus" | "gpus-per-node" | "gpus-per-task" | "gpus-per-socket" => ("gpus", spec.gpus.is_some()),
        "gres" | "tres-per-task" => ("gpus", spec.gpus.is_some() && names_gpus()),
        "time" => ("time_limit", spec.time_limit.is_some()),
        "begin" => ("start_time", spec.start_time.is_some()),
        "exclusive" | "oversubscribe" => ("exclusive", spec.exclusive),
        "requeue" | "no-requeue" => ("requeue", spec.requeue.is_some()),
        "signal" => ("warning", spec.warning.is_some()),
        _ => ("", false),
    };
    match (known.takes, &option.value) {
        _ if is_set && option.line.is_some() => Ok(None),
        _ if is_set => Err(clash(option, field)),
        (Takes::Value, None) => refuse("needs a value", "give it one"),
        (Takes::Nothing, Some(_)) => refuse("takes no value", "leave the value out"),
        _ => {
            let mut option = option.clone();
            option.name = format!("--{}", known.long);
            Ok(Some(option))
        }
    }
}
