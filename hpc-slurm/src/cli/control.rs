use std::{collections::BTreeSet, sync::atomic::Ordering};

use hpc_core::{
    Action, JobId, Result, Signal,
    runner::{Command, Output},
};

use super::{Slurm, failed, is_outage};
use crate::{complaints::Complaints, failure, ids, values};

/// Keeps a command line, and the one argument that scontrol takes, well within the kernel's limits.
const MAX_LIST_BYTES: usize = 100_000;

fn chunks(words: &[String]) -> impl Iterator<Item = &[String]> {
    let mut bytes = 0;
    words.chunk_by(move |word, next| {
        bytes += word.len() + 1;
        let fits = bytes + next.len() < MAX_LIST_BYTES;
        bytes *= usize::from(fits);
        fits
    })
}

/// Which processes of a job get a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Script,
    Steps,
}

impl Slurm {
    pub(super) async fn act(
        &self,
        action: Action,
        cluster: Option<&str>,
        ids: &[&JobId],
        complaints: &mut Complaints,
    ) -> Result<()> {
        let by_steps = match action {
            Action::Signal(signal) if signal != Signal::Kill => {
                self.to_signal_by_steps(signal, cluster, ids).await
            }
            _ => BTreeSet::new(),
        };
        let others = ids.iter().copied().filter(|id| !by_steps.contains(id));
        self.send(action, Reach::Script, cluster, &ids::folded(others), complaints).await?;
        self.send(action, Reach::Steps, cluster, &ids::folded(&by_steps), complaints).await
    }

    /// Waiting tasks share a record. One that is cancelled just drops out of it, and Slurm then takes a
    /// dependency on it as met. Any update to a task gives it a record of its own, which shows its end.
    pub(super) async fn give_own_records(&self, tasks: &BTreeSet<JobId>, sbatch: &Command) -> Result<()> {
        let cluster = sbatch.args.iter().find_map(|arg| arg.strip_prefix("--clusters="));
        // Tasks that are named as a range may be updated together.
        let words: Vec<String> = tasks.iter().map(ids::plain).collect();
        for words in chunks(&words) {
            // scontrol sends no empty update. This is the default, and matters only where nodes reboot for a job.
            let args = ["update".to_owned(), format!("JobId={}", words.join(",")), "DelayBoot=0".to_owned()];
            // A refusal, as for a task that has ended or is someone else's, is no reason to keep the job back.
            if let Err(error) = self.read(self.prepare("scontrol", cluster, args)).await
                && is_outage(&error)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn send(
        &self,
        action: Action,
        reach: Reach,
        cluster: Option<&str>,
        words: &[String],
        complaints: &mut Complaints,
    ) -> Result<()> {
        for words in chunks(words) {
            let scontrol = |verb: &str| self.prepare("scontrol", cluster, [verb.to_owned(), words.join(",")]);
            let scancel = |options: &[&str]| {
                self.prepare(
                    "scancel",
                    cluster,
                    ["--verbose"].iter().chain(options).copied().chain(words.iter().map(String::as_str)),
                )
            };
            let in_one_request =
                action == Action::Cancel && words.len() > 1 && !self.is_old.load(Ordering::Relaxed);
            let mut command = match action {
                Action::Cancel if in_one_request => scancel(&["--ctld"]),
                Action::Cancel => scancel(&[]),
                // The job script passes a signal on, but cannot catch this one.
                Action::Signal(Signal::Kill) => scancel(&["--full", "--signal=KILL"]),
                Action::Signal(signal) => {
                    let option = format!("--signal={}", values::signal_word(signal));
                    if reach == Reach::Steps { scancel(&[&option]) } else { scancel(&["--batch", &option]) }
                }
                Action::Hold => scontrol("uhold"),
                Action::Release => scontrol("release"),
                Action::Requeue => scontrol("requeue"),
            };
            let mut output = self.commands.runner.run(&command).await?;
            if in_one_request && output.stderr.contains("--ctld") {
                self.is_old.store(true, Ordering::Relaxed);
                command = scancel(&[]);
                output = self.commands.runner.run(&command).await?;
            }
            if !read(&output, cluster, complaints)? && !output.is_success() {
                return Err(failed(&command, &output));
            }
        }
        Ok(())
    }
}

/// The jobs that a line complains of, and what it says.
fn complaint(line: &str) -> Option<(&str, &str)> {
    let after = |start: &str| line.split_once(start)?.1.split_once(": ");
    let scancel = after("error on job id ").or_else(|| after("error on job step id "));
    let scontrol =
        || line.rsplit_once(" for job ").map(|(message, id)| (id, message)).or_else(|| line.split_once(": "));
    scancel
        .or_else(scontrol)
        .map(|(id, message)| (id.trim().trim_end_matches(".batch"), message))
        .filter(|(id, _)| ids::expand(id).is_some())
}

/// Whether anything was said of a job. A controller that was away fails the whole call, so that it is repeated.
fn read(output: &Output, cluster: Option<&str>, complaints: &mut Complaints) -> Result<bool> {
    let stdout = output.text();
    let mut has_any = false;
    for (id, message) in output.stderr.lines().chain(stdout.lines()).filter_map(complaint) {
        let error = failure::classify(message);
        if error.is_temporary() {
            return Err(error);
        }
        complaints.add(id, cluster, &error);
        has_any = true;
    }
    Ok(has_any)
}
