//! What the benchmarks share.
#![allow(dead_code)]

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
