//! What to run.

use std::collections::HashSet;

use hpc_sdk::prelude::*;
use serde::Deserialize;

/// In a graph's file: `{"name": "fit", "command": "./fit", "needs": ["prepare"], "gpus": 1, "memory_mib": 512}`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Step {
    pub(crate) name: String,
    command: String,
    #[serde(default)]
    needs: Vec<String>,
    #[serde(default)]
    gpus: u32,
    pub(crate) memory_mib: u64,
}

impl Step {
    fn new(name: &str, command: &str, needs: &[String], gpus: u32) -> Self {
        Self { name: name.into(), command: command.into(), needs: needs.into(), gpus, memory_mib: 256 }
    }

    pub(crate) fn is_ready(&self, done: &HashSet<String>) -> bool {
        self.needs.iter().all(|name| done.contains(name))
    }

    /// Steps that need the same resources differ only in their command and log, so they are packed.
    pub(crate) fn spec(&self) -> JobSpec {
        let spec = JobSpec::shell(&self.command).name("workflow").stdout(format!("{}.log", self.name));
        let spec = spec.memory(Memory::mib(self.memory_mib));
        if self.gpus > 0 { spec.gpus(GpuRequest::new(self.gpus)) } else { spec }
    }
}

/// Prepare, a sweep on GPUs, and reduce.
pub(crate) fn built_in() -> Vec<Step> {
    let names: Vec<String> = (1..=4).map(|number| format!("train-{number}")).collect();
    let train = |(number, name): (u32, &String)| {
        let command = format!("echo $(( $(cat data) * {number} )) >{name}.score");
        Step::new(name, &command, &["prepare".into()], 1)
    };
    let mut steps = vec![Step::new("prepare", "echo 7 >data", &[], 0)];
    steps.extend((1..).zip(&names).map(train));
    steps.push(Step::new("reduce", "echo best score: $(sort -n *.score | tail -n 1)", &names, 0));
    steps
}
