use std::{
    cell::Cell,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use hpc_sdk::{Connection, Error, ErrorKind, Job, JobState, Log, Result, diagnosis::Cause};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    args::{self, RunArgs},
    jobs::with_progress,
    output::{self, Output},
    submit::{dry_run, show_notes},
};

const OWN_STREAMS: [&str; 7] = [
    "/dev/stdout",
    "/dev/stderr",
    "/dev/tty",
    "/dev/fd/1",
    "/dev/fd/2",
    "/proc/self/fd/1",
    "/proc/self/fd/2",
];

pub(crate) async fn run(cluster: &Connection, args: RunArgs, out: Output) -> Result<u8> {
    let awaited = args.job.awaited(cluster).await?;
    let mut spec = args.job.apply(
        &awaited,
        match &args.script {
            Some(path) => args.job.read_script(cluster, path).await?.args(&args.program),
            None => args::program(&args.program),
        },
    );
    if let Some(word) = args
        .program
        .first()
        .filter(|word| args.script.is_none() && word.ends_with(".sh") && !word.contains('/'))
    {
        output::remark(format_args!("{word} is run as a program on PATH; for a batch script, use --script"));
    }
    // On the node, these would mean the job's own streams. Here they ask for what `run` does anyway.
    for log in [&mut spec.stdout, &mut spec.stderr] {
        log.take_if(|path| path.to_str().is_some_and(|path| OWN_STREAMS.contains(&path)));
    }
    let has_own_logs = spec.stdout.is_none() && spec.stderr.is_none() && args.script.is_none();
    if has_own_logs {
        spec = spec.stdout("hpc-{id}.out").stderr("hpc-{id}.err");
    }
    if args.dry_run {
        return dry_run(cluster, [spec], out).await;
    }
    let (mut interrupts, mut terminations) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut interrupted = async || {
        tokio::select! {
            _ = interrupts.recv() => 130,
            _ = terminations.recv() => 143,
        }
    };

    // A submission that is under way is seen through, or its job could not be cancelled.
    let mut submitting = pin!(with_progress(cluster, cluster.submit(spec), || {}));
    let (job, mut stopped) = tokio::select! {
        job = &mut submitting => (job?, None),
        code = interrupted() => {
            output::remark(format_args!("waiting for the scheduler's answer, to cancel the job; press Ctrl-C again to leave now"));
            tokio::select! {
                job = &mut submitting => (job?, Some(code)),
                code = interrupted() => return Ok(code),
            }
        }
    };
    show_notes(std::slice::from_ref(&job));

    // The state can lag behind the output, which a progress line must not overwrite.
    let has_output = Cell::new(false);
    let show = || {
        if !has_output.get() && job.state() == JobState::Pending {
            output::progress(format_args!("job {} is queued", job.id()));
        }
    };
    let mut following = pin!(with_progress(cluster, follow(&job, has_own_logs, &has_output, out), show));
    if stopped.is_none() {
        tokio::select! {
            result = &mut following => return finish(&job, result, out).await,
            code = interrupted() => stopped = Some(code),
        }
    }
    output::remark(format_args!("cancelling job {}", job.id()));
    let cancel = async {
        job.cancel().await?;
        let _ = tokio::time::timeout(Duration::from_secs(15), &mut following).await;
        if out.json { out.jobs([&*job.record()]) } else { Ok(()) }
    };
    tokio::select! {
        result = cancel => result?,
        _ = interrupted() => {}
    }
    Ok(stopped.unwrap_or(130))
}

async fn finish(job: &Job, shown: Result<()>, out: Output) -> Result<u8> {
    let outcome = job.wait().await?;
    let has_no_log = shown.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    shown
        .err()
        .filter(|_| !has_no_log || outcome.is_success() || outcome.record().reason.is_none())
        .into_iter()
        .for_each(|error| output::remark(format_args!("{error}")));
    if out.json {
        out.jobs(
            job.tasks()
                .iter()
                .filter_map(Job::outcome)
                .collect::<Vec<_>>()
                .iter()
                .map(|outcome| outcome.record()),
        )?;
    } else if !outcome.is_success() {
        // The program's own output has been shown, and says why it failed.
        match job.why().await {
            Ok(mut why) if has_no_log || why.hint.is_some() || why.cause == Cause::LaunchFailure => {
                why.stderr_tail = None;
                output::remark(format_args!("{why}"));
            }
            _ => output::remark(format_args!("job {} ended as {outcome}", job.id())),
        }
    }
    Ok(outcome.shell_status())
}

/// Shows each task's output in turn. Logs that were made for this alone go once all of them has been shown.
async fn follow(job: &Job, has_own_logs: bool, has_output: &Cell<bool>, out: Output) -> Result<()> {
    for task in job.tasks() {
        let [stdout, stderr] = log_paths(&task).await?;
        let are_apart = stdout != stderr;
        if is_own_output(&stdout).await || is_own_output(&stderr).await {
            continue;
        }
        // With --json, standard output is for the record alone.
        let stdout = copy(&task, Log::Stdout, out.json, has_output);
        let stderr =
            async { if are_apart { copy(&task, Log::Stderr, true, has_output).await } else { Ok(true) } };
        if tokio::try_join!(stdout, stderr)? == (true, true) && has_own_logs {
            task.remove_logs().await?;
        }
    }
    Ok(())
}

/// A name with the node in it is known only once the job has started.
async fn log_paths(task: &Job) -> Result<[PathBuf; 2]> {
    let mut events = task.events();
    loop {
        let is_waiting = matches!(task.state(), JobState::Pending | JobState::Held);
        match task.log_path(Log::Stdout).await {
            Err(error) if error.kind() == ErrorKind::NotFound && is_waiting => _ = events.next().await,
            stdout => return Ok([stdout?, task.log_path(Log::Stderr).await?]),
        }
    }
}

/// Whether this command's output goes to that very file, so that copying it would never end.
async fn is_own_output(log: &Path) -> bool {
    let identity = async |path: &Path| {
        let about = tokio::fs::metadata(path).await.ok().filter(Metadata::is_file)?;
        Some((about.dev(), about.ino()))
    };
    let own = [identity("/dev/stdout".as_ref()).await, identity("/dev/stderr".as_ref()).await];
    identity(log).await.is_some_and(|log| own.contains(&Some(log)))
}

/// Whether all of it was shown.
async fn copy(task: &Job, log: Log, to_stderr: bool, has_output: &Cell<bool>) -> Result<bool> {
    let mut follower = task.follow_logs(log).await?;
    while let Some(bytes) = follower.next().await? {
        if !has_output.replace(true) {
            output::progress(format_args!(""));
        }
        let is_read = if to_stderr {
            output::write(&mut io::stderr(), &bytes)
        } else {
            output::write(&mut io::stdout(), &bytes)
        };
        if !is_read? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(crate) fn listen(kind: SignalKind) -> Result<tokio::signal::unix::Signal> {
    signal(kind).map_err(|error| Error::new(ErrorKind::Io, error.to_string()).during("listen for Ctrl-C"))
}
