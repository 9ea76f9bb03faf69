use std::{path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A folder or file of the node that a job's [container](crate::JobSpec::container()) sees.
///
/// ```
/// use hpc_core::Mount;
///
/// assert_eq!("/scratch/sets:/data:ro".parse::<Mount>()?, Mount::new("/scratch/sets").at("/data").read_only());
/// # Ok::<(), hpc_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mount {
    /// Its path on the node. A relative one starts from the job's working directory.
    pub source: PathBuf,
    /// Its absolute path in the container. By default, the same as on the node.
    pub target: Option<PathBuf>,
    /// Whether the job is kept from writing to it.
    pub is_read_only: bool,
}

impl Mount {
    /// This path, at the same place in the container.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), target: None, is_read_only: false }
    }

    /// Sets its path in the container.
    pub fn at(self, target: impl Into<PathBuf>) -> Self {
        Self { target: Some(target.into()), ..self }
    }

    /// Keeps the job from writing to it.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }
}

/// Reads `FROM[:TO[:ro]]`. A path with a colon needs [`Mount::new`].
impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts: Vec<&str> = text.split(':').collect();
        let (paths, is_read_only) = match &parts[..] {
            [paths @ .., access] if !paths.is_empty() && access.eq_ignore_ascii_case("ro") => (paths, true),
            [paths @ .., access] if !paths.is_empty() && access.eq_ignore_ascii_case("rw") => (paths, false),
            paths => (paths, false),
        };
        match paths {
            [source] | [source, ""] if !source.is_empty() => Ok(Self { is_read_only, ..Self::new(source) }),
            [source, target] if !source.is_empty() => {
                Ok(Self { is_read_only, ..Self::new(source).at(target) })
            }
            _ => Err(Error::invalid("mounts", format!("{text:?} is not a mount"))
                .with_hint("write FROM, FROM:TO or FROM:TO:ro")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn paths_are_read_as_they_are(source in "/[^:]*", target in "/[^:]*") {
            let mount = Mount::new(&source);
            prop_assert_eq!(source.parse(), Ok(mount.clone()));
            prop_assert_eq!(format!("{source}:ro").parse(), Ok(mount.clone().read_only()));
            prop_assert_eq!(format!("{source}:{target}:rw").parse(), Ok(mount.at(&target)));
            let refused = format!("{source}:{target}:{target}").parse::<Mount>();
            prop_assert!(refused.is_err());
        }
    }
}
