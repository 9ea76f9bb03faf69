//! Following a log as it grows.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep, timeout};

use super::{Job, Log, cluster::Site, logs::is_device};
use crate::{Error, ErrorKind, JobRecord, JobState, Result, StartFailure, clock};

const CHUNK_BYTES: u64 = 8 << 20;
const SEARCH_BYTES: u64 = 256 << 10;
/// So much of what has been shown is read again each time, to notice a log that was written anew.
const OVERLAP_BYTES: usize = 4096;
/// How far the clocks of this host, the scheduler and the file server may be apart.
const CLOCK_LEEWAY: Duration = Duration::from_secs(60);
/// How often a follower may ask the scheduler itself. Later changes come with the client's own polls.
const MOST_QUESTIONS: u8 = 4;

/// Reads a log as it grows. Following adds next to nothing to the load on the scheduler.
#[derive(Debug)]
pub struct LogFollower {
    job: Job,
    log: Log,
    path: Option<PathBuf>,
    /// The job's state and attempt when `path` was looked up. A pattern can mean another file after either changes.
    path_found_at: Option<(JobState, u32)>,
    /// Whether the log keeps what earlier jobs wrote.
    is_appended_to: bool,
    /// Whether the spec put the job's number in the path. `None` if only the scheduler knows the pattern.
    is_named_by_id: Option<bool>,
    position: Position,
    /// How many of the lines that are there at the first read are wanted, if not all.
    last_lines: Option<usize>,
    questions_left: u8,
    /// When the file had last been written, as the scheduler was last asked whose it is.
    asked_about: Option<SystemTime>,
    pause: Duration,
    missing_since: Option<Instant>,
}

#[derive(Debug)]
enum Position {
    /// The file, if there is one, is still an earlier job's, and was last seen with this size.
    NotStarted {
        size: u64,
    },
    Reading(Cursor),
}

#[derive(Debug)]
struct Cursor {
    offset: u64,
    /// The bytes before `offset`.
    overlap: Vec<u8>,
    /// When the file was last written, as of the last bytes that were read.
    modified: SystemTime,
    /// The latest attempt whose start has been taken into account.
    attempt: u32,
}

enum Read {
    Bytes(Vec<u8>),
    Nothing,
    NoFile,
}

impl Cursor {
    fn at(offset: u64) -> Self {
        Self { offset, overlap: Vec::new(), modified: SystemTime::UNIX_EPOCH, attempt: 0 }
    }
}

fn has_run(record: &JobRecord) -> bool {
    let has_opened_logs = !matches!(record.start_failure, Some(StartFailure::Log | StartFailure::Workdir));
    // A pool's task fails so when its worker cannot start.
    let was_never_placed =
        record.start_failure.is_some() && record.started.is_none() && record.nodes.is_empty();
    has_opened_logs
        && !was_never_placed
        && (record.state == JobState::Completed || record.exit_code.is_some())
}

/// Searches a part of a file backwards, so that the size of a log does not matter.
async fn start_of_last_lines(site: &Site, path: &Path, part: Range<u64>, count: usize) -> Result<u64> {
    if count == 0 {
        return Ok(part.end);
    }
    // The last byte belongs to the last line, whether or not it ends it.
    let (mut end, mut left) = (part.end.saturating_sub(1), count);
    while end > part.start {
        let start = end.saturating_sub(SEARCH_BYTES).max(part.start);
        let Some(chunk) = site.files.read(path, Some(start), end - start).await? else { break };
        for (place, _) in chunk.bytes.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            left -= 1;
            if left == 0 {
                return Ok(start + place as u64 + 1);
            }
        }
        end = start;
    }
    Ok(part.start)
}

impl LogFollower {
    pub(super) async fn new(job: Job, log: Log) -> Result<Self> {
        let streams = job.streams()?;
        let by_the_spec = streams.as_ref().is_some_and(|streams| streams.are_appended_to);
        let streams = streams.filter(|streams| !streams.are_native);
        Ok(Self {
            is_named_by_id: streams.map(|streams| log.path_in(&streams).has_number()),
            is_appended_to: by_the_spec || job.client.capabilities().await?.appends_to_logs,
            job,
            log,
            path: None,
            path_found_at: None,
            position: Position::NotStarted { size: 0 },
            last_lines: None,
            questions_left: MOST_QUESTIONS,
            asked_about: None,
            pause: Duration::ZERO,
            missing_since: None,
        })
    }

    /// Skips all but so many of the lines that have been written already, as `tail -n` does.
    pub fn last_lines(self, count: usize) -> Self {
        Self { last_lines: Some(count), ..self }
    }

    /// The next bytes, or `None` once the job has ended and all is read. Dropping the future loses none.
    ///
    /// # Errors
    ///
    /// Those of [`Job::logs`] and [`Job::wait`].
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        self.follow(true).await
    }

    /// The next bytes that are there already, without waiting for the job.
    ///
    /// # Errors
    ///
    /// Those of [`Job::logs`].
    pub async fn next_written(&mut self) -> Result<Option<Vec<u8>>> {
        self.follow(false).await
    }

    async fn follow(&mut self, waits: bool) -> Result<Option<Vec<u8>>> {
        let client = self.job.client.clone();
        let site = client.0.cluster.site().await?;
        let (shortest, longest) = if site.files.is_remote() { (500, 3000) } else { (20, 500) };
        loop {
            // Taken before the read, so that the last read comes after the last write.
            let record = self.job.record();
            let has_ended = record.state.is_final();
            match self.read(site).await {
                Ok(Read::Bytes(bytes)) => {
                    self.pause = Duration::ZERO;
                    return Ok(Some(bytes));
                }
                Ok(Read::NoFile) if has_ended && has_run(&record) => {
                    self.allow_for_a_late_file(site, &record)?
                }
                Ok(_) if has_ended || !waits => return Ok(None),
                Err(error) if has_ended || !waits || !error.is_temporary() => return Err(error),
                Ok(_) | Err(_) => {}
            }
            self.pause =
                (self.pause * 3 / 2).clamp(Duration::from_millis(shortest), Duration::from_millis(longest));
            if has_ended {
                sleep(self.pause).await;
            } else if let Ok(Err(error)) = timeout(self.pause, self.job.wait()).await {
                return Err(error);
            }
        }
    }

    /// A shared file system can be slow to show a file. The error comes once the grace is over.
    fn allow_for_a_late_file(&mut self, site: &Site, record: &JobRecord) -> Result<()> {
        let Some(path) = &self.path else { return Err(self.job.has_no_log_path()) };
        let since_end = record.ended.and_then(clock::since).unwrap_or_default();
        let waited = self.missing_since.get_or_insert_with(Instant::now).elapsed().max(since_end);
        let is_written_elsewhere = !site.is_in_process() || site.rules().passes_specs_on;
        if is_written_elsewhere && waited < self.job.client.profile().limits.grace {
            return Ok(());
        }
        let hint = match self.job.rank {
            0 => "logs must be on a file system that this host, or the SSH host, shares with the nodes",
            _ => "check that the job had that many ranks, which count from 0",
        };
        let error = Error::new(ErrorKind::NotFound, "there is no such file here");
        Err(error.during(format!("read {}", path.display())).with_hint(hint))
    }

    async fn read(&mut self, site: &Site) -> Result<Read> {
        if let Position::Reading(_) = self.position {
            let read = self.read_on(site).await?;
            // The old file has been read to its end before a new attempt's takes its place.
            if matches!(read, Read::Bytes(_)) || !self.find_path().await? {
                return Ok(read);
            }
            self.position = Position::NotStarted { size: 0 };
        }
        let looked = self.look_for_the_start(site).await?;
        // What a job writes from now on is new.
        self.last_lines = None;
        match looked {
            Some(read) => Ok(read),
            None => self.read_on(site).await,
        }
    }

    async fn read_on(&mut self, site: &Site) -> Result<Read> {
        let (Position::Reading(cursor), Some(path)) = (&mut self.position, &self.path) else {
            return Ok(Read::Nothing);
        };
        // A new attempt that emptied the log may write the very same text again.
        if let Some(start) = self.job.first().start_receipt()
            && start.attempt > cursor.attempt
        {
            if start.logs_were_empty[self.log.index()] && Some(cursor.modified) < start.started {
                *cursor = Cursor::at(0);
            }
            cursor.attempt = start.attempt;
        }
        loop {
            let from = cursor.offset - cursor.overlap.len() as u64;
            let Some(chunk) = site.files.read(path, Some(from), CHUNK_BYTES).await? else {
                // The job may have moved its own log.
                return Ok(Read::Nothing);
            };
            let Some(new) = chunk.bytes.strip_prefix(&cursor.overlap[..]) else {
                *cursor = Cursor { attempt: cursor.attempt, ..Cursor::at(0) };
                continue;
            };
            if new.is_empty() {
                return Ok(Read::Nothing);
            }
            cursor.offset += new.len() as u64;
            cursor.overlap = chunk.bytes[chunk.bytes.len().saturating_sub(OVERLAP_BYTES)..].to_vec();
            cursor.modified = chunk.modified;
            return Ok(Read::Bytes(new.to_vec()));
        }
    }

    /// Moves on to reading once the file is known to be this job's. Until then, it gives what there is to say.
    async fn look_for_the_start(&mut self, site: &Site) -> Result<Option<Read>> {
        self.find_path().await?;
        let Some(path) = self.path.clone() else { return Ok(Some(Read::NoFile)) };
        if is_device(&path) {
            return Ok(Some(Read::Nothing));
        }
        // The state comes first: if the job has started by now, then what is seen next is its own.
        let has_started = self.has_surely_started();
        let Some(chunk) = site.files.read(&path, Some(0), 0).await? else { return Ok(Some(Read::NoFile)) };
        if !has_started && !self.may_be_own(chunk.modified) {
            let submitted = self.job.first().origin.submitted;
            if submitted.is_none_or(|time| chunk.modified + Duration::from_secs(1) > time)
                && self.asked_about.replace(chunk.modified) != Some(chunk.modified)
                && self.ask_the_scheduler().await?
            {
                return Box::pin(self.look_for_the_start(site)).await;
            }
            if matches!(self.job.state(), JobState::Pending | JobState::Held)
                && Some(chunk.modified) < submitted
            {
                self.position = Position::NotStarted { size: chunk.size };
            }
            return Ok(Some(Read::Nothing));
        }
        let mut offset = 0;
        if let (true, Position::NotStarted { size }) = (self.is_appended_to, &self.position) {
            let found = self.job.found_logs().await;
            offset = found.map_or(*size, |found| found.offsets[self.log.index()]);
        }
        if offset > chunk.size {
            offset = 0;
        }
        if let Some(count) = self.last_lines {
            offset = start_of_last_lines(site, &path, offset..chunk.size, count).await?;
        }
        self.position = Position::Reading(Cursor::at(offset));
        Ok(None)
    }

    /// Looks the path up if it may have changed, and says whether it has.
    async fn find_path(&mut self) -> Result<bool> {
        let record = self.job.record();
        let now = Some((record.state, record.attempt));
        if self.path_found_at == now {
            return Ok(false);
        }
        let mut path = self.job.known_log_path(self.log).await?;
        if path.is_none() && self.questions_left == MOST_QUESTIONS && self.ask_the_scheduler().await? {
            path = self.job.known_log_path(self.log).await?;
        }
        self.path_found_at = now;
        let is_new = path.is_some() && path != self.path && !self.is_same_file(path.as_ref());
        if is_new {
            self.path = path;
        }
        Ok(is_new)
    }

    /// The node and the scheduler can spell one file's path in two ways.
    fn is_same_file(&self, other: Option<&PathBuf>) -> bool {
        let is_reading = matches!(self.position, Position::Reading(_));
        is_reading
            && self.path.as_ref().and_then(|path| path.file_name()) == other.and_then(|path| path.file_name())
    }

    /// Refreshes the job's record, and says whether it has.
    async fn ask_the_scheduler(&mut self) -> Result<bool> {
        if self.questions_left == 0 {
            return Ok(false);
        }
        self.job.status().await?;
        self.questions_left -= 1;
        Ok(true)
    }

    fn has_surely_started(&self) -> bool {
        let record = self.job.record();
        self.job.first().start_receipt().is_some() || record.attempt > 0 || has_run(&record)
    }

    /// Whether a file that was last written at this time can only be this job's.
    fn may_be_own(&self, modified: SystemTime) -> bool {
        let (record, origin) = (self.job.record(), &self.job.first().origin);
        let has_own_name = self.is_named_by_id.unwrap_or_else(|| {
            let name = self.path.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
            name.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.parse() == Ok(record.id.number()))
        });
        if has_own_name && origin.submitted.is_some_and(|time| modified + CLOCK_LEEWAY >= time) {
            return true;
        }
        match (record.state, record.started) {
            (JobState::Pending | JobState::Held, _) => false,
            // Start times are whole seconds, and an earlier job may have written in that same second.
            (_, Some(started)) => {
                let has_had_time =
                    record.state.is_final() || clock::since(started).is_some_and(|age| age.as_secs() >= 2);
                modified >= started + Duration::from_secs(u64::from(!has_had_time))
            }
            (state, None) => state == JobState::Running || state == JobState::Lost,
        }
    }
}
