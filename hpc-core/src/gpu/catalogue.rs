//! The cards that are known by name, and reading a name as any site spells it.

use std::sync::LazyLock;

use crate::{ComputeCapability, GpuVendor, Memory};

/// A model of GPU in the built-in catalogue.
///
/// ```
/// use hpc_core::Card;
///
/// assert_eq!(Card::named("NVIDIAH10080GBHBM3").map(|card| card.name), Some("h100"));
/// assert_eq!(Card::named("a1000"), None);
/// ```
#[derive(Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Card {
    /// Its short name, in lower case.
    pub name: &'static str,
    /// Its maker.
    pub vendor: GpuVendor,
    /// The nominal memory of one device, in each variant, from the smallest up.
    pub sizes: Vec<Memory>,
    /// Its CUDA compute capability.
    pub capability: Option<ComputeCapability>,
    extras: Vec<&'static str>,
}

static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    let card = |line: &'static str| {
        let mut words = line.split_whitespace();
        let (name, vendor, sizes, capability) =
            (words.next()?, words.next()?.parse().ok()?, words.next()?, words.next()?);
        let sizes = sizes.split(',').map(|gib| gib.parse().ok().map(Memory::gib)).collect::<Option<_>>()?;
        Some(Card { name, vendor, sizes, capability: capability.parse().ok(), extras: words.collect() })
    };
    include_str!("cards.txt").lines().filter(|line| !line.starts_with('#')).filter_map(card).collect()
});

impl Card {
    /// The card in a name, such as `Tesla V100-SXM2-32GB`. Whole words match, in any letter case, and a site's own
    /// letters may follow a model's number, as in `a100fat`.
    pub fn named(name: &str) -> Option<&'static Self> {
        Name::read(name).card
    }

    /// The AMD card with this PCI device id.
    pub fn with_pci_id(id: u16) -> Option<&'static Self> {
        CARDS.iter().find(|card| card.pci_ids().any(|own| own == id))
    }

    pub(super) fn pci_ids(&self) -> impl Iterator<Item = u16> {
        self.extras.iter().filter_map(|extra| u16::from_str_radix(extra.strip_prefix("pci:")?, 16).ok())
    }

    /// A scheduler's own name for it, where the catalogue has one.
    ///
    /// ```
    /// assert_eq!(hpc_core::Card::named("t4").unwrap().alias("lsf"), Some("TeslaT4"));
    /// ```
    pub fn alias(&self, scheduler: &str) -> Option<&'static str> {
        self.extras.iter().find_map(|extra| extra.strip_prefix(scheduler)?.strip_prefix(':'))
    }

    pub(crate) fn has_mig(&self) -> bool {
        self.extras.contains(&"mig")
    }

    pub(super) fn all() -> &'static [Self] {
        &CARDS
    }

    /// Whether it is that card, or a better variant that sites list under that card's name, as V100S under `v100`.
    pub(super) fn stands_in_for(&self, other: &Self) -> bool {
        let is_variant = |name: &str| {
            name.strip_prefix(other.name).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        is_variant(self.name)
            || is_variant(&self.name.replace("pro", ""))
            || [("gh200", "h100"), ("gb200", "b200"), ("gb300", "b300")].contains(&(self.name, other.name))
    }

    /// What a number in its name says of its memory, in GiB. A name may round up, as `h100-96` does.
    fn size_named(&self, gib: u64) -> Option<Memory> {
        let own = self
            .sizes
            .iter()
            .copied()
            .rfind(|size| (gib.saturating_sub(2)..=gib).contains(&(size.as_mib() / 1024)));
        // Small numbers count GPUs or generations.
        let is_less = self.sizes.first().is_some_and(|least| gib >= 10 && gib < least.as_mib() / 1024);
        own.or((is_less || self.has_slice_of(Memory::gib(gib.min(1 << 20)))).then(|| Memory::gib(gib)))
    }

    /// Whether MIG gives a half, a quarter or an eighth of about this size, and no whole card has it.
    fn has_slice_of(&self, size: Memory) -> bool {
        let is_part = |whole: &Memory| {
            [2, 4, 8].iter().any(|parts| (whole.as_mib() / parts).abs_diff(size.as_mib()) <= 600)
        };
        // An 8 is more often the number of GPUs.
        self.has_mig()
            && size >= Memory::gib(5)
            && size != Memory::gib(8)
            && !self.sizes.contains(&size)
            && self.sizes.iter().any(is_part)
    }

    pub(super) fn spellings(&self) -> impl Iterator<Item = &'static str> {
        self.extras.iter().filter_map(|extra| extra.strip_prefix('=')).chain([self.name])
    }

    fn size_implied_by(&self, words: &[String]) -> Option<Memory> {
        let implied = |extra: &&str| {
            extra.split_once(':').filter(|(word, _)| words.iter().any(|own| own == word))?.1.parse().ok()
        };
        self.extras.iter().find_map(implied).map(Memory::gib)
    }
}

/// The usable memory that sets devices of at least this nominal size apart from all smaller ones.
pub(crate) fn least_usable(nominal: Memory) -> Memory {
    let sizes = || CARDS.iter().flat_map(|card| &card.sizes).copied();
    let Some(smallest_enough) = sizes().filter(|size| *size >= nominal).min() else { return nominal };
    let just_too_small = sizes().filter(|size| *size < nominal).max().unwrap_or_default();
    Memory::mib((smallest_enough.as_mib() * 92 / 100).max(just_too_small.as_mib() + 1))
}

/// The reported memory below which a device is sure to be smaller than this nominal size.
pub(super) fn least_reported(nominal: Memory) -> Memory {
    let smaller = CARDS.iter().flat_map(|card| &card.sizes).filter(|size| **size < nominal).max();
    let percent = |share: u64| nominal.as_mib() / 100 * share;
    let least = smaller.map_or(0, |size| size.as_mib() + 1).max(percent(85));
    // A card may report less than the next smaller one's label, as a B300 of 288 GB does.
    let is_a_label = CARDS.iter().any(|card| card.sizes.contains(&nominal));
    Memory::mib(if is_a_label { least.min(percent(93)) } else { least })
}

/// What a card's name says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) card: Option<&'static Card>,
    pub(crate) vendor: Option<GpuVendor>,
    pub(crate) size: Option<Memory>,
    /// The MIG slice, such as `1g.10gb`. Where the name only hints at one, its size, such as `47gb`, or else `mig`.
    pub(crate) slice: Option<String>,
    /// The other words, such as `sxm4`.
    pub(crate) rest: Vec<String>,
}

const BRANDS: [(&str, GpuVendor); 7] = [
    ("nvidia", GpuVendor::Nvidia),
    ("tesla", GpuVendor::Nvidia),
    ("geforce", GpuVendor::Nvidia),
    ("quadro", GpuVendor::Nvidia),
    ("amd", GpuVendor::Amd),
    ("radeon", GpuVendor::Amd),
    ("instinct", GpuVendor::Amd),
];

/// What may follow a card's name with no space, as in LSF's models.
const ENDINGS: [&str; 6] = ["pcie", "sxm", "nvl", "hbm", "generation", "blackwell"];

/// A size at the start of a word, such as `80gb`, and what follows it.
pub(crate) fn leading_size(word: &str) -> Option<(Memory, &str)> {
    let (number, rest) = word.split_at(word.find(|c: char| !c.is_ascii_digit())?);
    let number = number.parse().ok()?;
    let in_gib = ["gib", "gb", "g"]
        .iter()
        .find_map(|unit| rest.strip_prefix(unit))
        .map(|rest| (Memory::gib(number), rest));
    in_gib.or_else(|| Some((Memory::mib(number), rest.strip_prefix("mib")?)))
}

/// Takes a slice such as `3g.40gb`, `1c.3g.40gb` or `3g_40gb` out of a text, and gives it as NVIDIA spells it.
fn take_slice(text: &mut String) -> Option<String> {
    let ends_in_digit = |text: &str| text.ends_with(|c: char| c.is_ascii_digit());
    let (range, slice) = text.match_indices('g').find_map(|(at, _)| {
        let start = at.checked_sub(1).filter(|_| ends_in_digit(&text[..at]))?;
        let (before, after) = (&text[..start], &text[at + 1..]);
        // Without the dot, `a100_80g_80gb` would have one.
        let size = after
            .strip_prefix('.')
            .or((!ends_in_digit(before)).then(|| after.trim_start_matches(['_', '-'])))?;
        let (_, rest) = leading_size(size)?;
        let start = if before.strip_suffix("c.").is_some_and(ends_in_digit) { start - 3 } else { start };
        Some((
            start..text.len() - rest.len(),
            format!("{}.{}", &text[start..=at], &size[..size.len() - rest.len()]),
        ))
    })?;
    text.drain(range);
    Some(slice)
}

pub(crate) fn slice_memory(slice: &str) -> Option<Memory> {
    Some(leading_size(slice.rsplit('.').next()?)?.0)
}

impl Name {
    pub(crate) fn read(text: &str) -> Self {
        let mut text = text.to_ascii_lowercase();
        let mut name = Self { slice: take_slice(&mut text), ..Self::default() };
        for mut word in text.split(|c: char| !c.is_ascii_alphanumeric()) {
            // LSF puts the brand first, and has this for one that it does not know.
            word = word.strip_prefix("unknown").unwrap_or(word);
            while let Some((rest, vendor)) =
                BRANDS.iter().find_map(|(brand, vendor)| Some((word.strip_prefix(brand)?, *vendor)))
            {
                (word, name.vendor) = (rest, Some(vendor));
            }
            name.rest.extend((!word.is_empty()).then(|| word.to_owned()));
        }
        name.take_card();
        let mut rest = Vec::new();
        for word in std::mem::take(&mut name.rest) {
            let bare = word.parse().ok().and_then(|gib| name.card?.size_named(gib));
            match leading_size(&word).or(bare.map(|size| (size, ""))) {
                Some((size, after)) => {
                    name.size = Some(size);
                    rest.extend((!after.is_empty()).then(|| after.to_owned()));
                }
                None => rest.push(word),
            }
        }
        name.size = name.size.or(name.card.and_then(|card| card.size_implied_by(&rest)));
        name.slice = name.slice.take().or_else(|| name.hinted_slice(&rest));
        name.vendor = name.card.map(|card| card.vendor).or(name.vendor).or(name
            .slice
            .as_ref()
            .filter(|slice| slice.contains('.'))
            .map(|_| GpuVendor::Nvidia));
        Self { rest, ..name }
    }

    fn hinted_slice(&self, words: &[String]) -> Option<String> {
        let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(&word.as_str()));
        let is_denied = has(&["no", "non", "off", "disabled", "capable", "ready", "support", "supported"]);
        let is_said = has(&["mig", "slice", "vgpu", "half", "cpx", "dpx", "qpx", "tpx"]) && !is_denied;
        let is_small = self.card.is_some() && has(&["small"]);
        // As in `a100_3g`, which counts compute units.
        let is_tiny =
            self.card.is_some_and(Card::has_mig) && self.size.is_some_and(|size| size < Memory::gib(8));
        // NVIDIA's virtual GPUs are named by their size and a letter, as in `a40-8q`.
        let virtual_size = words.iter().find_map(|word| word.strip_suffix(['q', 'c'])?.parse::<u8>().ok());
        let is_less =
            |gib: &u8| self.card.is_some_and(|card| Some(&Memory::gib((*gib).into())) < card.sizes.first());
        if let Some(gib) = virtual_size.filter(is_less) {
            return Some(format!("{gib}gb"));
        }
        match self.size {
            Some(size) if self.card.is_some_and(|card| card.has_slice_of(size)) => {
                Some(format!("{}gb", size.as_mib() / 1024))
            }
            _ => (is_said || is_small || is_tiny).then(|| "mig".to_owned()),
        }
    }

    /// Finds the longest spelling that runs of whole words make up, and takes those words out.
    fn take_card(&mut self) {
        let mut best: Option<(usize, std::ops::Range<usize>, &'static Card, String)> = None;
        for start in 0..self.rest.len().min(16) {
            for end in start + 1..=self.rest.len().min(start + 3) {
                let joined = self.rest[start..end].concat();
                for (card, spelling) in
                    CARDS.iter().flat_map(|card| card.spellings().map(move |spelling| (card, spelling)))
                {
                    let Some(after) =
                        joined.strip_prefix(spelling).filter(|after| after.len() < self.rest[end - 1].len())
                    else {
                        continue;
                    };
                    let is_its_size = leading_size(after).is_some_and(|(size, _)| card.sizes.contains(&size));
                    // As in `a100fat`. Short names are too easily the start of other words.
                    let is_site_suffix = spelling.len() > 3
                        && spelling.starts_with(char::is_alphabetic)
                        && spelling.ends_with(|c: char| c.is_ascii_digit())
                        && after.bytes().all(|b| b.is_ascii_lowercase());
                    let ends_here = after.is_empty()
                        || is_site_suffix
                        || is_its_size
                        || ENDINGS.iter().any(|ending| after.starts_with(ending));
                    if ends_here && best.as_ref().is_none_or(|best| spelling.len() > best.0) {
                        best = Some((spelling.len(), start..end, card, after.to_owned()));
                    }
                }
            }
        }
        if let Some((_, words, card, after)) = best {
            self.rest.splice(words, (!after.is_empty()).then_some(after));
            self.card = Some(card);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn any_sign_of_a_slice_is_read() {
        for (text, slice) in [
            ("h100-47", Some("47gb")),
            ("a100_20gb", Some("20gb")),
            ("a100-mig", Some("mig")),
            ("a100_3g_40gb", Some("3g.40gb")),
            ("GPU_SKU:A30_MIG-1g.6gb", Some("1g.6gb")),
            ("l40s-12q", Some("12gb")),
            ("grid_a100d-20c", Some("20gb")),
            ("mi300x_cpx", Some("mig")),
            ("a100_3g", Some("mig")),
            ("mig-disabled", None),
            ("mig_capable", None),
            ("a100_no_mig", None),
            ("a100-8", None),
            ("a100_80g_80gb", None),
        ] {
            assert_eq!(Name::read(text).slice.as_deref(), slice, "{text}");
        }
    }

    #[test]
    fn every_line_is_a_card_that_its_own_name_finds() {
        assert_eq!(
            CARDS.len(),
            include_str!("cards.txt").lines().filter(|line| !line.starts_with('#')).count()
        );
        for card in CARDS.iter() {
            assert_eq!(Card::named(&card.name.to_uppercase()), Some(card));
            assert!(card.alias("lsf").is_none_or(|model| Card::named(model) == Some(card)));
        }
    }

    #[test]
    fn sites_spellings_are_read() {
        let cases = [
            ("NVIDIAH10080GBHBM3", "h100", 80),
            ("TeslaV100_PCIE_32GB", "v100", 32),
            ("nvidia_a100_80gb_pcie", "a100", 80),
            ("a100_80", "a100", 80),
            ("NVlink_A100_40GB", "a100", 40),
            ("tesla_v100-sxm3-32gb", "v100", 32),
            ("rtx_4090", "rtx4090", 0),
            ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada", 0),
            ("NVIDIARTXA6000", "a6000", 0),
            ("NVIDIAL40S", "l40s", 0),
            ("H100 NVL", "h100", 94),
            ("nvidia_gb200", "gb200", 0),
            ("AMD Instinct MI250X", "mi250x", 0),
            ("A10", "a10", 0),
            ("GeForce RTX 2080 Ti", "rtx2080ti", 0),
            ("a100l", "a100", 0),
            ("A100fat", "a100", 0),
            ("h100-96", "h100", 94),
            ("a40-12", "a40", 12),
            ("v100_4", "v100", 0),
            ("Intel Max 1550", "max1550", 0),
            ("a1000", "", 0),
            ("NVIDIAH10080GBH", "h100", 80),
        ];
        for (text, card, gib) in cases {
            let name = Name::read(text);
            assert_eq!(
                (name.card.map_or("", |card| card.name), name.size.unwrap_or_default()),
                (card, Memory::gib(gib)),
                "{text}"
            );
        }
        let slice = Name::read("nvidia_h100_80gb_hbm3_3g.40gb");
        assert_eq!((slice.slice.as_deref(), slice.card.unwrap().name), (Some("3g.40gb"), "h100"));
    }

    #[test]
    fn usable_memory_parts_neighbouring_sizes() {
        let (v100, a100, h100_nvl) = (Memory::mib(32_768), Memory::mib(40_326), Memory::mib(95_830));
        assert!(v100 < least_usable(Memory::gib(34)) && least_usable(Memory::gib(40)) < a100);
        assert!(
            h100_nvl < least_usable(Memory::gib(96)) && least_usable(Memory::gib(48)) < Memory::mib(46_068)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn letter_case_never_matters(text in "(a100|nvidia|[0-9]{1,22}|g|gb|c|\\.|_|é| ){0,9}") {
            prop_assert_eq!(Name::read(&text), Name::read(&text.to_ascii_uppercase()));
        }
    }
}
