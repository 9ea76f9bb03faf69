//! An append-only record of submissions, shared by all of a user's processes on one cluster.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Seek, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{expire, receipt::RUN_DIGITS, record::FoundLogs};
use crate::{
    Array, Error, JobId, JobState, Result, StartFailure, Streams, Submission, Tag,
    files::{blocking, create_private_folder},
    lock,
};

/// A line of the journal. A later format gets other file names, and lines that cannot be read are skipped.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Entry {
    /// About to be sent. The keys are those of a packed array's tasks, or the one of a single job.
    Intent {
        tag: Tag,
        at: SystemTime,
        cluster: Option<String>,
        packed: bool,
        array: Option<Array>,
        keys: Vec<Key>,
    },
    /// The streams are those of each task of a packed array, or the one set that all tasks share.
    Accepted {
        tag: Tag,
        at: SystemTime,
        id: JobId,
        array: Option<Array>,
        streams: Vec<Arc<Streams>>,
    },
    /// Refused, or given up as never having arrived. Its keys are free again.
    Void {
        tag: Tag,
    },
    Cancelled {
        id: JobId,
    },
    Ended {
        id: JobId,
        tag: Option<Tag>,
        state: JobState,
        code: Option<i32>,
        signal: Option<i32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        failure: Option<(StartFailure, String)>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        logs: Option<Box<FoundLogs>>,
    },
}

impl Entry {
    pub(crate) fn accepted(tag: &Tag, id: &JobId, submission: &Submission) -> Self {
        let own: Vec<_> = submission.packed.iter().filter_map(|task| task.streams.clone()).collect();
        let streams = if own.is_empty() { vec![Arc::new(submission.streams.clone())] } else { own };
        Self::Accepted {
            tag: tag.clone(),
            at: SystemTime::now(),
            id: id.clone(),
            array: submission.spec.array.clone(),
            streams,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) name: String,
    pub(crate) digest: Uuid,
    pub(crate) index: u32,
}

/// What became of the submission that used a key.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub(crate) digest: Uuid,
    pub(crate) tag: Tag,
    pub(crate) index: Option<u32>,
    pub(crate) at: SystemTime,
    pub(crate) cluster: Option<String>,
    pub(crate) array: Option<Array>,
    pub(crate) id: Option<JobId>,
}

#[derive(Default)]
struct Index {
    read: HashMap<PathBuf, u64>,
    keys: HashMap<String, (Tag, Uuid, Option<u32>)>,
    sent: HashMap<Tag, Sent>,
}

#[derive(Clone)]
struct Sent {
    at: SystemTime,
    id: Option<JobId>,
    cluster: Option<String>,
    array: Option<Array>,
}

/// Where each submission's logs are, read only once someone asks.
#[derive(Default)]
struct Logs {
    read: HashMap<PathBuf, u64>,
    streams: HashMap<Tag, Vec<Arc<Streams>>>,
}

impl Index {
    fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Intent { tag, at, cluster, packed, array, keys } if !keys.is_empty() => {
                let claim = |key: Key| (key.name, (tag.clone(), key.digest, packed.then_some(key.index)));
                self.keys.extend(keys.into_iter().map(claim));
                self.sent.insert(tag, Sent { at, id: None, cluster, array });
            }
            Entry::Accepted { tag, at, id, .. } => {
                _ = self.sent.entry(tag).and_modify(|sent| (sent.at, sent.id) = (at, Some(id)))
            }
            Entry::Void { tag } => _ = self.sent.remove(&tag),
            _ => {}
        }
    }

    fn claim(&self, key: &str) -> Option<Claim> {
        let (tag, digest, index) = self.keys.get(key)?.clone();
        let Sent { at, id, cluster, array } = self.sent.get(&tag)?.clone();
        Some(Claim { digest, tag, index, at, cluster, array, id })
    }

    /// Whether another process has got in first.
    fn contradicts(&self, entry: &Entry) -> bool {
        match entry {
            Entry::Intent { keys, .. } => keys.iter().any(|key| self.claim(&key.name).is_some()),
            Entry::Accepted { tag, id, .. } => {
                self.sent.get(tag).is_none_or(|sent| sent.id.as_ref().is_some_and(|first| first != id))
            }
            Entry::Void { tag } => self.sent.get(tag).is_some_and(|sent| sent.id.is_some()),
            _ => false,
        }
    }
}

/// What the journal says of one submission, or of a job of someone else's that was cancelled.
#[derive(Debug, Default)]
pub(crate) struct Recalled {
    pub(crate) tag: Option<Tag>,
    pub(crate) array: Option<Array>,
    pub(crate) cancelled: HashSet<Option<u32>>,
    pub(crate) ended: HashMap<Option<u32>, NotedEnd>,
}

#[derive(Clone, Debug)]
pub(crate) struct NotedEnd {
    pub(crate) state: JobState,
    pub(crate) code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) failure: Option<(StartFailure, String)>,
    pub(crate) logs: Option<Box<FoundLogs>>,
}

/// With no folder, only the keys are kept, in memory.
#[derive(Clone)]
pub(crate) struct Journal {
    folder: Option<Arc<Path>>,
    index: Arc<Mutex<Index>>,
    logs: Arc<Mutex<Logs>>,
}

const SUFFIX: &str = ".v1.jsonl";

impl Journal {
    pub(crate) fn new(state: Option<&Path>, cluster: &str, user: &str) -> Self {
        let plain = |name: &str| name.replace(|c: char| !c.is_alphanumeric() && !"_.-".contains(c), "_");
        let folder = state
            .map(|state| state.join("journal").join(format!("{}@{}", plain(user), plain(cluster))).into());
        Self { folder, index: Arc::default(), logs: Arc::default() }
    }

    /// Notes entries in one write, and says whether it did. Jobs run without them, so a failure is only logged.
    pub(crate) async fn note(&self, entries: Vec<Entry>) -> bool {
        let Some(folder) = self.folder.clone().filter(|_| !entries.is_empty()) else { return false };
        let written = blocking(move || locked(&folder, || append(&folder, &entries))).await;
        written.inspect_err(|error| tracing::warn!(%error, "cannot write to the state folder")).is_ok()
    }

    /// Notes entries that may decide who holds a key. False, with nothing written, if another caller was first.
    pub(crate) async fn write(&self, entries: Vec<Entry>, has_keys: bool) -> Result<bool> {
        if !has_keys || entries.is_empty() {
            self.note(entries).await;
            return Ok(true);
        }
        self.with_index(move |index, folder| {
            if entries.iter().any(|entry| index.contradicts(entry)) {
                return Ok(false);
            }
            match folder {
                Some(folder) => append(folder, &entries)?.sync_data()?,
                None => entries.into_iter().for_each(|entry| index.apply(entry)),
            }
            Ok(true)
        })
        .await
    }

    pub(crate) async fn claims(&self, keys: Vec<String>) -> Result<Vec<Option<Claim>>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.with_index(move |index, _| Ok(keys.iter().map(|key| index.claim(key)).collect())).await
    }

    async fn with_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Index, Option<&Path>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let index = self.index.clone();
        let result = match self.folder.clone() {
            None => work(&mut lock(&index), None),
            Some(folder) => {
                blocking(move || {
                    let index = &mut *lock(&index);
                    locked(&folder, || {
                        index.read = catch_up(&folder, index.read.clone(), |entry| index.apply(entry))?;
                        work(index, Some(&folder))
                    })
                })
                .await
            }
        };
        result.map_err(|error| {
            Error::io(
                format!("keep keys in {}", self.folder.as_deref().unwrap_or(Path::new("memory")).display()),
                &error,
            )
            .with_hint("set XDG_STATE_HOME, or `state_folder` in the profile, to a folder that you can write")
        })
    }

    /// What is noted of these jobs, by whole id, the oldest submission first.
    pub(crate) async fn recall(&self, wanted: HashSet<JobId>) -> BTreeMap<JobId, Vec<Recalled>> {
        let mut found = BTreeMap::<JobId, Vec<Recalled>>::new();
        let is_wanted = move |entry: &Entry| match entry {
            Entry::Accepted { id, .. } | Entry::Cancelled { id } | Entry::Ended { id, .. } => {
                wanted.contains(&id.whole())
            }
            _ => false,
        };
        for entry in self.select(is_wanted).await {
            match entry {
                Entry::Accepted { tag, id, array, .. } => {
                    found.entry(id).or_default().push(Recalled {
                        tag: Some(tag),
                        array,
                        ..Recalled::default()
                    });
                }
                Entry::Cancelled { id } => {
                    let all = found.entry(id.whole()).or_insert_with(|| vec![Recalled::default()]);
                    all.last_mut().into_iter().for_each(|latest| _ = latest.cancelled.insert(id.index()));
                }
                Entry::Ended { id, tag, state, code, signal, failure, logs } => {
                    let mut all = found.get_mut(&id.whole()).into_iter().flatten();
                    let Some(known) = all.rfind(|known| known.tag == tag) else { continue };
                    // A second client that sees the same end finds the receipt gone.
                    let logs = logs.or_else(|| known.ended.remove(&id.index())?.logs);
                    known.ended.insert(id.index(), NotedEnd { state, code, signal, failure, logs });
                }
                _ => {}
            }
        }
        found
    }

    pub(crate) async fn streams(&self, task: &JobId, tag: Option<Tag>) -> Option<Streams> {
        let (folder, logs, tag, index) = (self.folder.clone()?, self.logs.clone(), tag?, task.index());
        let found = blocking(move || {
            let Logs { read, streams } = &mut *lock(&logs);
            if !streams.contains_key(&tag) {
                let note = |entry| {
                    if let Entry::Accepted { tag, streams: own, .. } = entry {
                        streams.insert(tag, own);
                    }
                };
                *read = locked(&folder, || catch_up(&folder, read.clone(), note))?;
            }
            Ok(streams
                .get(&tag)
                .and_then(|all| all.get(if all.len() == 1 { 0 } else { index? as usize }))
                .map(|streams| (**streams).clone()))
        });
        found.await.ok().flatten()
    }

    /// The entries that pass a test, oldest first.
    pub(crate) async fn select(&self, is_wanted: impl Fn(&Entry) -> bool + Send + 'static) -> Vec<Entry> {
        let Some(folder) = self.folder.clone() else { return Vec::new() };
        let entries = blocking(move || {
            let mut entries = Vec::new();
            catch_up(&folder, HashMap::new(), |entry| entries.extend(Some(entry).filter(&is_wanted)))?;
            Ok(entries)
        });
        entries.await.unwrap_or_default()
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

/// Appending is not atomic on a network file system. Some have no locks either, and go without.
fn locked<T>(folder: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let path = folder.join("lock");
    let guard = open(&path).or_else(|_| create_private_folder(folder).and_then(|()| open(&path)))?;
    let _ = guard.lock();
    let result = work();
    // Closing is not enough while a child that is being started holds a copy.
    let _ = guard.unlock();
    result
}

fn append(folder: &Path, entries: &[Entry]) -> io::Result<File> {
    let day = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 86_400;
    let mut file = open(&folder.join(format!("{day}{SUFFIX}")))?;
    if file.metadata()?.len() == 0 {
        expire(folder, |name| name.ends_with(SUFFIX));
        expire(&folder.join("../../runs"), |name| {
            name.len() == RUN_DIGITS && name.bytes().all(|b| b.is_ascii_hexdigit())
        });
    }
    // The first newline ends a line that a crash cut short.
    let mut text = vec![b'\n'];
    for entry in entries {
        serde_json::to_writer(&mut text, entry)?;
        text.push(b'\n');
    }
    file.write_all(&text).map(|()| file)
}

fn days(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut days = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    days.retain(|path| path.to_string_lossy().ends_with(SUFFIX));
    days.sort();
    Ok(days)
}

/// Reads what each day's file has past its offset, and gives the new offsets.
fn catch_up(
    folder: &Path,
    mut read: HashMap<PathBuf, u64>,
    mut each: impl FnMut(Entry),
) -> io::Result<HashMap<PathBuf, u64>> {
    for path in days(folder)? {
        let to = scan(&path, read.get(&path).copied().unwrap_or(0), &mut each)?;
        read.insert(path, to);
    }
    Ok(read)
}

/// Reads from an offset, and gives the offset to go on from.
fn scan(path: &Path, from: u64, mut each: impl FnMut(Entry)) -> io::Result<u64> {
    let mut file = BufReader::new(File::open(path)?);
    file.seek(io::SeekFrom::Start(from))?;
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 {
        if line.len() > 1
            && let Ok(entry) = serde_json::from_slice(&line)
        {
            each(entry);
        }
        line.clear();
    }
    file.stream_position()
}
