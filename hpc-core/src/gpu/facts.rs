//! What is known about one kind of GPU, and whether that satisfies a request.

use super::catalogue::{Card, Name, leading_size, slice_memory};
use super::shortfall::Shortfall;
use crate::{ComputeCapability, GpuMode, GpuRequest, GpuVendor, Memory, Node, NodeGpus, SeenGpu};

/// How a GPU's memory is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum MemorySource {
    /// It is that of the card's smallest variant.
    #[default]
    Guessed,
    /// The site says so, in the scheduler's listing or a profile.
    Published,
    /// A job has seen it, on this node or on one like it.
    Measured,
}

/// What can be told about a kind of GPU from its name, its node's features and the catalogue.
///
/// ```
/// use hpc_core::{GpuFacts, GpuRequest, Memory, NodeGpus};
///
/// let facts = GpuFacts::of(&NodeGpus::new("NVIDIA L40S", 1).memory(Memory::mib(46_068)));
/// assert_eq!(facts.memory, Some(Memory::gib(48)));
/// assert_eq!(facts.shortfall(&GpuRequest::new(1).card("l4")).unwrap(), "it is another card");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GpuFacts {
    /// Its entry in the catalogue.
    pub card: Option<&'static Card>,
    /// Its maker.
    pub vendor: Option<GpuVendor>,
    /// The nominal memory that it is sure to have.
    pub memory: Option<Memory>,
    /// Its compute capability.
    pub capability: Option<ComputeCapability>,
    /// The MIG slice that it is.
    pub slice: Option<String>,
    /// Whether it may have more memory than that, because nothing says which variant it is.
    pub may_have_more: bool,
    /// How its memory is known.
    pub memory_source: MemorySource,
    label: String,
    words: Vec<String>,
}

/// The size in a feature such as `gpumem80g`, `GPU_MEM:80GB`, `hbm80g` or `a100_80gb`.
fn size_in(feature: &str, name: &Name) -> Option<Memory> {
    let lower = feature.to_ascii_lowercase();
    let is_of_gpus =
        name.card.is_some() || ["gpu", "vram", "hbm", "gmem", "cuda"].iter().any(|word| lower.contains(word));
    let glued = || {
        leading_size(
            &lower[lower
                .rfind(|c: char| c.is_ascii_digit())
                .map(|last| lower[..last].trim_end_matches(|c: char| c.is_ascii_digit()).len())?..],
        )
    };
    name.size
        .or_else(|| Some(glued()?.0))
        .filter(|_| is_of_gpus && name.slice.is_none() && !lower.contains("min"))
}

/// The size in a feature such as `80gb` or `gpu80`, which may as well be the host's memory or a rack's number.
fn possible_size_in(feature: &str) -> Option<Memory> {
    let lower = feature.to_ascii_lowercase();
    match ["gpumem", "gpu", "vram"].iter().find_map(|word| lower.strip_prefix(word)) {
        Some(rest) => Some(Memory::gib(rest.trim_start_matches(['_', '-', ':']).parse::<u16>().ok()?.into())),
        None => {
            let (size, rest) = leading_size(&lower)?;
            let is_usual_for_hosts = size >= Memory::gib(64) && size.as_mib().is_power_of_two();
            (rest.is_empty() && !is_usual_for_hosts).then_some(size)
        }
    }
}

/// A node feature that says something about GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Feature {
    pub(crate) text: String,
    name: Name,
    size: Option<Memory>,
    /// Whether the size counts only for a known card that comes in it.
    is_size_doubtful: bool,
}

impl Feature {
    pub(crate) fn read(text: &str) -> Option<Self> {
        let name = Name::read(text);
        let sure_size = size_in(text, &name);
        let size = sure_size.or_else(|| possible_size_in(text));
        // A feature `amd` is more often about the processor.
        (name.card.is_some() || size.is_some() || name.vendor == Some(GpuVendor::Nvidia)).then(|| Self {
            text: text.to_owned(),
            name,
            size,
            is_size_doubtful: sure_size.is_none(),
        })
    }

    pub(crate) fn names_a_card_or_size(&self) -> bool {
        self.name.card.is_some() || self.size.is_some()
    }
}

/// The label of a device that reports a little less, as all do.
fn nominal(reported: Memory, card: Option<&Card>) -> Memory {
    let is_label = |size: &&Memory| (size.as_mib() * 85 / 100..=size.as_mib()).contains(&reported.as_mib());
    let labelled = card.and_then(|card| card.sizes.iter().find(is_label)).copied();
    labelled.unwrap_or(Memory::gib(reported.as_mib().saturating_add(768) / 1024))
}

impl GpuFacts {
    /// The facts of GPUs by themselves.
    pub fn of(gpus: &NodeGpus) -> Self {
        Self::among(gpus, &[], &[])
    }

    /// The facts of a node's GPUs, an entry for each of its cards.
    pub fn of_node(node: &Node) -> Vec<Self> {
        Self::of_all(
            &node.gpus,
            &node.features.iter().filter_map(|feature| Feature::read(feature)).collect::<Vec<_>>(),
        )
    }

    pub(crate) fn of_all(all: &[NodeGpus], features: &[Feature]) -> Vec<Self> {
        let alone: Vec<Self> = all.iter().map(Self::of).collect();
        let others = |at: usize| {
            alone
                .iter()
                .enumerate()
                .filter(|(other, _)| *other != at)
                .map(|(_, facts)| facts)
                .collect::<Vec<_>>()
        };
        all.iter().enumerate().map(|(at, gpus)| Self::among(gpus, features, &others(at))).collect()
    }

    /// Features belong to nodes, so one counts for these GPUs only where it cannot be meant for the `others`.
    fn among(gpus: &NodeGpus, features: &[Feature], others: &[&Self]) -> Self {
        let label = gpus.card.clone().unwrap_or_default();
        if let Some(seen) = &gpus.seen {
            return Self::of_seen(seen).also_listed_as(label);
        }
        let mut name = Name::read(&label);
        let is_alone = others.iter().all(|other| other.slice.is_some() && name.slice.is_some());
        let mut named = features.iter().filter_map(|feature| feature.name.card);
        let only_one = named.next().filter(|first| is_alone && named.all(|card| card == *first));
        let card =
            name.card.or(only_one.filter(|card| name.vendor.is_none_or(|vendor| vendor == card.vendor)));
        let about_it =
            || features.iter().filter(|feature| feature.name.card.is_none() || feature.name.card == card);
        name.rest.extend(
            about_it()
                .filter(|feature| feature.name.card.is_some())
                .flat_map(|feature| feature.name.rest.clone()),
        );

        if others.is_empty() && name.slice.is_none() {
            name.slice = about_it().find_map(|feature| feature.name.slice.clone());
        }
        let smallest = card.and_then(|card| card.sizes.first()).copied();
        let comes_in = |card: Option<&Card>, size: &Memory| card.is_none_or(|card| card.sizes.contains(size));
        let is_its_own = |feature: &&Feature| {
            feature.size.is_some_and(|size| {
                let rivals = others.iter().filter(|other| {
                    feature.name.card.is_none() || other.card.is_none() || other.card == card
                });
                let is_plausible = match feature.is_size_doubtful {
                    true => card.is_some() && comes_in(card, &size),
                    false => comes_in(card, &size) || (others.is_empty() && Some(size) < smallest),
                };
                is_plausible
                    && rivals
                        .into_iter()
                        .all(|other| card.is_some() && other.slice.is_none() && !comes_in(other.card, &size))
            })
        };
        let by_feature = about_it().filter(is_its_own).filter_map(|feature| feature.size).min();
        // A GH200's name gives the memory of its host.
        let by_name = name.size.filter(|size| comes_in(card, size) || Some(*size) < smallest);
        let stated = name
            .slice
            .as_deref()
            .and_then(slice_memory)
            .or(gpus.memory.map(|reported| nominal(reported, card)))
            .or(by_name)
            .or(by_feature);
        let by_feature_alone =
            about_it().any(|feature| is_alone && feature.name.vendor == Some(GpuVendor::Nvidia));
        Self {
            card,
            vendor: gpus
                .vendor
                .or(card.map(|card| card.vendor))
                .or(name.vendor)
                .or(by_feature_alone.then_some(GpuVendor::Nvidia)),
            memory: stated.or(smallest.filter(|_| name.slice.is_none())),
            memory_source: if stated.is_some() { MemorySource::Published } else { MemorySource::Guessed },
            capability: card.and_then(|card| card.capability).or(gpus.capability),
            may_have_more: stated.is_none()
                && (name.slice.is_some() || card.is_none_or(|card| card.sizes.len() > 1)),
            slice: name.slice,
            label,
            words: name.rest,
        }
    }

    /// The facts of a GPU that a job has seen.
    pub(crate) fn of_seen(seen: &SeenGpu) -> Self {
        let name = format!("{} {}", seen.name, seen.slice.as_deref().unwrap_or_default());
        let facts = Self::of(&NodeGpus {
            memory: seen.memory,
            capability: seen.capability,
            ..NodeGpus::new(name, 1)
        });
        let is_measured = seen.memory.is_some() || seen.slice.is_some();
        Self {
            memory_source: if is_measured { MemorySource::Measured } else { facts.memory_source },
            ..facts
        }
    }

    /// Keeps the site's name as a way to ask for these GPUs, unless it names another card.
    fn also_listed_as(mut self, label: String) -> Self {
        let name = Name::read(&label);
        if name.card.zip(self.card).is_none_or(|(listed, real)| real.stands_in_for(listed)) {
            self.card = self.card.or(name.card);
            self.capability = self.capability.or(name.card.and_then(|card| card.capability));
            self.words.extend(name.rest);
            self.label = label;
        }
        self
    }

    /// Whether a job on such a GPU could tell more of it.
    pub(crate) fn has_gaps(&self) -> bool {
        let is_vague_slice = self.slice.as_ref().is_some_and(|slice| !slice.contains('.'));
        self.memory_source != MemorySource::Measured
            && (self.may_have_more || is_vague_slice || (self.card.is_none() && self.slice.is_none()))
    }

    pub(crate) fn sliced(self, slice: &str) -> Self {
        Self { memory: slice_memory(slice), slice: Some(slice.to_owned()), may_have_more: false, ..self }
    }

    pub(crate) fn also_called(self, label: Option<&str>) -> Self {
        Self { label: label.map_or(self.label, Into::into), ..self }
    }

    /// The same GPUs, known to be this card too.
    pub(crate) fn corrected(mut self, by: &Self) -> Self {
        if self.memory_source == MemorySource::Measured {
            return self;
        }
        self.card = by.card.or(self.card);
        self.vendor = by.vendor.or(self.vendor);
        self.capability = by.capability.or(self.capability);
        self.words.extend(by.words.iter().cloned());
        if !by.may_have_more || self.memory.is_none() {
            (self.memory, self.may_have_more) = (by.memory, by.may_have_more);
            self.memory_source = by.memory_source;
        }
        self
    }

    /// Why one of these GPUs is not sure to satisfy a request, or `None` if it is. The count is not looked at.
    pub fn shortfall(&self, request: &GpuRequest) -> Option<&'static str> {
        Wish::new(request).shortfall(self).map(Into::into)
    }
}

/// A request with its cards' names read.
pub(crate) struct Wish<'a> {
    pub(crate) request: &'a GpuRequest,
    pub(super) cards: Vec<Name>,
}

impl<'a> Wish<'a> {
    pub(crate) fn new(request: &'a GpuRequest) -> Self {
        Self { request, cards: request.cards.iter().map(|card| Name::read(card)).collect() }
    }

    /// The slice that is asked for, by its own field or as a card.
    pub(crate) fn slice(&self) -> Option<String> {
        self.request
            .mig
            .as_ref()
            .map(|slice| slice.to_ascii_lowercase())
            .or_else(|| self.cards.iter().find_map(|name| name.slice.clone()))
    }

    fn is_card(&self, facts: &GpuFacts) -> bool {
        self.place_of(facts).is_some()
    }

    /// Which of the request's cards these GPUs are, or 0 if it names none.
    pub(crate) fn place_of(&self, facts: &GpuFacts) -> Option<usize> {
        let slice = self.request.mig.as_ref().map(|slice| slice.to_ascii_lowercase());
        let has = |word: &String| {
            facts.words.iter().any(|own| own == word || (facts.card.is_some() && own.starts_with(word)))
        };
        let matches = |(text, name): (&String, &Name)| {
            let is_described = name.card.is_none_or(|card| facts.card == Some(card))
                && name.vendor.is_none_or(|vendor| facts.vendor == Some(vendor))
                && name.size.is_none_or(|size| facts.memory >= Some(size) || facts.slice.is_some())
                && name.rest.iter().all(has)
                && *name != Name::default();
            let is_label = text.eq_ignore_ascii_case(&facts.label);
            // A name that only hints at a slice still asks for it once a job has seen which it is.
            let is_that_slice = is_label && slice.is_none() && name.slice.is_some() && facts.slice.is_some();
            is_that_slice
                || ((is_label || is_described)
                    && slice.as_ref().or(name.slice.as_ref()) == facts.slice.as_ref())
        };
        if self.cards.is_empty() {
            (slice == facts.slice).then_some(0)
        } else {
            self.request.cards.iter().zip(&self.cards).position(matches)
        }
    }

    pub(crate) fn shortfall(&self, facts: &GpuFacts) -> Option<Shortfall> {
        let request = self.request;
        let needs_nvidia = matches!(request.mode, GpuMode::Mps | GpuMode::ExclusiveProcess);
        let reasons = [
            (facts.slice.is_some() && self.slice().is_none(), Shortfall::IsSlice),
            (
                !self.is_card(facts),
                if self.cards.is_empty() { Shortfall::OtherSlice } else { Shortfall::OtherCard },
            ),
            (request.vendor.is_some() && facts.vendor.is_none(), Shortfall::UnknownVendor),
            (request.vendor.is_some() && facts.vendor != request.vendor, Shortfall::OtherVendor),
            (needs_nvidia && facts.vendor.is_some_and(|vendor| vendor != GpuVendor::Nvidia), Shortfall::Mode),
            (facts.memory < request.memory && facts.may_have_more, Shortfall::UnknownMemory),
            (facts.memory < request.memory, Shortfall::Memory),
            (facts.capability < request.capability, Shortfall::Capability),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }
}
