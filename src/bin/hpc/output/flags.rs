//! The library's messages name fields and methods. This puts the command's flags in their place.

use hpc_sdk::{Error, ErrorKind};

const FLAGS: [(&str, &str); 42] = [
    ("account", "--account"),
    ("any_feature", "--constraint 'a|b'"),
    ("array", "--array"),
    ("attempts", "--attempts"),
    ("container", "--container"),
    ("cpus_per_task", "--cpus-per-task"),
    ("dependencies", "--after or --dependency"),
    ("distributed", "--distributed"),
    ("env", "--env"),
    ("exclude_node", "--exclude"),
    ("excluded_nodes", "--exclude"),
    ("exclusive", "--exclusive"),
    ("features", "--constraint"),
    ("gpus", "--gpus"),
    ("gpus.capability", "--gpu-capability"),
    ("gpus.card", "--card"),
    ("gpus.count", "--gpus"),
    ("gpus.memory", "--gpu-memory"),
    ("gpus.mig", "--mig"),
    ("gpus.mode", "--gpu-mode"),
    ("gpus.scope", "--gpus-per"),
    ("gpus.vendor", "--gpu-vendor"),
    ("hold", "--hold"),
    ("key", "--key"),
    ("label", "--label"),
    ("launcher", "--launcher"),
    ("launcher_options", "--launcher-option"),
    ("memory", "--memory"),
    ("modules", "--module"),
    ("mounts", "--mount"),
    ("name", "--name"),
    ("native", "an option"),
    ("nodes", "--nodes"),
    ("qos", "--qos"),
    ("queue", "--queue"),
    ("requeue", "--requeue"),
    ("reservation", "--reservation"),
    ("start_time", "--begin"),
    ("tasks", "--tasks"),
    ("tasks_per_node", "--tasks-per-node"),
    ("time_limit", "--time"),
    ("warning", "--warn"),
];

/// Fields whose flag is their own name with dashes.
const OWN_NAMES: [&str; 6] = ["workdir", "stdin", "stdout", "stderr", "retry_failed", "tasks_per_worker"];

const PHRASES: [(&str, &str); 7] = [
    ("`submit_all`", "`hpc submit --each`"),
    ("`Client::find`", "`hpc status --since 1d`"),
    ("; `Local::cpus` and `Local::pretend_gpus` add more", ""),
    ("`requeue` is false", "--no-requeue is given"),
    (
        "set `warning` in its place, as `hpc --warn USR1@5m` does",
        "use --warn in its place, as in --warn USR1@5m",
    ),
    ("set `login_shell`", "start the script with #!/bin/bash -l"),
    ("`args`", "its arguments"),
];

fn flag_for(field: &str) -> Option<String> {
    if OWN_NAMES.contains(&field) {
        return Some(format!("--{}", field.replace('_', "-")));
    }
    if let Some(variable) = field.strip_prefix("env.") {
        return Some(format!("--env {variable}"));
    }
    let field = if field == "gpus.cards" { "gpus.card" } else { field };
    FLAGS.iter().find(|(name, _)| *name == field).map(|(_, flag)| (*flag).to_owned())
}

pub(super) fn with_flag_for_field(error: &Error) -> Error {
    // A profile's settings have some of the same names.
    let field = error.field().filter(|_| error.kind() != ErrorKind::Config);
    match field.and_then(flag_for) {
        Some(flag) => error.clone().with_field(&flag),
        None => error.clone(),
    }
}

/// Replaces the names in backquotes, except in a job's own output and where the profile is meant.
pub(crate) fn in_flags(text: &str) -> String {
    let line_in_flags = |line: &str| {
        if !line.contains('`')
            || line.starts_with("  | ")
            || line.contains(" ran: ")
            || line.contains("profile")
        {
            return line.to_owned();
        }
        let mut line = line.to_owned();
        for (phrase, replacement) in PHRASES {
            line = line.replace(phrase, replacement);
        }
        let quoted: Vec<String> = line.split('`').skip(1).step_by(2).map(Into::into).collect();
        for name in quoted {
            if let Some(flag) = flag_for(&name) {
                line = line.replace(&format!("`{name}`"), &flag);
            }
        }
        line
    };
    text.split('\n').map(line_in_flags).collect::<Vec<_>>().join("\n")
}
