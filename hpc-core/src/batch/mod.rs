//! Batch scripts as people write them, with `#SBATCH` or `#BSUB` lines.
//!
//! This is what both kinds share. `hpc_slurm::batch` and `hpc_lsf::batch` read and write each.

mod directives;
mod write;

pub use directives::{Syntax, Word};
pub use write::Written;

use crate::{Family, JobSpec, text};

/// A script to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// Its text, [`clean`](text::clean)ed.
    pub text: String,
    /// The name of its file, which a job with no other takes.
    pub file_name: Option<String>,
    /// A name that outranks the script's own, in the names of its logs too.
    pub name: Option<String>,
    /// The scheduler that the job is for, where that is not the script's own. Directives are then turned into
    /// typed fields even where their meaning is only close.
    pub target: Option<Family>,
}

impl Source {
    /// A script with this text.
    pub fn new(text: &str) -> Self {
        Self { text: text::clean(text).into_owned(), file_name: None, name: None, target: None }
    }

    /// The script in a file of up to 16 MiB.
    pub async fn load(path: impl AsRef<std::path::Path>) -> crate::Result<Self> {
        let text = text::read_file(path.as_ref(), JobSpec::MAX_SCRIPT_BYTES as u64).await?;
        let file_name = path.as_ref().file_name().map(|name| name.to_string_lossy().into_owned());
        Ok(Self { text, file_name, name: None, target: None })
    }

    /// Says which scheduler the job is for.
    pub fn target(self, family: Family) -> Self {
        Self { target: Some(family), ..self }
    }
}

/// What a script asks for.
///
/// A directive with no typed field is a [`Native`](crate::Native) with its line. Setting the typed field that
/// it stands for replaces it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The job.
    pub spec: JobSpec,
    /// Lines that look like directives and have no effect, and choices that were made.
    pub remarks: Vec<String>,
}

impl Reading {
    /// A job that runs the script, and asks for nothing yet.
    pub fn new(source: &Source) -> Self {
        Self { spec: JobSpec::script(&source.text), remarks: Vec::new() }
    }
}

/// Variables that a script may count on, and bash for their values under any scheduler.
const STAND_INS: [(&str, &str); 6] = [
    ("$SLURM_ARRAY_TASK_ID", "$HPC_ARRAY_INDEX"),
    ("$SLURM_ARRAY_JOB_ID", "${HPC_JOB_ID%_*}"),
    ("$SLURM_JOB_ID", "$HPC_JOB_ID"),
    ("$SLURM_JOBID", "$HPC_JOB_ID"),
    ("$LSB_JOBINDEX", "${HPC_ARRAY_INDEX:-0}"),
    ("$LSB_JOBID", "${HPC_JOB_ID%_*}"),
];

impl Reading {
    /// For a script that goes to another scheduler than its own: sets the variables for the job's id and index that
    /// it uses, and remarks on its other variables and launchers.
    pub fn stand_in_for(&mut self, syntax: Syntax, source: &Source) {
        let mut seen = std::collections::HashSet::new();
        for (number, line) in (1..).zip(source.text.lines()) {
            for word in syntax.own_words(line).into_iter().filter(|word| seen.insert(word.clone())) {
                match STAND_INS.iter().find(|(name, _)| *name == word) {
                    Some((name, value)) => self.spec.setup.push(format!("export {}={value}", &name[1..])),
                    None => self.remarks.push(syntax.belongs(number, &word) + ", and is missing here"),
                }
            }
        }
    }
}
