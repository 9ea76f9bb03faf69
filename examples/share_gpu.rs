//! Can two users share a GPU on LSF? This prints the bsub line of each mode, and needs no LSF.

use hpc_lsf::prelude::*;

#[tokio::main]
async fn main() {
    let client = Client::new(Lsf::new());
    let gpu = || GpuRequest::new(1);
    let modes = [
        (
            gpu().mode(GpuMode::Shared).memory(Memory::gib(10)),
            "Other users may be on the card. The memory is reserved, not enforced.",
        ),
        (gpu(), "The job's own card, for any number of its processes."),
        (
            gpu().mode(GpuMode::ExclusiveProcess),
            "One process alone, so never two users. Older sites call it ngpus_excl_p.",
        ),
        (gpu().mode(GpuMode::Mps), "One user's processes share the card through MPS."),
    ];
    for (gpus, meaning) in modes {
        println!("{}: {meaning}", gpus.mode);
        match client.preview(JobSpec::new("train").gpus(gpus)).await {
            Ok(preview) => println!("  {}", preview.request),
            Err(refusal) => println!("  {refusal}"),
        }
    }
}
