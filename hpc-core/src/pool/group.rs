//! The tasks that can share workers, and their folder. Everything here blocks.
//!
//! All that hosts agree by is exclusive creation, `link` and `rename`, which NFS and Lustre make atomic.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, btree_map},
    fs::{self, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;

use super::{
    batch::Manifest,
    journal::{Entry, Journal, TaskAttempt, WorkerName, WorkerRun},
    progress::{Batch, GivenEnd, Phase},
    settings::Settings,
};
use crate::JobState;

/// How often claims are searched for one whose slot died before it wrote to its journal.
const SEARCH_EVERY: Duration = Duration::from_secs(2);
/// A claim that has been blank for so long was made by a slot that died in that instant.
const BLANK_FOR: Duration = Duration::from_secs(120);

pub(super) struct Group {
    /// The pool's folder, in which this group has one of its own.
    root: PathBuf,
    pub(super) folder: PathBuf,
    pub(super) settings: Settings,
    pub(super) batches: BTreeMap<u64, Batch>,
    journals: HashMap<String, Journal>,
    /// The workers that have run dry and take no more tasks.
    left: BTreeSet<WorkerName>,
    /// Tasks that are claimed and have not been seen to start.
    unstarted: Vec<(TaskAttempt, WorkerRun)>,
    last_search: Option<Instant>,
    /// How many lines of journals have been read.
    entries: u64,
}

/// What a group needs of its workers now.
#[derive(Default)]
pub(super) struct Needs {
    /// How many workers, from the first place on.
    pub(super) workers: u32,
    pub(super) waiting_tasks: usize,
    /// The workers that hold tasks.
    pub(super) holders: BTreeSet<WorkerRun>,
    pub(super) left: BTreeSet<WorkerName>,
    /// A number that grows whenever a task starts or ends.
    pub(super) entries: u64,
}

pub(super) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Makes a file appear whole, unless there is one of that name, and says whether it did.
pub(super) fn publish(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    let draft = path.with_file_name(format!(".{}", uuid::Uuid::new_v4().simple()));
    let linked = fs::write(&draft, bytes).and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(draft);
    match linked {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        linked => linked.map(|()| true),
    }
}

pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Group {
    pub(super) fn create(root: &Path, name: &str, settings: &Settings) -> io::Result<()> {
        let folder = root.join(name);
        create_folder(&root.join("numbers"))?;
        for part in ["queue", "claims", "journals", "requests", "scripts", "workers", "logs"] {
            create_folder(&folder.join(part))?;
        }
        publish(&folder.join("settings.json"), &serde_json::to_vec(settings)?).map(drop)
    }

    pub(super) fn open(root: &Path, name: &str) -> io::Result<Self> {
        let folder = root.join(name);
        Ok(Self {
            root: root.to_owned(),
            settings: read_json(&folder.join("settings.json"))?,
            folder,
            batches: BTreeMap::new(),
            journals: HashMap::new(),
            left: BTreeSet::new(),
            unstarted: Vec::new(),
            last_search: None,
            entries: 0,
        })
    }

    /// Puts a batch where workers find it.
    pub(super) fn add(&self, number: u64, table: &str, script: Option<&[u8]>) -> io::Result<()> {
        create_folder(&self.folder.join(format!("claims/{number}")))?;
        if let Some(script) = script {
            fs::write(self.folder.join(format!("scripts/{number}")), script)?;
        }
        publish(&self.folder.join(format!("queue/{number}")), table.as_bytes()).map(drop)
    }

    fn batch(&mut self, number: u64) -> io::Result<&mut Batch> {
        Ok(match self.batches.entry(number) {
            btree_map::Entry::Occupied(known) => known.into_mut(),
            btree_map::Entry::Vacant(place) => {
                let manifest: Manifest = read_json(&self.root.join(format!("numbers/{number}")))?;
                place.insert(Batch::new(number, manifest))
            }
        })
    }

    /// Reads what is new. Cancels come before journals: see `hpc_run_task`.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        self.read_requests()?;
        let folder = self.folder.join("journals");
        for name in names_in(&folder)? {
            let Some(run) = WorkerRun::parse(&name) else { continue };
            let path = folder.join(&name);
            for (author, entry) in self.journals.entry(name).or_default().read_on(&path, run)? {
                let (Entry::Start { task, .. } | Entry::End { task, .. }) = entry;
                self.batch(task.number)?.observe(author, entry);
                self.entries += 1;
            }
        }
        self.read_queue()
    }

    fn read_requests(&mut self) -> io::Result<()> {
        for name in names_in(&self.folder.join("requests"))? {
            let (number, position) =
                name.split_once('_').map_or((&*name, None), |(number, at)| (number, Some(at)));
            let Ok(number) = number.parse() else { continue };
            let path = self.folder.join("requests").join(&name);
            let batch = self.batch(number)?;
            batch.is_touched = true;
            match position {
                Some(position) => {
                    if let Some(task) = position.parse().ok().and_then(|at: usize| batch.tasks.get_mut(at)) {
                        task.is_cancelled = true;
                    }
                }
                None if batch.end_of_all.is_none() => batch.end_of_all = Some(read_json(&path)?),
                None => {}
            }
        }
        Ok(())
    }

    fn read_queue(&mut self) -> io::Result<()> {
        let folder = self.folder.join("queue");
        for name in names_in(&folder)? {
            if let Ok(number) = name.strip_prefix("done.").unwrap_or(&name).parse() {
                self.batch(number)?;
            } else if let Some(worker) = name.strip_prefix("left.") {
                self.left.extend(WorkerName::parse(worker));
            } else if let Some(TaskAttempt { number, position, attempt }) = put_back_in(&name) {
                let cause = || read_json(&folder.join(&name)).unwrap_or_else(|_| GivenEnd::lost_its_worker());
                self.batch(number)?.observe_put_back(position, attempt, cause);
            }
        }
        Ok(())
    }

    pub(super) fn needs(&mut self) -> io::Result<Needs> {
        if self.last_search.is_none_or(|time| time.elapsed() >= SEARCH_EVERY) {
            self.search_claims()?;
        }
        let mut needs = Needs { left: self.left.clone(), entries: self.entries, ..Needs::default() };
        let (mut free_slots, mut throttled_slots, mut most_workers) = (0, 0, 0);
        for batch in self.batches.values_mut().filter(|batch| !batch.is_finished) {
            let (mut waiting, mut running) = (batch.tasks.len(), 0);
            if batch.is_touched {
                waiting = (0..batch.tasks.len()).filter(|at| batch.state(*at) == JobState::Pending).count();
                for task in &batch.tasks {
                    if let Phase::Running { author, .. } = &task.phase {
                        needs.holders.insert(author.run);
                        running += 1;
                    }
                }
            }
            batch.is_finished = waiting + running == 0;
            // All arrays with a limit are run by the same first slots.
            match batch.manifest.throttle() {
                Some(limit) => throttled_slots = throttled_slots.max((waiting + running).min(limit as usize)),
                None => free_slots += waiting + running,
            }
            if waiting > 0 {
                most_workers = most_workers.max(batch.manifest.workers);
            }
            needs.waiting_tasks += waiting;
        }
        needs.holders.extend(self.unstarted.iter().map(|(_, run)| *run));
        needs.workers = self.settings.workers_for(free_slots.max(throttled_slots)).min(most_workers);
        Ok(needs)
    }

    /// First attempts are claimed in order, so this reads about one claim of each batch.
    fn search_claims(&mut self) -> io::Result<()> {
        let (mut unstarted, mut blank) = (Vec::new(), Vec::new());
        for (number, batch) in self.batches.iter().filter(|(_, batch)| !batch.is_finished) {
            let mut is_past_claims = false;
            for (position, task) in batch.tasks.iter().enumerate() {
                if batch.state(position) != JobState::Pending || (is_past_claims && task.attempt == 0) {
                    continue;
                }
                let path = self.folder.join(format!("claims/{number}/{position}.{}", task.attempt));
                let claimed = TaskAttempt { number: *number, position, attempt: task.attempt };
                match fs::read_to_string(&path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        is_past_claims |= task.attempt == 0
                    }
                    text => match WorkerRun::parse(text?.trim()) {
                        Some(run) => unstarted.push((claimed, run)),
                        None if fs::metadata(&path)?
                            .modified()?
                            .elapsed()
                            .is_ok_and(|age| age > BLANK_FOR) =>
                        {
                            blank.push(claimed)
                        }
                        None => {}
                    },
                }
            }
        }
        (self.unstarted, self.last_search) = (unstarted, Some(Instant::now()));
        blank.into_iter().try_for_each(|task| self.put_back(task, &GivenEnd::lost_its_worker()))
    }

    /// Puts back the tasks of workers that were found dead before this call, and so have written all they ever will.
    pub(super) fn put_back_tasks_of(&mut self, dead: &BTreeMap<WorkerRun, GivenEnd>) -> io::Result<()> {
        self.refresh()?;
        self.search_claims()?;
        let mut held = std::mem::take(&mut self.unstarted);
        for (number, batch) in self.batches.iter().filter(|(_, batch)| !batch.is_finished) {
            for (position, task) in batch.tasks.iter().enumerate() {
                if let Phase::Running { author, .. } = &task.phase {
                    held.push((TaskAttempt { number: *number, position, attempt: task.attempt }, author.run));
                }
            }
        }
        for (task, run) in held {
            if let Some(cause) = dead.get(&run) {
                self.put_back(task, cause)?;
            }
        }
        self.read_queue()
    }

    fn put_back(&self, task: TaskAttempt, cause: &GivenEnd) -> io::Result<()> {
        let name = format!("queue/{}_{}.{}", task.number, task.position, task.attempt.saturating_add(1));
        publish(&self.folder.join(name), &serde_json::to_vec(cause)?).map(drop)
    }

    /// Ends all the tasks of a batch that have not started. Those that run are cancelled.
    pub(super) fn end_batch(&self, number: u64, end: &GivenEnd) -> io::Result<()> {
        publish(&self.folder.join(format!("requests/{number}")), &serde_json::to_vec(end)?).map(drop)
    }

    pub(super) fn cancel_task(&self, number: u64, position: usize) -> io::Result<()> {
        File::create(self.folder.join(format!("requests/{number}_{position}"))).map(drop)
    }
}

/// Reads `NUMBER_POSITION.ATTEMPT`.
fn put_back_in(name: &str) -> Option<TaskAttempt> {
    let (number, rest) = name.split_once('_')?;
    let (position, attempt) = rest.split_once('.')?;
    Some(TaskAttempt {
        number: number.parse().ok()?,
        position: position.parse().ok()?,
        attempt: attempt.parse().ok()?,
    })
}
