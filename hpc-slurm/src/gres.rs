//! GPUs in Slurm's lists of generic and trackable resources.

use hpc_core::{AllocatedGpus, JobRecord, Memory, NodeGpus, Shares, hostlist::split_outside_brackets};

/// An entry such as `gpu:a100:4(S:0-1)`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Gres<'a> {
    pub(crate) name: &'a str,
    pub(crate) kind: Option<&'a str>,
    pub(crate) count: u32,
    detail: &'a str,
}

fn count(text: &str) -> Option<u32> {
    match text.strip_suffix(['K', 'k']) {
        Some(thousands) => thousands.parse::<u32>().ok()?.checked_mul(1024),
        None => text.parse().ok(),
    }
}

impl<'a> Gres<'a> {
    /// `None` for an entry with no count, which in a listing is one that was cut off.
    pub(crate) fn parse(entry: &'a str) -> Option<Self> {
        let (name, rest) = entry.trim().split_once(':')?;
        let rest = rest.strip_prefix("(null):").unwrap_or(rest);
        let (rest, detail) = rest.split_once('(').unwrap_or((rest, ""));
        let (kind, number) =
            rest.rsplit_once(':').map_or((None, rest), |(kind, number)| (Some(kind), number));
        let kind = kind
            .map(|kind| kind.trim_end_matches("no_consume").trim_end_matches(':'))
            .filter(|kind| !kind.is_empty());
        Some(Self { name, kind, count: count(number)?, detail: detail.trim_end_matches(')') })
    }

    /// How many GPUs these shares are on. 22.05 counts those, where later releases list each GPU's use.
    fn devices_touched(&self) -> u32 {
        match self.detail.contains('/') && !self.detail.starts_with("IDX") {
            true => self.detail.split(',').filter(|device| !device.starts_with(['0', '-'])).count() as u32,
            false if self.detail.starts_with("IDX") => self.count,
            false => self.count.min(1),
        }
    }
}

fn entries(list: &str) -> Vec<Gres<'_>> {
    split_outside_brackets(list).filter_map(Gres::parse).collect()
}

/// The memory of each GPU, from a site's own resource such as `gpumem:no_consume:80G` or `min-vram:32G`.
fn published_memory(configured: &str, devices: u64) -> Option<Memory> {
    split_outside_brackets(configured).find_map(|entry| {
        let entry = entry.split('(').next()?.trim().to_ascii_lowercase();
        let (name, amount) = (entry.split(':').next()?, entry.rsplit(':').next()?);
        if !["vram", "gpumem", "gmem"].iter().any(|word| name.replace(['_', '-'], "").contains(word)) {
            return None;
        }
        let size = match amount.parse::<u64>() {
            Ok(gib @ ..1024) => Memory::gib(gib),
            Ok(mib @ ..1_048_576) => Memory::mib(mib),
            Ok(bytes) => Memory::bytes(bytes),
            Err(_) => amount.parse().ok()?,
        };
        // One that jobs use up is the sum over the node.
        let is_for_each = entry.contains("no_consume") || name.starts_with("min");
        Some(Memory::bytes(size.as_bytes() / if is_for_each { 1 } else { devices.max(1) }))
            .filter(|size| *size >= Memory::gib(1))
    })
}

/// A node's GPUs, from its Gres and GresUsed.
pub(crate) fn node_gpus(listed: &str, used: &str) -> Vec<NodeGpus> {
    let (configured, used) = (entries(listed), entries(used));
    let mut cards: Vec<NodeGpus> = Vec::new();
    for gres in configured.iter().filter(|gres| gres.name == "gpu" && gres.count > 0) {
        match cards.iter_mut().find(|card| card.card.as_deref() == gres.kind) {
            Some(card) => card.total = card.total.saturating_add(gres.count),
            None => cards.push(NodeGpus::new(gres.kind.unwrap_or_default(), gres.count)),
        }
    }
    let devices: u64 = cards.iter().map(|card| u64::from(card.total)).sum();
    if let [only] = &mut cards[..] {
        only.memory = published_memory(listed, devices);
    }
    for card in &mut cards {
        // An entry with no type is spread over all the node's GPUs.
        let sum = |list: &[Gres], name: &str, amount: fn(&Gres) -> u32| -> u32 {
            let part = |gres: &Gres| match gres.kind {
                None => (u64::from(amount(gres)) * u64::from(card.total)).div_ceil(devices) as u32,
                kind if kind == card.card.as_deref() => amount(gres),
                _ => 0,
            };
            list.iter().filter(|gres| gres.name == name).map(part).fold(0, u32::saturating_add)
        };
        let held_whole = sum(&used, "gpu", |gres| gres.count);
        let shares = |name| {
            let total = sum(&configured, name, |gres| gres.count);
            let out_of_reach = (total / card.total).saturating_mul(held_whole);
            let taken = sum(&used, name, |gres| gres.count).saturating_add(out_of_reach);
            (total > 0).then(|| Shares::new(total, taken.min(total)))
        };
        let touched = ["shard", "mps"].map(|name| sum(&used, name, |gres| gres.devices_touched()));
        let in_use = touched.into_iter().fold(held_whole, u32::saturating_add);
        (card.shards, card.mps, card.used) = (shares("shard"), shares("mps"), in_use.min(card.total));
    }
    cards
}

/// The GPUs in a list such as `cpu=2,gres/gpu=2,gres/gpu:a100=2`, where the untyped count takes in the typed.
pub(crate) fn allocated<'a>(tres: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<AllocatedGpus> {
    let (mut gpus, mut all) = (Vec::new(), 0u32);
    for (name, count) in tres {
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        match name.strip_prefix("gres/").unwrap_or(name).strip_prefix("gpu") {
            Some("") => all = count,
            Some(typed) if typed.starts_with(':') && count > 0 => {
                gpus.push(AllocatedGpus::new(Some(typed[1..].to_owned()), count))
            }
            _ => {}
        }
    }
    let untyped = gpus.iter().fold(all, |left, typed| left.saturating_sub(typed.count));
    gpus.extend((untyped > 0).then(|| AllocatedGpus::new(None, untyped)));
    gpus
}

pub(crate) fn allocated_in(tres: &str) -> Vec<AllocatedGpus> {
    allocated(
        tres.split(',')
            .filter_map(|entry| entry.rsplit_once('='))
            .filter_map(|(name, count)| Some((name, count.parse().ok()?))),
    )
}

/// The GPUs in `gres_detail`, such as `gpu:a100:2(IDX:0-1)` for each node. It is empty once a job has ended.
pub(crate) fn in_detail(detail: &str) -> Vec<AllocatedGpus> {
    node_gpus(detail, "").into_iter().map(|gpus| AllocatedGpus::new(gpus.card, gpus.total)).collect()
}

/// The count of one resource in a list such as `cpu=2,node=1`.
pub(crate) fn count_in(tres: &str, name: &str) -> Option<u32> {
    tres.split(',').find_map(|entry| count(entry.strip_prefix(name)?.strip_prefix('=')?))
}

/// The size of one resource in a list such as `cpu=2,mem=4G`. With no unit it is in bytes.
pub(crate) fn size_in(tres: &str, name: &str) -> Option<Memory> {
    let text = tres.split(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
    Memory::parse_in(text, Memory::bytes(1)).ok().filter(|size| size.as_bytes() > 0)
}

/// The GPUs in a request such as `gres/gpu:a100:2`, so many times over.
fn asked(list: &str, times: u32) -> Vec<AllocatedGpus> {
    let amounts = list.split(',').filter_map(|entry| {
        entry.trim_start_matches("gres").trim_start_matches([':', '/']).strip_prefix("gpu")
    });
    let gpus = |amount: &str| {
        let words: Vec<&str> = amount
            .strip_prefix([':', '='])
            .or(amount.is_empty().then_some(""))?
            .split_terminator([':', '='])
            .collect();
        let card = words.first().filter(|word| count(word).is_none()).map(|card| (*card).to_owned());
        Some(AllocatedGpus::new(
            card,
            words.last().and_then(|word| count(word)).unwrap_or(1).saturating_mul(times),
        ))
    };
    amounts.filter_map(gpus).filter(|gpus| gpus.count > 0).collect()
}

/// What the live queue says that a job asks for.
#[derive(Default)]
pub(crate) struct Request<'a> {
    pub(crate) per_job: &'a str,
    pub(crate) per_node: &'a str,
    pub(crate) per_task: &'a str,
    pub(crate) tasks: u32,
    /// All that the job was given or, until it starts, asks for.
    pub(crate) totals: &'a str,
}

impl Request<'_> {
    /// Sets the record's CPUs and requested GPUs. The totals count only the resources and types that the
    /// site tracks, so the request also fills the gaps in the GPUs that the job was given.
    pub(crate) fn complete(&self, record: &mut JobRecord) {
        let nodes = count_in(self.totals, "node").unwrap_or(record.nodes.len() as u32);
        let scopes = [(self.per_job, 1), (self.per_task, self.tasks), (self.per_node, nodes)];
        let mut requests = scopes.into_iter().map(|(list, times)| asked(list, times.max(1)));
        let mut wanted = requests.find(|gpus| !gpus.is_empty()).unwrap_or_default();
        if wanted.is_empty() && record.nodes.is_empty() {
            wanted = allocated_in(self.totals);
        }
        match (&mut record.gpus[..], &wanted[..]) {
            ([], _) => record.gpus.clone_from(&wanted),
            ([gpus], [wanted]) if gpus.card.is_none() => gpus.card.clone_from(&wanted.card),
            _ => {}
        }
        (record.requested_gpus, record.cpus) = (wanted, count_in(self.totals, "cpu"));
        record.memory = size_in(self.totals, "mem");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn summary(configured: &str, used: &str) -> Vec<String> {
        let shares = |shares: Option<Shares>| {
            shares.map_or(String::new(), |shares| format!(" {}/{}", shares.used, shares.total))
        };
        let line = |gpus: NodeGpus| {
            format!(
                "{} {}/{}{}{}",
                gpus.card.unwrap_or_default(),
                gpus.used,
                gpus.total,
                shares(gpus.shards),
                shares(gpus.mps)
            )
        };
        node_gpus(configured, used).into_iter().map(line).collect()
    }

    #[test]
    fn cards_shards_and_mps_are_counted() {
        assert_eq!(
            summary("gpu:t4:2(S:0-1),gpu:a40:3(S:0,2)", "gpu:t4:0(IDX:N/A),gpu:a40:2(IDX:2,4)"),
            ["t4 0/2", "a40 2/3"]
        );
        assert_eq!(
            summary("gpu:l40s:2,shard:l40s:8", "gpu:l40s:0(IDX:N/A),shard:l40s:3(3/4,0/4)"),
            ["l40s 1/2 3/8"]
        );
        assert_eq!(summary("gpu:t4:2,mps:200", "gpu:t4:0,mps:t4:50(50/100,-/100)"), ["t4 1/2 50/200"]);
        assert_eq!(summary("gpu:4(S:0-1),gpumem:no_consume:24G", "gpu:(null):4(IDX:0-3)"), [" 4/4"]);
        assert!(summary("(null)", "gpu:0").is_empty());
    }

    #[test]
    fn typed_and_untyped_counts_are_the_same_gpus() {
        assert_eq!(
            allocated_in("cpu=1,gres/gpu=2,gres/gpu:a100=2,gres/gpumem=0"),
            [AllocatedGpus::new(Some("a100".into()), 2)]
        );
        for (tracked, per_node) in [("gres/gpu=2", "gres/gpu:k80:1"), ("cpu=2", "gres:gpu:k80,gres:gpumem:5")]
        {
            let mut record = JobRecord::new(hpc_core::JobId::new(1), hpc_core::JobState::Running);
            (record.nodes, record.gpus) = (vec!["a".into(), "b".into()], allocated_in(tracked));
            Request { per_node, totals: tracked, ..Request::default() }.complete(&mut record);
            assert_eq!(record.gpus, [AllocatedGpus::new(Some("k80".into()), 2)]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn no_list_shows_more_in_use_than_there_is(lists in prop::array::uniform2("((gpu|shard|mps|x)(:(a|\\(null\\)|é))?:[0-9]{1,10}K?(\\([IDX:0-9/,-]*\\)?)?,?){0,5}")) {
            prop_assert!(node_gpus(&lists[0], &lists[1]).iter().all(|gpus| gpus.used <= gpus.total));
        }
    }
}
