//! Following the logs of many tasks at once.

use futures_util::{Stream, StreamExt, stream};

use super::{Job, Log, LogFollower};
use crate::{JobId, Result};

/// A line that has grown to this length is given out before its end.
const LONGEST_LINE: usize = 64 << 10;

/// One task's log, in whole lines.
struct Lines {
    task: Job,
    log: Log,
    last_lines: Option<usize>,
    follower: Option<LogFollower>,
    unfinished: Vec<u8>,
}

impl Lines {
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let follower = match &mut self.follower {
            Some(follower) => follower,
            None => {
                // Thousands may be waiting, so none looks at its file before it starts.
                let last_lines = self.last_lines.filter(|_| !self.task.state().is_waiting());
                let mut events = self.task.events();
                while self.task.state().is_waiting() && events.next().await.is_some() {}
                let follower = self.task.follow_logs(self.log).await?;
                self.follower.insert(last_lines.into_iter().fold(follower, LogFollower::last_lines))
            }
        };
        while self.unfinished.len() < LONGEST_LINE
            && let Some(bytes) = follower.next().await?
        {
            self.unfinished.extend(bytes);
            if let Some(end) = self.unfinished.iter().rposition(|byte| *byte == b'\n') {
                let rest = self.unfinished.split_off(end + 1);
                return Ok(Some(std::mem::replace(&mut self.unfinished, rest)));
            }
        }
        if self.unfinished.is_empty() {
            return Ok(None);
        }
        self.unfinished.push(b'\n');
        Ok(Some(std::mem::take(&mut self.unfinished)))
    }

    /// It ends after an error.
    fn into_stream(self) -> impl Stream<Item = Result<(JobId, Vec<u8>)>> + Unpin {
        Box::pin(stream::try_unfold(self, |mut lines| async move {
            Ok(lines.next().await?.map(|bytes| ((lines.task.id().clone(), bytes), lines)))
        }))
    }
}

impl Job {
    /// Follows a log of each of these jobs and tasks, until all have ended. Each item is one or more whole lines of one.
    ///
    /// Those that have ended come first, in order. With `last_lines`, only so many of the lines that each has already
    /// written are given. An error ends the one log that it is about.
    ///
    /// ```
    /// use futures_util::StreamExt;
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let folder = tempfile::tempdir().unwrap();
    /// let spec = JobSpec::shell("echo task $HPC_ARRAY_INDEX").array(Array::new(3)).workdir(folder.path());
    /// let array = Client::new(Local::new()).submit(spec).await?;
    /// let mut output = Job::follow_all(array.tasks(), Log::Stdout, None);
    /// while let Some((id, lines)) = output.next().await.transpose()? {
    ///     assert_eq!(lines, format!("task {}\n", id.index().unwrap()).as_bytes());
    /// }
    /// # Ok(()) }
    /// ```
    pub fn follow_all(
        tasks: Vec<Self>,
        log: Log,
        last_lines: Option<usize>,
    ) -> impl Stream<Item = Result<(JobId, Vec<u8>)>> + Send + Unpin {
        let lines =
            move |task| Lines { task, log, last_lines, follower: None, unfinished: Vec::new() }.into_stream();
        let (ended, open): (Vec<Self>, Vec<Self>) =
            tasks.into_iter().partition(|task| task.state().is_final());
        stream::iter(ended).flat_map(lines).chain(stream::select_all(open.into_iter().map(lines)))
    }
}
