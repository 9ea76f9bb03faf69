//! Running a job's script as a child of this process.

use std::{os::unix::process::ExitStatusExt, process::Stdio};

use async_trait::async_trait;
use rustix::process::{self as os, kill_process, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

use super::{Executor, Exit, Launch, Order};
use crate::{
    GpuVendor, LocalGpu, Signal, Submission,
    runner::{EnvFilter, GroupGuard},
    script::{self, Dialect, JobScript},
};

/// Starts a copy of the program for each task, and fails as the last one to fail does.
const FAN_OUT: &str = r#"for ((rank = 0; rank < $0; rank++)); do HPC_TASK_RANK=$rank "$@" & pids+=($!); done
for s in HUP INT QUIT TERM USR1 USR2 URG; do trap "woken=1; kill -s $s ${pids[*]}" $s; done
for pid in "${pids[@]}"; do woken=1; while [ -n "$woken" ]; do woken=; wait "$pid"; last=$?; done; [ $last = 0 ] || code=$last; done
exit "${code:-0}""#;

/// The devices of each card, in the order of the node's cards. Without any, devices go by number.
pub(crate) struct Processes(pub(crate) Vec<Vec<LocalGpu>>);

pub(crate) fn script(submission: &Submission) -> JobScript {
    let launcher =
        vec!["bash".into(), "-c".into(), FAN_OUT.into(), submission.spec().layout().tasks.to_string()];
    script::render(
        submission,
        &Dialect { redirects: true, ..Dialect::new("$HPC_LOCAL_JOB", "$HPC_LOCAL_INDEX", launcher) },
    )
}

fn os_signal(signal: Signal) -> os::Signal {
    match signal {
        Signal::Hup => os::Signal::HUP,
        Signal::Int => os::Signal::INT,
        Signal::Quit => os::Signal::QUIT,
        Signal::Kill => os::Signal::KILL,
        Signal::Usr1 => os::Signal::USR1,
        Signal::Usr2 => os::Signal::USR2,
        Signal::Term => os::Signal::TERM,
        Signal::Urg => os::Signal::URG,
    }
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
        command
            .args([if script.text.starts_with("#!/bin/bash -l") { "-lc" } else { "-c" }, r#"eval "$(cat)""#]);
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

        let (input, errors) = (child.stdin.take(), child.stderr.take());
        if let Some(mut input) = input {
            let _ = input.write_all(script.text.as_bytes()).await;
        }
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                Some(order) = orders.recv() => drop(guard.0.map(|pid| match order {
                    Order::Tell(signal) => kill_process(pid, os_signal(signal)),
                    Order::Stop(signal) => kill_process_group(pid, os_signal(signal)),
                })),
            }
        };
        drop(guard);
        // The wrapper alone writes here, when it cannot open a log.
        let mut complaint = [0; 1024];
        let length = match errors.filter(|_| status.code() == Some(1)) {
            Some(mut errors) => {
                tokio::time::timeout(std::time::Duration::from_millis(100), errors.read(&mut complaint))
                    .await
                    .unwrap_or(Ok(0))?
            }
            None => 0,
        };
        let reason = Some(String::from_utf8_lossy(&complaint[..length]).trim().to_owned())
            .filter(|reason| !reason.is_empty());
        Ok(Exit { code: status.code(), signal: status.signal(), verdict: None, reason })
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
