//! From a script's words to options, as sbatch's own parser goes.

use hpc_core::{
    Error, Family, Native, Result,
    batch::{Reading, Source, Syntax, Word},
};

use super::fields::Fields;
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
    pub(super) fn native(&self, value: Option<&str>) -> Native {
        let mut option = Native::slurm(&format!("--{}", self.long));
        (option.value, option.line) = (value.map(Into::into), Some(self.word.line));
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
    let mut directives = directives(Syntax::SLURM.words(&source.text, &mut reading.remarks)?)?;
    // File names and memory depend on the name, the array and the GPUs.
    directives.sort_by_key(|directive| {
        matches!(
            &*directive.long,
            "input" | "output" | "error" | "mem-per-gpu" | "ntasks-per-node" | "signal"
        )
    });
    let is_at_home = source.target.is_none_or(|family| family == Family::Slurm);
    let names_gpus = |directive: &&Directive| {
        directive.long.starts_with("gpus")
            || directive.long == "gres" && directive.value.iter().any(|list| list.contains("gpu"))
    };
    let mut fields = Fields {
        spec: reading.spec,
        is_at_home,
        has_one_gpu_option: directives.iter().filter(names_gpus).count() == 1,
    };
    let name = directives
        .iter()
        .find(|directive| directive.long == "job-name")
        .and_then(|directive| directive.value.clone());
    fields.spec.name = source.name.clone().or(name).or(source.file_name.clone());
    for directive in &directives {
        fields.add(directive).map_err(|error| directive.error(&error))?;
    }
    reading.spec = fields.spec;
    for option in &reading.spec.native {
        lower::checked(option, &reading.spec)?.ok_or_else(|| {
            Error::invalid("native", format!("{option} clashes with another directive"))
                .with_hint("keep one of them")
        })?;
    }
    Ok(reading)
}

/// The options in order, less those that a later one replaces.
fn directives(words: Vec<Word>) -> Result<Vec<Directive>> {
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
            directives
                .retain(|earlier| earlier.long.trim_start_matches("no-") != long.trim_start_matches("no-"));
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
                "quote a value that has spaces, and start a comment with #"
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
