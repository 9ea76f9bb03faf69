//! The bash script that runs every job, the same on every backend.
//!
//! It enters the working directory, sets the job up, gets each signal to the program once, waits until that has
//! really ended, and exits with its code. This module writes one job's settings. The logic is in the `.sh` files
//! beside it, starting at `main.sh`.

mod dialect;
mod settings;

use std::sync::LazyLock;

pub use dialect::{Dialect, LogMode, OwnTask};

use crate::{Submission, gpu::check::KNOWN_CARDS};

/// The variables by which schedulers tell a job its GPUs.
pub const GPU_VARIABLES: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
];

/// Values travel under other names, so that `PATH` or `SBATCH_WAIT` cannot affect the submit command.
const CARRIER_PREFIX: &str = "HPC_ENV_";

/// The most that a script's functions take.
pub(crate) const FUNCTIONS_BYTES: usize = 50 << 10;
/// The most that the rest takes, apart from the spec's own text.
pub(crate) const SETTINGS_BYTES: usize = 9 << 8;
/// Carries the functions where the site takes only short scripts.
const FUNCTIONS_VARIABLE: &str = "HPC_FUNCTIONS";

static SHARED_FUNCTIONS: LazyLock<String> = LazyLock::new(|| {
    let files = [
        include_str!("main.sh"),
        include_str!("files.sh"),
        include_str!("records.sh"),
        include_str!("program.sh"),
        include_str!("signals.sh"),
        include_str!("processes.sh"),
    ];
    files.map(without_comments).concat()
});

static GPU_FUNCTIONS: LazyLock<String> =
    LazyLock::new(|| KNOWN_CARDS.clone() + &without_comments(include_str!("gpus.sh")));

static DEVICE_FUNCTIONS: LazyLock<String> = LazyLock::new(|| without_comments(include_str!("devices.sh")));
static USAGE_FUNCTIONS: LazyLock<String> = LazyLock::new(|| without_comments(include_str!("usage.sh")));

pub(crate) fn is_reserved(name: &str) -> bool {
    name.starts_with(CARRIER_PREFIX)
        || name.starts_with("hpc_")
        || matches!(
            name,
            "HPC_JOB_ID" | "HPC_ARRAY_INDEX" | "HPC_TASK_SCRIPT" | "HPC_TASK_TEXT" | FUNCTIONS_VARIABLE
        )
}

/// A job script, and the variables that must be in its environment.
#[derive(Clone)]
#[non_exhaustive]
pub struct JobScript {
    /// The script. Sites archive it, so it holds no value of a variable.
    pub text: String,
    /// Names and values for the scheduler's environment channel.
    pub env: Vec<(String, String)>,
}

impl std::fmt::Debug for JobScript {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("JobScript").field("text", &self.text).finish_non_exhaustive()
    }
}

/// Where the job script finds what to run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CommandSource {
    Spec,
    Arguments,
}

/// Writes the script for a submission.
pub fn render(submission: &Submission, dialect: &Dialect) -> JobScript {
    render_from(CommandSource::Spec, submission, dialect)
}

/// Writes a script that runs its own arguments in place of the spec's program.
///
/// This is for a backend that hands the scheduler the user's script itself. Run the text with `bash -p`.
pub fn render_for_arguments(submission: &Submission, dialect: &Dialect) -> JobScript {
    render_from(CommandSource::Arguments, submission, dialect)
}

fn render_from(source: CommandSource, submission: &Submission, dialect: &Dialect) -> JobScript {
    // With -p, bash ignores SHELLOPTS, BASH_ENV and exported functions.
    let mut text = String::from("#!/bin/bash -p\n");
    for comment in &dialect.comments {
        text.extend([comment, "\n"]);
    }
    text.push_str("set +o posix\nunset BASH_COMPAT FUNCNEST\n");
    let mut env = settings::write(&mut text, source, submission, dialect);
    let mut functions = SHARED_FUNCTIONS.clone();
    if !submission.packed.is_empty() && dialect.own_task.is_some() {
        functions.push_str(&without_comments(include_str!("packed.sh")));
    }
    if submission.has_script_for_each_task() {
        functions.push_str(&without_comments(include_str!("tasks.sh")));
    }
    if submission.spec().distributed {
        functions.push_str(&without_comments(include_str!("ranks.sh")));
    }
    if submission.spec().attempts.is_some() {
        functions.push_str(&without_comments(include_str!("attempts.sh")));
    }
    if submission.spec().container.is_some() {
        functions.push_str(&without_comments(include_str!("container.sh")));
    }
    if submission.gpu_check.is_some() {
        functions.push_str(&GPU_FUNCTIONS);
    }
    if submission.gpu_check.is_some() || submission.is_sampled {
        functions.push_str(&DEVICE_FUNCTIONS);
    }
    if submission.is_sampled {
        functions.push_str(&USAGE_FUNCTIONS);
    }
    for own in &dialect.functions {
        functions.push_str(&without_comments(own));
    }
    if submission.needs_short_script && source == CommandSource::Spec {
        let name = FUNCTIONS_VARIABLE;
        text.push_str(&format!("eval \"${{{name}?the scheduler dropped it}}\"\nunset {name}\n"));
        env.push((name.to_owned(), functions));
    } else {
        text.push_str(&functions);
    }
    text.push_str("hpc_main\n");
    JobScript { text, env }
}

/// Bash without its comment lines, blank lines and indentation, as it is sent with a job.
///
/// ```
/// assert_eq!(hpc_core::backend::script::without_comments("# Why.\nf() {\n    true\n}\n\n"), "f() {\ntrue\n}\n");
/// ```
pub fn without_comments(bash: &str) -> String {
    let mut text = String::with_capacity(bash.len());
    for line in bash.lines().map(str::trim_start) {
        if !line.is_empty() && !line.starts_with('#') {
            text.extend([line, "\n"]);
        }
    }
    text
}
