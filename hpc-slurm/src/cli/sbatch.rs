use std::{collections::BTreeSet, time::Duration};

use hpc_core::{
    Accepted, Error, ErrorKind, JobId, Native, Result, Submission,
    backend::{
        Presence,
        script::{self, LogMode},
    },
    runner::{Command, EnvFilter, Output},
};

use super::{
    Slurm, config_in,
    script_file::{self, Route},
};
use crate::{export::Export, failure, ids, job_script};

/// The first four are defaults for every job. The rest are settings for `srun` that people export, and that
/// inside a job would be that job's.
const KEPT: [&str; 14] = [
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "SLURM_ACCEL_BIND",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXPORT_ENV",
    "SLURM_GPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_OVERLAP",
    "SLURM_UMASK",
    "SRUN_DEBUG",
];

pub(super) struct Request {
    pub(super) command: Command,
    pub(super) route: Route,
    /// The array tasks that must succeed before the job starts.
    pub(super) awaited: BTreeSet<JobId>,
}

impl Slurm {
    pub(super) async fn sbatch(&self, submission: &Submission) -> Result<Request> {
        let config = self.learnt.config.get().copied().unwrap_or_else(|| config_in(""));
        let (job, dialect) = job_script::prepare(submission, config.logs)?;
        self.check_clusters(submission, job.get("--clusters"))?;
        let shares_a_log = dialect.log_mode == LogMode::Append && !job_script::logs_name_the_job(&job);
        let awaited = ids::tasks_to_succeed(job.get("--dependency").unwrap_or_default());
        let mut options = job.iter().map(|option| (option.name.clone(), option.value.clone())).collect();
        let mut route = Route::Wrapped;
        if self.commands.runner.is_local() && !dialect.redirects {
            // Only the job script keeps a job out of /tmp, and tells where its output begins in a shared log.
            let has_workdir = submission.workdir_presence() == Presence::Present;
            let can_go_alone = config.has_accounting && has_workdir && !shares_a_log;
            route = script_file::choose_route(submission, &mut options, can_go_alone).await;
        }
        let mut command = self.prepare::<String>("sbatch", None, []);
        let mut variables = Vec::new();
        match route {
            Route::Wrapped => {
                let script = script::render(submission, &dialect);
                (command.stdin, variables) = (script.text, script.env);
            }
            Route::FileWithJobScript => {
                variables = script_file::hook(script::render_for_arguments(submission, &dialect), &options);
            }
            Route::FileAlone => {}
        }
        let are_needed =
            !submission.spec().env.is_empty() || (route == Route::Wrapped && !variables.is_empty());
        export_too(&mut variables, &mut options, are_needed);

        command.args.push("--parsable".into());
        for (name, value) in options {
            command.args.push(value.map_or(name.clone(), |value| format!("{name}={value}")));
        }
        if let Some(path) = submission.script_file().and_then(|file| file.path.as_ref())
            && route != Route::Wrapped
        {
            command.args.extend(["--ignore-pbs".into(), path.display().to_string()]);
            command.args.extend(submission.spec().args.iter().cloned());
        }
        let is_in_a_job = self.commands.runner.is_local() && std::env::var_os("SLURM_JOB_ID").is_some();
        command.filter = EnvFilter {
            remove: &["SBATCH_*", "SLURM_EXIT_*", "SLURM_DEBUG*", "HPC_HOOK_*"],
            keep: if is_in_a_job { &KEPT[..4] } else { &KEPT },
        };
        if !self.commands.runner.is_local() {
            command.directory = Some(submission.submit_dir().to_owned());
        }
        command.env.extend(variables);
        command.stops_at = Some(failure::SLEEPS_FOR_ROOM);
        Ok(Request { command, route, awaited })
    }

    /// Outside a federation, a dependency names a job of the cluster that takes the new one.
    fn check_clusters(&self, submission: &Submission, named: Option<&str>) -> Result<()> {
        let default = self.learnt.cluster.get().map(String::as_str);
        let is_elsewhere =
            |id: &&JobId| id.cluster().or(default) != named.or(default) && !ids::is_federated(id);
        let mut awaited = submission.spec().dependencies.iter().map(|dependency| &dependency.job);
        let Some(id) = awaited.find(is_elsewhere) else { return Ok(()) };
        let hint = match id.cluster().or(default) {
            Some(cluster) => {
                format!("send this job there too, with --clusters={cluster}, or wait for that one first")
            }
            None => "send this job there too, or wait for that one first".to_owned(),
        };
        let cause = format!(
            "job {id} is on another cluster, and Slurm would wait for a different job of that number"
        );
        Err(Error::unsupported("dependencies", cause).with_hint(hint))
    }
}

/// Makes sure that these variables reach the job, whatever else `--export` leaves out.
fn export_too(
    variables: &mut Vec<(String, String)>,
    options: &mut Vec<(String, Option<String>)>,
    are_needed: bool,
) {
    let Some((_, Some(list))) = options.iter_mut().find(|(name, _)| name == "--export") else {
        // A site's filter can make NONE the default.
        if are_needed {
            options.push(("--export".into(), Some("ALL".into())));
        }
        return;
    };
    let export = Export::parse(list);
    if export.takes_all || variables.is_empty() {
        return;
    }
    let names = export.entries.iter().copied().chain(variables.iter().map(|(name, _)| name.as_str()));
    let longer = names.collect::<Vec<_>>().join(",");
    // sbatch would give srun the longer list, unless this is set.
    variables.push(("SLURM_EXPORT_ENV".into(), std::mem::replace(list, longer)));
}

/// Sites wrap sbatch, so the id may come among other lines, with or without its sentence. Of two bare
/// numbers, either may be the site's.
fn id_in(stdout: &str) -> Option<(JobId, &str)> {
    let in_a_sentence = |line: &str| {
        line.split_once("Submitted batch job ")?
            .1
            .replace(" on cluster ", ";")
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    if let Some(found) = stdout.lines().find_map(|line| Some((in_a_sentence(line)?, line))) {
        return Some(found);
    }
    let alone = |line| Some((str::parse::<JobId>(line).ok().filter(|id| id.index().is_none())?, line));
    let mut bare = stdout.lines().filter_map(alone);
    let first = bare.next()?;
    bare.all(|(id, _)| id == first.0).then_some(first)
}

/// `took` is how long sbatch ran.
pub(super) fn read_reply(output: &Output, took: Duration, native: &[Native]) -> Result<Accepted> {
    let stdout = output.text();
    let words = format!("{}{stdout}", output.stderr);
    let verdict =
        words.lines().rev().find_map(|line| Some(line.split_once("Batch job submission failed: ")?.1));
    match (output.code, id_in(&stdout)) {
        (Some(0), Some((id, id_line))) => {
            let mut accepted = Accepted::new(id);
            let remarks = output.stderr.lines().chain(stdout.lines().filter(|line| *line != id_line));
            accepted.notes = remarks.map(str::trim).filter(|line| !line.is_empty()).map(Into::into).collect();
            Ok(accepted)
        }
        // It was stopped as it began to wait for room, and its next try comes a second later.
        (None, None) if words.contains(failure::SLEEPS_FOR_ROOM) => {
            let error = failure::of_submission(failure::SLEEPS_FOR_ROOM, &words);
            Err(error.with_may_have_applied(took >= Duration::from_millis(900)))
        }
        (Some(0) | None, _) | (_, Some(_)) => {
            Err(Error::protocol("sbatch ended without saying clearly whether it queued the job", &words)
                .with_may_have_applied(true))
        }
        _ => {
            let is_named = |option: &&Native| {
                words
                    .lines()
                    .any(|line| line.contains("option") && line.contains(&format!("'{}", option.name)))
            };
            Err(match native.iter().find(is_named) {
                Some(option) => Error::new(ErrorKind::Rejected, format!("sbatch does not take {option}"))
                    .with_field("native")
                    .with_reply(&words)
                    .with_hint("check its spelling against `sbatch --help`"),
                None if let Some(verdict) = verdict => failure::of_submission(verdict, &words),
                None if words.contains("cli_filter plugin terminated with error") => {
                    Error::new(ErrorKind::Rejected, "the site's filter refused").with_reply(&words)
                }
                // A site's wrapper can fail after the real sbatch has queued the job.
                None => failure::recognise(&words).unwrap_or_else(|| {
                    let code = output.code.unwrap_or_default();
                    Error::new(ErrorKind::Rejected, format!("sbatch failed with exit code {code}"))
                        .with_reply(&words)
                        .with_hint("check the command and the script, which a preview or `--dry-run` shows")
                        .with_may_have_applied(true)
                }),
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_is_found_among_a_sites_own_lines() {
        let id = |stdout: &str| {
            read_reply(&Output::new(0, stdout, ""), Duration::ZERO, &[]).unwrap().id.to_string()
        };
        assert_eq!(id("41\n"), "41");
        assert_eq!(id("41;west\n"), "41;west");
        assert_eq!(id("Hours left:\n900\nSubmitted batch job 41 on cluster west\n7\n"), "41;west");
        assert_eq!(id("Welcome\r\n41\r\n"), "41");
    }

    #[test]
    fn only_slurms_own_verdict_leaves_no_doubt() {
        for (code, stdout, stderr, is_in_doubt) in [
            (0, "ok\n", "", true),
            (0, "41\n4712\n", "", true),
            (1, "", "", true),
            (124, "", "", true),
            (255, "", "Connection to login1 closed by remote host.", true),
            (1, "", "sbatch: error: accounting hook failed", true),
            (1, "", "sbatch: error: Batch job submission failed: Unspecified error", false),
            (1, "", "sbatch: error: invalid partition specified: x", false),
        ] {
            let error = read_reply(&Output::new(code, stdout, stderr), Duration::ZERO, &[]).unwrap_err();
            assert_eq!(error.may_have_applied(), is_in_doubt, "{code} {stdout} {stderr}");
        }
    }

    #[test]
    fn a_stopped_sbatch_is_in_doubt_once_it_could_have_tried_again() {
        let mut output = Output::new(
            0,
            "",
            "sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying",
        );
        output.code = None;
        for (millis, is_in_doubt) in [(20, false), (1000, true)] {
            let error = read_reply(&output, Duration::from_millis(millis), &[]).unwrap_err();
            assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::ClusterFull, is_in_doubt));
        }
    }
}
