//! Arguments of sbatch, laid over a spec.

use hpc_core::{
    Family, GpuMode, GpuRequest, JobSpec, Native, Result,
    backend::{Feature, Word},
    batch::Reading,
};

use super::read::{Directive, directives, in_effect, name_in, set_fields};
use crate::{lower::feature_of, options};

/// Applies arguments of `sbatch` to a spec, as an engine takes them from its user's settings.
///
/// They are read as a script's directives are. Each overrides the field or native option that says the same, and the
/// rest of the spec stays. `--dependency` and `--export=ALL,...` add to what the spec has, and `--gres` replaces only
/// the resources that it names.
///
/// A GPU option that gives only a number changes only the count, so the spec's card, memory and mode still hold. Any
/// other goes to Slurm as written, with a remark if the spec had asked for more than a number.
///
/// ```
/// use hpc_slurm::{batch, prelude::*};
///
/// let spec = JobSpec::new("train").queue("cpu").memory(Memory::gib(4)).gpus(GpuRequest::new(1));
/// let spec = batch::apply_arguments(spec, ["-p", "gpu", "--mem-per-cpu=2G", "--mail-type=END"])?.spec;
/// assert_eq!(spec.queue.as_deref(), Some("gpu"));
/// assert_eq!(spec.memory, Some(HostMemory::PerCpu(Memory::gib(2))));
/// assert_eq!((spec.gpus, spec.native), (Some(GpuRequest::new(1)), vec![Native::slurm("--mail-type=END")]));
/// # Ok::<(), hpc_slurm::Error>(())
/// ```
///
/// # Errors
///
/// [`Invalid`](hpc_core::ErrorKind::Invalid), with the argument, for a misspelt option, a wrong value, a word that is
/// no option, or an option such as `--wrap` with which sbatch would do something else.
pub fn apply_arguments<S: Into<String>>(
    spec: JobSpec,
    arguments: impl IntoIterator<Item = S>,
) -> Result<Reading> {
    apply_arguments_for(Family::Slurm, spec, arguments)
}

/// [`apply_arguments`] for a job that goes to any scheduler. On another than Slurm, an argument sets a typed field even
/// where its meaning is only close.
///
/// # Errors
///
/// Those of [`apply_arguments`].
pub fn apply_arguments_for<S: Into<String>>(
    target: Family,
    spec: JobSpec,
    arguments: impl IntoIterator<Item = S>,
) -> Result<Reading> {
    let directives = Word::of_arguments(arguments).and_then(directives).map(in_effect);
    directives
        .and_then(|directives| lay_over(spec, directives, target == Family::Slurm))
        .map_err(|error| error.during("apply the arguments for sbatch"))
}

/// How many words of a command line an option of sbatch takes, given its first: 2 if its value is the next word, and
/// else 1. `None` if sbatch has no such option.
///
/// ```
/// use hpc_slurm::batch::words_of_option;
///
/// assert_eq!(["-p", "-pgpu", "--exclusive", "--fast"].map(words_of_option), [Some(2), Some(1), Some(1), None]);
/// ```
pub fn words_of_option(first: &str) -> Option<usize> {
    let needs_value = |known: options::Known| known.takes == options::Takes::Value;
    if first.starts_with("--") {
        let known = options::find(first.split('=').next()?).ok()??;
        return Some(1 + usize::from(needs_value(known) && !first.contains('=')));
    }
    let letters = first.strip_prefix('-').filter(|letters| !letters.is_empty())?;
    for (at, letter) in letters.char_indices() {
        let known = options::find(&format!("-{letter}")).ok()??;
        if known.takes != options::Takes::Nothing {
            return Some(1 + usize::from(needs_value(known) && at + 1 == letters.len()));
        }
    }
    Some(1)
}

pub(super) fn lay_over(mut spec: JobSpec, directives: Vec<Directive>, is_at_home: bool) -> Result<Reading> {
    let is_particular = |gpus: &GpuRequest| !gpus.is_for_any_gpu() || gpus.mode != GpuMode::Dedicated;
    let particular_gpus = spec.gpus.clone().filter(is_particular);
    for directive in &directives {
        make_way(&mut spec, &directive.long, directive.value.as_deref().unwrap_or_default());
    }
    spec.name = name_in(&directives).or(spec.name);
    let is_given = |long: &str| directives.iter().any(|directive| directive.long == long);
    // Beside the spec's own number of tasks, this would only be an upper limit.
    if is_given("ntasks-per-node") && spec.nodes.is_some() {
        spec.tasks = None;
    }
    let counts =
        [("ntasks-per-node", Feature::TasksPerNode), ("ntasks", Feature::Tasks), ("nodes", Feature::Nodes)];
    let own_counts: Vec<Feature> =
        counts.into_iter().filter(|(long, _)| !is_given(long)).map(|(_, own)| own).collect();
    let mut reading = set_fields(spec.into(), directives, is_at_home)?;
    match (particular_gpus, &mut reading.spec.gpus) {
        (None, _) => {}
        (Some(own), Some(gpus)) if own == *gpus => {}
        (Some(mut own), Some(gpus)) if gpus.is_for_any_gpu() => {
            (own.count, own.scope, own.as_written) = (gpus.count, gpus.scope, None);
            *gpus = own;
        }
        (Some(own), _) => reading.remarks.push(format!("the arguments replace the request for {own}")),
    }
    // The spec's own counts give way as far as they contradict those that were given.
    if own_counts.len() < counts.len() {
        for feature in own_counts {
            if !counts_agree(&reading.spec) {
                feature.clear(&mut reading.spec);
            }
        }
    }
    Ok(reading)
}

fn counts_agree(spec: &JobSpec) -> bool {
    let (Some(nodes), Some(tasks)) = (spec.nodes, spec.tasks) else { return true };
    tasks >= nodes && spec.tasks_per_node.is_none_or(|each| each.saturating_mul(nodes) == tasks)
}

/// Takes out of a spec what an option overrides.
fn make_way(spec: &mut JobSpec, long: &str, value: &str) {
    let has_no_gres = long == "gres" && value.eq_ignore_ascii_case("none");
    let feature = if has_no_gres { Some(Feature::Gpus) } else { feature_of(long, value) };
    match (long, feature) {
        (_, Some(feature)) => feature.clear(spec),
        ("constraint", _) => spec.features.clear(),
        ("exclude", _) => spec.excluded_nodes.clear(),
        ("input", _) => spec.stdin = None,
        ("output", _) => spec.stdout = None,
        ("error", _) => spec.stderr = None,
        _ => {}
    }
    if long == "tres-per-task" && value.split(',').any(|entry| entry.starts_with("cpu")) {
        spec.cpus_per_task = None;
    }
    let resource = |entry: &str| entry.split([':', '=']).next().map(str::to_owned);
    let is_overridden = |earlier: &Native| {
        let Ok(Some(known)) = options::find(&earlier.name) else {
            return earlier.name.strip_prefix("--") == Some(long);
        };
        let own = earlier.value.as_deref().unwrap_or_default();
        match known.long {
            "dependency" => false,
            _ if feature.is_some() && feature_of(known.long, own) == feature => true,
            "gres" => {
                long == "gres"
                    && (has_no_gres || value.split(',').any(|entry| resource(entry) == resource(own)))
            }
            other => other == long,
        }
    };
    // So that one resource can be replaced, each stands alone.
    let mut kept = Vec::new();
    for option in spec.native.drain(..) {
        match &option.value {
            Some(list) if option.name == "--gres" => {
                kept.extend(list.split(',').map(|entry| option.clone().value(entry)))
            }
            _ => kept.push(option),
        }
    }
    kept.retain(|option| option.family != Family::Slurm || !is_overridden(option));
    spec.native = kept;
}
