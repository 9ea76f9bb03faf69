//! The user's folders, by the XDG rules.

use std::{env, path::PathBuf};

/// The `hpc` folder inside the one that a variable names or, if that is not an absolute path, inside one in the home.
pub(crate) fn folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let stated = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(stated.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("hpc"))
}
