//! What the job script does with the state folder, for scripted jobs: the fence and the receipts.

use std::{fs, sync::Arc, time::UNIX_EPOCH};

use async_trait::async_trait;
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Signal, clock,
    files::blocking,
    inprocess::{Executor, Exit, Launch, Order},
    state::{fence::Fence, receipt::START_SUFFIX},
};

pub(super) struct WithReceipts(pub(super) Arc<dyn Executor>);

#[async_trait]
impl Executor for WithReceipts {
    async fn run(&self, launch: Launch, orders: mpsc::UnboundedReceiver<Order>) -> Exit {
        let Some(paths) = launch.submission.receipt.clone() else { return self.0.run(launch, orders).await };
        let (own, fence) = (Fence::Job(launch.id.number()), paths.fence());
        let holder = blocking(move || own.offer(fence.as_ref())).await.unwrap_or(Fence::Open);
        if holder != own && matches!(holder, Fence::Job(_) | Fence::Void) {
            return Exit { code: Some(1), ..Exit::default() };
        }

        let end_path = format!("{}{}", paths.prefix, launch.id.portable());
        let start_path = format!("{end_path}{START_SUFFIX}");
        let (start, attempt) = (Instant::now(), launch.attempt);
        let started = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let limit = launch.submission.spec().time_limit.unwrap_or_default().as_secs();
        let spec = launch.submission.spec();
        let warned_after = spec.attempts.and(spec.time_limit).map(|limit| {
            limit.saturating_sub(spec.warning.map(|warning| warning.before).unwrap_or_default())
        });
        let write = async |path: String, fields: String, outdated: String| {
            let name = path.rsplit('/').next().unwrap_or_default();
            let line = format!(
                "format=1\tfile={name}\tattempt={attempt}\t{fields}started={started}\thost=fake\trocr=\t\n"
            );
            let _ = blocking(move || fs::write(path, line).and_then(|()| fs::remove_file(outdated))).await;
        };
        write(start_path.clone(), String::new(), end_path.clone()).await;
        let exit = self.0.run(launch, orders).await;
        // A job that is killed outright writes nothing more.
        let end = match (exit.code, exit.signal) {
            (Some(code), _) => match exit.start_failure {
                Some(failure) => format!("code={code}\tfailure={}\tmessage={failure}", <&str>::from(failure)),
                None => format!("code={code}"),
            },
            (_, Some(signal)) if signal != Signal::Kill.number() => {
                format!("code={}\tsignal={signal}", 128 + signal)
            }
            _ => return exit,
        };
        let stopped =
            if warned_after.is_some_and(|time| start.elapsed() >= time) { "stopped=timeout\t" } else { "" };
        write(
            end_path,
            format!("{stopped}{end}\tseconds={}\tlimit={limit}\t", start.elapsed().as_secs()),
            start_path,
        )
        .await;
        exit
    }
}
