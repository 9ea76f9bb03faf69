use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

/// Where a spec's script came from. Reading a batch script sets it.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ScriptFile {
    /// The absolute path of its file on the caller's host, if it has one.
    pub path: Option<PathBuf>,
    /// The working directory that a directive names. The job is not submitted from there.
    pub workdir: Option<PathBuf>,
    /// The caller's variables that stood for options. The job inherits them.
    pub variables: BTreeMap<String, String>,
    /// The file's bytes, where they are not UTF-8 and so differ from the spec's text.
    pub(crate) bytes: Option<Vec<u8>>,
}

impl fmt::Debug for ScriptFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScriptFile").field("path", &self.path).finish_non_exhaustive()
    }
}
