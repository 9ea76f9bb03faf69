//! The flags that say which jobs a command is for.

use std::time::SystemTime;

use clap::Args;
use hpc_sdk::{JobState, units::parse_duration};
use jiff::{Timestamp, ToSpan, ZonedDateTime, civil::DateTime, tz::TimeZone};

use super::parsed;

#[derive(Args, Clone)]
pub(crate) struct PickArgs {
    /// A job or array 41, a task 41_3, tasks 41_[0-3,7], or your jobs in the range 41-50
    #[arg(value_name = "ID")]
    pub(crate) ids: Vec<String>,
    /// Jobs with this name
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// Jobs in these states, such as running or failed,timeout
    #[arg(long, value_delimiter = ',', value_parser = state)]
    pub(crate) state: Vec<JobState>,
    /// Jobs in this partition or queue
    #[arg(long, alias = "partition", short_alias = 'p')]
    pub(crate) queue: Option<String>,
    /// Also past jobs, back to this time: 2h, 7d, today, yesterday or 2027-01-31
    #[arg(long, value_name = "TIME", value_parser = |text: &str| past_time(text, &ZonedDateTime::now()))]
    pub(crate) since: Option<SystemTime>,
}

/// Also takes the abbreviations of squeue.
fn state(text: &str) -> Result<JobState, String> {
    use JobState::*;
    let short = [
        ("PD", Pending),
        ("R", Running),
        ("S", Suspended),
        ("CD", Completed),
        ("F", Failed),
        ("CA", Cancelled),
        ("TO", Timeout),
        ("OOM", OutOfMemory),
        ("PR", Preempted),
        ("NF", NodeFailure),
    ];
    short
        .into_iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text))
        .map_or_else(|| parsed(text), |(_, state)| Ok(state))
}

fn past_time(text: &str, now: &ZonedDateTime) -> Result<SystemTime, &'static str> {
    const HINT: &str =
        "write how long ago, such as 2h or 7d; today or yesterday; or a date, such as 2027-01-31T09:00";
    let zone: &TimeZone = now.time_zone();
    let time = match text.trim().to_ascii_lowercase().as_str() {
        "today" => now.start_of_day(),
        "yesterday" => now.start_of_day().and_then(|today| today.checked_sub(1.day())),
        text => match parse_duration(text) {
            Ok(ago) => now.checked_sub(ago),
            Err(_) => text.parse::<DateTime>().and_then(|time| time.to_zoned_datetime(zone.clone())),
        },
    };
    match time {
        Ok(time) if time > *now => Err("that time is still to come"),
        Ok(time) => SystemTime::try_from(time.timestamp().max(Timestamp::UNIX_EPOCH)).map_err(|_| HINT),
        Err(_) => Err(HINT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_times_are_read_in_the_local_zone() {
        let now: ZonedDateTime = "2027-02-01T10:30:00+02:00[+02:00]".parse().unwrap();
        let minutes_ago = |text| {
            past_time(text, &now).ok().map(|time| {
                SystemTime::try_from(now.timestamp()).unwrap().duration_since(time).unwrap().as_secs() / 60
            })
        };
        let read = ["90m", "Today", "yesterday", "2027-02-01", "2027-02-01T09:00", "2027-02-01 09:00"]
            .map(minutes_ago);
        assert_eq!(read, [90, 630, 2070, 630, 90, 90].map(Some));
        assert_eq!(["2027-03-01", "7", "", "99999999999d"].map(minutes_ago), [None; 4]);
    }
}
