//! Forgetting submissions, with their keys, 30 days after they were first found gone from the queue.
//!
//! Ages go by the scheduler's clock, so that a host whose own is wrong forgets nothing early.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, io,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::Deserialize;

use super::{
    format_1,
    notes::{Answer, Draft, Note, Notes, Row, Table},
    shards::{self, SHARDS, Topic},
    store::{Folder, Store},
};
use crate::{Error, JobId, Result, Tag, clock, files::blocking};

const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);
const SWEEP_EVERY: Duration = Duration::from_secs(7 * 86_400);

#[derive(Deserialize)]
struct Tagged {
    tag: Option<Tag>,
}

/// What a sweep needs of a submission.
#[derive(Default)]
struct Age {
    id: Option<JobId>,
    is_elsewhere: bool,
    gone: Option<SystemTime>,
}

impl Store {
    /// Whether it is time for a sweep. If so, the next caller is told otherwise.
    pub(crate) async fn take_turn_to_sweep(&self) -> bool {
        let Some(folder) = self.folder.clone() else { return false };
        let now = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let is_due = blocking(move || {
            let path = folder.path.join("swept");
            let last = fs::read_to_string(&path).ok().and_then(|text| text.parse::<u64>().ok());
            if last.is_some_and(|last| now.abs_diff(last) < SWEEP_EVERY.as_secs()) {
                return Ok(false);
            }
            fs::write(path, now.to_string())?;
            Ok(last.is_some())
        });
        is_due.await.unwrap_or(false)
    }

    /// Forgets what has expired, and gives the runs of which nothing is left.
    ///
    /// `queued` has the whole ids and the tags of the user's jobs that had not ended at `now`, by the scheduler's clock.
    pub(crate) async fn sweep(
        &self,
        queued: (HashSet<JobId>, HashSet<Tag>),
        now: SystemTime,
    ) -> Result<Vec<String>> {
        let Some(folder) = self.folder.clone() else { return Ok(Vec::new()) };
        let runs = blocking(move || sweep(&folder, &queued.0, &queued.1, now)).await;
        runs.map_err(|error| Error::io("clear out the state folder", &error))
    }
}

fn sweep(
    folder: &Folder,
    ids: &HashSet<JobId>,
    tags: &HashSet<Tag>,
    now: SystemTime,
) -> io::Result<Vec<String>> {
    let notes_folder = folder.notes();
    let notes = Notes(&notes_folder);
    let (mut expired, mut runs_in_use) = (HashSet::new(), HashSet::new());
    for shard in 0..SHARDS {
        let mut draft = Draft::default();
        for (tag, age) in ages(&notes, shard)? {
            let is_queued = tags.contains(&tag) || age.id.is_some_and(|id| ids.contains(&id));
            // The queue of another cluster has not been asked, so there a job gets a year.
            let kept_for = if age.is_elsewhere { KEPT_FOR * 12 } else { KEPT_FOR };
            let mut note_gone =
                |time| draft.push(Table::Submissions, Topic::of_tag(&tag), Some(&tag), Note::Gone(time));
            match age.gone {
                None if is_queued => {}
                Some(_) if is_queued => note_gone(None),
                None => note_gone(Some(now)),
                Some(gone) if now.duration_since(gone).is_ok_and(|age| age >= kept_for) => {
                    expired.insert(tag);
                    continue;
                }
                Some(_) => {}
            }
            runs_in_use.insert(tag.run().to_owned());
        }
        folder.append(draft)?;
    }
    if expired.is_empty() {
        return Ok(Vec::new());
    }

    let is_kept = |line: &[u8]| matches!(shards::parse(line), Some(Tagged { tag: Some(tag) }) if !expired.contains(&tag));
    folder.with_keys(|keys| keys.0.retain(is_kept))?;
    for table in Table::ALL {
        for shard in 0..SHARDS {
            folder.with_notes(|| retain(&notes, table, shard, is_kept))?;
        }
    }
    for name in format_1::journals(&folder.journal)?.into_keys() {
        let path = folder.journal.join(name);
        if now.duration_since(fs::metadata(&path)?.modified()?).is_ok_and(|age| age >= KEPT_FOR) {
            fs::remove_file(path)?;
        }
    }
    let runs: BTreeSet<&str> =
        expired.iter().map(Tag::run).filter(|run| !runs_in_use.contains(*run)).collect();
    Ok(runs.into_iter().map(str::to_owned).collect())
}

fn ages(notes: &Notes<'_>, shard: usize) -> io::Result<HashMap<Tag, Age>> {
    let mut ages = HashMap::<Tag, Age>::new();
    notes.scan(Table::Submissions, shard, |line| {
        let Some(Row { tag: Some(tag), note }) = shards::parse(line) else { return };
        let age = ages.entry(tag).or_default();
        match note {
            Note::Intent(intent) => age.is_elsewhere |= intent.clusters.is_some(),
            Note::Answer(Answer::Accepted { id, .. }) => age.id = Some(id),
            Note::Gone(time) => age.gone = time,
            _ => {}
        }
    })?;
    Ok(ages)
}

fn retain(notes: &Notes<'_>, table: Table, shard: usize, is_kept: impl Fn(&[u8]) -> bool) -> io::Result<()> {
    let (mut kept, mut has_lines) = (Vec::new(), false);
    notes.scan(table, shard, |line| {
        has_lines = true;
        if is_kept(line) {
            kept.extend(line);
        }
    })?;
    let path = table.path(notes.0, shard);
    match (has_lines, kept.is_empty()) {
        (false, _) => Ok(()),
        (true, true) => fs::remove_file(path),
        (true, false) => shards::replace(&path, &kept),
    }
}
