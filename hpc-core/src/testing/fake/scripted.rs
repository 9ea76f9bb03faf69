//! Playing a [`Run`] in place of a job's program.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, sleep_until},
};

use super::{
    logs::Logs,
    run::{Ending, Handler, Run},
};
use crate::{
    GpuFacts, JobSpec, JobState, Memory, StartFailure, Streams,
    inprocess::{Executor, Exit, Launch, Order},
    lock,
    usage::samples::{Samples, Totals},
};

/// Far enough to be never, and near enough for a clock.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);

pub(super) type Rule = Arc<dyn Fn(&JobSpec, u32) -> Option<Run> + Send + Sync>;

#[derive(Default)]
pub(super) struct Scripted {
    /// The latest that applies counts.
    pub(super) rules: Mutex<Vec<Rule>>,
    /// Folders that the cluster has, with all below them, although this machine may not.
    pub(super) folders: Mutex<Vec<PathBuf>>,
    pub(super) logs: Mutex<Logs>,
    /// Whether a rule has. Every call then fails, so that the test does.
    pub(super) has_panicked: AtomicBool,
}

/// A line of output, and how long after the start it is written.
struct Line {
    after: Duration,
    time: SystemTime,
    path: PathBuf,
    text: String,
}

#[async_trait]
impl Executor for Scripted {
    async fn run(&self, launch: Launch, orders: UnboundedReceiver<Order>) -> Exit {
        let Ok(run) = catch_unwind(AssertUnwindSafe(|| self.run_of(&launch))) else {
            self.has_panicked.store(true, Ordering::Relaxed);
            return std::future::pending().await;
        };
        let logs = lock(&self.logs).clone();
        if let Err(failure) = self.set_up(&launch, &logs).await {
            let reason = Some(failure.to_string());
            return Exit { code: Some(1), start_failure: Some(failure), reason, ..Exit::default() };
        }
        if let Some(complaint) = lack_of_gpu_memory(&run, &launch) {
            let [_, stderr] = log_paths(&launch);
            logs.append(stderr, complaint, launch.started).await;
            return Exit { code: Some(1), ..Exit::default() };
        }
        if let Some(latest) = &launch.samples {
            *lock(latest) = Some(samples(&run, &launch));
        }
        let (mut lasts, mut ending, mut peak_memory) = (run.lasts.min(FOR_EVER), run.ending, run.memory);
        let lines = lines(&run, lasts, &launch);
        let spec = launch.submission.spec();
        if let (Some(used), Some(_)) = (run.memory, spec.memory) {
            let limit = spec.per_node(spec.layout().nodes.unwrap_or(1)).memory;
            if used > limit {
                (lasts, ending, peak_memory) =
                    (lasts / 2, Ending::Stopped(JobState::OutOfMemory), Some(limit));
            }
        }
        Exit { peak_memory, ..play(&run, lasts, ending, lines, &logs, orders).await }
    }
}

impl Scripted {
    fn run_of(&self, launch: &Launch) -> Run {
        let rules = lock(&self.rules).clone();
        let spec = (!rules.is_empty()).then(|| launch.submission.task_spec(launch.id.index()));
        let run = spec.and_then(|spec| rules.iter().rev().find_map(|rule| rule(&spec, launch.attempt)));
        run.unwrap_or(Run::completes(Duration::from_secs(60)))
    }

    /// Does what the job script does before the program starts.
    async fn set_up(&self, launch: &Launch, logs: &Logs) -> Result<(), StartFailure> {
        self.check_paths(launch)?;
        if logs.are_all_empty() {
            return Ok(());
        }
        let keeps_text = launch.attempt > 0 || streams(launch).are_appended_to;
        for path in log_paths(launch) {
            logs.open(path, keeps_text).await.map_err(|_| StartFailure::Log)?;
        }
        Ok(())
    }

    /// This looks at the disk from the runtime's own thread, since on another a seed would not always give the same run.
    fn check_paths(&self, launch: &Launch) -> Result<(), StartFailure> {
        let folders = lock(&self.folders);
        let is_pretended = |path: &Path| folders.iter().any(|folder| path.starts_with(folder));
        let (job, streams) = (&launch.submission, streams(launch));
        let workdir = Path::new(job.workdir());
        if !is_pretended(workdir) && !workdir.is_dir() {
            return Err(StartFailure::Workdir);
        }
        if let Some(container) = job.container() {
            let paths = container.mounts.iter().map(|mount| &mount.source).chain([&container.image]);
            if paths.map(Path::new).any(|path| path.is_absolute() && !is_pretended(path) && !path.exists()) {
                return Err(StartFailure::Image);
            }
        }
        let spec = job.spec();
        if spec.stdin.is_none()
            && spec.stdout.is_none()
            && spec.stderr.is_none()
            && !job.has_logs_for_each_task()
        {
            return Ok(());
        }
        let stdin = streams.stdin.as_ref().map(|path| path.for_job(&launch.id));
        // The missing folders of a log are made.
        let can_be_opened = |path: &PathBuf| {
            path.parent() == Some(workdir)
                || is_pretended(path)
                || path.ancestors().skip(1).find(|above| above.exists()).is_some_and(Path::is_dir)
        };
        if stdin.is_some_and(|path| !is_pretended(&path) && !path.exists())
            || !log_paths(launch).iter().all(can_be_opened)
        {
            return Err(StartFailure::Log);
        }
        Ok(())
    }
}

fn streams(launch: &Launch) -> &Streams {
    launch.submission.task_streams(launch.id.index())
}

fn log_paths(launch: &Launch) -> [PathBuf; 2] {
    let streams = streams(launch);
    [&streams.stdout, streams.stderr.as_ref().unwrap_or(&streams.stdout)].map(|path| path.for_job(&launch.id))
}

fn card_size(launch: &Launch) -> Option<Memory> {
    GpuFacts::of_node(launch.node.as_ref()?).get(launch.gpus.first()?.0)?.memory
}

fn lack_of_gpu_memory(run: &Run, launch: &Launch) -> Option<String> {
    let needed = run.gpu_memory?;
    if launch.gpus.is_empty() {
        return Some("no GPU was found\n".into());
    }
    let size = card_size(launch)?;
    (size < needed).then(|| format!("out of GPU memory: {needed:#} is needed, and the card has {size:#}\n"))
}

/// What a sampler would find at any time of this run.
fn samples(run: &Run, launch: &Launch) -> Samples {
    let held = launch.submission.held_gpus;
    let cards = match held {
        Some(held) if launch.submission.spec().distributed => held.in_all,
        _ => launch.gpus.len() as u32,
    };
    Samples {
        cards,
        busy_cards: if run.gpu_utilization > Some(0) { cards } else { 0 },
        is_shared: held.is_some_and(|held| held.are_shared),
        curve: Vec::from_iter(run.gpu_utilization.map(|percent| Totals(1, percent.into()))),
        gpu_peak: run.gpu_memory,
        gpu_size: card_size(launch),
        peak: run.memory,
        ..Samples::default()
    }
}

/// What a run prints, the last first.
fn lines(run: &Run, lasts: Duration, launch: &Launch) -> Vec<Line> {
    let mut lines = Vec::new();
    if run.stdout.is_empty() && run.stderr.is_empty() {
        return lines;
    }
    for (text, path) in [run.stdout, run.stderr].into_iter().zip(log_paths(launch)) {
        let count = text.split_inclusive('\n').count();
        for (number, line) in text.split_inclusive('\n').enumerate() {
            let after = lasts.mul_f64(number as f64 / count as f64);
            lines.push(Line {
                after,
                time: launch.started + after,
                path: path.clone(),
                text: line.to_owned(),
            });
        }
    }
    lines.sort_by_key(|line| line.after);
    lines.reverse();
    lines
}

async fn play(
    run: &Run,
    lasts: Duration,
    mut ending: Ending,
    mut lines: Vec<Line>,
    logs: &Logs,
    mut orders: UnboundedReceiver<Order>,
) -> Exit {
    let start = Instant::now();
    let mut end = start + lasts;
    loop {
        while let Some(line) = lines.pop_if(|line| start + line.after <= Instant::now().min(end)) {
            logs.append(line.path, line.text, line.time).await;
        }
        if Instant::now() >= end {
            return match ending {
                Ending::Exit(code) => Exit { code: Some(code & 0xff), ..Exit::default() },
                Ending::Stopped(state) => Exit { verdict: Some(state), ..Exit::default() },
            };
        }
        let order = tokio::select! {
            biased;
            () = sleep_until(lines.last().map_or(end, |line| end.min(start + line.after))) => continue,
            Some(order) = orders.recv() => order,
        };
        let (Order::Tell(signal) | Order::Stop(signal)) = order;
        match run.handler(signal) {
            Some(Handler::Ignore) => {}
            Some(Handler::Exit { code, after }) => {
                let handled = Instant::now() + after.min(FOR_EVER);
                if handled < end {
                    (end, ending) = (handled, Ending::Exit(code));
                }
            }
            None => return Exit { signal: Some(signal.number()), ..Exit::default() },
        }
    }
}
