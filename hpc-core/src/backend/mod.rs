//! What a backend is written with. A program that only runs jobs needs none of this.

mod commands;
mod id_spelling;
mod rules;
pub(crate) mod scheduler;
pub mod script;
pub mod shell;

pub use async_trait::async_trait;
pub use commands::Commands;
pub use id_spelling::IdSpelling;
pub use rules::{ApplyArguments, GpuRules, OptionRole, Reason, Rules, StateKeeping};
pub use scheduler::{Accepted, Capabilities, Checks, ClusterAddress, Control, JobQuery, Listing, Scheduler};

pub use crate::{
    batch::directives::{Syntax, Word},
    gpu::{GpuOption, GpuPlan, GpuUnit, Inventory},
    log_path::{LogPath, Streams},
    spec::{Feature, Layout},
    submission::{Presence, Submission},
};
