//! Which submission each key stands for.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    key_table::KeyTable,
    notes::{Answer, Intent, Submitted},
    shards::{Lines, Topic},
};
use crate::{ContentKeys, Tag, spec::Fingerprint};

/// One use of a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) key: Arc<str>,
    /// The task, where several specs were packed into one array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) index: Option<u32>,
    pub(crate) spec: Fingerprint,
}

/// The use of a key that stands, and the submission that made it.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pub(crate) claim: Claim,
    pub(crate) submitted: Arc<Submitted>,
    /// The specs of the jobs that it has replaced, by retries.
    pub(crate) replaced: Vec<Fingerprint>,
}

/// A submission that is to take keys.
pub(crate) struct Claimant {
    pub(crate) tag: Tag,
    pub(crate) intent: Intent,
    /// Each with the submission that it takes the key from, if any.
    pub(crate) claims: Vec<(Claim, Option<Tag>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Claim(Claim),
    Forgotten(Arc<str>),
    Intent(Intent),
    Answer(Answer),
    /// Format 1 named the key of a list's entry by its place, as `LIST:PLACE`.
    Place {
        list: String,
        digest: Uuid,
        place: u64,
    },
}

#[derive(Serialize, Deserialize)]
struct Row {
    tag: Tag,
    entry: Entry,
}

fn key_topic(key: &str) -> Topic {
    Topic::named("key", key)
}

fn place_topic(list: &str, digest: Uuid) -> Topic {
    Topic::named("place", &format!("{digest} {list}"))
}

/// Changes to be committed together.
#[derive(Default)]
pub(super) struct Changes(pub(super) Lines);

impl Changes {
    fn push(&mut self, topic: Topic, tag: &Tag, entry: Entry) {
        self.0.push(topic, &Row { tag: tag.clone(), entry });
    }

    pub(super) fn intent(&mut self, tag: &Tag, intent: Intent) {
        self.push(Topic::of_tag(tag), tag, Entry::Intent(intent));
    }

    pub(super) fn claim(&mut self, tag: &Tag, claim: Claim) {
        self.push(key_topic(&claim.key), tag, Entry::Claim(claim));
    }

    pub(super) fn answer(&mut self, tag: &Tag, answer: Answer) {
        self.push(Topic::of_tag(tag), tag, Entry::Answer(answer));
    }

    /// Lets a key that may name an entry by its place be found by its content.
    pub(super) fn place(&mut self, tag: &Tag, key: &str, digest: Uuid) {
        if let Some((list, place)) = key.rsplit_once(':')
            && let Ok(place) = place.parse()
        {
            self.push(place_topic(list, digest), tag, Entry::Place { list: list.to_owned(), digest, place });
        }
    }
}

/// The keys, while their lock is held. Its methods block.
pub(crate) struct Keys<'a>(pub(super) KeyTable<'a>);

impl Keys<'_> {
    pub(crate) fn submissions<'a>(
        &self,
        tags: impl Iterator<Item = &'a Tag>,
    ) -> io::Result<HashMap<Tag, Submitted>> {
        let mut found = HashMap::new();
        for Row { tag, entry } in self.0.read(tags.map(Topic::of_tag))? {
            match entry {
                Entry::Intent(intent) => {
                    _ = found.insert(tag.clone(), Submitted { tag, intent, answer: None })
                }
                Entry::Answer(answer) => _ = found.entry(tag).and_modify(|known| known.answer = Some(answer)),
                _ => {}
            }
        }
        Ok(found)
    }

    /// Who holds each of these keys. A submission that never became a job holds none.
    pub(crate) fn holders(&self, keys: &[Arc<str>]) -> io::Result<HashMap<Arc<str>, Holder>> {
        let mut uses = HashMap::<Arc<str>, Vec<(Tag, Claim)>>::new();
        for Row { tag, entry } in self.0.read(keys.iter().map(|key| key_topic(key)))? {
            match entry {
                Entry::Claim(claim) => uses.entry(claim.key.clone()).or_default().push((tag, claim)),
                Entry::Forgotten(key) => _ = uses.remove(&key),
                _ => {}
            }
        }
        let tags: BTreeSet<&Tag> = uses.values().flatten().map(|(tag, _)| tag).collect();
        let mut standing = HashMap::new();
        for (tag, submitted) in self.submissions(tags.into_iter())? {
            if !matches!(submitted.answer, Some(Answer::NotQueued | Answer::Void)) {
                standing.insert(tag, Arc::new(submitted));
            }
        }
        let mut holders = HashMap::new();
        for (key, mut uses) in uses {
            uses.retain(|(tag, _)| standing.contains_key(tag));
            if let Some((tag, claim)) = uses.pop() {
                let replaced = uses.into_iter().map(|(_, claim)| claim.spec).collect();
                holders.insert(key, Holder { claim, submitted: standing[&tag].clone(), replaced });
            }
        }
        Ok(holders)
    }

    /// Gives each key of a list's entry the name under which format 1 stored it, if it did.
    pub(crate) fn use_stored_names(&self, keys: &mut [(Arc<str>, Uuid)]) -> io::Result<()> {
        if !self.0.has_imported() {
            return Ok(());
        }
        let topics =
            keys.iter().filter_map(|(key, digest)| Some(place_topic(ContentKeys::parse(key)?.0, *digest)));
        let mut places = HashMap::<(String, Uuid), Vec<u64>>::new();
        for Row { entry, .. } in self.0.read(topics)? {
            if let Entry::Place { list, digest, place } = entry {
                places.entry((list, digest)).or_default().push(place);
            }
        }
        for places in places.values_mut() {
            places.sort_unstable();
            places.dedup();
        }
        for (key, digest) in keys {
            if let Some((list, earlier)) = ContentKeys::parse(key)
                && let Some(place) = places.get(&(list.to_owned(), *digest)).and_then(|all| all.get(earlier))
            {
                *key = format!("{list}:{place}").into();
            }
        }
        Ok(())
    }

    /// The lists that format 1 stored, and of whose entries none is among these keys and digests.
    pub(crate) fn unmatched_lists(&self, keys: &[(Arc<str>, Uuid)]) -> io::Result<HashSet<String>> {
        if !self.0.has_imported() {
            return Ok(HashSet::new());
        }
        let mut stored = keys.to_vec();
        self.use_stored_names(&mut stored)?;
        let (mut lengths, mut matched) = (HashMap::<&str, u64>::new(), HashSet::new());
        for ((key, _), (stored, _)) in keys.iter().zip(&stored) {
            let Some((list, _)) = ContentKeys::parse(key) else { continue };
            *lengths.entry(list).or_default() += 1;
            if key != stored {
                matched.insert(list);
            }
        }
        let mut unmatched = HashSet::new();
        for (list, length) in lengths.into_iter().filter(|(list, _)| !matched.contains(list)) {
            let places: Vec<Arc<str>> = (1..=length).map(|place| format!("{list}:{place}").into()).collect();
            if !self.holders(&places)?.is_empty() {
                unmatched.insert(list.to_owned());
            }
        }
        Ok(unmatched)
    }

    /// Takes all the keys, or none if another caller has changed one since it was read.
    pub(crate) fn claim(&mut self, claimants: Vec<Claimant>) -> io::Result<bool> {
        let claims = || claimants.iter().flat_map(|claimant| &claimant.claims);
        let holders = self.holders(&claims().map(|(claim, _)| claim.key.clone()).collect::<Vec<_>>())?;
        for (claim, expected) in claims() {
            if holders.get(&claim.key).map(|holder| &holder.submitted.tag) != expected.as_ref() {
                return Ok(false);
            }
        }
        let mut changes = Changes::default();
        for Claimant { tag, intent, claims } in claimants {
            changes.intent(&tag, intent);
            for (claim, _) in claims {
                changes.claim(&tag, claim);
            }
        }
        self.0.append(changes.0).map(|()| true)
    }

    /// Stores what became of submissions, and gives the answers that stand: the first for each.
    pub(crate) fn answer(&mut self, mut answers: Vec<(Tag, Answer)>) -> io::Result<Vec<(Tag, Answer)>> {
        let mut known = self.submissions(answers.iter().map(|(tag, _)| tag))?;
        let mut changes = Changes::default();
        for (tag, answer) in &mut answers {
            match known.remove(tag).and_then(|submitted| submitted.answer) {
                Some(first) => *answer = first,
                None => changes.answer(tag, answer.clone()),
            }
        }
        self.0.append(changes.0).map(|()| answers)
    }

    /// Frees keys, and gives how many were in use.
    pub(crate) fn forget(&mut self, keys: &[Arc<str>]) -> io::Result<usize> {
        let holders = self.holders(keys)?;
        let mut changes = Changes::default();
        for (key, holder) in &holders {
            changes.push(key_topic(key), &holder.submitted.tag, Entry::Forgotten(key.clone()));
        }
        self.0.append(changes.0)?;
        Ok(holders.len())
    }
}
