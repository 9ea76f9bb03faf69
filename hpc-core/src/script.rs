//! The bash script that wraps every job, the same on every backend.
//!
//! It enters the working directory, sets the job up, passes signals on to the program, waits until that
//! has really ended, and exits with its code.

use std::fmt::Write;

use crate::{
    Launcher, Program, Signal, Streams, Submission,
    log_path::LogPath,
    shell::{join, quote},
    state::receipt,
    submission::PackedTask,
    units::whole_minutes,
};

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

pub(crate) fn is_reserved(name: &str) -> bool {
    name.starts_with(CARRIER_PREFIX)
        || name.starts_with("hpc_")
        || matches!(name, "HPC_JOB_ID" | "HPC_ARRAY_INDEX")
}

/// What differs between schedulers inside the script. The texts are bash.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dialect {
    /// Expands to the job's number, which an array's tasks share.
    pub number: &'static str,
    /// Expands to the array index, counted as in the spec.
    pub index: &'static str,
    /// The words that start a copy of the program for each task.
    pub launcher: Vec<String>,
    /// Bash for one more word after them, which names the hosts.
    pub launcher_hosts: Option<&'static str>,
    /// Whether the script opens the standard streams itself.
    pub redirects: bool,
    /// Whether the job starts with no environment, and the script has to fetch the user's.
    pub fetches_environment: bool,
    /// Whether the script sends the warning signal itself, by the spec's time limit.
    pub times_warning: bool,
    /// A signal, besides the usual four, with which the scheduler ends a job.
    pub ending_signal: Option<Signal>,
}

impl Dialect {
    /// A scheduler that opens the streams itself.
    pub fn new(number: &'static str, index: &'static str, launcher: Vec<String>) -> Self {
        Self {
            number,
            index,
            launcher,
            launcher_hosts: None,
            redirects: false,
            fetches_environment: false,
            times_warning: false,
            ending_signal: None,
        }
    }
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

macro_rules! line {
    ($script:expr, $($format:tt)*) => {{
        let _ = writeln!($script, $($format)*);
    }};
}

/// In a subshell, a set-up line's `set -e` or `trap` cannot disturb the wrapper.
const START: &str = r#"hpc_job() (
trap - INT QUIT; echo $BASHPID; exec <&6 >&7 2>&8 6<&- 7>&- 8>&-
"#;

/// bash loses a child's code if a trapped signal comes as `wait` collects it. So a shell in between waits for
/// the program, undisturbed, and a pipe brings the program's id and then its code.
const WAIT: &str = r#")
set +o posix; exec 6<&0 7>&1 8>&2 2>/dev/null
exec 9< <(trap : HUP INT QUIT TERM USR1 USR2 URG; hpc_job; echo $?)
hpc_read() { until read -r -u 9 "$1"; do [ $? -gt 128 ] || return; done; }
hpc_read hpc_pid
[ -z "$hpc_signal" ] || kill -s "$hpc_signal" "$hpc_pid"
hpc_read hpc_code || hpc_code=137
"#;

/// Slurm ends a job with CONT and then TERM, process by process, so the program can be gone before TERM gets here.
const AWAIT_TERM: &str = r#"[ -n "$hpc_signal" ] || [ $((SECONDS - ${hpc_continued:--9})) -gt 3 ] || sleep 1
"#;

/// Dying of the same signal lets the scheduler record a signal instead of 128 + N.
const EXIT: &str = r#"if [ -n "$hpc_signal" ] && [ "$hpc_code" = $((128 + $(kill -l "$hpc_signal"))) ]; then
  trap - "$hpc_signal"; kill -s "$hpc_signal" $$
fi
exit "$hpc_code"
"#;

/// Writes the script for a submission.
pub fn render(submission: &Submission, dialect: &Dialect) -> JobScript {
    let spec = submission.spec();
    let is_login = spec.login_shell || !spec.modules.is_empty();
    let mut text = String::from(if is_login { "#!/bin/bash -l\n" } else { "#!/bin/bash\n" });
    line!(text, "unset SLURM_JWT HPC_ARRAY_INDEX hpc_pid hpc_signal hpc_continued");
    line!(text, "hpc_number={}", dialect.number);
    if spec.array.is_some() {
        line!(text, "hpc_index={}", dialect.index);
        line!(text, "export HPC_JOB_ID=${{hpc_number}}_$hpc_index");
    } else {
        line!(text, "export HPC_JOB_ID=$hpc_number");
    }
    if spec.array.is_some() && submission.packed.is_empty() {
        line!(text, "export HPC_ARRAY_INDEX=$hpc_index");
    }
    write_traps(&mut text, dialect);
    if let Some(receipt) = &submission.receipt {
        line!(text, r#"hpc_receipt={}"$HPC_JOB_ID""#, quote(receipt));
        line!(text, r#"[ ! -e "$hpc_receipt" ] || rm -f -- "$hpc_receipt""#);
    }
    if matches!(spec.program, Program::Script(_)) {
        line!(
            text,
            r#"hpc_script=$(mktemp "${{TMPDIR:-/tmp}}/hpc.XXXXXXXX" 2>/dev/null || mktemp /tmp/hpc.XXXXXXXX)"#
        );
    }
    let timer = spec.warning.zip(spec.time_limit).filter(|_| dialect.times_warning);
    if let Some((warning, limit)) = timer {
        let seconds = (whole_minutes(limit) * 60).saturating_sub(warning.before.as_secs());
        line!(
            text,
            "(trap 'kill $!; exit' TERM; sleep {seconds} & wait; kill -s {} $$) >/dev/null 2>&1 & hpc_timer=$!",
            warning.signal
        );
    }
    text.push_str(START);
    if dialect.redirects {
        let stdin = submission.streams().stdin.as_ref().map_or_else(|| "/dev/null".to_owned(), path_in_bash);
        line!(text, "exec {} <{stdin} || exit", output_redirections(submission.streams()));
    }
    if dialect.fetches_environment {
        line!(text, "export HOME=~ PATH USER=$(id -un); export LOGNAME=$USER");
    }
    if dialect.fetches_environment && !is_login {
        line!(
            text,
            r#"eval "$(bash -lc '{{ export -pf; set -o posix; export -p; }} >&3' 3>&1 >/dev/null 2>&1 </dev/null)" 2>/dev/null"#
        );
    }
    write_packed_tasks(&mut text, &submission.packed);
    // Left to themselves, schedulers run a job whose directory is missing in /tmp.
    line!(text, "cd -- {} || exit", quote(submission.workdir()));
    let env = write_environment(&mut text, submission);
    write_command(&mut text, submission, dialect);

    text.push_str(WAIT);
    text.push_str(AWAIT_TERM);
    if timer.is_some() {
        line!(text, "kill $hpc_timer 2>/dev/null");
    }
    if matches!(spec.program, Program::Script(_)) {
        line!(text, r#"rm -f -- "$hpc_script""#);
    }
    if submission.receipt.is_some() {
        line!(text, r#"{{ {} >"$hpc_receipt"; }} 2>/dev/null"#, receipt::printer(spec.time_limit));
    }
    text.push_str(EXIT);
    JobScript { text, env }
}

fn write_packed_tasks(text: &mut String, tasks: &[PackedTask]) {
    if tasks.is_empty() {
        return;
    }
    line!(text, "case $hpc_index in");
    for (index, task) in tasks.iter().enumerate() {
        let _ = write!(text, "{index})hpc_a=({})", join(&task.args));
        for (name, value) in &task.env {
            let _ = write!(text, ";export {name}={}", quote(value));
        }
        if let Some(streams) = &task.streams {
            let _ = write!(text, ";exec {}||exit", output_redirections(streams));
        }
        text.push_str(";;\n");
    }
    line!(text, "esac");
}

fn write_traps(text: &mut String, dialect: &Dialect) {
    let ends_job = |signal: &Signal| {
        matches!(signal, Signal::Hup | Signal::Int | Signal::Quit | Signal::Term)
            || dialect.ending_signal == Some(*signal)
    };
    let (ending, others): (Vec<_>, Vec<_>) = Signal::catchable().partition(ends_job);
    let names = |signals: Vec<Signal>| join(signals.into_iter().map(Signal::name));
    line!(text, r#"hpc_forward() {{ kill -s "$1" "$hpc_pid"; }}"#);
    line!(
        text,
        r#"for hpc_s in {}; do trap "hpc_signal=$hpc_s; hpc_forward $hpc_s" $hpc_s; done"#,
        names(ending)
    );
    line!(text, r#"for hpc_s in {}; do trap "hpc_forward $hpc_s" $hpc_s; done"#, names(others));
    line!(text, "trap 'hpc_continued=$SECONDS' CONT");
}

fn path_in_bash(path: &LogPath) -> String {
    path.render(|text| quote(text).into(), "\"$hpc_number\"", "\"$hpc_index\"")
}

fn output_redirections(streams: &Streams) -> String {
    let stderr = streams.stderr.as_ref().map_or_else(|| "&1".to_owned(), path_in_bash);
    format!(">{} 2>{stderr}", path_in_bash(&streams.stdout))
}

fn write_environment(text: &mut String, submission: &Submission) -> Vec<(String, String)> {
    let spec = submission.spec();
    let mut carried = Vec::new();
    for (name, value) in &spec.env {
        let carrier = format!("{CARRIER_PREFIX}{name}");
        line!(text, r#"export {name}="${{{carrier}?the scheduler dropped it}}"; unset {carrier}"#);
        carried.push((carrier, value.expose().unwrap_or_default().to_owned()));
    }
    for module in &spec.modules {
        line!(text, "module load {} || exit", quote(module));
    }
    for setup in &spec.setup {
        line!(text, "eval {} || exit", quote(setup));
    }
    carried
}

fn write_command(text: &mut String, submission: &Submission, dialect: &Dialect) {
    let spec = submission.spec();
    let program = match &spec.program {
        Program::Command(program) => {
            let launcher = match &spec.launcher {
                None => Vec::new(),
                Some(Launcher::Srun) => dialect.launcher.clone(),
                Some(Launcher::Mpirun) => vec!["mpirun".into(), "-n".into(), spec.layout().tasks.to_string()],
                Some(Launcher::Command(words)) => words.clone(),
            };
            let hosts = dialect.launcher_hosts.filter(|_| spec.launcher == Some(Launcher::Srun));
            let words =
                launcher.iter().map(|word| quote(word)).chain(hosts.map(Into::into)).chain([quote(program)]);
            words.collect::<Vec<_>>().join(" ")
        }
        Program::Script(script) => {
            line!(text, r#"printf %s {} >"$hpc_script" || exit"#, quote(script));
            format!(r#"{} "$hpc_script""#, join(interpreter(script)))
        }
    };
    let own_args = if submission.packed.is_empty() { "" } else { r#""${hpc_a[@]}""# };
    line!(text, "{}", format!("exec -- {program} {} {own_args}", join(&spec.args)).trim_end());
}

/// Naming the interpreter, as the kernel would, works where the temporary directory is `noexec`.
fn interpreter(script: &str) -> Vec<&str> {
    match script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim) {
        None | Some("") => vec!["bash"],
        Some(line) => line.splitn(2, [' ', '\t']).map(str::trim).collect(),
    }
}
