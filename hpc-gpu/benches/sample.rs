//! A warm sample against running nvidia-smi. It needs an NVIDIA GPU.

use std::{
    process::Command,
    time::{Duration, Instant},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut sampler = hpc_gpu::Host::new().sample(Duration::ZERO).await?;
    if sampler.next().await?.is_empty() {
        return Err("there is no GPU to sample".into());
    }
    let start = Instant::now();
    for _ in 0..200 {
        sampler.next().await?;
    }
    let (ours, start) = (start.elapsed() / 200, Instant::now());
    for _ in 0..20 {
        Command::new("nvidia-smi")
            .args(["--query-gpu=memory.used,memory.free,utilization.gpu,power.draw", "--format=csv"])
            .output()?;
    }
    let theirs = start.elapsed() / 20;
    println!(
        "a sample takes {ours:.1?}, and nvidia-smi {theirs:.1?}: {:.0} times as long",
        theirs.div_duration_f64(ours)
    );
    Ok(())
}
