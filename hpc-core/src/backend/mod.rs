//! What a backend is written with. A program that only runs jobs needs none of this.

pub(crate) mod scheduler;
pub mod script;
pub mod shell;

pub use async_trait::async_trait;
pub use scheduler::{Accepted, Capabilities, ClusterAddress, Control, JobQuery, Listing, Scheduler};

pub use crate::{
    batch::directives::{Syntax, Word},
    gpu::{GpuOption, GpuPlan, GpuUnit, Inventory},
    log_path::{LogPath, Streams},
    spec::Layout,
    submission::{Presence, Submission},
};
