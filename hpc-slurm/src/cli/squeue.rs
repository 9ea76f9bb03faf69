use std::{collections::HashSet, sync::atomic::Ordering};

use hpc_core::{
    ErrorKind, JobId, JobRecord, Result,
    backend::{JobQuery, Listing},
};

use super::{Slurm, numbers, rows::Mark};
use crate::{gres, ids, values};

/// squeue compares each job with each id, so past this many it is quicker to list all and choose here.
const MOST_NAMED: usize = 300;
/// In a federation, the top six bits of an id name its cluster.
const FIRST_FEDERATED_ID: u64 = 1 << 26;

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

impl Slurm {
    pub(super) fn me(&self) -> String {
        self.token_owner().map_or_else(|| "--me".to_owned(), |user| format!("--user={user}"))
    }

    pub(super) async fn own_jobs(&self, query: &JobQuery) -> Result<Listing> {
        self.squeue(query, query.cluster.as_deref(), vec![self.me()]).await
    }

    pub(super) async fn jobs_by_id(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        ids: &[&JobId],
    ) -> Result<Listing> {
        let numbers = numbers(ids);
        let named = |numbers: &[String]| {
            Vec::from_iter((numbers.len() <= MOST_NAMED).then(|| format!("--jobs={}", numbers.join(","))))
        };
        if query.state_only && !self.is_old.load(Ordering::Relaxed) {
            match self
                .squeue(query, cluster, [vec!["--only-job-state".into()], named(&numbers)].concat())
                .await
            {
                Err(error) if error.reply().is_some_and(|reply| reply.contains("only-job-state")) => {
                    self.is_old.store(true, Ordering::Relaxed)
                }
                listing => return listing,
            }
        }
        if let [id] = ids
            && id.number() < FIRST_FEDERATED_ID
            && cluster.is_none()
        {
            // This spares the controller a question about its federation.
            return self.squeue(query, cluster, [vec!["--local".into()], named(&numbers)].concat()).await;
        }
        if numbers.len() == 1 || !query.own {
            return self.squeue(query, cluster, named(&numbers)).await;
        }
        // For two ids or more, the controller would send every user's jobs.
        let mut listing = self.squeue(query, cluster, vec![self.me()]).await?;
        let listed: HashSet<u64> = listing.states().map(|(id, _)| id.number()).collect();
        let missing: Vec<&JobId> = ids.iter().filter(|id| !listed.contains(&id.number())).copied().collect();
        // A site's wrapper may submit as another user.
        if !missing.is_empty() && !query.state_only {
            listing.append(
                self.squeue(
                    &JobQuery::ids(missing.iter().copied()),
                    cluster,
                    named(&super::numbers(&missing)),
                )
                .await?,
            );
        } else if listed.is_empty() {
            return self.squeue(query, cluster, named(&numbers)).await;
        }
        Ok(listing)
    }

    async fn squeue(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        selection: Vec<String>,
    ) -> Result<Listing> {
        let mark = Mark::new();
        let format = if query.state_only {
            "--format=%i %T".to_owned()
        } else {
            format!("--Format={}", mark.format(&FIELDS))
        };
        // The light query knows no hidden partitions, and 26.05 refuses it with --all.
        let all = selection.iter().all(|option| option != "--only-job-state").then(|| "--all".into());
        let args =
            ["--noheader".into(), "--states=all".into(), format].into_iter().chain(all).chain(selection);
        match self.read(self.prepare("squeue", cluster, args)).await {
            Ok(output) if query.state_only => Ok(states(&output.text(), query, cluster)),
            Ok(output) => Ok(details(&output.text(), &mark, query, cluster)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Listing::default()),
            Err(error) => Err(error),
        }
    }
}

pub(crate) fn states(text: &str, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let mut listing = Listing::default();
    for line in text.lines().filter(|line| line.starts_with(|c: char| c.is_ascii_digit())) {
        match line.split_once(' ').and_then(|(id, state)| Some((ids::expand(id)?, state))) {
            Some((ids, state)) => ids::push_states(&mut listing, query, cluster, ids, state),
            None => listing.unreadable.push(line.to_owned()),
        }
    }
    listing
}

fn details(text: &str, mark: &Mark, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let mut listing = Listing::default();
    let cut_off = mark.rows(text, |row: [&str; FIELDS.len()], heading| match ids::expand(row[0]) {
        Some(ids) => ids::push_wanted(
            &mut listing,
            query,
            if query.ids.is_some() { cluster } else { heading.or(cluster) },
            ids,
            |id| record(id, row),
        ),
        None => listing.unreadable.push(row[..3].join(" ")),
    });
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
    values::set_logs(&mut record, [stdout, stderr, workdir], raw_id.parse().unwrap_or(0));
    values::with_start_failure(record.without_placeholders())
}
