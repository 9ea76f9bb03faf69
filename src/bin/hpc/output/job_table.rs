//! The table of jobs.

use std::time::{Duration, SystemTime};

use hpc_sdk::{AllocatedGpus, JobRecord, JobState, hostlist, overview::JobGroup, units::format_duration};

use super::table::{Cell, Colour, Fit, Table, cell, optional};

/// The hosts of many tasks are counted, and not named, past this length.
const MOST_CHARS_OF_HOSTS: usize = 40;

/// A row for each job, and for each state that an array's tasks are in.
pub(crate) fn folded(records: &[JobRecord], now: SystemTime) -> Table {
    let mut rows = Vec::new();
    for group in JobGroup::fold(records) {
        if let [record] = group.records() {
            rows.push(row(cell(&record.id), record.state.to_string(), &[record], now));
            continue;
        }
        for (state, tasks) in group.by_state() {
            rows.push(row(cell(group), format!("{} {state}", tasks.len()), &tasks, now));
        }
    }
    Table::new(COLUMNS, rows)
}

/// A row for each job or task, with its command.
pub(crate) fn each_task(records: &[JobRecord], now: SystemTime) -> Table {
    let with_command = |record: &JobRecord| {
        let [id, state, exit, name, _, time, _, place, _] =
            row(cell(&record.id), record.state.to_string(), &[record], now);
        [id, state, exit, name, time, place, optional(record.command.as_deref())]
    };
    let [id, state, exit, (name, _), _, time, _, (place, _), _] = COLUMNS;
    let columns = [
        id,
        state,
        exit,
        (name, Fit::Spare(8)),
        time,
        (place, Fit::Spare(10)),
        ("COMMAND", Fit::CutMiddle(32)),
    ];
    Table::new(columns, records.iter().map(with_command))
}

const COLUMNS: [(&str, Fit); 9] = [
    ("ID", Fit::Keep),
    ("STATE", Fit::Keep),
    ("EXIT", Fit::Cut(4)),
    ("NAME", Fit::CutMiddle(12)),
    ("QUEUE", Fit::Spare(8)),
    ("TIME", Fit::Keep),
    ("GPUS", Fit::Cut(7)),
    ("WHERE", Fit::Cut(14)),
    ("ENDED", Fit::Spare(9)),
];

/// One row for jobs that are all in the same state. The time is the longest of theirs.
fn row(id: Cell, state_text: String, jobs: &[&JobRecord], now: SystemTime) -> [Cell; 9] {
    let first = jobs[0];
    let state = match first.state {
        JobState::Completed => cell(state_text).coloured(Colour::Green),
        JobState::Running => cell(state_text),
        state => cell(state_text).coloured(if state.is_final() { Colour::Red } else { Colour::Yellow }),
    };
    let used = jobs.iter().filter_map(|job| run_time(job, now)).max();
    let time = match (used.map(rounded), first.time_limit.map(rounded)) {
        (used, Some(limit)) => Some(format!("{}/{limit}", used.as_deref().unwrap_or("-"))),
        (used, None) => used,
    };
    let has_own_gpus = !first.gpus.is_empty()
        && (first.requested_gpus.is_empty() || jobs.iter().all(|job| job.gpus == first.gpus));
    let ended = jobs.iter().filter_map(|job| job.ended).max();
    let ago = ended.map(|ended| format!("{} ago", rounded(now.duration_since(ended).unwrap_or_default())));
    [
        id,
        state,
        optional(exits(jobs)),
        optional(first.given_name()),
        optional(first.queue.as_ref()),
        optional(time),
        optional(gpus(if has_own_gpus { &first.gpus } else { &first.requested_gpus })),
        optional(place(jobs)),
        optional(ago),
    ]
}

fn run_time(job: &JobRecord, now: SystemTime) -> Option<Duration> {
    match job.state {
        JobState::Running => Some(now.duration_since(job.started?).unwrap_or_default()),
        _ => job.run_time(),
    }
}

/// A length of time in its two largest units, such as `2h5m`.
pub(crate) fn rounded(time: Duration) -> String {
    let unit = match time.as_secs() {
        ..3600 => 1,
        3600..86_400 => 60,
        _ => 3600,
    };
    format_duration(Duration::from_secs(time.as_secs() / unit * unit))
}

pub(crate) fn gpus(gpus: &[AllocatedGpus]) -> Option<String> {
    let each = gpus.iter().map(|gpus| format!("{} {}", gpus.count, gpus.card.as_deref().unwrap_or("GPU")));
    each.reduce(|list, next| format!("{list}, {next}"))
}

fn exits(jobs: &[&JobRecord]) -> Option<String> {
    const MOST_NAMED: usize = 3;
    let mut exits: Vec<(Option<i32>, Option<i32>)> =
        jobs.iter().map(|job| (job.exit_code, job.signal)).collect();
    exits.sort_unstable();
    exits.dedup();
    let text = |(code, signal): (Option<i32>, Option<i32>)| {
        code.map(|code| code.to_string()).or(signal.map(|signal| format!("signal {signal}")))
    };
    let more = if exits.len() > MOST_NAMED { ",…" } else { "" };
    Some(
        exits.into_iter().take(MOST_NAMED).filter_map(text).reduce(|list, next| format!("{list},{next}"))?
            + more,
    )
}

/// Their nodes, or why they have none.
fn place(jobs: &[&JobRecord]) -> Option<String> {
    let mut nodes: Vec<&String> = jobs.iter().flat_map(|job| &job.nodes).collect();
    if nodes.is_empty() {
        return jobs.iter().find_map(|job| job.reason.as_ref()).map(|reason| format!("({reason})"));
    }
    nodes.sort_unstable();
    nodes.dedup();
    let hosts = hostlist::fold(nodes.iter().copied());
    Some(if jobs.len() > 1 && hosts.len() > MOST_CHARS_OF_HOSTS {
        format!("{} nodes", nodes.len())
    } else {
        hosts
    })
}
