//! The names of kinds of scheduler. This is the only place where the core spells one.

use std::{collections::BTreeSet, fmt, sync::Mutex};

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};

use crate::{Native, lock};

const MAX_NAME_BYTES: usize = 64;

/// Under another name, so that serde does not try to borrow it from the input.
type Name = &'static str;

/// A kind of scheduler. It says whose a [`Native`] option is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Family {
    /// Slurm, by its commands or slurmrestd.
    Slurm,
    /// IBM Spectrum LSF.
    Lsf,
    /// Child processes of this one.
    Local,
    /// A fake or a mock that stands for no scheduler in particular.
    Other,
    /// A scheduler whose backend is in another crate, by its name of up to 64 bytes.
    Named(#[serde(deserialize_with = "read_name")] Name),
}

/// Each name is kept once, for as long as the program runs.
fn read_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    static NAMES: Mutex<BTreeSet<Name>> = Mutex::new(BTreeSet::new());
    let name = String::deserialize(deserializer)?;
    if name.len() > MAX_NAME_BYTES {
        return Err(D::Error::custom("a scheduler's name has at most 64 bytes"));
    }
    let mut names = lock(&NAMES);
    let name = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    Ok(name)
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slurm => "Slurm",
            Self::Lsf => "LSF",
            Self::Local => "the local backend",
            Self::Other => "this scheduler",
            Self::Named(name) => name,
        })
    }
}

impl Native {
    /// An option of `sbatch`, such as `--nice` or `--mail-type=END`.
    pub fn slurm(option: &str) -> Self {
        match option.split_once('=') {
            Some((name, value)) => Self::new(Family::Slurm, name).value(value),
            None => Self::new(Family::Slurm, option),
        }
    }

    /// An option of `bsub`, such as `-app`.
    pub fn lsf(name: &str) -> Self {
        Self::new(Family::Lsf, name)
    }
}
