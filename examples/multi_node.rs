//! Four ranks on two nodes, one for each GPU, with the variables that PyTorch reads. It needs a cluster.

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let cluster = hpc_sdk::connect().await?;
    let spec = JobSpec::shell("echo rank $RANK on node $NODE_RANK, with GPUs $CUDA_VISIBLE_DEVICES")
        .nodes(2)
        .gpus(GpuRequest::new(2))
        .distributed(true);
    let job = cluster.submit(spec).await?;
    let outcome = job.wait().await?;
    print!("{outcome} on {:?}\n{}", outcome.record().nodes, job.logs(Log::Stdout).await?);
    job.remove_logs().await
}
