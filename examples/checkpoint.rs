//! Training in an Apptainer container that saves its state before the time limit, and goes on in a new attempt.
//!
//! `train.py` must write a checkpoint on SIGUSR1 and exit with 99, and read one at the start.

use std::time::Duration;

use hpc_slurm::prelude::*;

/// `wait` returns early when the trap runs, and the second one gives the program's own code.
const SCRIPT: &str = r#"#!/bin/bash
apptainer exec --nv "$1" python train.py --checkpoint state.pt &
trap 'kill -USR1 $!; warned=1' USR1
wait $!; code=$?
if [ -n "$warned" ]; then wait $!; code=$?; fi
if [ $code = 99 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
"#;

#[tokio::main]
async fn main() -> hpc_slurm::Result<()> {
    let spec = JobSpec::script(SCRIPT)
        .arg(std::env::args().nth(1).unwrap_or("pytorch.sif".into()))
        .name("train")
        .gpus(GpuRequest::new(1).memory(Memory::gib(40)))
        .time_limit(Duration::from_secs(4 * 3600))
        .warning(Signal::Usr1, Duration::from_secs(300))
        .requeue(true)
        .native(Native::slurm("--open-mode=append"));

    let mut events = Client::new(Slurm::new()).submit(spec).await?.events();
    while let Some(event) = events.next().await {
        match event {
            Event::Changed(job) => println!("attempt {}: {}", job.attempt + 1, job.state),
            Event::Ended(outcome) => println!("{outcome}"),
            _ => {}
        }
    }
    Ok(())
}
