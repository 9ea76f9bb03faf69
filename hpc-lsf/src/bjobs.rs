use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::PoisonError,
    time::SystemTime,
};

use hpc_core::{
    AllocatedGpus, JobId, JobRecord, JobState, Result,
    backend::{JobQuery, Listing},
    runner::Output,
};
use serde::Deserialize;

use crate::{Lsf, failure, ids, settings::Caller, values};

const STATE_FIELDS: &str = "jobid jobindex stat";
const ALL_FIELDS: &str = "jobid jobindex stat user queue job_name job_description pend_reason exit_code exit_reason exec_host \
    submit_time start_time finish_time cpu_used max_mem output_file error_file sub_cwd proj_name runtimelimit nalloc_slot \
    exec_cwd gpu_alloc gpu_num nreq_slot";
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
    exec_cwd: String,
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
        let numbers = numbers(query);
        let takes_all = query.ids.is_none() || (query.own && numbers.len() > MOST_NAMED);
        let mut listing = Listing::default();
        for chunk in if takes_all { vec![&[][..]] } else { numbers.chunks(IDS_A_CALL).collect() } {
            let output = self.ask_for_known_fields(query, chunk).await?;
            // States alone need no settings.
            let caller = if query.state_only { &Caller::default() } else { &self.settings().await?.caller };
            listing.append(read(&output, query, caller, SystemTime::now())?);
        }
        Ok(listing)
    }

    /// Fix Packs differ in their fields, and one that is unknown fails the whole call. It is then left out for good.
    async fn ask_for_known_fields(&self, query: &JobQuery, numbers: &[String]) -> Result<Output> {
        let unknown = || self.unknown_fields.lock().unwrap_or_else(PoisonError::into_inner);
        let mut fields: Vec<&str> =
            if query.state_only { STATE_FIELDS } else { ALL_FIELDS }.split_whitespace().collect();
        loop {
            fields.retain(|field| !unknown().contains(field));
            let list = fields.join(" ");
            let selection: &[&str] = if query.all_users { &["-u", "all"] } else { &["-a"] };
            let args = selection
                .iter()
                .copied()
                .chain(["-X", "-o", &list, "-json"])
                .chain(numbers.iter().map(String::as_str));
            let output = self.ask("bjobs", args).await?;
            match refused_field(&output, &fields) {
                Some(field) => unknown().push(field),
                None => return Ok(output),
            }
        }
    }
}

fn refused_field(output: &Output, fields: &[&'static str]) -> Option<&'static str> {
    let reply = failure::words(output).to_ascii_lowercase();
    let line = reply.lines().find(|line| line.contains("field") && !reply.contains("\"records\""))?;
    let mut words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.find_map(|word| {
        fields.iter().copied().find(|field| *field == word && !matches!(word, "jobid" | "stat"))
    })
}

pub(crate) fn read(output: &Output, query: &JobQuery, caller: &Caller, now: SystemTime) -> Result<Listing> {
    let rows: Vec<Row> = match values::records("bjobs", output) {
        Ok(rows) => rows,
        Err(error) => {
            let words = failure::words(output);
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
            Some(id) if query.wants(&id) => listing.records.push(row.record(id, caller, now)),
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

    /// The file that LSF writes a log to. Our own jobs give it /dev/null, and write their logs themselves.
    fn log(&self, path: &str, id: &JobId, caller: &Caller) -> Option<PathBuf> {
        // bjobs writes the owner's home directory as `$HOME`.
        let expanded = |path: &str| match Path::new(path).strip_prefix("$HOME") {
            Ok(rest) => (self.user == caller.name).then(|| Path::new(&caller.home).join(rest)),
            Err(_) => Some(path.into()),
        };
        let element = id.index().map_or(0, |index| u64::from(index) + 1);
        let path = values::present(path)?
            .replace("%J", &id.number().to_string())
            .replace("%I", &element.to_string());
        let folder = expanded(values::present(&self.exec_cwd).unwrap_or(&self.sub_cwd)).unwrap_or_default();
        Some(folder.join(expanded(&path)?)).filter(|path| path.is_absolute() && path != "/dev/null")
    }

    fn record(self, id: JobId, caller: &Caller, now: SystemTime) -> JobRecord {
        let (state, reason) = match self.stat.as_str() {
            "PEND" | "WAIT" | "PROV" => (JobState::Pending, &self.pend_reason),
            "PSUSP" => (JobState::Held, &self.pend_reason),
            "RUN" => (JobState::Running, &self.error),
            "USUSP" | "SSUSP" => (JobState::Suspended, &self.stat),
            // The job is done, and so is its post-processing.
            "DONE" | "PDONE" | "POST_DONE" => (JobState::Completed, &self.error),
            // Only that has failed.
            "PERR" | "POST_ERR" => (JobState::Completed, &self.stat),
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
        [record.stdout, record.stderr] =
            [&self.output_file, &self.error_file].map(|path| self.log(path, &record.id, caller));
        record.without_placeholders()
    }
}
