//! `hpc gpus`: the cluster's GPUs, and how many are waited for.

use std::{collections::BTreeMap, time::Duration};

use hpc_sdk::{
    Card, Connection, GpuFacts, Memory, Node, NodeGpus, Result, Shares, hostlist, overview::GpuDemand,
};
use serde_json::json;

use crate::{
    output::{
        self, Output,
        progress::waiting_for,
        remark,
        table::{Cell, Colour, Fit, Table, cell, optional},
    },
    signals::Stops,
};

const PROBE_WAIT: Duration = Duration::from_secs(300);

/// Gives the exit code, if a signal ended the wait.
async fn probe_gpus(cluster: &Connection) -> Result<Option<u8>> {
    let mut stops = Stops::listen().await?;
    let mut code = None;
    let stop = async {
        code = tokio::select! {
            code = stops.next() => Some(code),
            () = tokio::time::sleep(PROBE_WAIT) => None,
        };
    };
    let findings = waiting_for("the probe jobs, for up to 5 minutes", cluster.probe_gpus(stop)).await?;
    if findings.is_empty() {
        remark(format_args!("there is nothing to probe: the cards that you may use are known"));
    }
    findings.iter().for_each(|finding| remark(format_args!("{finding}")));
    Ok(code)
}

pub(crate) async fn gpus(cluster: &Connection, probes: bool, out: Output) -> Result<u8> {
    if probes && let Some(code) = probe_gpus(cluster).await? {
        return Ok(code);
    }
    let (nodes, demand) = tokio::join!(cluster.nodes(), demand(cluster));
    let nodes = nodes?;
    if out.json {
        output::lines(cards(&nodes).map(|(node, gpus, facts)| {
            let waiting = demand.as_ref().map(|all| {
                all.iter().filter(|demand| could_take(demand, node, gpus)).map(|demand| demand.gpus).sum::<u64>()
            });
            json!({
                "node": node.name, "card": gpus.card, "total": gpus.total, "free": node.free(gpus), "state": node.state,
                "vendor": facts.vendor, "memory": facts.memory, "memory_source": facts.memory_source, "seen": gpus.seen,
                "queues": node.queues, "shards": gpus.shards, "mps": gpus.mps, "waiting": waiting,
            })
        }))?;
    } else if cards(&nodes).next().is_none() {
        remark(format_args!("there are no GPUs here; `hpc doctor` says why that may be"));
    } else {
        table(&nodes, demand.as_deref()).print()?;
    }
    Ok(0)
}

/// The rest is worth showing without it.
pub(crate) async fn demand(cluster: &Connection) -> Option<Vec<GpuDemand>> {
    cluster.gpu_demand().await.inspect_err(|error| remark(format_args!("{error}"))).ok()
}

fn cards(nodes: &[Node]) -> impl Iterator<Item = (&Node, &NodeGpus, GpuFacts)> {
    nodes.iter().flat_map(|node| {
        node.gpus.iter().zip(GpuFacts::of_node(node)).map(move |(gpus, facts)| (node, gpus, facts))
    })
}

fn could_take(demand: &GpuDemand, node: &Node, gpus: &NodeGpus) -> bool {
    let is_in_queue = demand.queue.is_none()
        || node.queues.is_empty()
        || node.queues.iter().any(|queue| demand.is_in(queue));
    is_in_queue && (demand.card.is_none() || demand.card == gpus.card)
}

/// What the GPUs of one row have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    name: Option<String>,
    memory: Option<Memory>,
    /// How that is known, such as ` published` or `+ guessed`.
    memory_source: String,
}

impl Kind {
    fn of(gpus: &NodeGpus, facts: &GpuFacts) -> Self {
        let name = gpus.card.as_deref().or(facts.card.map(|card| card.name));
        let real = facts.card.filter(|real| name.and_then(Card::named).is_some_and(|listed| listed != *real));
        let name = name.map(|name| match (real, &facts.slice) {
            (Some(real), _) => format!("{name} (is {})", real.name),
            (None, Some(slice)) if !name.contains(slice) => format!("{name} (slice)"),
            _ => name.to_owned(),
        });
        let more = if facts.may_have_more { "+" } else { "" };
        Self { name, memory: facts.memory, memory_source: format!("{more} {}", facts.memory_source) }
    }
}

pub(crate) fn table(nodes: &[Node], demand: Option<&[GpuDemand]>) -> Table {
    let mut kinds = BTreeMap::<Kind, Vec<(&Node, &NodeGpus)>>::new();
    for (node, gpus, facts) in cards(nodes) {
        kinds.entry(Kind::of(gpus, &facts)).or_default().push((node, gpus));
    }
    // Demand that several rows could meet is counted once, in a row of its own.
    let (mut waiting, mut for_several) = (vec![0; kinds.len()], 0);
    for demand in demand.unwrap_or_default() {
        let meets = |entries: &Vec<_>| {
            entries.iter().any(|(node, gpus): &(&Node, &NodeGpus)| could_take(demand, node, gpus))
        };
        match Vec::from_iter(kinds.values().enumerate().filter(|(_, entries)| meets(entries)))[..] {
            [] => {}
            [(place, _)] => waiting[place] += demand.gpus,
            _ => for_several += demand.gpus,
        }
    }
    let mut rows: Vec<[Cell; 9]> = kinds
        .iter()
        .zip(waiting)
        .map(|((kind, entries), waiting)| row(kind, entries, demand.map(|_| waiting)))
        .collect();
    if for_several > 0 {
        let mut row = std::array::from_fn(|_| optional(None::<&str>));
        (row[0], row[4]) = (cell("(several)"), cell(for_several));
        rows.push(row);
    }
    let columns = [
        ("CARD", Fit::Cut(22)),
        ("MEMORY", Fit::Keep),
        ("FREE", Fit::Keep),
        ("TOTAL", Fit::Keep),
        ("WAITING", Fit::Keep),
        ("USE", Fit::Keep),
        ("QUEUES", Fit::Spare(10)),
        ("SHARES", Fit::Spare(18)),
        ("NODES", Fit::Spare(8)),
    ];
    Table::new(columns, rows)
}

fn row(kind: &Kind, entries: &[(&Node, &NodeGpus)], waiting: Option<u64>) -> [Cell; 9] {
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
        optional(kind.name.as_ref()),
        optional(kind.memory.map(|memory| format!("{memory:#}{}", kind.memory_source))),
        cell(free).coloured(if free > 0 { Colour::Green } else { Colour::Red }),
        cell(total),
        optional(waiting),
        cell(bar(used, free, total)),
        optional(Some(queues.join(",")).filter(|queues| !queues.is_empty())),
        optional(shares("shards", |gpus| gpus.shards).or(shares("MPS", |gpus| gpus.mps))),
        cell(if hosts.len() > 40 { format!("{} nodes", entries.len()) } else { hosts }),
    ]
}

/// `#` is in use, `.` free, and `x` out of service.
fn bar(used: u64, free: u64, total: u64) -> String {
    const WIDTH: u64 = 10;
    let free = (free * WIDTH).div_ceil(total.max(1)).min(WIDTH);
    let used = (used * WIDTH).div_ceil(total.max(1)).min(WIDTH - free);
    let parts = [("#", used), ("x", WIDTH - used - free), (".", free)]
        .map(|(mark, count)| mark.repeat(count as usize));
    format!("[{}]", parts.concat())
}
