//! Options that have no typed field, but have an equivalent on the other scheduler.

use hpc_core::{Family, GpuScope, JobSpec, Memory, Native, batch::Reading, hostlist};

/// Replaces each option of another scheduler that has an equivalent on this one.
pub(super) fn translate(reading: &mut Reading, to: Family) {
    translate_mail(reading, to);
    if to == Family::Lsf {
        imply_counts(&mut reading.spec);
    }
    for option in reading.spec.native.iter_mut().filter(|option| option.family != to) {
        let value = option.value.as_deref().unwrap_or_default();
        let equivalent = match to {
            Family::Slurm => for_slurm(&option.name, value),
            Family::Lsf => for_lsf(&option.name, value),
            _ => None,
        };
        let Some((name, value)) = equivalent else { continue };
        if matches!(name, "-m" | "--nodelist") {
            reading.remarks.push(format!("{option} names hosts, which must exist there too"));
        }
        let line = option.line;
        *option = Native::new(to, name).value(value);
        option.line = line;
    }
}

/// Sets the nodes that a list of them implies, and the tasks that follow from the GPUs.
fn imply_counts(spec: &mut JobSpec) {
    let place = |spec: &JobSpec, name: &str| spec.native.iter().position(|option| option.name == name);
    let hosts =
        place(spec, "--nodelist").and_then(|at| hostlist::expand(spec.native[at].value.as_ref()?).ok());
    if let (None, Some(hosts @ [_, _, ..])) = (spec.nodes, hosts.as_deref()) {
        spec.nodes = Some(spec.tasks.unwrap_or(u32::MAX).min(hosts.len() as u32));
    }

    let (Some(at), Some(gpus), None) = (place(spec, "--ntasks-per-gpu"), &spec.gpus, spec.tasks) else {
        return;
    };
    let in_all = match gpus.scope {
        GpuScope::Node => gpus.count.checked_mul(spec.nodes.unwrap_or(1)),
        _ => Some(gpus.count),
    };
    let each = spec.native[at].value.as_ref().and_then(|count| count.parse().ok());
    if let Some(tasks) = in_all.zip(each).and_then(|(gpus, each)| gpus.checked_mul(each)) {
        (spec.tasks, spec.nodes) = (Some(tasks), spec.nodes.or(Some(1)));
        spec.native.remove(at);
    }
}

/// Makes a written script add to its logs, as its source did. LSF's `-o` and `-e` append, and `-oo` and `-eo` do not.
pub(super) fn keep_appending(spec: &mut JobSpec, to: Family) {
    let appends = |option: &mut Native| {
        option.name == "--open-mode" && option.value.iter().any(|mode| mode.starts_with(['a', 'A']))
    };
    if to != Family::Lsf || spec.native.extract_if(.., appends).count() == 0 {
        return;
    }
    for (name, stream) in [("-o", &mut spec.stdout), ("-e", &mut spec.stderr)] {
        let Some(path) = stream.as_ref().and_then(|path| path.to_str()) else { continue };
        let path = path.replace("{id}", "%J").replace("{index}", "%I");
        if !path.contains('{') {
            spec.native.push(Native::lsf(name).value(path));
            *stream = None;
        }
    }
}

fn for_slurm(name: &str, value: &str) -> Option<(&'static str, String)> {
    let is_one_name = |text: &str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b));
    Some(match name {
        "-Jd" => ("--comment", value.into()),
        "-b" => ("--begin", slurm_time(value)?),
        "-t" => ("--deadline", slurm_time(value)?),
        // Slurm would give the job all the hosts of a list, where LSF chooses among them.
        "-m" if is_one_name(value) => ("--nodelist", value.into()),
        "-env" if value.eq_ignore_ascii_case("none") => ("--export", "NONE".into()),
        "-env" if value.split(',').all(is_one_name) => ("--export", value.into()),
        "-R" => (
            "--tmp",
            value.strip_prefix("rusage[tmp=")?.strip_suffix(']')?.parse::<Memory>().ok()?.to_string(),
        ),
        _ => return None,
    })
}

fn for_lsf(name: &str, value: &str) -> Option<(&'static str, String)> {
    Some(match name {
        "--comment" => ("-Jd", value.into()),
        "--begin" => ("-b", lsf_time(value)?),
        "--deadline" => ("-t", lsf_time(value)?),
        "--nodelist" if !value.contains('/') => ("-m", hostlist::expand(value).ok()?.join(" ")),
        "--export" if matches!(&*value.to_ascii_uppercase(), "NONE" | "NIL") => ("-env", "none".into()),
        "--export" => ("-env", value.replace("ALL,", "all,")),
        "--tmp" => ("-R", format!("rusage[tmp={}M]", Memory::parse_in(value, Memory::mib(1)).ok()?.as_mib())),
        _ => return None,
    })
}

fn numbers(text: &str, separators: &[char]) -> Option<Vec<u16>> {
    text.split(separators).map(|part| part.parse().ok()).collect()
}

/// From `[[year:]month:day:]hour:minute`.
fn slurm_time(text: &str) -> Option<String> {
    Some(match numbers(text, &[':'])?[..] {
        [hour, minute] => format!("{hour:02}:{minute:02}"),
        [month, day, hour, minute] => format!("{month:02}/{day:02}-{hour:02}:{minute:02}"),
        [year, month, day, hour, minute] => format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}"),
        _ => return None,
    })
}

/// From a time of day, or an ISO date with or without one.
fn lsf_time(text: &str) -> Option<String> {
    Some(match (text.contains('-'), &numbers(text, &['-', 'T', ':'])?[..]) {
        (false, [hour, minute, ..]) => format!("{hour}:{minute:02}"),
        (true, [year, month, day]) => format!("{year}:{month}:{day}:0:00"),
        (true, [year, month, day, hour, minute, ..]) => format!("{year}:{month}:{day}:{hour}:{minute:02}"),
        _ => return None,
    })
}

/// Nearly every script asks for mail.
fn translate_mail(reading: &mut Reading, to: Family) {
    let is_mail = |option: &mut Native| {
        matches!(option.name.as_str(), "--mail-user" | "--mail-type" | "-u" | "-B" | "-N" | "-Ne")
    };
    let mail: Vec<Native> = reading.spec.native.extract_if(.., is_mail).collect();
    let value_of =
        |names: &[&str]| mail.iter().find(|option| names.contains(&option.name.as_str()))?.value.clone();
    let (address, types) =
        (value_of(&["--mail-user", "-u"]), value_of(&["--mail-type"]).unwrap_or_default().to_uppercase());
    let wants = |flag: &str, words: &[&str]| {
        mail.iter().any(|option| option.name == flag) || words.iter().any(|word| types.contains(word))
    };
    let on_end = wants("-N", &["END", "ALL"]);
    let events = [
        ("-B", "BEGIN", wants("-B", &["BEGIN", "ALL"])),
        ("-N", "END,FAIL", on_end),
        ("-Ne", "FAIL", !on_end && wants("-Ne", &["FAIL"])),
    ];
    let wanted = events.into_iter().filter(|(.., is_wanted)| *is_wanted);
    let (flags, types): (Vec<&str>, Vec<&str>) = wanted.map(|(flag, words, _)| (flag, words)).unzip();
    let native = &mut reading.spec.native;
    match to {
        Family::Lsf => {
            native.extend(address.map(|address| Native::lsf("-u").value(address)));
            native.extend(flags.into_iter().map(Native::lsf));
        }
        Family::Slurm => {
            native.extend(address.map(|address| Native::slurm("--mail-user").value(address)));
            native.extend((!types.is_empty()).then(|| Native::slurm("--mail-type").value(types.join(","))));
        }
        _ => reading
            .remarks
            .extend(mail.first().map(|option| format!("{option} has no effect, since {to} sends no mail"))),
    }
}
