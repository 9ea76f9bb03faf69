use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Limits on load and on waiting. In TOML, times are written like `"30s"` or `"5m"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The least time between polls, on average. 10 s; while nothing changes, polls are 4.5 times rarer.
    ///
    /// Where it is left as it is, each submission also earns two polls, so that each end in a chain is known at once.
    #[serde(with = "as_text")]
    pub poll_interval: Duration,
    /// The most of this client's jobs that may be queued or running. No cap by default.
    pub max_queued: Option<u32>,
    /// The most submissions in a second. No cap by default.
    pub submits_per_second: Option<f64>,
    /// The most submissions under way at once. 8.
    pub concurrent_submits: u32,
    /// The most tasks in a packed array. By default, the site's limit.
    pub max_array_tasks: Option<u32>,
    /// Whether a submission waits while the site's quota is full. If not, it fails.
    pub wait_for_room: bool,
    /// How long a submission or a cancel goes on trying while the scheduler is away. 5 minutes.
    #[serde(with = "as_text")]
    pub patience: Duration,
    /// How long history, a receipt or a log may take to appear after a job has gone. 1 minute.
    #[serde(with = "as_text")]
    pub grace: Duration,
    /// Whether a file has given `poll_interval`, perhaps with its default value.
    #[serde(skip)]
    pub(super) has_own_poll_interval: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            poll_interval: Duration::from_secs(10),
            max_queued: None,
            submits_per_second: None,
            concurrent_submits: 8,
            max_array_tasks: None,
            wait_for_room: true,
            patience: Duration::from_secs(300),
            grace: Duration::from_secs(60),
            has_own_poll_interval: false,
        }
    }
}

impl Limits {
    /// Whether `poll_interval` is a site's or a caller's own, which nothing may exceed.
    pub fn is_poll_interval_strict(&self) -> bool {
        self.has_own_poll_interval || self.poll_interval != Self::default().poll_interval
    }

    pub(super) fn validate(&self) -> Result<()> {
        let times = Duration::from_millis(10)..=Duration::from_secs(30 * 86_400);
        let checks = [
            ("poll_interval", times.contains(&self.poll_interval)),
            ("patience", self.patience <= *times.end()),
            ("grace", self.grace <= *times.end()),
            ("max_queued", self.max_queued != Some(0)),
            ("max_array_tasks", self.max_array_tasks != Some(0)),
            ("concurrent_submits", self.concurrent_submits > 0),
            ("submits_per_second", self.submits_per_second.is_none_or(|rate| rate >= 1e-6)),
        ];
        match checks.iter().find(|(_, is_sound)| !is_sound) {
            Some((name, _)) => Err(Error::new(ErrorKind::Config, "it is out of range")
                .with_field(&format!("limits.{name}"))
                .with_hint("give a value above 0, and for a time at most 30 days")),
            None => Ok(()),
        }
    }
}

mod as_text {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::units::parse_duration;

    pub(super) fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}s", time.as_secs_f64()))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
