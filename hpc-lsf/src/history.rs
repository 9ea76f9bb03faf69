//! The long forms of bhist and bacct.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use hpc_core::{AllocatedGpus, Error, ErrorKind, JobQuery, JobRecord, JobState, Listing, Result};

use crate::{
    Lsf,
    bjobs::{IDS_A_CALL, numbers},
    failure, values,
};

impl Lsf {
    /// bhist reads the latest event log. What has left that is in bacct's.
    pub(crate) async fn read_history(&self, query: &JobQuery) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut open = numbers(query);
        let since = query.since.unwrap_or_else(|| SystemTime::now() - Duration::from_secs(86_400));
        let mut refusals = Vec::new();
        for (name, options) in [("bhist", &["-a", "-l", "-UF"][..]), ("bacct", &["-l", "-UF"])] {
            let selections = match &query.ids {
                Some(_) => open.chunks(IDS_A_CALL).map(<[_]>::to_vec).collect(),
                None => vec![vec!["-S".to_owned(), format!("{},", values::written(since))]],
            };
            for selection in selections {
                match self.long_form(name, options, &selection).await {
                    Ok(text) => listing.records.extend(
                        read(&text, SystemTime::now()).into_iter().filter(|record| query.wants(&record.id)),
                    ),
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
            [first, _] => Err(Error::new(ErrorKind::Unsupported, "LSF's logs cannot be read from this host")
                .with_reply(first.reply().unwrap_or(first.cause_text()))),
            _ => Ok(listing),
        }
    }

    async fn long_form(&self, name: &str, options: &[&str], selection: &[String]) -> Result<String> {
        let gpus = self.settings().await?.has_fix_pack(11).then_some("-gpu");
        let output = self
            .ask(name, options.iter().copied().chain(gpus).chain(selection.iter().map(String::as_str)))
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

pub(crate) fn read(text: &str, now: SystemTime) -> Vec<JobRecord> {
    let mut records: Vec<JobRecord> = Vec::new();
    let lines = unwrapped(text);
    for (line, next) in lines.iter().zip(lines.iter().skip(1).map(String::as_str).chain([""])) {
        if let Some(id) = line.strip_prefix("Job <").and_then(|rest| rest.split_once(">,")?.0.parse().ok()) {
            let mut record = JobRecord::new(id, JobState::Pending);
            [record.name, record.user, record.queue, record.comment] =
                ["Job Name", "User", "Queue", "Job Description"]
                    .map(|label| bracketed(line, label).map(Into::into));
            records.push(record);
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
                Some((time, event)) => apply(record, time, event),
                None => {
                    record.peak_memory = record
                        .peak_memory
                        .or_else(|| values::size(line.strip_prefix("MAX MEM:")?.split(';').next()?))
                }
            }
        }
    }
    records.sort_by(|a, b| (&a.id, a.submitted).cmp(&(&b.id, b.submitted)));
    records.into_iter().map(JobRecord::without_placeholders).collect()
}

fn apply(record: &mut JobRecord, time: SystemTime, event: &str) {
    let starts = |words: &[&str]| words.iter().any(|words| event.starts_with(words));
    if starts(&["Submitted"]) {
        (record.submitted, record.queue) =
            (Some(time), record.queue.take().or(bracketed(event, "Queue").map(Into::into)));
    } else if event.split(',').next().is_some_and(|start| start.to_ascii_lowercase().contains("dispatched")) {
        let hosts = event
            .split(',')
            .next()
            .unwrap_or_default()
            .split('<')
            .skip(1)
            .filter_map(|host| host.split('>').next());
        record.attempt += u32::from(record.started.replace(time).is_some());
        (record.state, record.nodes, record.exit_code, record.signal) =
            (JobState::Running, values::hosts(hosts), None, None);
    } else if let Some((allocation, _)) =
        event.strip_prefix("External Message \"").and_then(|rest| rest.split_once("EFFECTIVE GPU REQ"))
    {
        let count = allocation
            .split(';')
            .filter_map(|host| host.split_once("gpus="))
            .map(|(_, gpus)| gpus.split(',').collect::<HashSet<_>>().len() as u32)
            .sum();
        record.gpus = vec![AllocatedGpus::new(None, count)];
    } else if starts(&["Pending", "Requeued", "Job has been requeued"]) {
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
