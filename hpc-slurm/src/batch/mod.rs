//! Reading and writing `#SBATCH` scripts.
//!
//! slurmrestd ignores a script's directives. Read the script first, and it runs the same on every backend.
//!
//! ```
//! use hpc_slurm::{Profile, batch::{self, Source}};
//!
//! let script = "#!/bin/bash\n#SBATCH -p gpu --gres=gpu:a100:2 # two cards\n#SBATCH --time 90\n./train\n";
//! let spec = batch::read(&Source::new(script))?.spec;
//! assert_eq!(spec.gpus.as_ref().unwrap().to_string(), "2 a100 GPUs");
//!
//! let written = batch::write(&spec.account("physics"), &Profile::default())?;
//! assert!(written.text.contains("#SBATCH --account=physics\n#SBATCH --gres=gpu:a100:2\n"));
//! # Ok::<(), hpc_slurm::Error>(())
//! ```

mod arguments;
mod fields;
#[cfg(feature = "testing")]
mod model;
mod other_headers;
mod read;
mod variables;

pub use arguments::{apply_arguments, apply_arguments_for, words_of_option};
pub use hpc_core::batch::*;
use hpc_core::{Card, Family, GpuMode, JobSpec, Native, Profile, Result, backend::Syntax};
pub(crate) use read::options_in;
pub use read::read;

use crate::{Slurm, lower};

/// How sbatch reads a script: `#SBATCH` lines count until the first command.
pub const SYNTAX: Syntax = {
    let mut syntax = Syntax::new(Family::Slurm, "#SBATCH");
    syntax.older_marker = Some("#SLURM");
    syntax.borrowed_markers = &["#BSUB", "#PBS"];
    syntax.variable_prefix = Some("SLURM_");
    syntax.stand_ins = &[
        ("SLURM_ARRAY_TASK_ID", "$HPC_ARRAY_INDEX"),
        ("SLURM_ARRAY_JOB_ID", "${HPC_JOB_ID%_*}"),
        ("SLURM_JOB_ID", "$HPC_JOB_ID"),
        ("SLURM_JOBID", "$HPC_JOB_ID"),
    ];
    syntax.launchers = &["srun", "sbcast"];
    syntax.task_launcher = "srun";
    syntax
};

/// Writes a spec as a script for `sbatch`, with plain directives and no wrapper.
pub fn write(spec: &JobSpec, profile: &Profile) -> Result<Written> {
    let mut spec = spec.clone();
    let remarks = if profile.gpus.cards.is_empty() { use_usual_gpus(&mut spec) } else { Vec::new() };
    let mut written = SYNTAX.write(&spec, &Slurm::rules(), profile, |submission| {
        let (mut job, streams) = (lower::lower(submission)?, submission.streams());
        let number = if spec.array.is_some() { "%A" } else { "%j" };
        let path = |path: Option<_>, original: &Option<std::path::PathBuf>| {
            Some(Syntax::path(path?, original.as_ref()?, |text| text.replace('%', "%%"), number, "%a"))
        };
        job.replace("--input", path(streams.stdin.as_ref(), &spec.stdin));
        job.replace("--output", path(Some(&streams.stdout), &spec.stdout));
        job.replace("--error", path(streams.stderr.as_ref(), &spec.stderr));
        job.replace("--chdir", spec.workdir.as_ref().map(|path| path.display().to_string()));
        job.replace("--job-name", submission.spec().name.clone());
        let line = |option: &Native| match &option.value {
            Some(value) => Ok(format!("{}={}", option.name, SYNTAX.quote(value)?)),
            None => Ok(option.name.clone()),
        };
        job.iter().map(line).collect()
    })?;
    written.remarks.extend(remarks);
    Ok(written)
}

/// With no cluster to ask, a card can only be given its usual name. Gives a remark on each change.
fn use_usual_gpus(spec: &mut JobSpec) -> Vec<String> {
    let mut remarks = Vec::new();
    let Some(gpus) = &mut spec.gpus else { return remarks };
    if gpus.as_written.as_ref().is_some_and(|option| option.family == Family::Slurm) {
        return remarks;
    }
    if gpus.mode == GpuMode::Shared {
        remarks.push(
            "the shared GPU is written as a whole one; where the site has shards, use --gres=shard:N".into(),
        );
        gpus.mode = GpuMode::Dedicated;
    }
    if let [name] = &mut gpus.cards[..]
        && let Some(card) = Card::named(name).filter(|card| card.name != name)
    {
        remarks.push(format!(
            "card {name} is written as {}: check the site's name with `sinfo -o %G`",
            card.name
        ));
        *name = card.name.to_owned();
    }
    remarks
}
