//! The private state folder. docs/architecture.md lists its files.
//!
//! `clusters/` holds a [`Store`](store::Store) for each user and cluster, which only clients write.
//! `runs/` holds what jobs write: their [fences](fence) and [receipts](receipt).

mod cards;
pub(crate) mod checksum;
pub(crate) mod clusters;
pub(crate) mod fence;
mod format_1;
mod key_table;
pub(crate) mod keys;
pub(crate) mod locks;
pub(crate) mod notes;
pub(crate) mod receipt;
pub(crate) mod record;
mod shards;
pub(crate) mod store;
mod sweep;
pub(crate) mod trace;
pub(crate) mod watcher;

use std::path::PathBuf;

pub(crate) fn default_folder() -> Option<PathBuf> {
    crate::xdg::folder("XDG_STATE_HOME", ".local/state")
}
