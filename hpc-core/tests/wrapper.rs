//! The job script, under each way in which schedulers send signals, and its records.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use futures_util::future::join_all;
use hpc_core::{
    prelude::*,
    testing::{Call, FakeCluster},
};
use tempfile::TempDir;

/// A fake cluster that runs programs and forgets them at once, so that only receipts tell how they ended.
struct Site {
    folder: TempDir,
    cluster: FakeCluster,
    client: Client,
}

/// Who is sent a signal.
#[derive(Clone, Copy, Debug)]
enum Reach {
    /// As by `scancel --batch`, and by everything under `proctrack/cgroup`.
    BatchShell,
    /// As by `scancel --full`.
    Group,
    /// As by LSF, and by a cancel under `proctrack/linuxproc`.
    ParentsFirst,
    ChildrenFirst,
}

const REACHES: [Reach; 4] = [Reach::BatchShell, Reach::Group, Reach::ParentsFirst, Reach::ChildrenFirst];

/// Notes each signal in the file `seen`, and exits with 0 a second after the first.
const HANDLER: &str = r#"for s in HUP INT USR1 ALRM TERM XCPU RTMIN+6; do trap "echo $s >>seen" $s; done
: >ready
until [ -e seen ]; do sleep 0.1 & wait; done 2>/dev/null
for i in 1 2 3 4 5 6 7 8 9 10; do sleep 0.1 & wait; done 2>/dev/null; : >saved"#;

/// Finds the batch shell, from the program.
const NOTE_BATCH_SHELL: &str = "read -r _ _ _ pid _ </proc/$PPID/stat; echo $pid >batch-shell";

impl Site {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("handler"), HANDLER).unwrap();
        let cluster =
            FakeCluster::new().running_programs().without_accounting().keeps_ended_jobs(Duration::ZERO);
        let client = Client::with_profile(cluster.clone(), Profile::default().state_folder(folder.path()));
        Self { folder, cluster, client }
    }

    fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(file)
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    fn shell(&self, line: &str) -> JobSpec {
        JobSpec::shell(line).workdir(self.path("")).stdout("log")
    }

    async fn start(&self, line: &str) -> Job {
        let job = self.client.submit(self.shell(&format!("{NOTE_BATCH_SHELL}\n{line}"))).await.unwrap();
        self.until_there_is("ready").await;
        // The job script's own helpers start just after the program.
        tokio::time::sleep(Duration::from_millis(300)).await;
        job
    }

    async fn until_there_is(&self, file: &str) {
        for _ in 0..3000 {
            if self.path(file).exists() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("{file} never came: {}", self.read("log"));
    }

    fn send(&self, signals: &[&str], reach: Reach) {
        let batch_shell = self.read("batch-shell").trim().to_owned();
        let targets = match reach {
            Reach::BatchShell => vec![batch_shell],
            Reach::Group => vec![format!("-{batch_shell}")],
            Reach::ParentsFirst => family_of(batch_shell),
            Reach::ChildrenFirst => family_of(batch_shell).into_iter().rev().collect(),
        };
        let line = signals.iter().map(|signal| format!("kill -s {signal} -- {}", targets.join(" ")));
        Command::new("bash").args(["-c", &line.collect::<Vec<_>>().join(";")]).output().unwrap();
    }

    /// The file in which a job would say that it holds the fence of the first submission.
    fn first_fence(&self) -> PathBuf {
        fs::read_dir(self.path("runs")).unwrap().next().unwrap().unwrap().path().join("1.fence")
    }
}

fn family_of(root: String) -> Vec<String> {
    let mut parents = Vec::new();
    for entry in fs::read_dir("/proc").unwrap().flatten() {
        let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
        let parent = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(1));
        if let (Some(parent), Some((pid, _))) = (parent, stat.split_once(' ')) {
            parents.push((pid.to_owned(), parent.to_owned()));
        }
    }
    parents.sort();
    parents.dedup();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(parent) = family.get(next).cloned() {
        family.extend(parents.iter().filter(|pair| pair.1 == parent).map(|pair| pair.0.clone()));
        next += 1;
    }
    family
}

#[tokio::test]
async fn a_handled_signal_comes_once_and_leaves_the_job_completed() {
    for reach in REACHES {
        join_all(["HUP", "INT", "USR1", "ALRM", "TERM", "XCPU", "RTMIN+6"].map(async |signal| {
            let site = Site::new();
            let job = site.start("exec bash handler").await;
            site.send(&[signal], reach);
            let outcome = job.wait().await.unwrap();
            assert_eq!(
                (site.read("seen").trim(), outcome.state()),
                (signal, JobState::Completed),
                "{reach:?}"
            );
        }))
        .await;
    }
}

#[tokio::test]
async fn a_job_that_is_ended_has_time_to_save_and_runs_nothing_more() {
    for line in ["exec bash handler", "bash handler | cat; : >more", "trap : EXIT; bash handler; : >more"] {
        join_all(REACHES.map(async |reach| {
            let site = Site::new();
            let job = site.start(line).await;
            site.send(&["CONT", "TERM"], reach);
            assert_eq!(job.wait().await.unwrap().state(), JobState::Cancelled, "{line}, {reach:?}");
            let files = ["saved", "more"].map(|file| site.path(file).exists());
            assert_eq!((site.read("seen").as_str(), files), ("TERM\n", [true, false]), "{line}, {reach:?}");
        }))
        .await;
    }
}

#[tokio::test]
async fn a_shell_outlives_a_signal_that_only_its_child_handles() {
    let lines = ["bash handler | cat; : >more", "trap : EXIT; (bash handler; :); : >more"];
    for (line, signal) in lines.into_iter().flat_map(|line| [(line, "USR1"), (line, "INT")]) {
        join_all([Reach::BatchShell, Reach::Group].map(async |reach| {
            let site = Site::new();
            let job = site.start(line).await;
            site.send(&[signal], reach);
            assert!(
                job.wait().await.unwrap().is_success() && site.path("more").exists(),
                "{line}, {signal}, {reach:?}"
            );
            assert_eq!(site.read("seen").trim(), signal);
        }))
        .await;
    }
}

/// With an EXIT trap, bash catches every signal, so only its text tells which it has a trap for.
#[tokio::test]
async fn a_trap_in_a_sourced_file_gets_its_signal() {
    let sources = ["source lib", ". ./lib", r#"true && source "$PWD/lib""#, r#". "$(dirname "$PWD/x")"/lib"#];
    join_all(sources.map(async |source| {
        let site = Site::new();
        fs::write(site.path("lib"), "trap ': >trapped; kill -HUP $!' USR1").unwrap();
        let job = site.start(&format!("{source}\ntrap : EXIT; bash handler & wait; wait")).await;
        site.send(&["USR1"], Reach::BatchShell);
        job.wait().await.unwrap();
        assert_eq!((site.path("trapped").exists(), site.read("seen").trim()), (true, "HUP"), "{source}");
    }))
    .await;
}

#[tokio::test]
async fn a_signal_that_nothing_handles_ends_the_program() {
    let site = Site::new();
    let job = site.start(": >ready; sleep 60; : >more").await;
    site.send(&["USR1"], Reach::BatchShell);
    assert_eq!(job.wait().await.unwrap().shell_status(), 138);
    assert!(!site.path("more").exists());
}

/// Slurm signals each process in turn, and the batch shell may come last.
#[tokio::test]
async fn a_program_that_ends_before_the_batch_shell_is_told_leaves_no_receipt_of_success() {
    let site = Site::new();
    let job = site.start(": >ready; kill -CONT $pid; (sleep 0.3; kill -TERM $pid) & sleep 0.1").await;
    assert_eq!(job.wait().await.unwrap().state(), JobState::Cancelled);
}

#[tokio::test]
async fn a_program_that_ends_as_the_job_script_is_signalled_keeps_its_code() {
    let line =
        "read -r _ _ _ pid _ </proc/$PPID/stat; renice 19 $pid; trap 'exit 7' USR1; kill -USR1 -$pid 0";
    let spec = JobSpec::shell(line).stdout("/dev/null");
    for job in Client::new(Local::new().cpus(30)).submit_all(vec![spec; 60]).await {
        assert_eq!(job.unwrap().wait().await.unwrap().exit_code(), Some(7));
    }
}

#[tokio::test]
async fn a_start_is_an_event_with_no_poll() {
    let mut site = Site::new();
    let mut profile = site.client.profile().clone();
    profile.limits.poll_interval = Duration::from_secs(3600);
    site.client = Client::with_profile(site.cluster.clone(), profile);
    let job = site.client.submit(site.shell("sleep 60")).await.unwrap();
    let mut events = job.events();
    while !matches!(events.next().await, Some(Event::Changed(record)) if record.state == JobState::Running) {}
    assert_eq!(site.cluster.calls(), [Call::Capabilities, Call::Submit]);
    assert!(job.record().started.is_some() && !job.record().nodes.is_empty());
}

#[tokio::test]
async fn a_job_behind_a_void_fence_runs_nothing_and_touches_no_log() {
    let site = Site::new();
    fs::write(site.path("log"), "the real job's").unwrap();
    let job = site.client.submit(site.shell(": >ran").hold(true)).await.unwrap();
    fs::write(site.first_fence(), "void\n").unwrap();
    job.release().await.unwrap();
    while !site.cluster.all_jobs()[0].state.is_final() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert_eq!((site.path("ran").exists(), site.read("log").as_str()), (false, "the real job's"));
}

#[tokio::test]
async fn a_requeue_passes_the_fence_and_a_follower_sees_both_attempts() {
    let site = Site::new();
    let line = "echo attempt; [ -e ready ] || { : >ready; exec sleep 60; }";
    fs::write(site.path("log"), "an earlier run\n").unwrap();
    let job = site.start(line).await;
    assert_eq!(fs::read_to_string(site.first_fence()).unwrap(), format!("{}\n", job.id()));
    let mut follower = job.follow_logs(Log::Stdout).await.unwrap();
    job.requeue().await.unwrap();
    let mut seen = Vec::new();
    while let Some(bytes) = follower.next().await.unwrap() {
        seen.extend(bytes);
    }
    assert_eq!((&seen[..], site.read("log").as_bytes()), (&b"attempt\nattempt\n"[..], &seen[..]));
    assert_eq!(job.wait().await.unwrap().record().attempt, 1);
}

#[tokio::test]
async fn a_follower_starts_again_when_the_log_is_written_anew() {
    let site = Site::new();
    let job =
        site.start("echo one; : >ready; until [ -e go ]; do sleep 0.1; done; echo two, longer >log").await;
    let mut follower = job.follow_logs(Log::Stdout).await.unwrap();
    assert_eq!(follower.next().await.unwrap().unwrap(), b"one\n");
    fs::write(site.path("go"), "").unwrap();
    job.wait().await.unwrap();
    assert_eq!(follower.next().await.unwrap().unwrap(), b"two, longer\n");
}
