use crate::{Error, ErrorKind, Family, Result};

/// A hundred times the longest real header.
const MAX_WORDS: usize = 5000;
const MAX_LINE_BYTES: usize = 128 << 10;
const CURLY_QUOTES: [char; 5] = ['‘', '’', '“', '”', '„'];

/// How one scheduler's batch scripts are written.
///
/// ```
/// use hpc_core::{Family, backend::{Syntax}};
///
/// let syntax = Syntax::new(Family::Named("PBS"), "#PBS");
/// let words = syntax.words("#!/bin/sh\n#PBS -N 'my job' # its name\n./work\n", &mut Vec::new())?;
/// assert_eq!([&words[0].text, &words[1].text], ["-N", "my job"]);
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Syntax {
    /// The scheduler.
    pub family: Family,
    /// What a directive starts with.
    pub marker: &'static str,
    /// An older marker, which counts where a space and an option follow it.
    pub older_marker: Option<&'static str>,
    /// Other schedulers' markers that this one obeys too. A script that is written for it has no such lines.
    pub borrowed_markers: &'static [&'static str],
    /// Whether directives count only until the first command, and not anywhere.
    pub stops_at_commands: bool,
    /// Whether a directive may have blanks before and after its `#`, and a `#` inside a word.
    pub is_lenient: bool,
    /// What the names of the variables that it sets in a job start with.
    pub variable_prefix: Option<&'static str>,
    /// Some of those variables, each with bash for its value under any other scheduler.
    pub stand_ins: &'static [(&'static str, &'static str)],
    /// Its commands that work only inside one of its jobs.
    pub launchers: &'static [&'static str],
    /// Bash to put before a program, so that a copy is started for each task.
    pub task_launcher: &'static str,
}

/// A word of a directive, with its quotes taken off.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Word {
    /// The word.
    pub text: String,
    /// Its line, from 1. It is 0 for a variable or an argument.
    pub line: u32,
}

impl Word {
    /// A word on a line or, with 0 for that, the name of a variable that stands for an option.
    pub fn new(text: impl Into<String>, line: u32) -> Self {
        Self { text: text.into(), line }
    }

    /// The words of a directive's line, after its marker.
    pub fn split(rest: &str, line: u32) -> Result<Vec<Self>> {
        split(rest, line, false)
    }

    /// The words of an argument list.
    ///
    /// # Errors
    ///
    /// If there are over 5,000, or if an option has been left in one word with what follows it.
    pub fn of_arguments<S: Into<String>>(arguments: impl IntoIterator<Item = S>) -> Result<Vec<Self>> {
        let words: Vec<Self> =
            arguments.into_iter().take(MAX_WORDS + 1).map(|text| Self::new(text, 0)).collect();
        if words.len() > MAX_WORDS {
            let error = Error::new(ErrorKind::Invalid, format!("there are over {MAX_WORDS} arguments"));
            return Err(error.with_hint("leave out those that are repeated"));
        }
        let is_two_in_one = |word: &&Self| {
            let Some((first, rest)) = word.text.trim_end().split_once(char::is_whitespace) else {
                return false;
            };
            let is_a_name = first.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            first.starts_with('-') && (is_a_name || rest.starts_with('-'))
        };
        match words.iter().find(is_two_in_one) {
            Some(word) => Err(word
                .error("this is several arguments in one")
                .with_hint("give each by itself, as a shell would")),
            None => Ok(words),
        }
    }

    /// What an option that starts in this word has as its [`line`](crate::Native::line). An argument has none.
    pub fn source_line(&self) -> Option<u32> {
        (self.line > 0 || !self.text.starts_with('-')).then_some(self.line)
    }

    /// Where it stands, such as `line 3` or `SBATCH_GRES`.
    pub fn place(&self) -> String {
        match self.line {
            0 if self.text.is_empty() => "an empty argument".into(),
            0 => self.text.clone(),
            line => format!("line {line}"),
        }
    }

    /// An error in the directive that this word belongs to.
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Invalid, format!("{}: {cause}", self.place()))
    }

    /// The error for an option that is a slip of the pen away from one of these.
    pub fn misspelling<'a>(&self, name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<Error> {
        let most = if name.len() < 6 { 1 } else { 2 };
        let near = known.into_iter().filter(|known| known.len().abs_diff(name.len()) <= most);
        let scored = near.map(|known| {
            (strsim::osa_distance(&name.to_ascii_lowercase(), &known.to_ascii_lowercase()), known)
        });
        let (_, meant) = scored.filter(|(distance, _)| *distance <= most).min()?;
        Some(self.error(format!("there is no option {name}")).with_hint(format!("did you mean {meant}?")))
    }
}

fn on_line(line: u32, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("line {line}: {cause}"))
}

impl Syntax {
    /// Directives with this marker, which count until the first command.
    pub const fn new(family: Family, marker: &'static str) -> Self {
        Self {
            family,
            marker,
            older_marker: None,
            borrowed_markers: &[],
            stops_at_commands: true,
            is_lenient: false,
            variable_prefix: None,
            stand_ins: &[],
            launchers: &[],
            task_launcher: "",
        }
    }

    /// Each line with its number, and whether a directive would count there.
    pub(super) fn lines(self, text: &str) -> impl Iterator<Item = (u32, &str, bool)> {
        let mut counts = true;
        (1..).zip(text.lines()).map(move |(number, line)| {
            let start = line.trim_start();
            counts &= !self.stops_at_commands || start.is_empty() || start.starts_with('#');
            (number, line, counts)
        })
    }

    /// What follows the marker, if a line is a directive.
    pub(super) fn after_marker(self, line: &str) -> Option<&str> {
        let spaced = || {
            let rest = line
                .trim_start()
                .strip_prefix('#')?
                .trim_start()
                .strip_prefix(self.marker.strip_prefix('#')?)?;
            (self.is_lenient && rest.trim_start().starts_with('-')).then_some(rest)
        };
        line.strip_prefix(self.marker).or_else(spaced)
    }

    /// Whether a script has a line that is, or was meant as, such a directive.
    pub fn is_used_in(self, text: &str) -> bool {
        text.lines().any(|line| {
            self.after_marker(line.trim_start()).is_some() || self.misspelt_marker(line).is_some()
        })
    }

    /// The first word of a line such as `#SBTACH --time=5`.
    fn misspelt_marker(self, line: &str) -> Option<&str> {
        let (first, rest) = line.split_once([' ', '\t'])?;
        let is_near = || strsim::osa_distance(&first.to_ascii_uppercase(), self.marker) <= 1;
        // `##SBATCH` is a directive that was switched off, and `#sbatch -p gpu job.sh` a note on usage.
        let is_a_word = first.len() < 10
            && first.strip_prefix('#').is_some_and(|word| word.bytes().all(|b| b.is_ascii_alphabetic()));
        let is_one_option = || matches!(rest.split('#').next().unwrap_or(rest).split_whitespace().collect::<Vec<_>>()[..], [option] | [option, _] if option.starts_with('-') && !rest.trim_end().ends_with(".sh"));
        (is_a_word && first != self.marker && is_near() && is_one_option()).then_some(first)
    }

    /// The words of a script's directives. Lines that only look like directives go into `remarks`.
    pub fn words(self, text: &str, remarks: &mut Vec<String>) -> Result<Vec<Word>> {
        let (mut words, marker) = (Vec::new(), self.marker);
        for (number, line, counts) in self.lines(text) {
            let older = self.older_marker.and_then(|marker| line.strip_prefix(marker)?.strip_prefix(' '));
            let older = older.filter(|rest| rest.trim_start().starts_with('-'));
            match (self.after_marker(line).or(older), self.misspelt_marker(line)) {
                (Some(rest), _) if counts => {
                    words.extend(split(rest, number, self.is_lenient)?);
                    if older.is_none() && !line.trim_start().starts_with(marker) && remarks.len() < 20 {
                        remarks.push(format!(
                            "line {number}: {} obeys this line in spite of the blank; #{marker} would switch it off",
                            self.family
                        ));
                    }
                    if rest.split('#').next().is_some_and(|own| own.contains(CURLY_QUOTES))
                        && remarks.len() < 20
                    {
                        remarks.push(format!(
                            "line {number}: a typographic quote is part of the value, and quotes nothing"
                        ));
                    }
                }
                (_, Some(first)) if counts && remarks.len() < 20 => {
                    remarks.push(format!(
                        "line {number}: {first} is not {marker}, so {} ignores this line",
                        self.family
                    ));
                }
                _ if line.trim_start().starts_with(marker) && remarks.len() < 20 => {
                    let why = if counts { "it is indented" } else { "it comes after a command" };
                    remarks
                        .push(format!("line {number}: {} ignores this {marker}, because {why}", self.family));
                }
                _ => {}
            }
            if words.len() > MAX_WORDS {
                return Err(on_line(number, format!("the directives have over {MAX_WORDS} words"))
                    .with_hint("leave out those that are repeated"));
            }
        }
        Ok(words)
    }

    /// A value as it must stand in a directive.
    pub fn quote(self, value: &str) -> Result<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+=/.,:@%".contains(c);
        match ['"', '\''].into_iter().find(|quote| !value.contains(*quote)) {
            _ if !value.is_empty() && value.chars().all(is_plain) => Ok(value.to_owned()),
            Some(quote) if !value.contains(|c: char| c.is_control() || c == '\\') => {
                Ok(format!("{quote}{value}{quote}"))
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{value:?} cannot stand in a {} line", self.marker),
            )
            .with_hint("leave out line breaks, backslashes and one kind of quote")),
        }
    }
}

fn split(line: &str, number: u32, allows_hash_in_words: bool) -> Result<Vec<Word>> {
    if line.len() > MAX_LINE_BYTES {
        return Err(on_line(number, "the directive is over 128 KiB long").with_hint("shorten it"));
    }
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        let is_in_an_option = word.as_ref().is_none_or(|word| word.starts_with('-') && !word.contains('='));
        match c {
            '\\' => word.get_or_insert_default().extend(chars.next()),
            _ if quote == Some(c) => quote = None,
            _ if quote.is_some() => word.get_or_insert_default().push(c),
            '"' | '\'' => (quote, word) = (Some(c), word.or(Some(String::new()))),
            '#' if word.is_none() || !allows_hash_in_words => break,
            ' ' | '\t' | '\r' => words.extend(word.take()),
            '\u{a0}' | '‐'..='―' | '−' if is_in_an_option => return Err(typographic(number, c)),
            _ => word.get_or_insert_default().push(c),
        }
    }
    match quote {
        Some(quote) => {
            Err(on_line(number, format!("a {quote} is not closed")).with_hint("close it on the same line"))
        }
        None => Ok(words.into_iter().chain(word).map(|text| Word::new(text, number)).collect()),
    }
}

fn typographic(number: u32, c: char) -> Error {
    on_line(number, format!("{c:?} is a typographic character, as word processors and web pages write"))
        .with_hint("type the line again with plain hyphens, quotes and spaces")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLURM: Syntax = Syntax::new(Family::Slurm, "#SBATCH");
    const LSF: Syntax = Syntax { stops_at_commands: false, ..Syntax::new(Family::Lsf, "#BSUB") };

    fn words(syntax: Syntax, text: &str) -> Result<(Vec<String>, Vec<String>)> {
        let mut remarks = Vec::new();
        Ok((syntax.words(text, &mut remarks)?.into_iter().map(|word| word.text).collect(), remarks))
    }

    #[test]
    fn only_slurm_stops_at_the_first_command() {
        let script = "#!/bin/sh\n\n##SBATCH -H\n# SBATCH -H\n#sbatch -H job.sh\n#SBATCH -J 'a b' # why\n #SBATCH -x\nls\n#SBATCH -H\n";
        let (found, remarks) = words(SLURM, script).unwrap();
        assert_eq!(
            (found.join("|"), &remarks[0][..7], &remarks[1][..7]),
            ("-J|a b".into(), "line 7:", "line 9:")
        );
        assert_eq!(words(LSF, &script.replace("SBATCH", "BSUB")).unwrap().0, ["-J", "a b", "-H"]);
    }

    #[test]
    fn a_slip_that_the_scheduler_takes_gets_a_remark() {
        for line in ["#SBTACH --time=5", "#sbatch -p gpu", "#xSBATCH -p gpu", "#SBATCH -J “a”"] {
            let (_, remarks) = words(SLURM, &format!("#!/bin/sh\n{line}\n")).unwrap();
            assert!(remarks.len() == 1 && remarks[0].starts_with("line 2: "), "{line}");
        }
    }

    #[test]
    fn other_slips_are_refused_with_their_line() {
        for line in ["#SBATCH –p gpu", "#SBATCH\u{a0}-H", "#SBATCH -J 'a"] {
            assert!(
                words(SLURM, &format!("#!/bin/sh\n{line}\n"))
                    .unwrap_err()
                    .cause_text()
                    .starts_with("line 2: "),
                "{line}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_quoted_value_is_read_back_or_was_refused(value in "(#|'|\"|\\\\| |\n|–|“|\\PC){0,8}") {
            if let Ok(quoted) = SLURM.quote(&value) {
                prop_assert_eq!(words(SLURM, &format!("#SBATCH {quoted}\n")).unwrap().0, [value]);
            }
        }
    }
}
