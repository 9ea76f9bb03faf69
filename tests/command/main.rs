//! The `hpc` command and the examples, on this machine and on the stand-in LSF.

#[path = "../common/mod.rs"]
mod common;
mod local;
mod lsf;
mod manual;
mod scripts;
