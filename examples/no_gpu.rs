//! "No supported GPU device": which of four causes is it? Takes a number of GPUs and a card, both optional.

use std::time::Duration;

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let mut spec = JobSpec::new("matlab").args(["-batch", "gpuDevice"]);
    if let Some(count) = args.next() {
        spec = spec.gpus(args.fold(GpuRequest::new(count.parse()?), GpuRequest::card));
    }

    let cluster = hpc_sdk::connect().await?;
    let mut findings = cluster.doctor(Some(&spec)).await;
    // If the request is sound, only a job on a node can tell more.
    if findings.iter().all(|finding| finding.cause.is_none()) {
        findings.push(cluster.probe(&spec, Duration::from_secs(300)).await);
    }
    findings.iter().for_each(|finding| println!("{finding}"));
    println!("cause: {:?}", findings.iter().find_map(|finding| finding.cause));
    Ok(())
}
