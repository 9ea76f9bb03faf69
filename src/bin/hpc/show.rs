//! `hpc show`: one job in full.

use std::fmt::Write;

use hpc_sdk::{
    Client, JobId, Log, Memory, Result, Usage, hostlist, units::format_duration, usage::GpuSource,
};
use serde_json::{Value, json};

use crate::output::{self, Output};

pub(crate) async fn show(client: &Client, id: JobId, out: Output) -> Result<u8> {
    let job = client.job(id).await?;
    let usage = job.usage().await?;
    let record = usage.attempts.last().cloned().unwrap_or_else(|| (*job.record()).clone());
    if out.json {
        let mut object = output::job_object(&record);
        if let (Value::Object(object), Value::Object(more)) = (&mut object, usage_object(&usage)) {
            object.extend(more);
        }
        return output::lines([object]).map(|()| 0);
    }
    out.jobs([&record])?;
    let mut text = String::from("\n");
    for (heading, line) in usage_lines(&usage) {
        let _ = writeln!(text, "{heading:<12}{}", line.replace(char::is_control, " "));
    }
    if let Ok(path) = job.log_path(Log::Stdout).await {
        let _ = writeln!(text, "{:<12}{}", "log", path.display().to_string().replace(char::is_control, " "));
    }
    output::print(&text).map(|()| 0)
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

fn usage_lines(usage: &Usage) -> Vec<(&'static str, String)> {
    let percent = |share: Option<f64>| share.map_or("unknown".to_owned(), |share| format!("{share:.0}%"));
    let peak = |used: Option<Memory>, of: Option<Memory>| {
        let of = of.map(|size| format!(" of {size:#}")).unwrap_or_default();
        used.map_or(format!("unknown{of}"), |used| format!("{used:#}{of} at its peak"))
    };
    let mut lines = Vec::new();
    for attempt in usage.attempts.iter().filter(|_| usage.attempts.len() > 1) {
        let time = attempt.started.zip(attempt.ended).and_then(|(start, end)| end.duration_since(start).ok());
        let time = time.map(|time| format!(" after {}", format_duration(time))).unwrap_or_default();
        let place = if attempt.nodes.is_empty() {
            String::new()
        } else {
            format!(" on {}", hostlist::fold(&attempt.nodes))
        };
        lines.push(("attempt", format!("{}: {}{time}{place}", attempt.attempt, attempt.state)));
    }
    if let Some(gpus) = usage.gpus {
        let remark = match (usage.gpu_source, usage.sampled_gpus) {
            (Some(GpuSource::SharedCard), _) => " (the shared card's, with other jobs' work)".to_owned(),
            (Some(GpuSource::Scheduler), _) => " (the highest that the scheduler saw)".to_owned(),
            (_, Some(sampled)) if sampled < gpus => format!(" (on {sampled} of its {gpus} GPUs)"),
            _ => String::new(),
        };
        let hours = usage
            .gpu_seconds
            .map_or("unknown".to_owned(), |seconds| format!("{:.2}", seconds as f64 / 3600.0));
        lines.push(("GPU-hours", hours));
        lines.push(("GPU use", percent(usage.gpu_utilization) + &remark));
        lines.push(("GPU memory", peak(usage.gpu_peak_memory, usage.gpu_memory)));
    }
    if usage.run_time.is_some() {
        let cpus = usage.cpus.map(|cpus| format!(" of {cpus}")).unwrap_or_default();
        lines.push(("CPU use", percent(usage.cpu_utilization) + &cpus));
        lines.push(("memory", peak(usage.peak_memory, usage.memory)));
    }
    lines.extend(usage.advice.iter().map(|advice| ("advice", advice.to_string())));
    lines
}
