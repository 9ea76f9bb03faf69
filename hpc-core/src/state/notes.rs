//! What was submitted and how it ended. Jobs run without these notes, so a line that cannot be read is skipped.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::File,
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::{
    record::FoundLogs,
    shards::{self, Lines, Topic},
    trace::Trace,
};
use crate::{Array, JobId, JobRecord, JobState, StartFailure, Streams, Tag, files::is_missing};

/// A submission that is about to be sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub(crate) at: SystemTime,
    /// The clusters that a native option sends it to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) clusters: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) array: Option<Array>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    /// Format 1 did not store it.
    pub(crate) workdir: Option<String>,
    /// Whether its job is sure to look at its fence, given that it can reach it.
    pub(crate) is_fenced: bool,
    /// Whether it is sent held. Format 1 did not store it.
    pub(crate) is_held: Option<bool>,
    /// For one with keys, the name of the lock that its sender holds until it has an answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sender: Option<String>,
}

/// What became of a submission.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Accepted {
        id: JobId,
        at: SystemTime,
    },
    /// It was refused, or never sent.
    NotQueued,
    /// It got no reply and was given up. Should it be queued after all, that job is not the user's.
    Void,
}

/// A submission, as far as it is known.
#[derive(Clone, Debug)]
pub(crate) struct Submitted {
    pub(crate) tag: Tag,
    pub(crate) intent: Intent,
    pub(crate) answer: Option<Answer>,
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NotedEnd {
    pub(crate) state: JobState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) signal: Option<i32>,
    #[serde(default)]
    pub(crate) attempt: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) failure: Option<(StartFailure, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) logs: Option<Box<FoundLogs>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) gpus: Vec<crate::SeenGpu>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rank: Option<Box<crate::FailedRank>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) trace: Option<Arc<Trace>>,
}

impl NotedEnd {
    pub(crate) fn of(record: &JobRecord, logs: Option<FoundLogs>) -> Self {
        Self {
            state: record.state,
            code: record.exit_code,
            signal: record.signal,
            attempt: record.attempt,
            failure: record.start_failure.map(|failure| (failure, record.reason.clone().unwrap_or_default())),
            logs: logs.map(Box::new),
            gpus: record.seen_gpus.clone(),
            rank: record.failed_rank.clone(),
            trace: record.trace.clone(),
        }
    }

    pub(crate) fn record(&self, id: &JobId) -> JobRecord {
        let (start_failure, reason) = self.failure.clone().unzip();
        JobRecord {
            exit_code: self.code,
            signal: self.signal,
            attempt: self.attempt,
            start_failure,
            seen_gpus: self.gpus.clone(),
            failed_rank: self.rank.clone(),
            trace: self.trace.clone(),
            reason,
            ..JobRecord::new(id.clone(), self.state)
        }
    }
}

/// Something that happened to a job, or to a task or the whole of an array.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TaskEvent {
    Cancelled,
    Requeued,
    Held,
    Released,
    /// It was first found to have left the queue, with no evidence of how it ended.
    Missing(SystemTime),
    Ended(NotedEnd),
}

/// What those events add up to, for one job or task.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TaskNotes {
    pub(crate) was_cancelled: bool,
    /// `None` if it has been neither held nor released since its submission.
    pub(crate) is_held: Option<bool>,
    pub(crate) missing_since: Option<SystemTime>,
    pub(crate) end: Option<NotedEnd>,
}

impl TaskNotes {
    fn apply(&mut self, event: &TaskEvent) {
        match event {
            TaskEvent::Cancelled => self.was_cancelled = true,
            TaskEvent::Requeued => *self = Self { is_held: Some(false), ..Self::default() },
            TaskEvent::Held => self.is_held = Some(true),
            TaskEvent::Released => self.is_held = Some(false),
            TaskEvent::Missing(time) => self.missing_since = self.missing_since.or(Some(*time)),
            TaskEvent::Ended(end) => {
                // A second client that sees the same end finds the receipt gone.
                let (logs, trace) =
                    self.end.take().map(|first| (first.logs, first.trace)).unwrap_or_default();
                self.end = Some(NotedEnd {
                    logs: end.logs.clone().or(logs),
                    trace: end.trace.clone().or(trace),
                    ..end.clone()
                });
            }
        }
    }
}

/// The notes of all the tasks of one job.
#[derive(Debug, Default)]
pub(crate) struct JobNotes {
    whole: TaskNotes,
    tasks: HashMap<u32, TaskNotes>,
}

impl JobNotes {
    fn apply(&mut self, index: Option<u32>, event: &TaskEvent) {
        if let Some(index) = index {
            return self.tasks.entry(index).or_insert_with(|| self.whole.clone()).apply(event);
        }
        self.whole.apply(event);
        for task in self.tasks.values_mut() {
            task.apply(event);
        }
    }

    pub(crate) fn of(&self, id: &JobId) -> &TaskNotes {
        id.index().and_then(|index| self.tasks.get(&index)).unwrap_or(&self.whole)
    }
}

/// What only a handle needs of a submission.
#[derive(Debug, Default)]
pub(crate) struct Details {
    /// Those of each task of a packed array, or the one set that all tasks share.
    streams: Vec<Arc<Streams>>,
    /// By the task of a packed array, or with no index for the whole job.
    keys: HashMap<Option<u32>, Arc<str>>,
}

impl Details {
    pub(crate) fn streams_of(&self, id: &JobId) -> Option<Arc<Streams>> {
        self.streams.get(if self.streams.len() == 1 { 0 } else { id.index()? as usize }).cloned()
    }

    pub(crate) fn key_of(&self, id: &JobId) -> Option<Arc<str>> {
        self.keys.get(&id.index()).or_else(|| self.keys.get(&None)).cloned()
    }
}

/// The command line of each task of a packed array, or the one that all tasks share.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Commands(pub(crate) Vec<Arc<str>>);

impl Commands {
    pub(crate) fn of(&self, id: &JobId) -> Option<Arc<str>> {
        self.0.get(if self.0.len() == 1 { 0 } else { id.index()? as usize }).cloned()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Note {
    Intent(Intent),
    Answer(Answer),
    /// By the scheduler's clock, when a sweep first found it gone from the queue. `None` takes that back.
    Gone(Option<SystemTime>),
    /// It only leads from a label, or the list of void submissions, to the tag.
    Listed,
    HasId(JobId),
    Tasks(JobId, Vec<(Option<u32>, TaskEvent)>),
    Streams(Vec<Arc<Streams>>),
    Keys(Vec<(Option<u32>, Arc<str>)>),
    Commands(Commands),
}

/// Only the events of a job that was submitted some other way have no tag.
#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) tag: Option<Tag>,
    pub(super) note: Note,
}

/// Each has its own shards, so that a large array's ends do not slow the look-up of an id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Table {
    Submissions,
    Ids,
    Lists,
    Tasks,
    Details,
    Commands,
}

impl Table {
    pub(super) const ALL: [Self; 6] =
        [Self::Ids, Self::Lists, Self::Tasks, Self::Details, Self::Commands, Self::Submissions];

    pub(super) fn path(self, folder: &Path, shard: usize) -> PathBuf {
        let name = match self {
            Self::Submissions => "submissions",
            Self::Ids => "ids",
            Self::Lists => "lists",
            Self::Tasks => "tasks",
            Self::Details => "details",
            Self::Commands => "commands",
        };
        folder.join(format!("{name}-{shard}.rows"))
    }
}

fn void_list() -> Topic {
    Topic::named("void", "")
}

fn tasks_topic(id: &JobId, tag: Option<&Tag>) -> Topic {
    tag.map_or_else(|| Topic::of_id(id), Topic::of_tag)
}

/// Notes to be written together.
#[derive(Default)]
pub(crate) struct Draft(BTreeMap<Table, Lines>);

impl Draft {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, table: Table, topic: Topic, tag: Option<&Tag>, note: Note) {
        self.0.entry(table).or_default().push(topic, &Row { tag: tag.cloned(), note });
    }

    pub(crate) fn intent(&mut self, tag: &Tag, intent: &Intent) {
        self.push(Table::Submissions, Topic::of_tag(tag), Some(tag), Note::Intent(intent.clone()));
        self.push(Table::Lists, Topic::named("label", tag.label()), Some(tag), Note::Listed);
    }

    pub(crate) fn streams(&mut self, tag: &Tag, streams: Vec<Arc<Streams>>) {
        self.push(Table::Details, Topic::of_tag(tag), Some(tag), Note::Streams(streams));
    }

    pub(crate) fn commands(&mut self, tag: &Tag, commands: Commands) {
        self.push(Table::Commands, Topic::of_tag(tag), Some(tag), Note::Commands(commands));
    }

    pub(crate) fn keys(&mut self, tag: &Tag, keys: Vec<(Option<u32>, Arc<str>)>) {
        if !keys.is_empty() {
            self.push(Table::Details, Topic::of_tag(tag), Some(tag), Note::Keys(keys));
        }
    }

    pub(crate) fn answer(&mut self, tag: &Tag, answer: &Answer) {
        self.push(Table::Submissions, Topic::of_tag(tag), Some(tag), Note::Answer(answer.clone()));
        match answer {
            Answer::Accepted { id, .. } => {
                self.push(Table::Ids, Topic::of_id(id), Some(tag), Note::HasId(id.clone()))
            }
            Answer::Void => self.push(Table::Lists, void_list(), Some(tag), Note::Listed),
            Answer::NotQueued => {}
        }
    }

    /// The events of one job's tasks share a row.
    pub(crate) fn events<'a>(
        &mut self,
        events: impl IntoIterator<Item = (&'a JobId, Option<&'a Tag>, TaskEvent)>,
    ) {
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for (id, tag, event) in events {
            jobs.entry((id.whole(), tag)).or_default().push((id.index(), event));
        }
        for ((id, tag), events) in jobs {
            self.push(Table::Tasks, tasks_topic(&id, tag), tag, Note::Tasks(id, events));
        }
    }

    pub(super) fn append_to(self, folder: &Path) -> io::Result<()> {
        for (table, lines) in self.0 {
            for (shard, mut bytes) in lines.0 {
                // This ends a line that a crash cut short.
                bytes.insert(0, b'\n');
                shards::create(&table.path(folder, shard), File::options().append(true))?
                    .write_all(&bytes)?;
            }
        }
        Ok(())
    }
}

fn submissions_in(rows: Vec<Row>) -> BTreeMap<Tag, Submitted> {
    let mut found = BTreeMap::new();
    for row in rows {
        match (row.tag, row.note) {
            (Some(tag), Note::Intent(intent)) => {
                found.entry(tag.clone()).or_insert(Submitted { tag, intent, answer: None });
            }
            (Some(tag), Note::Answer(answer)) => {
                found.entry(tag).and_modify(|submitted| submitted.answer = Some(answer));
            }
            _ => {}
        }
    }
    found
}

/// Reads the notes in a folder. Its methods block.
pub(crate) struct Notes<'a>(pub(super) &'a Path);

impl Notes<'_> {
    pub(super) fn scan(&self, table: Table, shard: usize, each: impl FnMut(&[u8])) -> io::Result<()> {
        match File::open(table.path(self.0, shard)) {
            Err(error) if is_missing(&error) => Ok(()),
            file => shards::for_each_line(BufReader::with_capacity(1 << 16, file?), each),
        }
    }

    fn rows(&self, table: Table, topics: impl IntoIterator<Item = Topic>) -> io::Result<Vec<Row>> {
        let mut rows = Vec::new();
        for (shard, wanted) in shards::by_shard(topics) {
            self.scan(table, shard, |line| {
                if wanted.has(line) {
                    rows.extend(shards::parse(line));
                }
            })?;
        }
        Ok(rows)
    }

    pub(crate) fn submissions(&self, tags: &[Tag]) -> io::Result<BTreeMap<Tag, Submitted>> {
        Ok(submissions_in(self.rows(Table::Submissions, tags.iter().map(Topic::of_tag))?))
    }

    /// The latest submission that got each of these ids, by whole id.
    pub(crate) fn latest_with_ids(&self, ids: &[JobId]) -> io::Result<HashMap<JobId, Submitted>> {
        let mut tags = HashMap::new();
        for row in self.rows(Table::Ids, ids.iter().map(Topic::of_id))? {
            if let (Some(tag), Note::HasId(id)) = (row.tag, row.note) {
                tags.insert(id, tag);
            }
        }
        let submissions = self.submissions(&tags.values().cloned().collect::<Vec<_>>())?;
        Ok(tags.into_iter().filter_map(|(id, tag)| Some((id, submissions.get(&tag)?.clone()))).collect())
    }

    pub(crate) fn labelled(&self, label: &str) -> io::Result<Vec<Submitted>> {
        let rows = self.rows(Table::Lists, [Topic::named("label", label)])?;
        let tags: Vec<Tag> =
            rows.into_iter().filter_map(|row| row.tag).filter(|tag| tag.label() == label).collect();
        Ok(self.submissions(&tags)?.into_values().collect())
    }

    /// Every submission that is remembered.
    pub(crate) fn all_submissions(&self) -> io::Result<Vec<Submitted>> {
        let mut rows = Vec::new();
        for shard in 0..shards::SHARDS {
            self.scan(Table::Submissions, shard, |line| rows.extend(shards::parse::<Row>(line)))?;
        }
        Ok(submissions_in(rows).into_values().collect())
    }

    pub(crate) fn commands(&self, tags: &[Tag]) -> io::Result<HashMap<Tag, Commands>> {
        let mut found = HashMap::new();
        for row in self.rows(Table::Commands, tags.iter().map(Topic::of_tag))? {
            if let (Some(tag), Note::Commands(commands)) = (row.tag, row.note) {
                found.insert(tag, commands);
            }
        }
        Ok(found)
    }

    pub(crate) fn void_tags(&self) -> io::Result<HashSet<Tag>> {
        Ok(self.rows(Table::Lists, [void_list()])?.into_iter().filter_map(|row| row.tag).collect())
    }

    /// The notes of these jobs, by whole id and tag.
    pub(crate) fn jobs(
        &self,
        jobs: &[(JobId, Option<Tag>)],
    ) -> io::Result<HashMap<(JobId, Option<Tag>), JobNotes>> {
        let mut found = HashMap::<_, JobNotes>::new();
        for row in self.rows(Table::Tasks, jobs.iter().map(|(id, tag)| tasks_topic(id, tag.as_ref())))? {
            let Note::Tasks(id, events) = row.note else { continue };
            let notes = found.entry((id, row.tag)).or_default();
            for (index, event) in events {
                notes.apply(index, &event);
            }
        }
        Ok(found)
    }

    /// The ids that any note gives for these submissions.
    pub(crate) fn ids_of(&self, tags: &[Tag]) -> io::Result<HashMap<Tag, JobId>> {
        let mut ids = HashMap::new();
        for table in [Table::Tasks, Table::Submissions] {
            for row in self.rows(table, tags.iter().map(Topic::of_tag))? {
                if let (Some(tag), Note::Tasks(id, _) | Note::Answer(Answer::Accepted { id, .. })) =
                    (row.tag, row.note)
                {
                    ids.insert(tag, id);
                }
            }
        }
        Ok(ids)
    }

    pub(crate) fn details(&self, tags: &[Tag]) -> io::Result<HashMap<Tag, Details>> {
        let mut found = HashMap::<Tag, Details>::new();
        for row in self.rows(Table::Details, tags.iter().map(Topic::of_tag))? {
            match (row.tag, row.note) {
                (Some(tag), Note::Streams(streams)) => found.entry(tag).or_default().streams = streams,
                (Some(tag), Note::Keys(keys)) => found.entry(tag).or_default().keys.extend(keys),
                _ => {}
            }
        }
        Ok(found)
    }
}
