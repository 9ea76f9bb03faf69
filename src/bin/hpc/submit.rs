//! `hpc submit`.

use std::{cell::Cell, collections::HashSet, path::Path};

use futures_util::StreamExt;
use hpc_sdk::{Backend, Client, Connection, ContentKeys, Error, ErrorKind, Job, JobSpec, Pool, Result, text};

use crate::{
    args::SubmitArgs,
    output::{self, Output, progress, successes},
    request::{FirstWord, Work, refuse_words},
    wait,
};

const MAX_COMMANDS: usize = 1_000_000;
const MAX_LIST_BYTES: u64 = 256 << 20;
/// The exit code that says that the same command can safely be given again.
const TRY_AGAIN: u8 = 75;

pub(crate) async fn submit(cluster: &Connection, args: SubmitArgs, out: Output) -> Result<u8> {
    let list = match &args.each {
        Some(path) => {
            refuse_words(&args.work, "--each")?;
            let path = if path == "-" { Path::new("/dev/stdin") } else { path };
            progress::waiting_for("the list of commands", text::read_file(path, MAX_LIST_BYTES)).await?
        }
        None => String::new(),
    };
    let commands: Vec<(usize, &str)> = (1..)
        .zip(list.lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .take(MAX_COMMANDS + 1)
        .collect();
    if commands.len() > MAX_COMMANDS {
        return Err(Error::invalid("--each", "the file has over a million commands").with_hint("split it"));
    }
    if args.key.as_ref().is_some_and(|key| key.trim().is_empty()) {
        return Err(Error::invalid("--key", "it is empty").with_hint("give a key, or leave the flag out"));
    }
    if args.key.is_some() && !cluster.profile().keeps_state {
        return Err(Error::invalid(
            "--key",
            "the profile keeps no state, so the key would be forgotten at once",
        )
        .with_hint("remove `keeps_state = false` from the profile"));
    }
    if let Some((number, _)) =
        commands.iter().find(|(_, line)| line.ends_with('\\') && !line.ends_with("\\\\"))
    {
        return Err(Error::invalid("--each", format!("line {number} ends in a backslash"))
            .with_hint("each line is a job, so join the lines of a command"));
    }
    let work = match &args.each {
        Some(_) if commands.is_empty() => {
            return Err(Error::invalid("--each", "the file has no command")
                .with_hint("give a shell command on each line"));
        }
        Some(_) => Work::Program(JobSpec::new("bash").into()),
        None => Work::named_by(&args.work, &args.job, FirstWord::Script).await?,
    };
    let mut template = work.into_spec(cluster, &args.job, &args.work.words).await?;
    template.hold |= args.hold;
    template.retry_failed = args.retry_failed;
    let mut keys = args.key.as_ref().map(ContentKeys::new);
    let listed = commands.iter().map(|(_, line)| {
        let mut spec = template.clone().args(["-c", line]);
        spec.key = keys.as_mut().map(|keys| keys.key_for(line));
        spec
    });
    let single = args.each.is_none().then(|| args.key.iter().fold(template.clone(), JobSpec::key));
    let specs = single.into_iter().chain(listed);

    let client = match args.workers {
        Some(workers) => Pool::new(cluster.client.clone(), workers)
            .tasks_per_worker(args.tasks_per_worker.unwrap_or(1))
            .into_client(),
        None => cluster.client.clone(),
    };
    if args.forget {
        let count = client.forget_keys_of(specs).await?;
        output::remark(format_args!("keys forgotten: {count}"));
        return Ok(0);
    }
    if args.dry_run {
        return dry_run(&client, specs, out).await;
    }
    if cluster.backend == Backend::Local {
        return Err(Error::new(ErrorKind::Unsupported, "a job on this machine would end with this command")
            .during("submit")
            .with_hint("use `hpc run`, which waits for it"));
    }
    let results =
        progress::with_notices(cluster, submit_and_print(&client, specs, commands.len().max(1), out)).await?;
    let is_partial = results.iter().any(Result::is_ok);
    let may_have_queued = results.iter().any(|result| result.as_ref().is_err_and(Error::may_have_applied));
    let lines = commands.iter().map(|(number, _)| is_partial.then_some(*number)).chain([None]);
    let (jobs, code) = successes(results.into_iter().zip(lines).map(|(result, line)| {
        result.map_err(|error| {
            line.into_iter().fold(error, |error, line| error.during(format!("queue line {line}")))
        })
    }));
    show_notes(&jobs);
    let new = jobs.iter().filter(|job| job.is_new()).count();
    if args.retry_failed || new < jobs.len() {
        output::remark(format_args!("queued {new}; the key already stood for {} others", jobs.len() - new));
    }
    if args.wait && code == 0 {
        return wait::until_ended(&client, &wait::tasks_of(&jobs), out).await;
    }
    // Without a key, giving the command again would queue these jobs a second time.
    let is_safe_to_repeat = args.key.is_some() || (jobs.is_empty() && !may_have_queued);
    // The process is about to end, and dropping thousands of handles would only delay that.
    std::mem::forget(jobs);
    Ok(if code == TRY_AGAIN && !is_safe_to_repeat { 1 } else { code })
}

/// Prints each id as soon as its job, and those before it, have been accepted.
async fn submit_and_print(
    client: &Client,
    specs: impl Iterator<Item = JobSpec>,
    count: usize,
    out: Output,
) -> Result<Vec<Result<Job>>> {
    const IDS_AT_ONCE: usize = 1000;
    let left = Cell::new(count);
    let submit = async {
        let (mut results, mut printed) = (Vec::with_capacity(count), Ok(()));
        let mut accepted = client.submit_in_order(specs).await.ready_chunks(IDS_AT_ONCE);
        while let Some(some) = accepted.next().await {
            let jobs = some.iter().flatten();
            // The rest is submitted even if the ids cannot be written.
            printed = printed.and(match out.json {
                true => output::lines(jobs.map(|job| output::job_object(&job.record()))),
                false => output::print(&jobs.map(|job| format!("{}\n", job.id())).collect::<String>()),
            });
            results.extend(some);
            left.set(count - results.len());
        }
        printed.map(|()| results)
    };
    let what = || match count {
        1 => Some("the scheduler to take the job".to_owned()),
        _ => Some(format!("the scheduler to take {} of {count} jobs", left.get())),
    };
    progress::showing(what, submit).await
}

pub(crate) fn show_notes(jobs: &[Job]) {
    let mut shown = HashSet::new();
    jobs.iter()
        .flat_map(Job::notes)
        .filter(|note| shown.insert(*note))
        .for_each(|note| output::remark(format_args!("{note}")));
}

pub(crate) async fn dry_run(
    client: &Client,
    specs: impl IntoIterator<Item = JobSpec>,
    out: Output,
) -> Result<u8> {
    let previews = client.preview_all(specs).await?;
    match out.json {
        true => output::lines(previews.iter().map(|preview| serde_json::json!(preview)))?,
        false => output::print(&previews.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))?,
    }
    Ok(0)
}
