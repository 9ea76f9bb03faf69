//! One task cannot use the cores of two nodes. Here is the refusal, and three layouts that work. It needs a cluster.

use hpc_sdk::prelude::*;

async fn run(cluster: &Client, title: &str, spec: JobSpec) -> hpc_sdk::Result<()> {
    let job = cluster.submit(spec).await?;
    let (outcome, output) = (job.wait().await?, job.logs(Log::Stdout).await?);
    println!(
        "{title}: {outcome} on {} nodes, {} lines",
        outcome.record().nodes.len(),
        output.lines().count()
    );
    output.lines().filter(|line| line.starts_with("inner")).for_each(|line| println!("  {line}"));
    job.remove_logs().await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let cluster = hpc_sdk::connect().await?;
    let cores = cluster.nodes().await?.iter().map(|node| node.cpus).min().unwrap_or(1);
    let wide = JobSpec::new("hostname").nodes(2).tasks(2 * cores).launcher(Launcher::Srun);
    if std::env::args().any(|arg| arg == "--inner") {
        return Ok(run(&cluster, "inner", wide).await?);
    }

    if let Err(refusal) =
        cluster.submit(JobSpec::new("hostname").nodes(2).tasks(1).cpus_per_task(2 * cores)).await
    {
        println!("{refusal}");
    }
    run(&cluster, "threads", JobSpec::new("hostname").cpus_per_task(cores)).await?;
    run(&cluster, "tasks", wide).await?;

    // The outer job holds a core while it waits, so an argument can name another queue for it.
    let outer = JobSpec::new(std::env::current_exe()?.to_string_lossy()).arg("--inner");
    Ok(run(&cluster, "nested", std::env::args().skip(1).fold(outer, JobSpec::queue)).await?)
}
