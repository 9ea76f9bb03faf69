use std::{collections::HashSet, sync::atomic::Ordering};

use hpc_core::{
    ErrorKind, JobId, JobRecord, Result,
    backend::{JobQuery, Listing},
};

use super::{Slurm, numbers, rows::Mark};
use crate::{gres, ids, values};

/// squeue compares each job with each id, so longer lists take several calls.
const IDS_A_CALL: usize = 1000;
/// Up to this many jobs of other users are asked for one by one.
const MOST_ASKED_ALONE: usize = 16;

const STATES_FORMAT: &str = "--format=%i %T";
const FIELDS: [&str; 26] = [
    "JobArrayID",
    "JobID",
    "State",
    "Reason",
    "exit_code",
    "RestartCnt",
    "SubmitTime",
    "StartTime",
    "EndTime",
    "NodeList",
    "tres-alloc",
    "tres-per-node",
    "tres-per-job",
    "UserName",
    "Partition",
    "Name",
    "Comment",
    "STDOUT",
    "STDERR",
    "WorkDir",
    "TimeLimit",
    "TimeUsed",
    "tres-per-task",
    "NumTasks",
    "Account",
    "QOS",
];

/// squeue takes a fifth less time without these.
const DETAILS: [&str; 7] = ["JobID", "UserName", "STDOUT", "STDERR", "WorkDir", "Account", "QOS"];

impl Slurm {
    pub(super) fn me(&self) -> String {
        self.token_owner().map_or_else(|| "--me".to_owned(), |user| format!("--user={user}"))
    }

    pub(super) async fn own_jobs(&self, query: &JobQuery) -> Result<Listing> {
        let selection = if query.all_users { "--states=PENDING".to_owned() } else { self.me() };
        self.squeue(query, query.cluster.as_deref(), vec![selection]).await
    }

    /// Except in the light query, the controller answers two ids or more with every user's jobs. So this asks for
    /// the caller's jobs, and then for those that were not among them.
    pub(super) async fn jobs_by_id(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        ids: &[&JobId],
    ) -> Result<Listing> {
        if query.state_only
            && let Some(listing) = self.light_query(query, cluster, &numbers(ids)).await?
        {
            return Ok(listing);
        }
        if numbers(ids).len() == 1 {
            return self.one_job(query, cluster, ids[0]).await;
        }
        let mut listing = self.squeue(query, cluster, vec![self.me()]).await?;
        let listed: HashSet<u64> = listing.states().map(|(id, _)| id.number()).collect();
        let mut missing: Vec<&JobId> =
            ids.iter().filter(|id| !listed.contains(&id.number())).copied().collect();
        // A site's wrapper may submit as another user, but then none of the jobs is listed.
        if missing.is_empty() || (query.own && !listed.is_empty()) {
            return Ok(listing);
        }
        let rest = JobQuery::ids(missing.iter().map(|id| id.whole())).state_only();
        if let Some(queued) = self.light_query(&rest, cluster, &numbers(&missing)).await? {
            let queued: HashSet<u64> = queued.states().map(|(id, _)| id.number()).collect();
            missing.retain(|id| queued.contains(&id.number()));
        }
        missing.dedup_by_key(|id| id.number());
        if missing.len() > MOST_ASKED_ALONE {
            return self.squeue(query, cluster, Vec::new()).await;
        }
        for id in missing {
            listing.append(self.one_job(query, cluster, id).await?);
        }
        Ok(listing)
    }

    async fn one_job(&self, query: &JobQuery, cluster: Option<&str>, id: &JobId) -> Result<Listing> {
        // This spares the controller a question about its federation.
        let local = (cluster.is_none() && !ids::is_federated(id)).then(|| "--local".to_owned());
        self.squeue(query, cluster, local.into_iter().chain([format!("--jobs={}", id.number())]).collect())
            .await
    }

    /// States by the query that came with 24.05. `None` on an older release.
    async fn light_query(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        numbers: &[String],
    ) -> Result<Option<Listing>> {
        if self.is_old.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let takes_all = self.learnt.breadth.asks_for_all(numbers.len());
        let mut listing = Listing::default();
        for chunk in numbers.chunks(if takes_all { usize::MAX } else { IDS_A_CALL }) {
            // This query knows no hidden partitions, and 26.05 refuses it with --all.
            let mut options = vec!["--only-job-state".to_owned(), STATES_FORMAT.to_owned()];
            options.extend((!takes_all).then(|| format!("--jobs={}", chunk.join(","))));
            let text = match self.squeue_text(cluster, options).await {
                Err(error) if error.reply().is_some_and(|reply| reply.contains("only-job-state")) => {
                    self.is_old.store(true, Ordering::Relaxed);
                    return Ok(None);
                }
                text => text?,
            };
            listing.append(states(&text, query, cluster));
            if takes_all {
                self.learnt.breadth.note(listing.brief.len(), text.lines().count());
            }
        }
        Ok(Some(listing))
    }

    async fn squeue(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        selection: Vec<String>,
    ) -> Result<Listing> {
        let mark = Mark::new();
        let format = if query.state_only {
            STATES_FORMAT.to_owned()
        } else {
            let is_wanted = |field: &&str| !query.skips_details || !DETAILS.contains(field);
            format!("--Format={}", mark.format(&Vec::from_iter(FIELDS.into_iter().filter(is_wanted))))
        };
        let text = self.squeue_text(cluster, [vec![format, "--all".into()], selection].concat()).await?;
        Ok(if query.state_only {
            states(&text, query, cluster)
        } else {
            details(&text, &mark, query, cluster)
        })
    }

    async fn squeue_text(&self, cluster: Option<&str>, options: Vec<String>) -> Result<String> {
        let picks_states = options.iter().any(|option| option.starts_with("--states"));
        let args = (!picks_states).then(|| "--states=all".to_owned()).into_iter().chain(options);
        match self.read(self.prepare("squeue", cluster, args)).await {
            Ok(output) => Ok(output.text().into_owned()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Err(error) => Err(error),
        }
    }
}

/// A site's wrapper may print notices around the rows.
fn states(text: &str, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let (mut listing, mut has_the_format) = (Listing::default(), text.trim().is_empty());
    let is_state = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    for (id, state) in text.lines().filter_map(|line| line.split_once(' ')).filter(|(_, word)| is_state(word))
    {
        if let Some(ids) = ids::expand(id) {
            ids::push_states(&mut listing, query, cluster, ids, state);
        } else if id.contains("_[") {
            listing.unreadable.push(format!("{id} {state}"));
        } else if id != "JOBID" {
            continue;
        }
        has_the_format = true;
    }
    if !has_the_format {
        listing.unreadable.push(text.to_owned());
    }
    listing
}

fn details(text: &str, mark: &Mark, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let mut listing = Listing::default();
    let mut add = |row: [&str; FIELDS.len()], heading: Option<&str>| match ids::expand(row[0]) {
        // Other users' arrays can be huge.
        _ if query.all_users && !row.iter().any(|field| field.contains("gpu")) => {}
        Some(ids) => ids::push_wanted(
            &mut listing,
            query,
            if query.ids.is_some() { cluster } else { heading.or(cluster) },
            ids,
            |id| record(id, row),
        ),
        None => listing.unreadable.push(row[..3].join(" ")),
    };
    let cut_off = if query.skips_details {
        let is_there = FIELDS.map(|field| !DETAILS.contains(&field));
        mark.rows(text, "JOBID", |row: [&str; FIELDS.len() - DETAILS.len()], heading| {
            let mut values = row.into_iter();
            add(
                is_there.map(|is_there| if is_there { values.next().unwrap_or_default() } else { "" }),
                heading,
            )
        })
    } else {
        mark.rows(text, "JOBID", add)
    };
    listing.unreadable.extend(cut_off.map(Into::into));
    listing
}

fn record(id: JobId, row: [&str; FIELDS.len()]) -> JobRecord {
    let [
        _,
        raw_id,
        state,
        reason,
        exit,
        restarts,
        submitted,
        started,
        ended,
        nodes,
        tres,
        per_node,
        per_job,
        user,
        queue,
        name,
        comment,
        stdout,
        stderr,
        workdir,
        limit,
        time_used,
        per_task,
        tasks,
        account,
        qos,
    ] = row;
    let mut record = values::record(id, [state], reason);
    (record.exit_code, record.signal) = values::exit(exit);
    record.attempt = restarts.parse().unwrap_or(0);
    [record.submitted, record.started, record.ended] = [submitted, started, ended].map(values::time_in);
    record.time_limit = values::duration(limit);
    // Slurm counts no time for a waiting job, which tells it from one that ran for just its limit.
    if state == "COMPLETING" && time_used == "0:00" && values::awaits_next_attempt(&record) {
        record.state = values::record(record.id.clone(), ["PENDING"], reason).state;
    }
    record.nodes = values::nodes(nodes);
    record.gpus = gres::allocated_in(tres);
    let tasks = tasks.parse().unwrap_or(1);
    gres::Request { per_job, per_node, per_task, tasks, totals: tres }.complete(&mut record);
    [record.account, record.qos] = [account, qos].map(values::owned);
    [record.user, record.queue, record.comment] = [user, queue, comment].map(values::owned);
    record.name = Some(name.to_owned());
    if !raw_id.is_empty() {
        values::set_logs(&mut record, [stdout, stderr, workdir], raw_id.parse().unwrap_or(0));
    }
    values::with_start_failure(record.without_placeholders())
}
