//! Nodes and partitions.

use hpc_core::{Node, Queue, Result};
use reqwest::Method;

use super::{SlurmRest, http::encoded};
use crate::{
    access::{Association, Partition},
    wire::{Associations, Nodes, Partitions},
};

impl SlurmRest {
    pub(super) async fn read_nodes(&self) -> Result<Vec<Node>> {
        // By default it lists hidden nodes and the GPUs in use. Naming one of those flags turns the other off.
        Ok(self.call(Method::GET, "nodes", None).await?.read::<Nodes>()?.read())
    }

    pub(super) async fn read_queues(&self) -> Result<Vec<Queue>> {
        let version = self.server().await?.version;
        let ask = async |flag: &str| -> Result<Vec<Partition>> {
            Ok(self
                .call(Method::GET, &format!("partitions?flags={flag}"), None)
                .await?
                .read::<Partitions>()?
                .read())
        };
        // With any flag but ALL, the controller leaves out those that are hidden or for other groups.
        let (all, visible) =
            tokio::join!(ask("ALL"), async { if version < 40 { None } else { ask("DETAIL").await.ok() } });
        let (all, visible) =
            (all?, visible.map(|own| Vec::from_iter(own.into_iter().map(|own| own.queue.name))));
        let own = match all.iter().any(Partition::needs_associations) {
            true => self.associations().await.unwrap_or_default(),
            false => Vec::new(),
        };
        Ok(all.into_iter().map(|partition| partition.into_queue(visible.as_deref(), &own)).collect())
    }

    async fn associations(&self) -> Result<Vec<Association>> {
        let Some(user) = self.caller().await?.name else { return Ok(Vec::new()) };
        let reply = self.call(Method::GET, &format!("db/associations?user={}", encoded(&user)), None).await?;
        Ok(reply.read::<Associations>()?.of(&user, &self.server().await?.cluster))
    }
}
