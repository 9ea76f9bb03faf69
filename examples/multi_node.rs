//! Four tasks on two nodes, each started by the scheduler's launcher. It needs a cluster.

use hpc_sdk::prelude::*;

#[tokio::main]
async fn main() -> hpc_sdk::Result<()> {
    let cluster = hpc_sdk::connect().await?;
    let spec = JobSpec::shell("echo task $SLURM_PROCID on ${SLURMD_NODENAME:-$HOSTNAME}")
        .nodes(2)
        .tasks_per_node(2)
        .gpus(GpuRequest::new(2))
        .launcher(Launcher::Srun);

    let job = cluster.submit(spec).await?;
    let outcome = job.wait().await?;
    print!("{outcome} on {:?}\n{}", outcome.record().nodes, job.logs(Log::Stdout).await?);
    job.remove_logs().await
}
