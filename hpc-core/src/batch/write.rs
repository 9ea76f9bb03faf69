use std::{collections::BTreeSet, fmt::Write};

use super::Syntax;
use crate::{
    Error, ErrorKind, GpuMode, JobSpec, Launcher, LogPath, Profile, Program, Result, Rules, Submission,
    shell::{join, quote},
};

/// A script with plain directives and no wrapper.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Written {
    /// The script.
    pub text: String,
    /// What was left out because it has no equivalent, and what needs a look.
    pub remarks: Vec<String>,
}

impl Syntax {
    /// Writes a spec as a script. `directives` gives the text of each, or refuses a field, which is then left out
    /// with a remark. It gets no working directory, so that relative paths stay so: see [`Self::path`].
    pub fn write(
        self,
        spec: &JobSpec,
        rules: &Rules,
        profile: &Profile,
        directives: impl Fn(&Submission) -> Result<Vec<String>>,
    ) -> Result<Written> {
        let (mut spec, mut remarks, family) = (spec.clone(), Vec::new(), self.family);
        refuse_what_needs_the_job_script(&spec)?;
        spec.workdir = None;
        for option in spec.native.extract_if(.., |option| option.family != family) {
            let value = option.value.iter().fold(String::new(), |_, value| format!(" with {value:?}"));
            remarks.push(format!("{option}{value} has no equivalent on {family}"));
        }
        let lines = loop {
            let attempt = Submission::resolve(spec.clone(), rules, profile, None)
                .and_then(|submission| directives(&submission));
            match attempt {
                Err(error)
                    if error.kind() == ErrorKind::Unsupported
                        && leave_out(&mut spec, error.field().unwrap_or_default()) =>
                {
                    remarks.push(format!(
                        "{} is left out: {}",
                        error.field().unwrap_or_default(),
                        error.cause_text()
                    ));
                }
                lines => break lines?,
            }
        };
        let (first_line, body) = self.body(&spec, &mut remarks);
        let mut text = first_line + "\n";
        lines.iter().for_each(|line| _ = writeln!(text, "{} {line}", self.marker));
        Ok(Written { text: format!("{text}\n{body}"), remarks })
    }

    /// A stream's path for a directive, relative again if the spec's own is.
    pub fn path(
        path: &LogPath,
        original: &std::path::Path,
        escape: impl Fn(&str) -> String,
        number: &str,
        index: &str,
    ) -> String {
        path.render(escape, number, index).split_off(usize::from(original.is_relative()))
    }

    /// The `#!` line, and what follows the directives.
    fn body(self, spec: &JobSpec, remarks: &mut Vec<String>) -> (String, String) {
        let mut body = String::new();
        for (name, value) in &spec.env {
            match value.expose().filter(|_| !value.is_secret()) {
                Some(value) => _ = writeln!(body, "export {name}={}", quote(value)),
                None => remarks.push(format!("the secret {name} is left out: export it before submitting")),
            }
        }
        spec.modules.iter().for_each(|module| _ = writeln!(body, "module load {}", quote(module)));
        // With a second #, a line of the caller's cannot become a directive.
        let inert =
            |line: &str| format!("{}{line}\n", if self.after_marker(line).is_some() { "#" } else { "" });
        body.extend(spec.setup.iter().flat_map(|lines| lines.lines()).map(inert));
        let bash =
            if spec.login_shell || !spec.modules.is_empty() { "#!/bin/bash -l" } else { "#!/bin/bash" };
        let script = match &spec.program {
            Program::Script(script) => script,
            Program::Command(program) => {
                let launcher = match &spec.launcher {
                    None => String::new(),
                    Some(Launcher::Srun) => format!("{} ", self.task_launcher),
                    Some(Launcher::Mpirun) => format!("mpirun -n {} ", spec.layout().tasks),
                    Some(Launcher::Command(words)) => join(words) + " ",
                };
                return (
                    bash.into(),
                    format!("{body}{launcher}{}\n", join([program].into_iter().chain(&spec.args))),
                );
            }
        };
        body.extend((!spec.args.is_empty()).then(|| format!("set -- {}\n", join(&spec.args))));
        let own = script
            .lines()
            .next()
            .filter(|line| line.starts_with("#!") && !(spec.login_shell && *line == "#!/bin/bash"));
        if !body.is_empty() && own.is_some_and(|line| !line.contains("bash")) {
            remarks.push(
                "the variables, modules and set-up lines are written for bash, which the script does not use"
                    .into(),
            );
        }
        let script = self.without_directives(script);
        let rest =
            script.lines().skip(usize::from(script.starts_with("#!"))).skip_while(|line| line.is_empty());
        body.extend(rest.flat_map(|line| [line, "\n"]));
        (own.unwrap_or(bash).into(), body)
    }

    /// A script without the lines that this scheduler would obey.
    pub fn without_directives(self, script: &str) -> String {
        let mut rest = String::new();
        for (_, line, counts) in self.lines(script) {
            let is_borrowed = self.borrowed_markers.iter().any(|marker| line.starts_with(marker));
            let is_own = counts && self.after_marker(line).is_some();
            if !is_borrowed && !is_own {
                rest.extend([line, "\n"]);
            }
        }
        rest
    }

    /// A remark on each of this scheduler's variables and launchers in a script that goes to another.
    pub fn remarks_on_own_words(self, script: &str) -> Vec<String> {
        let mut remarks = Vec::new();
        for (number, line) in (1..).zip(script.lines()) {
            remarks.extend(self.own_words(line).iter().map(|word| self.belongs(number, word)));
        }
        remarks
    }

    pub(super) fn belongs(self, line: u32, word: &str) -> String {
        format!("line {line}: {word} belongs to {}", self.family)
    }

    /// This scheduler's variables and launchers in a line of a script.
    pub(super) fn own_words(self, line: &str) -> BTreeSet<String> {
        let words = line
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|_| !line.trim_start().starts_with('#'));
        let named = |word: &str| match self.variable_prefix.is_some_and(|prefix| word.starts_with(prefix)) {
            true => Some(format!("${word}")),
            false => self.launchers.contains(&word).then(|| word.to_owned()),
        };
        words.filter_map(named).collect()
    }
}

/// A script with plain directives has no job script to do these.
fn refuse_what_needs_the_job_script(spec: &JobSpec) -> Result<()> {
    let fields = [
        ("distributed", spec.distributed),
        ("attempts", spec.attempts.is_some()),
        ("container", spec.container.is_some()),
        ("launcher_options", !spec.launcher_options.is_empty()),
        ("launcher", spec.launcher.is_some() && matches!(spec.program, Program::Script(_))),
    ];
    match fields.into_iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => Err(Error::unsupported(field, "a plain batch script cannot say this")
            .with_hint("submit the spec itself, or leave that out")),
        None => Ok(()),
    }
}

/// Whether the field was set, and can be done without.
fn leave_out(spec: &mut JobSpec, field: &str) -> bool {
    let before = spec.clone();
    match (field, &mut spec.gpus) {
        ("qos", _) => spec.qos = None,
        ("name", _) => spec.name = None,
        ("memory", _) => spec.memory = None,
        ("start_time", _) => spec.start_time = None,
        ("excluded_nodes", _) => spec.excluded_nodes.clear(),
        ("dependencies", _) => spec.dependencies.clear(),
        ("gpus.card", Some(gpus)) => gpus.cards.clear(),
        ("gpus.memory", Some(gpus)) => gpus.memory = None,
        ("gpus.vendor", Some(gpus)) => gpus.vendor = None,
        ("gpus.capability", Some(gpus)) => gpus.capability = None,
        ("gpus.mode", Some(gpus)) => gpus.mode = GpuMode::Dedicated,
        _ => {}
    }
    *spec != before
}
