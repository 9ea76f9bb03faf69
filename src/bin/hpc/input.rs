//! Passing the standard input of `hpc run` on to its job.

use std::{
    io::{self, IsTerminal, Read},
    time::Duration,
};

use hpc_sdk::{Client, Error, JobInput, JobSpec, Result};
use tokio::{sync::mpsc, time::timeout};

/// Most pipes have ended by then, and their job needs no process that waits for more.
const ENDS_WITHIN: Duration = Duration::from_millis(100);
const READ_BYTES: usize = 64 << 10;
const READS_A_WRITE: usize = 64;

pub(crate) struct PipedInput {
    reads: mpsc::Receiver<io::Result<Vec<u8>>>,
    /// What was read before the job was submitted.
    first: Vec<u8>,
    pub(crate) to_job: JobInput,
    has_ended: bool,
}

impl PipedInput {
    /// `None` if the input is a terminal or is empty.
    pub(crate) async fn open(client: &Client, spec: &JobSpec) -> Result<Option<Self>> {
        if io::stdin().is_terminal() {
            return Ok(None);
        }
        let (mut reads, mut first, mut has_ended) = (read_on_a_thread(), Vec::new(), false);
        // An input that has ended unread, such as /dev/null, says so at once.
        if let Ok(read) = timeout(ENDS_WITHIN, reads.recv()).await {
            let Some(read) = read else { return Ok(None) };
            first = read.map_err(cannot_read)?;
            has_ended = timeout(ENDS_WITHIN, closed(&reads)).await.is_ok();
        }
        let to_job = match client.open_input(spec).await {
            Ok(to_job) => to_job,
            // Many programs leave a pipe open that they never write to.
            Err(_) if first.is_empty() => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut input = Self { reads, first, to_job, has_ended: false };
        if has_ended && let Err(error) = input.pass_on().await {
            let _ = input.to_job.remove().await;
            return Err(error);
        }
        Ok(Some(input))
    }

    /// Returns once the input has ended.
    pub(crate) async fn pass_on(&mut self) -> Result<()> {
        let mut bytes = std::mem::take(&mut self.first);
        while !self.has_ended {
            if !bytes.is_empty() {
                self.to_job.write(&std::mem::take(&mut bytes)).await?;
            }
            let mut reads = Vec::new();
            if self.reads.recv_many(&mut reads, READS_A_WRITE).await == 0 {
                self.to_job.close().await?;
                self.has_ended = true;
            }
            for read in reads {
                bytes.extend(read.map_err(cannot_read)?);
            }
        }
        Ok(())
    }
}

fn cannot_read(error: io::Error) -> Error {
    Error::io("read standard input", &error).with_hint("if the job needs none, add </dev/null")
}

async fn closed<T>(reads: &mpsc::Receiver<T>) {
    while !reads.is_closed() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A read that never returns must not keep the runtime from shutting down, as one of its own would.
fn read_on_a_thread() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, reads) = mpsc::channel(READS_A_WRITE);
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let read = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|count| buffer[..count].to_vec()),
            };
            let has_failed = read.is_err();
            if sender.blocking_send(read).is_err() || has_failed {
                return;
            }
        }
    });
    reads
}
