//! Handing sbatch the user's own file, so that the job is the one that `sbatch FILE` would give.

use std::path::Path;

use hpc_core::{
    Submission,
    backend::script::{JobScript, without_comments},
};

use crate::{batch, export::Export};

/// What sbatch is given as the job's script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// The job script, on standard input.
    Wrapped,
    /// The user's file. Its bash becomes the job script through `BASH_ENV`, and that runs the file.
    FileWithJobScript,
    /// The user's file and nothing of ours, for an interpreter that does not read `BASH_ENV`.
    FileAlone,
}

type Options = Vec<(String, Option<String>)>;

/// Chooses the route. Where that is the file, its own `--export` is added to the options.
pub(super) async fn choose_route(
    submission: &Submission,
    options: &mut Options,
    can_go_alone: bool,
) -> Route {
    let spec = submission.spec();
    let (Some(path), Some(bytes)) =
        (submission.script_file().and_then(|file| file.path.clone()), submission.script_bytes())
    else {
        return Route::Wrapped;
    };
    let text = String::from_utf8_lossy(bytes);
    // The file that slurmd runs is on the first node alone, and outside any container.
    let runs_elsewhere = submission.has_script_for_each_task() || spec.container.is_some();
    let can_be_the_file = text.starts_with("#!") && !submission.is_packed() && !runs_elsewhere;
    let Some(directives) = batch::options_in(&text).filter(|_| can_be_the_file) else {
        return Route::Wrapped;
    };

    // sbatch reads the directives itself, so each must be overridden: the caller may have changed or removed it.
    let (mut own_export, mut exported) = (None, 0);
    for (name, value) in directives {
        if is_size_that_sbatch_refuses(&name, value.as_deref().unwrap_or_default()) {
            return Route::Wrapped;
        }
        if options.iter().any(|(other, _)| *other == name) || has_no_effect(&name, value.as_deref()) {
            continue;
        }
        let list = value.unwrap_or_default();
        let export = Export::parse(&list);
        let is_in_spec = |(name, value)| spec.env.get(name).is_some_and(|own| own.expose() == Some(value));
        if name != "--export" || !export.takes_all || !export.assignments().all(is_in_spec) {
            return Route::Wrapped;
        }
        exported = export.assignments().count();
        own_export = Some((name, Some(list.clone())));
    }

    let value_of =
        |name: &str| options.iter().find(|(other, _)| other == name).and_then(|(_, value)| value.as_deref());
    let drops_variables = value_of("--export").is_some_and(|list| Export::parse(list).is_nil);
    let needs_job_script = spec.env.len() > exported
        || spec.login_shell
        || spec.attempts.is_some()
        || !spec.modules.is_empty()
        || !spec.setup.is_empty()
        || text.contains("HPC_JOB_ID")
        || text.contains("HPC_ARRAY_INDEX");
    let route = if reads_bash_env(&text) && !drops_variables && std::env::var_os("POSIXLY_CORRECT").is_none()
    {
        Route::FileWithJobScript
    } else if can_go_alone && !needs_job_script {
        Route::FileAlone
    } else {
        return Route::Wrapped;
    };
    let bytes = bytes.to_owned();
    if !tokio::task::spawn_blocking(move || is_file_with(&path, &bytes)).await.unwrap_or(false) {
        return Route::Wrapped;
    }
    options.extend(own_export);
    route
}

/// We also read sizes such as `1.5G` and `4GiB`.
fn is_size_that_sbatch_refuses(name: &str, value: &str) -> bool {
    matches!(name, "--mem" | "--mem-per-cpu" | "--mem-per-gpu") && value.contains(['.', ' ', 'i', 'I'])
}

fn has_no_effect(name: &str, value: Option<&str>) -> bool {
    match (name, value) {
        ("--parsable" | "--quiet" | "--verbose" | "--ignore-pbs", _) => true,
        ("--input" | "--gres", Some(value)) => value.eq_ignore_ascii_case("none"),
        _ => false,
    }
}

/// A pipe cannot be read twice, and a file that was edited or had CRLF is not the spec's script.
fn is_file_with(path: &Path, bytes: &[u8]) -> bool {
    let is_per_process =
        path.starts_with("/dev/fd") || path.starts_with("/dev/stdin") || path.starts_with("/proc");
    !is_per_process
        && path.metadata().is_ok_and(|about| about.is_file() && about.len() == bytes.len() as u64)
        && std::fs::read(path).is_ok_and(|now| now == bytes)
}

/// A login shell does too, but only after files that may have set `BASH_ENV` to something else, as Lmod's do.
pub(super) fn reads_bash_env(script: &str) -> bool {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    let is_named = |path: &str, name| path.rsplit('/').next() == Some(name);
    let is_plain = |flags: &str| {
        flags.strip_prefix('-').is_some_and(|flags| flags.chars().all(|c| "aefuvxCE".contains(c)))
    };
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [env, bash] if is_named(env, "env") => is_named(bash, "bash"),
        [bash] => is_named(bash, "bash"),
        [bash, flags] => is_named(bash, "bash") && is_plain(flags),
        _ => false,
    }
}

/// The variables that make a bash script start under the job script.
pub(super) fn hook(script: JobScript, options: &Options) -> Vec<(String, String)> {
    let mut variables = script.env;
    variables.extend([
        ("BASH_ENV".into(), format!("$({})", without_comments(include_str!("hook_file.sh")))),
        ("HPC_HOOK_START".into(), without_comments(include_str!("hook.sh"))),
        ("HPC_HOOK_SCRIPT".into(), script.text),
    ]);
    let list = options.iter().find(|(name, _)| name == "--export").and_then(|(_, list)| list.as_deref());
    let export = Export::parse(list.unwrap_or("ALL"));
    if let Ok(own) = std::env::var("BASH_ENV")
        && (export.takes_all || export.entries.contains(&"BASH_ENV"))
    {
        variables.push(("HPC_HOOK_BASH_ENV".into(), own));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bash_that_is_no_login_shell_is_sure_to_read_bash_env() {
        for line in ["#!/bin/bash", "#! /usr/bin/bash -eux", "#!/usr/bin/env bash"] {
            assert!(reads_bash_env(line), "{line}");
        }
        for line in
            ["#!/bin/sh", "#!/bin/bash -l", "#!/bin/bash --login", "#!/bin/bash -p", "#!/bin/rbash", "ls"]
        {
            assert!(!reads_bash_env(line), "{line}");
        }
    }
}
