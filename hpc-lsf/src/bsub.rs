use std::time::{SystemTime, UNIX_EPOCH};

use hpc_core::{
    Accepted, Condition, Dependency, Error, JobId, JobSpec, Native, Result, Submission,
    backend::{
        LogPath,
        script::{self, Dialect, LogMode, OwnTask},
    },
    runner::{Command, Output},
    units::whole_minutes,
};

use crate::{Lsf, failure, ids, resources::Resources, settings::Settings, variables};

/// Options that would make bsub wait, print something else, or undo what the job script does.
pub(crate) const NEVER: [&str; 19] = [
    "-K", "-I", "-Ip", "-Is", "-IS", "-ISp", "-ISs", "-IX", "-XF", "-pack", "-json", "-yaml", "-jsdl", "-h",
    "-V", "-Zs", "-L", "-is", "-tty",
];

pub(crate) type Options = Vec<(String, Option<String>)>;

/// LSF warns by whole minutes, which must be fewer than the limit's.
fn lsf_can_warn(spec: &JobSpec) -> bool {
    spec.warning.is_some_and(|warning| {
        spec.time_limit.is_none_or(|limit| whole_minutes(warning.before) < whole_minutes(limit))
    })
}

fn job_name(spec: &JobSpec) -> Result<String> {
    let name = spec.display_name();
    if name.contains(|c: char| "[]".contains(c) || c.is_control()) || name.starts_with('-') {
        return Err(Error::unsupported("name", format!("LSF cannot take {name:?} as a name"))
            .with_hint("leave out brackets and line breaks"));
    }
    Ok(match &spec.array {
        Some(array) => format!(
            "{name}[{}]{}",
            array.ranges(1),
            array.throttle().map(|limit| format!("%{limit}")).unwrap_or_default()
        ),
        None => name.to_owned(),
    })
}

fn condition(dependency: &Dependency) -> String {
    let job = ids::name_of(&dependency.job);
    match dependency.condition {
        Condition::Succeeded => format!("done({job})"),
        Condition::Failed if dependency.is_on_array() => format!("ended({job}) && numexit({job},>0)"),
        Condition::Failed => format!("exit({job})"),
        Condition::Ended => format!("ended({job})"),
        Condition::Started => format!("started({job})"),
    }
}

/// The options for all but the streams and the directory. `begin` is the start time in the cluster's zone.
pub(crate) fn options(
    submission: &Submission,
    settings: &Settings,
    begin: Option<String>,
) -> Result<Options> {
    let (spec, resources) = (submission.spec(), Resources::of(submission, settings)?);
    if let Some(dependency) = spec.dependencies.iter().find(|dependency| dependency.job.cluster().is_some()) {
        return Err(Error::unsupported("dependencies", format!("{} is not an LSF job's id", dependency.job))
            .with_hint("leave the cluster out"));
    }
    let mut native = Vec::new();
    for option in submission.native() {
        native.extend(is_kept(option, spec, &resources)?.then_some(option));
    }
    let merged = |name: &str| -> Vec<String> {
        native.iter().filter(|option| option.name == name).filter_map(|option| option.value.clone()).collect()
    };
    let list = |items: Vec<String>, separator| Some(items.join(separator)).filter(|list| !list.is_empty());
    let gpu = resources.gpu.iter().map(|(key, value)| format!("{key}={value}")).chain(merged("-gpu"));
    let own_conditions = merged("-w")
        .into_iter()
        .map(|own| if spec.dependencies.is_empty() { own } else { format!("({own})") });
    let minutes = |minutes: u64| format!("{}:{:02}", minutes / 60, minutes % 60);
    let warning = spec.warning.filter(|_| lsf_can_warn(spec));
    let with_values = [
        ("-J", Some(job_name(spec)?)),
        ("-q", spec.queue.as_ref().map(|queues| queues.replace(',', " "))),
        ("-P", spec.account.clone()),
        ("-U", spec.reservation.clone()),
        ("-n", resources.slots.map(|slots| slots.to_string())),
        ("-R", resources.requirement()),
        ("-M", resources.memory_limit.clone()),
        ("-gpu", list(gpu.collect(), ":")),
        ("-W", spec.time_limit.map(|limit| minutes(whole_minutes(limit)))),
        ("-b", begin),
        ("-wa", warning.map(|warning| warning.signal.to_string())),
        ("-wt", warning.map(|warning| minutes(whole_minutes(warning.before)))),
        ("-w", list(spec.dependencies.iter().map(condition).chain(own_conditions).collect(), " && ")),
        ("-Jd", submission.comment().map(Into::into)),
    ];
    let flags = [
        ("-ti", !spec.dependencies.is_empty()),
        ("-hl", resources.limits_each_host),
        ("-x", spec.exclusive),
        ("-H", spec.hold),
        ("-r", spec.requeue == Some(true)),
        ("-rn", spec.requeue == Some(false)),
    ];
    let typed = with_values
        .into_iter()
        .filter(|(_, value)| value.is_some())
        .chain(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| (name, None)));
    let native = native.iter().filter(|option| !matches!(option.name.as_str(), "-gpu" | "-w"));
    Ok(typed
        .map(|(name, value)| (name.to_owned(), value))
        .chain(native.map(|option| (option.name.clone(), option.value.clone())))
        .collect())
}

/// Refuses an option that would undo a field. One from a script gives way instead.
fn is_kept(option: &Native, spec: &JobSpec, resources: &Resources) -> Result<bool> {
    let value = option.value.as_deref().unwrap_or_default();
    let sets = |key: &str| {
        value
            .split([':', '[', ',', ' '])
            .any(|pair| pair.split('=').next() == Some(key) && pair.contains('='))
    };
    let has_layout =
        [spec.nodes, spec.tasks, spec.tasks_per_node, spec.cpus_per_task].iter().any(Option::is_some);
    let (field, is_set) = match option.name.as_str() {
        "-L" => {
            return Err(Error::invalid("native", format!("{option} would drop the job's variables"))
                .with_hint("set `login_shell`"));
        }
        name if NEVER.contains(&name) => {
            return Err(Error::invalid("native", format!("{option} changes what bsub does, not the job"))
                .with_hint("leave it out"));
        }
        "-J" => ("name", true),
        "-H" => ("hold", true),
        "-cwd" => {
            return Err(Error::invalid("native", format!("{option} would be undone by the job script"))
                .with_hint("set `workdir`, without a % pattern"));
        }
        "-i" => ("stdin", spec.stdin.is_some()),
        "-o" | "-oo" => ("stdout", spec.stdout.is_some()),
        "-e" | "-eo" => ("stderr", spec.stderr.is_some()),
        "-q" => ("queue", spec.queue.is_some()),
        "-P" => ("account", spec.account.is_some()),
        "-U" => ("reservation", spec.reservation.is_some()),
        "-n" | "-nnodes" => ("tasks", has_layout),
        "-M" => ("memory", spec.memory.is_some()),
        "-W" => ("time_limit", spec.time_limit.is_some()),
        "-b" => ("start_time", spec.start_time.is_some()),
        "-wa" | "-wt" => ("warning", spec.warning.is_some()),
        "-r" | "-rn" => ("requeue", spec.requeue.is_some()),
        "-gpu" => (
            "gpus",
            resources.gpu.iter().any(|(key, _)| sets(key))
                || (spec.gpus.is_some() && (value == "-" || resources.gpu.is_empty())),
        ),
        "-R" if spec.memory.is_some() && sets("mem") => ("memory", true),
        "-R" if spec.gpus.is_some() && value.contains("rusage") && value.contains("ngpus_") => ("gpus", true),
        "-R" => (
            "tasks",
            (resources.span.is_some() && value.contains("span["))
                || (resources.affinity.is_some() && value.contains("affinity[")),
        ),
        _ => ("", false),
    };
    if is_set && option.line.is_none() {
        return Err(Error::invalid("native", format!("{option} clashes with `{field}`"))
            .with_hint(format!("set `{field}` alone")));
    }
    Ok(!is_set)
}

/// Where a native option names a stream, LSF has to open all three. This adds the others, and says whether it did.
fn leave_streams_to_lsf(options: &mut Options, submission: &Submission) -> bool {
    let has = |options: &Options, start: &str| {
        options.iter().any(|(name, _)| name == start || *name == format!("{start}o"))
    };
    if !["-i", "-o", "-e"].iter().any(|start| has(options, start)) {
        return false;
    }
    let streams = submission.streams();
    for (name, path) in
        [("-i", streams.stdin.as_ref()), ("-oo", Some(&streams.stdout)), ("-eo", streams.stderr.as_ref())]
    {
        let path = path.filter(|_| !has(options, &name[..2]));
        options.extend(path.map(|path| (name.to_owned(), Some(path.render(str::to_owned, "%J", "%I")))));
    }
    options.push(("-cwd".into(), Some(submission.workdir().to_owned())));
    true
}

impl Lsf {
    pub(crate) async fn bsub(&self, submission: &Submission) -> Result<Command> {
        let spec = submission.spec();
        let settings = self.settings().await?;
        let mut options = options(submission, settings, self.begin(spec.start_time).await?)?;
        // Without -no-shell, a shell on the other host would read the program's arguments.
        let launcher = ["blaunch", "-no-shell", "-z"].map(String::from).into();
        let mut dialect = Dialect::new("$LSB_JOBID", "$((LSB_JOBINDEX - 1))", launcher);
        // LSF itself would hold the output back until the end, and mix its report into it.
        dialect.redirects = !leave_streams_to_lsf(&mut options, submission);
        dialect.functions.push(include_str!("job.sh"));
        dialect.own_task = Some(OwnTask {
            id: "$LSB_JOBID",
            name: "${LSB_JOBID}[$LSB_JOBINDEX]",
            commands: &["bjobs", "bkill", "bmod", "brequeue", "bresume", "bstop", "bsub"],
            submit_command: "bsub",
            before_dependency: "(done|ended|exit|started)[(]",
        });
        // LSF does not tell a job its attempt. A log that is named after the job can only hold the job's own text.
        let streams = submission.streams();
        let are_own = streams.stdout.has_number() && streams.stderr.as_ref().is_none_or(LogPath::has_number);
        if !dialect.redirects || are_own {
            dialect.log_mode = LogMode::Keep;
        }
        options.extend(dialect.redirects.then(|| ("-o".into(), Some("/dev/null".into()))));
        dialect.launcher_hosts = Some(
            r#""$(if [ -r "$LSB_DJOB_HOSTFILE" ]; then tr '\n' ' ' <"$LSB_DJOB_HOSTFILE"; else echo "$LSB_HOSTS"; fi)""#,
        );
        dialect.times_warning = !lsf_can_warn(spec);
        if spec.attempts.is_some() {
            dialect.functions.push(include_str!("attempts.sh"));
        }
        if spec.distributed {
            dialect.functions.push(include_str!("ranks.sh"));
            dialect.launcher_hosts = None;
        }
        if spec.layout().tasks == 1 {
            (dialect.launcher, dialect.launcher_hosts) = (Vec::new(), None);
        }
        // bsub passes its own variables on to the job.
        if !settings.caller.limits_tries {
            dialect.functions.push("unset LSB_NTRIES");
        }
        let script = script::render(submission, &dialect);
        for (_, list) in options.iter_mut().filter(|(name, _)| name == "-env") {
            let ours = script.env.iter().map(|(name, _)| name.as_str());
            *list = list.as_deref().map(|list| variables::with_names(list, ours));
        }
        let args = options.into_iter().flat_map(|(name, value)| [Some(name), value]).flatten();
        let mut command = self.prepare("bsub", args);
        command.env.retain(|(name, _)| name != "LSB_NTRIES" || !settings.caller.limits_tries);
        command.filter.remove = &["BSUB_BLOCK", "BSUB_CHK_RESREQ", "BSUB_QUIET*", "BSUB_STDERR"];
        command.stops_at = Some(failure::WAITS_FOR_ROOM);
        command.env.extend(script.env);
        command.stdin = script.text;
        Ok(command)
    }

    /// A start time as `-b` takes it, which is in the zone of the host that bsub runs on.
    async fn begin(&self, time: Option<SystemTime>) -> Result<Option<String>> {
        let Some(epoch) = time
            .filter(|time| *time > SystemTime::now())
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        else {
            return Ok(None);
        };
        let line = format!("date -d @{} +%Y:%m:%d:%H:%M", whole_minutes(epoch) * 60);
        Ok(Some(self.text("sh", &["-c", &line]).await?.trim().to_owned()))
    }
}

/// Site hooks print lines of their own, with numbers and angle brackets too.
pub(crate) fn read_reply(output: &Output) -> Result<Accepted> {
    let stdout = output.text();
    let lines = || stdout.lines().chain(output.stderr.lines()).map(str::trim).filter(|line| !line.is_empty());
    let id_in =
        |line: &str| line.rsplit_once("> is submitted to ")?.0.rsplit_once("Job <")?.1.parse::<JobId>().ok();
    let mut accepted = Accepted::new(lines().find_map(id_in).ok_or_else(|| failure::of_bsub(output))?);
    accepted.notes = lines().filter(|line| id_in(line).is_none()).map(Into::into).collect();
    Ok(accepted)
}
