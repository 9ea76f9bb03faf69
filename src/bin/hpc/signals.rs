//! The signals that ask the command to stop.

use hpc_sdk::{Error, ErrorKind, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The exit code for a terminal that was closed.
pub(crate) const HANGUP: u8 = 129;

pub(crate) struct Stops {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
}

impl Stops {
    pub(crate) async fn listen() -> Result<Self> {
        let listen = |kind| {
            signal(kind)
                .map_err(|error| Error::new(ErrorKind::Io, error.to_string()).during("listen for Ctrl-C"))
        };
        Ok(Self {
            interrupt: listen(SignalKind::interrupt())?,
            terminate: listen(SignalKind::terminate())?,
            hangup: if ignores_hangup().await { None } else { Some(listen(SignalKind::hangup())?) },
        })
    }

    /// Waits for one, and gives the exit code for it.
    pub(crate) async fn next(&mut self) -> u8 {
        let hangup = async { self.hangup.as_mut()?.recv().await };
        tokio::select! {
            _ = self.interrupt.recv() => 130,
            _ = self.terminate.recv() => 143,
            Some(()) = hangup => HANGUP,
        }
    }
}

/// HUP is the lowest bit of the mask.
async fn ignores_hangup() -> bool {
    let status = tokio::fs::read_to_string("/proc/self/status").await.unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 == 1)
}
