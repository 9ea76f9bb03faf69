//! Whose store this client uses. Sites give clusters the same name, and one cluster has several addresses.

use super::{Cluster, Site, retry::briefly};
use crate::{
    ClusterAddress, Error, ErrorKind, JobQuery, Result, Tag,
    runner::{Command, Output},
    state::{
        clusters::{Candidate, Namesakes},
        store::Store,
    },
};

pub(super) struct OwnStore {
    pub(super) store: Store,
    /// Where this cluster has been reached before.
    pub(super) addresses: Vec<ClusterAddress>,
    /// Whether the cluster's name is only a guess, under which keys would be looked for in the wrong place.
    pub(super) is_guessed: bool,
}

pub(super) fn unnamed() -> Error {
    Error::new(ErrorKind::Config, "the scheduler did not tell the cluster's name, by which keys are kept")
        .with_field("key")
        .with_hint("check that `hpc doctor` shows the name, and try again; or set `cluster` in the profile")
}

pub(super) async fn find_store(cluster: &Cluster) -> Result<OwnStore> {
    let site = cluster.site().await?;
    let Some(state) = &site.state_folder else {
        return Ok(OwnStore { store: Store::in_memory(), addresses: Vec::new(), is_guessed: false });
    };
    let address = &site.identity.address;
    let namesakes = Namesakes::new(state, &user(site).await, &site.identity.name);
    let founded = namesakes.founded_at(address);
    let own = choose(cluster, address, &founded, namesakes.candidates().await?).await?.unwrap_or(founded);
    Ok(OwnStore {
        store: namesakes.open(&own, address).await,
        addresses: own.addresses,
        is_guessed: !site.capabilities.is_name_known,
    })
}

impl Cluster {
    /// Whom the scheduler takes the caller for.
    pub(in crate::client) async fn user(&self) -> Result<String> {
        Ok(user(self.site().await?).await)
    }

    /// The stores that may be this cluster's too. One that is reached by a route that does not tell its name has two.
    pub(in crate::client) async fn stores_under_other_names(&self) -> Vec<Store> {
        let Ok(site) = self.site().await else { return Vec::new() };
        let Some(state) = &site.state_folder else { return Vec::new() };
        let namesakes = Namesakes::new(state, &user(site).await, &site.identity.name);
        namesakes.under_other_names(&site.identity.address).await
    }
}

/// By name, as a token gives it, so that keys are the same however the cluster is reached.
async fn user(site: &Site) -> String {
    if let Some(user) = site.capabilities.user.as_ref().or(site.remote_user.as_ref()) {
        return user.clone();
    }
    if let Some(runner) = &site.capabilities.runner
        && let Some(id) = runner.run(&Command::new("id", ["-un"])).await.ok().filter(Output::is_success)
    {
        return id.text().trim().to_owned();
    }
    rustix::process::geteuid().as_raw().to_string()
}

async fn choose(
    cluster: &Cluster,
    address: &ClusterAddress,
    founded: &Candidate,
    candidates: Vec<Candidate>,
) -> Result<Option<Candidate>> {
    if let Some(known) =
        candidates.iter().find(|known| known.is(founded) || known.addresses.contains(address))
    {
        return Ok(Some(known.clone()));
    }
    let mut alike = None;
    for candidate in candidates {
        match has_its_latest_job(cluster, &candidate).await? {
            Some(true) => return Ok(Some(candidate)),
            Some(false) => {}
            None if alike.is_none() && is_alike(&candidate.addresses, address) => alike = Some(candidate),
            None => {}
        }
    }
    Ok(alike)
}

/// Whether an address fits one at which the controller's port was told, or else any.
fn is_alike(known: &[ClusterAddress], address: &ClusterAddress) -> bool {
    let tells_ports = known.iter().any(|known| known.port.is_some());
    known.iter().any(|known| known.may_be(address) && (known.port.is_some() || !tells_ports))
}

/// Whether this cluster knows the last job that a store noted. `None` if there is no telling.
async fn has_its_latest_job(cluster: &Cluster, candidate: &Candidate) -> Result<Option<bool>> {
    let Some((id, submitted)) = candidate.latest_job().await.filter(|(id, _)| id.cluster().is_none()) else {
        return Ok(None);
    };
    let query = JobQuery::ids([&id]);
    let mut records = briefly(|| cluster.jobs(&query)).await?.records;
    let is_queued = !records.is_empty();
    if !is_queued && let Ok(Some(history)) = cluster.history(&query).await {
        records = history.records;
    }
    let tags: Vec<Tag> = records.iter().filter_map(Tag::of).collect();
    if tags.contains(&submitted.tag) {
        return Ok(Some(true));
    }
    // Accounting may drop the tag, or have been cleared out, so only another job under that id is proof.
    let is_named_otherwise = |name: &str| records.iter().all(|record| record.name.as_deref() != Some(name));
    let is_another =
        !tags.is_empty() || (is_queued && submitted.intent.name.as_deref().is_some_and(is_named_otherwise));
    Ok(is_another.then_some(false))
}
