//! Taking in the journals of format 1: `journal/USER@CLUSTER/DAY.v1.jsonl`.
//!
//! They are left as they are. The keys' manifest says how much of each has been read, so an import that was cut
//! short goes on, and what an older program adds later is taken in too.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, BufRead, BufReader, Seek},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use serde::Deserialize;
use uuid::Uuid;

use super::{
    key_table::{KeyTable, Manifest},
    keys::{Changes, Claim},
    notes::{Answer, Draft, Intent, NotedEnd, Notes, TaskEvent},
    store::Folder,
};
use crate::{Array, JobId, JobState, Streams, Tag, files::is_missing, spec::Fingerprint};

const SUFFIX: &str = ".v1.jsonl";
/// So much is read for each commit, which bounds the memory and the time that the keys are locked.
const STEP_BYTES: u64 = 4 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Intent {
        tag: Tag,
        at: SystemTime,
        cluster: Option<String>,
        packed: bool,
        array: Option<Array>,
        keys: Vec<Key>,
    },
    Accepted {
        tag: Tag,
        at: SystemTime,
        id: JobId,
        array: Option<Array>,
        streams: Vec<Arc<Streams>>,
    },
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
    },
}

#[derive(Deserialize)]
struct Key {
    name: Arc<str>,
    digest: Uuid,
    index: u32,
}

/// The journals' names and lengths.
pub(super) fn journals(folder: &Path) -> io::Result<BTreeMap<String, u64>> {
    let mut journals = BTreeMap::new();
    let entries = match fs::read_dir(folder) {
        Err(error) if is_missing(&error) => return Ok(journals),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        if let Ok(name) = entry.file_name().into_string()
            && name.ends_with(SUFFIX)
        {
            journals.insert(name, entry.metadata()?.len());
        }
    }
    Ok(journals)
}

pub(super) fn import(folder: &Folder) -> io::Result<()> {
    let journals = journals(&folder.journal)?;
    if journals.is_empty() {
        return Ok(());
    }
    let imported = Manifest::read(&folder.keys())?.map(|manifest| manifest.imported).unwrap_or_default();
    for (name, length) in journals {
        let mut offset = imported.get(&name).copied().unwrap_or(0);
        while offset < length {
            let next = folder.with_keys(|keys| import_step(folder, &mut keys.0, &name))?;
            if next <= offset {
                break;
            }
            offset = next;
        }
    }
    Ok(())
}

/// Takes in the next part of a journal, and gives how much of it has now been read.
fn import_step(folder: &Folder, table: &mut KeyTable<'_>, name: &str) -> io::Result<u64> {
    let KeyTable::Files { manifest, .. } = table else { return Ok(u64::MAX) };
    let start = manifest.imported.get(name).copied().unwrap_or(0);
    let mut file = BufReader::new(File::open(folder.journal.join(name))?);
    file.seek(io::SeekFrom::Start(start))?;
    let (mut entries, mut line, mut offset) = (Vec::new(), Vec::new(), start);
    while offset - start < STEP_BYTES && file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        offset += line.len() as u64;
        // Format 1 skipped a line that a crash had cut short.
        entries.extend(serde_json::from_slice::<Entry>(&line).ok());
        line.clear();
    }
    if offset > start {
        let (draft, changes) = translate(&Notes(&folder.notes()), entries)?;
        folder.append(draft)?;
        manifest.imported.insert(name.to_owned(), offset);
        table.append(changes.0)?;
    }
    Ok(offset)
}

fn translate(notes: &Notes<'_>, entries: Vec<Entry>) -> io::Result<(Draft, Changes)> {
    let mut cancelled = Vec::new();
    for entry in &entries {
        if let Entry::Cancelled { id } = entry {
            cancelled.push(id.whole());
        }
    }
    let mut tags: BTreeMap<JobId, Tag> =
        notes.latest_with_ids(&cancelled)?.into_iter().map(|(id, submitted)| (id, submitted.tag)).collect();
    let intent = |at, clusters, array| Intent {
        at,
        clusters,
        array,
        name: None,
        workdir: None,
        is_fenced: false,
        is_held: None,
        sender: None,
    };

    let (mut draft, mut changes, mut events) = (Draft::default(), Changes::default(), Vec::new());
    let (mut begun, mut without_keys) = (HashSet::new(), HashSet::new());
    for entry in entries {
        match entry {
            Entry::Intent { tag, at, cluster, packed, array, keys } => {
                let intent = intent(at, cluster, array);
                draft.intent(&tag, &intent);
                draft.keys(
                    &tag,
                    keys.iter().map(|key| (packed.then_some(key.index), key.name.clone())).collect(),
                );
                begun.insert(tag.clone());
                if keys.is_empty() {
                    without_keys.insert(tag);
                    continue;
                }
                changes.intent(&tag, intent);
                for Key { name, digest, index } in keys {
                    changes.place(&tag, &name, digest);
                    let spec = Fingerprint::from_digest(digest);
                    changes.claim(&tag, Claim { key: name, index: packed.then_some(index), spec });
                }
            }
            Entry::Accepted { tag, at, id, array, streams } => {
                // Its intent may have expired with an earlier day's journal.
                if !begun.contains(&tag) {
                    draft.intent(&tag, &intent(at, None, array));
                }
                tags.insert(id.clone(), tag.clone());
                let answer = Answer::Accepted { id, at };
                draft.answer(&tag, &answer);
                if !streams.is_empty() {
                    draft.streams(&tag, streams);
                }
                if !without_keys.contains(&tag) {
                    changes.answer(&tag, answer);
                }
            }
            Entry::Void { tag } => {
                draft.answer(&tag, &Answer::NotQueued);
                if !without_keys.contains(&tag) {
                    changes.answer(&tag, Answer::NotQueued);
                }
            }
            Entry::Cancelled { id } => {
                let tag = tags.get(&id.whole()).cloned();
                events.push((id, tag, TaskEvent::Cancelled));
            }
            Entry::Ended { id, tag, state, code, signal } => {
                let end = NotedEnd {
                    gpus: Vec::new(),
                    rank: None,
                    trace: None,
                    state,
                    code,
                    signal,
                    attempt: 0,
                    failure: None,
                    logs: None,
                };
                events.push((id, tag, TaskEvent::Ended(end)));
            }
        }
    }
    draft.events(events.iter().map(|(id, tag, event)| (id, tag.as_ref(), event.clone())));
    Ok((draft, changes))
}
