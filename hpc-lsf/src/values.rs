//! Single values as LSF writes them.

use std::time::{Duration, SystemTime};

use hpc_core::{JobState, Memory, Result, runner::Output};
use jiff::{Timestamp, ToSpan, civil::DateTime, tz::Offset};
use serde::de::DeserializeOwned;

use crate::failure;

pub(crate) fn present(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !matches!(*text, "" | "-"))
}

/// The state of a job that LSF lists as EXIT, by its TERM keyword.
pub(crate) fn ending(reason: &str) -> JobState {
    let keyword = reason.split_once("TERM_").map_or("", |(_, rest)| {
        rest.split(|c: char| !c.is_ascii_uppercase() && c != '_').next().unwrap_or(rest)
    });
    match keyword {
        "RUNLIMIT" | "CPULIMIT" | "DEADLINE" => JobState::Timeout,
        "MEMLIMIT" | "SWAP" => JobState::OutOfMemory,
        "OWNER" | "ADMIN" | "FORCE_OWNER" | "FORCE_ADMIN" | "BUCKET_KILL" | "ORPHAN_SYSTEM" => {
            JobState::Cancelled
        }
        "PREEMPT" | "WINDOW" | "LOAD" | "RC_RECLAIM" | "MC_RECALL" => JobState::Preempted,
        "REQUEUE_OWNER" | "REQUEUE_ADMIN" => JobState::Pending,
        "ZOMBIE" | "REMOVE_HUNG_JOB" => JobState::NodeFailure,
        _ => JobState::Failed,
    }
}

/// Reads `Jan  7 09:59`, with or without weekday, seconds, year and a trailing mark, in UTC.
/// With no year, it is the one that puts the time nearest before `now`, give or take the days of a forecast.
pub(crate) fn time(text: &str, now: SystemTime) -> Option<SystemTime> {
    const MONTHS: [&str; 12] =
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    let mut words = text.split_whitespace();
    let month =
        words.by_ref().take(2).find_map(|word| MONTHS.iter().position(|month| *month == word))? as i8 + 1;
    let day = words.next()?.parse().ok()?;
    let clock: Vec<i8> = words.next()?.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let in_year = |year| {
        DateTime::new(
            year,
            month,
            day,
            *clock.first()?,
            *clock.get(1)?,
            clock.get(2).copied().unwrap_or(0),
            0,
        )
        .ok()
    };
    let latest = Offset::UTC.to_datetime(Timestamp::try_from(now).ok()?).checked_add(30.days()).ok()?;
    let time = match words.next().and_then(|year| year.parse().ok()) {
        Some(year) => in_year(year),
        None => (0..8).filter_map(|back| in_year(latest.year() - back)).find(|time| *time <= latest),
    };
    Offset::UTC.to_timestamp(time?).ok()?.try_into().ok()
}

/// A time as `bhist -S` takes it, in UTC.
pub(crate) fn written(time: SystemTime) -> String {
    Offset::UTC
        .to_datetime(Timestamp::try_from(time).unwrap_or_default())
        .strftime("%Y/%m/%d/%H:%M")
        .to_string()
}

/// Reads `34 second(s)`, `4624.0 seconds` or `00:00:01`.
pub(crate) fn duration(text: &str) -> Option<Duration> {
    let seconds = text
        .split_whitespace()
        .next()?
        .split(':')
        .try_fold(0.0, |total, part| Some(total * 60.0 + part.parse::<f64>().ok()?))?;
    Duration::try_from_secs_f64(seconds).ok()
}

/// Reads a run limit, which is in minutes as in `90.0`, `90.0/hostA` and `90.0 min`, or else like `01:30:00`.
pub(crate) fn limit(text: &str) -> Option<Duration> {
    let text = text.split('/').next()?;
    let limit = if text.contains(':') { duration(text)? } else { duration(text)?.checked_mul(60)? };
    Some(limit).filter(|limit| !limit.is_zero())
}

/// Reads `9 Mbytes`, `0.01 G` or `31.7G`.
pub(crate) fn size(text: &str) -> Option<Memory> {
    text.parse().ok().filter(|size: &Memory| size.as_bytes() > 0)
}

/// The hosts in `a:a:b` or `4*a:2*b`, each once.
pub(crate) fn hosts<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names
        .filter_map(|name| present(name.rsplit('*').next()?))
        .filter(|name| seen.insert(*name))
        .map(Into::into)
        .collect()
}

/// The records of a `-json` reply, which notices may come before.
pub(crate) fn records<R: DeserializeOwned>(name: &str, output: &Output) -> Result<Vec<R>> {
    #[derive(serde::Deserialize)]
    struct Reply<R> {
        #[serde(rename = "RECORDS", default = "Vec::new")]
        records: Vec<R>,
    }
    let text = output.text();
    let start = if text.starts_with('{') { Some(0) } else { text.find("\n{") };
    let reply = start.and_then(|start| {
        serde_json::Deserializer::from_str(&text[start..]).into_iter::<Reply<R>>().next()?.ok()
    });
    reply.map(|reply| reply.records).ok_or_else(|| failure::of_query(name, output))
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use proptest::prelude::*;

    use super::*;

    fn read(text: &str, now: &str) -> String {
        Timestamp::try_from(time(text, now.parse::<Timestamp>().unwrap().try_into().unwrap()).unwrap())
            .unwrap()
            .to_string()
    }

    #[test]
    fn a_missing_year_is_the_nearest_one() {
        assert_eq!(read("Dec 31 23:59 L", "2027-01-01T00:05:00Z"), "2026-12-31T23:59:00Z");
        assert_eq!(read("Jan  2 09:00 E", "2026-12-31T00:00:00Z"), "2027-01-02T09:00:00Z");
        assert_eq!(read("Feb 29 10:00", "2025-03-01T00:00:00Z"), "2024-02-29T10:00:00Z");
        assert_eq!(read("Thu Jan  2 14:51:23 2025", "2027-01-01T00:00:00Z"), "2025-01-02T14:51:23Z");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_recent_time_survives_losing_its_year(now in 1_000_000_000u64..4_000_000_000, ago in 0u64..300 * 86_400) {
            let then = UNIX_EPOCH + Duration::from_secs(now - ago);
            let text = Timestamp::try_from(then).unwrap().strftime("%b %e %H:%M:%S").to_string();
            prop_assert_eq!(time(&text, UNIX_EPOCH + Duration::from_secs(now)), Some(then));
        }
    }
}
