//! Running a job's script as a child of this process.

use std::{os::unix::process::ExitStatusExt, pin::pin, process::Stdio, time::Duration};

use async_trait::async_trait;
use futures_util::{FutureExt, future::FusedFuture};
use rustix::process::{self as os, kill_process, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::ChildStderr,
    sync::mpsc,
    time::timeout,
};

use super::{Executor, Exit, Launch, Order};
use crate::{
    FailedRank, GpuVendor, LocalGpu, Signal, StartFailure, Submission, lock,
    runner::{EnvFilter, GroupGuard},
    script::{self, Dialect, JobScript, without_comments},
    usage::samples::Samples,
};

/// The devices of each card, in the order of the node's cards. Without any, devices go by number.
pub(crate) struct Processes(pub(crate) Vec<Vec<LocalGpu>>);

pub(crate) fn script(submission: &Submission) -> JobScript {
    let (fan_out, tasks) = (without_comments(include_str!("fan_out.sh")), submission.spec().layout().tasks);
    let launcher = vec!["bash".into(), "-pc".into(), fan_out, tasks.to_string()];
    let dialect = Dialect {
        attempt: Some("$HPC_LOCAL_ATTEMPT"),
        redirects: true,
        launcher_options_at: None,
        functions: vec![include_str!("job.sh")],
        ..Dialect::new("$HPC_LOCAL_JOB", "$HPC_LOCAL_INDEX", launcher)
    };
    script::render(submission, &dialect)
}

/// Signal numbers differ between systems.
fn os_signal(signal: Signal) -> Option<os::Signal> {
    Some(match signal {
        Signal::Hup => os::Signal::HUP,
        Signal::Int => os::Signal::INT,
        Signal::Quit => os::Signal::QUIT,
        Signal::Kill => os::Signal::KILL,
        Signal::Usr1 => os::Signal::USR1,
        Signal::Usr2 => os::Signal::USR2,
        Signal::Term => os::Signal::TERM,
        Signal::Urg => os::Signal::URG,
        Signal::Ill => os::Signal::ILL,
        Signal::Trap => os::Signal::TRAP,
        Signal::Abrt => os::Signal::ABORT,
        Signal::Bus => os::Signal::BUS,
        Signal::Fpe => os::Signal::FPE,
        Signal::Segv => os::Signal::SEGV,
        Signal::Pipe => os::Signal::PIPE,
        Signal::Alrm => os::Signal::ALARM,
        Signal::Cont => os::Signal::CONT,
        Signal::Tstp => os::Signal::TSTP,
        Signal::Ttin => os::Signal::TTIN,
        Signal::Ttou => os::Signal::TTOU,
        Signal::Xcpu => os::Signal::XCPU,
        Signal::Xfsz => os::Signal::XFSZ,
        Signal::Vtalrm => os::Signal::VTALARM,
        Signal::Prof => os::Signal::PROF,
        Signal::Winch => os::Signal::WINCH,
        Signal::Io => os::Signal::IO,
        Signal::Sys => os::Signal::SYS,
        Signal::Pwr => {
            return os::Signal::from_named_raw(signal.number()).filter(|_| cfg!(target_os = "linux"));
        }
    })
}

fn send(order: Order, script: os::Pid) {
    let (Order::Tell(signal) | Order::Stop(signal)) = order;
    let Some(signal) = os_signal(signal) else { return };
    let _ = match order {
        Order::Tell(_) => kill_process(script, signal),
        // CONT first is how the job script tells the end of a job from a signal for the program.
        Order::Stop(_) => {
            kill_process_group(script, os::Signal::CONT).and_then(|()| kill_process_group(script, signal))
        }
    };
}

impl Processes {
    /// A vendor's variable. An empty one keeps a job off the GPUs of others.
    fn visible(&self, launch: &Launch, is_amd: bool) -> String {
        let selector =
            |&(card, device): &(usize, usize)| match self.0.get(card).and_then(|devices| devices.get(device))
            {
                Some(gpu) => ((gpu.vendor == Some(GpuVendor::Amd)) == is_amd).then(|| gpu.selector.clone()),
                None => (!is_amd).then(|| device.to_string()),
            };
        launch.gpus.iter().filter_map(selector).collect::<Vec<_>>().join(",")
    }

    async fn try_run(
        &self,
        launch: Launch,
        mut orders: mpsc::UnboundedReceiver<Order>,
    ) -> std::io::Result<Exit> {
        let script = script(&launch.submission);
        let mut command = tokio::process::Command::new("bash");
        let (launcher, length) = (without_comments(include_str!("launch.sh")), script.text.len().to_string());
        command.args(["-pc", &launcher, "hpc", &length]);
        EnvFilter::default().apply(&mut command);
        command.envs(script.env).env("HPC_LOCAL_JOB", launch.id.number().to_string());
        command
            .env("HPC_LOCAL_INDEX", launch.id.index().unwrap_or(0).to_string())
            .env("HPC_LOCAL_ATTEMPT", launch.attempt.to_string());
        let (nvidia, amd) = (self.visible(&launch, false), self.visible(&launch, true));
        // AMD's runtime reads NVIDIA's variable too.
        command
            .envs(amd.is_empty().then_some(("CUDA_VISIBLE_DEVICES", &nvidia)))
            .env("ROCR_VISIBLE_DEVICES", &amd);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let guard = GroupGuard::of(&child);

        // The job ends when its standard input closes, so that is held until it has ended by itself.
        let (mut input, report) = (child.stdin.take(), child.stderr.take());
        if let Some(input) = &mut input {
            let _ = input.write_all(script.text.as_bytes()).await;
        }
        let mut exit = Exit::default();
        let status = {
            let mut reading = pin!(read_reports(report, &launch, &mut exit).fuse());
            let status = loop {
                tokio::select! {
                    status = child.wait() => break status?,
                    () = &mut reading => {}
                    Some(order) = orders.recv() => if let Some(script) = guard.0 {
                        send(order, script);
                    },
                }
            };
            drop(guard);
            if !status.success() && !reading.is_terminated() {
                let _ = timeout(Duration::from_millis(100), reading).await;
            }
            status
        };
        Ok(Exit { code: status.code(), signal: status.signal(), ..exit })
    }
}

/// Reads what `job.sh` reports: each `NAME=VALUE` between NUL bytes, among any complaints of bash's.
async fn read_reports(report: Option<ChildStderr>, launch: &Launch, exit: &mut Exit) {
    let Some(report) = report else { return };
    let mut entries = BufReader::new(report).split(0);
    while let Ok(Some(entry)) = entries.next_segment().await {
        match String::from_utf8_lossy(&entry).split_once('=') {
            Some(("rank", value)) => exit.failed_rank = FailedRank::parse(value).map(Box::new),
            Some(("samples", value)) if let Some(latest) = &launch.samples => {
                *lock(latest) = Samples::parse(value).map(|(_, samples)| samples);
            }
            Some((name, value)) if let Some(failure) = StartFailure::named(name) => {
                (exit.start_failure, exit.reason) = (Some(failure), Some(value.to_owned()));
            }
            _ => {}
        }
    }
}

#[async_trait]
impl Executor for Processes {
    async fn run(&self, launch: Launch, orders: mpsc::UnboundedReceiver<Order>) -> Exit {
        let failure =
            |error| Exit { reason: Some(format!("bash cannot be started: {error}")), ..Exit::default() };
        self.try_run(launch, orders).await.unwrap_or_else(failure)
    }
}
