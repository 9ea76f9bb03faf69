//! Noticing new receipts.

use std::{
    collections::HashSet,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep_until};

use super::{
    receipt::{START_SUFFIX, job_in},
    record::Receipt,
};
use crate::{
    JobId,
    files::{blocking, is_replaying},
};

/// What new receipts say.
#[derive(Default)]
pub(crate) struct News {
    /// The jobs that have ended. They do not name their cluster.
    pub(crate) ended: Vec<JobId>,
    /// The jobs that have started, each with the path of its receipt.
    pub(crate) started: Vec<(JobId, PathBuf, Arc<Receipt>)>,
}

/// Notification misses what other hosts write to a network file system, so the folder is also looked at.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Watches the folders of some runs on this host.
pub(crate) struct Watcher {
    folders: Vec<(PathBuf, Option<SystemTime>)>,
    seen: HashSet<String>,
    /// The names of new receipts that have yet to be told of.
    unread: Vec<String>,
    next_look: Instant,
    notifier: Option<notification::Notifier>,
}

impl Watcher {
    pub(crate) fn new() -> Self {
        Self {
            folders: Vec::new(),
            seen: HashSet::new(),
            unread: Vec::new(),
            next_look: Instant::now(),
            notifier: None,
        }
    }

    pub(crate) async fn add(&mut self, folder: PathBuf) {
        if self.folders.iter().any(|known| known.0 == folder) {
            return;
        }
        if !is_replaying() {
            self.notifier = notification::Notifier::also_watching(self.notifier.take(), folder.clone()).await;
        }
        self.folders.push((folder, None));
        self.next_look = Instant::now();
    }

    /// Waits for new receipts. Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> News {
        if self.folders.is_empty() {
            return std::future::pending().await;
        }
        while self.unread.is_empty() {
            let notified = async {
                match &self.notifier {
                    Some(notifier) => notifier.names().await,
                    None => std::future::pending().await,
                }
            };
            self.unread = tokio::select! {
                biased;
                names = notified => names,
                () = sleep_until(self.next_look) => self.look().await,
            };
            self.unread.retain(|name| job_in(name).is_some());
            self.seen.extend(self.unread.iter().cloned());
        }
        let (names, folders) = (self.unread.clone(), self.folders.clone());
        let news = blocking(move || {
            let mut news = News::default();
            for (name, id) in names.iter().filter_map(|name| Some((name, job_in(name)?))) {
                let Some(stem) = name.strip_suffix(START_SUFFIX) else {
                    news.ended.push(id);
                    continue;
                };
                for (folder, _) in &folders {
                    let line = fs::read(folder.join(name)).unwrap_or_default();
                    if let Some((_, receipt)) = Receipt::parse(&String::from_utf8_lossy(&line)) {
                        news.started.push((id.clone(), folder.join(stem), Arc::new(receipt)));
                    }
                }
            }
            Ok(news)
        });
        let news = news.await.unwrap_or_default();
        self.unread.clear();
        news
    }

    async fn look(&mut self) -> Vec<String> {
        let mut folders = self.folders.clone();
        let listing = blocking(move || {
            let times =
                folders.iter().map(|folder| fs::metadata(&folder.0).and_then(|about| about.modified()).ok());
            let times: Vec<_> = times.collect();
            if folders.iter().map(|folder| &folder.1).eq(&times) && !is_replaying() {
                return Ok(None);
            }
            folders.iter_mut().zip(times).for_each(|(folder, time)| folder.1 = time);
            let entries =
                folders.iter().flat_map(|folder| fs::read_dir(&folder.0).into_iter().flatten().flatten());
            let present: HashSet<_> =
                entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
            Ok(Some((folders, present)))
        })
        .await;
        self.next_look = Instant::now() + LOOK_EVERY;
        let Ok(Some((folders, present))) = listing else { return Vec::new() };
        let mut new: Vec<String> = present.difference(&self.seen).cloned().collect();
        new.sort();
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
