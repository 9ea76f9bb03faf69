//! Commands about the cluster and this host.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use hpc_sdk::{
    Connection, GpuFacts, JobId, JobSpec, Node, NodeGpus, Result, Shares,
    diagnosis::Severity,
    gpu::{Amd, Device, Host},
    hostlist,
};
use serde_json::json;

use tokio::signal::unix::SignalKind;

use crate::{
    args::{self, DoctorArgs},
    clients::Clients,
    jobs::successes,
    output::{self, Colour, Output, cell, optional},
    run::listen,
};

const PROBE_WAIT: Duration = Duration::from_secs(300);

/// Gives the exit code, if a signal ended the wait.
async fn probe_gpus(cluster: &Connection) -> Result<Option<u8>> {
    let (mut interrupt, mut terminate, mut hangup) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, listen(SignalKind::hangup())?);
    let mut code = None;
    let stop = async {
        code = tokio::select! {
            _ = interrupt.recv() => Some(130),
            _ = terminate.recv() => Some(143),
            _ = hangup.recv() => Some(129),
            () = tokio::time::sleep(PROBE_WAIT) => None,
        };
    };
    output::progress(format_args!("waiting for the probe jobs, for up to 5 minutes"));
    let findings = cluster.probe_gpus(stop).await;
    output::progress(format_args!(""));
    let findings = findings?;
    if findings.is_empty() {
        output::remark(format_args!("there is nothing to probe: the cards that you may use are known"));
    }
    findings.iter().for_each(|finding| output::remark(format_args!("{finding}")));
    Ok(code)
}

pub(crate) async fn gpus(cluster: &Connection, probes: bool, out: Output) -> Result<u8> {
    if probes && let Some(code) = probe_gpus(cluster).await? {
        return Ok(code);
    }
    let nodes = cluster.nodes().await?;
    let cards = nodes.iter().flat_map(|node| {
        node.gpus.iter().zip(GpuFacts::of_node(node)).map(move |(gpus, facts)| (node, gpus, facts))
    });
    if out.json {
        output::lines(cards.map(|(node, gpus, facts)| {
            json!({
                "node": node.name, "card": gpus.card, "total": gpus.total, "free": node.free(gpus), "state": node.state,
                "vendor": facts.vendor, "memory": facts.memory, "memory_source": facts.memory_source, "seen": gpus.seen,
                "queues": node.queues, "shards": gpus.shards, "mps": gpus.mps,
            })
        }))?;
        return Ok(0);
    }
    let mut by_card = BTreeMap::<_, Vec<(&Node, &NodeGpus)>>::new();
    for (node, gpus, facts) in cards {
        let name = gpus.card.as_deref().or(facts.card.map(|card| card.name));
        let real = facts
            .card
            .filter(|real| name.and_then(hpc_sdk::Card::named).is_some_and(|listed| listed != *real));
        let name = name.map(|name| match (real, &facts.slice) {
            (Some(real), _) => format!("{name} (is {})", real.name),
            (None, Some(slice)) if !name.contains(slice) => format!("{name} (slice)"),
            _ => name.to_owned(),
        });
        let more = if facts.may_have_more { "+" } else { "" };
        by_card
            .entry((name, facts.memory, format!("{more} {}", facts.memory_source)))
            .or_default()
            .push((node, gpus));
    }
    if by_card.is_empty() {
        output::remark(format_args!("there are no GPUs here; `hpc doctor` says why that may be"));
        return Ok(0);
    }
    let rows = by_card.into_iter().map(|((card, memory, source), entries)| {
        let sum = |count: &dyn Fn(&Node, &NodeGpus) -> u32| {
            entries.iter().map(|(node, gpus)| u64::from(count(node, gpus))).sum::<u64>()
        };
        let (total, free, used) = (sum(&|_, gpus| gpus.total), sum(&Node::free), sum(&|_, gpus| gpus.used));
        let shares = |unit: &str, of: fn(&NodeGpus) -> Option<Shares>| {
            let all = sum(&|_, gpus| of(gpus).map_or(0, |shares| shares.total));
            let free = sum(&|node, gpus| of(gpus).map_or(0, |shares| node.free_shares(shares)));
            (all > 0).then(|| format!("{free} of {all} {unit} free"))
        };
        let mut queues: Vec<&str> =
            entries.iter().flat_map(|(node, _)| &node.queues).map(String::as_str).collect();
        queues.sort_unstable();
        queues.dedup();
        let hosts = hostlist::fold(entries.iter().map(|(node, _)| &node.name));
        [
            optional(card),
            optional(memory.map(|memory| format!("{memory:#}{source}"))),
            cell(free).coloured(if free > 0 { Colour::Green } else { Colour::Red }),
            cell(total),
            cell(bar(used, free, total)),
            optional(shares("shards", |gpus| gpus.shards).or(shares("MPS", |gpus| gpus.mps))),
            optional(Some(queues.join(",")).filter(|queues| !queues.is_empty())),
            cell(if hosts.len() > 40 { format!("{} nodes", entries.len()) } else { hosts }),
        ]
    });
    output::table(["CARD", "MEMORY", "FREE", "TOTAL", "USE", "SHARES", "QUEUES", "NODES"], rows).map(|()| 0)
}

/// `#` is in use, `.` free, and `x` out of service.
fn bar(used: u64, free: u64, total: u64) -> String {
    const WIDTH: u64 = 20;
    let free = (free * WIDTH).div_ceil(total.max(1)).min(WIDTH);
    let used = (used * WIDTH).div_ceil(total.max(1)).min(WIDTH - free);
    let parts = [("#", used), ("x", WIDTH - used - free), (".", free)]
        .map(|(mark, count)| mark.repeat(count as usize));
    format!("[{}]", parts.concat())
}

pub(crate) async fn devices(is_visible: bool, sysfs_root: Option<PathBuf>, out: Output) -> Result<u8> {
    let host = sysfs_root.map_or_else(
        || Host::with(hpc_sdk::gpu::Nvidia::new().with_processes()).and(Amd::new()),
        |root| Host::with(Amd::with_root(root)),
    );
    let devices = if is_visible { host.visible().await? } else { host.devices().await? };
    let size = |size: Option<hpc_sdk::Memory>| optional(size.map(|size| format!("{size:#}")));
    let row = |device: &Device| {
        [
            optional(device.index),
            cell(&device.name),
            size(device.memory_total),
            size(device.usage.memory_used),
            optional(device.usage.utilisation.map(|percent| format!("{percent}%"))),
            optional(
                device.capability.map(|capability| capability.to_string()).or(device.gfx_target.clone()),
            ),
            optional(device.pci_address.as_ref()),
            device
                .fault
                .as_ref()
                .map_or_else(|| optional(device.uuid.as_ref()), |fault| cell(fault).coloured(Colour::Red)),
        ]
    };
    match devices.is_empty() {
        _ if out.json => output::lines(devices.iter().map(|device| json!(device)))?,
        true => {
            output::remark(format_args!("there is no {}GPU here", if is_visible { "visible " } else { "" }))
        }
        false => output::table(
            ["INDEX", "NAME", "MEMORY", "USED", "BUSY", "TARGET", "PCI", "UUID"],
            devices.iter().map(row),
        )?,
    }
    Ok(0)
}

pub(crate) async fn why(clients: &Clients, ids: &[JobId], out: Output) -> Result<u8> {
    let mut answers = Vec::new();
    for job in clients.ask(ids, async |client, ids| client.jobs(ids).await).await {
        answers.push(async { job?.why().await }.await);
    }
    let (answers, code) = successes(answers);
    for why in answers {
        let mut object = output::job_object(&why.record);
        let more = [
            ("cause", json!(why.cause)),
            ("summary", json!(why.summary)),
            ("can_start", json!(why.can_start)),
            ("estimated_start", json!(output::epoch(why.estimated_start))),
            ("stderr_tail", json!(why.stderr_tail)),
            ("hint", json!(why.hint)),
        ];
        more.into_iter().for_each(|(key, value)| object[key] = value);
        output::print(&format!("{}\n", if out.json { object.to_string() } else { why.to_string() }))?;
    }
    Ok(code)
}

pub(crate) async fn doctor(cluster: &Connection, args: DoctorArgs, out: Output) -> Result<u8> {
    let bare = JobSpec::new("true");
    let spec = match &args.script {
        Some(path) => args.job.read_script(cluster, path).await?,
        None if args.program.is_empty() => bare.clone(),
        None => args::program(&args.program),
    };
    let spec = args.job.apply(&args.job.awaited(cluster).await?, spec);
    let mut findings = cluster.doctor((spec != bare).then_some(&spec)).await;
    if args.probe {
        let spec = if spec == bare { spec.gpus(hpc_sdk::GpuRequest::new(1)) } else { spec };
        output::progress(format_args!("waiting for the probe job"));
        findings.push(cluster.probe(&spec, Duration::from_secs(300)).await);
        output::progress(format_args!(""));
    }
    match out.json {
        true => output::lines(findings.iter().map(|finding| json!(finding)))?,
        false => output::print(&findings.iter().map(|finding| format!("{finding}\n")).collect::<String>())?,
    }
    Ok(findings.iter().any(|finding| finding.severity == Severity::Problem).into())
}
