use std::time::Duration;

use hpc_core::{
    Array, Error, ErrorKind, Family, JobSpec, Native, Result,
    backend::Word,
    batch::{Reading, Source},
};

use super::{SYNTAX, abroad};
use crate::gpu;

const FLAGS: &str = "-ar -B -H -hl -I -Ip -Is -IS -ISp -ISs -IX -K -N -Ne -r -rn -ti -tty -ul -x -XF -Zs";
const WITH_VALUE: &str = "-a -alloc_flags -app -b -C -c -clusters -cn_cu -cn_mem -core_isolation -csm -cwd -D -data -datagrp -E -e \
    -env -eo -Ep -eptl -ext -extsched -F -f -freq -G -g -gpu -hostfile -i -is -J -Jd -jobaff -jsm -k -L -ln_mem -ln_slots -Lp -M -m \
    -mig -n -network -nnodes -notify -o -oo -outdir -P -p -ptl -Q -q -R -rcacct -rnc -S -s -sla -smt -sp -stage -step_cgroup -T -t \
    -U -u -v -W -w -wa -We -wt";
/// Options that may be given several times, and add up.
const REPEATED: [&str; 2] = ["-R", "-f"];

/// Reads a script by the rules of `bsub <`. A mistake in a directive is refused with its line.
///
/// For LSF itself, a directive becomes a typed field only where that means exactly the same at every site.
pub fn read(source: &Source) -> Result<Reading> {
    let mut reading = Reading::new(source);
    let options = options(SYNTAX.words(&source.text, &mut reading.remarks)?)?;
    let is_at_home = source.target.is_none_or(|family| family == Family::Lsf);
    let appends = |(option, _): &(Native, Word)| {
        matches!(option.name.as_str(), "-o" | "-e")
            && option
                .value
                .iter()
                .any(|path| !path.contains("%J") && !path.ends_with('/') && path != "/dev/null")
    };
    if source.target == Some(Family::Slurm) && options.iter().any(appends) {
        reading.spec.native.push(Native::slurm("--open-mode").value("append"));
    }
    set_fields(&mut reading, options, is_at_home)?;
    let spec = &mut reading.spec;
    spec.name = source
        .name
        .clone()
        .or(spec.name.take())
        .or(source.file_name.clone().filter(|name| !name.contains(['[', ']'])));
    Ok(reading)
}

/// Puts each option in a field or, where none says the same, among the native ones.
pub(super) fn set_fields(
    reading: &mut Reading,
    mut options: Vec<(Native, Word)>,
    is_at_home: bool,
) -> Result<()> {
    // File names and resources depend on the array and the tasks.
    options.sort_by_key(|(option, _)| !matches!(option.name.as_str(), "-J" | "-n"));
    for (option, word) in options {
        if let ("-L", Some(shell)) = (option.name.as_str(), &option.value) {
            reading.remarks.push(format!(
                "{}: for -L {shell} the job gets a login shell, but that is bash, and the caller's variables stay",
                word.place()
            ));
        }
        let is_typed = set(&mut reading.spec, &option, is_at_home).map_err(|error| {
            word.error(format_args!("{}: {}", option.name, error.cause_text()))
                .with_hint(error.hint().unwrap_or("see `man bsub`"))
        })?;
        match (is_typed, is_at_home) {
            (true, _) => {}
            (false, true) => reading.spec.native.push(option),
            (false, false) => abroad::add(reading, &option, &word.place()),
        }
    }
    if !is_at_home {
        abroad::add_warning(&mut reading.spec);
    }
    Ok(())
}

pub(super) fn options(words: Vec<Word>) -> Result<Vec<(Native, Word)>> {
    let (mut words, mut options) = (words.into_iter().peekable(), Vec::<(Native, Word)>::new());
    let known = || FLAGS.split_whitespace().chain(WITH_VALUE.split_whitespace());
    while let Some(word) = words.next() {
        let text = word.text.as_str();
        // As in `-qgpu` or `-R"span[hosts=1]"`. Before a value of its own, such a word is a misspelt option.
        let ends_option = words.peek().is_none_or(|next| next.text.starts_with('-'));
        let glued = WITH_VALUE.split_whitespace().filter(|name| ends_option && text.starts_with(name));
        let Some(name) = known().find(|name| *name == text).or(glued.max_by_key(|name| name.len())) else {
            let unknown =
                word.error(format!("{text:?} is not an option of bsub")).with_hint(if word.line == 0 {
                    "give options alone, each apart from its value, with no program"
                } else {
                    "quote a value that has spaces, and start a comment with #"
                });
            return Err(word
                .misspelling(text, known().filter(|_| text.starts_with('-') && text.len() > 2))
                .unwrap_or(unknown));
        };
        let value = match &text[name.len()..] {
            "" if FLAGS.split_whitespace().any(|flag| flag == name) => None,
            "" => Some(
                words
                    .next()
                    .ok_or_else(|| word.error(format!("{name} needs a value")).with_hint("give it one"))?
                    .text,
            ),
            glued => Some(glued.to_owned()),
        };
        options.retain(|(earlier, _)| earlier.name != name || REPEATED.contains(&name));
        let values = match value {
            Some(requirement) if name == "-R" => sections(&requirement).into_iter().map(Some).collect(),
            value => vec![value],
        };
        for value in values {
            let mut option = Native::lsf(name);
            (option.value, option.line) = (value, word.source_line());
            options.push((option, word.clone()));
        }
    }
    Ok(options)
}

/// Each section of a plain requirement stands alone, so that a typed field can replace one and keep the rest.
pub(super) fn sections(requirement: &str) -> Vec<String> {
    let sections: Vec<&str> = requirement.trim().split_inclusive(']').map(str::trim).collect();
    let is_plain = |section: &&str| {
        section.ends_with(']')
            && section.split_once('[').is_some_and(|(name, body)| {
                name.bytes().all(|b| b.is_ascii_lowercase()) && !body.contains('[')
            })
    };
    if sections.iter().all(is_plain) {
        sections.into_iter().map(Into::into).collect()
    } else {
        vec![requirement.to_owned()]
    }
}

pub(super) fn minutes(text: &str) -> Option<Duration> {
    let (hours, minutes) = text.split_once(':').unwrap_or(("0", text));
    Some(Duration::from_secs(
        (u64::from(hours.parse::<u32>().ok()?) * 60 + u64::from(minutes.parse::<u32>().ok()?)) * 60,
    ))
}

/// Whether a field took the option.
fn set(spec: &mut JobSpec, option: &Native, is_at_home: bool) -> Result<bool> {
    let value = option.value.as_deref().unwrap_or_default();
    let refuse =
        |what: &str, hint| Error::new(ErrorKind::Invalid, format!("{value:?} is not {what}")).with_hint(hint);
    match option.name.as_str() {
        "-J" => set_name(spec, value, is_at_home)?,
        "-q" => spec.queue = Some(value.split_whitespace().collect::<Vec<_>>().join(",")),
        "-P" => spec.account = Some(value.into()),
        "-U" => spec.reservation = Some(value.into()),
        "-n" if !value.contains(',') => {
            spec.tasks = Some(
                value
                    .parse()
                    .ok()
                    .filter(|tasks| *tasks > 0)
                    .ok_or_else(|| refuse("a count", "give a whole number above 0"))?,
            )
        }
        "-W" if !value.contains('/') => {
            spec.time_limit = Some(
                minutes(value).ok_or_else(|| refuse("a time limit", "write minutes, or hours:minutes"))?,
            )
        }
        "-H" => spec.hold = true,
        "-x" => spec.exclusive = true,
        "-r" | "-rn" => spec.requeue = Some(option.name == "-r"),
        "-L" => spec.login_shell = true,
        "-env" if value.trim().eq_ignore_ascii_case("all") => {}
        "-cwd" if !value.contains('%') => spec.workdir = Some(value.into()),
        "-i" | "-o" | "-oo" | "-e" | "-eo" => {
            // LSF appends to these, and counts an array's files from 1.
            let is_the_same = spec.array.is_none()
                && (value.contains("%J") || !matches!(option.name.as_str(), "-o" | "-e"));
            let index = if spec.array.is_some() { "{index}" } else { "0" };
            let file = if value.ends_with('/') { "{id}.out" } else { "" };
            let path = value.replace("%J", "{id}").replace("%I", index) + file;
            if (is_at_home && !is_the_same) || path.contains('%') || value.contains('{') {
                return Ok(false);
            }
            *match &option.name[..2] {
                "-i" => &mut spec.stdin,
                "-o" => &mut spec.stdout,
                _ => &mut spec.stderr,
            } = Some(path.into());
        }
        "-gpu" if is_at_home => match gpu::parse(value) {
            Ok((mut gpus, _)) => {
                gpus.as_written = Some(option.clone());
                spec.gpus = Some(gpus);
            }
            // Only the site knows the unit of a bare size.
            Err(_) if value.contains("gmem=") => return Ok(false),
            Err(error) => return Err(error),
        },
        _ => return Ok(false),
    }
    Ok(true)
}

/// On LSF, index 0 runs as element 1, so the script sees its own numbers. Elsewhere they are kept as they are.
fn set_name(spec: &mut JobSpec, value: &str, is_at_home: bool) -> Result<()> {
    let (name, elements) =
        value.split_once('[').map_or((value, None), |(name, elements)| (name, Some(elements)));
    spec.name = Some(name.to_owned()).filter(|name| !name.is_empty());
    let Some(elements) = elements else { return Ok(()) };
    let array: Array = elements.replacen(']', "", 1).parse()?;
    let indices: Option<Vec<u32>> =
        array.indices().into_iter().map(|element| element.checked_sub(1)).collect();
    let indices = indices
        .ok_or_else(|| Error::new(ErrorKind::Invalid, "LSF has no element 0").with_hint("count from 1"))?;
    spec.array = Some(if is_at_home {
        array.throttle().into_iter().fold(Array::of(indices), Array::max_running)
    } else {
        array
    });
    Ok(())
}
