//! Tables, JSON and remarks.

use std::{
    fmt,
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
    time::{SystemTime, UNIX_EPOCH},
};

pub(crate) use anstyle::AnsiColor as Colour;
use anstyle::Style;
use hpc_sdk::{Error, ErrorKind, JobRecord, JobState, Result, hostlist, units::format_duration};
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

/// Whether anybody is still reading. A closed pipe is no error.
pub(crate) fn write(to: &mut dyn Write, bytes: &[u8]) -> Result<bool> {
    match to.write_all(bytes).and_then(|()| to.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result
            .map(|()| true)
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()).during("write the output")),
    }
}

pub(crate) fn print(text: &str) -> Result<()> {
    write(&mut io::stdout(), text.as_bytes()).map(drop)
}

pub(crate) fn remark(text: fmt::Arguments<'_>) {
    progress(format_args!(""));
    let _ = writeln!(io::stderr(), "hpc: {text}");
}

static PROGRESS_IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// A line on a terminal that the next one replaces. An empty one clears it.
pub(crate) fn progress(text: fmt::Arguments<'_>) {
    let is_wanted = text.as_str() != Some("") && io::stderr().is_terminal();
    if PROGRESS_IS_SHOWN.swap(is_wanted, Ordering::Relaxed) || is_wanted {
        let _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

pub(crate) struct Cell(String, Style);

impl Cell {
    pub(crate) fn coloured(self, colour: Colour) -> Self {
        Self(self.0, colour.on_default())
    }
}

/// Other people's text must not break a row or command the terminal.
pub(crate) fn cell(text: impl ToString) -> Cell {
    Cell(text.to_string().replace(char::is_control, " "), Style::new())
}

pub(crate) fn optional(value: Option<impl ToString>) -> Cell {
    value.map_or_else(|| cell("-"), cell)
}

pub(crate) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Result<()> {
    let rows: Vec<[Cell; N]> = [headings.map(cell)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].0.width()).max().unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        for (Cell(content, style), width) in row.iter().zip(widths) {
            text += &format!("{style}{content}{style:#}");
            text.extend(std::iter::repeat_n(' ', width - content.width() + 2));
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    write(&mut anstream::stdout(), text.as_bytes()).map(drop)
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
        "seen_gpus": job.seen_gpus, "key": job.key, "account": job.account, "qos": job.qos, "cpus": job.cpus, "requested_gpus": job.requested_gpus,
        "time_limit_seconds": job.time_limit.map(|limit| limit.as_secs()),
        "submitted": epoch(job.submitted), "started": epoch(job.started), "ended": epoch(job.ended),
        "cpu_seconds": job.cpu_time.map(|time| time.as_secs_f64()), "peak_memory": job.peak_memory,
    })
}

fn job_row(job: &JobRecord) -> [Cell; 8] {
    let state = match job.state {
        JobState::Completed => cell(job.state).coloured(Colour::Green),
        JobState::Running => cell(job.state),
        state => cell(state).coloured(if state.is_final() { Colour::Red } else { Colour::Yellow }),
    };
    let exit =
        job.exit_code.map(|code| code.to_string()).or(job.signal.map(|signal| format!("signal {signal}")));
    let has_run = !job.nodes.is_empty();
    let time = job
        .started
        .filter(|_| has_run)
        .and_then(|start| job.ended.unwrap_or_else(SystemTime::now).duration_since(start).ok());
    let gpus: Vec<_> = job
        .gpus
        .iter()
        .map(|gpus| format!("{} {}", gpus.count, gpus.card.as_deref().unwrap_or("GPU")))
        .collect();
    let name = job.name.as_ref().map(|name| name.chars().take(40).collect::<String>());
    let place = if has_run {
        Some(hostlist::fold(&job.nodes))
    } else {
        job.reason.as_ref().map(|reason| format!("({reason})"))
    };
    let gpus = (!gpus.is_empty()).then(|| gpus.join(", "));
    [
        cell(&job.id),
        state,
        optional(exit),
        optional(name),
        optional(job.queue.as_ref()),
        optional(time.map(format_duration)),
        optional(gpus),
        optional(place),
    ]
}

impl Output {
    /// A file's worth of text, which in JSON goes under this key.
    pub(crate) fn text(self, key: &str, text: &str, remarks: &[String]) -> Result<()> {
        remarks.iter().for_each(|line| remark(format_args!("{line}")));
        if self.json { lines([json!({key: text, "remarks": remarks})]) } else { print(text) }
    }

    pub(crate) fn jobs<'a>(self, jobs: impl IntoIterator<Item = &'a JobRecord>) -> Result<()> {
        match self.json {
            true => lines(jobs.into_iter().map(job_object)),
            false => table(
                ["ID", "STATE", "EXIT", "NAME", "QUEUE", "TIME", "GPUS", "WHERE"],
                jobs.into_iter().map(job_row),
            ),
        }
    }
}
