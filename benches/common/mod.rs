//! What the benchmarks share.
#![allow(dead_code)]

use std::process::Command;

use hpc_sdk::prelude::*;

/// A figure of /proc/self/status, such as `VmHWM`, in MiB.
pub(crate) fn memory(name: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once(name).unwrap().1.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use benches/run"))
}

pub(crate) fn rest() -> SlurmRest {
    SlurmRest::new(variable("SLURMRESTD_URL")).token(Token::new(variable("SLURM_LAB_JWT")))
}

pub(crate) fn all<T>(results: Vec<hpc_sdk::Result<T>>) -> Vec<T> {
    results.into_iter().map(Result::unwrap).collect()
}

/// A new client by `CLI`, `REST` or `SSH`.
pub(crate) fn client(way: &str) -> Client {
    match way {
        "CLI" => Client::new(Slurm::new()),
        "REST" => Client::new(rest()),
        _ => Client::new(Slurm::new().runner(Ssh::new("lab").config_file(variable("HPC_TEST_SSH_CONFIG")))),
    }
}

/// The command, by one of those ways.
pub(crate) fn hpc(way: &str) -> Command {
    let mut hpc = Command::new(env!("CARGO_BIN_EXE_hpc"));
    match way {
        "CLI" => &mut hpc,
        "REST" => hpc.args(["--scheduler", "slurm-rest"]).env("SLURM_JWT", variable("SLURM_LAB_JWT")),
        _ => hpc.args(["--ssh", "lab"]),
    };
    hpc
}

/// Runs a command, and gives what it printed.
pub(crate) fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
