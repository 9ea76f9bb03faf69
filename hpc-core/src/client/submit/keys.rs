//! Giving specs whose keys are in use the jobs that those stand for.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Submitter,
    doubt::{Verdict, undecided},
    pack::{Item, Splitter},
};
use crate::{
    ContentKeys, Error, ErrorKind, Event, JobId, JobSpec, JobState, Result, Tag,
    client::{
        cluster::Site,
        fate::origin_of,
        track::{NewTask, Tracked},
    },
    origin::Origin,
    state::{
        keys::Holder,
        notes::{Answer, Draft, Submitted},
    },
};

/// Items, by what their keys allow.
#[derive(Default)]
pub(super) struct Sorted {
    /// With no key, or one that is theirs to take.
    pub(super) to_send: Vec<Item>,
    pub(super) finished: Vec<(Item, Result<Tracked>)>,
    /// With a key that another of these items is about to take.
    pub(super) repeated: Vec<Item>,
    /// With a key whose submission has no answer yet.
    pub(super) unanswered: Vec<(Item, Arc<Submitted>)>,
}

/// The job that a holder stands for, once its submission has been accepted.
fn job_id(holder: &Holder) -> Option<JobId> {
    let Some(Answer::Accepted { id, .. }) = &holder.submitted.answer else { return None };
    Some(holder.claim.index.map_or_else(|| id.clone(), |index| id.task(index)))
}

/// Makes the tasks of keys' jobs. Those of one submission share an origin.
#[derive(Default)]
struct Origins(HashMap<Tag, Arc<Origin>>);

impl Origins {
    fn tasks(&mut self, site: &Site, id: &JobId, holder: &Holder, key: &Arc<str>) -> Vec<NewTask> {
        let new = || Arc::new(origin_of(&holder.submitted, Some(site.identity.clone())));
        let origin = self.0.entry(holder.submitted.tag.clone()).or_insert_with(new);
        origin
            .tasks_of(id)
            .into_iter()
            .map(|id| NewTask { key: Some(key.clone()), ..NewTask::new(id, origin) })
            .collect()
    }
}

/// Why a key cannot stand for both this item and its holder, if it cannot.
fn conflict(site: &Site, item: &Item, holder: &Holder) -> Option<Error> {
    let (key, stored) = (item.key.as_ref()?, &holder.claim.spec);
    let mut specs = holder.replaced.iter().chain([stored]);
    let is_same = specs.any(|spec| key.spec.is_same_job(spec, key.retries_failed));
    let workdir = site.workdir(&item.template.spec).ok();
    let difference = match (holder.submitted.intent.workdir.as_deref(), key.spec.differences(stored)) {
        (Some(there), _) if workdir.is_some_and(|here| here != Path::new(there)) => {
            format!("whose `workdir` is {there}")
        }
        _ if is_same => return None,
        (_, fields) if fields.is_empty() => "with a different spec".to_owned(),
        (_, fields) => format!("which differs in `{}`", fields.join("`, `")),
    };
    let job = match job_id(holder) {
        Some(mut id) => {
            site.spell(&mut id);
            format!("job {id}")
        }
        None => format!("submission {}", holder.submitted.tag),
    };
    let (name, hint) = match ContentKeys::parse(&key.name) {
        Some((list, _)) => {
            (format!("this entry of {list:?}"), "submit the list as before, or under another key")
        }
        None => (format!("{:?}", key.name), "give each different job its own key, or forget this one first"),
    };
    let error = Error::new(ErrorKind::KeyConflict, format!("{name} stands for {job}, {difference}"));
    Some(error.with_field("key").with_hint(hint))
}

impl Submitter {
    pub(super) async fn sort_by_key(&self, site: &Site, items: Vec<Item>) -> Sorted {
        let (mut keyed, to_send): (Vec<Item>, Vec<Item>) =
            items.into_iter().partition(|item| item.key.is_some());
        let mut sorted = Sorted { to_send, ..Sorted::default() };
        let holders = match self.holders_for(&mut keyed).await {
            Ok(holders) => holders,
            Err(error) => {
                sorted.finished = keyed.into_iter().map(|item| (item, Err(error.clone()))).collect();
                return sorted;
            }
        };

        let (mut origins, mut taken) = (Origins::default(), HashSet::new());
        let (mut known, mut jobs) = (Vec::new(), Vec::new());
        for mut item in keyed {
            let Some(key) = &mut item.key else { continue };
            let (name, stored_name) = (key.name.clone(), key.stored_name.clone());
            key.replaces = None;
            match holders.get(&stored_name) {
                None if taken.insert(stored_name) => sorted.to_send.push(item),
                None => sorted.repeated.push(item),
                Some(holder) => match (job_id(holder), conflict(site, &item, holder)) {
                    // A submission that never became a job conflicts with nothing.
                    (None, _) => sorted.unanswered.push((item, holder.submitted.clone())),
                    (Some(_), Some(error)) => sorted.finished.push((item, Err(error))),
                    (Some(id), None) => {
                        let mut tasks = origins.tasks(site, &id, holder, &name);
                        let streams =
                            streams_of(site, &item, tasks.iter().any(|task| task.id.index().is_some()));
                        for task in &mut tasks {
                            task.streams.clone_from(&streams);
                        }
                        jobs.push(Ok((id, tasks)));
                        known.push((item, holder.submitted.tag.clone()));
                    }
                },
            }
        }

        let jobs = self.tracker.attach_jobs(jobs).await;
        let mut retried = Vec::new();
        for ((item, _), job) in known.iter().zip(&jobs) {
            if let (true, Ok(job)) = (item.key.as_ref().is_some_and(|key| key.retries_failed), job) {
                retried.extend(job.tasks.iter().cloned());
            }
        }
        self.tracker.wait_for_cancelled(&retried).await;
        self.tracker.wait_until_settled(&retried).await;
        for ((mut item, tag), job) in known.into_iter().zip(jobs) {
            let has_failed = |job: &Tracked| {
                job.tasks.iter().all(|task| task.state().is_final() && task.state() != JobState::Completed)
            };
            match &mut item.key {
                Some(key) if key.retries_failed && job.as_ref().is_ok_and(has_failed) => {
                    key.replaces = Some(tag);
                    if taken.insert(key.stored_name.clone()) {
                        sorted.to_send.push(item)
                    } else {
                        sorted.repeated.push(item)
                    }
                }
                _ => {
                    if let Ok(job) = &job {
                        self.tracker.publish(&job.tasks);
                    }
                    sorted.finished.push((item, job));
                }
            }
        }
        sorted.to_send.sort_by_key(|item| item.place);
        sorted
    }

    /// Format 1 kept only a digest of each whole spec in a list. If a setting that they share has changed, every entry
    /// looks new, and would run again.
    pub(in crate::client) async fn refuse_changed_lists(&self, items: &mut [(usize, Result<Item>)]) {
        let entry = |item: &Result<Item>| {
            let key = item.as_ref().ok()?.key.as_ref()?;
            ContentKeys::parse(&key.name).map(|_| (key.name.clone(), key.spec.digest))
        };
        let keys: Vec<_> = items.iter().filter_map(|(_, item)| entry(item)).collect();
        if keys.is_empty() {
            return;
        }
        let lists =
            async { self.cluster.key_store().await?.keys(move |store| store.unmatched_lists(&keys)).await };
        let lists = lists.await;
        for (_, item) in items {
            let Some((key, _)) = entry(item) else { continue };
            let error = match (&lists, ContentKeys::parse(&key)) {
                (Err(error), _) => error.clone(),
                (Ok(lists), Some((list, _))) if lists.contains(list) => {
                    let cause = format!(
                        "{list:?} stands for a list from release 0.1.0, whose jobs all differ from these"
                    );
                    Error::new(ErrorKind::KeyConflict, cause)
                        .with_field("key")
                        .with_hint("submit it with the settings that it had then, or under another key")
                }
                _ => continue,
            };
            *item = Err(error.during("submit"));
        }
    }

    async fn holders_for(&self, items: &mut [Item]) -> Result<HashMap<Arc<str>, Holder>> {
        let mut keys: Vec<_> =
            items.iter().flat_map(|item| &item.key).map(|key| (key.name.clone(), key.spec.digest)).collect();
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let read = self.cluster.key_store().await?.keys(move |store| {
            store.use_stored_names(&mut keys)?;
            let names: Vec<Arc<str>> = keys.into_iter().map(|(name, _)| name).collect();
            Ok((store.holders(&names)?, names))
        });
        let (holders, names) = read.await?;
        for (key, name) in items.iter_mut().flat_map(|item| &mut item.key).zip(names) {
            key.stored_name = name;
        }
        Ok(holders)
    }

    /// Waits for the senders of submissions that have no answer, and decides those whose senders have died.
    ///
    /// It gives the errors of those that still have none. The others' keys can be looked up again.
    pub(super) async fn await_answers(
        &self,
        site: &Site,
        all: BTreeMap<Tag, Arc<Submitted>>,
    ) -> Result<HashMap<Tag, Error>> {
        let store = self.cluster.key_store().await?;
        let (start, end) = (Instant::now(), self.cluster.end_of_patience());
        let mut has_told = false;
        for sender in
            all.values().filter_map(|submitted| submitted.intent.sender.as_ref()).collect::<BTreeSet<_>>()
        {
            while store.is_sending(sender).await? {
                let busy =
                    Error::new(ErrorKind::Unavailable, "another submission with this key is still under way")
                        .with_field("key")
                        .with_hint(
                            "if its process was stopped, as by Ctrl-Z, continue or end it; then try again",
                        );
                if Instant::now() >= end {
                    return Err(busy);
                }
                if start.elapsed() > Duration::from_secs(5) && !std::mem::replace(&mut has_told, true) {
                    self.tracker.tell(&Event::WaitingForKey(busy));
                }
                sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(500)))
                    .await;
            }
        }

        let tags: Vec<Tag> = all.into_keys().collect();
        let mut orphans: Vec<Submitted> =
            store.keys(move |store| store.submissions(tags.iter())).await?.into_values().collect();
        orphans.retain(|submitted| submitted.answer.is_none());
        orphans.sort_by(|a, b| a.tag.cmp(&b.tag));
        let verdicts = self.resolver.resolve(site, &orphans, self.cluster.end_of_patience()).await;
        let (mut answers, mut errors) = (Vec::new(), HashMap::new());
        for (Submitted { tag, intent, .. }, verdict) in orphans.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Job(id) => answers.push((tag, Answer::Accepted { id, at: intent.at })),
                Verdict::Void => answers.push((tag, Answer::Void)),
                Verdict::Unknown(cause) => {
                    let earlier =
                        Error::new(ErrorKind::Timeout, "an earlier submission with this key got no answer");
                    errors.insert(tag.clone(), undecided(&earlier, &cause, &tag));
                }
            }
        }
        if !answers.is_empty() {
            let mut draft = Draft::default();
            for (tag, answer) in store.keys(move |store| store.answer(answers)).await? {
                draft.answer(&tag, &answer);
            }
            store.write(draft).await;
        }
        Ok(errors)
    }

    pub(in crate::client) async fn forget_keys_of(
        &self,
        specs: impl IntoIterator<Item = JobSpec>,
    ) -> Result<usize> {
        let mut splitter = Splitter::default();
        let mut items = specs.into_iter().map(|spec| splitter.split(spec).1).collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = self.holders_for(&mut items).await?.into_keys().collect();
        self.cluster.key_store().await?.keys(move |store| store.forget(&names)).await
    }

    /// The job that each key stands for.
    pub(in crate::client) async fn jobs_for_keys(
        &self,
        names: Vec<Arc<str>>,
    ) -> Result<Vec<Result<Option<Tracked>>>> {
        let (site, store) = (self.cluster.site().await?, self.cluster.key_store().await?);
        let mut errors = HashMap::new();
        let holders = loop {
            let wanted = names.clone();
            let holders = store.keys(move |store| store.holders(&wanted)).await?;
            let submissions = holders.values().map(|holder| &holder.submitted);
            let unanswered = submissions
                .filter(|submitted| submitted.answer.is_none() && !errors.contains_key(&submitted.tag));
            let unanswered: BTreeMap<_, _> =
                unanswered.map(|submitted| (submitted.tag.clone(), submitted.clone())).collect();
            if unanswered.is_empty() {
                break holders;
            }
            errors.extend(self.await_answers(site, unanswered).await?);
        };

        let (mut origins, mut jobs) = (Origins::default(), Vec::new());
        for (name, holder) in names.iter().filter_map(|name| holders.get_key_value(name)) {
            match job_id(holder) {
                Some(id) => jobs.push(Ok((id.clone(), origins.tasks(site, &id, holder, name)))),
                None => jobs.extend(errors.get(&holder.submitted.tag).cloned().map(Err)),
            }
        }
        let mut jobs = self.tracker.attach_jobs(jobs).await.into_iter();
        Ok(names.iter().map(|name| holders.get(name).and_then(|_| jobs.next()).transpose()).collect())
    }
}

/// Where an item's job writes. The store has that too, unless it is in memory or its submission was interrupted.
fn streams_of(site: &Site, item: &Item, is_array: bool) -> Option<Arc<crate::Streams>> {
    let spec = &item.template.spec;
    let workdir = site.workdir(spec).ok()?;
    item.streams(spec, site.rules(), workdir.to_str()?, site.remote_home(), is_array).ok().map(Arc::new)
}
