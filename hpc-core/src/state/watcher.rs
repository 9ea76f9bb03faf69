//! Noticing new receipts.

use std::{
    collections::HashSet,
    fs,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep_until};

use super::receipt::job_in;
use crate::{JobId, files::blocking};

/// Notification misses what other hosts write to a network file system, so the folder is also looked at.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Watches the folders of some runs on this host.
pub(crate) struct Watcher {
    folders: Vec<(PathBuf, Option<SystemTime>)>,
    seen: HashSet<JobId>,
    next_look: Instant,
    notifier: Option<notification::Notifier>,
}

impl Watcher {
    pub(crate) fn new() -> Self {
        Self { folders: Vec::new(), seen: HashSet::new(), next_look: Instant::now(), notifier: None }
    }

    pub(crate) async fn add(&mut self, folder: PathBuf) {
        if self.folders.iter().any(|known| known.0 == folder) {
            return;
        }
        self.notifier = notification::Notifier::also_watching(self.notifier.take(), folder.clone()).await;
        self.folders.push((folder, None));
        self.next_look = Instant::now();
    }

    /// The jobs whose receipts are new. Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> Vec<JobId> {
        if self.folders.is_empty() {
            return std::future::pending().await;
        }
        loop {
            let notified = async {
                match &self.notifier {
                    Some(notifier) => notifier.names().await,
                    None => std::future::pending().await,
                }
            };
            let new: Vec<JobId> = tokio::select! {
                names = notified => names.iter().filter_map(|name| job_in(name)).collect(),
                () = sleep_until(self.next_look) => self.look().await,
            };
            if !new.is_empty() {
                self.seen.extend(new.iter().cloned());
                return new;
            }
        }
    }

    async fn look(&mut self) -> Vec<JobId> {
        let mut folders = self.folders.clone();
        let listing = blocking(move || {
            let times =
                folders.iter().map(|folder| fs::metadata(&folder.0).and_then(|about| about.modified()).ok());
            let times: Vec<_> = times.collect();
            if folders.iter().map(|folder| &folder.1).eq(&times) {
                return Ok(None);
            }
            folders.iter_mut().zip(times).for_each(|(folder, time)| folder.1 = time);
            let entries =
                folders.iter().flat_map(|folder| fs::read_dir(&folder.0).into_iter().flatten().flatten());
            let present: HashSet<_> =
                entries.filter_map(|entry| job_in(entry.file_name().to_str()?)).collect();
            Ok(Some((folders, present)))
        })
        .await;
        self.next_look = Instant::now() + LOOK_EVERY;
        let Ok(Some((folders, present))) = listing else { return Vec::new() };
        let new = present.difference(&self.seen).cloned().collect();
        (self.folders, self.seen) = (folders, present);
        new
    }
}

#[cfg(target_os = "linux")]
mod notification {
    use std::{io, mem::MaybeUninit, path::PathBuf};

    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
    use tokio::net::unix::pipe::Receiver;

    pub(super) struct Notifier(Receiver);

    impl Notifier {
        pub(super) async fn also_watching(notifier: Option<Self>, folder: PathBuf) -> Option<Self> {
            let create = || {
                Receiver::from_owned_fd_unchecked(
                    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?,
                )
                .ok()
            };
            let notifier = notifier.or_else(|| create().map(Self))?;
            let added = tokio::task::spawn_blocking(move || {
                let _ = inotify::add_watch(&notifier.0, folder, WatchFlags::CLOSE_WRITE);
                notifier
            });
            added.await.ok()
        }

        pub(super) async fn names(&self) -> Vec<String> {
            if self.0.readable().await.is_err() {
                return std::future::pending().await;
            }
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&self.0, &mut buffer);
            let mut names = Vec::new();
            let _: io::Result<()> = self.0.try_io(|| {
                loop {
                    names.extend(reader.next()?.file_name().map(|name| name.to_string_lossy().into_owned()));
                }
            });
            names
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod notification {
    pub(super) enum Notifier {}

    impl Notifier {
        pub(super) async fn also_watching(_: Option<Self>, _: std::path::PathBuf) -> Option<Self> {
            None
        }

        pub(super) async fn names(&self) -> Vec<String> {
            match *self {}
        }
    }
}
