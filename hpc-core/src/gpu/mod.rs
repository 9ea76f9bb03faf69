//! From what a person asks for to what a scheduler is told.

mod plan;
mod request;

pub use plan::{GpuOption, GpuPlan, GpuUnit};
pub use request::{ComputeCapability, GpuMode, GpuRequest, GpuScope, GpuVendor};
