use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A signal that can be sent to a job. The job script passes each on to the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`.
    Hup,
    /// `SIGINT`.
    Int,
    /// `SIGQUIT`.
    Quit,
    /// `SIGKILL`, which cannot be caught.
    Kill,
    /// `SIGUSR1`, the usual request to write a checkpoint.
    Usr1,
    /// `SIGUSR2`.
    Usr2,
    /// `SIGTERM`.
    Term,
    /// `SIGURG`.
    Urg,
}

const SIGNALS: [(Signal, &str, i32); 8] = [
    (Signal::Hup, "HUP", 1),
    (Signal::Int, "INT", 2),
    (Signal::Quit, "QUIT", 3),
    (Signal::Kill, "KILL", 9),
    (Signal::Usr1, "USR1", 10),
    (Signal::Usr2, "USR2", 12),
    (Signal::Term, "TERM", 15),
    (Signal::Urg, "URG", 23),
];

impl Signal {
    /// The name without `SIG`.
    pub fn name(self) -> &'static str {
        SIGNALS[self as usize].1
    }

    /// The number on Linux.
    pub fn number(self) -> i32 {
        SIGNALS[self as usize].2
    }

    pub(crate) fn catchable() -> impl Iterator<Item = Self> {
        SIGNALS.iter().map(|entry| entry.0).filter(|signal| *signal != Self::Kill)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Reads `USR1`, `sigusr1` or `10`.
impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let found = SIGNALS.iter().find(|entry| entry.1 == name || name.parse() == Ok(entry.2));
        found.map(|entry| entry.0).ok_or_else(|| {
            Error::invalid("signal", format!("{text:?} is not a signal that a job can be sent"))
                .with_hint(format!("use one of {}", SIGNALS.map(|entry| entry.1).join(", ")))
        })
    }
}
