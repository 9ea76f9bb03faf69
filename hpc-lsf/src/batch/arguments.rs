//! Arguments of bsub, laid over a spec.

use hpc_core::{
    Family, GpuMode, GpuRequest, GpuScope, HostMemory, JobSpec, Native, Result,
    backend::{Feature, Word},
    batch::Reading,
    units::whole_minutes,
};

use super::read::{options, sections, set_fields};
use crate::{bsub::NEVER, gpu};

/// Applies arguments of `bsub` to a spec, as an engine takes them from its user's settings.
///
/// They are read as a script's directives are. Each overrides the field or native option that says the same, and the
/// rest of the spec stays. `-w`, `-f` and a `select` section add to what the spec has. `rusage` replaces only the resources
/// that it names, and `-gpu` only the keys.
///
/// ```
/// use hpc_lsf::{batch, prelude::*};
///
/// let spec = JobSpec::new("train").queue("normal").memory(Memory::gib(4));
/// let spec = batch::apply_arguments(spec, ["-q", "gpu", "-R", "rusage[mem=8000]"])?.spec;
/// assert_eq!((spec.queue.as_deref(), spec.memory), (Some("gpu"), None));
/// assert_eq!(spec.native, [Native::lsf("-R").value("rusage[mem=8000]")]);
/// # Ok::<(), hpc_lsf::Error>(())
/// ```
///
/// # Errors
///
/// [`Invalid`](hpc_core::ErrorKind::Invalid), with the argument, for an unknown option, a wrong value, or an option
/// such as `-K` with which bsub would do something else.
pub fn apply_arguments<S: Into<String>>(
    spec: JobSpec,
    arguments: impl IntoIterator<Item = S>,
) -> Result<Reading> {
    Word::of_arguments(arguments)
        .and_then(options)
        .and_then(|options| lay_over(spec, options, true))
        .map_err(|error| error.during("apply the arguments for bsub"))
}

pub(super) fn lay_over(mut spec: JobSpec, options: Vec<(Native, Word)>, is_at_home: bool) -> Result<Reading> {
    let (mut remarks, mut rest) = (Vec::new(), Vec::new());
    for (option, word) in options {
        if NEVER.contains(&option.name.as_str()) && option.name != "-L" {
            return Err(word.error("it changes what bsub does, not the job").with_hint("leave it out"));
        }
        if option.name == "-gpu" && change_gpus(&mut spec, option.value.as_deref().unwrap_or_default()) {
            continue;
        }
        let gpus = spec.gpus.clone();
        for part in parts(&option) {
            remarks.extend(remark_on_joined_resources(&spec, &part));
            make_way(&mut spec, &part);
        }
        if let Some(gpus) = gpus
            && spec.gpus.is_none()
            && !gpus.is_for_any_gpu()
        {
            remarks.push(format!("the arguments replace the request for {gpus}"));
        }
        // For another scheduler, each part that a field can say should be read.
        let options = if is_at_home { vec![option] } else { parts(&option) };
        rest.extend(options.into_iter().map(|option| (option, word.clone())));
    }
    let (name, mut reading) = (spec.name.clone(), Reading::from(spec));
    reading.remarks = remarks;
    set_fields(&mut reading, rest, is_at_home)?;
    reading.spec.name = reading.spec.name.or(name);
    Ok(reading)
}

/// Resources that are joined by `||` or a duration cannot be parted, so replacing one replaces them all.
fn remark_on_joined_resources(spec: &JobSpec, part: &Native) -> Option<String> {
    let setting = setting_of(part)?;
    let replaced = spec.native.iter().flat_map(parts).filter(|earlier| setting_of(earlier) == Some(setting));
    let mut values = replaced.filter_map(|earlier| earlier.value);
    let joined = values.find(|value| value.starts_with("rusage[") && value.matches('=').count() > 1)?;
    Some(format!("the arguments replace all of {joined}"))
}

/// Lays the keys of `-gpu` over the spec's own request, and says whether it could.
fn change_gpus(spec: &mut JobSpec, text: &str) -> bool {
    let (Some(own @ GpuRequest { as_written: None, .. }), Ok((given, rest))) =
        (&mut spec.gpus, gpu::parse(text))
    else {
        return false;
    };
    let text = text.to_ascii_lowercase();
    let keys: Vec<&str> = text.split(':').filter_map(|pair| Some(pair.split_once('=')?.0.trim())).collect();
    if keys.contains(&"num") {
        (own.count, own.scope) = (given.count, given.scope);
    }
    // By itself, `mode=shared` says nothing about other jobs.
    if keys.contains(&"j_exclusive") || given.mode != GpuMode::Shared {
        own.mode = given.mode;
    }
    if !given.cards.is_empty() {
        own.cards = given.cards;
    }
    (own.memory, own.vendor) = (given.memory.or(own.memory), given.vendor.or(own.vendor));
    if let Some(rest) = rest {
        spec.native.retain(|earlier| earlier.name != "-gpu");
        spec.native.push(rest);
    }
    true
}

/// A requirement as one option for each section and, where each stands by itself, for each reserved resource.
fn parts(option: &Native) -> Vec<Native> {
    let (Some(requirement), "-R") = (&option.value, option.name.as_str()) else {
        return vec![option.clone()];
    };
    let mut values = Vec::new();
    for section in sections(requirement) {
        match section.strip_prefix("rusage[").and_then(|rest| rest.strip_suffix(']')) {
            Some(list) if !["||", "(", "duration", "decay"].iter().any(|joins| list.contains(joins)) => {
                values.extend(list.split([':', ',']).map(|pair| format!("rusage[{}]", pair.trim())));
            }
            _ => values.push(section),
        }
    }
    values.into_iter().map(|value| option.clone().value(value)).collect()
}

/// What a [part](parts) sets, under one name for all the ways to set it. `None` for those that add up.
fn setting_of(part: &Native) -> Option<&str> {
    let value = part.value.as_deref().unwrap_or_default();
    Some(match part.name.as_str() {
        "-R" => match value.split_once('[')? {
            ("rusage", resource) if resource.starts_with("ngpus_") => "-gpu",
            ("rusage", resource) => resource.split('=').next()?,
            (section @ ("span" | "affinity"), _) => section,
            _ => return None,
        },
        "-w" | "-f" => return None,
        "-nnodes" => "-n",
        "-oo" => "-o",
        "-eo" => "-e",
        "-rn" => "-r",
        name => name,
    })
}

/// Takes out of a spec what a part of an option overrides.
fn make_way(spec: &mut JobSpec, part: &Native) {
    let Some(setting) = setting_of(part) else { return };
    let is_exact_count = part.name == "-n" && !part.value.as_ref().is_some_and(|value| value.contains(','));
    if matches!(setting, "-n" | "span") {
        count_in_slots(spec);
    }
    let features: &[Feature] = match setting {
        "-n" if is_exact_count && spec.nodes == Some(1) => &[Feature::TasksPerNode],
        "-n" if is_exact_count => &[Feature::Nodes, Feature::TasksPerNode],
        "-n" => &[Feature::Nodes, Feature::Tasks, Feature::TasksPerNode, Feature::CpusPerTask],
        "span" => {
            spec.tasks = Some(spec.layout().tasks).filter(|tasks| *tasks > 1);
            &[Feature::Nodes, Feature::TasksPerNode]
        }
        "affinity" => &[Feature::CpusPerTask],
        "-M" | "mem" => &[Feature::Memory],
        "-gpu" => &[Feature::Gpus],
        "-W" => &[Feature::TimeLimit],
        "-b" => &[Feature::StartTime],
        _ => &[],
    };
    for feature in features {
        feature.clear(spec);
    }
    match setting {
        "-i" => spec.stdin = None,
        "-o" => spec.stdout = None,
        "-e" => spec.stderr = None,
        // Each is half of a warning, and the other half stays.
        "-wa" | "-wt" => {
            if let Some(warning) = spec.warning.take() {
                spec.native.push(Native::lsf("-wa").value(warning.signal.name()));
                spec.native.push(Native::lsf("-wt").value(whole_minutes(warning.before).to_string()));
            }
        }
        _ => {}
    }
    let is_overridden =
        |earlier: &Native| earlier.family == Family::Lsf && setting_of(earlier) == Some(setting);
    for earlier in std::mem::take(&mut spec.native) {
        match parts(&earlier) {
            parts if parts.iter().any(is_overridden) => {
                spec.native.extend(parts.into_iter().filter(|part| !is_overridden(part)))
            }
            _ => spec.native.push(earlier),
        }
    }
}

/// The CPUs of a single task are LSF's slots on one host. What was counted for that task is then counted for the host.
fn count_in_slots(spec: &mut JobSpec) {
    if spec.layout().tasks > 1 || spec.cpus_per_task.is_none() {
        return;
    }
    (spec.tasks, spec.nodes, spec.tasks_per_node) = (spec.cpus_per_task.take(), Some(1), None);
    if let Some(gpus) = &mut spec.gpus {
        gpus.scope = GpuScope::Node;
    }
    if let Some(HostMemory::PerTask(size)) = spec.memory {
        spec.memory = Some(HostMemory::PerNode(size));
    }
}
