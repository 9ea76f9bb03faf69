//! `hpc run`: one job, as if it ran here.

use std::{
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use hpc_sdk::{
    Backend, Connection, Error, ErrorKind, Job, JobSpec, JobState, Log, Result, diagnosis::Cause, hostlist,
};
use tokio::time::{sleep, timeout};

use crate::{
    args::RunArgs,
    input::PipedInput,
    output::{self, Output, progress, remark},
    request::{FirstWord, Work},
    signals::{HANGUP, Stops},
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

/// How long the last output of a cancelled job is waited for.
const LAST_OUTPUT_WITHIN: Duration = Duration::from_secs(15);
/// Once nobody reads its output, a job has this long to end by itself.
const UNREAD_JOB_ENDS_WITHIN: Duration = Duration::from_secs(2);
/// The code of a program that was ended by a closed pipe.
const BROKEN_PIPE: u8 = 141;

struct Run<'a> {
    cluster: &'a Connection,
    /// Whether the logs are made for this command alone, and go once they have been shown.
    has_own_logs: bool,
    out: Output,
}

/// Why a job is given up.
enum Stop {
    Signal(u8),
    OutputClosed,
    InputFailed(Error),
}

pub(crate) async fn run(cluster: &Connection, args: RunArgs, out: Output) -> Result<u8> {
    let work = match &args.script {
        Some(path) => Work::script(path, &args.work.words.job).await?,
        None => Work::named_by(&args.work, &args.job, FirstWord::Program).await?,
    };
    let is_a_script = matches!(work, Work::Script { .. }) && args.work.wrap.is_none();
    let mut spec = work.into_spec(cluster, &args.job, &args.work.words).await?;
    // On the node, these would mean the job's own streams. Here they ask for what `run` does anyway.
    for log in [&mut spec.stdout, &mut spec.stderr] {
        log.take_if(|path| path.to_str().is_some_and(|path| OWN_STREAMS.contains(&path)));
    }
    let names = |options: &[&str]| spec.native.iter().any(|option| options.contains(&option.name.as_str()));
    let has_own_logs =
        spec.stdout.is_none() && spec.stderr.is_none() && !is_a_script && !names(&["--output", "--error"]);
    let has_own_input = spec.stdin.is_some() || names(&["--input", "-i", "-is"]);
    if has_own_logs {
        spec = spec.stdout("hpc-{id}.out").stderr("hpc-{id}.err");
    }
    if args.dry_run {
        return dry_run(cluster, [spec], out).await;
    }
    let mut stops = Stops::listen().await?;
    let mut input = if has_own_input { None } else { PipedInput::open(cluster, &spec).await? };
    if let Some(input) = &input {
        spec = input.to_job.connect(spec);
    }
    let result = Run { cluster, has_own_logs, out }.submit_and_follow(spec, &mut stops, input.as_mut()).await;
    if let Some(input) = input {
        let _ = input.to_job.remove().await;
    }
    result
}

impl Run<'_> {
    async fn submit_and_follow(
        &self,
        spec: JobSpec,
        stops: &mut Stops,
        input: Option<&mut PipedInput>,
    ) -> Result<u8> {
        // A submission that is under way is seen through, or its job could not be cancelled.
        let submitting = progress::waiting_for("the scheduler to take the job", self.cluster.submit(spec));
        let mut submitting = pin!(progress::with_notices(self.cluster, submitting));
        let (job, early_stop) = tokio::select! {
            job = &mut submitting => (job?, None),
            code = stops.next() => {
                remark(format_args!("waiting for the scheduler's answer, to cancel the job; press Ctrl-C again to leave now"));
                tokio::select! {
                    job = &mut submitting => (job?, Some(Stop::Signal(code))),
                    code = stops.next() => return Ok(code),
                }
            }
        };
        show_notes(std::slice::from_ref(&job));

        let following = progress::showing(|| None, self.follow(&job));
        let mut following = pin!(progress::with_notices(self.cluster, following));
        let input_failure = async {
            let error = input?.pass_on().await.err()?;
            // Past the limit, the job stops itself if it reads that far.
            if error.kind() == ErrorKind::Invalid {
                remark(format_args!("{error}"));
                return None;
            }
            Some(error)
        };
        let stop = match early_stop {
            Some(stop) => stop,
            None => tokio::select! {
                biased;
                code = stops.next() => Stop::Signal(code),
                never = self.tell_of_states(&job) => never,
                shown = &mut following => match shown {
                    Ok(false) => Stop::OutputClosed,
                    shown => return self.finish(&job, shown.err(), stops).await,
                },
                Some(error) = input_failure => Stop::InputFailed(error),
            },
        };
        if let Stop::OutputClosed = stop
            && let Ok(outcome) = timeout(UNREAD_JOB_ENDS_WITHIN, job.wait()).await
        {
            self.remove_own_logs(&job).await;
            return Ok(outcome?.shell_status());
        }

        let cause = if let Stop::OutputClosed = stop { ", since nothing reads its output" } else { "" };
        remark(format_args!("cancelling job {}{cause}", job.id()));
        let cancel = async {
            job.cancel().await?;
            let last_output = async {
                if !matches!(stop, Stop::OutputClosed) {
                    let _ = (&mut following).await;
                }
                job.wait().await
            };
            // After a signal, a log that has not been shown is kept.
            let is_unread = matches!(stop, Stop::OutputClosed);
            if timeout(LAST_OUTPUT_WITHIN, last_output).await.is_ok() && is_unread {
                self.remove_own_logs(&job).await;
            }
            if self.out.json { output::lines([output::job_object(&job.record())]) } else { Ok(()) }
        };
        // A terminal that closes can send its signal twice, and the cancel must still be sent.
        let second_stop = async { while stops.next().await == HANGUP {} };
        tokio::select! {
            result = cancel => result?,
            () = second_stop => {}
        }
        match stop {
            Stop::Signal(code) => Ok(code),
            Stop::OutputClosed => Ok(BROKEN_PIPE),
            Stop::InputFailed(error) => Err(error),
        }
    }

    /// Gives the job's id, and says why it waits and when it starts. It never returns.
    async fn tell_of_states(&self, job: &Job) -> Stop {
        let is_waiting = || matches!(job.state(), JobState::Pending | JobState::Held);
        if self.cluster.backend != Backend::Local {
            remark(format_args!("job {} is {}", job.id(), job.state()));
        }
        let mut events = job.events();
        while !job.state().is_final() {
            sleep(progress::LONG_WAIT).await;
            let record = job.record();
            // The state can lag behind the output.
            if is_waiting() && (!progress::has_printed() || record.attempt > 0) {
                if let Ok(why) = job.why().await
                    && matches!(why.record.state, JobState::Pending | JobState::Held)
                {
                    remark(format_args!("{why}"));
                }
                while is_waiting() && events.next().await.is_some() {}
            } else if record.state == JobState::Suspended {
                remark(format_args!("job {} is suspended", job.id()));
                while job.state() == JobState::Suspended && events.next().await.is_some() {}
            }
            if job.state() == JobState::Running
                && (!progress::has_printed() || record.state != JobState::Running)
            {
                let nodes = hostlist::fold(&job.record().nodes);
                remark(format_args!(
                    "job {} is running{}{nodes}",
                    job.id(),
                    if nodes.is_empty() { "" } else { " on " }
                ));
            }
            let state = job.state();
            while job.state() == state && events.next().await.is_some() {}
        }
        std::future::pending().await
    }

    async fn finish(&self, job: &Job, unshown: Option<Error>, stops: &mut Stops) -> Result<u8> {
        let outcome = tokio::select! {
            outcome = job.wait() => outcome?,
            code = stops.next() => {
                remark(format_args!("cancelling job {}", job.id()));
                return job.cancel().await.map(|()| code);
            }
        };
        let has_no_log = unshown.as_ref().is_some_and(|error| error.kind() == ErrorKind::NotFound);
        if let Some(error) = unshown
            && (!has_no_log || outcome.is_success() || outcome.record().reason.is_none())
        {
            remark(format_args!("{error}"));
        }
        if self.out.json {
            output::lines(job.tasks().iter().map(|task| output::job_object(&task.record())))?;
        } else if !outcome.is_success() {
            // The job's own output has been shown, and says why it failed.
            match job.why().await {
                Ok(mut why) if has_no_log || why.hint.is_some() || why.cause == Cause::LaunchFailure => {
                    (why.stderr_tail, why.record.command) = (None, None);
                    if outcome.start_failure().is_some() && progress::has_printed() {
                        why.record.reason = None;
                    }
                    remark(format_args!("{why}"));
                }
                _ => remark(format_args!("job {} ended as {outcome}", job.id())),
            }
        }
        Ok(outcome.shell_status())
    }

    /// Shows each task's output in turn, and says whether all of it was read.
    async fn follow(&self, job: &Job) -> Result<bool> {
        for task in job.tasks() {
            let [stdout, stderr] = log_paths(&task).await?;
            let are_apart = stdout != stderr;
            if is_own_output(&stdout).await || is_own_output(&stderr).await {
                continue;
            }
            // With --json, standard output is for the record alone.
            let stdout = copy(&task, Log::Stdout, self.out.json);
            let stderr = async { if are_apart { copy(&task, Log::Stderr, true).await } else { Ok(()) } };
            match tokio::try_join!(stdout, stderr) {
                Ok(_) if self.has_own_logs => task.remove_logs().await?,
                Ok(_) => {}
                Err(Unshown::Closed) => return Ok(false),
                Err(Unshown::Failed(error)) => return Err(error),
            }
        }
        Ok(true)
    }

    async fn remove_own_logs(&self, job: &Job) {
        for task in job.tasks().iter().filter(|_| self.has_own_logs) {
            let _ = task.remove_logs().await;
        }
    }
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

/// Why a log was not shown to its end.
enum Unshown {
    Closed,
    Failed(Error),
}

impl From<Error> for Unshown {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

async fn copy(task: &Job, log: Log, to_stderr: bool) -> Result<(), Unshown> {
    let mut follower = task.follow_logs(log).await?;
    while let Some(bytes) = follower.next().await? {
        let to: &mut dyn io::Write = if to_stderr { &mut io::stderr() } else { &mut io::stdout() };
        if !output::write(to, &bytes)? {
            return Err(Unshown::Closed);
        }
    }
    Ok(())
}
