//! What a job's usage suggests.

use std::{collections::BTreeSet, fmt, time::Duration};

use super::{GpuSource, Usage};
use crate::{GpuFacts, Job, JobRecord, JobState, Log, Memory, Node, NodeState};

/// Below this mean utilisation, in percent, GPUs count as idle.
const IDLE_BELOW: f64 = 5.0;
/// A job that still runs may be loading its data for so long.
const SETTLES_AFTER: Duration = Duration::from_secs(60);
/// Samples can miss a peak, so a smaller card must have this much more, in percent.
const HEADROOM: u64 = 25;
/// How much of the log is searched for a lack of GPU memory. A launcher's own traceback comes after the program's.
const LOG_BYTES: u32 = 64 << 10;
/// How frameworks and runtimes say that, in lower case.
const OUT_OF_MEMORY: [&str; 8] = [
    "cuda out of memory",
    "cuda error: out of memory",
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    "hip out of memory",
    "hiperroroutofmemory",
    "out of gpu memory",
    "resource_exhausted: out of memory",
];

/// Something to change about a job. `Display` says it in a sentence.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
#[non_exhaustive]
pub enum Advice {
    /// Its GPUs did next to nothing.
    IdleGpus,
    /// Some of its GPUs worked, and the others never did.
    UnusedGpus {
        /// How many worked.
        busy: u32,
        /// Out of how many.
        sampled: u32,
    },
    /// What it used would fit a smaller card of this cluster.
    SmallerCard {
        /// Those cards, the smallest first.
        cards: Vec<CardSize>,
    },
    /// It failed for lack of GPU memory.
    OutOfGpuMemory {
        /// This cluster's cards that have more, the smallest first. `None` if the job's own is not known.
        cards: Option<Vec<CardSize>>,
    },
}

/// One of a cluster's cards.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[non_exhaustive]
pub struct CardSize {
    /// Its memory.
    pub memory: Memory,
    /// The name to ask for it by.
    pub card: String,
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |cards: &[CardSize]| {
            cards
                .iter()
                .map(|size| format!("{} ({:#})", size.card, size.memory))
                .collect::<Vec<_>>()
                .join(", ")
        };
        match self {
            Self::IdleGpus => {
                f.write_str("the GPUs were idle: check that the program uses them, or ask for none")
            }
            Self::UnusedGpus { busy, sampled } => {
                write!(f, "only {busy} of {sampled} GPUs did any work: ask for fewer, or run a rank on each")
            }
            Self::SmallerCard { cards } => {
                write!(f, "what it used would fit a smaller card here: {}", list(cards))
            }
            Self::OutOfGpuMemory { cards: Some(cards) } if cards.is_empty() => f.write_str(
                "it ran out of GPU memory, and no card here from its maker has more: use smaller batches, or more GPUs",
            ),
            Self::OutOfGpuMemory { cards: Some(cards) } => {
                write!(f, "it ran out of GPU memory, and these cards have more: {}", list(cards))
            }
            Self::OutOfGpuMemory { cards: None } => {
                f.write_str("it ran out of GPU memory: ask for a card with more")
            }
        }
    }
}

/// Advice is no reason to fail, so a log or a list of nodes that cannot be read only means less of it.
pub(super) async fn gather(job: &Job, usage: &Usage) -> Vec<Advice> {
    let (Some(last), Some(_)) = (usage.attempts.last(), usage.gpus) else { return Vec::new() };
    if last.state == JobState::Failed && last.start_failure.is_none() && says_out_of_memory(job, last).await {
        let nodes = job.client.nodes().await.unwrap_or_default();
        let cards =
            own_card(last, usage, &nodes).map(|own| cards_like(&own, &nodes, |size| Some(size) > own.memory));
        return vec![Advice::OutOfGpuMemory { cards }];
    }
    let has_settled = last.state.is_final() || usage.run_time >= Some(SETTLES_AFTER);
    if !has_settled || usage.gpu_source == Some(GpuSource::SharedCard) {
        return Vec::new();
    }
    let mut advice = Vec::new();
    match (usage.gpu_utilization, usage.busy_gpus.zip(usage.sampled_gpus)) {
        (Some(..IDLE_BELOW), _) => return vec![Advice::IdleGpus],
        (_, Some((busy, sampled))) if busy < sampled => advice.push(Advice::UnusedGpus { busy, sampled }),
        _ => {}
    }
    // A job that went wrong may not have reached its peak.
    let has_run_well = matches!(last.state, JobState::Running | JobState::Completed | JobState::Timeout);
    if let (true, Some(peak)) = (has_run_well, usage.gpu_peak_memory) {
        let nodes = job.client.nodes().await.unwrap_or_default();
        let needed = Memory::mib(peak.as_mib() * (100 + HEADROOM) / 100);
        let cards = own_card(last, usage, &nodes)
            .map(|own| cards_like(&own, &nodes, |size| size >= needed && Some(size) < own.memory));
        advice.extend(cards.filter(|cards| !cards.is_empty()).map(|cards| Advice::SmallerCard { cards }));
    }
    advice
}

async fn says_out_of_memory(job: &Job, record: &JobRecord) -> bool {
    let rank = record.failed_rank.as_ref().map_or(0, |failed| failed.rank);
    let tail = job.rank(rank).log_tail(Log::Stderr, LOG_BYTES).await;
    tail.ok().flatten().is_some_and(|tail| tells_of_gpu_memory(&tail))
}

/// Whether a log says that the program ran out of GPU memory.
pub(crate) fn tells_of_gpu_memory(log: &str) -> bool {
    let log = log.to_lowercase();
    OUT_OF_MEMORY.iter().any(|words| log.contains(words))
}

/// The kind of GPU that the job had on its first node, if its memory is known.
fn own_card(record: &JobRecord, usage: &Usage, nodes: &[Node]) -> Option<GpuFacts> {
    let node = nodes.iter().find(|node| record.nodes.first() == Some(&node.name))?;
    let named = record.gpus.iter().find_map(|gpus| gpus.card.as_ref());
    let kinds = node.gpus.iter().zip(GpuFacts::of_node(node));
    let mut kinds: Vec<GpuFacts> = kinds
        .filter(|(gpus, _)| named.is_none() || node.gpus.len() == 1 || gpus.card.as_ref() == named)
        .map(|(_, facts)| facts)
        .collect();
    // Of several kinds, it is the smallest that holds what the driver reported.
    if let Some(reported) = usage.gpu_memory.filter(|_| kinds.len() > 1) {
        let fitting = kinds.into_iter().filter(|facts| facts.memory >= Some(reported));
        kinds = Vec::from_iter(fitting.min_by_key(|facts| facts.memory));
    }
    let [own] = <[GpuFacts; 1]>::try_from(kinds).ok()?;
    own.memory.is_some().then_some(own)
}

/// The cards of the same maker that the caller can have, whose memory passes a test.
fn cards_like(own: &GpuFacts, nodes: &[Node], has_size: impl Fn(Memory) -> bool) -> Vec<CardSize> {
    let mut cards = BTreeSet::new();
    for node in nodes.iter().filter(|node| node.state != NodeState::Reserved) {
        for (gpus, facts) in node.gpus.iter().zip(GpuFacts::of_node(node)) {
            let name = gpus.card.as_deref().or(facts.card.map(|card| card.name));
            if let (Some(card), Some(memory)) = (name, facts.memory)
                && has_size(memory)
                && (facts.vendor == own.vendor || facts.vendor.is_none())
                && facts.slice.is_none()
            {
                cards.insert(CardSize { memory, card: card.to_owned() });
            }
        }
    }
    cards.into_iter().collect()
}
