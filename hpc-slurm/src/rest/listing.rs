//! Asking for jobs by the lightest route.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{PoisonError, atomic::Ordering},
    time::UNIX_EPOCH,
};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use hpc_core::{
    Error, ErrorKind, JobId, Result,
    backend::{JobQuery, Listing},
};
use reqwest::Method;
use serde::de::DeserializeOwned;

use super::{SlurmRest, http::encoded};
use crate::{
    ids,
    wire::{self, AccountedJob, LiveJob, Reply, StateOnly},
};

/// Proxies refuse a URL over 8 KiB, and slurmrestd cuts one over 64 KiB without a word.
const IDS_IN_A_URL: usize = 400;
/// Past this many, one request for everything is lighter than a request for each.
const MOST_SINGLE_REQUESTS: usize = 500;
/// The server takes about a second to describe so many.
const MOST_OF_ALL_USERS: usize = 2000;
const MOST_TASKS_ALONE: usize = 16;
pub(super) const AT_ONCE: usize = 8;

fn numbers(ids: &BTreeSet<JobId>) -> Vec<u64> {
    let mut numbers: Vec<u64> = ids.iter().map(JobId::number).collect();
    numbers.dedup();
    numbers
}

fn parameters(name: &str, numbers: &[u64]) -> String {
    numbers.iter().map(|number| format!("{name}={number}")).collect::<Vec<_>>().join("&")
}

/// The first number of a row's id, and the rest if it is an array task.
fn split(row: &StateOnly) -> (u64, Option<&str>) {
    let (number, task) =
        row.job_id.split_once('_').map_or((&*row.job_id, None), |(number, task)| (number, Some(task)));
    (number.parse().unwrap_or(0), task)
}

impl SlurmRest {
    pub(super) async fn rows<J: DeserializeOwned>(&self, path: String) -> Result<Vec<J>> {
        match self.call(Method::GET, &path, None).await? {
            reply if reply.finds_nothing() => Ok(Vec::new()),
            reply if reply.is_unknown_path() && path.starts_with("db/") => {
                Err(Error::new(ErrorKind::Unsupported, "this server keeps no history")
                    .with_hint("ask the site to enable accounting"))
            }
            reply if reply.is_unknown_path() && path.starts_with("jobs/state") => {
                self.learnt.lacks_states.store(true, Ordering::Relaxed);
                Err(reply.failure())
            }
            reply => Ok(reply.read::<Reply<J>>()?.jobs),
        }
    }

    async fn rows_of_all<J: DeserializeOwned + Send>(&self, paths: Vec<String>) -> Result<Vec<J>> {
        let requests: Vec<_> = paths.into_iter().map(|path| self.rows(path).boxed()).collect();
        stream::iter(requests).buffered(AT_ONCE).try_concat().await
    }

    /// States by the light query. `None` where the server has none.
    pub(super) async fn states(&self, query: &JobQuery, ids: &BTreeSet<JobId>) -> Result<Option<Listing>> {
        let lacks_states = || self.learnt.lacks_states.load(Ordering::Relaxed);
        if self.server().await?.version < 40 || lacks_states() {
            return Ok(None);
        }
        match self.state_rows(ids).await {
            Err(_) if lacks_states() => Ok(None),
            rows => Ok(Some(wire::states(&rows?, query))),
        }
    }

    async fn state_rows(&self, ids: &BTreeSet<JobId>) -> Result<Vec<StateOnly>> {
        let mut open = numbers(ids);
        let mut rows: Vec<StateOnly> = Vec::new();
        if self.learnt.breadth.asks_for_all(open.len()) {
            rows = self.rows("jobs/state/".into()).await?;
            self.learnt.breadth.note(open.len(), rows.len());
            rows.retain(|row| split(row).1.is_none());
            let plain: HashSet<u64> = rows.iter().map(|row| split(row).0).collect();
            open.retain(|number| !plain.contains(number));
        }
        for chunk in open.chunks(IDS_IN_A_URL) {
            rows.append(&mut self.states_of(chunk).await?);
        }
        Ok(rows)
    }

    /// A task that has started is listed under its own raw id, and has to be given back to its array.
    async fn states_of(&self, numbers: &[u64]) -> Result<Vec<StateOnly>> {
        let ask = |numbers: &[u64]| {
            self.rows::<StateOnly>(format!("jobs/state/?{}", parameters("job_id", numbers)))
        };
        let mut rows = ask(numbers).await?;
        let plain: HashSet<u64> =
            rows.iter().map(split).filter(|(_, task)| task.is_none()).map(|(number, _)| number).collect();
        let arrays: Vec<u64> = numbers.iter().copied().filter(|number| !plain.contains(number)).collect();
        let is_misnamed =
            |(number, task): &(u64, Option<&str>)| task.is_some() && arrays.binary_search(number).is_err();
        let misnamed: HashSet<u64> =
            rows.iter().map(split).filter(is_misnamed).map(|(number, _)| number).collect();

        let remembered = || self.learnt.arrays.lock().unwrap_or_else(PoisonError::into_inner);
        let mut owners: HashMap<u64, u64> = {
            let mut remembered = remembered();
            let known = misnamed
                .iter()
                .filter_map(|raw| Some((*raw, *remembered.get(raw).filter(|array| arrays.contains(array))?)))
                .collect();
            remembered.retain(|_, array| arrays.binary_search(array).is_err());
            known
        };
        for array in &arrays {
            if owners.len() == misnamed.len() {
                break;
            }
            let its_own: Vec<u64> = match arrays.len() == 1 {
                true => misnamed.iter().copied().collect(),
                false => ask(&[*array])
                    .await?
                    .iter()
                    .map(|row| split(row).0)
                    .filter(|raw| misnamed.contains(raw))
                    .collect(),
            };
            owners.extend(its_own.into_iter().map(|raw| (raw, *array)));
        }
        for row in &mut rows {
            if let (raw, Some(task)) = split(row)
                && let Some(array) = owners.get(&raw)
            {
                row.job_id.0 = format!("{array}_{task}");
            }
        }
        remembered().extend(owners);
        Ok(rows)
    }

    pub(super) async fn details(&self, query: &JobQuery) -> Result<Listing> {
        let server = self.server().await?;
        if query.all_users
            && server.version >= 40
            && let Ok(rows) = self.rows::<StateOnly>("jobs/state/".into()).await
            && rows.len() > MOST_OF_ALL_USERS
        {
            let cause =
                format!("slurmrestd would take too long to describe the {} jobs in the queue", rows.len());
            return Err(Error::new(ErrorKind::Unsupported, cause).with_hint("use Slurm's commands for this"));
        }
        let finds_tasks = server.version >= 40 && !server.drops_task_index();
        let ids: Vec<&JobId> = query.ids.iter().flatten().collect();
        let paths = |same: &[&JobId]| match same.len() <= MOST_TASKS_ALONE
            && same[0].index().is_some()
            && finds_tasks
        {
            true => same.iter().map(|id| format!("job/{}", ids::plain(id))).collect(),
            false => vec![format!("job/{}", same[0].number())],
        };
        let paths: Vec<String> = ids.chunk_by(|a, b| a.number() == b.number()).flat_map(paths).collect();
        let takes_all = query.ids.is_none() || paths.len() > MOST_SINGLE_REQUESTS;
        let mut jobs: Vec<LiveJob> =
            self.rows_of_all(if takes_all { vec!["jobs?flags=ALL".into()] } else { paths }).await?;
        if query.ids.is_none() && !query.all_users {
            let user = self.caller().await?;
            jobs.retain(|job| user.may_be(&job.user_name));
        }
        // Asked for a waiting task, the server gives the whole array.
        jobs.sort_by_key(|job| job.job_id.0);
        jobs.dedup_by_key(|job| job.job_id.0);
        let (mut listing, cut) = wire::live(jobs, query);
        for job in cut {
            self.add_cut_range(&job, query, &mut listing).await?;
        }
        Ok(listing)
    }

    /// The server cuts a long range of tasks short, with no way to ask for the rest.
    async fn add_cut_range(&self, job: &LiveJob, query: &JobQuery, listing: &mut Listing) -> Result<()> {
        let array = JobId::new(job.array_job_id.0.unwrap_or(0));
        if !query.wants_part_of(&array) {
            return Ok(());
        }
        let shown =
            job.array_task_string.rsplit_once(',').and_then(|(shown, _)| ids::tasks(array.number(), shown));
        let mut tasks = shown.unwrap_or_default();
        let whole = BTreeSet::from([array.clone()]);
        if let Some(states) = self.states(&JobQuery::ids(&whole), &whole).await? {
            tasks = states.brief.into_iter().map(|(id, _)| id).collect();
        } else if let Some(wanted) = &query.ids {
            // Tasks start in order, so those past the cut are still in the range.
            let last = tasks.last().cloned().unwrap_or(array.clone());
            tasks.extend(wanted.iter().filter(|id| array.covers(id) && **id > last).cloned());
            listing
                .unreadable
                .extend(wanted.contains(&array).then(|| format!("{array}_[{}", &*job.array_task_string)));
        }
        let listed: HashSet<JobId> = listing
            .records
            .iter()
            .filter(|record| array.covers(&record.id))
            .map(|record| record.id.clone())
            .collect();
        tasks.retain(|task| !listed.contains(task));
        ids::push_wanted(listing, query, None, tasks, |id| job.record(id));
        Ok(())
    }

    pub(super) async fn accounted(&self, query: &JobQuery) -> Result<Listing> {
        let server = self.server().await?;
        let version = server.version;
        let since = query
            .since
            .unwrap_or_else(|| std::time::SystemTime::now() - std::time::Duration::from_secs(86_400));
        let since = since.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let flag =
            |name: &str| if server.takes_history_flags() { format!("{name}=true&") } else { String::new() };
        let by_id = |chunk: &[u64]| match version {
            38 | 39 => {
                format!("db/jobs?step={}", chunk.iter().map(u64::to_string).collect::<Vec<_>>().join("%2C"))
            }
            _ => format!("db/jobs?{}{}", flag("show_duplicates"), parameters("step", chunk)),
        };
        let ids_a_request = if version < 40 || server.takes_lists() { IDS_IN_A_URL } else { 1 };
        let user = self.caller().await?;
        // Only its batch step tells whether an attempt ended by itself.
        let detail = match query.every_attempt {
            true => flag("show_duplicates"),
            false if version == 38 => "skip_steps=true&".to_owned(),
            false => flag("skip_steps"),
        };
        let paths = match &query.ids {
            Some(ids) => numbers(ids).chunks(ids_a_request).map(by_id).collect(),
            None => {
                let user = user
                    .name
                    .as_ref()
                    .filter(|_| version >= 40)
                    .map(|name| format!("&users={}", encoded(name)));
                let by_time = format!("db/jobs?{detail}start_time=uts{since}{}", user.unwrap_or_default());
                // By time alone, accounting leaves out a job that was cancelled before it was eligible to start.
                let tomorrow = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() + 86_400;
                vec![format!("{by_time}&end_time=uts{tomorrow}&state=CANCELLED"), by_time]
            }
        };
        let mut jobs: Vec<AccountedJob> = self.rows_of_all(paths).await?;
        jobs.retain(|job| query.ids.is_some() || user.may_be(&job.user));
        Ok(wire::history(jobs, query, None))
    }
}
