//! Keys, labels, pools, ranks and usage on the lab, at a usual size and ten times that. It prints milliseconds.
//!
//! Each step is taken by a new client, as each `hpc` is one. Arguments pick some of `CLI`, `REST` and `SSH`.

mod common;

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, Instant},
};

use common::{all, client};
use hpc_sdk::{ContentKeys, Pool, prelude::*};

#[derive(Clone, Copy, PartialEq)]
enum Interface {
    Rust,
    Command,
}

#[derive(Clone, Copy)]
enum Step {
    Submit { retry_failed: bool },
    List,
    Cancel,
}

/// One label's jobs, and how they are reached.
struct Trial<'a> {
    way: &'a str,
    interface: Interface,
    label: String,
    folder: &'a Path,
    times: Vec<(String, Duration)>,
}

impl Trial<'_> {
    fn hpc(&self, args: &str) -> String {
        let mut hpc = common::hpc(self.way);
        common::succeed(hpc.current_dir(self.folder).args(["--label", &self.label]).args(args.split(' ')))
    }

    fn spec(&self, command: &str) -> JobSpec {
        JobSpec::shell(command).label(&self.label).workdir(self.folder).gpus(GpuRequest::new(1).card("a100"))
    }

    /// A sweep's jobs are held, and a pool's tasks sleep.
    async fn sweep(&mut self, count: usize, is_pooled: bool) {
        let commands: Vec<String> = (0..count).map(|number| format!("sleep 600.{number}")).collect();
        std::fs::write(self.folder.join("commands"), commands.join("\n")).unwrap();
        let submit = Step::Submit { retry_failed: false };
        for (name, step) in [
            ("submit with keys", submit),
            ("the same again", submit),
            ("list by label", Step::List),
            ("cancel by label", Step::Cancel),
            ("list the cancelled", Step::List),
            ("retry them", Step::Submit { retry_failed: true }),
        ] {
            let start = Instant::now();
            self.take(step, &commands, is_pooled).await;
            self.times
                .push((format!("{}: {name}", if is_pooled { "Pool" } else { "Sweep" }), start.elapsed()));
        }
        self.take(Step::Cancel, &commands, is_pooled).await;
    }

    async fn take(&self, step: Step, commands: &[String], is_pooled: bool) {
        if self.interface == Interface::Command {
            let printed = self.hpc(&match step {
                Step::Submit { retry_failed } => format!(
                    "submit --each commands --card a100 --key {} --workdir {} {}{}",
                    self.label,
                    self.folder.display(),
                    if is_pooled { "--workers 1" } else { "--hold" },
                    if retry_failed { " --retry-failed" } else { "" },
                ),
                Step::List => "status --json".into(),
                Step::Cancel => "cancel".into(),
            });
            return assert!(matches!(step, Step::Cancel) || printed.lines().count() == commands.len());
        }
        let client = if is_pooled { Pool::new(client(self.way), 1).into_client() } else { client(self.way) };
        match step {
            Step::Submit { retry_failed } => {
                let mut keys = ContentKeys::new(&self.label);
                let specs = commands.iter().map(|command| {
                    self.spec(command).hold(!is_pooled).key(keys.key_for(command)).retry_failed(retry_failed)
                });
                all(client.submit_all(specs).await);
            }
            Step::List => assert_eq!(client.labelled(&self.label).await.unwrap().len(), commands.len()),
            Step::Cancel => assert!(!client.cancel_labelled(&self.label).await.unwrap().is_empty()),
        }
    }

    /// Runs a job of this many ranks, and then asks what it used.
    async fn ranks(&mut self, count: u32) {
        let start = Instant::now();
        let id = match self.interface {
            Interface::Rust => {
                let job =
                    client(self.way).submit(self.spec("true").distributed(true).tasks(count)).await.unwrap();
                assert!(job.wait().await.unwrap().is_success());
                job.id().to_string()
            }
            Interface::Command => {
                let folder = self.folder.display();
                let id = self.hpc(&format!(
                    "submit --card a100 --distributed --tasks {count} --workdir {folder} -- true"
                ));
                self.hpc("wait");
                id.trim().to_owned()
            }
        };
        self.times.push(("Ranks: from submission to the end".into(), start.elapsed()));

        let start = Instant::now();
        if self.interface == Interface::Command {
            self.hpc(&format!("show {id}"));
        } else {
            let job = client(self.way).job(id.parse::<JobId>().unwrap()).await.unwrap();
            tokio::try_join!(job.attempts(), job.usage()).unwrap();
        }
        self.times.push(("Ranks: attempts and usage".into(), start.elapsed()));
    }
}

/// Waits until the jobs of the last trial no longer take the machine's time or the lab's cards.
async fn until_idle() {
    while !common::succeed(std::process::Command::new("squeue").arg("-h")).is_empty() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn print_table(way: &str) {
    let folder = tempfile::tempdir().unwrap();
    // Over SSH, jobs are another user's.
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    let mut rows: BTreeMap<usize, String> = BTreeMap::new();
    for (interface, scale) in
        [Interface::Rust, Interface::Command].into_iter().flat_map(|one| [(one, 1), (one, 10)])
    {
        let mut trial =
            Trial { way, interface, label: String::new(), folder: folder.path(), times: Vec::new() };
        // A pool cannot be used over SSH.
        for is_pooled in [false, true].into_iter().filter(|is_pooled| !is_pooled || way != "SSH") {
            trial.label = format!("l{:x}", fastrand::u64(..));
            trial.sweep(1000 * scale as usize, is_pooled).await;
            until_idle().await;
        }
        trial.label = format!("l{:x}", fastrand::u64(..));
        trial.ranks(2 * scale).await;
        for (row, (name, time)) in trial.times.into_iter().enumerate() {
            *rows.entry(row).or_insert(format!("| {name} |")) += &format!(" {} |", time.as_millis());
        }
    }
    println!("\n| {way} | Rust | 10 times as many | `hpc` | 10 times as many |\n|---|---|---|---|---|");
    for row in rows.values() {
        println!("{row}");
    }
}

#[tokio::main]
async fn main() {
    let picked: Vec<String> = std::env::args().skip(1).collect();
    for way in ["CLI", "REST", "SSH"] {
        if picked.is_empty() || picked.iter().any(|name| name == way) {
            print_table(way).await;
        }
    }
}
