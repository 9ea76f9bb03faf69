//! The file that keeps what jobs have seen of the cluster's GPUs.

use std::fs;

use super::{shards, store::Store};
use crate::{Node, files::blocking, gpu::learnt::Learnt};

impl Store {
    /// Adds reports to what is known, and gives all of that. What cannot be read or kept is learnt again.
    pub(crate) async fn learn(&self, nodes: Vec<Node>, reports: String) -> Learnt {
        let Some(folder) = self.folder.clone() else { return Learnt::default() };
        let learnt = blocking(move || {
            let path = folder.path.join("gpus.json");
            let updated = || {
                let stored = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
                let before: Learnt = stored.unwrap_or_default();
                let mut learnt = before.clone();
                learnt.update(&nodes, &reports);
                (learnt != before, learnt)
            };
            let (has_changed, learnt) = updated();
            if has_changed {
                // Another process may have added to it since.
                let written =
                    folder.with_notes(|| shards::replace(&path, &serde_json::to_vec(&updated().1)?));
                let _ = written.inspect_err(|error| tracing::debug!(%error, "cannot keep what jobs saw"));
            }
            Ok(learnt)
        });
        learnt.await.unwrap_or_default()
    }
}
