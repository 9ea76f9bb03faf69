//! Putting a request so that every GPU the scheduler could pick satisfies it.

use std::collections::BTreeSet;

use super::{
    catalogue::{least_usable, slice_memory},
    facts::{GpuFacts, Wish},
    shortfall::Shortfall,
    survey::{Availability, Class, Inventory, Kind, offer},
};
use crate::{
    Error, ErrorKind, Feature, GpuMode, GpuPlan, GpuUnit, GpuVendor, JobSpec, Memory, OptionRole, Result,
    Rules, Shares,
};

/// More features than this in an OR read worse than a list of nodes.
const MOST_FEATURES: usize = 6;

pub(super) struct Choice {
    pub(super) plan: GpuPlan,
    pub(super) any_feature: Vec<String>,
    pub(super) excluded: Vec<String>,
    pub(super) notes: Vec<String>,
    /// The type to name, where none is named and the site turns out to demand one.
    pub(super) fallback_card: Option<String>,
    /// The queues in which it is most likely to run.
    pub(super) queues: Vec<String>,
    pub(super) availability: Availability,
}

pub(super) struct Chooser<'a> {
    pub(super) spec: &'a JobSpec,
    pub(super) wish: Wish<'a>,
    pub(super) plan: GpuPlan,
    pub(super) rules: &'a Rules,
    pub(super) inventory: &'a Inventory,
}

/// One way to ask.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ask<'a> {
    card: Option<&'a str>,
    /// How many shards or MPS shares. 0 for whole devices.
    shares: u32,
    /// A scheduler that selects by vendor gives AMD cards only when they are asked for, and then no others.
    is_amd: bool,
    /// A job gets one maker's cards: this one's, or else NVIDIA's.
    other_vendor: Option<GpuVendor>,
    /// The one card that all the job's nodes must have.
    model: Option<(Option<&'a str>, Option<Memory>)>,
}

struct Outcome<'a> {
    ask: Ask<'a>,
    /// Classes on which the scheduler can only pick right, with how many it can pick from.
    right: Vec<(&'a Class, u32)>,
    wrong: Vec<&'a Class>,
}

impl<'a> Chooser<'a> {
    fn shares(&self, kind: &Kind) -> Option<Shares> {
        if self.plan.unit == GpuUnit::Shard { kind.gpus.shards } else { kind.gpus.mps }
    }

    /// The shares that the job needs of one such GPU, and how many that has.
    fn shares_needed(&self, kind: &Kind) -> Option<(u32, u32)> {
        let each = self.shares(kind)?.total / kind.gpus.total.max(1);
        let needed = match self.wish.request.memory {
            Some(memory) => u32::try_from(
                (u128::from(memory.as_bytes()) * u128::from(each))
                    .div_ceil(kind.facts.memory?.as_bytes().max(1).into()),
            )
            .ok()?,
            None if self.plan.unit == GpuUnit::Shard => 1,
            None => each,
        };
        (1..=each).contains(&needed).then_some((needed, each))
    }

    fn shortfall(&self, kind: &Kind) -> Option<Shortfall> {
        match self.wish.slice() {
            Some(slice) if self.rules.gpus.cuts_mig => match can_be_cut(&kind.facts, &slice) {
                true => self.wish.shortfall(&kind.facts.clone().sliced(&slice)),
                false => Some(Shortfall::CannotBeCut),
            },
            _ => self.wish.shortfall(&kind.facts).or_else(|| match self.plan.unit {
                GpuUnit::Shard if self.shares_needed(kind).is_none() => Some(Shortfall::NoShards),
                GpuUnit::MpsShare if self.shares_needed(kind).is_none() => Some(Shortfall::NoMps),
                _ => None,
            }),
        }
    }

    fn is_right(&self, kind: &Kind, ask: Ask<'_>) -> bool {
        self.shortfall(kind).is_none()
            && kind.other_vendor() == ask.other_vendor
            && ask.model.is_none_or(|model| model == kind.model())
            && (ask.shares == 0
                || self
                    .shares_needed(kind)
                    .is_some_and(|(needed, each)| (needed..=each).contains(&ask.shares)))
    }

    fn can_be_picked(&self, kind: &Kind, ask: Ask<'_>) -> bool {
        let at_most = kind.gpus.memory.or(kind.facts.memory.filter(|_| !kind.facts.may_have_more));
        let is_too_small = at_most.is_some_and(|memory| Some(memory) < self.plan.memory);
        (ask.card.is_none() || ask.card == kind.gpus.card.as_deref())
            && (ask.shares == 0 || self.shares(kind).is_some())
            && (!self.rules.gpus.selects_vendor || kind.is_amd() == ask.is_amd)
            && !is_too_small
    }

    fn outcome(&self, scope: &[&'a Class], ask: Ask<'a>) -> Outcome<'a> {
        let mut outcome = Outcome { ask, right: Vec::new(), wrong: Vec::new() };
        for class in scope {
            let pickable = || class.kinds.iter().filter(|kind| self.can_be_picked(kind, ask));
            match pickable().map(|kind| kind.gpus.total).fold(0, u32::saturating_add) {
                0 => {}
                devices if pickable().all(|kind| self.is_right(kind, ask)) => {
                    outcome.right.push((class, devices))
                }
                _ => outcome.wrong.push(class),
            }
        }
        outcome
    }

    /// The kinds of GPU that the job could be given.
    fn picked(&self, outcome: &Outcome<'a>) -> impl Iterator<Item = &'a Kind> {
        outcome
            .right
            .iter()
            .flat_map(|(class, _)| &class.kinds)
            .filter(|kind| self.can_be_picked(kind, outcome.ask))
    }

    fn may_span_nodes(&self) -> bool {
        self.spec.layout().nodes != Some(1)
    }

    fn is_one_model(&self, outcome: &Outcome<'a>) -> bool {
        BTreeSet::from_iter(self.picked(outcome).map(Kind::model)).len() == 1
    }

    /// Whether the job could have started as the cluster was surveyed.
    fn is_free(&self, outcome: &Outcome<'a>) -> bool {
        let free = self
            .picked(outcome)
            .flat_map(|kind| &kind.free)
            .filter(|free| **free >= self.plan.least_per_node());
        free.map(|free| u64::from(*free)).sum::<u64>() >= self.plan.in_all(self.spec.layout())
    }

    /// How many GPUs the job could be given on the classes that pass a test, or 0 if it does not fit there.
    fn capacity(&self, outcome: &Outcome<'_>, is_allowed: impl Fn(&Class) -> bool) -> u64 {
        let layout = self.spec.layout();
        let allowed: Vec<_> = outcome.right.iter().filter(|(class, _)| is_allowed(class)).collect();
        let all_nodes = allowed.iter().map(|(class, _)| class.nodes).sum::<u32>();
        // Where the scheduler may spread the job, as widely as it can.
        let nodes = layout.nodes.unwrap_or(layout.tasks.min(all_nodes)).max(1);
        let needed = if layout.nodes == Some(1) {
            self.plan.per_node(layout.tasks, 1)
        } else {
            self.plan.least_per_node()
        };
        let fitting = || {
            allowed.iter().filter(|(class, devices)| {
                *devices >= needed && (class.has_room(self.spec, nodes) || layout.nodes != Some(1))
            })
        };
        let devices: u64 =
            fitting().map(|(class, devices)| u64::from(class.nodes) * u64::from(*devices)).sum();
        let has_enough = fitting().map(|(class, _)| class.nodes).sum::<u32>() >= layout.nodes.unwrap_or(1)
            && devices >= self.plan.in_all(layout);
        if has_enough || (outcome.ask.shares > 0 && devices > 0) { devices } else { 0 }
    }

    /// The best availability at which the job fits, in one queue or in any, and how many GPUs it could be given at that.
    fn best_capacity(&self, outcome: &Outcome<'_>, queue: Option<&str>) -> (Availability, u64) {
        let at = |least: Availability| {
            let is_allowed = |class: &Class| {
                queue.is_none_or(|queue| class.is_in(queue))
                    && class.may_have_features(self.spec)
                    && self.inventory.availability(class, queue, self.spec) >= least
            };
            Some((least, self.capacity(outcome, is_allowed))).filter(|(_, gpus)| *gpus > 0)
        };
        Availability::BEST_FIRST.into_iter().find_map(at).unwrap_or((Availability::Closed, 0))
    }

    fn fits_in(&self, outcome: &Outcome<'_>, queue: &str, least: Availability) -> bool {
        matches!(self.best_capacity(outcome, Some(queue)), (availability, 1..) if availability >= least)
    }

    /// With `insists` off, a request that is too large is put as well as it can be, and left to the scheduler.
    pub(super) fn choose(mut self, insists: bool) -> Result<Choice> {
        let scope = self.inventory.scope(self.spec.queue.as_deref());
        let right: Vec<&Kind> = scope
            .iter()
            .flat_map(|class| &class.kinds)
            .filter(|kind| self.shortfall(kind).is_none())
            .collect();
        if self.wish.request.mode != GpuMode::Shared {
            // The reservation must not rule out a card that would do.
            let least = right.iter().filter_map(|kind| kind.gpus.memory).min();
            self.plan.memory = self.plan.memory.map(|memory| least.map_or(memory, |least| memory.min(least)));
        }
        let asks = right.iter().flat_map(|kind| {
            let shares = self
                .shares_needed(kind)
                .filter(|_| self.plan.unit != GpuUnit::Device)
                .map_or(0, |(needed, _)| needed);
            let name = if self.rules.gpus.selects_card { kind.gpus.card.as_deref() } else { None };
            let model = self.may_span_nodes().then(|| kind.model());
            [(None, None), (name, None), (None, model), (name, model)].map(|(card, model)| Ask {
                card,
                shares,
                is_amd: self.rules.gpus.selects_vendor && kind.is_amd(),
                other_vendor: kind.other_vendor(),
                model,
            })
        });
        let mut outcomes: Vec<_> =
            asks.collect::<BTreeSet<_>>().into_iter().map(|ask| self.outcome(&scope, ask)).collect();
        let hosts = |classes: &[&Class]| classes.iter().map(|class| class.nodes).sum::<u32>();
        let most_excluded =
            if self.rules.supports(Feature::ExcludedNodes) { self.rules.gpus.max_excluded_nodes } else { 0 };
        outcomes.retain(|outcome| {
            !outcome.right.is_empty()
                && (hosts(&outcome.wrong) <= most_excluded || self.features_for(outcome).is_some())
        });
        if outcomes.is_empty() && !right.is_empty() {
            let cause =
                format!("{} cannot be told to give {} and no other", self.rules.family, self.wish.request);
            let hint =
                format!("it could pick any of {}; ask for what all have, or name a queue", offer(&scope));
            return Err(Error::unsupported("gpus", cause).with_hint(hint));
        }

        let default = self.inventory.default_queue().filter(|_| self.spec.queue.is_none());
        let prefers_a_type = self.plan.unit == GpuUnit::Device && !self.wish.request.is_for_any_gpu();
        let merit = |outcome: &Outcome<'a>| {
            let (availability, likely) = self.best_capacity(outcome, None);
            let by_default = default.is_some_and(|queue| self.fits_in(outcome, queue, availability));
            let possible = self.capacity(outcome, |_| true);
            let simplest = (
                outcome.ask.card.is_some() == prefers_a_type,
                std::cmp::Reverse((outcome.ask.shares, outcome.wrong.len())),
            );
            (
                (availability, by_default),
                likely > 0,
                possible > 0,
                outcome.ask.other_vendor.is_none() || !self.wish.request.cards.is_empty(),
                !self.may_span_nodes() || self.is_one_model(outcome),
                self.is_free(outcome) && !self.wish.request.is_for_any_gpu(),
                std::cmp::Reverse(
                    self.picked(outcome).filter_map(|kind| self.wish.place_of(&kind.facts)).min(),
                ),
                likely,
                possible,
                simplest,
            )
        };
        match outcomes.into_iter().map(|outcome| (merit(&outcome), outcome)).max_by_key(|(merit, _)| *merit) {
            Some(((_, _, fits, ..), outcome)) if fits || !insists => Ok(self.choice(&outcome, &right)),
            _ => Err(self.refusal(&scope, &right)),
        }
    }

    /// Node features that keep the job off the wrong nodes, if there are such and the job can have them.
    fn features_for(&self, outcome: &Outcome<'_>) -> Option<Vec<String>> {
        let can_have_features = self.rules.supports(Feature::NodeFeatures)
            && !self.rules.has_option(self.spec, OptionRole::ReplacesFeatures);
        if can_have_features && !self.wish.request.is_for_any_gpu() { cover(outcome) } else { None }
    }

    fn choice(&self, outcome: &Outcome<'a>, right: &[&Kind]) -> Choice {
        let (ask, mut plan) = (outcome.ask, self.plan.clone());
        plan.card = ask.card.map(Into::into);
        plan.count = if ask.shares > 0 { ask.shares } else { plan.count };
        plan.vendor = if ask.is_amd { Some(GpuVendor::Amd) } else { plan.vendor };
        // Features also keep the job off a weaker node that is added while it waits.
        let is_open_ended = ask.card.is_none() && self.rules.gpus.guards_by_features;
        let any_feature =
            if is_open_ended || !outcome.wrong.is_empty() { self.features_for(outcome) } else { None };
        let excluded =
            outcome.wrong.iter().filter(|_| any_feature.is_none()).map(|class| class.hosts.clone()).collect();

        let chosen: BTreeSet<String> = self.picked(outcome).map(Kind::title).collect();
        let others: BTreeSet<String> =
            right.iter().map(|kind| kind.title()).filter(|title| !chosen.contains(title)).collect();
        let list = |titles: &BTreeSet<String>, word| titles.iter().cloned().collect::<Vec<_>>().join(word);
        let note = match (ask.shares, others.is_empty()) {
            (0, true)
                if self.wish.request.is_for_any_gpu()
                    || self.wish.request.cards.iter().map(String::as_str).eq(ask.card) =>
            {
                None
            }
            (0, true) => Some(format!("the GPU will be {}", list(&chosen, " or "))),
            (0, false) => Some(format!(
                "the GPU will be {}; {} would do too, but cannot be asked for with it",
                list(&chosen, " or "),
                list(&others, " and ")
            )),
            (shares, _) => {
                Some(format!("the job gets {shares} of the shares of one {}", list(&chosen, " or ")))
            }
        };
        let mut notes = Vec::from_iter(note);
        let passes_over_a_vendor = right.iter().any(|kind| kind.other_vendor() != ask.other_vendor);
        if passes_over_a_vendor && ask.other_vendor.is_none() && self.wish.request.cards.is_empty() {
            notes = vec!["it gets NVIDIA cards; for another maker's, set `gpus.vendor`".into()];
        }
        if self.may_span_nodes() && !self.is_one_model(outcome) {
            notes.push(
                "its nodes may have different cards, since no one card can be had on enough of them".into(),
            );
        }
        if self.wish.slice().is_some() && self.plan.least_per_node() > 1 {
            notes.push("MIG slices cannot work together as whole GPUs do, and before driver 570 a process sees only one".into());
        }
        let is_enough =
            |kind: &&Kind| kind.gpus.card.is_some() && kind.gpus.total >= self.plan.least_per_node();
        let fallback = self
            .picked(outcome)
            .filter(is_enough)
            .max_by_key(|kind| (kind.free.iter().sum::<u32>(), kind.free.len()));

        let names: BTreeSet<&String> = outcome.right.iter().flat_map(|(class, _)| &class.queues).collect();
        let best_in = |queue: &&String| self.best_capacity(outcome, Some(queue)).0;
        let availability = names.iter().map(best_in).max().unwrap_or(Availability::Open);
        let queues = names.into_iter().filter(|queue| self.fits_in(outcome, queue, availability));
        Choice {
            plan,
            any_feature: any_feature.unwrap_or_default(),
            excluded,
            notes,
            fallback_card: fallback.and_then(|kind| kind.gpus.card.clone()).filter(|_| ask.card.is_none()),
            queues: queues.cloned().collect(),
            availability,
        }
    }

    fn refusal(&self, scope: &[&Class], right: &[&Kind]) -> Error {
        let request = self.wish.request;
        let place = self
            .spec
            .queue
            .as_ref()
            .map_or_else(|| "the cluster".to_owned(), |queue| format!("queue {queue:?}"));
        let kinds = || scope.iter().flat_map(|class| &class.kinds);
        // The kind that got furthest says most about what is lacking.
        let near = kinds()
            .filter_map(|kind| Some((kind, self.shortfall(kind)?)))
            .filter(|(_, why)| why.is_near_miss())
            .max_by_key(|(kind, why)| (*why == Shortfall::UnknownMemory, kind.facts.memory));
        let (field, cause) = match (right.first(), near) {
            _ if kinds().next().is_none() => ("gpus", format!("{place} has no GPUs")),
            (Some(_), _) if self.spec.layout().nodes == Some(1) => {
                let rest = if super::preflight::is_worth_checking(self.spec) {
                    " together with the CPUs and memory"
                } else {
                    ""
                };
                ("gpus.count", format!("no node of {place} has {request}{rest}"))
            }
            (Some(_), _) => ("gpus.count", format!("{place} has too few nodes for {request}")),
            (None, Some((kind, why))) => {
                ("gpus", format!("{place} cannot give {request}; there is {}, but {why}", kind.title()))
            }
            (None, None) => (
                if request.cards.is_empty() { "gpus" } else { "gpus.card" },
                format!("{place} cannot give {request}"),
            ),
        };
        let mut hints = Vec::from_iter(
            kinds().next().map(|_| format!("the most of each card on a node: {}", offer(scope))),
        );
        let has_it = |class: &&Class| class.kinds.iter().any(|kind| self.shortfall(kind).is_none());
        let elsewhere: BTreeSet<&str> = self
            .inventory
            .classes
            .iter()
            .filter(has_it)
            .flat_map(|class| &class.queues)
            .map(String::as_str)
            .collect();
        if right.is_empty() && !elsewhere.is_empty() {
            hints.push(format!("such GPUs are in queue {}", Vec::from_iter(elsewhere).join(", ")));
        } else if right.is_empty() && kinds().any(|kind| kind.facts.has_gaps()) {
            hints.push("`hpc gpus --probe` finds out what the cards are, or a site profile can say".into());
        }
        let hint = if hints.is_empty() {
            "`hpc doctor` checks the GPU configuration".into()
        } else {
            hints.join("; ")
        };
        Error::new(ErrorKind::Unsatisfiable, cause).with_field(field).with_hint(hint)
    }
}

/// A few features, one of which is on every right node and none on a wrong one.
fn cover(outcome: &Outcome<'_>) -> Option<Vec<String>> {
    let is_safe = |feature: &&String| outcome.wrong.iter().all(|class| !class.gpu_features.contains(feature));
    let mut open: Vec<&Class> = outcome.right.iter().map(|(class, _)| *class).collect();
    let mut chosen = Vec::new();
    while let Some(first) = open.first() {
        let reach =
            |feature: &&String| open.iter().filter(|class| class.gpu_features.contains(feature)).count();
        let best = first
            .gpu_features
            .iter()
            .filter(is_safe)
            .rev()
            .max_by_key(reach)
            .filter(|_| chosen.len() < MOST_FEATURES)?
            .clone();
        open.retain(|class| !class.gpu_features.contains(&best));
        chosen.push(best);
    }
    Some(chosen)
}

/// A card has eight parts of memory, and a slice of 1, 2, 3, 4 or 7 takes 1, 2, 4, 4 or 8 of them.
fn can_be_cut(facts: &GpuFacts, slice: &str) -> bool {
    let parts = slice
        .split('.')
        .find_map(|part| part.strip_suffix('g')?.parse::<u64>().ok())
        .and_then(u64::checked_next_power_of_two);
    let gives = facts
        .memory
        .zip(parts)
        .map(|(memory, parts)| Memory::gib((memory.as_mib() / 1024).saturating_mul(parts).div_ceil(8)));
    facts.card.is_some_and(|card| card.has_mig()) && gives >= slice_memory(slice)
}

/// What a scheduler that selects by memory is told to find free on each device, so that it passes over smaller ones.
pub(super) fn memory_to_reserve(wish: &Wish<'_>) -> Option<Memory> {
    match (wish.request.mode, wish.slice()) {
        (GpuMode::Shared, _) => wish.request.memory,
        (_, Some(slice)) => slice_memory(&slice).map(|memory| Memory::mib(memory.as_mib() * 85 / 100)),
        (_, None) => wish.request.memory.map(least_usable),
    }
}
