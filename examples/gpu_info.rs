//! Inside a job: how many GPUs do I have, and what are they? `gpu_job.sh` is a script that runs this.

use hpc_gpu::{Allocation, GpuVendor, Host};

#[tokio::main]
async fn main() -> hpc_gpu::Result<()> {
    if let Some(job) = Allocation::current() {
        println!("job {} on {:?} was given GPUs {:?}", job.id, job.hosts, job.gpus);
    }
    let host = Host::new();
    let devices = host.visible().await?;
    println!("{} GPUs are visible", devices.len());
    devices.iter().for_each(|device| println!("{device:#?}"));

    if devices.iter().any(|device| device.vendor == GpuVendor::Nvidia) {
        host.cuda_properties().await?.iter().for_each(|properties| println!("{properties:#?}"));
    }
    Ok(())
}
