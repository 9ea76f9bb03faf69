//! The variables that sbatch reads as options. They outrank a script's directives.

use std::path::Path;

use hpc_core::{
    backend::Word,
    batch::{Reading, Source},
};

use super::read::Directive;
use crate::{
    export::Export,
    options::{self, Takes},
};

/// Variables whose name, after `SBATCH_`, is not their option's in capitals.
const RENAMED: [(&str, &str); 8] = [
    ("ARRAY_INX", "array"),
    ("BURST_BUFFER", "bb"),
    ("CPU_FREQ_REQ", "cpu-freq"),
    ("MEM_PER_NODE", "mem"),
    ("REQ_SWITCH", "switches"),
    ("SEGMENT_SIZE", "segment"),
    ("TIMELIMIT", "time"),
    ("WAIT4SWITCH", "switches"),
];

/// The other options that have a variable.
const SAME_NAME: &str = "account acctg-freq batch cluster-constraint clusters consolidate-segments constraint container \
    container-id core-spec cpus-per-gpu delay-boot distribution error exclusive export get-user-env gpu-bind gpu-freq gpus \
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name mem-bind mem-per-cpu mem-per-gpu network \
    no-kill no-requeue open-mode output overcommit partition power profile qos requeue reservation signal spread-job \
    spread-segments thread-spec threads-per-core tres-bind tres-per-task use-min-nodes wait wait-all-nodes wckey";

/// Options that rule each other out. A variable for one gives way to a directive for another.
const RIVALS: [&[&str]; 5] = [
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["cpus-per-gpu", "cpus-per-task"],
    &["hint", "ntasks-per-core", "threads-per-core", "extra-node-info"],
    &["exclusive", "oversubscribe"],
    &["core-spec", "thread-spec"],
];

fn option_for(name: &str) -> Option<&'static str> {
    let rest = name.strip_prefix("SBATCH_")?;
    let renamed = RENAMED.iter().find(|(variable, _)| *variable == rest).map(|(_, option)| *option);
    renamed.or_else(|| {
        SAME_NAME.split_whitespace().find(|option| option.replace('-', "_").to_uppercase() == rest)
    })
}

/// Adds a directive for each variable of the source's that sbatch would obey.
pub(super) fn add(source: &Source, directives: &mut Vec<Directive>, reading: &mut Reading) {
    let variable = |name: &str| source.variables.get(name).map(String::as_str);
    let own = || source.variables.iter().filter(|(name, _)| name.starts_with("SBATCH_"));
    let mut added = Vec::new();
    // Inside a job, this one is that job's.
    if let (Some(hint), None) = (variable("SLURM_HINT"), variable("SLURM_JOB_ID")) {
        added.push(Directive::new("hint", Some(hint), &Word::new("SLURM_HINT", 0)));
    }
    let names_nodes = directives.iter().any(|directive| matches!(&*directive.long, "nodelist" | "nodefile"));
    if let Some(file) = variable("SLURM_HOSTFILE").filter(|_| !names_nodes) {
        let (path, word) = (Path::new(".").join(file), Word::new("SLURM_HOSTFILE", 0));
        added.push(Directive::new("nodelist", path.to_str(), &word));
        added.push(Directive::new("distribution", Some("arbitrary"), &word));
    }
    for (name, value) in own() {
        let Some(known) = option_for(name).and_then(|long| options::find(&format!("--{long}")).ok()?) else {
            continue;
        };
        let value = match (&**name, variable("SBATCH_REQ_SWITCH"), variable("SBATCH_WAIT4SWITCH")) {
            ("SBATCH_WAIT4SWITCH", Some(count), Some(time)) => format!("{count}@{time}"),
            ("SBATCH_WAIT4SWITCH", None, _) => continue,
            _ => value.clone(),
        };
        let is_on = value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse::<i64>().is_ok_and(|n| n != 0);
        let value = match known.takes {
            Takes::Nothing if is_on => None,
            Takes::OptionalValue if value.is_empty() => None,
            Takes::Nothing => continue,
            Takes::Value
                if value.is_empty()
                    && !matches!(known.long, "account" | "partition" | "qos" | "reservation") =>
            {
                continue;
            }
            _ => Some(&*value),
        };
        added.push(Directive::new(known.long, value, &Word::new(name, 0)));
    }
    added.retain(|new| {
        let rivals = RIVALS.into_iter().find(|group| group.contains(&&*new.long)).unwrap_or_default();
        !directives.iter().any(|old| old.long != new.long && rivals.contains(&&*old.long))
    });
    directives.append(&mut added);

    let export = directives
        .iter()
        .rfind(|directive| directive.long == "export")
        .and_then(|export| export.value.as_deref());
    if export.is_none_or(|list| Export::parse(list).takes_all) {
        for (name, value) in own() {
            reading.inherit(name, value);
        }
    }
}
