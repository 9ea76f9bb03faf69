//! A backend for that server, written with the public interface of `hpc-core` alone.

use std::{sync::Arc, time::Duration};

use hpc_core::{
    Action, AllocatedGpus, Condition, Error, ErrorKind, Family, JobId, JobRecord, JobState, Memory, Native,
    Node, NodeGpus, Preview, Queue, Result,
    backend::{
        Accepted, Capabilities, Checks, Control, Feature, IdSpelling, JobQuery, Listing, OptionRole, Reason,
        Rules, Scheduler, Submission, async_trait,
        script::{self, Dialect, JobScript},
    },
    diagnosis::{Finding, Severity},
};

use crate::server::{self, NODES, Server};

pub(crate) const PBS: Family = Family::Named("PBS");

#[derive(Clone)]
pub(crate) struct Pbs {
    pub(crate) server: Server,
    pub(crate) rules: Rules,
}

impl Pbs {
    pub(crate) fn new(server: Server) -> Self {
        use Feature::*;
        let mut rules =
            Rules::new(PBS, [Queue, Gpus, TimeLimit, Array, Dependencies, Hold, Native, SignalAction]);
        rules.default_log = "pbs-{id}.out";
        rules.role_of = role_of;
        rules.reasons = &[
            (Reason::DependencyFailed, &["dependency failed"]),
            (Reason::Dependency, &["waiting for a dependency"]),
            (Reason::Resources, &["insufficient resources"]),
        ];
        rules.gpus.selects_memory = true;
        Self { server, rules }
    }
}

fn role_of(option: &Native) -> OptionRole {
    match option.name.as_str() {
        "-c" => OptionRole::Comment,
        "-p" => OptionRole::Harmless,
        _ => OptionRole::Other,
    }
}

#[derive(Debug)]
struct Spelling;

impl IdSpelling for Spelling {
    fn read(&self, text: &str) -> Option<JobId> {
        let job = text.strip_suffix(server::NAME)?.strip_suffix('.')?;
        let Some((number, index)) = job.split_once('[') else { return Some(JobId::new(job.parse().ok()?)) };
        Some(JobId::new(number.parse().ok()?).task(index.strip_suffix(']')?.parse().ok()?))
    }

    fn write(&self, id: &JobId) -> String {
        let index = id.index().map(|index| format!("[{index}]")).unwrap_or_default();
        format!("{}{index}.{}", id.number(), server::NAME)
    }
}

#[derive(Debug)]
struct Licence;

#[async_trait]
impl Checks for Licence {
    async fn run(&self) -> Vec<Finding> {
        vec![Finding::new(Severity::Ok, "this server needs no licence")]
    }
}

fn options(submission: &Submission) -> Vec<(String, String)> {
    let spec = submission.spec();
    let mut options = vec![("-N", spec.display_name().to_owned())];
    options.extend(submission.comment().map(|comment| ("-c", comment.to_owned())));
    options.extend(spec.queue.clone().map(|queue| ("-q", queue)));
    options.extend(spec.hold.then(|| ("-h", String::new())));
    options.extend(spec.time_limit.map(|limit| ("-l", format!("walltime={}", limit.as_secs()))));
    if let Some(gpus) = submission.gpus() {
        options.push(("-l", format!("ngpus={}", gpus.count)));
        options.extend(gpus.memory.map(|memory| ("-l", format!("gpu_mem={}mb", memory.as_mib()))));
    }
    if let Some(array) = &spec.array {
        options.push(("-J", array.indices().iter().map(u32::to_string).collect::<Vec<_>>().join(",")));
        options.extend(array.throttle().map(|most| ("-W", format!("max_run_subjobs={most}"))));
    }
    let mut terms = Vec::new();
    for dependency in &spec.dependencies {
        let kind = match dependency.condition {
            Condition::Succeeded => "afterok",
            Condition::Failed => "afternotok",
            Condition::Ended => "afterany",
            Condition::Started => "after",
        };
        terms.push(format!("{kind}:{}", Spelling.write(&dependency.job)));
    }
    options.extend((!terms.is_empty()).then(|| ("-W", format!("depend={}", terms.join(",")))));
    options.extend(
        submission.native().iter().map(|option| (&*option.name, option.value.clone().unwrap_or_default())),
    );
    options.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn job_script(submission: &Submission) -> JobScript {
    let mut dialect = Dialect::new("${PBS_JOBID%%[!0-9]*}", "$PBS_ARRAY_INDEX", Vec::new());
    dialect.redirects = true;
    script::render(submission, &dialect)
}

fn record(job: &server::Job) -> Option<JobRecord> {
    let state = match (job.state, job.comment, job.exit_status) {
        ('H', ..) => JobState::Held,
        ('Q', ..) => JobState::Pending,
        ('R', ..) => JobState::Running,
        (_, "walltime exceeded", _) => JobState::Timeout,
        (_, "deleted" | "dependency failed", _) => JobState::Cancelled,
        (_, _, Some(0)) => JobState::Completed,
        _ => JobState::Failed,
    };
    let mut record = JobRecord::new(Spelling.read(&job.id())?, state);
    match job.exit_status {
        Some(status @ 256..) => record.signal = Some(status - 256),
        code => record.exit_code = code,
    }
    record.reason = Some(job.comment.to_owned()).filter(|comment| !comment.is_empty());
    (record.name, record.comment) = (job.options.get("-N").cloned(), job.options.get("-c").cloned());
    (record.submitted, record.started, record.ended) = (job.queued, job.started, job.ended);
    record.nodes.extend(job.node.map(Into::into));
    record.gpus.extend((!job.gpus.is_empty()).then(|| AllocatedGpus::new(None, job.gpus.len() as u32)));
    Some(record.without_placeholders())
}

#[async_trait]
impl Scheduler for Pbs {
    async fn capabilities(&self) -> Result<Capabilities> {
        let mut capabilities = Capabilities::new(self.rules.clone(), server::NAME);
        capabilities.id_spelling = Some(Arc::new(Spelling));
        capabilities.checks = Some(Arc::new(Licence));
        capabilities.keeps_ended_jobs = Duration::MAX;
        Ok(capabilities)
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        let words: String =
            options(submission).iter().map(|(name, value)| format!(" {name} {value}")).collect();
        Ok(Preview::new(format!("qsub{words}"), job_script(submission).text))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        let script = job_script(submission);
        match self.server.qsub(&options(submission), &script.text, script.env) {
            Ok(reply) => Spelling
                .read(&reply)
                .map(Accepted::new)
                .ok_or_else(|| Error::protocol("qsub gave no id", &reply)),
            Err(reply) if reply.ends_with("can never run") => {
                Err(Error::new(ErrorKind::Unsatisfiable, reply))
            }
            Err(reply) => Err(Error::new(ErrorKind::Rejected, reply)),
        }
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        Ok(Listing::new(
            self.server.qstat().iter().filter_map(record).filter(|record| query.wants(&record.id)),
        ))
    }

    async fn history(&self, _: &JobQuery) -> Result<Listing> {
        Err(Error::new(ErrorKind::Unsupported, "this server keeps every job in its queue"))
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let verb = match request.action {
            Action::Cancel => "qdel",
            Action::Hold => "qhold",
            Action::Release => "qrls",
            Action::Signal(signal) => signal.name(),
            Action::Requeue => {
                return Err(Error::new(ErrorKind::Unsupported, "this server cannot rerun a job"));
            }
        };
        let refusal = |reply| match reply {
            "Unknown Job Id" => Error::new(ErrorKind::NotFound, reply),
            "Job has finished" => Error::new(ErrorKind::AlreadyEnded, reply),
            _ => Error::new(ErrorKind::Rejected, reply),
        };
        Ok(request.ids.iter().map(|id| self.server.act(verb, &Spelling.write(id)).map_err(refusal)).collect())
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        let node = |(name, card, gib, count)| {
            Node::new(name, 8).gpus(NodeGpus::new(card, count as u32).memory(Memory::gib(gib)))
        };
        Ok(NODES.map(node).into())
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        Ok(Vec::new())
    }
}
