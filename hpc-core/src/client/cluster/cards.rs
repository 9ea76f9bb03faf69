//! Adding what jobs have seen to the scheduler's listing of nodes.

use std::path::PathBuf;

use super::{Cluster, Site};
use crate::Node;

/// Some 50,000 reports.
const MOST_BYTES: u64 = 4 << 20;

impl Site {
    /// The file in which jobs say what their nodes have. Clusters may share a folder of receipts, and names of hosts.
    pub(super) fn gpu_reports(&self) -> Option<PathBuf> {
        let cluster = self.capabilities.cluster.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        Some(
            self.receipts
                .as_ref()
                .filter(|_| self.rules().gpus.is_checked_on_node)?
                .folder
                .join(format!("gpus-{cluster}")),
        )
    }
}

impl Cluster {
    pub(in crate::client) async fn add_seen_gpus(&self, nodes: &mut [Node]) {
        let with_gpus: Vec<Node> = nodes.iter().filter(|node| !node.gpus.is_empty()).cloned().collect();
        let Ok(site) = self.site().await else { return };
        let Some(path) = site.gpu_reports().filter(|_| !with_gpus.is_empty()) else { return };
        let Ok(store) = self.store().await else { return };

        let reports = site.files.read(&path, Some(0), MOST_BYTES).await.ok().flatten();
        let text = reports.as_ref().map(|chunk| String::from_utf8_lossy(&chunk.bytes).into_owned());
        store.learn(with_gpus, text.unwrap_or_default()).await.apply(nodes);
        if reports.is_some() {
            // A line that came meanwhile is lost, and the next job on that node writes it again.
            let _ = site.files.remove(vec![path]).await;
        }
    }
}
