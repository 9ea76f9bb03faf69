//! The usual meaning of directives whose exact one depends on the site, for a job that goes to another scheduler.

use hpc_core::{Condition, GpuMode, GpuRequest, HostMemory, JobId, JobSpec, Native};

use crate::{gpu, ids};

/// `None` where no field comes close.
pub(super) fn set(spec: &mut JobSpec, option: &Native) -> Option<()> {
    let value = option.value.as_deref().unwrap_or_default();
    match option.name.as_str() {
        "-gpu" => {
            let (mut gpus, rest) = gpu::parse(value).ok()?;
            // Sharing is only LSF's default, and a card of the job's own is never worse.
            if gpus.mode == GpuMode::Shared && !value.contains("j_exclusive=no") {
                gpus.mode = GpuMode::Dedicated;
            }
            spec.gpus = Some(gpus);
            spec.native.extend(rest.map(|mut rest| {
                rest.line = option.line;
                rest
            }));
        }
        "-M" => {
            spec.memory = spec.memory.or(Some(HostMemory::PerNode(value.trim_end_matches('!').parse().ok()?)))
        }
        "-R" => *spec = with_requirement(spec.clone(), value)?,
        "-w" => {
            *spec = value.split("&&").try_fold(spec.clone(), |spec, term| {
                condition(term.trim()).map(|(job, condition)| spec.depends_on(job, condition))
            })?
        }
        "-ti" | "-hl" => {}
        _ => return None,
    }
    Some(())
}

fn condition(term: &str) -> Option<(JobId, Condition)> {
    let (kind, job) = term.strip_suffix(')').map_or(Some(("done", term)), |term| term.split_once('('))?;
    let conditions = [
        ("done", Condition::Succeeded),
        ("exit", Condition::Failed),
        ("ended", Condition::Ended),
        ("started", Condition::Started),
    ];
    Some((ids::read(job)?, conditions.into_iter().find(|(name, _)| *name == kind)?.1))
}

fn with_requirement(spec: JobSpec, section: &str) -> Option<JobSpec> {
    let (name, body) =
        section.strip_suffix(']').map_or(Some(("select", section)), |section| section.split_once('['))?;
    let is_a_name =
        |text: &&str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    match (name, body.split_once('=')) {
        ("span", Some(("hosts", "1"))) => Some(spec.nodes(1)),
        ("span", Some(("ptile", each))) => Some(spec.tasks_per_node(each.parse().ok()?)),
        ("affinity", None) => {
            Some(spec.cpus_per_task(body.strip_prefix("core(")?.strip_suffix(')')?.parse().ok()?))
        }
        ("select", None) => body
            .split("&&")
            .try_fold(spec, |spec, term| Some(spec.feature(Some(term.trim()).filter(is_a_name)?))),
        ("rusage", _) => body.split([':', ',']).try_fold(spec, |spec, pair| {
            let (key, amount) = pair.trim().split_once('=')?;
            match (key, amount.split_once('/').unwrap_or((amount, "host"))) {
                ("mem", (size, "host")) => Some(spec.memory(size.parse().ok()?)),
                ("mem", (size, "task")) => Some(spec.memory_per_task(size.parse().ok()?)),
                ("ngpus_physical" | "ngpus_excl_p", (count, "host")) => {
                    Some(spec.gpus(GpuRequest::new(count.parse().ok()?)))
                }
                _ => None,
            }
        }),
        _ => None,
    }
}
