//! Arguments of bsub, laid over a spec.

use hpc_core::{
    Family, JobSpec, Native, Result,
    backend::{Feature, Word},
    batch::Reading,
};

use super::read::{options, sections, set_fields};
use crate::bsub::NEVER;

/// Applies arguments of `bsub` to a spec, as an engine takes them from its user's settings.
///
/// They are read as a script's directives are. Each overrides the field or native option that says the same, and the
/// rest of the spec stays. `-w`, `-f` and a `select` section add to what the spec has. `-gpu` goes to LSF as written.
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
    for (option, word) in &options {
        if NEVER.contains(&option.name.as_str()) && !matches!(option.name.as_str(), "-L" | "-env") {
            return Err(word.error("it changes what bsub does, not the job").with_hint("leave it out"));
        }
        make_way(&mut spec, option);
    }
    let (name, mut reading) = (spec.name.clone(), Reading::from(spec));
    set_fields(&mut reading, options, is_at_home)?;
    reading.spec.name = reading.spec.name.or(name);
    Ok(reading)
}

/// What an option sets, under one name for all the ways to set it. `None` for those that add up.
fn setting_of(option: &Native) -> Option<&str> {
    let value = option.value.as_deref().unwrap_or_default();
    let reserves = |resource: &str| {
        value.starts_with("rusage[")
            && value.split(['[', ':', ',', ' ']).any(|pair| pair.starts_with(resource))
    };
    Some(match option.name.as_str() {
        "-R" if reserves("ngpus_") => "-gpu",
        "-R" if reserves("mem=") => "mem",
        "-R" if value.starts_with("span[") => "span",
        "-R" if value.starts_with("affinity[") => "affinity",
        "-R" | "-w" | "-f" => return None,
        "-nnodes" => "-n",
        "-oo" => "-o",
        "-eo" => "-e",
        "-rn" => "-r",
        name => name,
    })
}

/// Takes out of a spec what an option overrides.
fn make_way(spec: &mut JobSpec, option: &Native) {
    let Some(setting) = setting_of(option) else { return };
    let value = option.value.as_deref().unwrap_or_default();
    let is_exact_count = option.name == "-n" && !value.contains(',');
    // The CPUs of a single task are LSF's slots on one host.
    if matches!(setting, "-n" | "span") && spec.layout().tasks == 1 && spec.cpus_per_task.is_some() {
        (spec.tasks, spec.nodes) = (spec.cpus_per_task.take(), Some(1));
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
        "-wa" | "-wt" => &[Feature::Warning],
        _ => &[],
    };
    for feature in features {
        feature.clear(spec);
    }
    match setting {
        "-i" => spec.stdin = None,
        "-o" => spec.stdout = None,
        "-e" => spec.stderr = None,
        _ => {}
    }
    // So that one section of a requirement can be replaced, each stands alone.
    let mut kept = Vec::new();
    for earlier in spec.native.drain(..) {
        match &earlier.value {
            Some(requirement) if earlier.name == "-R" => {
                kept.extend(sections(requirement).into_iter().map(|section| earlier.clone().value(section)));
            }
            _ => kept.push(earlier),
        }
    }
    kept.retain(|earlier| earlier.family != Family::Lsf || setting_of(earlier) != Some(setting));
    spec.native = kept;
}
