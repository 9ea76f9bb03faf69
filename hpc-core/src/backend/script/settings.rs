//! The variables that tell the shared functions about one job.

use std::fmt::{Display, Write};

use super::{CARRIER_PREFIX, CommandSource, Dialect, LogMode};
use crate::{
    Launcher, Program, ResolvedMount, Signal, Streams, Submission,
    log_path::LogPath,
    shell::{interpreter, join, quote, quote_bytes},
    submission::PackedTask,
    units::whole_minutes,
};

struct Settings<'a> {
    text: &'a mut String,
    submission: &'a Submission,
    dialect: &'a Dialect,
}

/// Appends the settings, and gives the variables that carry the spec's own.
pub(super) fn write(
    text: &mut String,
    source: CommandSource,
    submission: &Submission,
    dialect: &Dialect,
) -> Vec<(String, String)> {
    let mut settings = Settings { text, submission, dialect };
    settings.identity();
    settings.records();
    settings.files();
    settings.signals();
    settings.gpus();
    settings.usage();
    settings.container();
    let carriers = settings.environment();
    match source {
        CommandSource::Spec => settings.command(),
        CommandSource::Arguments => settings.list("command", r#""$@""#),
    }
    carriers
}

impl Settings<'_> {
    fn line(&mut self, line: impl Display) {
        let _ = writeln!(self.text, "{line}");
    }

    /// `value` is bash.
    fn set(&mut self, name: &str, value: impl Display) {
        self.line(format_args!("hpc_{name}={value}"));
    }

    fn flag(&mut self, name: &str, is_set: bool) {
        self.set(name, if is_set { "1" } else { "" });
    }

    fn list(&mut self, name: &str, words: impl Display) {
        self.set(name, format_args!("({words})"));
    }

    fn identity(&mut self) {
        let (is_packed, dialect) = (!self.submission.packed.is_empty(), self.dialect);
        self.line("unset HPC_ARRAY_INDEX");
        self.set("number", dialect.number);
        self.set("attempt", dialect.attempt.unwrap_or_default());
        self.set("nodes", dialect.nodes.unwrap_or_default());
        self.flag("is_packed", is_packed);
        let attempts = self.submission.spec().attempts;
        self.set("attempts", attempts.map(|attempts| attempts.to_string()).unwrap_or_default());
        // Other jobs have the scheduler's own variables for these, and no more than under its own command.
        self.flag("tells_attempt", attempts.is_some() || dialect.default_limit.is_none());
        if self.submission.spec().array.is_none() {
            self.line("export HPC_JOB_ID=$hpc_number");
            return;
        }
        self.set("index", dialect.index);
        self.line("export HPC_JOB_ID=${hpc_number}_$hpc_index");
        if !is_packed {
            self.line("export HPC_ARRAY_INDEX=$hpc_index");
        } else if let Some(task) = dialect.own_task {
            self.line(format_args!(r#"[ "{}" != "$hpc_number" ] || hpc_task_name={}"#, task.id, task.name));
            self.list("job_commands", join(task.commands));
            self.set("submit_command", task.submit_command);
            self.set("before_dependency", quote(task.before_dependency));
        }
    }

    fn records(&mut self) {
        let Some(paths) = &self.submission.receipt else { return };
        self.set("receipt", format_args!("{}$HPC_JOB_ID", quote(&paths.prefix)));
        self.set("fence", quote(&paths.fence()));
        self.flag("reports_logs", self.submission.streams().are_native && !self.dialect.redirects);
    }

    fn gpus(&mut self) {
        let submission = self.submission;
        let Some(check) = &submission.gpu_check else { return };
        self.set("gpu_count", check.count);
        self.set("gpu_gib", check.memory.as_mib().div_ceil(1024));
        self.set("gpu_mib", check.reported_memory.as_mib());
        self.set("gpu_cards", quote(&check.cards.join(" ")));
        self.set("gpu_vendor", check.vendor.map(|vendor| vendor.to_string()).unwrap_or_default());
        self.set("gpu_capability", check.capability.map(|least| least.to_string()).unwrap_or_default());
        self.flag("gpu_takes_slice", check.takes_slice);
        self.set(
            "gpu_type",
            quote(submission.gpus().and_then(|plan| plan.card.as_deref()).unwrap_or_default()),
        );
        self.set("gpu_reports", quote(submission.gpu_reports.as_deref().unwrap_or_default()));
    }

    fn usage(&mut self) {
        let (submission, spec) = (self.submission, self.submission.spec());
        if let Some(held) = submission.held_gpus {
            self.set("gpus_in_all", held.in_all);
            self.set("gpus_on_node", held.on_each_node);
            self.flag("shares_gpu", held.are_shared);
        }
        self.flag("samples", submission.is_sampled);
        if let (true, Some(_), Some(nodes)) = (submission.is_sampled, spec.memory, spec.layout().nodes) {
            self.set("memory_mib", spec.per_node(nodes).memory.as_mib());
        }
    }

    fn container(&mut self) {
        let submission = self.submission;
        let Some(container) = submission.container() else { return };
        self.set("image", quote(&container.image));
        self.list("mount_sources", join(container.mounts.iter().map(|mount| &mount.source)));
        self.flag("launcher_starts_container", submission.launcher_starts_container());
        self.set("runtime", container.runtime.map(|runtime| runtime.to_string()).unwrap_or_default());
        self.list("mounts", join(container.mounts.iter().map(bind_mount)));
        self.list("container_variables", join(submission.variable_names()));
    }

    fn files(&mut self) {
        let (submission, dialect) = (self.submission, self.dialect);
        let opens_logs = dialect.redirects || submission.has_logs_for_each_task();
        self.set("workdir", quote(submission.workdir()));
        self.set("script_name", dialect.script_name);
        self.flag("opens_logs", opens_logs);
        self.flag("makes_log_folders", dialect.makes_log_folders);
        let mode = match dialect.log_mode {
            // Nothing has written to a log that this script has only just opened.
            LogMode::TruncateStale if opens_logs => LogMode::TruncateFirst,
            LogMode::Truncate if !opens_logs => LogMode::Keep,
            mode => mode,
        };
        self.set("log_mode", mode.word());
        if dialect.redirects {
            if let Some(stdin) = &submission.streams().stdin {
                self.set("stdin", path_in_bash(stdin));
            }
            self.line(output_paths(submission.streams()));
        }
        if let Some(paths) = paths_by_rank(submission.streams()) {
            self.line(paths);
        }
    }

    fn signals(&mut self) {
        let spec = self.submission.spec();
        self.list("signals", join(Signal::passed_on()) + " RTMIN RTMIN+{1..15} RTMAX-{14..1} RTMAX");
        match spec.time_limit {
            Some(limit) => self.set("limit", limit.as_secs()),
            None => self.set("limit", self.dialect.default_limit.unwrap_or("0")),
        }
        if let Some(signal) = self.dialect.scripts_signal {
            self.set("scripts_signal", signal.number());
        }
        let Some(warning) = spec.warning else { return };
        self.set("warning", warning.signal);
        self.set("warning_seconds", warning.before.as_secs());
        if let Some(limit) = spec.time_limit
            && self.dialect.times_warning
        {
            self.set("warn_after", (whole_minutes(limit) * 60).saturating_sub(warning.before.as_secs()));
        }
    }

    fn environment(&mut self) -> Vec<(String, String)> {
        let spec = self.submission.spec();
        let mut values = self.submission.script_file().map(|file| file.variables.clone()).unwrap_or_default();
        for (name, value) in &spec.env {
            values.insert(name.clone(), value.expose().unwrap_or_default().to_owned());
        }
        self.flag("fetches_environment", self.dialect.fetches_environment);
        self.flag("is_login", spec.login_shell);
        self.list("variables", join(values.keys()));
        self.list("modules", join(&spec.modules));
        self.list("setup", join(&spec.setup));
        values.into_iter().map(|(name, value)| (format!("{CARRIER_PREFIX}{name}"), value)).collect()
    }

    fn command(&mut self) {
        let (submission, spec) = (self.submission, self.submission.spec());
        let mut launcher = self.launcher();
        if submission.has_script_for_each_task() {
            self.flag("starts_tasks", true);
            self.list("launcher", std::mem::take(&mut launcher));
        }
        if spec.distributed {
            self.set("ranks", spec.layout().tasks);
            self.set("ranks_per_node", spec.tasks_per_node.unwrap_or(1));
        }
        let program = match &spec.program {
            Program::Command(program) => format!("{launcher} {}", quote(program)),
            Program::Script(script) => {
                self.set("script", quote_bytes(submission.script_bytes().unwrap_or_default()));
                self.list("interpreter", join(interpreter(script)));
                String::new()
            }
        };
        self.line("set --");
        self.packed_tasks(&submission.packed);
        self.list("command", format!(r#"{program} {} "$@""#, join(&spec.args)).trim_start());
    }

    fn launcher(&self) -> String {
        let (spec, dialect) = (self.submission.spec(), self.dialect);
        let options = &spec.launcher_options;
        match &spec.launcher {
            None if !self.submission.launcher_starts_container() => String::new(),
            None | Some(Launcher::Srun) => {
                let mut words = dialect.launcher.clone();
                if let Some(place) = dialect.launcher_options_at.filter(|place| *place <= words.len()) {
                    words.splice(place..place, options.iter().cloned());
                }
                format!("{} {}", join(words), dialect.launcher_hosts.unwrap_or_default())
            }
            Some(Launcher::Mpirun) => format!("mpirun -n {} {}", spec.layout().tasks, join(options)),
            Some(Launcher::Command(words)) => join(words.iter().chain(options)),
        }
    }

    /// `pack.rs` counts on the length of these lines.
    fn packed_tasks(&mut self, tasks: &[PackedTask]) {
        if tasks.is_empty() {
            return;
        }
        self.line("case $hpc_index in");
        for (index, task) in tasks.iter().enumerate() {
            let _ = write!(self.text, "{index})set -- {}", join(&task.args));
            if !task.env.is_empty() {
                let pairs = task.env.iter().map(|(name, value)| format!("{name}={}", quote(value)));
                let _ = write!(self.text, ";hpc_env=({})", pairs.collect::<Vec<_>>().join(" "));
            }
            if let Some(streams) = &task.streams {
                let _ = write!(self.text, ";{}", output_paths(streams));
                if let Some(paths) = paths_by_rank(streams) {
                    let _ = write!(self.text, ";{paths}");
                }
            }
            self.line(";;");
        }
        self.line("esac");
    }
}

/// A mount as Apptainer takes it: a line of CSV, in which a path may hold anything.
fn bind_mount(mount: &ResolvedMount) -> String {
    let [source, target] = [&mount.source, &mount.target].map(|path| path.replace('"', r#""""#));
    format!(
        r#"type=bind,"source={source}","destination={target}"{}"#,
        if mount.is_read_only { ",ro" } else { "" }
    )
}

fn path_in_bash(path: &LogPath) -> String {
    path.render(|text| quote(text).into(), "\"$hpc_number\"", "\"$hpc_index\"")
}

fn output_paths(streams: &Streams) -> String {
    let stderr = streams.stderr.as_ref().map(path_in_bash).unwrap_or_default();
    format!("hpc_stdout={} hpc_stderr={stderr}", path_in_bash(&streams.stdout))
}

/// The logs that have a rank in them, each as the pieces between which that goes.
fn paths_by_rank(streams: &Streams) -> Option<String> {
    let mut lists = Vec::new();
    for (name, path) in
        [("stdout", &streams.stdout), ("stderr", streams.stderr.as_ref().unwrap_or(&streams.stdout))]
    {
        let pieces = path.split_at_rank();
        if pieces.len() > 1 {
            let words: Vec<String> = pieces.iter().map(|piece| path_in_bash(piece) + "''").collect();
            lists.push(format!("hpc_rank_{name}=({})", words.join(" ")));
        }
    }
    (!lists.is_empty()).then(|| lists.join(" "))
}
