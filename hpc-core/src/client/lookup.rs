//! Finding jobs that this client did not submit: by id, reference, label or tag.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Client, Job, JobRef,
    calls::briefly,
    only,
    poll::Depth,
    twins::Sought,
    watch::{Origin, Watch},
};
use crate::{Error, ErrorKind, JobId, JobQuery, JobRecord, JobState, Result, Tag, state::journal::Entry};

type Found = BTreeMap<JobId, JobRecord>;

fn covered<'a>(found: &'a Found, id: &'a JobId) -> impl Iterator<Item = &'a JobRecord> {
    found.range(id..).map(|(_, record)| record).take_while(|record| id.covers(&record.id))
}

impl Client {
    /// Asks about any jobs by id, ours or not, and gives a result for each, in order. An array's id gives
    /// a record for each task.
    ///
    /// It looks in the live queue, then in history, then in the state folder. Nothing is followed.
    pub async fn status<I: Into<JobId>>(
        &self,
        ids: impl IntoIterator<Item = I>,
    ) -> Vec<Result<Vec<JobRecord>>> {
        let ids: Vec<JobId> = ids.into_iter().map(Into::into).collect();
        let mut looked_up = self.look_up(&ids).await;
        if let Ok((found, _)) = &mut looked_up {
            self.complete_failures(found).await;
        }
        let result = |id: &JobId| {
            let (found, doubt) = looked_up.as_ref().map_err(Error::clone)?;
            let records: Vec<JobRecord> = covered(found, id).cloned().collect();
            match doubt {
                Some((error, doubted)) if doubted.contains(id) => Err(error.clone()),
                _ if records.is_empty() => Err(Error::new(ErrorKind::NotFound, "the scheduler has no record of it")
                    .with_hint("check the id and the cluster; a site with no accounting forgets a job minutes after it ends")),
                _ => Ok(records),
            }
        };
        ids.iter().map(|id| result(id).map_err(|error| error.during(format!("find job {id}")))).collect()
    }

    async fn complete_failures(&self, found: &mut Found) {
        let mut failed = Vec::new();
        for record in found.values_mut().filter(|record| record.state == JobState::Failed) {
            if let Some(tag) = Tag::of(record) {
                failed.push((record, Some(tag)));
            }
        }
        if !failed.is_empty()
            && let Ok(site) = self.site().await
        {
            site.complete_failures(failed).await;
        }
    }

    /// What is known of these jobs and, if a source failed, the ids of which it may have known more.
    async fn look_up(&self, ids: &[JobId]) -> Result<(Found, Option<(Error, BTreeSet<JobId>)>)> {
        let query = JobQuery::ids(ids);
        let live = briefly(|| self.0.calls.jobs(&query)).await?;
        let mut problem = live
            .unreadable
            .first()
            .map(|row| Error::protocol("a row of the scheduler's reply cannot be read", row));
        let mut found: Found = live.records.into_iter().map(|record| (record.id.clone(), record)).collect();

        // Some tasks of an array may have left the queue.
        let query = JobQuery::ids(ids.iter().filter(|id| !found.contains_key(id)));
        let Some(mut open) = query.ids.clone().filter(|open| !open.is_empty()) else {
            return Ok((found, None));
        };
        let mut past = match briefly(|| self.0.calls.history(&query)).await {
            Ok(listing) => listing.unwrap_or_default().records,
            Err(error) => {
                problem = Some(error);
                Vec::new()
            }
        };
        past.retain(|record| !found.contains_key(&record.id));
        found.extend(past.into_iter().map(|record| (record.id.clone(), record)));
        // History may keep a row under an array's bare id, from before its tasks had theirs.
        for id in &open {
            if covered(&found, id).any(|record| record.id != *id) {
                found.remove(id);
            }
        }
        open.retain(|id| !found.contains_key(id));
        if open.is_empty() {
            return Ok((found, None));
        }

        let site = self.site().await?;
        let recalled = site.journal.recall(open.iter().map(JobId::whole).collect()).await;
        let mut missing = Vec::new();
        open.retain(|id| {
            let Some(noted) = recalled.get(&id.whole()).and_then(|all| all.last()) else { return true };
            let whole = id.whole();
            let on_record = covered(&found, &whole).next();
            if on_record.is_some_and(|record| Tag::of(record).is_some_and(|tag| Some(tag) != noted.tag)) {
                return true;
            }
            let tasks = match &noted.array {
                Some(array) if id.index().is_some() => {
                    Vec::from_iter(id.index().filter(|index| array.contains(*index)).map(|_| id.clone()))
                }
                Some(array) => array.indices().into_iter().map(|index| whole.task(index)).collect(),
                None if on_record.is_some() => return true,
                None => vec![if noted.tag.is_some() { whole.clone() } else { id.clone() }],
            };
            let tasks = tasks.into_iter().filter(|task| id.covers(task) && !found.contains_key(task));
            missing.extend(tasks.map(|task| (task, noted.tag.clone(), false)));
            false
        });
        for ((id, tag, _), evidence) in missing.iter().zip(site.evidence(&missing).await?) {
            let state = if problem.is_some() { JobState::Unknown } else { JobState::Lost };
            let record = evidence.unwrap_or_else(|| JobRecord::new(id.clone(), state));
            found.insert(id.clone(), JobRecord { comment: tag.as_ref().map(Tag::to_string), ..record });
        }
        Ok((found, problem.map(|error| (error, open))))
    }

    /// The caller's jobs in the live queue, with those that ended lately, in order of id.
    pub async fn list(&self) -> Result<Vec<JobRecord>> {
        let query = JobQuery::mine();
        let mut listing =
            briefly(|| self.0.calls.jobs(&query)).await.map_err(|error| error.during("list jobs"))?;
        listing.unreadable.iter().for_each(|row| tracing::warn!(row, "a row of the listing cannot be read"));
        listing.records.retain(|record| !record.was_refused());
        listing.records.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(listing.records)
    }

    /// Follows whichever job has this id now, ours or not. To find a job after a restart, use
    /// [`attach`](Self::attach).
    pub async fn job(&self, id: impl Into<JobId>) -> Result<Job> {
        only(self.jobs([id.into()]).await)
    }

    /// [`job`](Self::job) for many ids, in one batch.
    pub async fn jobs<I: Into<JobId>>(&self, ids: impl IntoIterator<Item = I>) -> Vec<Result<Job>> {
        let ids: Vec<JobId> = ids.into_iter().map(Into::into).collect();
        let (site, found) = tokio::join!(self.site(), self.status(&ids));
        let job = |(id, records): (JobId, Result<Vec<JobRecord>>)| {
            let records = records?;
            Ok(self.job_of(&site.clone()?.cluster, id, records))
        };
        ids.into_iter().zip(found).map(job).collect()
    }

    fn job_of(&self, cluster: &Arc<str>, id: JobId, records: Vec<JobRecord>) -> Job {
        let mut shared: Option<Arc<Origin>> = None;
        let watch = |record: JobRecord| {
            let (tag, submitted) = (Tag::of(&record), record.submitted);
            let same = shared.take().filter(|origin| (&origin.tag, origin.submitted) == (&tag, submitted));
            let new = || {
                Arc::new(Origin {
                    cluster: cluster.clone(),
                    tag,
                    submitted,
                    is_first_hand: false,
                    notes: Vec::new(),
                })
            };
            // A receipt or history may be late, so a job is called lost only after the poller's grace.
            let state = if record.state == JobState::Lost { JobState::Unknown } else { record.state };
            let watch =
                Watch::new(record.id.clone(), shared.insert(same.unwrap_or_else(new)).clone(), None, state);
            let mut status = watch.status();
            status.absent_since =
                record.submitted.is_none().then_some(status.seen).filter(|_| state == JobState::Unknown);
            (status.attempt, status.record) = (record.attempt, Some(Arc::new(record)));
            drop(status);
            watch
        };
        let mut watches: Vec<_> = records.into_iter().map(watch).collect();
        self.follow(&mut watches);
        watches.iter().for_each(|watch| self.0.subscribers.tell_of(watch));
        Job::new(self, id, watches)
    }

    /// Follows a job again, from any process, also after it has left the queue.
    ///
    /// If another job has its id by now, that one is left alone.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let client = Client::new(Local::new());
    /// let job = client.submit(JobSpec::new("true").stdout("/dev/null")).await?;
    /// let stored = serde_json::to_string(&job.reference())?;
    ///
    /// let again = client.attach(&serde_json::from_str(&stored)?).await?;
    /// assert!(again.wait().await?.is_success());
    /// # Ok(()) }
    /// ```
    pub async fn attach(&self, reference: &JobRef) -> Result<Job> {
        only(self.attach_all([reference]).await)
    }

    /// [`attach`](Self::attach) for many jobs, in one batch.
    pub async fn attach_all<'a>(&self, references: impl IntoIterator<Item = &'a JobRef>) -> Vec<Result<Job>> {
        let references: Vec<&JobRef> = references.into_iter().collect();
        let site = self.site().await;
        let job = |reference: &&JobRef| {
            let JobRef { cluster, id, array, tag, submitted, streams, .. } = (*reference).clone();
            let here = &site.clone()?.cluster;
            if cluster != **here {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!("it is on cluster {cluster:?}, and this is {here:?}"),
                )
                .with_hint("attach with a client for that cluster"));
            }
            let origin = Arc::new(Origin {
                cluster: here.clone(),
                tag,
                submitted,
                is_first_hand: false,
                notes: Vec::new(),
            });
            Ok(self.unconfirmed(id, array.as_ref(), &origin, streams))
        };
        let mut jobs: Vec<Result<Job>> = references.iter().map(job).collect();
        self.confirm(jobs.iter_mut().collect()).await;
        let named = |(job, reference): (Result<Job>, &JobRef)| {
            job.map_err(|error| error.during(format!("attach to job {}", reference.id)))
        };
        jobs.into_iter().zip(references).map(named).collect()
    }

    /// A handle whose state is unknown until it has been through [`confirm`](Self::confirm).
    pub(super) fn unconfirmed(
        &self,
        id: JobId,
        array: Option<&crate::Array>,
        origin: &Arc<Origin>,
        streams: Option<Arc<crate::Streams>>,
    ) -> Job {
        let ids = array.map_or_else(
            || vec![id.clone()],
            |array| array.indices().into_iter().map(|index| id.task(index)).collect(),
        );
        let watch =
            |id| self.0.watched.add(Watch::new(id, origin.clone(), streams.clone(), JobState::Unknown));
        Job::new(self, id, ids.into_iter().map(watch).collect::<Vec<_>>())
    }

    /// Checks that these ids still mean the same jobs, and follows them.
    pub(super) async fn confirm(&self, jobs: Vec<&mut Result<Job>>) {
        let mut watches: Vec<_> = jobs
            .iter()
            .filter_map(|job| job.as_ref().ok())
            .flat_map(|job| job.watches.iter().cloned())
            .collect();
        let Some(site) = self.0.site.get().filter(|_| !watches.is_empty()) else { return };
        watches.sort_by(|a, b| a.id.cmp(&b.id));
        let look = || async {
            match self.poll(site, &watches, Depth::Full).await {
                // The queue has answered. History can be asked again later.
                Err(_) if watches.iter().any(|watch| watch.status().absent_since.is_some()) => Ok(false),
                result => result,
            }
        };
        match briefly(look).await {
            Ok(_) => self.follow(&mut watches),
            Err(error) => {
                jobs.into_iter().filter(|job| job.is_ok()).for_each(|job| *job = Err(error.clone()))
            }
        }
    }

    pub(super) async fn live_with_label(&self, label: &str) -> Result<Vec<JobRecord>> {
        let mut records = self.list().await?;
        records.retain(|record| Tag::of(record).is_some_and(|tag| tag.label() == label));
        Ok(records)
    }

    /// The caller's jobs that carry a label, a handle for each job or task: those in the live queue, and
    /// those that the state folder remembers.
    pub async fn labelled(&self, label: &str) -> Result<Vec<Job>> {
        let site = self.site().await?;
        let live = self.live_with_label(label).await?;
        let known: BTreeSet<(JobId, Option<Tag>)> =
            live.iter().map(|record| (record.id.clone(), Tag::of(record))).collect();
        let label = label.to_owned();
        let noted = site
            .journal
            .select(move |entry| matches!(entry, Entry::Accepted { tag, .. } if tag.label() == label))
            .await;
        let mut past = Vec::new();
        for entry in noted {
            let Entry::Accepted { tag, at, id, array, .. } = entry else { continue };
            let origin = Origin {
                cluster: site.cluster.clone(),
                tag: Some(tag),
                submitted: Some(at),
                is_first_hand: false,
                notes: Vec::new(),
            };
            let origin = Arc::new(origin);
            let ids = array.map_or_else(
                || vec![id.clone()],
                |array| array.indices().into_iter().map(|index| id.task(index)).collect(),
            );
            let gone = ids.into_iter().filter(|id| !known.contains(&(id.clone(), origin.tag.clone())));
            past.extend(gone.map(|id| Ok(self.unconfirmed(id, None, &origin, None))));
        }
        self.confirm(past.iter_mut().collect()).await;
        let live =
            live.into_iter().map(|record| Ok(self.job_of(&site.cluster, record.id.clone(), vec![record])));
        let mut jobs = past.into_iter().chain(live).collect::<Result<Vec<_>>>()?;
        jobs.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(jobs)
    }

    /// The job that a submission became, if it became one: in the live queue, in the last week's history,
    /// or by its receipt. The tag comes from [`Error::tag`].
    pub async fn find(&self, tag: &Tag) -> Result<Option<Job>> {
        let since = SystemTime::now() - Duration::from_secs(7 * 86_400);
        let site = self.site().await?;
        let sought = Sought { tag: tag.clone(), cluster: None };
        let sighting = briefly(|| self.look_for(site, &sought, since, true))
            .await
            .map_err(|error| error.during(format!("find {tag}")))?;
        match sighting.ids.into_iter().next() {
            Some(id) => self.job(id).await.map(Some),
            None => Ok(None),
        }
    }
}
