//! From what a person asks for to what a scheduler is told.

mod catalogue;
mod choose;
mod facts;
mod plan;
pub(crate) mod preflight;
mod request;
mod resolve;
pub(crate) mod route;
mod shortfall;
pub(crate) mod survey;

pub use catalogue::Card;
pub use facts::GpuFacts;
pub use plan::{GpuOption, GpuPlan, GpuUnit};
pub use request::{ComputeCapability, GpuMode, GpuRequest, GpuScope, GpuVendor};
pub use survey::Inventory;
