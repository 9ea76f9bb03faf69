//! Standard input for a job that runs elsewhere.

use std::path::PathBuf;

use super::Client;
use crate::{Error, ErrorKind, JobSpec, Memory, Result, shell::quote};

const MOST_BYTES: Memory = Memory::mib(256);

/// Bytes for a job's standard input, which may go on coming while the job runs.
///
/// They are kept in a private file in the job's working directory, up to 256 MiB, so each task and each attempt reads
/// them from the start. Dropping this leaves the file.
///
/// ```
/// use hpc_core::prelude::*;
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// # let folder = tempfile::tempdir().unwrap();
/// let (client, spec) = (Client::new(Local::new()), JobSpec::new("sort").workdir(folder.path()));
/// let mut input = client.open_input(&spec).await?;
/// let job = client.submit(input.connect(spec)).await?;
///
/// input.write(b"pear\napple\n").await?;
/// input.close().await?;
/// job.wait().await?;
/// input.remove().await?;
/// assert_eq!(job.logs(Log::Stdout).await?, "apple\npear\n");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct JobInput {
    client: Client,
    path: PathBuf,
    size: u64,
    is_closed: bool,
}

impl Client {
    /// Begins the standard input of a job that is about to be submitted. See [`JobInput`].
    ///
    /// If the future is dropped, an empty file may be left.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the spec's working directory cannot be written.
    pub async fn open_input(&self, spec: &JobSpec) -> Result<JobInput> {
        let name = format!(".hpc-input-{}", uuid::Uuid::new_v4().simple());
        let path = self.0.cluster.site().await?.workdir(spec)?.join(name);
        let mut input = JobInput { client: self.clone(), path, size: 0, is_closed: false };
        input.write(&[]).await.map(|()| input)
    }
}

impl JobInput {
    /// The file whose presence says that there is no more. It is empty unless the input was cut short.
    fn end_path(&self) -> PathBuf {
        self.path.with_extension("end")
    }

    async fn append(&self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        let appended = self.client.0.cluster.site().await?.files.append(path, bytes).await;
        appended.map_err(|error| {
            error.during("pass on the job's input").with_hint("use a working directory that you can write")
        })
    }

    /// Has a job read this input. Until it is closed, the job waits for more.
    pub fn connect(&self, mut spec: JobSpec) -> JobSpec {
        if self.is_closed {
            return spec.stdin(&self.path);
        }
        let [path, end] =
            [&self.path, &self.end_path()].map(|path| quote(&path.to_string_lossy()).into_owned());
        // Opening the file and its folder again makes NFS look for changes.
        let follow = format!(
            "while : <{path} && {{ : <\"$(dirname {path})\"; [ -e {end} ]; ended=$?; cat; }} || exit; ((ended)); do sleep 0.2; done"
        );
        // The program must not take a part of its input for the whole.
        let stop = format!("[ -s {end} ] && cat {end} >&2 && kill -s TERM $$ && sleep 60");
        let reader = format!("set +e; PATH=/usr/bin:/bin:$PATH; {{ {follow}; }} 2>/dev/null; {stop}");
        spec.setup.push(format!("exec <{path} && exec < <({reader})"));
        spec
    }

    /// Adds bytes. If the future is dropped, they may still be added.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the file cannot be written. [`Invalid`](ErrorKind::Invalid) past 256 MiB in all: the
    /// job then gets no more, and is stopped by TERM if it reads that far.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.size += bytes.len() as u64;
        if self.size > MOST_BYTES.as_bytes() {
            self.append(self.end_path(), b"hpc: the program has read to the limit of its piped input\n")
                .await?;
            return Err(Error::new(ErrorKind::Invalid, format!("it is over the limit of {MOST_BYTES}"))
                .during("pass on more of the job's input")
                .with_hint("if the job needs it all, save it on the cluster, and give the file as `stdin`"));
        }
        self.append(self.path.clone(), bytes).await
    }

    /// Ends the input.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the working directory cannot be written.
    pub async fn close(&mut self) -> Result<()> {
        self.append(self.end_path(), &[]).await?;
        self.is_closed = true;
        Ok(())
    }

    /// Deletes the input, once the job has ended.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if it cannot be deleted.
    pub async fn remove(self) -> Result<()> {
        self.client.0.cluster.site().await?.files.remove(vec![self.end_path(), self.path]).await
    }
}
