//! Refusing a spec that cannot work on any scheduler.

use std::{
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use crate::{
    Error, GpuMode, GpuRequest, GpuScope, GpuVendor, HostMemory, JobSpec, Launcher, Program, Result, Signal,
    hostlist, script,
};

/// Linux refuses to start a program with a longer argument or variable (128 KiB with name and padding).
const MAX_WORD_BYTES: usize = 127 * 1024;
const MAX_NAME_BYTES: usize = 1024;
const MAX_PATH_BYTES: usize = 4095;
/// Slurm keeps counts in 16 or 32 bits, and gives the highest values other meanings.
const MAX_PER_NODE: u32 = 32_000;
const MAX_IN_ALL: u32 = 100_000_000;
const MAX_ATTEMPTS: u32 = 10_000;
const MAX_TIME_LIMIT: Duration = Duration::from_secs(10 * 365 * 86_400);
const MAX_START_TIME: Duration = Duration::from_secs(4_102_444_800);

/// Bash keeps these to itself, so a value would not reach the program.
const SHELL_VARIABLES: [&str; 16] = [
    "_",
    "BASHOPTS",
    "BASHPID",
    "EPOCHREALTIME",
    "EPOCHSECONDS",
    "EUID",
    "GROUPS",
    "HISTCMD",
    "LINENO",
    "PPID",
    "RANDOM",
    "SECONDS",
    "SHELLOPTS",
    "SHLVL",
    "SRANDOM",
    "UID",
];

fn refuse(field: &str, cause: impl Into<String>, hint: impl Into<String>) -> Result<()> {
    Err(Error::invalid(field, cause).with_hint(hint))
}

impl JobSpec {
    /// The most text that a script and its arguments may hold.
    pub const MAX_SCRIPT_BYTES: usize = 16 << 20;

    /// Refuses a spec that cannot work anywhere, naming the field. Submitting does this first.
    ///
    /// ```
    /// let error = hpc_core::JobSpec::new("solver").nodes(2).tasks(1).validate().unwrap_err();
    /// assert_eq!(error.field(), Some("tasks"));
    /// ```
    pub fn validate(&self) -> Result<()> {
        self.validate_program()?;
        self.validate_names()?;
        self.validate_counts()?;
        self.validate_ranks()?;
        self.validate_times()?;
        self.validate_paths()?;
        self.validate_container()?;
        self.validate_env()?;
        self.array.iter().try_for_each(|array| array.validate())?;
        self.gpus.iter().try_for_each(|gpus| self.validate_gpus(gpus))
    }

    fn validate_program(&self) -> Result<()> {
        let (Program::Command(text) | Program::Script(text)) = &self.program;
        let size: usize = [text].into_iter().chain(&self.args).chain(&self.setup).map(String::len).sum();
        if size > Self::MAX_SCRIPT_BYTES {
            return refuse("program", "it holds over 16 MiB of text", "put the data in a file");
        }
        if text.trim().is_empty() {
            return refuse("program", "it is empty", "name a program or give a script");
        }
        let is_script = matches!(self.program, Program::Script(_));
        check_text("program", text, if is_script { Self::MAX_SCRIPT_BYTES } else { MAX_PATH_BYTES })?;
        self.args.iter().try_for_each(|arg| check_text("args", arg, MAX_WORD_BYTES))?;
        self.setup.iter().try_for_each(|line| check_text("setup", line, Self::MAX_SCRIPT_BYTES))?;
        self.launcher_options
            .iter()
            .try_for_each(|word| check_text("launcher_options", word, MAX_WORD_BYTES))?;
        // It reaches the other nodes in a variable.
        if is_script && text.len() > MAX_WORD_BYTES && (self.launcher.is_some() || self.distributed) {
            return refuse(
                "program",
                "a script for each task may hold 127 KiB",
                "save it, and run that file as the program",
            );
        }
        match &self.launcher {
            None if !self.launcher_options.is_empty() && !self.distributed => {
                refuse("launcher_options", "the job has no launcher", "set `launcher` or `distributed`")
            }
            Some(Launcher::Command(words)) if words.is_empty() => {
                refuse("launcher", "it is empty", "name a command, or leave the launcher out")
            }
            Some(Launcher::Command(words)) => {
                words.iter().try_for_each(|word| check_text("launcher", word, MAX_WORD_BYTES))
            }
            _ => Ok(()),
        }
    }

    fn validate_key(&self) -> Result<()> {
        if let Some(label) = &self.label
            && !crate::tag::is_label(label)
        {
            return refuse("label", format!("{label:?} cannot be a label"), crate::tag::LABEL_HINT);
        }
        match &self.key {
            Some(key) if key.trim().is_empty() => {
                refuse("key", "it is empty", "give each job a key of its own, or leave it out")
            }
            Some(_) if self.retry_failed && self.array.is_some() => refuse(
                "retry_failed",
                "one key cannot stand for the old and new tasks of an array",
                "submit a spec with its own key for each task, as `hpc submit --each` does",
            ),
            Some(key) => check_text("key", key, MAX_PATH_BYTES),
            None if self.retry_failed => refuse("retry_failed", "the job has no key", "set `key`"),
            None => Ok(()),
        }
    }

    fn validate_names(&self) -> Result<()> {
        if let Some(name) = &self.name {
            check_text("name", name, MAX_NAME_BYTES)?;
            if name.is_empty() {
                return refuse("name", "it is empty", "leave it out to use the program's name");
            }
        }
        self.validate_key()?;
        let names = [
            ("queue", &self.queue),
            ("account", &self.account),
            ("qos", &self.qos),
            ("reservation", &self.reservation),
        ];
        for (field, name) in names {
            name.iter().try_for_each(|name| check_word(field, name, ""))?;
        }
        self.modules.iter().try_for_each(|module| check_word("modules", module, ""))?;
        if self.features.iter().any(Vec::is_empty) {
            return refuse("features", "a group of alternatives is empty", "give each group a feature");
        }
        for feature in self.features.iter().flatten() {
            check_word("features", feature, "&|!,*()[]<>'\"").map_err(|error| {
                error.with_hint("give one name at a time; `any_feature` takes alternatives")
            })?;
        }
        hostlist::expand(&self.excluded_nodes.join(",")).map_err(|e| e.with_field("excluded_nodes"))?;
        for option in &self.native {
            option.value.iter().try_for_each(|value| check_text("native", value, MAX_WORD_BYTES))?;
            let is_plain = option.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
            if !is_plain || !option.name.starts_with('-') || option.name.trim_matches('-').is_empty() {
                let cause = format!("{:?} is not an option's name", option.name);
                return refuse("native", cause, "give the name with its dashes, and the value apart");
            }
        }
        match self.dependencies.iter().find(|dependency| dependency.job.number() == 0) {
            Some(_) => refuse("dependencies", "there is no job 0", "use the id of a submitted job"),
            None => Ok(()),
        }
    }

    fn validate_counts(&self) -> Result<()> {
        let counts = [
            ("nodes", self.nodes, MAX_IN_ALL),
            ("tasks", self.tasks, MAX_IN_ALL),
            ("tasks_per_node", self.tasks_per_node, MAX_PER_NODE),
            ("cpus_per_task", self.cpus_per_task, MAX_PER_NODE),
            ("attempts", self.attempts, MAX_ATTEMPTS),
            ("gpus.count", self.gpus.as_ref().map(|gpus| gpus.count), MAX_IN_ALL),
        ];
        for (field, count, most) in counts {
            if let Some(count) = count.filter(|count| !(1..=most).contains(count)) {
                return refuse(field, format!("it is {count}"), format!("give 1 to {most}, or leave it out"));
            }
        }
        if let (Some(nodes), Some(tasks)) = (self.nodes, self.tasks) {
            if tasks < nodes {
                return refuse(
                    "tasks",
                    format!("{tasks} cannot use {nodes} nodes, because a task runs on one node"),
                    "ask for one node, or for at least a task on each node with fewer CPUs a task, \
                     or let a small job submit the large one",
                );
            }
            if let Some(each) = self.tasks_per_node.filter(|each| each.saturating_mul(nodes) != tasks) {
                let cause = format!("{each} on each of {nodes} nodes is not {tasks} tasks");
                return refuse("tasks_per_node", cause, "give two of nodes, tasks and tasks_per_node");
            }
        }
        match self.memory {
            Some(memory) if memory.size().as_bytes() == 0 => {
                refuse("memory", "it is 0", "give a size, or leave it out for the site's default")
            }
            Some(HostMemory::PerGpu(_)) if self.gpus.is_none() => refuse(
                "memory",
                "it is counted per GPU, and the job has none",
                "ask for GPUs, or count per node",
            ),
            _ => Ok(()),
        }
    }

    fn validate_times(&self) -> Result<()> {
        if self.time_limit.is_some_and(|limit| limit.is_zero() || limit > MAX_TIME_LIMIT) {
            return refuse("time_limit", "it is 0 or over ten years", "leave it out for the queue's default");
        }
        let is_plausible = |since_1970| since_1970 < MAX_START_TIME;
        if self.start_time.is_some_and(|time| !time.duration_since(UNIX_EPOCH).is_ok_and(is_plausible)) {
            return refuse("start_time", "it is not between 1970 and 2100", "leave it out to start at once");
        }
        if self.attempts > Some(1) && self.requeue == Some(false) {
            return refuse(
                "attempts",
                "`requeue` is false, so the job cannot run again",
                "leave one of them out",
            );
        }
        match self.warning {
            Some(warning) if warning.signal == Signal::Kill => {
                refuse("warning", "KILL cannot be caught", "use USR1 or TERM")
            }
            Some(warning) if warning.before < Duration::from_secs(1) || warning.before.as_secs() > 65_535 => {
                refuse("warning", "it is under a second or over 18 hours early", "warn a few minutes before")
            }
            Some(warning) if self.time_limit.is_some_and(|limit| warning.before >= limit) => {
                refuse("warning", "it is due before the job starts", "warn later, or raise the time limit")
            }
            _ => Ok(()),
        }
    }

    fn validate_paths(&self) -> Result<()> {
        let paths = [
            ("workdir", &self.workdir, false),
            ("stdin", &self.stdin, true),
            ("stdout", &self.stdout, true),
            ("stderr", &self.stderr, true),
        ];
        for (field, path, is_pattern) in paths {
            let Some(path) = path else { continue };
            let text = path_text(field, path)?;
            if is_pattern && self.array.is_none() && text.contains("{index}") {
                return refuse(field, "it uses {index}, and the job is not an array", "use {id}");
            }
            if is_pattern && text.contains("{rank}") && (!self.distributed || field == "stdin") {
                return refuse(field, "only the logs of a distributed job can use {rank}", "leave that out");
            }
        }
        Ok(())
    }

    fn validate_container(&self) -> Result<()> {
        match &self.container {
            Some(image) if image.trim().is_empty() => {
                return refuse("container", "it is empty", "name an image, or leave it out");
            }
            Some(image) => check_text("container", image, MAX_PATH_BYTES)?,
            None if self.mounts.is_empty() => {}
            None => {
                return refuse(
                    "mounts",
                    "the job has no container",
                    "name an image, or leave the mounts out",
                );
            }
        }
        for mount in &self.mounts {
            path_text("mounts", &mount.source)?;
            if let Some(target) = &mount.target
                && !path_text("mounts", target)?.starts_with('/')
            {
                return refuse(
                    "mounts",
                    format!("{target:?} is not an absolute path"),
                    "start the path in the container with /",
                );
            }
        }
        Ok(())
    }

    fn validate_env(&self) -> Result<()> {
        for (name, value) in self.script_file.iter().flat_map(|file| &file.variables) {
            if !is_variable_name(name) {
                return refuse("script_file", format!("{name:?} is not a variable's name"), "leave it out");
            }
            check_text("script_file", value, MAX_WORD_BYTES)?;
        }
        for (name, value) in &self.env {
            let field = format!("env.{}", name.escape_debug());
            if !is_variable_name(name) {
                return refuse(&field, "this is not a variable's name", "use letters, digits and _");
            }
            if SHELL_VARIABLES.contains(&name.as_str()) || script::is_reserved(name) {
                return refuse(&field, "the job script sets this variable itself", "use another name");
            }
            if self.gpus.is_some() && script::GPU_VARIABLES.contains(&name.as_str()) {
                return refuse(
                    &field,
                    "it would hide the GPUs that the job is given",
                    "leave it to the scheduler",
                );
            }
            match value.expose() {
                Some(value) => check_text(&field, value, MAX_WORD_BYTES)?,
                None => {
                    return refuse(&field, "this secret was not stored", "set it again with `secret_env`");
                }
            }
        }
        Ok(())
    }

    fn validate_gpus(&self, gpus: &GpuRequest) -> Result<()> {
        for card in &gpus.cards {
            let is_plain = card.chars().all(|c| c.is_ascii_alphanumeric() || " _.+-".contains(c));
            if !is_plain || card.trim().is_empty() || card.len() > 100 {
                let cause = format!("{card:?} is not a card's name");
                return refuse("gpus.card", cause, "give one name at a time, such as a100 or mi250");
            }
        }
        gpus.mig.iter().try_for_each(|slice| check_word("gpus.mig", slice, ",:"))?;
        if gpus.memory.is_some_and(|memory| memory.as_bytes() == 0) {
            return refuse("gpus.memory", "it is 0", "give a size, or leave it out");
        }
        if let Some(nodes) = self.nodes.filter(|nodes| gpus.scope == GpuScope::Job && gpus.count < *nodes) {
            let cause = format!("{} in all is fewer than one for each of {nodes} nodes", gpus.count);
            return refuse("gpus.count", cause, "ask for more GPUs or fewer nodes");
        }
        let nvidia_only = [
            ("gpus.mode", matches!(gpus.mode, GpuMode::Mps | GpuMode::ExclusiveProcess)),
            ("gpus.capability", gpus.capability.is_some()),
            ("gpus.mig", gpus.mig.is_some()),
        ];
        match nvidia_only.iter().find(|(_, is_set)| *is_set && gpus.vendor == Some(GpuVendor::Amd)) {
            Some((field, _)) => refuse(field, "only NVIDIA cards have this", "leave it out for AMD cards"),
            None => Ok(()),
        }
    }
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    name.len() <= 256
        && name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The path as text, if a scheduler can be given it.
pub(crate) fn path_text<'a>(field: &str, path: &'a Path) -> Result<&'a str> {
    let text = path.to_str().filter(|text| !text.is_empty()).ok_or_else(|| {
        Error::invalid(field, format!("{path:?} is empty or not UTF-8")).with_hint("use another path")
    })?;
    check_text(field, text, MAX_PATH_BYTES).map(|()| text)
}

fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<()> {
    if text.len() > max_bytes {
        refuse(field, format!("it is over {max_bytes} bytes long"), "shorten it, or pass the data in a file")
    } else if text.contains('\0') {
        refuse(field, "it holds a NUL byte, which no program can be given", "encode it, or use a file")
    } else {
        Ok(())
    }
}

fn check_word(field: &str, word: &str, forbidden: &str) -> Result<()> {
    check_text(field, word, MAX_NAME_BYTES)?;
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || forbidden.contains(c);
    if word.is_empty() || word.starts_with('-') || word.contains(is_odd) {
        return refuse(field, format!("{word:?} is not a name"), "give it as the scheduler lists it");
    }
    Ok(())
}
