//! A sweep. The specs differ only in their arguments, so they travel as one array.

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let cluster = Connect::new().pretend_gpus("a100", 2).open().await?;
    let rates = ["0.1", "0.03", "0.01", "0.003"];
    let specs = rates.map(|rate| JobSpec::new("echo").args(["trained at", rate]).gpus(GpuRequest::new(1)));

    for job in cluster.submit_all(specs).await {
        let job = job?;
        print!("{} {}: {}", job.id(), job.wait().await?, job.logs(Log::Stdout).await?);
        job.remove_logs().await?;
    }
    Ok(())
}
