//! Plain answers: why a job waits or failed, and why a job sees no GPU.

mod doctor;
mod probe;
mod why;

pub(crate) use doctor::doctor;
pub use doctor::{Finding, NoGpuCause, Severity};
pub(crate) use probe::probe;
pub use why::{Cause, Why};
