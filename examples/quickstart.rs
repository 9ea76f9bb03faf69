//! Runs one GPU job on the scheduler that is found, or else on this machine.

use std::time::Duration;

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let cluster = Connect::new().pretend_gpus("a100", 2).open().await?;
    println!("Using the {} backend, because {}.", cluster.backend, cluster.reason);
    if cluster.has_pretend_gpus {
        println!("This machine has no GPU to use, so two pretend ones are declared.");
    }

    let spec =
        JobSpec::shell(r#"echo "Hello from $HOSTNAME, with GPU $CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES""#)
            .name("quickstart")
            .gpus(GpuRequest::new(1))
            .time_limit(Duration::from_secs(120));
    let job = cluster.submit(spec).await?;
    let outcome = job.wait().await?;

    print!("{}", job.logs(Log::Stdout).await?);
    println!("Job {} is {outcome}.", job.id());
    job.remove_logs().await
}
