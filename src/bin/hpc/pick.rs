//! Finding the jobs that a command's ids and filters mean.

use std::time::{Duration, SystemTime};

use hpc_sdk::{
    Error, ErrorKind, Job, JobId, JobRecord, Result,
    overview::{IdOrRange, JobFilter, JobGroup},
};

use crate::{args::PickArgs, clients::Clients, output::successes};

pub(crate) const DAY: Duration = Duration::from_secs(86_400);

/// The ids and filters of a command line.
pub(crate) struct Pick {
    named: Vec<IdOrRange>,
    pub(crate) filter: JobFilter,
}

/// What was found, with the exit code for what was not.
pub(crate) struct Picked<T> {
    pub(crate) found: Vec<T>,
    pub(crate) code: u8,
}

impl Pick {
    pub(crate) async fn new(clients: &Clients, args: &PickArgs, label: Option<&str>) -> Result<Self> {
        let mut named = Vec::new();
        for text in &args.ids {
            named.extend(clients.cluster.parse_ids(text).await?);
        }
        let mut filter = JobFilter::new();
        (filter.since, filter.states) = (args.since, args.state.clone());
        (filter.name, filter.queue) = (args.name.clone(), args.queue.clone());
        // Beside ids, the label is only that of the client.
        filter.label = label.filter(|_| named.is_empty()).map(Into::into);
        Ok(Self { named, filter })
    }

    pub(crate) fn has_ids(&self) -> bool {
        !self.named.is_empty()
    }

    pub(crate) fn names_a_task(&self) -> bool {
        self.named.iter().any(|named| matches!(named, IdOrRange::Id(id) if id.index().is_some()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.has_ids() && self.filter == JobFilter::new()
    }

    /// The label, if it is all that was given.
    pub(crate) fn label_alone(&self) -> Option<&str> {
        self.filter.label.as_deref().filter(|label| self.filter == JobFilter::new().label(*label))
    }

    /// Has a search with no ids, label or time go so far into the past.
    pub(crate) fn look_back(&mut self, time: Duration) {
        if !self.has_ids() && self.filter.label.is_none() {
            self.filter.since.get_or_insert(SystemTime::now() - time);
        }
    }

    /// The ids, if they are all that was given.
    fn plain_ids(&self) -> Option<Vec<JobId>> {
        let plain = |named: &IdOrRange| if let IdOrRange::Id(id) = named { Some(id.clone()) } else { None };
        let ids: Vec<JobId> = self.named.iter().map(plain).collect::<Option<_>>()?;
        (!ids.is_empty() && self.filter == JobFilter::new()).then_some(ids)
    }

    pub(crate) fn require_some(&self, more: &str) -> Result<()> {
        // A time alone would take in every job.
        if self.has_ids()
            || self.filter != self.filter.since.into_iter().fold(JobFilter::new(), JobFilter::since)
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Invalid, "no job is named")
            .with_hint(format!("give ids, --name, --state{more} or --label")))
    }

    /// A name or label that was mistyped must not pass for jobs that all went well.
    pub(crate) fn nothing_found(&self) -> Error {
        let (cause, hint) = match &self.filter {
            JobFilter { label: Some(label), .. } if self.label_alone().is_some() => {
                (format!("no job has the label {label:?}"), "check its spelling")
            }
            _ if self.is_empty() => ("you have no recent job".into(), "give an id, or --since"),
            _ => ("no job of yours fits".into(), "`hpc status --since 7d` lists your jobs"),
        };
        Error::new(ErrorKind::NotFound, cause).with_hint(hint)
    }

    /// A record for each job and task, from the scheduler.
    pub(crate) async fn records(&self, clients: &Clients, skips_details: bool) -> Result<Picked<JobRecord>> {
        let (mut ids, mut found) = (Vec::new(), Vec::new());
        for named in &self.named {
            match named {
                IdOrRange::Id(id) => ids.push(id.clone()),
                IdOrRange::Range(range) => {
                    found.extend(clients.owner_of(&range[0]).await.own_among(range).await?)
                }
            }
        }
        let mut code = 0;
        if self.has_ids() {
            let records;
            (records, code) =
                successes(clients.ask(&ids, async |client, ids| client.status(ids).await).await);
            found.splice(0..0, records.into_iter().flatten());
        } else if self.filter.label.is_some() {
            found.extend(self.labelled(clients).await?.iter().map(|job| (*job.record()).clone()));
        } else {
            let mut filter = self.filter.clone();
            filter.skips_details = skips_details;
            return Ok(Picked { found: clients.select(&filter).await?, code });
        }
        // A job that the state folder alone remembers has its label there, and not in its record.
        let mut filter = self.filter.clone();
        filter.label = None;
        found.retain(|record| filter.matches(record));
        Ok(Picked { found, code })
    }

    async fn labelled(&self, clients: &Clients) -> Result<Vec<Job>> {
        let label = self.filter.label.as_deref().unwrap_or_default();
        clients.collect(async |client| client.labelled(label).await).await
    }

    /// Whole arrays' ids where all their tasks are meant, since schedulers act on those far sooner.
    pub(crate) fn ids_of(&self, records: &[JobRecord]) -> Vec<JobId> {
        let are_whole = self.filter.states.is_empty() && !self.names_a_task();
        let mut ids: Vec<JobId> =
            records.iter().map(|job| if are_whole { job.id.whole() } else { job.id.clone() }).collect();
        ids.dedup();
        ids
    }

    /// The ids to act on. Of a search, those are the jobs that pass a test.
    pub(crate) async fn ids(
        &self,
        clients: &Clients,
        is_wanted: impl Fn(&JobRecord) -> bool,
    ) -> Result<Picked<JobId>> {
        if let Some(found) = self.plain_ids() {
            return Ok(Picked { found, code: 0 });
        }
        let Picked { mut found, code } = self.records(clients, true).await?;
        if found.is_empty() && code == 0 {
            return Err(self.nothing_found());
        }
        found.retain(is_wanted);
        Ok(Picked { found: self.ids_of(&found), code })
    }

    /// A handle for each job, array or task. A search leaves out a job whose key has passed to a later one, as by a retry.
    pub(crate) async fn jobs(&self, clients: &Clients) -> Result<Picked<Job>> {
        let mut jobs = match self.label_alone() {
            Some(_) => self.labelled(clients).await?,
            None => Vec::new(),
        };
        let mut code = 0;
        if self.label_alone().is_none() {
            let ids = self.ids(clients, |_| true).await?;
            (jobs, code) =
                successes(clients.ask(&ids.found, async |client, ids| client.jobs(ids).await).await);
            code = code.max(ids.code);
        } else if jobs.is_empty() {
            return Err(self.nothing_found());
        }
        Ok(Picked { found: if self.has_ids() { jobs } else { without_replaced(&jobs) }, code })
    }

    /// As [`jobs`](Self::jobs), but with nothing named it is the latest job, array or sweep.
    pub(crate) async fn jobs_or_latest(mut self, clients: &Clients) -> Result<Picked<Job>> {
        if !self.is_empty() {
            self.look_back(DAY);
            return self.jobs(clients).await;
        }
        let latest = clients.collect(async |client| Ok(vec![client.latest(&self.filter).await?])).await?;
        let latest = latest
            .into_iter()
            .max_by_key(|records| records.first().map(|first| first.submitted))
            .unwrap_or_default();
        let Some(group) = JobGroup::fold(&latest).next() else { return Err(self.nothing_found()) };
        crate::output::remark(format_args!(
            "the latest job is {group} ({})",
            latest[0].given_name().unwrap_or("no name")
        ));
        self.named = group.ids().into_iter().map(IdOrRange::Id).collect();
        self.jobs(clients).await
    }
}

/// The jobs come in order of id.
fn without_replaced(jobs: &[Job]) -> Vec<Job> {
    let mut tasks: Vec<Job> = jobs.iter().flat_map(Job::tasks).collect();
    let holders: std::collections::HashMap<String, JobId> =
        tasks.iter().filter_map(|job| Some((job.key()?.to_owned(), job.id().whole()))).collect();
    tasks.retain(|job| job.key().is_none_or(|key| holders[key] == job.id().whole()));
    tasks
}
