//! `#PBS` and `#BSUB` lines. sbatch obeys some of their options, and those outrank `#SBATCH` lines.

use hpc_core::backend::Word;

use super::read::Directive;

/// Options of sbatch, each with any value.
type Translation = Vec<(&'static str, Option<String>)>;

/// sbatch looks no further than this many lines that are not comments.
const MOST_OTHER_LINES: usize = 100;
const MOST_LINES: usize = 1000;

/// The directives that such lines stand for. Whatever is not applied gets a remark.
pub(super) fn read(text: &str, is_for_slurm: bool, remarks: &mut Vec<String>) -> Vec<Directive> {
    let (bsub, pbs) = (lines(text, "#BSUB"), lines(text, "#PBS"));
    if is_for_slurm && !bsub.is_empty() {
        let (directives, unknown) = translate(&bsub, from_bsub);
        // sbatch would refuse the script. It is meant for both schedulers, and its `#SBATCH` lines are for this one.
        let Some(word) = unknown.first() else { return directives };
        remarks.push(format!(
            "{}: Slurm has no {}, so the #BSUB lines are left to LSF",
            word.place(),
            word.text
        ));
        return Vec::new();
    }
    let (directives, unknown) = translate(&pbs, from_pbs);
    for word in unknown.iter().take(20) {
        remarks.push(format!(
            "{}: #PBS {} is not applied; write it as an #SBATCH line",
            word.place(),
            word.text
        ));
    }
    directives
}

fn lines(text: &str, marker: &str) -> Vec<Vec<Word>> {
    let (mut found, mut others) = (Vec::new(), 0);
    for (number, line) in (1..).zip(text.lines()) {
        if let Some(rest) = line.strip_prefix(marker) {
            found.push(Word::split(rest, number).unwrap_or_else(|_| vec![Word::new(rest.trim(), number)]));
        }
        others += usize::from(!line.starts_with('#'));
        if others > MOST_OTHER_LINES || found.len() == MOST_LINES {
            break;
        }
    }
    found
}

/// Gives the directives, and the options that have none.
fn translate(
    lines: &[Vec<Word>],
    meaning: fn(&str, &str) -> Option<Translation>,
) -> (Vec<Directive>, Vec<Word>) {
    let (mut directives, mut unknown) = (Vec::new(), Vec::new());
    for line in lines {
        let mut words = line.iter().peekable();
        while let Some(word) = words.next() {
            let value = words.next_if(|next| !next.text.starts_with('-')).map_or("", |next| &next.text);
            // A value may also follow its letter with no space.
            let glued =
                word.text.split_at_checked(2).filter(|(_, rest)| value.is_empty() && !rest.is_empty());
            let (name, value) = glued.unwrap_or((&word.text, value));
            match meaning(name, value) {
                Some(options) => {
                    directives.extend(
                        options.iter().map(|(long, value)| Directive::new(long, value.as_deref(), word)),
                    );
                }
                None => unknown.push(Word::new(format!("{name} {value}").trim_end(), word.line)),
            }
        }
    }
    (directives, unknown)
}

fn from_bsub(name: &str, value: &str) -> Option<Translation> {
    let (long, value) = match name {
        "-x" => return Some(vec![("exclusive", None)]),
        "-cwd" => ("chdir", value.to_owned()),
        "-e" => ("error", value.to_owned()),
        "-J" => ("job-name", value.to_owned()),
        "-m" => ("nodelist", value.replace(' ', ",")),
        "-M" if value.ends_with(|c: char| c.is_ascii_digit()) => ("mem-per-cpu", format!("{value}K")),
        "-M" => ("mem-per-cpu", value.to_owned()),
        "-n" => ("ntasks", value.rsplit(',').next()?.to_owned()),
        "-o" => ("output", value.to_owned()),
        "-q" => ("partition", value.to_owned()),
        "-W" => ("time", value.to_owned()),
        _ => return None,
    };
    Some(vec![(long, Some(value))])
}

fn from_pbs(name: &str, value: &str) -> Option<Translation> {
    let long = match name {
        "-c" | "-C" | "-I" | "-j" | "-k" | "-r" | "-S" | "-u" | "-V" | "-z" => return Some(Vec::new()),
        "-h" => return Some(vec![("hold", None)]),
        "-l" => return pbs_resources(value),
        "-m" => return Some(vec![("mail-type", Some(pbs_mail(value)?))]),
        "-W" => return Some(vec![("dependency", Some(value.strip_prefix("depend=")?.to_owned()))]),
        "-a" => "begin",
        "-A" => "account",
        "-d" | "-w" => "chdir",
        "-e" => "error",
        "-J" | "-t" => "array",
        "-M" => "mail-user",
        "-N" => "job-name",
        "-o" => "output",
        "-p" => "nice",
        "-q" => "partition",
        "-v" => "export",
        _ => return None,
    };
    Some(vec![(long, Some(value.to_owned()))])
}

fn pbs_mail(letters: &str) -> Option<String> {
    let letters = letters.to_ascii_lowercase();
    if letters.contains('n') {
        return Some("NONE".into());
    }
    let types = [('b', "BEGIN"), ('e', "END"), ('a', "FAIL")]
        .into_iter()
        .filter(|(letter, _)| letters.contains(*letter));
    Some(types.map(|(_, name)| name).collect::<Vec<_>>().join(",")).filter(|list| !list.is_empty())
}

/// Reads `walltime=1:00:00,nodes=2:ppn=4:gpus=1` and `select=2:ncpus=8:mpiprocs=4:mem=4gb`.
fn pbs_resources(list: &str) -> Option<Translation> {
    let mut options = Translation::new();
    for resource in list.split(',') {
        if let Some(("walltime" | "cput" | "pcput", time)) = resource.split_once('=') {
            options.push(("time", Some(time.to_owned())));
            continue;
        }
        let parts: Vec<(&str, &str)> =
            resource.split(':').map(|part| part.split_once('=')).collect::<Option<_>>()?;
        let number = |name: &str| parts.iter().find(|part| part.0 == name)?.1.parse::<u32>().ok();
        for (name, value) in &parts {
            let (long, value) = match *name {
                "nodes" | "select" => ("nodes", number(name)?.to_string()),
                "ppn" => ("ntasks", number("nodes")?.checked_mul(number(name)?)?.to_string()),
                "gpus" => ("gpus-per-node", (*value).to_owned()),
                "naccelerators" => ("gres", format!("gpu:{value}")),
                "mpiprocs" => ("ntasks-per-node", (*value).to_owned()),
                "ncpus" => ("mincpus", (*value).to_owned()),
                "mem" => ("mem", value.trim_end_matches(['b', 'B']).to_owned()),
                "file" => ("tmp", value.trim_end_matches(['b', 'B']).to_owned()),
                "nice" => ("nice", (*value).to_owned()),
                "proc" => ("constraint", (*value).to_owned()),
                "arch" | "host" | "opsys" | "other" | "pmem" | "pvmem" | "software" | "vmem" => continue,
                _ => return None,
            };
            options.push((long, Some(value)));
        }
        if let (Some(_), Some(cpus), Some(tasks)) = (number("select"), number("ncpus"), number("mpiprocs"))
            && cpus > tasks
        {
            options.push(("cpus-per-task", Some(cpus.checked_div(tasks)?.to_string())));
        }
    }
    Some(options)
}
