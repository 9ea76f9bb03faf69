//! A job through slurmrestd. Set `SLURMRESTD_URL`, and run `export $(scontrol token)`.

use hpc_slurm::prelude::*;

#[tokio::main]
async fn main() -> hpc_slurm::Result<()> {
    // A long run can fetch its own tokens: `SlurmRest::new(url).token(Token::from_command("scontrol", ["token"]))`.
    let client = Client::new(SlurmRest::from_env()?);
    // Paths are the cluster's, which this machine need not share.
    let spec = JobSpec::new("hostname").gpus(GpuRequest::new(1)).workdir("/tmp").stdout("/dev/null");

    println!("{}", client.preview(spec.clone()).await?.request);
    let outcome = client.submit(spec).await?.wait().await?;
    println!("{outcome} on {:?} with {:?}", outcome.record().nodes, outcome.record().gpus);
    Ok(())
}
