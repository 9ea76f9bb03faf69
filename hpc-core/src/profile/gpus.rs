use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{
    ComputeCapability, Error, ErrorKind, GpuFacts, GpuMode, GpuOption, GpuVendor, Memory, NodeGpus, Result,
};

/// How a site spells GPUs: the `[gpus]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SiteGpus {
    /// The option that GPUs must be asked for with.
    pub option: Option<GpuOption>,
    /// Whether programs start without [a check of their GPUs](crate::StartFailure::Gpu). Nothing is learnt then.
    pub skip_check: bool,
    /// Whether jobs run without sampling what they use, for [`Job::usage`](crate::Job::usage).
    pub skip_sampling: bool,
    /// The queue of GPU jobs that name none.
    pub queue: Option<String>,
    /// The account of GPU jobs that name none.
    pub account: Option<String>,
    /// Features that every GPU job needs.
    pub features: Vec<String>,
    /// Options that every GPU job needs, such as `--clusters=wice`.
    pub options: Vec<String>,
    /// The site's own way to ask for a least amount of GPU memory.
    pub memory: Option<LeastMemory>,
    /// What each mode needs. A mode that is spelt here takes whole GPUs, never shards or MPS shares.
    pub modes: BTreeMap<GpuMode, Spelling>,
    /// The site's cards, the most preferred first.
    pub cards: Vec<SiteCard>,
}

/// What to add to a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Spelling {
    /// Node features.
    pub features: Vec<String>,
    /// Options of sbatch or bsub, each with its value.
    pub options: Vec<String>,
    /// The queue.
    pub queue: Option<String>,
    /// The account, for jobs that name none.
    pub account: Option<String>,
    /// Whether the site does not allow this at all.
    pub refuse: bool,
}

/// A way to ask for a least amount of GPU memory. `{gb}` stands for a size in GiB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LeastMemory {
    /// A generic resource, such as `gpumem:{gb}g`.
    pub gres: Option<String>,
    /// A GPU type, such as `{gb}gb`. It is used when no card is named.
    pub r#type: Option<String>,
    /// A feature for one exact size, such as `GPU_MEM:{gb}GB`. Every size that is enough is allowed.
    pub feature: Option<String>,
    /// The sizes that exist, in GiB. Without them, any size can be written.
    pub sizes: Vec<u64>,
}

/// A card, and how the site asks for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SiteCard {
    /// What it is, such as `a100`.
    pub card: String,
    /// Its memory, such as `"80G"`. By default, that of the card's smallest variant.
    #[serde(default, serialize_with = "write_size", deserialize_with = "read_size")]
    pub memory: Option<Memory>,
    /// Its maker, for a card that is not in the catalogue.
    pub vendor: Option<GpuVendor>,
    /// Its compute capability, for a card that is not in the catalogue.
    pub capability: Option<ComputeCapability>,
    /// Slurm's GRES type or LSF's model.
    pub r#type: Option<String>,
    /// The features that select it.
    #[serde(default)]
    pub features: Vec<String>,
    /// The queue that selects it.
    pub queue: Option<String>,
    /// Options that it needs.
    #[serde(default)]
    pub options: Vec<String>,
}

fn write_size<S: Serializer>(size: &Option<Memory>, serializer: S) -> Result<S::Ok, S::Error> {
    size.map(|size| size.to_string()).serialize(serializer)
}

fn read_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Memory>, D::Error> {
    Option::<String>::deserialize(deserializer)?
        .map(|text| text.parse().map_err(D::Error::custom))
        .transpose()
}

impl SiteCard {
    pub(crate) fn facts(&self) -> GpuFacts {
        let gpus = NodeGpus {
            memory: self.memory,
            vendor: self.vendor,
            capability: self.capability,
            ..NodeGpus::new(&self.card, 1)
        };
        GpuFacts::of(&gpus).also_called(self.r#type.as_deref())
    }
}

impl SiteGpus {
    pub(crate) fn always(&self) -> Spelling {
        Spelling {
            features: self.features.clone(),
            options: self.options.clone(),
            queue: None,
            account: self.account.clone(),
            refuse: false,
        }
    }

    /// A card or size that nothing selects would let a job land on any GPU.
    pub(super) fn validate(&self) -> Result<()> {
        let refuse = |field, cause: String, hint| {
            Err(Error::new(ErrorKind::Config, cause).with_field(field).with_hint(hint))
        };
        if let Some(card) = self.cards.iter().find(|card| {
            card.r#type.is_none()
                && card.queue.is_none()
                && card.features.is_empty()
                && card.options.is_empty()
        }) {
            return refuse(
                "gpus.cards",
                format!("nothing selects {:?}", card.card),
                "give it a type, features, a queue or options",
            );
        }
        let options = self
            .options
            .iter()
            .chain(self.cards.iter().flat_map(|card| &card.options))
            .chain(self.modes.values().flat_map(|mode| &mode.options));
        super::check_options(options)?;
        let Some(memory) = &self.memory else { return Ok(()) };
        match [&memory.gres, &memory.r#type, &memory.feature].into_iter().flatten().collect::<Vec<_>>()[..] {
            [_] if memory.feature.is_some() && memory.sizes.is_empty() => {
                refuse("gpus.memory", "a feature needs `sizes`".into(), "list the sizes that exist, in GiB")
            }
            [pattern] if pattern.contains("{gb}") => Ok(()),
            _ => refuse(
                "gpus.memory",
                "it does not say how to ask".into(),
                "give one of gres, type and feature, with {gb} in it",
            ),
        }
    }
}
