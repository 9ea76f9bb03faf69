//! What is known about one kind of GPU, and whether that satisfies a request.

use super::catalogue::{Card, Name, leading_size, slice_memory};
use super::shortfall::Shortfall;
use crate::{ComputeCapability, GpuMode, GpuRequest, GpuVendor, Memory, Node, NodeGpus};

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
    label: String,
    words: Vec<String>,
}

/// The size in a feature such as `gpumem80g`, `GPU_MEM:80GB`, `hbm80g` or `a100_80gb`.
fn size_in(feature: &str, name: &Name) -> Option<Memory> {
    let lower = feature.to_ascii_lowercase();
    let is_of_gpus =
        name.card.is_some() || ["gpu", "vram", "hbm", "gmem"].iter().any(|word| lower.contains(word));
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

/// A node feature that says something about GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Feature {
    pub(crate) text: String,
    name: Name,
    size: Option<Memory>,
}

impl Feature {
    pub(crate) fn read(text: &str) -> Option<Self> {
        let name = Name::read(text);
        let size = size_in(text, &name);
        // A feature `amd` is more often about the processor.
        (name.card.is_some() || size.is_some() || name.vendor == Some(GpuVendor::Nvidia)).then(|| Self {
            text: text.to_owned(),
            name,
            size,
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

        let comes_in = |card: Option<&Card>, size: &Memory| card.is_none_or(|card| card.sizes.contains(size));
        let is_its_own = |feature: &&Feature| {
            feature.size.is_some_and(|size| {
                let rivals = others.iter().filter(|other| {
                    feature.name.card.is_none() || other.card.is_none() || other.card == card
                });
                comes_in(card, &size)
                    && rivals
                        .into_iter()
                        .all(|other| card.is_some() && other.slice.is_none() && !comes_in(other.card, &size))
            })
        };
        let by_feature = about_it().filter(is_its_own).filter_map(|feature| feature.size).min();
        let smallest = card.and_then(|card| card.sizes.first()).copied();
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
            memory: stated.or(smallest),
            capability: card.and_then(|card| card.capability).or(gpus.capability),
            slice: name.slice,
            may_have_more: stated.is_none() && card.is_none_or(|card| card.sizes.len() > 1),
            label,
            words: name.rest,
        }
    }

    pub(crate) fn sliced(self, slice: &str) -> Self {
        Self { memory: slice_memory(slice), slice: Some(slice.to_owned()), may_have_more: false, ..self }
    }

    pub(crate) fn also_called(self, label: Option<&str>) -> Self {
        Self { label: label.map_or(self.label, Into::into), ..self }
    }

    /// The same GPUs, known to be this card too.
    pub(crate) fn corrected(mut self, by: &Self) -> Self {
        self.card = by.card.or(self.card);
        self.vendor = by.vendor.or(self.vendor);
        self.capability = by.capability.or(self.capability);
        self.words.extend(by.words.iter().cloned());
        if !by.may_have_more || self.memory.is_none() {
            (self.memory, self.may_have_more) = (by.memory, by.may_have_more);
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
    cards: Vec<Name>,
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
            (text.eq_ignore_ascii_case(&facts.label) || is_described)
                && slice.as_ref().or(name.slice.as_ref()) == facts.slice.as_ref()
        };
        if self.cards.is_empty() {
            slice == facts.slice
        } else {
            self.request.cards.iter().zip(&self.cards).any(matches)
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
            (needs_nvidia && facts.vendor == Some(GpuVendor::Amd), Shortfall::Mode),
            (facts.memory < request.memory && facts.may_have_more, Shortfall::UnknownMemory),
            (facts.memory < request.memory, Shortfall::Memory),
            (facts.capability < request.capability, Shortfall::Capability),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }
}
