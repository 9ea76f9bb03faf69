//! A submission as options of sbatch. The commands pass those on, and slurmrestd is given a key for each.

use std::time::UNIX_EPOCH;

use hpc_core::{
    Condition, Error, GpuScope, HostMemory, JobSpec, Memory, Native, Result, Submission,
    backend::{Feature, GpuOption, GpuUnit, LogPath},
    units::whole_minutes,
};

use crate::{
    ids,
    options::{self, Takes},
    rules::names_gpus,
    values,
};

/// A job's options, under their full long names where we know them.
#[derive(Clone)]
pub(crate) struct SbatchOptions {
    /// Those that stand for fields.
    typed: Vec<Native>,
    native: Vec<Native>,
}

impl SbatchOptions {
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &Native> {
        self.typed.iter().chain(&self.native)
    }

    /// The value of an option, or an empty one if it has none.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        value_in(self.iter(), name)
    }

    /// As [`get`](Self::get), for an option that the caller wrote.
    pub(crate) fn native_value(&self, name: &str) -> Option<&str> {
        value_in(self.native.iter(), name)
    }

    /// Changes or removes the value of an option that stands for a field.
    pub(crate) fn replace(&mut self, name: &str, value: Option<String>) {
        match (self.typed.iter().position(|option| option.name == name), value) {
            (Some(place), Some(value)) => self.typed[place].value = Some(value),
            (Some(place), None) => _ = self.typed.remove(place),
            (None, _) => {}
        }
    }

    pub(crate) fn push(&mut self, option: Native) {
        self.native.push(option);
    }
}

fn value_in<'a>(mut options: impl DoubleEndedIterator<Item = &'a Native>, name: &str) -> Option<&'a str> {
    Some(options.rfind(|option| option.name == name)?.value.as_deref().unwrap_or_default())
}

pub(crate) fn lower(submission: &Submission) -> Result<SbatchOptions> {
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
    let needs_tasks = matches!(gpus, Some(("--gpus-per-task", _)))
        && native.iter().all(|option| !option.name.starts_with("--ntasks"));
    let number = |number: Option<u32>| number.map(|number| number.to_string());
    let optional = |option: Option<(&'static str, String)>| {
        option.map_or(("", None), |(name, value)| (name, Some(value)))
    };
    let kills = dependency.is_some() && native.iter().all(|option| option.name != "--kill-on-invalid-dep");
    let stderr = streams.stderr.as_ref().or(spec.stderr.as_ref().and(Some(&streams.stdout)));
    let with_values = [
        ("--job-name", Some(spec.display_name().to_owned())),
        ("--partition", spec.queue.clone()),
        ("--account", spec.account.clone()),
        ("--qos", spec.qos.clone()),
        ("--reservation", spec.reservation.clone()),
        ("--nodes", number(spec.nodes)),
        ("--ntasks", number(spec.tasks.or(needs_tasks.then(|| spec.layout().tasks)))),
        ("--ntasks-per-node", number(spec.tasks_per_node)),
        ("--cpus-per-task", number(spec.cpus_per_task)),
        optional(memory(spec)),
        ("--gres", list(gres, ",")),
        optional(gpus),
        ("--constraint", constraint(features.collect())),
        ("--exclude", exclude),
        (
            "--time",
            spec.time_limit
                .map(whole_minutes)
                .map(|minutes| format!("{:02}:{:02}:00", minutes / 60, minutes % 60)),
        ),
        ("--begin", begin(spec)),
        (
            "--signal",
            spec.warning.map(|warning| {
                format!("B:{}@{}", values::signal_word(warning.signal), warning.before.as_secs())
            }),
        ),
        ("--array", spec.array.as_ref().map(ToString::to_string)),
        ("--dependency", dependency),
        ("--kill-on-invalid-dep", kills.then(|| "yes".into())),
        ("--chdir", Some(submission.workdir().to_owned())),
        ("--input", path("stdin", "--input", streams.stdin.as_ref())?),
        ("--output", path("stdout", "--output", Some(&streams.stdout))?),
        ("--error", path("stderr", "--error", stderr)?),
        ("--comment", submission.comment().map(Into::into)),
    ];
    let flags = [
        ("--exclusive", spec.exclusive),
        ("--hold", spec.hold),
        ("--requeue", spec.requeue == Some(true)),
        ("--no-requeue", spec.requeue == Some(false)),
    ];
    let with_values =
        with_values.into_iter().filter_map(|(name, value)| Some(Native::slurm(name).value(value?)));
    let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| Native::slurm(name));
    Ok(SbatchOptions { typed: with_values.chain(flags).collect(), native })
}

fn memory(spec: &JobSpec) -> Option<(&'static str, String)> {
    let (name, mib) = match spec.memory? {
        HostMemory::PerNode(size) => ("--mem", size.as_mib()),
        HostMemory::PerTask(size) => {
            ("--mem-per-cpu", size.as_mib().div_ceil(spec.layout().cpus_per_task.into()))
        }
        HostMemory::PerCpu(size) => ("--mem-per-cpu", size.as_mib()),
        HostMemory::PerGpu(size) => ("--mem-per-gpu", size.as_mib()),
    };
    // sbatch has no unit above T.
    let size = Memory::mib(mib).to_string();
    Some((name, if size.ends_with('P') { format!("{mib}M") } else { size }))
}

fn begin(spec: &JobSpec) -> Option<String> {
    let time = spec.start_time?.duration_since(UNIX_EPOCH).ok()?;
    let seconds = time.as_secs() + u64::from(time.subsec_nanos() > 0);
    (seconds > 1_000_000_000).then(|| format!("uts{seconds}"))
}

/// The entries of `--gres`, and any other option that asks for the GPUs.
fn gpus(submission: &Submission) -> (Vec<String>, Option<(&'static str, String)>) {
    let Some(plan) = submission.gpus() else { return (Vec::new(), None) };
    let amount = plan.card.iter().fold(plan.count.to_string(), |count, card| format!("{card}:{count}"));
    match (plan.unit, plan.scope, plan.option) {
        (GpuUnit::Shard, ..) => (vec![format!("shard:{amount}")], None),
        (GpuUnit::MpsShare, ..) => (vec![format!("mps:{amount}")], None),
        (_, GpuScope::Node, Some(GpuOption::Gpus)) if submission.spec().layout().nodes == Some(1) => {
            (Vec::new(), Some(("--gpus", amount)))
        }
        (_, GpuScope::Node, option) if option != Some(GpuOption::Gpus) => {
            (vec![format!("gpu:{amount}")], None)
        }
        (_, GpuScope::Node, _) => (Vec::new(), Some(("--gpus-per-node", amount))),
        (_, GpuScope::Task, _) => (Vec::new(), Some(("--gpus-per-task", amount))),
        (_, GpuScope::Job, _) => (Vec::new(), Some(("--gpus", amount))),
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

/// The field that an option says the same as, or the opposite of.
pub(crate) fn feature_of(long: &str, value: &str) -> Option<Feature> {
    Some(match long {
        "partition" => Feature::Queue,
        "account" => Feature::Account,
        "qos" => Feature::Qos,
        "reservation" => Feature::Reservation,
        "nodes" => Feature::Nodes,
        "ntasks" => Feature::Tasks,
        "ntasks-per-node" => Feature::TasksPerNode,
        "cpus-per-task" | "cpus-per-gpu" => Feature::CpusPerTask,
        "mem" | "mem-per-cpu" | "mem-per-gpu" => Feature::Memory,
        "gpus" | "gpus-per-node" | "gpus-per-task" | "gpus-per-socket" => Feature::Gpus,
        "gres" | "tres-per-task" if names_gpus(value) => Feature::Gpus,
        "time" => Feature::TimeLimit,
        "begin" => Feature::StartTime,
        "exclusive" | "oversubscribe" => Feature::Exclusive,
        "requeue" | "no-requeue" => Feature::Requeue,
        "signal" => Feature::Warning,
        _ => return None,
    })
}

/// Gives an option its full name, and refuses it where it would undo a field. One from a script gives way instead.
pub(crate) fn checked(option: &Native, spec: &JobSpec) -> Result<Option<Native>> {
    let Some(known) = options::find(&option.name)? else { return Ok(Some(option.clone())) };
    let refuse =
        |cause: &str, hint: &str| Err(Error::invalid("native", format!("{option} {cause}")).with_hint(hint));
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
        long => match feature_of(long, option.value.as_deref().unwrap_or_default()) {
            Some(feature) => (feature.field().unwrap_or_default(), feature.is_set_in(spec)),
            None => ("", false),
        },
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
