//! The stores of the clusters that share a name. Each lists the addresses at which its cluster has been reached.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::{
    checksum,
    notes::{Note, Notes, Row, Submitted, Table},
    shards::{self, SHARDS},
    store::Store,
};
use crate::{
    ClusterAddress, Error, JobId, Result,
    files::{blocking, is_missing},
};

const ADDRESSES: &str = "addresses.jsonl";

/// One user's stores for one name of a cluster.
#[derive(Clone)]
pub(crate) struct Namesakes {
    folder: PathBuf,
    journal: PathBuf,
}

/// One of those stores.
#[derive(Clone)]
pub(crate) struct Candidate {
    path: PathBuf,
    pub(crate) addresses: Vec<ClusterAddress>,
}

impl Namesakes {
    pub(crate) fn new(state: &Path, user: &str, cluster: &str) -> Self {
        let plain = |name: &str| name.replace(|c: char| !c.is_alphanumeric() && !"_.-".contains(c), "_");
        let name = format!("{}@{}", plain(user), plain(cluster));
        Self { folder: state.join("clusters").join(&name), journal: state.join("journal").join(name) }
    }

    pub(crate) async fn candidates(&self) -> Result<Vec<Candidate>> {
        let folder = self.folder.clone();
        let found = blocking(move || {
            let mut candidates = Vec::new();
            for entry in fs::read_dir(folder)? {
                let path = entry?.path();
                if path.is_dir() {
                    let text = fs::read(path.join(ADDRESSES)).unwrap_or_default();
                    let lines = text.split(|byte| *byte == b'\n');
                    let addresses = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
                    candidates.push(Candidate { path, addresses });
                }
            }
            candidates.sort_by(|a, b| a.path.cmp(&b.path));
            Ok(candidates)
        });
        match found.await {
            // The store will say so when it is used.
            Err(error) if is_missing(&error) || error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(Vec::new())
            }
            found => found.map_err(|error| Error::io(format!("read {}", self.folder.display()), &error)),
        }
    }

    /// The same user's stores under other names, which have been used with a controller on this host.
    pub(crate) async fn under_other_names(&self, address: &ClusterAddress) -> Vec<Store> {
        let own = self.folder.clone();
        let folders = blocking(move || {
            let user = |folder: &Path| Some(folder.file_name()?.to_str()?.split_once('@')?.0.to_owned());
            let all = fs::read_dir(own.with_file_name(""))?.flatten().map(|entry| entry.path());
            Ok(Vec::from_iter(all.filter(|other| *other != own && user(other) == user(&own))))
        });
        let is_here = |other: &ClusterAddress| other.host.is_some() && other.may_be(address);
        let mut stores = Vec::new();
        for folder in folders.await.unwrap_or_default() {
            let journal = self.journal.with_file_name(folder.file_name().unwrap_or_default());
            let others = Self { folder, journal };
            for candidate in others.candidates().await.unwrap_or_default() {
                if candidate.addresses.iter().any(is_here) {
                    stores.push(Store::in_folder(candidate.path, others.journal.clone()));
                }
            }
        }
        stores
    }

    /// The store that this address would begin. Processes that do so at once get the same.
    pub(crate) fn founded_at(&self, address: &ClusterAddress) -> Candidate {
        let name = checksum::of(&serde_json::to_vec(address).unwrap_or_default());
        Candidate { path: self.folder.join(format!("{name:016x}")), addresses: Vec::new() }
    }

    /// Opens a store, and adds the address to its list.
    pub(crate) async fn open(&self, candidate: &Candidate, address: &ClusterAddress) -> Store {
        if !candidate.addresses.contains(address) {
            let (path, address) = (candidate.path.join(ADDRESSES), address.clone());
            let _ = blocking(move || {
                let line = format!("\n{}\n", serde_json::to_string(&address)?);
                shards::create(&path, File::options().append(true))?.write_all(line.as_bytes())
            })
            .await;
        }
        Store::in_folder(candidate.path.clone(), self.journal.clone())
    }
}

impl Candidate {
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.path == other.path
    }

    /// The last job that was noted here, by which its cluster can be recognised.
    pub(crate) async fn latest_job(&self) -> Option<(JobId, Submitted)> {
        let folder = self.path.join("notes");
        let latest = blocking(move || {
            let written = |shard: &usize| {
                fs::metadata(Table::Ids.path(&folder, *shard)).and_then(|about| about.modified()).ok()
            };
            let (notes, mut last) = (Notes(&folder), None);
            notes.scan(Table::Ids, (0..SHARDS).max_by_key(written).unwrap_or(0), |line| {
                if let Some(Row { note: Note::HasId(id), .. }) = shards::parse(line) {
                    last = Some(id);
                }
            })?;
            Ok(notes.latest_with_ids(last.as_slice())?.into_iter().next())
        });
        latest.await.ok().flatten()
    }
}
