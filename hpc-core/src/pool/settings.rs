//! What the tasks of a group have in common, and the job that a worker for them is.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    AllocatedGpus, EnvValue, Error, GpuMode, GpuScope, HostMemory, JobId, JobRecord, JobSpec, JobState,
    Program, Result,
    backend::{OptionRole, Rules, script::without_comments},
};

/// Variables that differ between two shells of one user, and do not change what a program computes.
#[rustfmt::skip]
const SESSION_VARIABLES: [&str; 20] = [
    "CLICOLOR", "COLORTERM", "COLUMNS", "DISPLAY", "GPG_TTY", "HPC_PROFILE", "HPC_SCHEDULER", "KRB5CCNAME", "LINES",
    "LS_COLORS", "NO_COLOR", "OLDPWD", "PS1", "PWD", "SHLVL", "STY", "TERM", "WINDOWID", "XAUTHORITY", "_",
];
const SESSION_PREFIXES: [&str; 7] =
    ["DBUS_", "MOTD_", "SSH_", "TERM_PROGRAM", "TMUX", "VSCODE_", "XDG_SESSION_"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    /// A task's spec, less all that sets it apart from others. Its secrets are not stored.
    pub(super) task: JobSpec,
    /// How many tasks a worker runs at once.
    pub(super) slots: u32,
    pub(super) worker_time_limit: Option<Duration>,
    /// The environment that the tasks are to inherit. Values may be secret, so only a part of a digest of each is stored.
    environment: BTreeMap<String, u32>,
    /// The spec's variables that have the submitter's own values, which are therefore not stored either.
    passed_on: BTreeSet<String>,
}

/// Collects what a value feeds to a hash, secrets included.
#[derive(Default)]
struct Digest(Vec<u8>);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        self.uuid().as_u64_pair().0
    }
}

impl Digest {
    fn of(value: impl Hash) -> Self {
        let mut digest = Self::default();
        value.hash(&mut digest);
        digest
    }

    fn uuid(&self) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_OID, &self.0)
    }
}

fn own_environment(passed_on: &BTreeSet<String>) -> BTreeMap<String, u32> {
    let mut variables = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let is_of_session = SESSION_VARIABLES.contains(&&*name)
            || SESSION_PREFIXES.iter().any(|start| name.starts_with(start));
        if !is_of_session || passed_on.contains(&*name) {
            variables.insert(name.into_owned(), Digest(value.into_encoded_bytes()).finish() as u32);
        }
    }
    variables
}

fn is_own(name: &str, value: &EnvValue) -> bool {
    std::env::var(name).is_ok_and(|own| value.expose() == Some(&own))
}

/// Whether the worker is given a variable that all of a batch's tasks have, so that its table leaves that out.
pub(super) fn is_set_by_worker(spec: &JobSpec, name: &str, value: &EnvValue) -> bool {
    // Modules and set-up lines come after the variables, and may read or change them.
    value.is_secret() || is_own(name, value) || !spec.modules.is_empty() || !spec.setup.is_empty()
}

fn refuse(field: &str, cause: &str) -> Result<()> {
    Err(Error::unsupported(field, cause).with_hint("leave it out, or submit this job without the pool"))
}

impl Settings {
    pub(super) fn new(
        spec: &JobSpec,
        rules: &Rules,
        slots: u32,
        worker_time_limit: Option<Duration>,
    ) -> Result<Self> {
        for (field, count) in
            [("nodes", spec.nodes), ("tasks", spec.tasks), ("tasks_per_node", spec.tasks_per_node)]
        {
            if count > Some(1) {
                refuse(field, "a task of a pool is one process on one node")?;
            }
        }
        if spec.launcher.is_some() {
            refuse("launcher", "a pool starts each task itself")?;
        }
        if spec
            .native
            .iter()
            .any(|option| matches!((rules.role_of)(option), OptionRole::Stdout | OptionRole::Stderr))
        {
            refuse("native", "only the scheduler can fill in its own pattern for a log")?;
        }
        if slots > 1
            && spec.gpus.as_ref().is_some_and(|gpus| matches!(gpus.mode, GpuMode::Shared | GpuMode::Mps))
        {
            return Err(Error::unsupported(
                "gpus.mode",
                "a worker cannot divide its share of a GPU among several tasks",
            )
            .with_hint("run one task on each worker"));
        }
        if worker_time_limit.is_some() && spec.time_limit > worker_time_limit {
            refuse("time_limit", "it is longer than that of the pool's workers")?;
        }

        let mut task = spec.clone();
        (task.program, task.args) = (Program::Command("task".into()), Vec::new());
        (task.name, task.label, task.array, task.requeue, task.script_file) = Default::default();
        (task.stdin, task.stdout, task.stderr) = Default::default();
        let passed_on: BTreeSet<String> = spec
            .env
            .iter()
            .filter(|(name, value)| is_own(name, value))
            .map(|(name, _)| name.clone())
            .collect();
        task.env.retain(|name, value| is_set_by_worker(spec, name, value) && !passed_on.contains(name));
        Ok(Self { task, slots, worker_time_limit, environment: own_environment(&passed_on), passed_on })
    }

    /// The name of the group's folder.
    pub(super) fn name(&self) -> String {
        format!(
            "{:016x}",
            Digest::of((&self.task, self.slots, self.worker_time_limit, &self.environment, &self.passed_on))
                .finish()
        )
    }

    /// The variables that a worker from this process would not have as the tasks' submitter meant them.
    pub(super) fn differences_here(&self) -> Vec<String> {
        let here = own_environment(&self.passed_on);
        let is_renewed_token = |name: &String| {
            (name.contains("TOKEN") || name.contains("JWT"))
                && here.contains_key(name)
                && self.environment.contains_key(name)
        };
        let names: BTreeSet<&String> = here.keys().chain(self.environment.keys()).collect();
        let changed = names
            .into_iter()
            .filter(|name| here.get(*name) != self.environment.get(*name) && !is_renewed_token(name));
        let secrets = self.task.env.iter().filter(|(_, value)| value.expose().is_none());
        changed.chain(secrets.map(|(name, _)| name)).cloned().collect()
    }

    pub(super) fn workers_for(&self, tasks: usize) -> u32 {
        u32::try_from(tasks).unwrap_or(u32::MAX).div_ceil(self.slots.max(1))
    }

    /// The time limits to ask for, the best first. A queue may allow no more than one task takes.
    pub(super) fn time_limits(&self) -> Vec<Option<Duration>> {
        match (self.worker_time_limit, self.task.time_limit) {
            (None, Some(limit)) => {
                let enough = limit + Duration::from_secs(60);
                vec![Some((enough * 4).max(Duration::from_secs(3600))), Some(enough), Some(limit)]
            }
            (limit, _) => vec![limit],
        }
    }

    /// A worker's job, which has the resources of as many tasks as it runs at once.
    pub(super) fn worker(&self) -> JobSpec {
        let mut spec = self.task.clone().name(super::WORKER_NAME).label(super::WORKER_NAME);
        spec.program =
            Program::Script(format!("#!/bin/bash -p\n{}", without_comments(include_str!("worker.sh"))));
        for name in &self.passed_on {
            spec.env.extend(std::env::var(name).map(|value| (name.clone(), EnvValue::secret(value))));
        }
        if self.slots > 1 {
            spec.cpus_per_task = Some(spec.cpus_per_task.unwrap_or(1).saturating_mul(self.slots));
            if let Some(HostMemory::PerNode(size) | HostMemory::PerTask(size)) = spec.memory {
                spec.memory = Some(HostMemory::PerNode(size * self.slots));
            }
            if let Some(gpus) = &mut spec.gpus {
                (gpus.count, gpus.scope) = (gpus.count.saturating_mul(self.slots), GpuScope::Node);
            }
        }
        spec
    }

    /// What the records of all the group's tasks have in common.
    pub(super) fn record(&self) -> JobRecord {
        let mut record = JobRecord::new(JobId::new(1), JobState::Pending);
        let gpus = self.task.gpus.iter().map(|gpus| AllocatedGpus::new(None, gpus.count));
        record.requested_gpus = gpus.collect();
        record.gpus.clone_from(&record.requested_gpus);
        (record.queue, record.account) = (self.task.queue.clone(), self.task.account.clone());
        (record.time_limit, record.cpus) = (self.task.time_limit, Some(self.task.cpus_per_task.unwrap_or(1)));
        record
    }
}
