//! Dividing the command line of `run` and `submit` into our flags, the options of sbatch, and the job's own words.

use std::ffi::OsString;

use clap::{Arg, CommandFactory};
use hpc_sdk::{Array, Memory, slurm::batch::words_of_option, units::parse_duration};

use super::Cli;

/// The parts of the command line that are not our flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Words {
    pub(crate) sbatch: Vec<String>,
    /// A value of `--time` that is for sbatch, and that another scheduler's user may mean otherwise.
    pub(crate) ambiguous_time: Option<String>,
    /// The script or program, and its arguments.
    pub(crate) job: Vec<String>,
    /// Whether `--` came before those.
    pub(crate) follow_dashes: bool,
}

/// The flag of a subcommand, or the global one, that a word starts.
fn own_flag<'a>(cli: &'a clap::Command, subcommand: Option<&str>, word: &str) -> Option<&'a Arg> {
    let of_subcommand = subcommand.and_then(|name| cli.find_subcommand(name)).into_iter();
    let mut flags = of_subcommand.flat_map(clap::Command::get_arguments).chain(cli.get_arguments());
    match word.strip_prefix("--").and_then(|rest| rest.split('=').next()) {
        Some(name) => flags.find(|flag| {
            flag.get_long() == Some(name)
                || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
        }),
        None => flags.find(|flag| flag.get_short().is_some_and(|short| word == format!("-{short}"))),
    }
}

/// The first of a script's arguments that is also a flag of `submit`, up to any `--`.
pub(crate) fn own_flag_among(arguments: &[String]) -> Option<&String> {
    let mut flags =
        arguments.iter().take_while(|word| *word != "--").filter(|word| word.starts_with("--")).peekable();
    flags.peek()?;
    let cli = Cli::command();
    flags.find(|word| own_flag(&cli, Some("submit"), word).is_some())
}

/// Whether a flag that sbatch has too is given a value that only sbatch reads, as in `--mem 4000`.
fn is_for_sbatch(word: &str, value: &str) -> bool {
    match word.split('=').next().unwrap_or_default() {
        "--time" => parse_duration(value).is_err(),
        "--mem" => value.parse::<Memory>().is_err(),
        "--gpus" => value.contains(':'),
        "--nodes" => value.contains(['-', ',']),
        "--array" => value.contains('[') && value.parse::<Array>().is_err(),
        _ => false,
    }
}

/// Gives the arguments that clap is to read, and the rest. For other subcommands, all are clap's.
pub(super) fn divide(arguments: Vec<OsString>) -> (Vec<OsString>, Words) {
    let texts: Option<Vec<&str>> = arguments.iter().map(|word| word.to_str()).collect();
    let Some(texts) = texts.filter(|texts| texts.contains(&"run") || texts.contains(&"submit")) else {
        return (arguments, Words::default());
    };
    let (cli, mut subcommand) = (Cli::command(), None);
    let (mut ours, mut words) = (vec![texts[0]], Words::default());
    let mut rest = &texts[1..];
    while let Some(&word) = rest.first() {
        let is_option = word.starts_with('-') && word != "-" && word != "--";
        let mut count = 1;
        match subcommand {
            None if matches!(word, "run" | "submit") => subcommand = Some(word),
            None if !is_option => return (arguments, Words::default()),
            Some(_) if !is_option => {
                words.follow_dashes = word == "--";
                words
                    .job
                    .extend(rest[usize::from(words.follow_dashes)..].iter().map(|word| (*word).to_owned()));
                break;
            }
            _ => {}
        }
        let mut is_ours = true;
        if let Some(flag) = own_flag(&cli, subcommand, word) {
            count += usize::from(flag.get_action().takes_values() && !word.contains('='));
            let value = word.split_once('=').map(|(_, value)| value).or(rest.get(1).copied());
            if let Some(value) = value.filter(|value| is_for_sbatch(word, value)) {
                is_ours = false;
                if flag.get_long() == Some("time") {
                    words.ambiguous_time = Some(value.to_owned());
                }
            }
        } else if subcommand.is_some()
            && !matches!(word, "-h" | "--help")
            && let Some(taken) = words_of_option(word)
        {
            (count, is_ours) = (taken, false);
        }
        let option;
        (option, rest) = rest.split_at(count.min(rest.len()));
        if is_ours {
            ours.extend(option);
        } else {
            words.sbatch.extend(option.iter().map(|word| (*word).to_owned()));
        }
    }
    (ours.into_iter().map(Into::into).collect(), words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_word_goes_to_its_owner() {
        for (line, expected) in [
            ("--json submit --hold job.sh --name x", "--json submit --hold |  | job.sh --name x"),
            (
                "--label run submit -p gpu -t30 --gres=gpu:1 a",
                "--label run submit | -p gpu -t30 --gres=gpu:1 | a",
            ),
            ("run --time 2h --mem 4000 -H -- ls -- -l", "run --time 2h | --mem 4000 -H | ls -- -l"),
            (
                "submit --time=1-12 --gpus a100:2 --exclusive -",
                "submit | --time=1-12 --gpus a100:2 --exclusive | -",
            ),
            ("submit --wrap ls -W --crad a100", "submit --wrap ls -W --crad |  | a100"),
            ("submit --help", "submit --help |  | "),
            ("submit -p", "submit | -p | "),
            ("status --name run -p gpu 7", "status --name run -p gpu 7 |  | "),
        ] {
            let (ours, words) = divide(["hpc"].into_iter().chain(line.split(' ')).map(Into::into).collect());
            let ours = ours[1..].join(" ".as_ref()).into_string().unwrap();
            assert_eq!(format!("{ours} | {} | {}", words.sbatch.join(" "), words.job.join(" ")), expected);
        }
    }
}
