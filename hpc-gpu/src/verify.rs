use std::fmt;

use hpc_core::{GpuMode, GpuRequest, GpuScope};

use crate::{ComputeMode, Device, Partition};

/// Whether the visible GPUs meet a request. `Display` lists what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// The visible devices.
    pub devices: Vec<Device>,
    /// How they fall short.
    pub differences: Vec<String>,
}

impl Verdict {
    pub(crate) fn of(devices: Vec<Device>, request: &GpuRequest) -> Self {
        let is_on_one_host = || crate::Allocation::current().is_none_or(|job| job.hosts.len() <= 1);
        let least = if request.scope != GpuScope::Job || is_on_one_host() { request.count } else { 1 };
        let too_few = (devices.len() < least as usize)
            .then(|| format!("{} visible, and {least} asked for", devices.len()));
        let shortfall = |device: &Device| {
            let by_mode = match (device.compute_mode, request.mode) {
                (Some(ComputeMode::Prohibited), _) => Some("no process may use it"),
                (Some(ComputeMode::Default), GpuMode::ExclusiveProcess) => {
                    Some("it is not in exclusive-process mode")
                }
                (Some(ComputeMode::ExclusiveProcess), GpuMode::Dedicated | GpuMode::Shared) => {
                    Some("only one process may use it")
                }
                _ => None,
            };
            let is_a_part =
                matches!(device.partition, Some(Partition::Amd { .. })) && !request.cards.is_empty();
            let by_partition = is_a_part.then_some("it is a partition of a card");
            device
                .facts()
                .shortfall(request)
                .or(by_partition)
                .or(by_mode)
                .map(|why| format!("{}: {why}", device.name))
        };
        let mut differences: Vec<String> =
            too_few.into_iter().chain(devices.iter().filter_map(shortfall)).collect();
        differences.dedup();
        Self { devices, differences }
    }

    /// Whether there are enough devices, and each is what was asked for.
    pub fn is_met(&self) -> bool {
        self.differences.is_empty()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_met() {
            f.write_str("the visible GPUs meet the request")
        } else {
            f.write_str(&self.differences.join("; "))
        }
    }
}
