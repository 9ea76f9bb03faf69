//! Each operation on the lab, through Rust and `hpc`, by each way in: `operations [JOBS]...`. It prints milliseconds.

mod common;

use std::time::Instant;

use common::{all, client, variable};
use hpc_sdk::{backend::JobQuery, prelude::*};

async fn timed<T>(cells: &mut Vec<String>, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let result = work.await;
    cells.push(format!("{:.0}", start.elapsed().as_secs_f64() * 1e3));
    result
}

fn hpc(way: &str, args: &[&str], ids: &[JobId]) {
    common::succeed(common::hpc(way).args(args).args(ids.iter().map(ToString::to_string)));
}

/// Prints the medians of `hpc status`, of squeue's default listing, and of a start of `hpc` that does nothing.
fn compare_with_squeue(count: u64) {
    const ROUNDS: usize = 11;
    let mut commands = [common::hpc("CLI"), std::process::Command::new("squeue"), common::hpc("CLI")];
    commands[0].arg("status");
    commands[2].arg("--version");
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            let start = Instant::now();
            common::succeed(command);
            times.push(start.elapsed());
            times.sort();
        }
    }
    let [ours, theirs, start] = times.map(|times| times[ROUNDS / 2]);
    eprintln!("{count} jobs: hpc status {ours:.1?}, squeue {theirs:.1?}; hpc --version {start:.1?}");
}

async fn measure(way: &str, count: u64) -> Vec<String> {
    let (cells, first) = (&mut Vec::new(), client(way));
    let talker =
        first.submit(JobSpec::shell(format!("seq {}; exit 1", count * 100)).workdir("/tmp")).await.unwrap();
    talker.wait().await.unwrap();
    let spec = |number| JobSpec::new("true").workdir("/tmp").memory(Memory::mib(100 + number)).hold(true);
    // Submitting is measured against the peers. Here the quickest way will do, unless the user differs.
    let jobs = all(client(if way == "SSH" { way } else { "REST" }).submit_all((0..count).map(spec)).await);
    let ids: Vec<JobId> = jobs.iter().map(Into::into).collect();
    let references: Vec<JobRef> = jobs
        .iter()
        .map(|job| serde_json::json!(job.reference()))
        .map(|mut reference| {
            reference["cluster"] = talker.reference().cluster().into();
            serde_json::from_value(reference).unwrap()
        })
        .collect();
    drop(jobs);
    if way == "CLI" {
        compare_with_squeue(count);
    }

    let jobs = all(timed(cells, first.attach_all(&references)).await);
    timed(cells, first.refresh()).await.unwrap();
    timed(cells, async { hpc(way, &["status"], &ids) }).await;
    timed(cells, first.nodes()).await.unwrap();
    timed(cells, async { hpc(way, &["gpus"], &[]) }).await;
    timed(cells, talker.logs(Log::Stdout)).await.unwrap();
    timed(cells, async { hpc(way, &["logs"], &[talker.id().clone()]) }).await;
    timed(cells, talker.why()).await.unwrap();
    timed(cells, async { hpc(way, &["why"], &[talker.id().clone()]) }).await;
    all(timed(cells, first.cancel_all(&jobs)).await);
    drop(jobs);
    talker.remove_logs().await.unwrap();
    // Accounting catches up, and the controller forgets these jobs.
    while !first.list().await.is_ok_and(|jobs| jobs.is_empty()) {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
    let past = timed(cells, first.scheduler().history(&JobQuery::ids(&ids))).await.unwrap();
    assert!(past.records.len() as u64 > count / 2);
    cells.clone()
}

#[tokio::main]
async fn main() {
    println!(
        "| Slurm {} | Jobs | attach | refresh | `hpc status` | nodes | `hpc gpus` | logs | `hpc logs` | why | `hpc why` | cancel | history |",
        variable("SLURM_LAB_VERSION")
    );
    println!("{}|", "|---".repeat(13));
    for count in std::env::args().filter_map(|arg| arg.parse().ok()) {
        // Queueing thousands of separate jobs over SSH takes minutes.
        for way in ["CLI", "REST", "SSH"].into_iter().filter(|way| *way != "SSH" || count <= 1000) {
            println!("| {way} | {count} | {} |", measure(way, count).await.join(" | "));
        }
    }
}
