//! A small workflow engine: `workflow_engine [FOLDER [GRAPH.json]]`.
//!
//! It runs a graph in FOLDER on whatever scheduler is at hand. On a cluster, starting it again with the same
//! folder resumes the run. Ctrl-C cancels its jobs.

mod engine;
mod graph;

use std::{error::Error, fs, io, path::Path, process::ExitCode, time::UNIX_EPOCH};

use hpc_sdk::prelude::*;

type Fallible<T> = Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> ExitCode {
    start().await.unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}

async fn start() -> Fallible<ExitCode> {
    let mut args = std::env::args().skip(1);
    let named = args.next();
    let folder = std::path::absolute(named.clone().unwrap_or(format!("workflow-{}", std::process::id())))?;
    let steps = match args.next() {
        Some(path) => serde_json::from_str(&hpc_sdk::text::read_file(path.as_ref(), 1 << 28).await?)?,
        None => graph::built_in(),
    };

    let label = run_name(&folder)?;
    let cluster = Connect::new().label(&label).pretend_gpus("a100", 2).open().await?;
    let pretence = if cluster.has_pretend_gpus { ", with pretend GPUs" } else { "" };
    println!("{label} in {}, on {}{pretence}", folder.display(), cluster.backend);

    let last = tokio::select! {
        last = engine::run(&cluster, steps, &folder) => last?,
        _ = tokio::signal::ctrl_c() => {
            println!("cancelled {:?}", cluster.cancel_labelled(&label).await?);
            return Ok(ExitCode::from(130));
        }
    };
    if let Some(job) = last {
        print!("{}", job.logs(Log::Stdout).await?);
    }
    if named.is_none() {
        fs::remove_dir_all(folder)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The name is kept in the folder, so that a folder that was emptied starts a new run.
fn run_name(folder: &Path) -> io::Result<String> {
    let file = folder.join("run-name");
    if !file.exists() {
        fs::create_dir_all(folder)?;
        fs::write(&file, format!("workflow-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_micros()))?;
    }
    fs::read_to_string(file)
}
