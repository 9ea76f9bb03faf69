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

mod fields;
mod other_headers;
mod read;
mod variables;

pub use hpc_core::batch::*;
use hpc_core::{JobSpec, Profile, Result, backend::Syntax};
pub(crate) use read::options_in;
pub use read::read;

use crate::{cli::sbatch, lower};

/// Writes a spec as a script for `sbatch`, with plain directives and no wrapper.
pub fn write(spec: &JobSpec, profile: &Profile) -> Result<Written> {
    let syntax = Syntax::SLURM;
    syntax.write(spec, profile, |submission| {
        let (mut job, streams) = (lower::lower(submission)?, submission.streams());
        let number = if spec.array.is_some() { "%A" } else { "%j" };
        let path = |path: Option<_>, original: &Option<std::path::PathBuf>| {
            Some(Syntax::path(path?, original.as_ref()?, |text| text.replace('%', "%%"), number, "%a"))
        };
        job.stdin = path(streams.stdin.as_ref(), &spec.stdin);
        job.stdout = path(Some(&streams.stdout), &spec.stdout);
        job.stderr = path(streams.stderr.as_ref(), &spec.stderr);
        job.workdir = spec.workdir.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
        let is_wanted = |(name, _): &(String, _)| {
            (name != "--chdir" || spec.workdir.is_some()) && (name != "--job-name" || spec.name.is_some())
        };
        let line = |(name, value): (String, Option<String>)| {
            value.map_or(Ok(name.clone()), |value| Ok(format!("{name}={}", syntax.quote(&value)?)))
        };
        sbatch::options(job).into_iter().filter(is_wanted).map(line).collect()
    })
}
