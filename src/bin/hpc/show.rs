//! `hpc show`: one job in full, or an array in sum.

use std::time::SystemTime;

use hpc_sdk::{
    Job, JobRecord, JobState, Log, Memory, Pool, Result, Usage, hostlist,
    text::printable,
    units::format_duration,
    usage::{GpuSource, UsageTotal},
};
use serde_json::{Value, json};

use crate::{
    clients::Clients,
    output::{
        self, Output,
        flags::in_flags,
        job_table,
        table::{self, bar},
    },
    pick::Pick,
    usage::hours,
    wait::tasks_of,
};

const HEADING_WIDTH: usize = 12;
const SPARKLINE_WIDTH: usize = 40;

/// Lines of text, each with its heading.
pub(crate) type Facts = Vec<(&'static str, String)>;

pub(crate) async fn show(clients: &Clients, pick: Pick, out: Output) -> Result<u8> {
    let picked = pick.jobs_or_latest(clients).await?;
    match &tasks_of(&picked.found)[..] {
        [] => {}
        [job] => show_one(clients, job, out).await?,
        tasks => show_many(clients, tasks, out).await?,
    }
    Ok(picked.code)
}

async fn show_one(clients: &Clients, job: &Job, out: Output) -> Result<()> {
    let usage = job.usage().await?;
    let mut records = [usage.attempts.last().cloned().unwrap_or_else(|| (*job.record()).clone())];
    clients.describe(&mut records).await;
    let [record] = &records;
    let (stdout, stderr) = (job.log_path(Log::Stdout).await.ok(), job.log_path(Log::Stderr).await.ok());
    if out.json {
        let mut object = object_of(record, &usage);
        object["stdout"] = json!(stdout.as_deref().map(|path| path.to_string_lossy()));
        object["stderr"] = json!(stderr.as_deref().map(|path| path.to_string_lossy()));
        return output::lines([object]);
    }
    let mut facts = request_facts(record);
    if !matches!(record.state, JobState::Running | JobState::Completed)
        && let Ok(why) = job.why().await
    {
        facts.push(("why", why.summary));
        facts.extend(why.hint.map(|hint| ("hint", in_flags(hint))));
    }
    facts.extend(usage_facts(record, &usage));
    facts.extend(stdout.as_ref().map(|path| ("log", path.display().to_string())));
    facts.extend(
        stderr
            .filter(|path| Some(path) != stdout.as_ref())
            .map(|path| ("errors", path.display().to_string())),
    );
    print(&records, &facts)
}

async fn show_many(clients: &Clients, tasks: &[Job], out: Output) -> Result<()> {
    let mut records: Vec<JobRecord> = tasks.iter().map(|task| (*task.record()).clone()).collect();
    clients.describe(&mut records).await;
    let mut usages = Vec::new();
    for same in records.chunk_by(|a, b| Pool::is_task(&a.id) == Pool::is_task(&b.id)) {
        usages.extend(clients.owner_of(&same[0].id).await.usage_of(same.to_vec()).await?);
    }
    if out.json {
        return output::lines(records.iter().zip(&usages).map(|(record, usage)| object_of(record, usage)));
    }
    let mut facts = Facts::from_iter(
        request(&records[0]).map(|request| ("request", format!("{request}, for the first"))),
    );
    let total = UsageTotal::of(&usages);
    if total.jobs > 0 {
        let idle =
            total.gpu_utilization().map(|_| format!(", {} of them idle", hours(total.idle_gpu_seconds)));
        facts.push(("GPU-hours", hours(total.gpu_seconds) + &idle.unwrap_or_default()));
        facts.push(("GPU use", share(total.gpu_utilization())));
        let peak = usages.iter().max_by_key(|usage| usage.gpu_peak_memory);
        facts.extend(peak.map(|usage| ("GPU memory", peak_of(usage.gpu_peak_memory, usage.gpu_memory))));
    }
    if let Some(usage) =
        usages.iter().filter(|usage| usage.peak_memory.is_some()).max_by_key(|usage| usage.peak_memory)
    {
        facts.push(("memory", peak_of(usage.peak_memory, usage.memory)));
    }
    let longest = tasks
        .iter()
        .zip(&usages)
        .filter(|(_, usage)| usage.run_time.is_some())
        .max_by_key(|(_, usage)| usage.run_time);
    if let Some((task, usage)) = longest {
        facts.push((
            "longest",
            format!("{} for {}", format_duration(usage.run_time.unwrap_or_default()), task.id()),
        ));
        facts.extend(
            task.usage()
                .await?
                .advice
                .iter()
                .map(|advice| ("advice", format!("for {}, {advice}", task.id()))),
        );
    }
    facts.push(("one task", format!("hpc show {}", records[0].id)));
    print(&records, &facts)
}

fn print(records: &[JobRecord], facts: &Facts) -> Result<()> {
    table::print_styled(&render(records, facts, SystemTime::now(), table::terminal_width())).map(drop)
}

pub(crate) fn render(records: &[JobRecord], facts: &Facts, now: SystemTime, room: Option<usize>) -> String {
    let mut text = job_table::folded(records, now).render(room) + "\n";
    let room = room.map_or(usize::MAX, |room| room.saturating_sub(HEADING_WIDTH));
    for (mut heading, fact) in facts.iter().map(|(heading, fact)| (*heading, printable(fact))) {
        // Lines are broken between words only, so that a path can be copied.
        let mut line = String::new();
        for word in fact.split_inclusive(' ') {
            if !line.is_empty() && line.chars().count() + word.trim_end().chars().count() > room {
                text += &format!("{heading:<HEADING_WIDTH$}{}\n", std::mem::take(&mut line).trim_end());
                heading = "";
            }
            line += word;
        }
        text += &format!("{heading:<HEADING_WIDTH$}{line}\n");
    }
    text
}

fn object_of(record: &JobRecord, usage: &Usage) -> Value {
    let mut object = output::job_object(record);
    if let (Value::Object(object), Value::Object(more)) = (&mut object, usage_object(usage)) {
        object.extend(more);
    }
    object
}

fn usage_object(usage: &Usage) -> Value {
    let advice = usage.advice.iter().map(|advice| {
        let mut object = json!(advice);
        object["text"] = json!(advice.to_string());
        object
    });
    json!({
        "attempts": Vec::from_iter(usage.attempts.iter().map(output::job_object)),
        "gpu_seconds": usage.gpu_seconds, "gpu_utilization": usage.gpu_utilization, "gpu_source": usage.gpu_source,
        "gpu_peak_memory": usage.gpu_peak_memory, "gpu_memory": usage.gpu_memory,
        "cpu_seconds": usage.cpu_time.map(|time| time.as_secs_f64()), "cpu_utilization": usage.cpu_utilization,
        "peak_memory": usage.peak_memory, "memory": usage.memory, "advice": Vec::from_iter(advice),
    })
}

fn request(record: &JobRecord) -> Option<String> {
    let gpus = if record.requested_gpus.is_empty() { &record.gpus } else { &record.requested_gpus };
    let parts = [
        job_table::gpus(gpus),
        record.cpus.map(|cpus| format!("{cpus} CPU{}", if cpus == 1 { "" } else { "s" })),
        record.memory.map(|memory| format!("{memory:#} of memory")),
        record.time_limit.map(format_duration),
        record.queue.as_ref().map(|queue| format!("queue {queue}")),
        record.account.as_ref().map(|account| format!("account {account}")),
        record.qos.as_ref().map(|qos| format!("QOS {qos}")),
    ];
    parts.into_iter().flatten().reduce(|list, next| format!("{list}, {next}"))
}

pub(crate) fn request_facts(record: &JobRecord) -> Facts {
    let waited = record.submitted.zip(record.started).filter(|_| !record.nodes.is_empty());
    let waited = waited.and_then(|(submitted, started)| started.duration_since(submitted).ok());
    let facts = [
        ("command", record.command.as_deref().map(str::to_owned)),
        ("request", request(record)),
        ("waited", waited.map(format_duration)),
    ];
    facts.into_iter().filter_map(|(heading, fact)| Some((heading, fact?))).collect()
}

fn share(percent: Option<f64>) -> String {
    percent.map_or("unknown".to_owned(), |percent| format!("{} {percent:.0}%", bar(percent)))
}

fn peak_of(used: Option<Memory>, of: Option<Memory>) -> String {
    match (used, of) {
        (Some(used), Some(of)) => {
            format!(
                "{} {used:#} of {of:#} at its peak",
                bar(100.0 * used.as_bytes() as f64 / of.as_bytes() as f64)
            )
        }
        (Some(used), None) => format!("{used:#} at its peak"),
        (None, Some(of)) => format!("unknown, of {of:#}"),
        (None, None) => "unknown".into(),
    }
}

fn sparkline(percents: &[f64]) -> String {
    const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let level = |some: &[f64]| {
        let mean = some.iter().sum::<f64>() / some.len() as f64;
        LEVELS[((mean * 0.08) as usize).min(LEVELS.len() - 1)]
    };
    percents.chunks(percents.len().div_ceil(SPARKLINE_WIDTH).max(1)).map(level).collect()
}

pub(crate) fn usage_facts(record: &JobRecord, usage: &Usage) -> Facts {
    let mut facts = Vec::new();
    for attempt in usage.attempts.iter().filter(|_| usage.attempts.len() > 1) {
        let mut line = format!("{}: {}", attempt.attempt, attempt.state);
        line.extend(attempt.run_time().map(|time| format!(" after {}", format_duration(time))));
        if !attempt.nodes.is_empty() {
            line += &format!(" on {}", hostlist::fold(&attempt.nodes));
        }
        facts.push(("attempt", line));
    }
    if let Some((used, limit)) = record.run_time().zip(record.time_limit) {
        let filled = bar(100.0 * used.as_secs_f64() / limit.as_secs_f64());
        facts.push(("time", format!("{filled} {} of {}", format_duration(used), format_duration(limit))));
    }
    if let Some(gpus) = usage.gpus {
        let remark = match (usage.gpu_source, usage.sampled_gpus) {
            (Some(GpuSource::SharedCard), _) => " (the shared card's, with other jobs' work)".to_owned(),
            (Some(GpuSource::Scheduler), _) => " (the highest that the scheduler saw)".to_owned(),
            (_, Some(sampled)) if sampled < gpus => format!(" (on {sampled} of its {gpus} GPUs)"),
            _ => String::new(),
        };
        facts.push(("GPU-hours", usage.gpu_seconds.map_or("unknown".to_owned(), hours)));
        facts.push(("GPU use", share(usage.gpu_utilization) + &remark));
        if usage.gpu_utilization_over_time.len() > 1 {
            facts.push(("  over time", sparkline(&usage.gpu_utilization_over_time)));
        }
        facts.push(("GPU memory", peak_of(usage.gpu_peak_memory, usage.gpu_memory)));
    }
    if usage.run_time.is_some() {
        let cpus = usage.cpus.filter(|_| usage.cpu_utilization.is_some()).map(|cpus| format!(" of {cpus}"));
        facts.push(("CPU use", share(usage.cpu_utilization) + &cpus.unwrap_or_default()));
        facts.push(("memory", peak_of(usage.peak_memory, usage.memory)));
    }
    facts.extend(usage.advice.iter().map(|advice| ("advice", advice.to_string())));
    facts
}
