//! The files that hold keys. A change counts whole or not at all, and damage is noticed.
//!
//! A manifest has the length and checksum of each shard, and replacing it commits a change. Whatever lies past
//! that length was left by a writer that died.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    checksum,
    shards::{self, Lines, SHARDS, Topic},
};
use crate::files::is_missing;

const FORMAT: u32 = 2;
const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u32,
    /// Part of the shards' names. It goes up when they are written anew.
    generation: u32,
    shards: Vec<Extent>,
    /// How much of each journal of format 1 has been taken in.
    pub(super) imported: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Extent(u64, u64);

impl Extent {
    const EMPTY: Self = Self(0, checksum::OF_NOTHING);

    fn and(self, bytes: &[u8]) -> Self {
        Self(self.0 + bytes.len() as u64, checksum::extend(self.1, bytes))
    }
}

fn damaged(path: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged or missing", path.display()))
}

impl Manifest {
    /// `None` if no key has been stored.
    pub(super) fn read(folder: &Path) -> io::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let path = folder.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error) if is_missing(&error) => return Ok(None),
            bytes => bytes?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(Version { format }) if format > FORMAT => {
                let cause = format!(
                    "they are in format {format}, and this release reads format {FORMAT}: upgrade it"
                );
                Err(io::Error::new(io::ErrorKind::Unsupported, cause))
            }
            _ => match serde_json::from_slice::<Self>(&bytes) {
                Ok(manifest) if manifest.shards.len() == SHARDS => Ok(Some(manifest)),
                _ => Err(damaged(&path)),
            },
        }
    }
}

/// The table, while its lock is held.
pub(super) enum KeyTable<'a> {
    Files { folder: &'a Path, manifest: Manifest },
    Memory(&'a mut Lines),
}

fn shard_path(folder: &Path, generation: u32, shard: usize) -> PathBuf {
    folder.join(format!("{generation}-{shard}.rows"))
}

fn shard_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "rows"));
    Ok(paths)
}

impl<'a> KeyTable<'a> {
    pub(super) fn open(folder: &'a Path) -> io::Result<Self> {
        if let Some(manifest) = Manifest::read(folder)? {
            return Ok(Self::Files { folder, manifest });
        }
        if !shard_files(folder)?.is_empty() {
            return Err(damaged(&folder.join(MANIFEST)));
        }
        let shards = vec![Extent::EMPTY; SHARDS];
        let manifest = Manifest { format: FORMAT, generation: 0, shards, imported: BTreeMap::new() };
        let table = Self::Files { folder, manifest };
        table.commit()?;
        Ok(table)
    }

    pub(super) fn has_imported(&self) -> bool {
        matches!(self, Self::Files { manifest, .. } if !manifest.imported.is_empty())
    }

    fn scan(&self, shard: usize, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let (path, expected) = match self {
            Self::Memory(lines) => {
                return shards::for_each_line(lines.0.get(&shard).map_or(&[][..], Vec::as_slice), each);
            }
            Self::Files { folder, manifest } => {
                (shard_path(folder, manifest.generation, shard), manifest.shards[shard])
            }
        };
        if expected == Extent::EMPTY {
            return Ok(());
        }
        let file =
            File::open(&path).map_err(|error| if is_missing(&error) { damaged(&path) } else { error })?;
        let mut found = Extent::EMPTY;
        shards::for_each_line(BufReader::with_capacity(1 << 16, file.take(expected.0)), |line| {
            found = found.and(line);
            each(line);
        })?;
        if found == expected { Ok(()) } else { Err(damaged(&path)) }
    }

    /// The rows of these topics, each topic's oldest first.
    pub(super) fn read<T: for<'de> Deserialize<'de>>(
        &self,
        topics: impl IntoIterator<Item = Topic>,
    ) -> io::Result<Vec<T>> {
        let mut rows = Vec::new();
        for (shard, wanted) in shards::by_shard(topics) {
            self.scan(shard, |line| {
                if wanted.has(line) {
                    rows.push(shards::parse(line));
                }
            })?;
        }
        let unknown =
            || io::Error::new(io::ErrorKind::Unsupported, "a later release has written to them: upgrade");
        rows.into_iter().collect::<Option<_>>().ok_or_else(unknown)
    }

    /// Adds rows. They are on disk when this returns.
    pub(super) fn append(&mut self, lines: Lines) -> io::Result<()> {
        match self {
            Self::Memory(stored) => {
                for (shard, bytes) in lines.0 {
                    stored.0.entry(shard).or_default().extend(bytes);
                }
            }
            Self::Files { folder, manifest } => {
                let mut written = Vec::new();
                for (shard, bytes) in lines.0 {
                    let path = shard_path(folder, manifest.generation, shard);
                    let file = shards::create(&path, File::options().write(true))?;
                    file.write_all_at(&bytes, manifest.shards[shard].0)?;
                    manifest.shards[shard] = manifest.shards[shard].and(&bytes);
                    written.push(file);
                }
                written.iter().try_for_each(File::sync_data)?;
            }
        }
        self.commit()
    }

    /// Writes the table anew, with the lines that pass a test.
    pub(super) fn retain(&mut self, is_kept: impl Fn(&[u8]) -> bool) -> io::Result<()> {
        let Self::Files { folder, manifest } = &*self else { return Ok(()) };
        let (folder, generation) = (*folder, manifest.generation.wrapping_add(1));
        let mut extents = Vec::new();
        for shard in 0..SHARDS {
            let mut kept = Vec::new();
            self.scan(shard, |line| {
                if is_kept(line) {
                    kept.extend(line);
                }
            })?;
            if !kept.is_empty() {
                shards::replace(&shard_path(folder, generation, shard), &kept)?;
            }
            extents.push(Extent::EMPTY.and(&kept));
        }
        if let Self::Files { manifest, .. } = self {
            (manifest.generation, manifest.shards) = (generation, extents);
        }
        self.commit()?;
        let current: Vec<_> = (0..SHARDS).map(|shard| shard_path(folder, generation, shard)).collect();
        shard_files(folder)?.iter().filter(|path| !current.contains(path)).try_for_each(fs::remove_file)
    }

    fn commit(&self) -> io::Result<()> {
        let Self::Files { folder, manifest } = self else { return Ok(()) };
        shards::replace(&folder.join(MANIFEST), &serde_json::to_vec(manifest)?)?;
        // Some network file systems refuse this, and have made the rename lasting already.
        let _ = File::open(folder)?.sync_all();
        Ok(())
    }
}
