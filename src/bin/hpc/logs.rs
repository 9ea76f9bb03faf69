//! `hpc logs`.

use std::io;

use futures_util::StreamExt;
use hpc_sdk::{Job, JobId, JobState, Log, LogFollower, Result};
use serde_json::json;

use crate::{
    args::LogsArgs,
    clients::Clients,
    output::{self, Output, progress, remark, report, successes},
    pick::Pick,
    wait::tasks_of,
};

fn is_waiting(task: &Job) -> bool {
    matches!(task.state(), JobState::Pending | JobState::Held)
}

pub(crate) async fn logs(clients: &Clients, pick: Pick, args: &LogsArgs, out: Output) -> Result<u8> {
    let picked = pick.jobs_or_latest(clients).await?;
    let are_several = picked.found.len() > 1 || picked.found.iter().any(Job::is_array);
    let tasks: Vec<Job> = tasks_of(&picked.found).iter().map(|task| task.rank(args.rank)).collect();
    let printer = Printer { log: if args.stderr { Log::Stderr } else { Log::Stdout }, args, out };
    if args.path {
        return Ok(printer.paths(&tasks).await?.max(picked.code));
    }
    let what = || match &tasks[..] {
        _ if progress::has_printed() => None,
        [job] => Some(format!("output from job {}, which is {}", job.id(), job.state())),
        _ => Some(format!("output from {} tasks", tasks.len())),
    };
    let code = match (args.follow, are_several) {
        (true, true) => progress::showing(what, printer.follow_all(&tasks)).await?,
        _ => progress::showing(what, printer.in_turn(&tasks, are_several)).await?,
    };
    if !args.stderr
        && let Some(task) = tasks.iter().find(|task| task.state() == JobState::Failed).or(tasks.first())
    {
        point_to_errors(task).await;
    }
    Ok(code.max(picked.code))
}

async fn point_to_errors(task: &Job) {
    if !is_waiting(task)
        && let (Ok(stdout), Ok(stderr)) = (task.log_path(Log::Stdout).await, task.log_path(Log::Stderr).await)
        && stdout != stderr
        && task.log_tail(Log::Stderr, 1).await.is_ok_and(|tail| tail.is_some_and(|tail| !tail.is_empty()))
    {
        remark(format_args!(
            "job {} has also written to {}, which --stderr prints",
            task.id(),
            stderr.display()
        ));
    }
}

struct Printer<'a> {
    log: Log,
    args: &'a LogsArgs,
    out: Output,
}

impl Printer<'_> {
    async fn paths(&self, tasks: &[Job]) -> Result<u8> {
        let mut lines = Vec::new();
        for task in tasks {
            lines.push(task.log_path(self.log).await.map(|path| match self.out.json {
                true => format!("{}\n", json!({"id": task.id(), "path": path.to_string_lossy()})),
                false => output::printable_lines(&path.to_string_lossy()),
            }));
        }
        let (lines, code) = successes(lines);
        output::print(&lines.concat()).map(|()| code)
    }

    /// Whether anybody still reads.
    fn print(&self, id: &JobId, bytes: &[u8]) -> Result<bool> {
        if !self.out.json {
            return output::write(&mut io::stdout(), bytes);
        }
        let line = format!("{}\n", json!({"id": id, "text": String::from_utf8_lossy(bytes)}));
        output::write(&mut io::stdout(), line.as_bytes())
    }

    async fn in_turn(&self, tasks: &[Job], has_headings: bool) -> Result<u8> {
        let (mut errors, mut waiting) = (Vec::new(), 0);
        for task in tasks {
            // One that was requeued has a log from before.
            if !self.args.follow && is_waiting(task) && task.record().attempt == 0 && has_headings {
                waiting += 1;
                continue;
            }
            if has_headings
                && !self.out.json
                && !self.print(task.id(), format!("==> {} <==\n", task.id()).as_bytes())?
            {
                return Ok(0);
            }
            match self.whole(task, has_headings).await {
                Ok(true) => {}
                Ok(false) => return Ok(0),
                Err(error) => errors.push(Err::<(), _>(error)),
            }
        }
        match tasks {
            [job] if is_waiting(job) && !progress::has_printed() => {
                remark(format_args!("job {} is {}; --follow waits for its output", job.id(), job.state()));
            }
            _ if waiting > 0 => {
                remark(format_args!("{waiting} tasks have not started; --follow waits for them"))
            }
            _ => {}
        }
        Ok(successes(errors).1)
    }

    async fn whole(&self, task: &Job, ends_last_line: bool) -> Result<bool> {
        let mut is_in_a_line = false;
        let mut log =
            self.args.tail.into_iter().fold(task.follow_logs(self.log).await?, LogFollower::last_lines);
        while let Some(bytes) = if self.args.follow { log.next().await? } else { log.next_written().await? } {
            is_in_a_line = !bytes.ends_with(b"\n");
            if !self.print(task.id(), &bytes)? {
                return Ok(false);
            }
        }
        if ends_last_line && is_in_a_line && !self.out.json {
            return self.print(task.id(), b"\n");
        }
        Ok(true)
    }

    /// Each line starts with the id of its task.
    async fn follow_all(&self, tasks: &[Job]) -> Result<u8> {
        let (mut output, mut code) = (Job::follow_all(tasks.to_vec(), self.log, self.args.tail), 0);
        while let Some(item) = output.next().await {
            let (id, mut bytes) = match item {
                Ok(lines) => lines,
                Err(error) => {
                    code = report(&error);
                    continue;
                }
            };
            if !self.out.json {
                let prefix = format!("{id}: ");
                let lines = bytes.split_inclusive(|byte| *byte == b'\n');
                bytes = lines.flat_map(|line| [prefix.as_bytes(), line]).collect::<Vec<_>>().concat();
            }
            if !self.print(&id, &bytes)? {
                break;
            }
        }
        Ok(code)
    }
}
