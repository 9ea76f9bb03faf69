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
use hpc_core::{Error, Family, Native, Profile, Program, Result, backend::Syntax};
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
    source
        .target
        .into_iter()
        .filter(|family| *family != syntax.family)
        .for_each(|family| translate_mail(&mut reading, family));
    Ok((reading, syntax))
}

/// Mail has no typed field, and nearly every script asks for it.
fn translate_mail(reading: &mut Reading, to: Family) {
    let is_mail = |option: &mut Native| {
        matches!(option.name.as_str(), "--mail-user" | "--mail-type" | "-u" | "-B" | "-N")
    };
    let mail: Vec<Native> = reading.spec.native.extract_if(.., is_mail).collect();
    let address = mail
        .iter()
        .find(|option| matches!(option.name.as_str(), "--mail-user" | "-u"))
        .and_then(|option| option.value.clone());
    let types = mail
        .iter()
        .filter(|option| option.name == "--mail-type")
        .filter_map(|option| option.value.as_deref())
        .collect::<String>()
        .to_uppercase();
    let wants = |flag: &str, words: &[&str]| {
        mail.iter().any(|option| option.name == flag) || words.iter().any(|word| types.contains(word))
    };
    let events = [
        ("-B", "BEGIN", wants("-B", &["BEGIN", "ALL"])),
        ("-N", "END,FAIL", wants("-N", &["END", "FAIL", "ALL"])),
    ];
    let (flags, types): (Vec<&str>, Vec<&str>) =
        events.into_iter().filter(|event| event.2).map(|event| (event.0, event.1)).unzip();
    let native = &mut reading.spec.native;
    match to {
        Family::Lsf => native.extend(
            address
                .map(|address| Native::lsf("-u").value(address))
                .into_iter()
                .chain(flags.into_iter().map(Native::lsf)),
        ),
        Family::Slurm => {
            native.extend(address.map(|address| Native::slurm("--mail-user").value(address)));
            native.extend((!types.is_empty()).then(|| Native::slurm("--mail-type").value(types.join(","))));
        }
        _ => reading
            .remarks
            .extend(mail.first().map(|option| format!("{option} has no effect, since {to} sends no mail"))),
    }
}

/// Writes a script for a scheduler. What has no equivalent there is left out, and listed in the remarks.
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
