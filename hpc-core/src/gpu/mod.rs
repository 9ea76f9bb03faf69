//! From what a person asks for to what a scheduler is told.

mod by_queue;
mod catalogue;
pub(crate) mod check;
mod choose;
mod facts;
pub(crate) mod learnt;
mod plan;
pub(crate) mod preflight;
mod request;
mod resolve;
pub(crate) mod route;
mod seen;
mod shortfall;
pub(crate) mod survey;

pub use catalogue::Card;
pub use facts::{GpuFacts, MemorySource};
pub use plan::{GpuOption, GpuPlan, GpuUnit};
pub use request::{ComputeCapability, GpuMode, GpuRequest, GpuScope, GpuVendor};
pub use seen::SeenGpu;
pub use survey::Inventory;
