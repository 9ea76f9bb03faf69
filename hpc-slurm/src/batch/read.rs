//! From a script's words to options, as sbatch's own parser goes.

use hpc_core::{
    Error, Family, Native, Result,
    backend::Word,
    batch::{Reading, Source},
};

use super::{SYNTAX, fields::Fields, other_headers, variables};
use crate::{
    lower,
    options::{self, Known, Takes},
};

/// An option under its full name, and the word that it starts in.
pub(super) struct Directive {
    pub(super) long: String,
    pub(super) value: Option<String>,
    pub(super) word: Word,
}

impl Directive {
    pub(super) fn new(long: &str, value: Option<&str>, word: &Word) -> Self {
        Self { long: long.to_owned(), value: value.map(Into::into), word: word.clone() }
    }

    pub(super) fn native(&self, value: Option<&str>) -> Native {
        let mut option = Native::slurm(&format!("--{}", self.long));
        (option.value, option.line) = (value.map(Into::into), self.word.source_line());
        option
    }

    pub(super) fn error(&self, error: &Error) -> Error {
        self.word
            .error(format_args!("--{}: {}", self.long, error.cause_text()))
            .with_hint(error.hint().unwrap_or("see `man sbatch`"))
    }
}

/// Reads a script by sbatch's rules. A mistake in a directive is refused with its line.
pub fn read(source: &Source) -> Result<Reading> {
    let mut reading = Reading::new(source);
    let is_at_home = source.target.is_none_or(|family| family == Family::Slurm);
    let mut all = directives(SYNTAX.words(&source.text, &mut reading.remarks)?)?;
    if all.iter().all(|directive| directive.long != "ignore-pbs")
        && !source.variables.contains_key("SBATCH_IGNORE_PBS")
    {
        all.extend(other_headers::read(&source.text, is_at_home, &mut reading.remarks));
    }
    if is_at_home {
        variables::add(source, &mut all, &mut reading);
    }
    let directives = in_effect(all);
    reading.spec.name = source.name.clone().or(name_in(&directives)).or(source.file_name.clone());
    let mut reading = set_fields(reading, directives, is_at_home)?;
    if let Some(workdir) = reading.spec.workdir.clone() {
        reading.spec.script_file.get_or_insert_default().workdir = Some(workdir);
    }
    Ok(reading)
}

pub(super) fn name_in(directives: &[Directive]) -> Option<String> {
    let directive = directives.iter().find(|directive| directive.long == "job-name")?;
    directive.value.clone().filter(|name| !name.is_empty())
}

/// Puts each directive but the name in a field or, where none says the same, among the native options.
pub(super) fn set_fields(
    mut reading: Reading,
    mut directives: Vec<Directive>,
    is_at_home: bool,
) -> Result<Reading> {
    correct_slips(&mut directives, &mut reading.remarks);
    // File names and memory depend on the name, the array and the GPUs.
    directives.sort_by_key(|directive| {
        matches!(
            &*directive.long,
            "input"
                | "output"
                | "error"
                | "cpus-per-gpu"
                | "mem-per-gpu"
                | "ntasks-per-node"
                | "signal"
                | "export"
        )
    });
    let names_gpus = |directive: &&Directive| {
        directive.long.starts_with("gpus")
            || directive.long == "gres" && directive.value.iter().any(|list| list.contains("gpu"))
    };
    let earlier_options = reading.spec.native.len();
    let mut fields = Fields {
        spec: reading.spec,
        is_at_home,
        has_one_gpu_option: directives.iter().filter(names_gpus).count() == 1,
    };
    for directive in &directives {
        fields.add(directive).map_err(|error| directive.error(&error))?;
    }
    reading.spec = fields.spec;
    for option in &reading.spec.native[earlier_options..] {
        lower::checked(option, &reading.spec)?.ok_or_else(|| {
            Error::invalid("native", format!("{option} clashes with another directive"))
                .with_hint("keep one of them")
        })?;
    }
    Ok(reading)
}

/// The options that sbatch would find in a script's `#SBATCH` lines, by their full names.
pub(crate) fn options_in(text: &str) -> Option<Vec<(String, Option<String>)>> {
    let all = directives(SYNTAX.words(text, &mut Vec::new()).ok()?).ok()?;
    Some(
        in_effect(all)
            .into_iter()
            .map(|directive| (format!("--{}", directive.long), directive.value))
            .collect(),
    )
}

/// Drops the options that a later one replaces, and joins those that add up.
pub(super) fn in_effect(all: Vec<Directive>) -> Vec<Directive> {
    let mut directives = Vec::<Directive>::new();
    for mut directive in all {
        let is_same = |earlier: &Directive| {
            earlier.long.trim_start_matches("no-") == directive.long.trim_start_matches("no-")
        };
        if let Some(place) = directives.iter().position(is_same) {
            let earlier = directives.remove(place);
            if let ("mail-type" | "gres-flags", Some(first), Some(second)) =
                (&*directive.long, earlier.value, &directive.value)
            {
                let words = first
                    .split(',')
                    .chain(second.split(','))
                    .filter(|word| !word.eq_ignore_ascii_case("none"));
                let list = words.collect::<Vec<_>>().join(",");
                directive.value = Some(if list.is_empty() { second.clone() } else { list });
            }
        }
        directives.push(directive);
    }
    directives
}

/// Does as sbatch does with directives that it takes, and that were hardly meant.
fn correct_slips(directives: &mut Vec<Directive>, remarks: &mut Vec<String>) {
    for wait in directives.extract_if(.., |directive| directive.long == "wait") {
        remarks
            .push(format!("{}: --wait has no effect here; `hpc run` and `hpc wait` wait", wait.word.place()));
    }
    let number = |directive: &Directive| directive.value.as_ref()?.parse::<u32>().ok();
    let tasks = directives.iter().find(|directive| directive.long == "ntasks").and_then(number);
    if let Some(nodes) = directives.iter_mut().find(|directive| directive.long == "nodes")
        && let (Some(asked), Some(tasks)) = (number(nodes), tasks)
        && tasks < asked
    {
        remarks.push(format!(
            "{}: the job gets {tasks} of its {asked} nodes, because a task runs on one node; ask for more tasks to use all",
            nodes.word.place()
        ));
        nodes.value = Some(tasks.to_string());
    }
}

/// The options in order.
pub(super) fn directives(words: Vec<Word>) -> Result<Vec<Directive>> {
    let (mut words, mut directives) = (words.into_iter(), Vec::<Directive>::new());
    while let Some(word) = words.next() {
        let mut add = |long: &str, takes, value: Option<&str>| {
            let value = match (takes, value) {
                (Takes::Value, None) => Some(
                    words
                        .next()
                        .ok_or_else(|| {
                            word.error(format!("--{long} needs a value")).with_hint("give it one")
                        })?
                        .text,
                ),
                (Takes::Nothing, Some(_)) => {
                    return Err(word
                        .error(format!("--{long} takes no value"))
                        .with_hint("leave the value out"));
                }
                (_, value) => value.map(Into::into),
            };
            directives.push(Directive { long: long.to_owned(), value, word: word.clone() });
            Ok(())
        };
        if word.text.starts_with("--") && word.text.len() > 2 {
            let (name, value) =
                word.text.split_once('=').map_or((&*word.text, None), |(name, value)| (name, Some(value)));
            match known(name, &word)? {
                Some(known) => add(known.long, known.takes, value)?,
                // A site's plugin may add it.
                None => add(&name[2..], Takes::OptionalValue, value)?,
            }
        } else if let Some(letters) = word.text.strip_prefix('-').filter(|letters| !letters.is_empty()) {
            for (at, letter) in letters.char_indices() {
                let known = options::find(&format!("-{letter}"))?.ok_or_else(|| {
                    word.error(format!("there is no option -{letter}"))
                        .with_hint("a long option has two hyphens")
                })?;
                let rest = Some(&letters[at + letter.len_utf8()..])
                    .filter(|rest| !rest.is_empty() && known.takes != Takes::Nothing);
                add(known.long, known.takes, rest)?;
                if known.takes != Takes::Nothing {
                    break;
                }
            }
        } else {
            let hint = if matches!(&*word.text, "hetjob" | "packjob") {
                "submit a heterogeneous job with sbatch itself"
            } else {
                if word.line == 0 {
                    "give options alone, with no script or program"
                } else {
                    "quote a value that has spaces, and start a comment with #"
                }
            };
            return Err(word.error(format!("{:?} is not an option", word.text)).with_hint(hint));
        }
    }
    Ok(directives)
}

fn known(name: &str, word: &Word) -> Result<Option<Known>> {
    let known = options::find(name)
        .map_err(|error| word.error(error.cause_text()).with_hint(error.hint().unwrap_or_default()))?;
    let names: Vec<String> =
        options::all().filter(|_| known.is_none()).map(|known| format!("--{}", known.long)).collect();
    word.misspelling(name, names.iter().map(String::as_str)).map_or(Ok(known), Err)
}
