//! When to poll, and how much to ask. Nothing here waits or reads a clock.

use std::time::Duration;

use tokio::time::Instant;

use super::table::FEW;
use crate::{Error, ErrorKind, profile::Limits};

/// The pause before each early poll. Slurm knows of an end about 25 ms after the receipt, and an epilog can take seconds.
pub(super) const EARLY_PAUSES: [Duration; 4] = [
    Duration::from_millis(40),
    Duration::from_millis(120),
    Duration::from_millis(900),
    Duration::from_secs(4),
];

/// Polls that may come at once after a quiet spell.
const BURST: u32 = 10;
/// The part of the burst that regular polls leave for jobs that are seen to end.
const RESERVE: u32 = 6;
/// Early polls that each submission earns on top of the budget, and how many can be saved up.
const EARNED_BY_A_SUBMISSION: u32 = 2;
const MOST_EARNED: u32 = 8;
/// The lightest query does not show a hold or a second attempt, so some polls of few jobs ask for more.
const DETAILS_EVERY: usize = 8;
/// A poll of very many jobs weighs on the scheduler, so each so many add an interval to the pause.
const JOBS_AN_INTERVAL: usize = 20_000;
/// On average, a poll asks about no more waiting jobs than this.
const WAITING_JOBS_A_POLL: usize = 1_000;
/// A failure that will not pass by itself reaches those who wait once it has come this often in a row.
const PERSISTENT: u32 = 3;

/// What a poll asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Poll {
    /// Full records of the jobs that seem to be ending.
    Early,
    /// The states of the jobs that are not waiting.
    Started,
    /// The states of all jobs.
    States,
    /// Full records of all jobs.
    Details,
}

pub(super) struct Schedule {
    interval: Duration,
    patience: Duration,
    /// The load budget is a token bucket, kept as the time at which it will be full again.
    budget_full_at: Instant,
    /// `None` where the profile's interval is a hard limit.
    earned: Option<u32>,
    pause: Duration,
    regular: Option<Instant>,
    early: Option<Instant>,
    polls: usize,
    failures: u32,
    last_answer: Instant,
    unreadable_since: Option<Instant>,
}

fn earliest(time: Option<Instant>, other: Instant) -> Option<Instant> {
    Some(time.map_or(other, |time| time.min(other)))
}

impl Schedule {
    pub(super) fn new(limits: &Limits, now: Instant) -> Self {
        Self {
            interval: limits.poll_interval,
            patience: limits.patience,
            budget_full_at: now,
            earned: (!limits.is_poll_interval_strict()).then_some(0),
            pause: limits.poll_interval,
            regular: None,
            early: None,
            polls: 0,
            failures: 0,
            last_answer: now,
            unreadable_since: None,
        }
    }

    /// Starts afresh after a time with no job to follow. The budget stays, so that short jobs cannot overspend.
    pub(super) fn restart(&mut self, now: Instant) {
        (self.pause, self.regular, self.early) = (self.interval, Some(now + self.interval), None);
        (self.polls, self.failures, self.last_answer, self.unreadable_since) = (0, 0, now, None);
    }

    /// Has a regular poll come within this time, and those after it at short pauses.
    pub(super) fn poll_within(&mut self, time: Duration, now: Instant) {
        self.pause = self.pause.min(time.max(self.interval / 10));
        self.regular = earliest(self.regular, now + time);
    }

    /// Asks for an early poll, for jobs that have had this many.
    pub(super) fn poll_early(&mut self, polls_so_far: u8, now: Instant) {
        if let Some(pause) = EARLY_PAUSES.get(usize::from(polls_so_far)) {
            self.early = earliest(self.early, now + *pause);
        }
    }

    /// The first time from `wanted` on at which the budget allows a poll, with so many at once.
    fn paid_for(&self, wanted: Instant, burst: u32) -> Instant {
        self.budget_full_at
            .checked_sub(self.interval * (burst - 1))
            .map_or(wanted, |earliest| earliest.max(wanted))
    }

    pub(super) fn next_poll(&self) -> Option<Instant> {
        let regular = self.regular.map(|time| self.paid_for(time, BURST - RESERVE));
        let early =
            self.early.map(|time| if self.earned > Some(0) { time } else { self.paid_for(time, BURST) });
        regular.into_iter().chain(early).min()
    }

    /// Counts a submission, which weighs more on the scheduler than the polls that it earns.
    pub(super) fn earn(&mut self) {
        self.earned = self.earned.map(|polls| (polls + EARNED_BY_A_SUBMISSION).min(MOST_EARNED));
    }

    /// Counts a poll against what has been earned, or else against the load budget.
    pub(super) fn spend(&mut self, poll: Poll, now: Instant) {
        match &mut self.earned {
            Some(earned @ 1..) if poll == Poll::Early => *earned -= 1,
            _ => self.budget_full_at = self.budget_full_at.max(now) + self.interval,
        }
    }

    /// Says what the poll that is due asks for, with so many jobs followed.
    pub(super) fn begin(&mut self, jobs: usize, keeps_ended_jobs: Duration, now: Instant) -> Poll {
        self.early = None;
        let is_paid_for = self.paid_for(now, BURST - RESERVE) <= now || self.earned.unwrap_or(0) == 0;
        if self.regular.take_if(|time| *time <= now && is_paid_for).is_none() {
            return Poll::Early;
        }
        self.polls += 1;
        // After a long silence an id may have passed to another job, which only a full record shows.
        let was_silent = now - self.last_answer > keeps_ended_jobs.max(self.interval * 12);
        if was_silent || (jobs <= FEW && self.polls.is_multiple_of(DETAILS_EVERY)) {
            Poll::Details
        } else if self.polls.is_multiple_of((jobs / WAITING_JOBS_A_POLL).max(1)) {
            Poll::States
        } else {
            Poll::Started
        }
    }

    /// Plans the next regular poll after one that has or has not shown changes.
    pub(super) fn finish(&mut self, poll: Poll, jobs: usize, has_changes: bool, now: Instant) {
        if poll == Poll::Early {
            return;
        }
        let mut longest = self.interval * 9 / 2;
        if has_changes {
            longest = longest.min(self.interval.saturating_mul(1 + (jobs / JOBS_AN_INTERVAL) as u32));
        }
        self.pause = (self.pause * 2).min(longest);
        self.regular = earliest(self.regular, now + self.pause);
    }

    pub(super) fn note_answer(&mut self, now: Instant) {
        (self.failures, self.last_answer, self.unreadable_since) = (0, now, None);
    }

    /// Counts a failed poll, and says whether those who wait should be told. An outage is waited out.
    pub(super) fn note_failure(&mut self, error: &Error, now: Instant) -> bool {
        if error.kind() == ErrorKind::Protocol {
            return now - *self.unreadable_since.get_or_insert(now) >= self.patience;
        }
        self.failures = if error.is_temporary() { 0 } else { self.failures + 1 };
        if (1..PERSISTENT).contains(&self.failures) {
            self.regular = earliest(self.regular, now + self.interval / 10);
        }
        self.failures >= PERSISTENT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEEPS: Duration = Duration::from_secs(300);

    fn started() -> (Schedule, Instant) {
        let now = Instant::now();
        let mut schedule = Schedule::new(&Limits::default(), now);
        schedule.restart(now);
        (schedule, now)
    }

    /// The second and the first letters of each of the first polls.
    fn polls(first: u64, jobs: usize, has_changes: bool, count: usize) -> String {
        let (mut schedule, start) = started();
        schedule.poll_within(Duration::from_secs(first), start);
        let mut polls = Vec::new();
        for _ in 0..count {
            let now = schedule.next_poll().unwrap();
            let poll = schedule.begin(jobs, KEEPS, now);
            schedule.spend(poll, now);
            schedule.note_answer(now);
            schedule.finish(poll, jobs, has_changes, now);
            polls.push(format!(
                "{}{}",
                (now - start).as_secs(),
                if poll == Poll::States { String::new() } else { format!(":{poll:?}") }
            ));
        }
        polls.join(" ")
    }

    #[test]
    fn regular_polls_slow_down_with_quiet_and_with_size() {
        for ((first, jobs, has_changes, count), expected) in [
            ((10, 1, false, 8), "10 30 70 115 160 205 250 295:Details"),
            ((10, 101, true, 8), "10 20 30 40 50 60 70 80"),
            ((1, 1, true, 7), "1 3 7 15 25 35 45"),
            ((10, 3_000, true, 4), "10:Started 20:Started 30 40:Started"),
            ((10, 40_000, true, 3), "10:Started 30:Started 60:Started"),
        ] {
            assert_eq!(polls(first, jobs, has_changes, count), expected);
        }
    }

    #[test]
    fn early_polls_come_at_once_until_the_burst_is_spent() {
        let (mut schedule, mut now) = started();
        let mut waits = Vec::new();
        for _ in 0..11 {
            schedule.poll_early(0, now);
            let due = schedule.next_poll().unwrap();
            waits.push((due - now).as_millis());
            now = due;
            let poll = schedule.begin(1, KEEPS, now);
            assert_eq!(poll == Poll::Early, waits.len() <= 10);
            schedule.spend(poll, now);
        }
        assert_eq!((&waits[..10], waits[10] > 9000), (&[40; 10][..], true));
    }

    #[test]
    fn submissions_earn_their_polls_unless_the_interval_is_the_profiles_own() {
        let own: crate::Profile = "[limits]\npoll_interval = '10s'".parse().unwrap();
        for (limits, is_prompt) in [(Limits::default(), true), (own.limits, false)] {
            let mut now = Instant::now();
            let mut schedule = Schedule::new(&limits, now);
            let mut longest = Duration::ZERO;
            for _ in 0..25 {
                schedule.earn();
                schedule.poll_early(0, now);
                let due = schedule.next_poll().unwrap();
                (longest, now) = (longest.max(due - now), due);
                let poll = schedule.begin(1, KEEPS, now);
                schedule.spend(poll, now);
            }
            assert_eq!(longest == EARLY_PAUSES[0], is_prompt);
        }
    }

    #[test]
    fn a_long_silence_is_followed_by_full_records() {
        let (mut schedule, now) = started();
        assert_eq!(schedule.begin(50_000, KEEPS, now + KEEPS * 2), Poll::Details);
    }

    #[test]
    fn waiters_are_told_of_failures_that_will_not_pass() {
        // The kind, and at which of failures a minute apart they are first told.
        for (kind, expected) in
            [(ErrorKind::Auth, Some(2)), (ErrorKind::Protocol, Some(5)), (ErrorKind::Unavailable, None)]
        {
            let (mut schedule, now) = started();
            let is_told = |minute: &u64| {
                schedule.note_failure(&Error::new(kind, ""), now + Duration::from_secs(minute * 60))
            };
            assert_eq!((0..100).find(is_told), expected, "{kind:?}");
        }
    }
}
