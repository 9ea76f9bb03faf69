//! Time to result, for `peers/results.py`: `results tasks COUNT PROGRAM…` or `results chain COUNT`.

mod common;

use std::time::{Instant, UNIX_EPOCH};

use common::all;
use hpc_sdk::{Pool, prelude::*};
use serde_json::{Value, json};

/// Runs one-GPU tasks on 4 GPUs.
async fn tasks(count: usize, program: &str, args: &[String]) -> Value {
    let start = Instant::now();
    let client = Pool::new(Client::new(Slurm::new()), 1).tasks_per_worker(4).into_client();
    let task = JobSpec::new(program).args(args).gpus(GpuRequest::new(1).card("a100"));
    let jobs = all(client.submit_all(std::iter::repeat_n(task, count)).await);
    let mut tenths = Vec::new();
    for tenth in jobs.chunks(count.div_ceil(10)) {
        for job in tenth {
            assert!(job.wait().await.unwrap().is_success());
        }
        tenths.push(start.elapsed().as_secs_f64());
    }
    json!({"wall_s": start.elapsed().as_secs_f64(), "tenths_s": tenths, "peak_rss_mb": common::memory("VmHWM")})
}

/// Submits each job as the one before it ends, and gives the delay with which each end was known.
async fn chain(count: usize) -> Value {
    let (client, mut delays) = (Client::new(Slurm::new()), Vec::new());
    for _ in 0..count {
        let job = client.submit(JobSpec::new("date").arg("+%s.%N").gpus(GpuRequest::new(1))).await.unwrap();
        assert!(job.wait().await.unwrap().is_success());
        let learnt = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        delays.push(learnt - job.logs(Log::Stdout).await.unwrap().trim().parse::<f64>().unwrap());
    }
    json!({"delays_s": delays})
}

#[tokio::main]
async fn main() {
    let figures = match &std::env::args().collect::<Vec<_>>()[..] {
        [_, order, count, program, args @ ..] if order == "tasks" => {
            tasks(count.parse().unwrap(), program, args).await
        }
        [_, order, count] if order == "chain" => chain(count.parse().unwrap()).await,
        _ => return eprintln!("use benches/run"),
    };
    println!("{figures}");
}
