//! The `hpc` command and the examples, on this machine and on the stand-in LSF.

mod arguments;
#[path = "../common/mod.rs"]
mod common;
mod jobs;
mod local;
mod lsf;
mod manual;
mod reasons;
mod run;
mod scripts;
