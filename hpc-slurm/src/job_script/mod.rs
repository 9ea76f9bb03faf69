//! The job script as Slurm runs it, and the options that go with it.

mod pyxis;

use std::path::Path;

use hpc_core::{
    Error, ErrorKind, Native, Program, Result, Signal, Submission,
    backend::{
        LogPath, Presence,
        script::{Dialect, LogMode, OwnTask},
    },
};

use crate::{
    batch,
    lower::{self, SbatchOptions},
};

/// How a site's Slurm treats logs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogRules {
    /// `JobFileAppend`.
    pub(crate) appends: bool,
    pub(crate) makes_folders: bool,
}

impl LogRules {
    /// The defaults of a release, such as `24.11.5`.
    pub(crate) fn of_release(release: Option<&str>) -> Self {
        Self { appends: false, makes_folders: release.is_none_or(|release| release >= "23.02") }
    }
}

/// The request for a job, and how its script must be written.
pub(crate) fn prepare(submission: &Submission, rules: LogRules) -> Result<(SbatchOptions, Dialect)> {
    let (spec, mut job) = (submission.spec(), lower::lower(submission)?);
    let pyxis = pyxis::options(submission)?;
    let launcher = srun(submission, pyxis.as_deref().unwrap_or_default());
    let options_at = launcher.len() - 1;
    let mut dialect = Dialect::new("${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}", "$SLURM_ARRAY_TASK_ID", launcher);
    dialect.launcher_options_at = Some(options_at);
    dialect.attempt = Some("${SLURM_RESTART_COUNT:-0}");
    dialect.nodes = Some("$SLURM_JOB_NODELIST");
    dialect.default_limit = Some("$((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))");
    dialect.script_name = "slurm_script";
    dialect.makes_log_folders = rules.makes_folders;
    dialect.comments = burst_buffer_lines(&spec.program);
    dialect.functions.push(include_str!("job.sh"));
    if spec.distributed {
        dialect.functions.push(include_str!("ranks.sh"));
    }
    if spec.attempts.is_some() {
        refuse_unseen_warning(&job)?;
        dialect.functions.push(include_str!("attempts.sh"));
    }
    if pyxis.is_some() {
        dialect.functions.push(pyxis::CHECK);
    }
    if warns_by_term(&job) {
        dialect.functions.push("hpc_warns_by_term=1");
    }
    if let Program::Script(text) = &spec.program {
        dialect.scripts_signal = signal_asked_for_by(text);
    }
    dialect.own_task = Some(OwnTask {
        id: "$SLURM_JOB_ID",
        name: "$HPC_JOB_ID",
        commands: &["sacct", "sbatch", "scancel", "scontrol", "squeue"],
        submit_command: "sbatch",
        before_dependency: "after[a-z]*:(.*:)?",
    });

    if logs_may_lack_the_workdir(submission, &job)? {
        dialect.redirects = true;
        job.replace("--input", None);
        job.replace("--output", Some("/dev/null".into()));
        job.replace("--error", None);
    }
    dialect.log_mode = match (job.native_value("--open-mode"), &spec.program) {
        (Some(mode), _) if mode.starts_with(['a', 'A']) => LogMode::Append,
        (None, _) if rules.appends => LogMode::Append,
        (Some(_), _) => LogMode::Truncate,
        (None, Program::Script(_)) if spec.attempts.is_none() => LogMode::Truncate,
        (None, _) => {
            job.push(Native::slurm("--open-mode=append"));
            if logs_name_the_job(&job) { LogMode::TruncateStale } else { LogMode::TruncateFirst }
        }
    };
    Ok((job, dialect))
}

/// An attempt that saved its work on such a signal would pass for finished.
fn refuse_unseen_warning(job: &SbatchOptions) -> Result<()> {
    if job.native_value("--signal").is_some() {
        return Err(Error::invalid(
            "attempts",
            "the job would not know of the warning that --signal asks for",
        )
        .with_hint("set `warning` in its place, as `hpc --warn USR1@5m` does"));
    }
    Ok(())
}

/// The words that start each task. The last one ends the options.
fn srun(submission: &Submission, for_container: &[String]) -> Vec<String> {
    let (spec, mut words) = (submission.spec(), vec!["srun".to_owned(), "--export=ALL".into()]);
    // Some releases' srun does not inherit the CPUs of each task from the job.
    words.extend(spec.cpus_per_task.map(|cpus| format!("--cpus-per-task={cpus}")));
    if spec.distributed {
        words.extend(["--distribution=block".into(), "--kill-on-bad-exit=1".into()]);
    }
    words.extend_from_slice(for_container);
    words.push("--".into());
    words
}

/// Whether no other job can have written to its logs.
pub(crate) fn logs_name_the_job(job: &SbatchOptions) -> bool {
    let names_the_job = |path: &str| ["%j", "%J", "%A"].iter().any(|pattern| path.contains(pattern));
    [job.get("--output"), job.get("--error")].into_iter().flatten().all(names_the_job)
}

/// The signal of a script's own `--signal=B:`.
pub(crate) fn signal_asked_for_by(script: &str) -> Option<Signal> {
    let (_, value) = batch::options_in(script)?.into_iter().rfind(|(name, _)| name == "--signal")?;
    let value = value?;
    let (flags, signal) = value.split('@').next()?.rsplit_once(':')?;
    signal.parse().ok().filter(|_| flags.contains(['B', 'b']))
}

/// The controller reads these lines in the script itself.
fn burst_buffer_lines(program: &Program) -> Vec<String> {
    let Program::Script(text) = program else { return Vec::new() };
    let header = text.lines().take_while(|line| line.is_empty() || line.starts_with('#'));
    header.filter(|line| line.starts_with("#BB") || line.starts_with("#DW")).map(Into::into).collect()
}

fn warns_by_term(job: &SbatchOptions) -> bool {
    let name = job.get("--signal").and_then(|value| value.split('@').next()?.rsplit(':').next());
    name.and_then(|name| name.parse().ok()) == Some(Signal::Term)
}

/// Slurm would make a mistyped working directory for a log in it or, before 23.02, blame the log.
fn logs_may_lack_the_workdir(submission: &Submission, job: &SbatchOptions) -> Result<bool> {
    let (spec, workdir) = (submission.spec(), Path::new(submission.workdir()));
    if submission.workdir_presence() == Presence::Present {
        return Ok(false);
    }
    let patterns: Vec<&str> =
        ["--input", "--output", "--error"].iter().filter_map(|name| job.native_value(name)).collect();
    if patterns.is_empty() {
        let is_inside =
            |path: &LogPath| Path::new(&path.render(str::to_owned, "0", "0")).starts_with(workdir);
        let streams = submission.streams();
        return Ok(is_inside(&streams.stdout) || streams.stderr.as_ref().is_some_and(is_inside));
    }
    // Only Slurm can fill in its own patterns. A job that waits for something may find the directory made by then.
    let starts_later = spec.hold || job.get("--dependency").is_some() || spec.start_time.is_some();
    if submission.workdir_presence() == Presence::Missing && !starts_later {
        return Err(Error::new(ErrorKind::NotFound, format!("there is no directory {}", workdir.display()))
            .with_field("workdir")
            .with_hint("create it, or correct the path"));
    }
    Ok(false)
}
