//! Batch scripts as people write them, with `#SBATCH` or `#BSUB` lines.
//!
//! This is what both kinds share. `hpc_slurm::batch` and `hpc_lsf::batch` read and write each.

pub(crate) mod directives;
mod write;

use directives::Syntax;
pub use write::Written;

use std::{collections::BTreeMap, ffi::OsString, fmt, path::PathBuf};

use crate::{
    Error, Family, JobSpec, Result, ScriptFile,
    runner::{Command, CommandRunner, EnvFilter},
    spec::validate::is_variable_name,
    text,
};

/// A script to read.
#[derive(Clone)]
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
    /// The environment that it is submitted from, where variables such as `SBATCH_GRES` stand for options.
    pub variables: BTreeMap<String, String>,
    path: Option<PathBuf>,
    /// The file's bytes, where they are not UTF-8.
    bytes: Option<Vec<u8>>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("text", &self.text).field("path", &self.path).finish_non_exhaustive()
    }
}

impl Source {
    /// A script with this text, and no variables.
    pub fn new(text: &str) -> Self {
        Self {
            text: text::clean(text).into_owned(),
            file_name: None,
            name: None,
            target: None,
            variables: BTreeMap::new(),
            path: None,
            bytes: None,
        }
    }

    /// The script in a file of up to 16 MiB, with this process's variables.
    ///
    /// Bytes that are not UTF-8 show as U+FFFD in [`text`](Self::text), and the job gets them unchanged.
    pub async fn load(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = text::clean_bytes(&text::read_bytes(path, JobSpec::MAX_SCRIPT_BYTES as u64).await?);
        Ok(Self {
            text: String::from_utf8_lossy(&bytes).into_owned(),
            file_name: path.file_name().map(|name| name.to_string_lossy().into_owned()),
            path: std::path::absolute(path).ok().filter(|path| path.to_str().is_some()),
            bytes: str::from_utf8(&bytes).is_err().then_some(bytes),
            ..Self::new("").with_own_variables()
        })
    }

    /// Takes this process's variables.
    pub fn with_own_variables(self) -> Self {
        let as_text =
            |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
        Self { variables: std::env::vars_os().filter_map(as_text).collect(), ..self }
    }

    /// Takes the variables of the host on which a runner submits, in place of this process's.
    pub async fn with_variables_of(self, runner: &dyn CommandRunner) -> Result<Self> {
        let mut command = Command::new("env", ["-0"]);
        command.filter = EnvFilter { remove: &[], keep: &["SLURM_HINT"] };
        let output = runner.run(&command).await?;
        if !output.is_success() {
            return Err(
                Error::protocol("env failed", &output.stderr).during("read the remote host's variables")
            );
        }
        let text = output.text();
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        Ok(Self { variables: pairs.map(|(name, value)| (name.into(), value.into())).collect(), ..self })
    }

    /// Says which scheduler the job is for.
    pub fn target(self, family: Family) -> Self {
        Self { target: Some(family), ..self }
    }
}

/// What a script, or a list of arguments, asks for.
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

impl From<JobSpec> for Reading {
    fn from(spec: JobSpec) -> Self {
        Self { spec, remarks: Vec::new() }
    }
}

impl Reading {
    /// A job that runs the script, and asks for nothing yet.
    pub fn new(source: &Source) -> Self {
        let mut spec = JobSpec::script(&source.text);
        if source.path.is_some() || source.bytes.is_some() {
            let file = ScriptFile {
                path: source.path.clone(),
                bytes: source.bytes.clone(),
                ..ScriptFile::default()
            };
            spec.script_file = Some(Box::new(file));
        }
        spec.into()
    }

    /// Lets the job inherit a variable that the scheduler's command is not shown, because it was read as an option.
    pub fn inherit(&mut self, name: &str, value: &str) {
        if is_variable_name(name) {
            self.spec.script_file.get_or_insert_default().variables.insert(name.into(), value.into());
        }
    }
}

impl Reading {
    /// For a script that goes to another scheduler than its own: sets the variables for the job's id and index that
    /// it uses, and remarks on its other variables and launchers.
    pub fn stand_in_for(&mut self, syntax: Syntax, source: &Source) {
        let mut seen = std::collections::HashSet::new();
        for (number, line) in (1..).zip(source.text.lines()) {
            for word in syntax.own_words(line).into_iter().filter(|word| seen.insert(word.clone())) {
                match syntax.stand_ins.iter().find(|(name, _)| word.strip_prefix('$') == Some(name)) {
                    Some((name, value)) => self.spec.setup.push(format!("export {name}={value}")),
                    None => self.remarks.push(syntax.belongs(number, &word) + ", and is missing here"),
                }
            }
        }
    }
}
