//! Single values as Slurm writes them, in text and in JSON alike.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use hpc_core::{JobId, JobRecord, JobState, JobState::*, NodeState, Signal, StartFailure, Tag, hostlist};

/// `None` for each of Slurm's ways of saying nothing.
pub(crate) fn present(text: &str) -> Option<&str> {
    Some(text).filter(|text| {
        !matches!(*text, "" | "(null)" | "N/A" | "None" | "none" | "None assigned" | "Unknown")
    })
}

pub(crate) fn owned(text: &str) -> Option<String> {
    present(text).map(str::to_owned)
}

/// The tag in sbatch's command line, which accounting has even where a comment is replaced or not kept.
pub(crate) fn tag_in(submit_line: &str) -> Option<Tag> {
    Tag::within(submit_line.split_once(" --comment=")?.1)
}

fn state_of(word: &str) -> Option<JobState> {
    Some(match word {
        "PENDING" | "REQUEUED" | "REQUEUE_FED" => Pending,
        "REQUEUE_HOLD" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => Held,
        // A job that is completing may yet be requeued, and its files may not be written out.
        "RUNNING" | "CONFIGURING" | "COMPLETING" | "SIGNALING" | "STAGE_OUT" | "RESIZING"
        | "POWER_UP_NODE" => Running,
        "SUSPENDED" | "STOPPED" => Suspended,
        "COMPLETED" => Completed,
        "FAILED" => Failed,
        "CANCELLED" => Cancelled,
        "TIMEOUT" | "DEADLINE" => Timeout,
        "OUT_OF_MEMORY" => OutOfMemory,
        "PREEMPTED" => Preempted,
        "NODE_FAIL" | "BOOT_FAIL" => NodeFailure,
        _ => return None,
    })
}

/// A state, which JSON may follow with flags.
pub(crate) fn state<'a>(words: impl IntoIterator<Item = &'a str>) -> JobState {
    let mut words = words.into_iter();
    let base = words.next().and_then(|first| state_of(first.split(' ').next()?.trim_end_matches('+')));
    let flagged = |state: JobState, flag| match (state_of(flag), state) {
        _ if flag == "REVOKED" => Unknown,
        (Some(Held), _) | (Some(Suspended), Running) => state_of(flag).unwrap_or(state),
        (Some(flagged @ (Pending | Running)), _) if state.is_final() => flagged,
        _ => state,
    };
    base.map_or(Unknown, |base| words.fold(base, flagged))
}

/// A record from a state with its flags, and a reason.
pub(crate) fn record<'a>(id: JobId, words: impl IntoIterator<Item = &'a str>, reason: &str) -> JobRecord {
    let mut words = words.into_iter().peekable();
    let first = words.peek().copied().unwrap_or_default();
    let by_whom = first.split_once(' ').unwrap_or_default().1;
    let state = match state(words) {
        Unknown => return JobRecord::new(id, Unknown).with_reason(first),
        state => state,
    };
    let is_held = state == Pending
        && (reason.contains("JobHeld") || reason.contains("held") || reason == "JobHoldMaxRequeue");
    let mut record = JobRecord::new(id, if is_held { Held } else { state });
    record.reason = owned(reason).or_else(|| present(by_whom).map(|by_whom| format!("cancelled {by_whom}")));
    record
}

/// Whether a job that shows as `COMPLETING` has been requeued, so that its count is already the next attempt's.
///
/// Slurm then gives the times of a waiting job, whose end is a forecast: its start plus its limit.
pub(crate) fn awaits_next_attempt(record: &JobRecord) -> bool {
    let forecast = record.started.zip(record.time_limit).and_then(|(start, limit)| start.checked_add(limit));
    record.attempt > 0 && (record.ended.is_none() || record.ended == forecast)
}

/// A time limit in JSON, where the two highest values mean that there is none.
pub(crate) fn limit(minutes: u64) -> Option<Duration> {
    (1..u64::from(u32::MAX) - 1).contains(&minutes).then(|| Duration::from_secs(minutes * 60))
}

/// An exit code and a signal, from `3:0` or a wait status.
pub(crate) fn exit(text: &str) -> (Option<i32>, Option<i32>) {
    match text.split_once(':') {
        Some((code, signal)) => (code.parse().ok(), signal.parse().ok()),
        None => text.parse().map_or((None, None), wait_status),
    }
}

pub(crate) fn wait_status(status: u64) -> (Option<i32>, Option<i32>) {
    match (status & 0x7f) as i32 {
        _ if status > 0xffff => (None, None),
        0 => (Some((status >> 8) as i32), None),
        signal => (None, Some(signal)),
    }
}

/// Reads the signals by which Slurm, and after it `job_script/job.sh`, tell of a program that could not start.
pub(crate) fn with_start_failure(mut record: JobRecord) -> JobRecord {
    let failure = match (record.state, record.signal) {
        (Failed, Some(53)) => StartFailure::Log,
        (Failed, Some(54)) => StartFailure::Workdir,
        (Failed, Some(55)) => StartFailure::Module,
        (Failed, Some(56)) => StartFailure::Environment,
        (Failed, Some(57)) => StartFailure::Gpu,
        (Failed, Some(58)) => StartFailure::Image,
        (Failed, Some(59)) => StartFailure::ContainerRuntime,
        (Failed, Some(signal @ (60 | 61))) => {
            record.state = if signal == 60 { Timeout } else { Preempted };
            record.reason = Some("its last attempt was stopped before it had finished".into());
            record.signal = None;
            return record;
        }
        // Slurm writes a status of 1 for a job whose node told it nothing, which reads as HUP.
        (NodeFailure, Some(1)) => {
            record.signal = None;
            return record;
        }
        _ => return record,
    };
    (record.start_failure, record.reason) = (Some(failure), Some(failure.to_string()));
    if failure != StartFailure::Log {
        (record.exit_code, record.signal) = (Some(1), None);
    }
    record
}

/// Slurm knows only some signals by name.
pub(crate) fn signal_word(signal: Signal) -> String {
    use Signal::{Hup, Int, Kill, Quit, Term, Urg, Usr1, Usr2};
    match signal {
        Hup | Int | Quit | Kill | Usr1 | Usr2 | Term | Urg => signal.name().to_owned(),
        _ => signal.number().to_string(),
    }
}

pub(crate) fn time(epoch: u64) -> Option<SystemTime> {
    (1..u64::from(u32::MAX) - 1).contains(&epoch).then(|| UNIX_EPOCH + Duration::from_secs(epoch))
}

pub(crate) fn time_in(text: &str) -> Option<SystemTime> {
    time(text.parse().ok()?)
}

/// Reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
pub(crate) fn duration(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |part: &str| {
        part.bytes().all(|b| b.is_ascii_digit() || b == b'.').then(|| part.parse::<f64>().ok())?
    };
    let parts: Vec<f64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let units: &[f64] = match (days, parts.len()) {
        (None, 1 | 2) => &[60.0, 1.0],
        (_, 1..=3) => &[3600.0, 60.0, 1.0],
        _ => return None,
    };
    let seconds: f64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
    Duration::try_from_secs_f64(days.map_or(Some(0.0), number)? * 86_400.0 + seconds).ok()
}

pub(crate) fn nodes(list: &str) -> Vec<String> {
    present(list).and_then(|list| hostlist::expand(list).ok()).unwrap_or_default()
}

/// Reads a state such as `mixed+drain`, `drained*` or `idle~`, or the words of a list.
pub(crate) fn node_state(text: &str) -> NodeState {
    let text = text.to_ascii_lowercase();
    let has =
        |starts: &[&str]| text.split('+').any(|word| starts.iter().any(|start| word.starts_with(start)));
    if has(&["drain", "maint", "fail", "reboot_issued"]) || text.contains('$') {
        NodeState::Drained
    } else if has(&["down", "not_responding", "no_respond", "inval", "future", "unk"]) || text.contains('*') {
        NodeState::Down
    } else if has(&["reserved"]) {
        NodeState::Reserved
    } else if has(&["powered_down", "powering_down"]) || text.contains(['~', '%']) {
        NodeState::PoweredOff
    } else {
        NodeState::Up
    }
}

/// The file that a job's file name pattern means. `raw_id` is the id that Slurm gives an array task itself.
pub(crate) fn log_file(pattern: &str, workdir: &str, record: &JobRecord, raw_id: u64) -> Option<PathBuf> {
    let mut path = String::new();
    let mut rest = present(pattern)?;
    // One backslash turns every pattern off, and is itself dropped unless it is doubled.
    if rest.contains('\\') {
        let parts: Vec<String> = rest.split(r"\\").map(|part| part.replace('\\', "")).collect();
        return Some(Path::new(workdir).join(parts.join("\\")));
    }
    while let Some((before, after)) = rest.split_once('%') {
        path.push_str(before);
        let (digits, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let padded = |number: u64| format!("{number:0width$}", width = digits.parse().unwrap_or(0).min(10));
        let index = u64::from(record.id.index().unwrap_or(u32::MAX - 1));
        let value = match after.chars().next() {
            Some('%') => "%".to_owned(),
            Some('A') => padded(record.id.number()),
            Some('a') => padded(index),
            Some('b') => padded(index % 10),
            // Waiting tasks share one record, and get ids of their own only as they start.
            Some('j' | 'J') if record.id.index().is_some() && matches!(record.state, Pending | Held) => {
                return None;
            }
            Some('j' | 'J') => padded(raw_id),
            Some('n' | 't') => padded(0),
            Some('r') => padded(record.attempt.into()),
            Some('s') => "batch".to_owned(),
            Some('x') => record.name.clone()?,
            Some('u') => record.user.clone()?,
            Some('N') => record.nodes.first()?.clone(),
            Some('S') => return None,
            _ => {
                path.extend(["%", digits]);
                rest = after;
                continue;
            }
        };
        path += &value;
        rest = &after[1..];
    }
    Some(Path::new(workdir).join(path + rest))
}

/// Sets where a job's output is. Slurm says nothing for the defaults.
pub(crate) fn set_logs(record: &mut JobRecord, [stdout, stderr, workdir]: [&str; 3], raw_id: u64) {
    let default = if record.id.index().is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    // Waiting tasks share a record, in which some releases have filled in the index as "none".
    let path = |pattern: &str| log_file(&pattern.replace("4294967294", "%a"), workdir, record, raw_id);
    (record.stdout, record.stderr) = (path(present(stdout).unwrap_or(default)), path(stderr));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(words: &[&str], reason: &str) -> JobState {
        record(JobId::new(1), words.iter().copied(), reason).state
    }

    #[test]
    fn states_flags_and_reasons_are_read_together() {
        assert_eq!(state(&["CANCELLED by 1042"], ""), Cancelled);
        assert_eq!(state(&["PENDING"], "launch failed requeued held"), Held);
        assert_eq!(state(&["PENDING", "REQUEUED"], "BeginTime"), Pending);
        assert_eq!(state(&["NODE_FAIL", "COMPLETING"], ""), Running);
        assert_eq!(state(&["PENDING", "COMPLETING"], ""), Pending);
        let unknown = record(JobId::new(1), ["HIBERNATING"], "");
        assert_eq!((unknown.state, unknown.reason.as_deref()), (Unknown, Some("HIBERNATING")));
    }

    #[test]
    fn exit_codes_come_as_pairs_or_wait_statuses() {
        assert_eq!([exit("3:0").0, exit("768").0, exit("35072").0], [Some(3), Some(3), Some(137)]);
        assert_eq!([exit("0:9").1, exit("9").1, exit("4021").1], [Some(9), Some(9), Some(53)]);
    }

    #[test]
    fn a_bare_pair_is_minutes_and_seconds() {
        let seconds = |text| duration(text).map(|time| time.as_secs());
        assert_eq!(
            ["4:00", "2-12", "90", "1-00:00:01", "UNLIMITED"].map(seconds),
            [Some(240), Some(216_000), Some(5400), Some(86_401), None]
        );
    }
}
