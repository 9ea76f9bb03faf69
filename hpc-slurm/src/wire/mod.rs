//! The few parts of Slurm's JSON that we read, in every shape from v0.0.38 to v0.0.45.
// Without slurmrestd, only what `sacct --json` prints is read.
#![cfg_attr(not(feature = "rest"), allow(dead_code, unused_imports))]

mod inventory;
mod jobs;
mod shapes;

use serde::Deserialize;

pub(crate) use inventory::{Associations, Nodes, Partitions};
pub(crate) use jobs::{AccountedJob, LiveJob, StateOnly, history, live, states};
pub(crate) use shapes::{Number, Text};

#[derive(Deserialize)]
pub(crate) struct Reply<J> {
    pub(crate) jobs: Vec<J>,
}

/// What any reply may carry.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Envelope {
    pub(crate) meta: Meta,
    pub(crate) errors: Vec<Problem>,
}

/// The controllers, of which the first is the primary one.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pings {
    pub(crate) pings: Vec<Ping>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Ping {
    pub(crate) hostname: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Meta {
    #[serde(alias = "Slurm")]
    pub(crate) slurm: Release,
    pub(crate) client: Caller,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Release {
    pub(crate) release: Text,
    pub(crate) cluster: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Caller {
    pub(crate) user: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Problem {
    error_number: Number,
    error_code: Number,
    error: Text,
    pub(crate) description: Text,
}

impl Problem {
    pub(crate) fn code(&self) -> Option<u64> {
        self.error_number.0.or(self.error_code.0)
    }

    pub(crate) fn words(&self) -> String {
        let parts = [&*self.error, &*self.description];
        parts.iter().filter(|part| !part.is_empty()).copied().collect::<Vec<_>>().join(": ")
    }
}
