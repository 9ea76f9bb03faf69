//! What needs no cluster, at a usual size and beyond: `cargo bench --bench offline`.

mod common;

use std::time::{Duration, Instant};

use common::{all, memory};
use hpc_sdk::{
    Family, Node, NodeGpus, Submission,
    backend::{Inventory, JobQuery},
    batch::{self, Source},
    prelude::*,
    runner::Output,
    testing::{FakeCluster, ScriptedRunner},
};

/// The C library keeps freed memory, so what is in use is counted here.
#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

async fn through_the_fake(count: usize) {
    let cluster = FakeCluster::new();
    let (start, client) = (Instant::now(), Client::new(cluster.clone()));
    let jobs =
        all(client.submit_all((0..count).map(|number| JobSpec::new("work").arg(number.to_string()))).await);
    for job in &jobs {
        assert!(job.wait().await.unwrap().is_success());
    }
    let (time, held) = (start.elapsed(), HEAP.current_usage_as_mb());
    drop(jobs);
    tokio::time::sleep(Duration::from_secs(60)).await;
    let dropped = HEAP.current_usage_as_mb();
    drop(client);
    let [held, dropped] = [held, dropped].map(|heap| heap - HEAP.current_usage_as_mb());
    println!(
        "{count} jobs through the fake cluster: {time:.2?}, {:.0} MB; the client holds {held:.1} MB, and {dropped:.1} MB with no handles",
        memory("VmHWM")
    );
}

fn resolve(count: usize) {
    let cards = ["a100", "a100_80gb", "v100", "h100", "l40s", "t4", "mi250", "1g.10gb"];
    let node = |number: usize| {
        let features =
            [format!("rack{}", number / 40), format!("gpumem{}g", [16, 32, 40, 80][number / 8 % 4])];
        Node::new(format!("n{number:05}"), 64)
            .queue(format!("q{}", number % 5))
            .features(features)
            .gpus(NodeGpus::new(cards[number % 8], 4))
    };
    let (nodes, profile) = ((0..count).map(node).collect::<Vec<_>>(), Profile::default());
    let start = Instant::now();
    let inventory = Inventory::new(&nodes, Vec::new(), &profile);
    let surveyed = start.elapsed();
    for gpus in
        [GpuRequest::new(1), GpuRequest::new(2).card("A100"), GpuRequest::new(1).memory(Memory::gib(40))]
    {
        let start = Instant::now();
        (0..20).for_each(|_| {
            drop(
                Submission::resolve(
                    JobSpec::new("work").gpus(gpus.clone()),
                    &Slurm::rules(),
                    &profile,
                    Some(&inventory),
                )
                .unwrap(),
            )
        });
        println!("{count} nodes, surveyed in {surveyed:.1?}: {gpus} in {:.0?}", start.elapsed() / 20);
    }
}

async fn read_bjobs(count: usize) {
    let row = |number| {
        let times =
            r#""SUBMIT_TIME":"Jan  7 09:59","START_TIME":"Jan  7 10:00","FINISH_TIME":"Jan  7 11:00 L""#;
        format!(
            r#"{{"JOBID":"{number}","JOBINDEX":"0","STAT":"RUN","JOB_NAME":"fit","EXEC_HOST":"4*a","GPU_ALLOC":"a:0,1","MAX_MEM":"9 Mbytes",{times}}}"#
        )
    };
    let reply = format!(r#"{{"RECORDS":[{}]}}"#, (1..=count).map(row).collect::<Vec<_>>().join(","));
    let (lsf, start) =
        (Lsf::new().runner(ScriptedRunner::new().reply("bjobs", Output::new(0, reply, ""))), Instant::now());
    assert_eq!(lsf.jobs(&JobQuery::mine()).await.unwrap().records.len(), count);
    println!("a bjobs reply of {count} jobs: {:.1?}", start.elapsed());
}

fn convert(lines: usize) {
    let script =
        include_str!("../examples/gpu_job.sh").to_owned() + &"./step --input \"$DATA\" >>log\n".repeat(lines);
    let start = Instant::now();
    batch::convert(Source::new(&script), Family::Lsf, &Profile::default()).unwrap();
    println!("reading and converting a script of {lines} lines: {:.1?}", start.elapsed());
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    for count in [10_000, 100_000, 1_000_000] {
        for _ in 0..3 {
            through_the_fake(count).await;
        }
    }
    [500, 5000].into_iter().for_each(resolve);
    for count in [10_000, 100_000] {
        read_bjobs(count).await;
    }
    [1000, 10_000].into_iter().for_each(convert);
}
