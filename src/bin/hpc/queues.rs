//! `hpc queues`.

use std::collections::BTreeSet;

use hpc_sdk::{Connection, Node, Queue, QueueAccess, Result, overview::GpuDemand, units::format_duration};
use serde_json::json;

use crate::{
    gpus::demand,
    output::{
        self, Output, remark,
        table::{Colour, Fit, Table, cell, optional},
    },
};

/// A queue, with what its nodes have.
pub(crate) struct QueueTotals<'a> {
    queue: &'a Queue,
    nodes: Option<u32>,
    cards: BTreeSet<&'a str>,
    gpus: u64,
    free_gpus: u64,
    waiting_gpus: Option<u64>,
}

impl<'a> QueueTotals<'a> {
    pub(crate) fn of(queue: &'a Queue, nodes: &'a [Node], demand: Option<&[GpuDemand]>) -> Self {
        let own: Vec<&Node> = nodes.iter().filter(|node| node.queues.contains(&queue.name)).collect();
        let gpus = || own.iter().flat_map(|node| node.gpus.iter().map(move |gpus| (*node, gpus)));
        let waiting = |all: &[GpuDemand]| {
            all.iter().filter(|demand| demand.is_in(&queue.name)).map(|demand| demand.gpus).sum()
        };
        Self {
            queue,
            nodes: queue.nodes.or(u32::try_from(own.len()).ok().filter(|count| *count > 0)),
            cards: gpus().filter_map(|(_, gpus)| gpus.card.as_deref()).collect(),
            gpus: gpus().map(|(_, gpus)| u64::from(gpus.total)).sum(),
            free_gpus: gpus().map(|(node, gpus)| u64::from(node.free(gpus))).sum(),
            waiting_gpus: demand.map(waiting),
        }
    }
}

pub(crate) async fn queues(cluster: &Connection, out: Output) -> Result<u8> {
    let (queues, nodes, demand) = tokio::join!(cluster.queues(), cluster.nodes(), demand(cluster));
    let (queues, nodes) = (queues?, nodes?);
    let totals: Vec<_> =
        queues.iter().map(|queue| QueueTotals::of(queue, &nodes, demand.as_deref())).collect();
    if out.json {
        output::lines(totals.iter().map(|totals @ QueueTotals { queue, .. }| {
            json!({
                "name": queue.name, "is_default": queue.is_default, "is_open": queue.is_open, "access": queue.access,
                "max_time_seconds": queue.max_time.map(|time| time.as_secs()), "nodes": totals.nodes,
                "accounts": queue.accounts.as_ref().map(|only| &only.names), "qos": queue.qos.as_ref().map(|only| &only.names),
                "cards": totals.cards, "gpus": totals.gpus, "free_gpus": totals.free_gpus, "waiting_gpus": totals.waiting_gpus,
            })
        }))?;
    } else if totals.is_empty() {
        remark(format_args!("there are no queues here"));
    } else {
        table(&totals).print()?;
    }
    Ok(0)
}

pub(crate) fn table(all: &[QueueTotals<'_>]) -> Table {
    let row = |totals: &QueueTotals<'_>| {
        let queue = totals.queue;
        let restrictions = [("--account", &queue.accounts), ("--qos", &queue.qos)];
        let restrictions = || restrictions.iter().filter_map(|(flag, only)| Some((flag, only.as_ref()?)));
        let state = match queue.access {
            _ if !queue.is_open => cell("closed").coloured(Colour::Red),
            _ if restrictions().any(|(_, only)| only.names.is_empty()) => {
                cell("not yours").coloured(Colour::Red)
            }
            QueueAccess::Denied => cell("not yours").coloured(Colour::Red),
            QueueAccess::Unknown => cell("for some").coloured(Colour::Yellow),
            _ if queue.is_default => cell("default"),
            _ => cell("open"),
        };
        let needs = restrictions().filter(|(_, only)| !only.is_met_by_default && !only.names.is_empty());
        let needs = needs.map(|(flag, only)| format!("{flag} {}", only.names.join("|")));
        let has_gpus = totals.gpus > 0;
        [
            cell(&queue.name),
            state,
            optional(queue.max_time.map(format_duration)),
            optional(totals.nodes),
            optional(has_gpus.then(|| format!("{} of {}", totals.free_gpus, totals.gpus))),
            optional(totals.waiting_gpus.filter(|waiting| has_gpus || *waiting > 0)),
            optional(
                totals
                    .cards
                    .iter()
                    .map(|card| (*card).to_owned())
                    .reduce(|list, next| format!("{list},{next}")),
            ),
            optional(needs.reduce(|list, next| format!("{list} {next}"))),
        ]
    };
    let columns = [
        ("QUEUE", Fit::Cut(12)),
        ("STATE", Fit::Keep),
        ("MAX TIME", Fit::Keep),
        ("NODES", Fit::Spare(5)),
        ("FREE GPUS", Fit::Keep),
        ("WAITING", Fit::Keep),
        ("CARDS", Fit::Cut(14)),
        ("NEEDS", Fit::Cut(12)),
    ];
    Table::new(columns, all.iter().map(row))
}
