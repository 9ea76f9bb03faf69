use std::{collections::HashSet, time::SystemTime};

use hpc_core::{
    AllocatedGpus, JobId, JobRecord, JobState, Result,
    backend::{JobQuery, Listing},
    runner::Output,
};
use serde::Deserialize;

use crate::{Lsf, ids, values};

const STATE_FIELDS: &str = "jobid jobindex stat";
const ALL_FIELDS: &str = "jobid jobindex stat user queue job_name job_description pend_reason exit_code exit_reason exec_host \
    submit_time start_time finish_time cpu_used max_mem output_file error_file sub_cwd proj_name runtimelimit nalloc_slot";
/// Fields that early Fix Packs may lack.
const LATER_FIELDS: &str = "gpu_alloc gpu_num nreq_slot";
pub(crate) const IDS_A_CALL: usize = 5000;
/// Past this many of the caller's own jobs, asking for all of them is lighter on mbatchd.
const MOST_NAMED: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE")]
struct Row {
    jobid: String,
    jobindex: String,
    stat: String,
    error: String,
    user: String,
    queue: String,
    job_name: String,
    job_description: String,
    pend_reason: String,
    exit_code: String,
    exit_reason: String,
    #[serde(alias = "ALLOC_SLOT")]
    exec_host: String,
    submit_time: String,
    start_time: String,
    finish_time: String,
    cpu_used: String,
    max_mem: String,
    output_file: String,
    error_file: String,
    sub_cwd: String,
    proj_name: String,
    runtimelimit: String,
    nalloc_slot: String,
    nreq_slot: String,
    gpu_alloc: String,
    gpu_num: String,
}

/// The numbers of the jobs that a query names, each once.
pub(crate) fn numbers(query: &JobQuery) -> Vec<String> {
    let mut numbers: Vec<u64> = query.ids.iter().flatten().map(JobId::number).collect();
    numbers.dedup();
    numbers.iter().map(u64::to_string).collect()
}

impl Lsf {
    pub(crate) async fn bjobs(&self, query: &JobQuery) -> Result<Listing> {
        if query.is_empty() {
            return Ok(Listing::default());
        }
        // One unknown field would fail the whole call.
        let fields = match query.state_only {
            true => STATE_FIELDS.to_owned(),
            false if self.settings().await?.has_fix_pack(11) => format!("{ALL_FIELDS} {LATER_FIELDS}"),
            false => ALL_FIELDS.to_owned(),
        };
        let numbers = numbers(query);
        let takes_all = query.ids.is_none() || (query.own && numbers.len() > MOST_NAMED);
        let mut listing = Listing::default();
        for chunk in if takes_all { vec![&[][..]] } else { numbers.chunks(IDS_A_CALL).collect() } {
            let args =
                ["-a", "-X", "-o", &fields, "-json"].into_iter().chain(chunk.iter().map(String::as_str));
            listing.append(read(&self.ask("bjobs", args).await?, query, SystemTime::now())?);
        }
        Ok(listing)
    }
}

pub(crate) fn read(output: &Output, query: &JobQuery, now: SystemTime) -> Result<Listing> {
    let rows: Vec<Row> = match values::records("bjobs", output) {
        Ok(rows) => rows,
        Err(error) => {
            let words = crate::failure::words(output);
            let is_absence = |line: &str| {
                line.ends_with("is not found") || (line.starts_with("No ") && line.ends_with("job found"))
            };
            return if words.trim().lines().all(is_absence) && !words.trim().is_empty() {
                Ok(Listing::default())
            } else {
                Err(error)
            };
        }
    };
    let mut listing = Listing::default();
    for row in rows.into_iter().filter(|row| !row.error.contains("not found")) {
        match row.id().filter(|_| !row.stat.is_empty()) {
            Some(id) if query.wants(&id) => listing.records.push(row.record(id, now)),
            Some(_) => {}
            None => listing.unreadable.push(format!("{} {} {}", row.jobid, row.stat, row.error)),
        }
    }
    Ok(listing)
}

/// `hostA:0,1,0,1;hostB:2:1/0` names a GPU once for each task that may use it.
fn count_gpus(allocation: &str) -> u32 {
    let on_hosts = allocation.split(';').filter_map(|host| host.split_once(':'));
    on_hosts
        .flat_map(|(host, gpus)| gpus.split(',').map(move |gpu| (host, gpu)))
        .collect::<HashSet<_>>()
        .len() as u32
}

impl Row {
    fn id(&self) -> Option<JobId> {
        let id = ids::read(&self.jobid)?;
        Some(
            self.jobindex
                .parse::<u32>()
                .ok()
                .and_then(|element| element.checked_sub(1))
                .map_or(id.clone(), |index| id.task(index)),
        )
    }

    fn record(self, id: JobId, now: SystemTime) -> JobRecord {
        let (state, reason) = match self.stat.as_str() {
            "PEND" | "WAIT" | "PROV" => (JobState::Pending, &self.pend_reason),
            "PSUSP" => (JobState::Held, &self.pend_reason),
            "RUN" => (JobState::Running, &self.error),
            "USUSP" | "SSUSP" => (JobState::Suspended, &self.stat),
            "DONE" => (JobState::Completed, &self.error),
            "EXIT" => (values::ending(&self.exit_reason), &self.exit_reason),
            // UNKWN and ZOMBI may yet turn out either way.
            _ => (JobState::Unknown, &self.stat),
        };
        let owned = |text: &str| values::present(text).map(str::to_owned);
        let mut record = JobRecord::new(id, state);
        record.reason = owned(reason.trim_end_matches(';'));
        record.exit_code = self.exit_code.parse().ok();
        let name = self
            .job_name
            .rsplit_once('[')
            .filter(|_| record.id.index().is_some())
            .map_or(&*self.job_name, |(name, _)| name);
        [record.name, record.user, record.queue, record.comment] =
            [name, &self.user, &self.queue, &self.job_description].map(owned);
        [record.submitted, record.started, record.ended] =
            [&self.submit_time, &self.start_time, &self.finish_time].map(|time| values::time(time, now));
        record.nodes = values::hosts(self.exec_host.split(':'));
        record.gpus.extend(
            Some(count_gpus(&self.gpu_alloc))
                .filter(|count| *count > 0)
                .map(|count| AllocatedGpus::new(None, count)),
        );
        let count = |text: &str| text.parse::<u32>().ok().filter(|count| *count > 0);
        record.requested_gpus.extend(count(&self.gpu_num).map(|count| AllocatedGpus::new(None, count)));
        record.cpus = count(&self.nalloc_slot).or(count(&self.nreq_slot));
        (record.account, record.time_limit) = (owned(&self.proj_name), values::limit(&self.runtimelimit));
        (record.cpu_time, record.peak_memory) =
            (values::duration(&self.cpu_used), values::size(&self.max_mem));
        // Our own jobs give LSF /dev/null, and write their logs themselves.
        let log = |path: &str| {
            Some(std::path::Path::new(&self.sub_cwd).join(values::present(path)?))
                .filter(|path| path.is_absolute() && path != "/dev/null")
        };
        (record.stdout, record.stderr) = (log(&self.output_file), log(&self.error_file));
        record.without_placeholders()
    }
}
