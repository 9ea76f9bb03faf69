//! What the command prints: tables, JSON and remarks.

pub(crate) mod flags;
pub(crate) mod job_table;
pub(crate) mod progress;
pub(crate) mod table;

use std::{
    fmt,
    io::{self, Write},
    time::{SystemTime, UNIX_EPOCH},
};

use hpc_sdk::{Error, ErrorKind, JobRecord, Result, Tag, text::printable};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

/// Whether anybody is still reading. A closed pipe is no error.
pub(crate) fn write(to: &mut dyn Write, bytes: &[u8]) -> Result<bool> {
    progress::clear();
    match to.write_all(bytes).and_then(|()| to.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::new(ErrorKind::Io, error.to_string()).during("write the output")),
    }
}

pub(crate) fn print(text: &str) -> Result<()> {
    write(&mut io::stdout(), text.as_bytes()).map(drop)
}

/// Lines that may have a job's or the scheduler's text in them, made safe for a terminal.
pub(crate) fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

pub(crate) fn remark(text: fmt::Arguments<'_>) {
    progress::erase();
    let text = printable_lines(&flags::in_flags(&format!("hpc: {text}")));
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Prints an error, and gives the exit code for it.
pub(crate) fn report(error: &Error) -> u8 {
    remark(format_args!("{}", flags::with_flag_for_field(error)));
    match error.kind() {
        ErrorKind::Invalid | ErrorKind::Config => 2,
        _ if error.is_temporary() && !error.may_have_applied() => 75,
        _ => 1,
    }
}

/// Reports each failure, and gives the rest with the exit code.
pub(crate) fn successes<T>(results: impl IntoIterator<Item = Result<T>>) -> (Vec<T>, u8) {
    const MOST_REPORTED: usize = 20;
    let (mut values, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(error) => errors.push(error),
        }
    }
    let failed = errors.len();
    errors.dedup();
    let code = errors.iter().take(MOST_REPORTED).map(report).max().unwrap_or(0);
    if failed > errors.len().min(MOST_REPORTED) {
        remark(format_args!("{failed} failed in all"));
    }
    (values, code)
}

pub(crate) fn lines(objects: impl IntoIterator<Item = Value>) -> Result<()> {
    print(&objects.into_iter().map(|object| object.to_string() + "\n").collect::<String>())
}

pub(crate) fn epoch(time: Option<SystemTime>) -> Option<u64> {
    Some(time?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

pub(crate) fn job_object(job: &JobRecord) -> Value {
    json!({
        "id": job.id, "state": job.state, "exit_code": job.exit_code, "signal": job.signal, "reason": job.reason,
        "start_failure": job.start_failure, "failed_rank": job.failed_rank,
        "attempt": job.attempt, "name": job.name, "user": job.user, "queue": job.queue, "nodes": job.nodes, "gpus": job.gpus,
        "seen_gpus": job.seen_gpus, "key": job.key, "command": job.command, "label": Tag::of(job).as_ref().map(Tag::label),
        "account": job.account, "qos": job.qos, "cpus": job.cpus, "requested_gpus": job.requested_gpus,
        "time_limit_seconds": job.time_limit.map(|limit| limit.as_secs()),
        "submitted": epoch(job.submitted), "started": epoch(job.started), "ended": epoch(job.ended),
        "cpu_seconds": job.cpu_time.map(|time| time.as_secs_f64()), "peak_memory": job.peak_memory,
    })
}

impl Output {
    /// A file's worth of text, which in JSON goes under this key.
    pub(crate) fn text(self, key: &str, text: &str, remarks: &[String]) -> Result<()> {
        for line in remarks {
            remark(format_args!("{line}"));
        }
        if self.json { lines([json!({key: text, "remarks": remarks})]) } else { print(text) }
    }
}
