//! What a backend is written with. A program that only runs jobs needs none of this.
//!
//! A backend implements [`Scheduler`], and describes its kind of scheduler in [`Rules`]. It turns a [`Submission`] into a
//! request, with the [job script](script) as the program, and the scheduler's replies into a [`Listing`]. The
//! [`Client`](crate::Client) does the rest. With the `testing` feature, `conformance_suite!` tests the result.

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
    container::{Container, ResolvedMount},
    gpu::{GpuOption, GpuPlan, GpuUnit, Inventory},
    log_path::{LogPath, Streams},
    spec::{Feature, Layout},
    submission::{Presence, Submission},
};
