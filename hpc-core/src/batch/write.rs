use std::{collections::BTreeSet, fmt::Write};

use super::Syntax;
use crate::{
    Card, ErrorKind, Family, GpuMode, JobSpec, Launcher, LogPath, Profile, Program, Result, Submission,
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
        profile: &Profile,
        directives: impl Fn(&Submission) -> Result<Vec<String>>,
    ) -> Result<Written> {
        let (mut spec, mut remarks, family) = (spec.clone(), Vec::new(), self.family);
        spec.workdir = None;
        for option in spec.native.extract_if(.., |option| option.family != family) {
            let value = option.value.iter().fold(String::new(), |_, value| format!(" with {value:?}"));
            remarks.push(format!("{option}{value} has no equivalent on {family}"));
        }
        self.rename_cards(&mut spec, profile, &mut remarks);
        let lines = loop {
            let attempt = Submission::resolve(spec.clone(), family, profile, None)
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

    /// With no cluster to ask, a card can only be given its usual name.
    fn rename_cards(self, spec: &mut JobSpec, profile: &Profile, remarks: &mut Vec<String>) {
        let is_as_written = |gpus: &&mut crate::GpuRequest| {
            gpus.as_written.as_ref().is_some_and(|option| option.family == self.family)
        };
        let Some(gpus) =
            spec.gpus.as_mut().filter(|gpus| !is_as_written(gpus) && profile.gpus.cards.is_empty())
        else {
            return;
        };
        if self.family == Family::Slurm && gpus.mode == GpuMode::Shared {
            remarks.push(
                "the shared GPU is written as a whole one; where the site has shards, use --gres=shard:N"
                    .into(),
            );
            gpus.mode = GpuMode::Dedicated;
        }
        let [name] = &gpus.cards.clone()[..] else { return };
        let (card, facts) = (Card::named(name), crate::GpuFacts::of(&crate::NodeGpus::new(name, 1)));
        match (self.family, card) {
            (Family::Lsf, _) if card.and_then(Card::lsf_model).is_none() => {
                remarks.push(format!(
                    "card {name} has no known LSF name: take one from `bhosts -gpu -w`, and add it as gmodel"
                ));
                (gpus.cards, gpus.memory, gpus.vendor) =
                    (Vec::new(), gpus.memory.max(facts.memory), gpus.vendor.or(facts.vendor));
            }
            (Family::Slurm, Some(card)) if card.name != name => {
                remarks.push(format!(
                    "card {name} is written as {}: check the site's name with `sinfo -o %G`",
                    card.name
                ));
                gpus.cards = vec![card.name.to_owned()];
            }
            _ => {}
        }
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
        // Indented, a line of the caller's cannot become a directive.
        let inert = |line: &str| format!("{}{line}\n", if line.starts_with(self.marker) { " " } else { "" });
        body.extend(spec.setup.iter().flat_map(|lines| lines.lines()).map(inert));
        let bash =
            if spec.login_shell || !spec.modules.is_empty() { "#!/bin/bash -l" } else { "#!/bin/bash" };
        let script = match &spec.program {
            Program::Script(script) => script,
            Program::Command(program) => {
                let launcher = match (&spec.launcher, self.family) {
                    (None, _) => String::new(),
                    (Some(Launcher::Srun), Family::Lsf) => r#"blaunch -z "$LSB_HOSTS" "#.into(),
                    (Some(Launcher::Srun), _) => "srun ".into(),
                    (Some(Launcher::Mpirun), _) => format!("mpirun -n {} ", spec.layout().tasks),
                    (Some(Launcher::Command(words)), _) => join(words) + " ",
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
        let other = if self == Self::SLURM { Self::LSF } else { Self::SLURM };
        let mut rest = String::new();
        for (number, line, is_in_header) in Self::SLURM.lines(script) {
            let is_directive =
                line.starts_with(Self::LSF.marker) || (is_in_header && line.starts_with(Self::SLURM.marker));
            if !is_directive && (number > 1 || !line.starts_with("#!")) {
                rest.extend([line, "\n"]);
                remarks.extend(other.own_words(line).into_iter().map(|word| other.belongs(number, &word)));
            }
        }
        (own.unwrap_or(bash).into(), body + rest.trim_start_matches('\n'))
    }

    pub(super) fn belongs(self, line: u32, word: &str) -> String {
        format!("line {line}: {word} belongs to {}", self.family)
    }

    /// This scheduler's variables and launchers in a line of a script.
    pub(super) fn own_words(self, line: &str) -> BTreeSet<String> {
        let words = line
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|_| !line.trim_start().starts_with('#'));
        let named = |word: &str| match word.starts_with(self.variables) {
            true => Some(format!("${word}")),
            false => self.launchers.contains(&word).then(|| word.to_owned()),
        };
        words.filter_map(named).collect()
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
