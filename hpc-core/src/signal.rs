use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

macro_rules! signals {
    ($($variant:ident $name:literal $number:literal,)*) => {
        /// A signal that can be sent to a job. `USR1` is the usual request to write a checkpoint.
        ///
        /// The job script passes each on to the program, except for `KILL`, which ends the whole job.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "UPPERCASE")]
        #[non_exhaustive]
        pub enum Signal {
            $(#[doc = concat!("`SIG", $name, "`.")] $variant,)*
        }

        /// Each signal with its name and its number on Linux, in the order of the enum.
        const SIGNALS: &[(Signal, &str, i32)] = &[$((Signal::$variant, $name, $number),)*];
    };
}

signals! {
    Hup "HUP" 1,
    Int "INT" 2,
    Quit "QUIT" 3,
    Kill "KILL" 9,
    Usr1 "USR1" 10,
    Usr2 "USR2" 12,
    Term "TERM" 15,
    Urg "URG" 23,
    Ill "ILL" 4,
    Trap "TRAP" 5,
    Abrt "ABRT" 6,
    Bus "BUS" 7,
    Fpe "FPE" 8,
    Segv "SEGV" 11,
    Pipe "PIPE" 13,
    Alrm "ALRM" 14,
    Cont "CONT" 18,
    Tstp "TSTP" 20,
    Ttin "TTIN" 21,
    Ttou "TTOU" 22,
    Xcpu "XCPU" 24,
    Xfsz "XFSZ" 25,
    Vtalrm "VTALRM" 26,
    Prof "PROF" 27,
    Winch "WINCH" 28,
    Io "IO" 29,
    Pwr "PWR" 30,
    Sys "SYS" 31,
}

impl Signal {
    /// The name without `SIG`.
    pub fn name(self) -> &'static str {
        SIGNALS[self as usize].1
    }

    /// The number on Linux.
    pub fn number(self) -> i32 {
        SIGNALS[self as usize].2
    }

    /// The names of those that the job script can catch.
    pub(crate) fn passed_on() -> impl Iterator<Item = &'static str> {
        SIGNALS.iter().filter(|entry| entry.0 != Self::Kill).map(|entry| entry.1)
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
            Error::invalid("signal", format!("{text:?} is not a signal that a job can be sent")).with_hint(
                format!("use one of {}", Vec::from_iter(SIGNALS.iter().map(|entry| entry.1)).join(", ")),
            )
        })
    }
}
