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

pub use hpc_core::batch::*;
use hpc_core::{Error, Family, Profile, Result};

/// Reads a script by the rules of the scheduler that it was written for. One with both kinds of directive is read
/// as its target would read it.
pub fn read(source: &Source) -> Result<Reading> {
    let is_for_lsf = Syntax::LSF.is_used_in(&source.text)
        && (source.target == Some(Family::Lsf) || !Syntax::SLURM.is_used_in(&source.text));
    let reading = if is_for_lsf { hpc_lsf::batch::read(source) } else { hpc_slurm::batch::read(source) };
    reading.map_err(|error| {
        error.during(format!("read {}", source.file_name.as_deref().unwrap_or("the script")))
    })
}

/// Writes a script for a scheduler. What has no equivalent there is left out, and listed in the remarks.
pub fn convert(mut source: Source, to: Family, profile: &Profile) -> Result<Written> {
    let file_name = source.file_name.clone();
    // An array's numbers stay as they are written, whichever way it goes.
    let is_lsf_to_lsf = to == Family::Lsf && Syntax::LSF.is_used_in(&source.text);
    source.target = Some(to);
    let mut reading = read(&source)?;
    if let Some(array) = reading.spec.array.as_mut().filter(|_| is_lsf_to_lsf) {
        let elements = hpc_core::Array::of(array.indices().into_iter().map(|index| index + 1));
        *array = array.throttle().into_iter().fold(elements, hpc_core::Array::max_running);
    }
    reading.spec.name.take_if(|name| Some(&*name) == file_name.as_ref());
    let mut written = match to {
        Family::Slurm => hpc_slurm::batch::write(&reading.spec, profile),
        Family::Lsf => hpc_lsf::batch::write(&reading.spec, profile),
        _ => {
            Err(Error::invalid("to", format!("{to} has no scripts of its own")).with_hint("use slurm or lsf"))
        }
    }?;
    written.remarks.splice(0..0, reading.remarks);
    Ok(written)
}
