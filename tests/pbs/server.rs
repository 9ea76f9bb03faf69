//! A toy scheduler in the manner of PBS, which runs jobs on this machine. It knows nothing of the SDK.

use std::{
    collections::BTreeMap,
    io::Write,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

pub(crate) const NAME: &str = "server";

/// Each node's name, card, GiB on each GPU, and number of GPUs.
pub(crate) const NODES: [(&str, &str, u64, usize); 2] = [("small", "t4", 16, 2), ("large", "a100", 80, 2)];

/// A job, or one subjob of an array.
#[derive(Clone, Default)]
pub(crate) struct Job {
    pub(crate) number: u64,
    pub(crate) index: Option<u32>,
    /// Its options by letter, and the resources of `-l` by name.
    pub(crate) options: BTreeMap<String, String>,
    /// H, Q, R or F.
    pub(crate) state: char,
    pub(crate) comment: &'static str,
    pub(crate) node: Option<&'static str>,
    pub(crate) gpus: Vec<usize>,
    /// The exit code, or 256 and the signal.
    pub(crate) exit_status: Option<i32>,
    pub(crate) queued: Option<SystemTime>,
    pub(crate) started: Option<SystemTime>,
    pub(crate) ended: Option<SystemTime>,
    script: Arc<str>,
    env: Vec<(String, String)>,
    process: Option<Arc<Mutex<Child>>>,
}

impl Job {
    pub(crate) fn id(&self) -> String {
        let index = self.index.map(|index| format!("[{index}]")).unwrap_or_default();
        format!("{}{index}.{NAME}", self.number)
    }

    /// Whether an id means this job, or the array that it is in.
    fn is(&self, id: &str) -> bool {
        id == self.id() || id == format!("{}.{NAME}", self.number)
    }

    pub(crate) fn amount(&self, resource: &str) -> Option<u64> {
        self.options.get(resource)?.trim_end_matches("mb").parse().ok()
    }

    /// Signals the job's script or, with a minus, all its processes.
    fn kill(&self, signal: &str, minus: &str) {
        let Some(process) = &self.process else { return };
        let target = format!("{minus}{}", process.lock().unwrap().id());
        Command::new("bash")
            .args(["-c", r#"kill -s "$0" -- "$1" 2>/dev/null"#, signal, &target])
            .status()
            .unwrap();
    }

    fn stop(&mut self, comment: &'static str) {
        self.comment = comment;
        if self.state == 'R' {
            self.kill("CONT", "-");
            self.kill("TERM", "-");
        } else {
            (self.state, self.ended) = ('F', Some(SystemTime::now()));
        }
    }
}

/// Clones are the same server. It schedules for as long as one is alive.
#[derive(Clone)]
pub(crate) struct Server(Arc<Mutex<Vec<Job>>>);

impl Server {
    pub(crate) fn start() -> Self {
        let server = Self(Arc::default());
        let jobs = Arc::downgrade(&server.0);
        thread::spawn(move || {
            while let Some(jobs) = jobs.upgrade() {
                schedule(&mut jobs.lock().unwrap());
                thread::sleep(Duration::from_millis(50));
            }
        });
        server
    }

    /// Takes options, each with a value, and gives the job's id.
    pub(crate) fn qsub(
        &self,
        args: &[(String, String)],
        script: &str,
        env: Vec<(String, String)>,
    ) -> Result<String, String> {
        let mut job = Job { script: script.into(), env, queued: Some(SystemTime::now()), ..Job::default() };
        for (name, value) in args {
            match (name.as_str(), value.split_once('=')) {
                ("-l" | "-W", Some((key, value))) => job.options.insert(key.into(), value.into()),
                ("-N" | "-J" | "-h" | "-q" | "-c" | "-p", _) => {
                    job.options.insert(name.clone(), value.clone())
                }
                _ => return Err(format!("qsub: illegal option {name}")),
            };
        }
        if free_gpus(&job, &[]).is_none() {
            return Err("qsub: job can never run".into());
        }
        let mut jobs = self.0.lock().unwrap();
        job.number = jobs.last().map_or(12, |last| last.number + 1);
        job.state = if job.options.contains_key("-h") { 'H' } else { 'Q' };
        match job.options.get("-J") {
            Some(list) => {
                jobs.extend(list.split(',').map(|index| Job { index: index.parse().ok(), ..job.clone() }))
            }
            None => jobs.push(job.clone()),
        }
        Ok(job.id())
    }

    pub(crate) fn qstat(&self) -> Vec<Job> {
        self.0.lock().unwrap().clone()
    }

    /// Runs `qdel`, `qhold`, `qrls` or, for the name of a signal, `qsig`.
    pub(crate) fn act(&self, verb: &str, id: &str) -> Result<(), &'static str> {
        let mut jobs = self.0.lock().unwrap();
        let mut named: Vec<&mut Job> = jobs.iter_mut().filter(|job| job.is(id)).collect();
        if named.is_empty() {
            return Err("Unknown Job Id");
        }
        named.retain(|job| job.state != 'F');
        if named.is_empty() {
            return Err("Job has finished");
        }
        if !verb.starts_with('q') && named.iter().all(|job| job.state != 'R') {
            return Err("Request invalid for state of job");
        }
        for job in named {
            match (verb, job.state) {
                ("qdel", _) => job.stop("deleted"),
                ("qhold", 'Q') => job.state = 'H',
                ("qrls", 'H') => job.state = 'Q',
                ("qhold" | "qrls", _) => {}
                (signal, _) => job.kill(signal, ""),
            }
        }
        Ok(())
    }
}

/// The first node with enough free GPUs of enough memory, and those GPUs.
fn free_gpus(job: &Job, others: &[Job]) -> Option<(&'static str, Vec<usize>)> {
    let wanted = job.amount("ngpus").unwrap_or(0) as usize;
    NODES.iter().filter(|node| Some(node.2 * 1024) >= job.amount("gpu_mem")).find_map(
        |&(node, _, _, count)| {
            let is_used = |gpu: &usize| {
                others.iter().any(|job| job.state == 'R' && job.node == Some(node) && job.gpus.contains(gpu))
            };
            let free: Vec<usize> = (0..count).filter(|gpu| !is_used(gpu)).take(wanted).collect();
            (free.len() == wanted).then_some((node, free))
        },
    )
}

/// Whether a job's dependencies are met. `None` while that is open.
fn may_start(job: &Job, all: &[Job]) -> Option<bool> {
    let mut are_met = Some(true);
    for (kind, id) in job
        .options
        .get("depend")
        .iter()
        .flat_map(|list| list.split(','))
        .filter_map(|term| term.split_once(':'))
    {
        let others = || all.iter().filter(|other| other.is(id));
        let have_succeeded = others().all(|other| other.exit_status == Some(0) && other.comment.is_empty());
        match kind {
            "after" if others().all(|other| matches!(other.state, 'R' | 'F')) => {}
            _ if others().any(|other| other.state != 'F') => are_met = None,
            "afterok" if !have_succeeded => return Some(false),
            "afternotok" if have_succeeded => return Some(false),
            _ => {}
        }
    }
    are_met
}

fn schedule(jobs: &mut [Job]) {
    for at in 0..jobs.len() {
        let job = &jobs[at];
        if job.state == 'R' {
            watch(&mut jobs[at]);
            continue;
        }
        let running = jobs.iter().filter(|other| other.number == job.number && other.state == 'R').count();
        let has_room = job.amount("max_run_subjobs").is_none_or(|most| (running as u64) < most);
        match (job.state, may_start(job, jobs), free_gpus(job, jobs)) {
            ('Q', Some(false), _) => jobs[at].stop("dependency failed"),
            ('Q', None, _) => jobs[at].comment = "waiting for a dependency",
            ('Q', _, Some((node, gpus))) if has_room => launch(&mut jobs[at], node, gpus),
            ('Q', ..) => jobs[at].comment = "insufficient resources",
            _ => {}
        }
    }
}

fn launch(job: &mut Job, node: &'static str, gpus: Vec<usize>) {
    let mut script = tempfile::tempfile().unwrap();
    script.write_all(job.script.as_bytes()).unwrap();
    let devices: Vec<String> = gpus.iter().map(ToString::to_string).collect();
    let child = Command::new("bash")
        .args(["-pc", r#"script=$(cat /dev/stdin); exec </dev/null; eval "$script""#])
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| ["PATH", "HOME"].contains(&name.as_str())))
        .envs(job.env.clone())
        .envs([("PBS_JOBID", job.id()), ("CUDA_VISIBLE_DEVICES", devices.join(","))])
        .envs(job.index.map(|index| ("PBS_ARRAY_INDEX", index.to_string())))
        .stdin(script)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn();
    job.process = Some(Arc::new(Mutex::new(child.unwrap())));
    (job.state, job.comment, job.started) = ('R', "", Some(SystemTime::now()));
    (job.node, job.gpus) = (Some(node), gpus);
}

fn watch(job: &mut Job) {
    let status = job.process.as_ref().and_then(|process| process.lock().unwrap().try_wait().unwrap());
    if let Some(status) = status {
        job.kill("KILL", "-");
        job.exit_status = status.code().or(status.signal().map(|signal| 256 + signal));
        (job.state, job.ended, job.process) = ('F', Some(SystemTime::now()), None);
        return;
    }
    let elapsed = job.started.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    if job.comment.is_empty() && job.amount("walltime").is_some_and(|limit| elapsed.as_secs() >= limit) {
        job.stop("walltime exceeded");
    }
}
