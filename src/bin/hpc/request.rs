//! From the command line of `run`, `submit` or `doctor` to a spec.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use hpc_sdk::{
    Connection, Error, ErrorKind, Family, JobSpec, Pool, Result,
    batch::{self, Reading, Source},
    units::parse_duration,
};

use crate::{
    args::{JobArgs, Words, WorkArgs, own_flag_among},
    output::{progress::waiting_for, remark},
};

/// What a job is to run.
pub(crate) enum Work {
    Program(Box<JobSpec>),
    Script { source: Box<Source>, args: Vec<String> },
}

/// What a first word with no `--` before it is, if it is not a file with directives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FirstWord {
    Program,
    Script,
}

impl Work {
    pub(crate) fn program(words: &[String]) -> Self {
        Self::Program(
            JobSpec::new(words.first().cloned().unwrap_or_default()).args(words.iter().skip(1)).into(),
        )
    }

    pub(crate) async fn script(path: &Path, args: &[String]) -> Result<Self> {
        let source = Source::load(path).await.map_err(|error| match error.kind() {
            ErrorKind::Io => error.with_hint("check the path; a program goes after --"),
            _ => error,
        })?;
        Ok(Self::Script { source: Box::new(source), args: args.to_vec() })
    }

    pub(crate) async fn named_by(args: &WorkArgs, job: &JobArgs, first_word: FirstWord) -> Result<Self> {
        let Words { job: words, follow_dashes, .. } = &args.words;
        if let Some(command) = &args.wrap {
            refuse_words(args, "--wrap")?;
            let mut source = Source::new(&format!("#!/bin/sh\n{command}\n")).with_own_variables();
            source.file_name = Some("wrap".into());
            return Ok(Self::Script { source: Box::new(source), args: Vec::new() });
        }
        let Some((first, rest)) = words.split_first().filter(|(first, _)| *first != "-") else {
            return Self::from_standard_input(words.get(1..).unwrap_or_default()).await;
        };
        if !follow_dashes && first_word == FirstWord::Script {
            return Self::script(first.as_ref(), &arguments_of(first, rest)).await;
        }
        // A program's path starts from the job's directory.
        let path = |word: &String| job.workdir.clone().unwrap_or_default().join(word);
        match text_file(path(first)).await {
            Some(source) if *follow_dashes && batch::has_directives(&source) => {
                return Ok(Self::Script { source: Box::new(source), args: rest.to_vec() });
            }
            // As a program, `job.sh` would be looked for on PATH.
            Some(source)
                if batch::has_directives(&source)
                    || (first.ends_with(".sh") && !first.contains('/') && !follow_dashes) =>
            {
                return Ok(Self::Script { source: Box::new(source), args: arguments_of(first, rest) });
            }
            _ => {}
        }
        if let ("bash" | "sh", Some(file)) = (first.as_str(), rest.first())
            && text_file(path(file)).await.is_some_and(|source| batch::has_directives(&source))
        {
            remark(format_args!(
                "{first} ignores the directives in {file}; to have them read, leave {first} out"
            ));
        }
        Ok(Self::program(words))
    }

    async fn from_standard_input(args: &[String]) -> Result<Self> {
        let nothing = || {
            Error::new(ErrorKind::Invalid, "there is nothing to run")
                .with_hint("give a script, or a program after --; `hpc help submit` has examples")
        };
        if io::stdin().is_terminal() {
            return Err(nothing());
        }
        let mut source = waiting_for("a script on standard input", Source::load("/dev/stdin")).await?;
        if source.text.trim().is_empty() {
            return Err(nothing());
        }
        source.file_name = Some("sbatch".into());
        Ok(Self::Script { source: Box::new(source), args: args.to_vec() })
    }

    /// The job, with its directives, then our flags, and then the options of sbatch.
    pub(crate) async fn into_spec(
        self,
        cluster: &Connection,
        job: &JobArgs,
        words: &Words,
    ) -> Result<JobSpec> {
        let family = cluster.backend.family();
        if let Some(time) = words.ambiguous_time.as_ref().filter(|_| family != Family::Slurm) {
            parse_duration(time).map_err(|error| error.with_field("time_limit"))?;
        }
        let with_sbatch_options = |spec: JobSpec| match words.sbatch.is_empty() {
            true => Ok(spec.into()),
            false => batch::apply_sbatch_arguments(family, spec, &words.sbatch),
        };
        let mut spec = match self {
            Self::Program(spec) => *spec,
            Self::Script { source, args } => {
                let mut source = source.target(family);
                // The names of the script's logs may have the job's in them.
                let named =
                    with_sbatch_options(JobSpec::new("true")).ok().and_then(|reading| reading.spec.name);
                source.name = named.or(job.name.clone());
                if let Some(runner) = &cluster.capabilities().await?.remote {
                    source = source.with_variables_of(&**runner).await?;
                }
                after_remarks(batch::read(&source)?).args(args)
            }
        };
        let mut awaited = Vec::new();
        for text in &job.after {
            let id = cluster.parse_id(text).await?;
            if Pool::is_task(&id) {
                return Err(Error::unsupported(
                    "--after",
                    format!("{id} is in a pool, which the scheduler does not see"),
                )
                .with_hint(format!("write `hpc wait {id} && hpc submit ...`")));
            }
            awaited.push(id);
        }
        spec = job.apply(&awaited, spec);
        let spec = after_remarks(with_sbatch_options(spec)?);
        if let (Some(count), Some(nodes @ 2..), false) =
            (job.gpus_on_each_node(), spec.nodes, words.sbatch.is_empty())
        {
            remark(format_args!(
                "--gpus {count} is for each of the {nodes} nodes; for {count} in all, as under sbatch, write -G {count}"
            ));
        }
        Ok(spec)
    }
}

pub(crate) fn refuse_words(args: &WorkArgs, flag: &str) -> Result<()> {
    match args.words.job.first() {
        Some(word) => {
            Err(Error::new(ErrorKind::Invalid, format!("{flag} says what to run, so {word:?} is too much"))
                .with_hint("leave one of them out, or quote a command that has spaces"))
        }
        None => Ok(()),
    }
}

async fn text_file(path: PathBuf) -> Option<Source> {
    tokio::fs::metadata(&path).await.ok().filter(|about| about.is_file())?;
    Source::load(path).await.ok()
}

/// The words after a script, less a first `--`.
fn arguments_of(script: &str, words: &[String]) -> Vec<String> {
    if let Some(flag) = own_flag_among(words) {
        remark(format_args!(
            "{flag} comes after {script}, so it goes to the script; if it is for hpc, put it before"
        ));
    }
    let mut args = words.to_vec();
    if let Some(place) = args.iter().position(|word| word == "--") {
        args.remove(place);
    }
    args
}

fn after_remarks(reading: Reading) -> JobSpec {
    for line in &reading.remarks {
        remark(format_args!("{line}"));
    }
    reading.spec
}
