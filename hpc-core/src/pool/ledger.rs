//! All the groups in a pool's folder, and the numbers of their batches. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, btree_map},
    fs, io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use super::{
    FIRST_NUMBER,
    batch::Manifest,
    group::{Group, names_in, publish, read_json},
    progress::GivenEnd,
};
use crate::{
    Error, ErrorKind, JobId, JobState, Result,
    backend::{JobQuery, Listing},
};

/// How long after its last task a batch is among the caller's jobs in the live queue.
pub(super) const LISTED_FOR: Duration = Duration::from_secs(300);
/// A group is cleared out once nothing has happened in it for so long. No slot can be about to claim a task by then.
const CLAIMS_KEPT_FOR: Duration = Duration::from_secs(3600);
const GROUPS_KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

pub(super) struct Ledger {
    root: PathBuf,
    groups: BTreeMap<String, Group>,
    group_of: HashMap<u64, String>,
    next_number: Option<u64>,
}

impl Ledger {
    pub(super) fn new(root: PathBuf) -> Self {
        Self { root, groups: BTreeMap::new(), group_of: HashMap::new(), next_number: None }
    }

    pub(super) fn group(&mut self, name: &str) -> io::Result<&mut Group> {
        Ok(match self.groups.entry(name.to_owned()) {
            btree_map::Entry::Occupied(known) => known.into_mut(),
            btree_map::Entry::Vacant(place) => place.insert(Group::open(&self.root, name)?),
        })
    }

    fn numbers(&self) -> io::Result<Vec<u64>> {
        Ok(names_in(&self.root.join("numbers"))?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Gives a batch the next number that no other process has taken.
    pub(super) fn take_number(&mut self, manifest: &Manifest) -> io::Result<u64> {
        let mut number = match self.next_number {
            Some(number) => number,
            None => self.numbers()?.into_iter().max().map_or(FIRST_NUMBER, |last| last.saturating_add(1)),
        };
        let bytes = serde_json::to_vec(manifest)?;
        while !publish(&self.root.join(format!("numbers/{number}")), &bytes)? {
            number += 1;
        }
        self.next_number = Some(number + 1);
        Ok(number)
    }

    fn group_names(&self) -> io::Result<Vec<String>> {
        let names = names_in(&self.root)?.into_iter();
        Ok(names.filter(|name| self.root.join(name).join("settings.json").exists()).collect())
    }

    /// The groups that have any of these jobs or, with no ids, all of them.
    pub(super) fn groups_of(&mut self, ids: Option<&BTreeSet<JobId>>) -> io::Result<BTreeSet<String>> {
        let Some(ids) = ids else { return Ok(self.group_names()?.into_iter().collect()) };
        let mut numbers: Vec<u64> = ids.iter().map(JobId::number).collect();
        numbers.dedup();
        let mut names = BTreeSet::new();
        for number in numbers {
            if !self.group_of.contains_key(&number) {
                match read_json::<Manifest>(&self.root.join(format!("numbers/{number}"))) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    manifest => self.group_of.insert(number, manifest?.group),
                };
            }
            names.extend(self.group_of.get(&number).cloned());
        }
        names.retain(|name| self.groups.contains_key(name) || self.root.join(name).exists());
        Ok(names)
    }

    /// What a query asks for of a group, as it was last read. `is_live` leaves out what ended long ago.
    pub(super) fn listing(
        &mut self,
        name: &str,
        query: &JobQuery,
        is_live: bool,
        waits_for: &str,
    ) -> io::Result<Listing> {
        let group = self.group(name)?;
        let mut template = group.settings.record();
        template.reason = Some(waits_for.to_owned());
        let is_recent = |time: Option<SystemTime>| {
            time.is_none_or(|time| {
                time.elapsed().is_ok_and(|age| age < LISTED_FOR) || time > SystemTime::now()
            })
        };
        let ids: Vec<JobId> = match &query.ids {
            Some(ids) => {
                ids.iter().filter(|id| id.index().is_none() || !ids.contains(&id.whole())).cloned().collect()
            }
            None => group.batches.keys().map(|number| JobId::new(*number)).collect(),
        };
        let mut listing = Listing::default();
        for id in ids.iter().filter(|id| id.cluster().is_none()) {
            let Some(batch) =
                group.batches.get(&id.number()).filter(|batch| batch.is_touched || !query.skips_waiting)
            else {
                continue;
            };
            if query.label.as_ref().is_some_and(|label| !batch.manifest.has_label(label)) {
                continue;
            }
            for position in batch.positions(id) {
                let state = batch.state(position);
                if query.skips_waiting && state == JobState::Pending {
                    continue;
                }
                if query.state_only && query.ids.is_some() {
                    listing.brief.push((batch.ids[position].clone(), state));
                    continue;
                }
                if is_live && query.ids.is_none() && state.is_final() && !is_recent(batch.last_time(position))
                {
                    continue;
                }
                let record = batch.record(position, &template);
                if query.every_attempt {
                    listing.records.extend(batch.earlier_records(position, &record));
                }
                listing.records.push(record);
            }
        }
        Ok(listing)
    }

    /// Cancels a task or a whole batch of a group that has just been read.
    pub(super) fn cancel(&mut self, id: &JobId) -> io::Result<Result<()>> {
        let group = self.group_of.get(&id.number()).and_then(|name| self.groups.get(name));
        let found = group.and_then(|group| Some((group, group.batches.get(&id.number())?)));
        let Some((group, batch)) =
            found.filter(|(_, batch)| !batch.positions(id).is_empty() && id.cluster().is_none())
        else {
            return Ok(Err(Error::new(ErrorKind::NotFound, "the pool has no such task")));
        };
        let mut positions = batch.positions(id);
        if positions.all(|position| batch.state(position).is_final()) {
            return Ok(Err(Error::new(ErrorKind::AlreadyEnded, "it has ended")));
        }
        match id.index() {
            None => group.end_batch(id.number(), &GivenEnd::cancelled())?,
            Some(_) => group.cancel_task(id.number(), batch.positions(id).start)?,
        }
        Ok(Ok(()))
    }

    /// Removes the claims of groups that have finished, and in the end the groups. It does so once an hour at most.
    pub(super) fn clear_out(&mut self) -> io::Result<()> {
        let age = |path: PathBuf| fs::metadata(path).and_then(|about| about.modified()).ok()?.elapsed().ok();
        if age(self.root.join("cleared")).is_some_and(|age| age < CLAIMS_KEPT_FOR) {
            return Ok(());
        }
        fs::write(self.root.join("cleared"), "")?;
        for name in self.group_names()? {
            let folder = self.root.join(&name);
            let journals =
                names_in(&folder.join("journals"))?.into_iter().map(|name| format!("journals/{name}"));
            let ages = journals.chain(["queue".into(), "requests".into()]).map(|part| age(folder.join(part)));
            let quiet_for = ages.min().flatten().unwrap_or_default();
            let has_claims = !names_in(&folder.join("claims"))?.is_empty();
            if quiet_for < if has_claims { CLAIMS_KEPT_FOR } else { GROUPS_KEPT_FOR } {
                continue;
            }
            let mut group = Group::open(&self.root, &name)?;
            group.refresh()?;
            group.needs()?;
            let last = self.numbers()?.into_iter().max();
            for (number, _) in group.batches.iter().filter(|(_, batch)| batch.is_finished) {
                let _ = fs::rename(
                    folder.join(format!("queue/{number}")),
                    folder.join(format!("queue/done.{number}")),
                );
                let _ = fs::remove_dir_all(folder.join(format!("claims/{number}")));
            }
            if !has_claims && group.batches.values().all(|batch| batch.is_finished) {
                self.groups.remove(&name);
                fs::remove_dir_all(folder)?;
                // The last number stays, so that none is given twice.
                for number in group.batches.keys().filter(|number| Some(**number) != last) {
                    fs::remove_file(self.root.join(format!("numbers/{number}")))?;
                }
            }
        }
        Ok(())
    }
}
