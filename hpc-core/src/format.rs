use serde::{Deserialize, Serialize};

/// The version mark of a stored form. Reading fails on any version that this release does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub(crate) struct Format;

const VERSION: u32 = 1;

impl TryFrom<u32> for Format {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        match version {
            VERSION => Ok(Self),
            _ => {
                Err(format!("this is format {version}, and this release reads format {VERSION}: upgrade it"))
            }
        }
    }
}

impl From<Format> for u32 {
    fn from(_: Format) -> Self {
        VERSION
    }
}
