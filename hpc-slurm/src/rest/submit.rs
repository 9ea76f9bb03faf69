use std::collections::BTreeMap;

use hpc_core::{Accepted, Error, ErrorKind, JobId, Result, Submission, backend::script};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Server, SlurmRest,
    http::Reply,
    implied::Options,
    keys,
    variables::{self, Caller},
};
use crate::{
    export::Export,
    failure,
    job_script::{self, LogRules},
    values,
    wire::{Number, Problem, Text},
};

/// A job's description in one version's spelling.
pub(super) struct Description {
    pub(super) version: u8,
    keys: Map<String, Value>,
}

impl Description {
    /// v0.0.38 mirrors sbatch's options. Later versions mirror the controller's own record.
    pub(super) fn is_old(&self) -> bool {
        self.version == 38
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        match (self.keys.get_mut(key), value.into()) {
            (_, Value::Null) => {}
            (Some(Value::Array(flags)), Value::Array(more)) => flags.extend(more),
            (_, value) => _ = self.keys.insert(key.to_owned(), value),
        }
    }

    pub(super) fn either(&mut self, old: (&str, Value), new: (&str, Value)) {
        let (key, value) = if self.is_old() { old } else { new };
        self.set(key, value);
    }

    /// Adds generic resources, such as `gpu:a100:2`, to a list of trackable ones.
    pub(super) fn add_tres(&mut self, key: &str, gres: impl IntoIterator<Item = String>) {
        let prefix = if self.version == 39 { "gres:" } else { "gres/" };
        let before = self.keys.get(key).and_then(Value::as_str).map(str::to_owned);
        let list: Vec<_> =
            before.into_iter().chain(gres.into_iter().map(|entry| format!("{prefix}{entry}"))).collect();
        self.set(key, (!list.is_empty()).then(|| list.join(",")));
    }

    /// `amount` is as for `--gpus`, and `scope` is `job`, `node`, `socket` or `task`.
    pub(super) fn gpus(&mut self, scope: &str, amount: &str) {
        match scope {
            _ if !self.is_old() => self.add_tres(
                &format!("tres_per_{scope}"),
                amount.split(',').map(|amount| format!("gpu:{amount}")),
            ),
            "job" => self.set("gpus", amount),
            _ => self.set(&format!("gpus_per_{scope}"), amount),
        }
    }

    pub(super) fn nodes(&mut self, least: u32, most: u32) {
        // v0.0.38 documents a pair of numbers too, and ignores it without a word.
        self.either(("nodes", format!("{least}-{most}").into()), ("minimum_nodes", least.into()));
        self.either(("", Value::Null), ("maximum_nodes", most.into()));
    }

    pub(super) fn kill_on_invalid_dependency(&mut self, kills: bool) {
        let flag = if kills { "KILL_INVALID_DEPENDENCY" } else { "NO_KILL_INVALID_DEPENDENCY" };
        self.either(("kill_on_invalid_dependency", kills.into()), ("flags", json!([flag])));
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.keys.get(key).and_then(Value::as_u64)
    }

    /// Adds the tasks, nodes and CPUs that other options imply.
    fn imply_counts(&mut self, options: &Options) {
        let (tasks, nodes) = (options.tasks(), options.nodes().map(|(least, _)| least));
        let (per_node, cpus) = (self.number("tasks_per_node"), self.number("cpus_per_task"));
        self.set("tasks", tasks);
        if self.is_old() {
            // This version works out the rest, but for the one node that tasks for each node imply.
            if per_node.is_some() && nodes.is_none() {
                self.nodes(1, 1);
            }
            return;
        }
        self.set("minimum_nodes", nodes);
        let all_tasks = tasks.unwrap_or(nodes.unwrap_or(1).saturating_mul(per_node.unwrap_or(1)));
        let all_cpus = match options.get("overcommit") {
            Some(_) => nodes.unwrap_or(1),
            None => all_tasks.saturating_mul(cpus.unwrap_or(1)),
        };
        self.set("minimum_cpus", all_cpus.min(u64::from(i32::MAX as u32)));
        let least = self.number("minimum_cpus_per_node").unwrap_or(1).max(cpus.unwrap_or(1));
        self.set("minimum_cpus_per_node", least.min(65_533));
        let flags = [tasks.map(|_| "EXACT_TASK_COUNT_REQUESTED"), cpus.map(|_| "EXACT_CPU_COUNT_REQUESTED")];
        self.set(
            "flags",
            Some(flags.into_iter().flatten().collect::<Vec<_>>()).filter(|flags| !flags.is_empty()),
        );
    }
}

/// The job object and the script. Without `with_values`, the user's variables are shown by name alone.
fn describe(
    submission: &Submission,
    server: &Server,
    caller: &Caller,
    with_values: bool,
) -> Result<(Value, String)> {
    let (version, release) = (server.version, values::present(&server.release));
    let (mut lowered, mut dialect) = job_script::prepare(submission, LogRules::of_release(release))?;
    let (spec, mut job) = (submission.spec(), Description { version, keys: Map::new() });
    // v0.0.38 cannot have the batch script warned, so there the script keeps the time itself.
    if job.is_old() && spec.warning.is_some() {
        if spec.time_limit.is_none() {
            let cause = "API v0.0.38 cannot warn a job that has no time limit of its own";
            return Err(Error::unsupported("warning", cause).with_hint("set `time_limit`"));
        }
        lowered.replace("--signal", None);
    }
    job.set("standard_input", "/dev/null");
    for option in lowered.iter() {
        if server.cannot_parse(&option.name) {
            let cause = format!("slurmrestd {} with API v0.0.{version} fails on {option}", server.release);
            return Err(
                Error::unsupported("native", cause).with_hint("leave it out, or use Slurm's commands")
            );
        }
        keys::add(&mut job, option)?;
    }
    let options = Options::new(lowered, &server.release);
    job.imply_counts(&options);
    if !job.is_old() {
        job.set(
            "tres_per_task",
            options
                .tres_per_task()
                .map(|list| if version == 39 { list.replace(['/', '='], ":") } else { list }),
        );
        job.set(
            "tres_bind",
            options.tres_bind().map(|list| if version == 39 { list.replace("gres/", "") } else { list }),
        );
    }
    // This is what listings give as the command, so it can hold the tag where a site replaces comments.
    // The server of 22.05 crashes on it.
    let path = submission.script_file().and_then(|file| Some(file.path.as_ref()?.to_str()?.to_owned()));
    if let Some(command) = path.or(submission.tag().map(ToString::to_string))
        && !job.is_old()
    {
        job.set("argv", json!([command]));
    }

    dialect.fetches_environment = !options.get("export").is_some_and(|list| Export::parse(list).is_nil);
    dialect.times_warning = job.is_old();
    let script = script::render(submission, &dialect);
    let mut variables = BTreeMap::from_iter(variables::of(submission, &options, caller));
    variables.extend(script.env);
    if !with_values {
        for (_, value) in variables
            .iter_mut()
            .filter(|(name, _)| !name.starts_with("SLURM_") || *name == "SLURM_EXPORT_ENV")
        {
            *value = "...".into();
        }
    }
    let as_list: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    job.either(("environment", variables.into_iter().collect()), ("environment", as_list.into()));
    Ok((job.keys.into(), script.text))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Submitted {
    job_id: Number,
    job_submit_user_msg: Text,
    warnings: Vec<Problem>,
}

impl SlurmRest {
    pub(super) async fn describe(
        &self,
        submission: &Submission,
        with_values: bool,
    ) -> Result<(Value, String)> {
        let caller = self.learnt.caller.get_or_init(Caller::of_this_process).await;
        describe(submission, self.server().await?, caller, with_values)
    }

    pub(super) async fn send(&self, submission: &Submission) -> Result<Accepted> {
        let (job, script) = self.describe(submission, true).await?;
        self.give_own_records(job["dependency"].as_str().unwrap_or_default()).await?;
        let reply = self
            .call(Method::POST, "job/submit", Some(json!({"script": script, "job": job}).to_string()))
            .await?;
        let submitted: Submitted = serde_json::from_str(&reply.text).unwrap_or_default();
        // A held job comes with an entry in `errors`, so the id decides.
        let Some(number) = submitted.job_id.0.filter(|number| *number > 0 && reply.status == 200) else {
            return Err(self.refusal(&reply, &submitted.job_submit_user_msg).await);
        };

        if let Some(ignored) =
            submitted.warnings.iter().find(|warning| warning.description.contains("Ignoring"))
        {
            // The server has queued less than was asked for, which may be a job with no GPU.
            let cancelled = self
                .call(Method::DELETE, &format!("job/{number}"), None)
                .await
                .and_then(|reply| reply.checked());
            let fate = if cancelled.is_ok() { "has been cancelled" } else { "could not be cancelled" };
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("slurmrestd ignored part of the request, and job {number} {fate}"),
            )
            .with_reply(&ignored.description)
            .with_hint("choose another version with `api_version`, or use Slurm's commands"));
        }
        let mut accepted = Accepted::new(JobId::new(number));
        accepted.notes = submitted.job_submit_user_msg.lines().map(Into::into).collect();
        Ok(accepted)
    }

    /// `message` is what the controller or a site's plugin has to say to the user.
    async fn refusal(&self, reply: &Reply, message: &str) -> Error {
        let verdict = reply.complaints();
        let words = format!("{verdict}\n{message}");
        // Which limit was met is told in the message for the user alone, and mostly not even there.
        if verdict.contains("accounting/QOS policy") && message.is_empty() {
            let cause = "it is over a limit of the account or QOS, and slurmrestd does not say which";
            return Error::new(ErrorKind::Policy, cause).with_reply(&words).with_hint(
                "if that is the number of queued jobs, try later; `sacctmgr show qos` lists the limits",
            );
        }
        let (by_verdict, by_status) = (failure::of_submission(&verdict, &words), reply.failure());
        if by_verdict.kind() != ErrorKind::Rejected || by_verdict.hint().is_some() {
            return by_verdict;
        }
        // A plugin's refusal has no code. On older releases a bad token has none either, but that fails a ping too.
        if reply.status == 500 && verdict.contains("Unspecified error") && self.takes_a_ping().await {
            return by_verdict
                .with_hint("a plugin of the site's has probably refused it; sbatch shows its reason");
        }
        if verdict.is_empty() { by_status } else { by_status.with_reply(&words) }
    }

    async fn takes_a_ping(&self) -> bool {
        self.call(Method::GET, "ping", None).await.is_ok_and(|reply| reply.checked().is_ok())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use hpc_core::{Array, GpuRequest, JobSpec, Memory, Profile, Signal};

    use super::*;
    use crate::{Slurm, rest::server::VERSIONS};

    #[test]
    fn every_field_has_a_key_in_every_version() {
        let hour = Duration::from_secs(3600);
        let spec = JobSpec::new("work").queue("q").account("a").qos("s").reservation("r").nodes(2).tasks(4);
        let spec =
            spec.tasks_per_node(2).cpus_per_task(3).time_limit(hour).start_time(SystemTime::now() + hour);
        let spec = spec.stdin("i").stdout("o").stderr("e").feature("f").exclude_node("n1").exclusive(true);
        let spec = spec.array(Array::new(2)).after(JobId::new(1)).hold(true).warning(Signal::Usr1, hour / 2);
        let (size, gpus) = (Memory::gib(2), GpuRequest::new(1));
        let specs = [
            spec.clone().memory(size).gpus(gpus.clone()).requeue(true),
            spec.clone().memory_per_cpu(size).gpus(gpus.clone().per_task()).requeue(false),
            spec.memory_per_gpu(size).gpus(gpus.card("a100")),
        ];
        for (spec, version) in specs.iter().flat_map(|spec| VERSIONS.map(move |version| (spec, version))) {
            let submission =
                Submission::resolve(spec.clone(), &Slurm::rules(), &Profile::default(), None).unwrap();
            let server = Server { version, ..Server::default() };
            let (job, _) = describe(&submission, &server, &Caller::default(), false).unwrap();
            assert_eq!(
                (&job["time_limit"], &job["hold"], &job["array"]),
                (&json!(60), &json!(true), &json!("0-1"))
            );
        }
    }
}
