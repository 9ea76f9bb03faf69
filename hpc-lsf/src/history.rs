//! The long forms of bhist and bacct.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use hpc_core::{
    AllocatedGpus, Error, ErrorKind, GpuScope, JobRecord, JobState, Result,
    backend::{JobQuery, Listing},
};

use crate::{
    Lsf,
    bjobs::{IDS_A_CALL, numbers},
    failure, ids, values,
};

const HOUR: Duration = Duration::from_secs(3600);

/// How many event logs, as `bhist -n` counts them, may be needed for jobs since a time. With 0, bhist reads all.
fn logs_since(since: Option<SystemTime>) -> Option<&'static str> {
    match since.map(|since| since.elapsed().unwrap_or_default()) {
        Some(age) if age < HOUR => None,
        // The client allows a day for clocks that are apart.
        Some(age) if age < 48 * HOUR => Some("10"),
        _ => Some("0"),
    }
}

impl Lsf {
    /// Each source is slow, and is asked only for what those before it lack: the latest event log, the accounting log,
    /// and the event logs that have been rotated.
    pub(crate) async fn read_history(&self, query: &JobQuery) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut open = numbers(query);
        let since = query.since.unwrap_or_else(|| SystemTime::now() - Duration::from_secs(86_400));
        let mut refusals = Vec::new();
        let rotated = logs_since(query.ids.as_ref().map_or(Some(since), |_| query.since))
            .map(|count| vec!["-a", "-n", count]);
        let sources = match (&query.ids, rotated) {
            (Some(_), Some(rotated)) => vec![("bhist", vec!["-a"]), ("bacct", vec![]), ("bhist", rotated)],
            (_, rotated) => vec![("bhist", rotated.unwrap_or(vec!["-a"])), ("bacct", vec![])],
        };
        for (name, options) in sources {
            // Neither log can be read from here.
            if refusals.len() >= 2 {
                break;
            }
            let selections = match &query.ids {
                Some(_) => open.chunks(IDS_A_CALL).map(<[_]>::to_vec).collect(),
                None => vec![vec!["-S".to_owned(), format!("{},", values::written(since))]],
            };
            // Asked by time, both commands tell of a job that has ended.
            let told: HashSet<_> =
                listing.records.iter().map(|job| (job.id.clone(), job.submitted)).collect();
            for selection in selections {
                match self.long_form(name, &options, &selection).await {
                    Ok(text) => {
                        let mut records = read(&text, SystemTime::now(), query.every_attempt);
                        records.retain(|job| {
                            query.wants(&job.id) && !told.contains(&(job.id.clone(), job.submitted))
                        });
                        listing.records.append(&mut records);
                    }
                    Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Timeout) => {
                        return Err(error);
                    }
                    Err(error) => {
                        refusals.push(error);
                        break;
                    }
                }
            }
            let found: HashSet<String> =
                listing.records.iter().map(|record| record.id.number().to_string()).collect();
            open.retain(|number| !found.contains(number));
        }
        match &refusals[..] {
            [first, _] if listing.records.is_empty() => {
                Err(Error::new(ErrorKind::Unsupported, "LSF's logs cannot be read from this host")
                    .with_reply(first.reply().unwrap_or(first.cause_text())))
            }
            _ => Ok(listing),
        }
    }

    async fn long_form(&self, name: &str, options: &[&str], selection: &[String]) -> Result<String> {
        let gpus = self.settings().await?.has_fix_pack(11).then_some("-gpu");
        let output = self
            .ask(
                name,
                options
                    .iter()
                    .copied()
                    .chain(["-l", "-UF"])
                    .chain(gpus)
                    .chain(selection.iter().map(String::as_str)),
            )
            .await?;
        let has_answered = output.is_success()
            || ["Job <", "job found"].iter().any(|words| failure::words(&output).contains(words));
        if has_answered { Ok(output.text().into_owned()) } else { Err(failure::of_query(name, &output)) }
    }
}

const GPU_TABLE: &str = "GPU_ALLOCATION:";

/// Only a host's first row names it, and a GPU has a row for each task that uses it.
fn gpus_in(table: &str) -> Option<u32> {
    let mut rows = table.lines().skip(1);
    let headings = rows.next()?;
    let column = headings.find("GPU_ID").or_else(|| headings.find("ID"))?;
    let mut host = "";
    let gpus = rows.filter_map(|row| {
        host = row.get(..2).filter(|start| *start != "  ").and(row.split_whitespace().next()).unwrap_or(host);
        Some((host, row.get(column..)?.split_whitespace().take(2).collect::<Vec<_>>()))
    });
    Some(gpus.collect::<HashSet<_>>().len() as u32)
}

/// Makes one line of a table of GPUs, and joins the lines that were wrapped, which go on mid-word after 21 blanks, or 26 where years are shown.
fn unwrapped(text: &str) -> Vec<String> {
    let (mut lines, mut is_in_table) = (Vec::<String>::new(), false);
    for line in text.lines() {
        is_in_table = line == GPU_TABLE || (is_in_table && !line.trim().is_empty());
        let indent = line.len() - line.trim_start_matches(' ').len();
        match lines.last_mut() {
            Some(last) if is_in_table && line != GPU_TABLE => last.extend(["\n", line]),
            Some(last) if indent >= 21 => last.push_str(&line[if indent >= 26 { 26 } else { 21 }..]),
            _ => lines.push(line.to_owned()),
        }
    }
    lines
}

fn bracketed<'a>(line: &'a str, label: &str) -> Option<&'a str> {
    let value = line.split_once(&format!("{label} <"))?.1;
    Some(value.split_once(">, ").map_or(value.trim_end_matches(['>', ';']), |(value, _)| value))
}

fn number_after(line: &str, words: &str) -> Option<i32> {
    line.split_once(words)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub(crate) fn read(text: &str, now: SystemTime, every_attempt: bool) -> Vec<JobRecord> {
    let mut records: Vec<JobRecord> = Vec::new();
    let mut earlier = Vec::new();
    let lines = unwrapped(text);
    for (line, next) in lines.iter().zip(lines.iter().skip(1).map(String::as_str).chain([""])) {
        if let Some(id) = line.strip_prefix("Job <").and_then(|rest| ids::read(rest.split_once(">,")?.0)) {
            let mut record = JobRecord::new(id, JobState::Pending);
            [record.name, record.user, record.queue, record.comment] =
                ["Job Name", "User", "Queue", "Job Description"]
                    .map(|label| bracketed(line, label).map(Into::into));
            record.account = bracketed(line, "Project").map(Into::into);
            records.push(record);
        } else if let Some(record) = records.last_mut().filter(|_| line.trim() == "RUNLIMIT") {
            record.time_limit = values::limit(next);
        } else if let Some(record) = records.last_mut().filter(|_| line.starts_with(GPU_TABLE)) {
            record.gpus = Vec::from_iter(gpus_in(line).map(|count| AllocatedGpus::new(None, count)));
        } else if let Some(record) = records.last_mut().filter(|_| line.trim_start().starts_with("CPU_T ")) {
            let cell = |heading| {
                line.split_whitespace()
                    .zip(next.split_whitespace())
                    .find(|cell| cell.0 == heading)
                    .map(|cell| cell.1)
            };
            (record.cpu_time, record.peak_memory) =
                (cell("CPU_T").and_then(values::duration), cell("MEM").and_then(values::size));
        } else if let Some(record) = records.last_mut() {
            match line.split_once(": ").and_then(|(stamp, event)| Some((values::time(stamp, now)?, event))) {
                Some((time, event)) => {
                    if is_requeue(record, event) {
                        earlier.push(end_attempt(record, time, event));
                    }
                    apply(record, time, event);
                }
                None => {
                    record.peak_memory = record
                        .peak_memory
                        .or_else(|| values::size(line.strip_prefix("MAX MEM:")?.split(';').next()?))
                }
            }
        }
    }
    records.sort_by(|a, b| (&a.id, a.submitted, a.started).cmp(&(&b.id, b.submitted, b.started)));
    // bacct has an entry for each attempt, where bhist has one for the job.
    for at in 1..records.len() {
        let (before, record) = (&records[at - 1], &records[at]);
        if (&before.id, before.submitted) == (&record.id, record.submitted) {
            records[at].attempt = record.attempt.max(before.attempt.saturating_add(1));
        }
    }
    for same in records.chunk_by_mut(|a, b| (&a.id, a.submitted) == (&b.id, b.submitted)) {
        let last = same.len() - 1;
        for (at, record) in same.iter_mut().enumerate() {
            if record.state == JobState::Pending
                && let Some(time) = record.ended
            {
                let attempt = end_attempt(record, time, "");
                if at == last {
                    earlier.push(attempt);
                } else {
                    *record = attempt;
                }
            }
        }
    }
    if every_attempt {
        records.append(&mut earlier);
        records.sort_by(|a, b| (&a.id, a.submitted, a.attempt).cmp(&(&b.id, b.submitted, b.attempt)));
    }
    for record in &mut records {
        // A request is for each host, and the allocation shows what that came to.
        if let ([requested], [given]) = (&mut record.requested_gpus[..], &record.gpus[..]) {
            requested.count = given.count;
        } else if record.requested_gpus.is_empty() {
            record.requested_gpus.clone_from(&record.gpus);
        }
    }
    records.into_iter().map(JobRecord::without_placeholders).collect()
}

fn is_dispatch(event: &str) -> bool {
    event.split(',').next().is_some_and(|start| start.to_ascii_lowercase().contains("dispatched"))
}

fn is_return_to_queue(event: &str) -> bool {
    ["Pending", "Requeued", "Job has been requeued"].iter().any(|words| event.starts_with(words))
}

/// Whether this event shows that an attempt that had started is over, and that the job runs again.
fn is_requeue(record: &JobRecord, event: &str) -> bool {
    record.started.is_some() && (is_dispatch(event) || is_return_to_queue(event))
}

/// Gives the attempt that is over, and leaves the record waiting for the next.
fn end_attempt(record: &mut JobRecord, time: SystemTime, event: &str) -> JobRecord {
    let mut attempt = record.clone();
    attempt.ended = attempt.ended.or(Some(time));
    if !attempt.state.is_final() {
        if event.to_ascii_lowercase().contains("preempt") {
            attempt.state = JobState::Preempted;
        } else {
            (attempt.state, attempt.reason) = (JobState::Cancelled, Some("requeued".into()));
        }
    }
    (record.state, record.attempt, record.reason) =
        (JobState::Pending, record.attempt.saturating_add(1), None);
    (record.started, record.ended, record.exit_code, record.signal) = (None, None, None, None);
    (record.nodes, record.gpus, record.cpu_time) = (Vec::new(), Vec::new(), None);
    attempt
}

fn apply(record: &mut JobRecord, time: SystemTime, event: &str) {
    let starts = |words: &[&str]| words.iter().any(|words| event.starts_with(words));
    if starts(&["Submitted"]) {
        (record.submitted, record.queue) =
            (Some(time), record.queue.take().or(bracketed(event, "Queue").map(Into::into)));
        let request = bracketed(event, "Requested GPU").and_then(|text| crate::gpu::parse(text).ok());
        let tasks = event.split(", ").find_map(|part| part.strip_suffix(" Task(s)")?.parse().ok());
        record.cpus = tasks;
        if let Some((request, _)) = request {
            let times = if request.scope == GpuScope::Task { tasks.unwrap_or(1) } else { 1 };
            let card = request.cards.first().cloned();
            record.requested_gpus = vec![AllocatedGpus::new(card, request.count.saturating_mul(times))];
        }
    } else if is_dispatch(event) {
        record.cpus =
            number_after(event, "Allocated ").and_then(|slots| slots.try_into().ok()).or(record.cpus);
        let hosts = event
            .split(',')
            .next()
            .unwrap_or_default()
            .split('<')
            .skip(1)
            .filter_map(|host| host.split('>').next());
        (record.state, record.started, record.nodes) = (JobState::Running, Some(time), values::hosts(hosts));
    } else if let Some((allocation, _)) =
        event.strip_prefix("External Message \"").and_then(|rest| rest.split_once("EFFECTIVE GPU REQ"))
    {
        let count = allocation
            .split(';')
            .filter_map(|host| host.split_once("gpus="))
            .map(|(_, gpus)| gpus.split(',').collect::<HashSet<_>>().len() as u32)
            .sum();
        record.gpus = vec![AllocatedGpus::new(None, count)];
    } else if is_return_to_queue(event) {
        record.state = JobState::Pending;
    } else if starts(&["Done successfully", "Completed <done>"]) {
        (record.state, record.ended) = (JobState::Completed, Some(time));
    } else if starts(&["Exited", "Completed <exit>"]) {
        record.exit_code = number_after(event, "exit code ").or(record.exit_code);
        record.signal =
            number_after(event, "by signal ").or(number_after(event, "by LSF signal ")).or(record.signal);
        record.reason =
            event.find("TERM_").map(|at| event[at..].trim_end_matches(['.', ';', ' ']).to_owned());
        (record.state, record.ended) = (values::ending(event), Some(time));
    }
    record.cpu_time = event
        .split_once("CPU time used is ")
        .and_then(|(_, time)| values::duration(time))
        .or(record.cpu_time);
}
