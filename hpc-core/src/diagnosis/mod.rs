//! Plain answers: why a job waits or failed, and why a job sees no GPU.

mod causes;
mod doctor;
mod measure;
mod probe;
mod why;

pub use causes::SharedCause;
pub(crate) use doctor::doctor;
pub use doctor::{Finding, NoGpuCause, Severity};
pub(crate) use measure::measure_gpus;
pub(crate) use probe::probe;
pub use why::{Cause, Why};
