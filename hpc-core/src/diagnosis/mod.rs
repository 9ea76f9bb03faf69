//! Plain answers: why a job waits or failed, and why a job sees no GPU.

mod doctor;
mod probe;
mod why;

pub use doctor::{Finding, NoGpuCause, Severity};
pub use why::{Cause, Why};
