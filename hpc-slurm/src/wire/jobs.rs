use std::time::Duration;

use hpc_core::{
    AllocatedGpus, JobId, JobRecord, JobState, Memory,
    backend::{JobQuery, Listing},
};
use serde::Deserialize;

use super::shapes::{Exit, Number, Text};
use crate::{
    attempts::{self, StepEnd, StepGpus},
    gres, ids, values,
};

/// The jobs that one record stands for. `None` if its range of tasks was cut short.
fn ids_of(raw: Number, array: Number, task: Number, range: &str) -> Option<Vec<JobId>> {
    match (array.0.filter(|array| *array > 0), task.0.and_then(|task| u32::try_from(task).ok())) {
        (Some(array), Some(task)) if task < u32::MAX - 1 => Some(vec![JobId::new(array).task(task)]),
        (Some(array), _) if range.starts_with("0x") => {
            bits(&range[2..]).map(|bits| bits.into_iter().map(|bit| JobId::new(array).task(bit)).collect())
        }
        (Some(array), _) if !range.is_empty() => ids::tasks(array, range),
        _ => Some(vec![JobId::new(raw.0?)]),
    }
}

/// Accounting gives a range of tasks as a mask in hexadecimal.
fn bits(mask: &str) -> Option<Vec<u32>> {
    let digits: Vec<u32> = mask.chars().rev().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
    Some((0..digits.len() as u32 * 4).filter(|bit| digits[*bit as usize / 4] >> (bit % 4) & 1 == 1).collect())
}

/// A row of `/jobs/state`.
#[derive(Deserialize)]
pub(crate) struct StateOnly {
    pub(crate) job_id: Text,
    state: Text,
}

pub(crate) fn states(rows: &[StateOnly], query: &JobQuery) -> Listing {
    let mut listing = Listing::default();
    for row in rows {
        match ids::expand(&row.job_id) {
            Some(ids) => ids::push_states(&mut listing, query, None, ids, &row.state),
            None => listing.unreadable.push(row.job_id.0.clone()),
        }
    }
    listing
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct LiveJob {
    pub(crate) job_id: Number,
    pub(crate) array_job_id: Number,
    array_task_id: Number,
    pub(crate) array_task_string: Text,
    job_state: Text,
    state_reason: Text,
    exit_code: Exit,
    restart_cnt: Number,
    submit_time: Number,
    start_time: Number,
    end_time: Number,
    time_limit: Number,
    nodes: Text,
    gres_detail: Text,
    tres_alloc_str: Text,
    tres_per_node: Text,
    tres_per_job: Text,
    tres_per_task: Text,
    tres_req_str: Text,
    tasks: Number,
    account: Text,
    qos: Text,
    pub(crate) user_name: Text,
    partition: Text,
    name: Text,
    comment: Text,
    command: Text,
    standard_output: Text,
    standard_error: Text,
    current_working_directory: Text,
}

impl LiveJob {
    pub(crate) fn ids(&self) -> Option<Vec<JobId>> {
        ids_of(self.job_id, self.array_job_id, self.array_task_id, &self.array_task_string)
    }

    pub(crate) fn record(&self, id: JobId) -> JobRecord {
        let mut record = values::record(id, self.job_state.split(','), &self.state_reason);
        (record.exit_code, record.signal) = self.exit_code.0;
        record.attempt = self.restart_cnt.0.unwrap_or(0) as u32;
        [record.submitted, record.started, record.ended] =
            [self.submit_time, self.start_time, self.end_time].map(|time| values::time(time.0?));
        record.time_limit = self.time_limit.0.and_then(values::limit);
        // Before v0.0.40 the flag hides the state.
        if &*self.job_state == "COMPLETING"
            && &*self.state_reason != "TimeLimit"
            && values::awaits_next_attempt(&record)
        {
            record.state = values::record(record.id.clone(), ["PENDING"], &self.state_reason).state;
        }
        record.nodes = values::nodes(&self.nodes);
        record.gpus = Some(gres::in_detail(&self.gres_detail))
            .filter(|gpus| !gpus.is_empty())
            .unwrap_or_else(|| gres::allocated_in(&self.tres_alloc_str));
        let request = gres::Request {
            per_job: &self.tres_per_job,
            per_node: &self.tres_per_node,
            per_task: &self.tres_per_task,
            tasks: self.tasks.0.and_then(|tasks| tasks.try_into().ok()).unwrap_or(1),
            totals: values::present(&self.tres_alloc_str).unwrap_or(&self.tres_req_str),
        };
        request.complete(&mut record);
        [record.account, record.qos] = [&self.account, &self.qos].map(|text| values::owned(text));
        [record.user, record.queue, record.comment] =
            [&self.user_name, &self.partition, &self.comment].map(|text| values::owned(text));
        record.name = Some(self.name.0.clone());
        record.tag = self.command.parse().ok();
        values::set_logs(
            &mut record,
            [&self.standard_output, &self.standard_error, &self.current_working_directory],
            self.job_id.0.unwrap_or(0),
        );
        values::with_start_failure(record.without_placeholders())
    }
}

/// Gives the listing, and the records whose ranges of tasks were cut short.
pub(crate) fn live(jobs: Vec<LiveJob>, query: &JobQuery) -> (Listing, Vec<LiveJob>) {
    let (mut listing, mut cut) = (Listing::default(), Vec::new());
    for job in jobs {
        match job.ids() {
            Some(ids) => ids::push_wanted(&mut listing, query, None, ids, |id| job.record(id)),
            None => cut.push(job),
        }
    }
    (listing, cut)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct AccountedJob {
    job_id: Number,
    array: Array,
    state: State,
    exit_code: Exit,
    restart_cnt: Number,
    time: Times,
    nodes: Text,
    tres: Resources,
    pub(crate) user: Text,
    account: Text,
    qos: Text,
    partition: Text,
    name: Text,
    comment: Comment,
    stdout: Text,
    stderr: Text,
    working_directory: Text,
    submit_line: Text,
    steps: Vec<Step>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Array {
    job_id: Number,
    task_id: Number,
    task: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    current: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Comment {
    job: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Times {
    submission: Number,
    start: Number,
    end: Number,
    total: CpuTime,
    limit: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CpuTime {
    seconds: Number,
    microseconds: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    allocated: Option<Vec<Resource>>,
    requested: Option<Vec<Resource>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resource {
    r#type: Text,
    name: Text,
    count: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Step {
    state: Text,
    exit_code: Exit,
    time: Times,
    tres: StepResources,
    tasks: Tasks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tasks {
    count: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StepResources {
    /// In spite of its name, what the step used.
    requested: Usage,
    allocated: Option<Vec<Resource>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Usage {
    max: Option<Vec<Resource>>,
    total: Option<Vec<Resource>>,
}

impl CpuTime {
    fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.0.unwrap_or(0))
            .saturating_add(Duration::from_micros(self.microseconds.0.unwrap_or(0)))
    }
}

fn memory_in(resources: Option<&Vec<Resource>>) -> Option<u64> {
    resources?.iter().find(|resource| &*resource.r#type == "mem")?.count.0.filter(|amount| *amount > 0)
}

fn generic_in(resources: Option<&Vec<Resource>>, name: &str) -> Option<u64> {
    resources?.iter().find(|resource| &*resource.r#type == "gres" && &*resource.name == name)?.count.0
}

fn gpus_in(resources: &[Resource]) -> Vec<AllocatedGpus> {
    let generic = resources.iter().filter(|resource| &*resource.r#type == "gres");
    gres::allocated(generic.filter_map(|resource| Some((&*resource.name, resource.count.0?))))
}

impl AccountedJob {
    fn record(&self, id: JobId) -> JobRecord {
        let mut record = values::record(id, self.state.current.split(','), "");
        (record.exit_code, record.signal) = self.exit_code.0;
        record.attempt = self.restart_cnt.0.unwrap_or(0) as u32;
        [record.submitted, record.started, record.ended] =
            [self.time.submission, self.time.start, self.time.end].map(|time| values::time(time.0?));
        if self.state.current.split(',').any(|word| word == "REQUEUED") {
            attempts::end_as_requeued(&mut record);
        }
        if let Some(batch) = self.steps.first() {
            let ended = batch.time.end.0.and_then(values::time);
            attempts::restore_own_end(&mut record, values::state(batch.state.split(',')), ended);
            if record.state != JobState::Completed && record.exit_code.unwrap_or(0) == 0 {
                record.signal = record.signal.or(batch.exit_code.0.1);
            }
        }
        record.nodes = values::nodes(&self.nodes);
        let [given, requested] =
            [&self.tres.allocated, &self.tres.requested].map(|list| list.as_deref().unwrap_or_default());
        (record.gpus, record.requested_gpus) = (gpus_in(given), gpus_in(requested));
        let cpus = given.iter().chain(requested).find(|resource| &*resource.r#type == "cpu");
        record.cpus = cpus.and_then(|cpus| cpus.count.0?.try_into().ok());
        record.memory = memory_in(self.tres.allocated.as_ref())
            .or(memory_in(self.tres.requested.as_ref()))
            .map(Memory::mib);
        record.time_limit = self.time.limit.0.and_then(values::limit);
        [record.account, record.qos] = [&self.account, &self.qos].map(|text| values::owned(text));
        let of_steps = self
            .steps
            .iter()
            .map(|step| step.time.total.duration())
            .fold(Duration::ZERO, Duration::saturating_add);
        record.cpu_time = Some(self.time.total.duration().max(of_steps)).filter(|time| !time.is_zero());
        for step in &self.steps {
            let end = StepEnd {
                state: values::state(step.state.split(',')),
                peak: memory_in(step.tres.requested.max.as_ref()).map(Memory::bytes),
                tasks: step.tasks.count.0.and_then(|count| count.try_into().ok()).unwrap_or(1),
                limit: memory_in(step.tres.allocated.as_ref()).map(Memory::mib),
            };
            let used = step.tres.requested.total.as_ref();
            let gpus = StepGpus {
                count: generic_in(step.tres.allocated.as_ref(), "gpu")
                    .and_then(|count| count.try_into().ok())
                    .unwrap_or(0),
                utilization: generic_in(used, "gpuutil"),
                memory: generic_in(used, "gpumem").filter(|bytes| *bytes > 0).map(Memory::bytes),
            };
            gpus.add_to(&mut record);
            end.note_memory_kill(&mut record);
            record.peak_memory = record.peak_memory.max(end.peak);
        }
        record.tag = values::tag_in(&self.submit_line);
        [record.user, record.queue, record.name, record.comment] =
            [&self.user, &self.partition, &self.name, &self.comment.job].map(|text| values::owned(text));
        if values::present(&self.working_directory).is_some() {
            let paths = [&*self.stdout, &self.stderr, &self.working_directory];
            values::set_logs(&mut record, paths, self.job_id.0.unwrap_or(0));
        }
        values::with_start_failure(record.without_placeholders())
    }
}

pub(crate) fn history(jobs: Vec<AccountedJob>, query: &JobQuery, cluster: Option<&str>) -> Listing {
    let mut listing = Listing::default();
    let has_counts = jobs.iter().any(|job| job.restart_cnt.0.is_some());
    for job in jobs {
        match ids_of(job.job_id, job.array.job_id, job.array.task_id, &job.array.task) {
            Some(ids) => ids::push_wanted(&mut listing, query, cluster, ids, |id| job.record(id)),
            None => listing.unreadable.push(job.array.task.0),
        }
    }
    listing.records = attempts::arrange(listing.records, query, has_counts);
    listing
}
