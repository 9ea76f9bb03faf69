use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{ComputeCapability, Memory};

/// A GPU as a job found it on its node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SeenGpu {
    /// The driver's name for the card, such as `NVIDIA A100-SXM4-80GB`.
    pub name: String,
    /// The memory that it reports. A MIG slice has its own in its name.
    pub memory: Option<Memory>,
    /// The MIG slice that it is, such as `1g.10gb`, or `mig` where the job was given a divided card.
    pub slice: Option<String>,
    /// Its compute capability, where the job asked for one.
    pub capability: Option<ComputeCapability>,
}

impl SeenGpu {
    /// Reads `NAME|MIB|SLICE|CAPABILITY`, as `script/gpus.sh` writes it.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let [name, mib, slice, capability] = text.split('|').collect::<Vec<_>>()[..] else { return None };
        Some(Self {
            name: name.to_owned(),
            memory: mib.parse().ok().map(Memory::mib),
            slice: (!slice.is_empty()).then(|| slice.to_owned()),
            capability: capability.parse().ok(),
        })
    }
}

impl fmt::Display for SeenGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.slice.iter().try_for_each(|slice| write!(f, " MIG {slice}"))
    }
}
