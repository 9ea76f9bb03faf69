//! This SDK's side of `peers/`: it reads an order a line, and answers each with its figures.

mod common;

use std::time::{Instant, UNIX_EPOCH};

use common::{all, variable};
use futures_util::{StreamExt, future::join_all, stream};
use hpc_sdk::prelude::*;
use serde_json::json;

/// The least that a client of slurmrestd can do.
async fn post_all(name: &str, count: u64) {
    let url = format!("{}/slurm/{}/job/submit", variable("SLURMRESTD_URL"), variable("SLURMRESTD_API"));
    let (http, token) = (
        reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
        variable("SLURM_LAB_JWT"),
    );
    let post = async |number: u64| {
        let job = json!({
            "name": name, "partition": "gpu", "tres_per_node": "gres/gpu:1", "memory_per_node": 1000 + number, "hold": true,
            "environment": ["PATH=/bin"], "current_working_directory": "/tmp",
        });
        let body = json!({"script": format!("#!/bin/sh\n/bin/echo arg{number}\n"), "job": job}).to_string();
        let request =
            http.post(&url).header("X-SLURM-USER-TOKEN", &token).header("Content-Type", "application/json");
        request.body(body).send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
    };
    stream::iter(0..count).for_each_concurrent(8, post).await;
}

/// Of this process and its children, in steps of 10 ms.
fn cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    stat.rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(4)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

#[tokio::main]
async fn main() {
    let [_, backend, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return eprintln!("use benches/run");
    };
    let client = if backend == "cli" { Client::new(Slurm::new()) } else { Client::new(common::rest()) };
    let spec = |program: &str, arg: String| {
        JobSpec::new(program).arg(arg).name(name).queue("gpu").gpus(GpuRequest::new(1))
    };
    let held = |number: u64, more: u64| {
        spec("/bin/echo", format!("arg{number}")).memory(Memory::mib(1000 + more)).hold(true)
    };
    let mut jobs = Vec::new();
    for line in std::io::stdin().lines() {
        let (line, mut figures) = (line.unwrap(), json!({}));
        let (cpu, start) = (cpu_seconds(), Instant::now());
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["distinct", count] if backend == "http" => post_all(name, count.parse().unwrap()).await,
            ["distinct", count] => {
                jobs = all(client
                    .submit_all((0..count.parse().unwrap()).map(|number| held(number, number)))
                    .await)
            }
            ["sweep", count] => {
                jobs = all(client.submit_all((0..count.parse().unwrap()).map(|number| held(number, 0))).await)
            }
            ["attach", ref ids @ ..] => {
                jobs = all(client.jobs(ids.iter().map(|id| id.parse::<JobId>().unwrap())).await);
                // The peak memory from here on is that of the refresh.
                std::fs::write("/proc/self/clear_refs", "5").unwrap();
            }
            ["refresh"] => {
                client.refresh().await.unwrap();
                figures["waiting"] = jobs.iter().filter(|job| job.state() == JobState::Held).count().into();
            }
            ["watch", ref scripts @ ..] => {
                let learn = async |script: &&str| {
                    assert!(
                        client
                            .submit(spec("/bin/sh", (*script).into()))
                            .await
                            .unwrap()
                            .wait()
                            .await
                            .unwrap()
                            .is_success()
                    );
                    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
                };
                figures["learnt"] = join_all(scripts.iter().map(learn)).await.into();
            }
            _ => panic!("{line}"),
        }
        figures["wall_s"] = start.elapsed().as_secs_f64().into();
        figures["cpu_s"] = (cpu_seconds() - cpu).into();
        figures["peak_rss_mb"] = common::memory("VmHWM").into();
        println!("{figures}");
    }
}
