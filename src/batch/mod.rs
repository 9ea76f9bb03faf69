//! Batch scripts of either kind.
//!
//! ```
//! use hpc_sdk::{Family, Profile, batch::{self, Source}};
//!
//! let script = Source::new("#!/bin/bash\n#SBATCH --time=90 --gres=gpu:t4:1\necho $SLURM_JOB_ID\n");
//! let converted = batch::convert(script, Family::Lsf, &Profile::default())?;
//! assert!(converted.text.contains("#BSUB -W 1:30\n") && converted.text.contains("gmodel=TeslaT4"));
//! assert_eq!(converted.remarks, ["line 3: $SLURM_JOB_ID belongs to Slurm"]);
//! # Ok::<(), hpc_sdk::Error>(())
//! ```

mod equivalents;

pub use hpc_core::batch::*;
use hpc_core::{
    Error, Family, JobSpec, Native, Profile, Program, Result,
    backend::{OptionRole, Syntax},
};
use hpc_lsf::batch::SYNTAX as LSF;
use hpc_slurm::batch::SYNTAX as SLURM;

/// Reads a script by the rules of the scheduler that it was written for. One with both kinds of directive is read
/// as its target would read it.
///
/// With another scheduler as the target, the variables for the job's id and array index are still set.
pub fn read(source: &Source) -> Result<Reading> {
    let (mut reading, syntax) = read_directives(source)?;
    if source.target.is_some_and(|family| family != syntax.family) {
        reading.stand_in_for(syntax, source);
    }
    Ok(reading)
}

/// Whether a script has `#SBATCH` or `#BSUB` lines.
pub fn has_directives(source: &Source) -> bool {
    SLURM.is_used_in(&source.text) || LSF.is_used_in(&source.text)
}

/// Applies arguments of `sbatch` to a job for any scheduler, as a script's directives would be.
///
/// ```
/// use hpc_sdk::{Family, batch, prelude::*};
///
/// let spec = batch::apply_sbatch_arguments(Family::Lsf, JobSpec::new("train"), &["-p", "gpu", "-t", "30"])?.spec;
/// assert_eq!((spec.queue.as_deref(), spec.time_limit.map(|limit| limit.as_secs())), (Some("gpu"), Some(1800)));
/// # Ok::<(), hpc_sdk::Error>(())
/// ```
///
/// # Errors
///
/// [`Invalid`](hpc_core::ErrorKind::Invalid), with the argument, for a mistake in one.
pub fn apply_sbatch_arguments(
    target: Family,
    spec: JobSpec,
    arguments: &[impl AsRef<str>],
) -> Result<Reading> {
    let mut reading =
        hpc_slurm::batch::apply_arguments_for(target, spec, arguments.iter().map(AsRef::as_ref))?;
    if target != Family::Slurm {
        equivalents::translate(&mut reading, target);
    }
    Ok(reading)
}

fn read_directives(source: &Source) -> Result<(Reading, Syntax)> {
    let is_for_lsf = LSF.is_used_in(&source.text)
        && (source.target == Some(Family::Lsf) || !SLURM.is_used_in(&source.text));
    let (reading, syntax) = if is_for_lsf {
        (hpc_lsf::batch::read(source), LSF)
    } else {
        (hpc_slurm::batch::read(source), SLURM)
    };
    let mut reading = reading.map_err(|error| {
        error.during(format!("read {}", source.file_name.as_deref().unwrap_or("the script")))
    })?;
    if let Some(family) = source.target.filter(|family| *family != syntax.family) {
        equivalents::translate(&mut reading, family);
    }
    Ok((reading, syntax))
}

/// Writes a script for a scheduler. What has no equivalent there is left out, and listed in the remarks.
///
/// # Errors
///
/// [`Unsupported`](hpc_core::ErrorKind::Unsupported) if the script would lose its GPUs or its number of nodes.
pub fn convert(mut source: Source, to: Family, profile: &Profile) -> Result<Written> {
    let file_name = source.file_name.clone();
    // An array's numbers stay as they are written, whichever way it goes.
    let is_lsf_to_lsf = to == Family::Lsf && LSF.is_used_in(&source.text);
    source.target = Some(to);
    source.variables.clear();
    let (mut reading, _) = read_directives(&source)?;
    if let Some(array) = reading.spec.array.as_mut().filter(|_| is_lsf_to_lsf) {
        let elements = hpc_core::Array::of(array.indices().into_iter().map(|index| index + 1));
        *array = array.throttle().into_iter().fold(elements, hpc_core::Array::max_running);
    }
    reading.spec.name.take_if(|name| Some(&*name) == file_name.as_ref());
    refuse_losses(&reading.spec, to)?;
    equivalents::keep_appending(&mut reading.spec, to);
    let other = if to == Family::Lsf { SLURM } else { LSF };
    reading.spec.program = Program::Script(other.without_directives(&source.text));
    let mut written = match to {
        Family::Slurm => hpc_slurm::batch::write(&reading.spec, profile),
        Family::Lsf => hpc_lsf::batch::write(&reading.spec, profile),
        _ => {
            Err(Error::invalid("to", format!("{to} has no scripts of its own")).with_hint("use slurm or lsf"))
        }
    }?;
    written.remarks.extend(other.remarks_on_own_words(&source.text));
    written.remarks.splice(0..0, reading.remarks);
    Ok(written)
}

/// Refuses a job whose GPUs or nodes are asked for by an option that has found no equivalent.
fn refuse_losses(spec: &JobSpec, to: Family) -> Result<()> {
    let is_essential = |option: &&Native| {
        let rules =
            if option.family == Family::Lsf { hpc_lsf::Lsf::rules() } else { hpc_slurm::Slurm::rules() };
        // A site may count GPUs by a resource of its own.
        let reserves_gpus =
            option.value.iter().any(|text| text.starts_with("rusage[") && text.contains("gpu"));
        let asks_for_gpus = reserves_gpus
            || matches!((rules.role_of)(option), OptionRole::GpusOnEachNode | OptionRole::GpusAnywhere);
        let spreads = option.name == "-R"
            && option.value.iter().any(|text| text.contains("ptile") || text.contains("*{"));
        (asks_for_gpus && spec.gpus.is_none())
            || spreads
            || matches!(option.name.as_str(), "--nodes" | "-nnodes" | "-n")
    };
    let Some(option) = spec.native.iter().filter(|option| option.family != to).find(is_essential) else {
        return Ok(());
    };
    let value = option.value.as_deref().unwrap_or_default();
    let cause = format!(
        "{option} with {value:?} has no equivalent on {to}, and the job would lose its GPUs or nodes"
    );
    Err(Error::unsupported("native", cause)
        .with_hint("write it as a plain count first")
        .during("convert the script"))
}
