use std::{
    collections::{BTreeSet, HashMap},
    sync::atomic::Ordering,
};

use hpc_core::{
    JobId, JobRecord, JobState, Memory, Result,
    backend::{JobQuery, Listing},
};

use super::{Slurm, is_outage, numbers, rows::Mark};
use crate::{
    attempts::{self, StepEnd, StepGpus},
    gres, ids, values, wire,
};

/// One argument may not pass 128 KiB.
const IDS_A_CALL: usize = 5000;
/// JSON costs ten times what text does, and has to come within the deadline.
const IDS_A_JSON_CALL: usize = 1000;
/// Past this many tasks of one array, the database finds the whole array sooner.
const MOST_TASKS_NAMED: usize = 100;

pub(crate) const FIELDS: [&str; 26] = [
    "JobID",
    "State",
    "ExitCode",
    "Submit",
    "Start",
    "End",
    "NodeList",
    "AllocTRES",
    "TotalCPU",
    "MaxRSS",
    "User",
    "Partition",
    "JobName",
    "Comment",
    "NTasks",
    "TRESUsageInTot",
    "SubmitLine",
    "Account",
    "QOS",
    "Timelimit",
    "ReqTRES",
    "JobIDRaw",
    "WorkDir",
    "StdOut",
    "StdErr",
    "Restarts",
];

impl Slurm {
    pub(super) async fn own_history(&self, query: &JobQuery) -> Result<Listing> {
        let seconds = query.since.map_or(86_400, |since| since.elapsed().unwrap_or_default().as_secs() + 1);
        let mut selection = vec![format!("--starttime=now-{}minutes", seconds.div_ceil(60))];
        // Only its batch step tells whether an attempt ended by itself.
        if !query.every_attempt {
            selection.push("--allocations".to_owned());
        }
        selection.extend(self.token_owner().map(|user| format!("--user={user}")));
        // By time alone, accounting leaves out a job that was cancelled before it was eligible to start.
        let cancelled = [&selection[..], &["--endtime=now".into(), "--state=CANCELLED".into()]].concat();
        self.sacct(query, query.cluster.as_deref(), &[selection, cancelled]).await
    }

    pub(super) async fn history_by_id(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        ids: &[&JobId],
    ) -> Result<Listing> {
        // A task's own id finds nothing while it shares a record with other waiting tasks.
        let words = numbers(ids);
        let mut listing = Listing::default();
        for chunk in words.chunks(IDS_A_CALL) {
            listing.append(self.sacct(query, cluster, &[vec![format!("--jobs={}", chunk.join(","))]]).await?);
        }
        Ok(listing)
    }

    /// The jobs that any of these selections has.
    async fn sacct(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        selections: &[Vec<String>],
    ) -> Result<Listing> {
        let (mut listing, mut has_restarts) = (Listing::default(), false);
        for selection in selections {
            let rows;
            (rows, has_restarts) = self.sacct_rows(query, cluster, selection).await?;
            listing.append(rows);
        }
        listing.records = attempts::arrange(listing.records, query, has_restarts);
        self.correct_exit_codes(&mut listing.records, cluster).await?;
        Ok(listing)
    }

    /// A record for each row, and whether the rows count restarts.
    async fn sacct_rows(
        &self,
        query: &JobQuery,
        cluster: Option<&str>,
        selection: &[String],
    ) -> Result<(Listing, bool)> {
        let mark = Mark::new();
        loop {
            let is_old = self.is_old.load(Ordering::Relaxed);
            let mut fields = FIELDS.join(",");
            if is_old {
                // Accounting has no names of logs before 24.05. An always empty field keeps the rows' shape.
                fields = fields.replace("StdOut,StdErr", "BlockID,BlockID");
            }
            let has_restarts = !is_old && !self.learnt.lacks_restarts.load(Ordering::Relaxed);
            if !has_restarts {
                fields = fields.replace("Restarts", "BlockID");
            }
            let fixed = ["--parsable", "--noconvert", "--duplicates"].map(String::from);
            let args = fixed
                .into_iter()
                .chain([format!("--delimiter={}", mark.0), format!("--format={fields}")])
                .chain(selection.iter().cloned());
            match self.read(self.prepare("sacct", cluster, args)).await {
                Err(error) if !is_old && error.reply().is_some_and(|reply| reply.contains("StdOut")) => {
                    self.is_old.store(true, Ordering::Relaxed);
                }
                Err(error)
                    if has_restarts && error.reply().is_some_and(|reply| reply.contains("Restarts")) =>
                {
                    self.learnt.lacks_restarts.store(true, Ordering::Relaxed);
                }
                output => return Ok((read(&output?.text(), &mark, query, cluster), has_restarts)),
            }
        }
    }

    /// Before 25.05, the text form takes 128 off codes from 128 up. From 23.11 the JSON form is right.
    async fn correct_exit_codes(&self, records: &mut [JobRecord], cluster: Option<&str>) -> Result<()> {
        let is_exact = self.learnt.config.get().is_some_and(|config| config.prints_high_exit_codes);
        if is_exact || self.is_old.load(Ordering::Relaxed) {
            return Ok(());
        }
        let is_in_doubt = |record: &JobRecord| {
            let has_code = record.exit_code.is_some_and(|code| (1..128).contains(&code));
            let may_be_128 =
                record.state == JobState::Failed && record.exit_code.is_none() && record.signal.is_none();
            (has_code || may_be_128) && record.start_failure.is_none()
        };
        let in_doubt: BTreeSet<JobId> =
            records.iter().filter(|record| is_in_doubt(record)).map(|record| record.id.clone()).collect();
        let mut words = Vec::new();
        for same in Vec::from_iter(&in_doubt).chunk_by(|a, b| a.number() == b.number()) {
            if same.len() > MOST_TASKS_NAMED {
                words.push(same[0].number().to_string());
            } else {
                words.extend(same.iter().copied().map(ids::plain));
            }
        }
        let (mut query, mut codes) = (JobQuery::ids(in_doubt), HashMap::new());
        query.every_attempt = true;
        for chunk in words.chunks(IDS_A_JSON_CALL) {
            let args =
                ["--json".to_owned(), "--duplicates".to_owned(), format!("--jobs={}", chunk.join(","))];
            let output = match self.read(self.prepare("sacct", cluster, args)).await {
                Ok(output) => output,
                Err(error) if is_outage(&error) => return Err(error),
                // The site has built Slurm without JSON.
                Err(_) => break,
            };
            // A site's wrapper may print notices around it.
            let text = output.text();
            let json = &text[text.find("{\n").unwrap_or(0)..];
            let mut values =
                serde_json::Deserializer::from_str(json).into_iter::<wire::Reply<wire::AccountedJob>>();
            let Some(Ok(reply)) = values.next() else {
                break;
            };
            for exact in wire::history(reply.jobs, &query, cluster).records {
                if let Some(code) = exact.exit_code {
                    codes.insert((exact.id, exact.submitted), code);
                }
            }
        }
        for record in records.iter_mut().filter(|record| is_in_doubt(record)) {
            let exact = codes.get(&(record.id.clone(), record.submitted)).copied();
            record.exit_code = exact.or(record.exit_code);
        }
        Ok(())
    }
}

pub(super) fn read(text: &str, mark: &Mark, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let mut listing = Listing::default();
    let mut places = HashMap::<&str, usize>::new();
    let cut_off = mark.rows(text, "JobID", |row: [&str; FIELDS.len()], _| {
        let [id, state, exit, _, _, ended, _, tres, _, rss, _, _, _, _, tasks, used, ..] = row;
        if let Some((job, step)) = id.split_once('.').filter(|_| !id.contains('[')) {
            let Some(record) = places.get(job).and_then(|place| listing.records.get_mut(*place)) else {
                return;
            };
            let peak = Memory::parse_in(rss, Memory::bytes(1)).ok().filter(|size| size.as_bytes() > 0);
            record.peak_memory = record.peak_memory.max(peak);
            let gpus = StepGpus {
                count: gres::count_in(tres, "gres/gpu").unwrap_or(0),
                utilization: gres::count_in(used, "gres/gpuutil").map(Into::into),
                memory: gres::size_in(used, "gres/gpumem"),
            };
            gpus.add_to(record);
            let limit = gres::size_in(tres, "mem");
            let tasks = tasks.parse().unwrap_or(1);
            StepEnd { state: values::state([state]), peak, tasks, limit }.note_memory_kill(record);
            if step == "batch" {
                attempts::restore_own_end(record, values::state([state]), values::time_in(ended));
            }
            // A job that was stopped shows 0:0, and its batch step the signal.
            if step == "batch"
                && record.state.is_final()
                && record.state != JobState::Completed
                && record.signal.is_none()
            {
                record.signal =
                    values::exit(exit).1.filter(|signal| *signal > 0 && record.exit_code.is_none());
            }
            return;
        }
        let before = listing.records.len();
        match ids::expand(id) {
            Some(ids) => ids::push_wanted(&mut listing, query, cluster, ids, |id| record(id, row)),
            None => listing.unreadable.push(row[..2].join(" ")),
        }
        if listing.records.len() > before {
            places.insert(id, before);
        }
    });
    listing.unreadable.extend(cut_off.map(Into::into));
    listing
}

fn record(id: JobId, row: [&str; FIELDS.len()]) -> JobRecord {
    let [_, state, exit, submitted, started, ended, nodes, tres, cpu, _, user, queue, name, comment, ..] =
        row;
    let [.., submit_line, account, qos, limit, requested, raw_id, workdir, stdout, stderr, restarts] = row;
    let mut record = values::record(id, [state], "");
    (record.exit_code, record.signal) = values::exit(exit);
    record.attempt = restarts.parse().unwrap_or(0);
    [record.submitted, record.started, record.ended] = [submitted, started, ended].map(values::time_in);
    record.nodes = values::nodes(nodes);
    record.gpus = gres::allocated_in(tres);
    record.requested_gpus = gres::allocated_in(requested);
    record.cpus = gres::count_in(tres, "cpu").or(gres::count_in(requested, "cpu"));
    record.memory = gres::size_in(tres, "mem").or(gres::size_in(requested, "mem"));
    record.time_limit = values::duration(limit).filter(|limit| !limit.is_zero());
    [record.account, record.qos] = [account, qos].map(values::owned);
    record.cpu_time = values::duration(cpu).filter(|time| !time.is_zero());
    [record.user, record.queue, record.name, record.comment] =
        [user, queue, name, comment].map(values::owned);
    record.tag = values::tag_in(submit_line);
    if values::present(workdir).is_some() {
        values::set_logs(&mut record, [stdout, stderr, workdir], raw_id.parse().unwrap_or(0));
    }
    if state == "REQUEUED" {
        attempts::end_as_requeued(&mut record);
    }
    values::with_start_failure(record.without_placeholders())
}
