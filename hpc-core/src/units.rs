//! Sizes and lengths of time, as people type them.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// An amount of memory. Every unit is binary: `G`, `GB` and `GiB` all mean 1024 MiB.
///
/// ```
/// use hpc_core::Memory;
///
/// assert_eq!("1.5GB".parse::<Memory>()?, Memory::mib(1536));
/// assert_eq!(Memory::gib(40).to_string(), "40G");
/// assert!("40".parse::<Memory>().is_err());
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Memory(u64);

const UNITS: [&str; 6] = ["B", "K", "M", "G", "T", "P"];

impl Memory {
    /// This many bytes.
    pub const fn bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// This many KiB.
    pub const fn kib(kib: u64) -> Self {
        Self(kib.saturating_mul(1 << 10))
    }

    /// This many MiB.
    pub const fn mib(mib: u64) -> Self {
        Self(mib.saturating_mul(1 << 20))
    }

    /// This many GiB.
    pub const fn gib(gib: u64) -> Self {
        Self(gib.saturating_mul(1 << 30))
    }

    /// The size in bytes.
    pub const fn as_bytes(self) -> u64 {
        self.0
    }

    /// The size in MiB, rounded up.
    pub const fn as_mib(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }

    /// Reads a size in which a bare number counts `unit`s, as in a scheduler's own text.
    pub fn parse_in(text: &str, unit: Self) -> Result<Self> {
        Self::read(text, Some(unit))
    }

    fn read(text: &str, bare_unit: Option<Self>) -> Result<Self> {
        let refuse = || {
            Error::new(ErrorKind::Invalid, format!("{text:?} is not a size"))
                .with_hint("write a number and a unit, such as 512M or 10G")
        };
        let (number, unit) = split_number(text.trim());
        let unit = unit.trim().to_ascii_uppercase();
        let factor = if unit.is_empty() {
            bare_unit.ok_or_else(refuse)?.0
        } else {
            let is_spelling =
                |name: &&str| matches!(unit.strip_prefix(name), Some("" | "B" | "IB" | "BYTES" | "YTES"));
            1 << (10 * UNITS.iter().position(is_spelling).ok_or_else(refuse)?)
        };
        if let Ok(whole) = number.parse::<u64>() {
            return whole.checked_mul(factor).map(Self).ok_or_else(refuse);
        }
        let bytes = number.parse::<f64>().map_err(|_| refuse())? * factor as f64;
        if bytes < u64::MAX as f64 { Ok(Self(bytes.ceil() as u64)) } else { Err(refuse()) }
    }
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

impl FromStr for Memory {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text, None)
    }
}

/// Exact, in the largest unit that divides the size. `{:#}` rounds to one decimal instead.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |power: &usize| {
            self.0 >> (10 * power) > 0 && (f.alternate() || self.0.is_multiple_of(1 << (10 * power)))
        };
        let power = (0..UNITS.len()).rfind(fits).unwrap_or(0);
        match 1u64 << (10 * power) {
            unit if self.0.is_multiple_of(unit) => write!(f, "{}{}", self.0 / unit, UNITS[power]),
            unit => write!(f, "{:.1}{}", self.0 as f64 / unit as f64, UNITS[power]),
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::ops::Mul<u32> for Memory {
    type Output = Self;

    fn mul(self, factor: u32) -> Self {
        Self(self.0.saturating_mul(factor.into()))
    }
}

/// Reads `90m`, `2h30m`, `1.5d`, `HH:MM:SS` or `D-HH:MM:SS`.
///
/// `90` and `1:30` are refused, because Slurm and LSF read them differently.
///
/// ```
/// use hpc_core::units::parse_duration;
///
/// assert_eq!(parse_duration("1h 30m")?, parse_duration("01:30:00")?);
/// assert!(parse_duration("1:30").is_err());
/// # Ok::<(), hpc_core::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    let seconds = match text.trim().split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => {
            seconds_in_units(&format!("{}h{minutes}m{seconds}s", hours.replacen('-', "d", 1)))
        }
        [with_units] if !with_units.is_empty() => seconds_in_units(with_units),
        _ => None,
    };
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::new(ErrorKind::Invalid, format!("{text:?} is not a length of time"))
            .with_hint("write units, such as 90m or 2h, or HH:MM:SS")
    })
}

fn seconds_in_units(mut text: &str) -> Option<f64> {
    let mut total = 0.0;
    while !text.is_empty() {
        let (number, rest) = split_number(text);
        let (unit, rest) = rest.split_at(rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len()));
        let factor = match unit.trim().to_ascii_lowercase().as_str() {
            "ms" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86400.0,
            _ => return None,
        };
        total += number.parse::<f64>().ok()? * factor;
        text = rest;
    }
    Some(total)
}

/// Writes whole seconds the way [`parse_duration`] reads them, such as `1d2h` or `45s`.
pub fn format_duration(duration: Duration) -> String {
    let total = duration.as_secs();
    let parts = [(total / 86400, "d"), (total / 3600 % 24, "h"), (total / 60 % 60, "m"), (total % 60, "s")];
    let text: String = parts.iter().filter(|(n, _)| *n > 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if text.is_empty() { "0s".to_owned() } else { text }
}

/// Whole minutes, rounded up: neither Slurm nor LSF counts a limit in seconds.
pub fn whole_minutes(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(60_000_000_000).try_into().unwrap_or(u64::MAX)
}
