//! The cost of one key beside a million others: `cargo bench --bench store`.

mod common;

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Instant, UNIX_EPOCH},
};

use common::all;
use hpc_sdk::{prelude::*, testing::FakeCluster};

const STORED: usize = 1_000_000;
const SAMPLES: usize = 9;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

fn step(number: usize) -> JobSpec {
    JobSpec::new("work").arg(number.to_string()).hold(true).key(format!("run/step-{number}"))
}

/// Prints the median time and the most heap of some work, each time by a client that has only just started.
async fn measure(what: &str, new_client: impl Fn() -> Client, work: impl AsyncFn(&Client, usize)) {
    let (mut times, mut heap) = (Vec::new(), 0.0_f32);
    for sample in 0..SAMPLES {
        HEAP.reset_peak_usage();
        let (start, before, client) = (Instant::now(), HEAP.current_usage_as_mb(), new_client());
        work(&client, sample).await;
        times.push(start.elapsed());
        heap = heap.max(HEAP.peak_usage_as_mb() - before);
        client.shutdown().await;
    }
    times.sort();
    println!("  {what}: {:.1?}, {heap:.1} MB", times[SAMPLES / 2]);
}

async fn measure_all(new_client: impl Fn() -> Client) {
    measure("a submission with a new key", &new_client, async |client, sample| {
        client.submit(step(STORED + sample)).await.unwrap();
    })
    .await;
    measure("a look-up", &new_client, async |client, sample| {
        client.job_for_key(&format!("run/step-{}", sample * 99_991)).await.unwrap().unwrap();
    })
    .await;
}

/// Separate submissions, which would take long to make one by one. Their ids are above any that the fake gives.
fn write_journal_of_format_1(state: &Path) {
    let folder = state.join(format!("journal/{}@fake", fs::metadata(state).unwrap().uid()));
    fs::create_dir_all(&folder).unwrap();
    let mut journal = BufWriter::new(File::create(folder.join("1.v1.jsonl")).unwrap());
    let at = serde_json::json!({"secs_since_epoch": UNIX_EPOCH.elapsed().unwrap().as_secs(), "nanos_since_epoch": 0});
    for number in 0..STORED {
        let start = format!(r#""tag":"hpc:job:0123456789ab:{number}","at":{at}"#);
        let key = format!(r#"{{"name":"run/step-{number}","digest":"{number:032x}","index":0}}"#);
        writeln!(journal, r#"{{"intent":{{{start},"packed":false,"keys":[{key}]}}}}"#).unwrap();
        writeln!(journal, r#"{{"accepted":{{{start},"id":"{}","streams":[]}}}}"#, number + STORED).unwrap();
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    for is_packed in [true, false] {
        let (cluster, state) = (FakeCluster::new(), tempfile::tempdir().unwrap());
        let new_client =
            || Client::with_profile(cluster.clone(), Profile::default().state_folder(state.path()));
        let client = new_client();
        if is_packed {
            let start = Instant::now();
            all(client.submit_all((0..STORED).map(step)).await);
            println!("{STORED} keys in arrays, submitted in {:.1?}", start.elapsed());
        } else {
            write_journal_of_format_1(state.path());
            let start = Instant::now();
            client.job_for_key("none").await.unwrap();
            println!("{STORED} keys of separate jobs, read from format 1 in {:.1?}", start.elapsed());
        }
        client.shutdown().await;
        measure_all(new_client).await;
    }
}
