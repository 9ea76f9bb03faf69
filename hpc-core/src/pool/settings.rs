//! What the tasks of a group have in common, and the job that a worker for them is.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    AllocatedGpus, Error, GpuMode, GpuScope, HostMemory, JobId, JobRecord, JobSpec, JobState, Program,
    Result,
    backend::{OptionRole, Rules, script::without_comments},
};

/// Variables that differ between two shells of one user, and do not change what a program computes.
const SESSION_VARIABLES: [&str; 24] = [
    "COLORTERM",
    "COLUMNS",
    "DBUS_",
    "DISPLAY",
    "GPG_TTY",
    "HPC_",
    "KRB5CCNAME",
    "LINES",
    "LS_COLORS",
    "MOTD_",
    "OLDPWD",
    "PS1",
    "PWD",
    "SHLVL",
    "SLURM_JWT",
    "SSH_",
    "STY",
    "TERM",
    "TMUX",
    "VSCODE_",
    "WINDOW",
    "XAUTHORITY",
    "XDG_SESSION_",
    "_",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    /// A task's spec, less all that sets it apart from others. Its secrets are not stored.
    pub(super) task: JobSpec,
    /// How many tasks a worker runs at once.
    pub(super) slots: u32,
    pub(super) worker_time_limit: Option<Duration>,
    /// A digest of the environment that the tasks are to inherit. Its values may be secret, so they are not stored.
    environment: Uuid,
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

fn own_environment() -> Uuid {
    let is_of_session =
        |name: &[u8]| SESSION_VARIABLES.iter().any(|start| name.starts_with(start.as_bytes()));
    let variables: BTreeMap<_, _> =
        std::env::vars_os().filter(|(name, _)| !is_of_session(name.as_encoded_bytes())).collect();
    let mut digest = Digest::default();
    for (name, value) in variables {
        digest.0.extend([name.as_encoded_bytes(), b"=", value.as_encoded_bytes(), b"\0"].concat());
    }
    digest.uuid()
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
            refuse("gpus.mode", "a worker cannot divide its share of a GPU among several tasks")?;
        }
        if worker_time_limit.is_some() && spec.time_limit > worker_time_limit {
            refuse("time_limit", "it is longer than that of the pool's workers")?;
        }

        let mut task = spec.clone();
        (task.program, task.args) = (Program::Command("task".into()), Vec::new());
        (task.name, task.label, task.array, task.requeue, task.script_file) = Default::default();
        (task.stdin, task.stdout, task.stderr) = Default::default();
        task.env.retain(|_, value| value.is_secret());
        Ok(Self { task, slots, worker_time_limit, environment: own_environment() })
    }

    /// The name of the group's folder.
    pub(super) fn name(&self) -> String {
        format!(
            "{:016x}",
            Digest::of((&self.task, self.slots, self.worker_time_limit, self.environment)).finish()
        )
    }

    /// Whether a worker that this process submits would give the tasks what their submitter meant them to have.
    pub(super) fn suit_this_process(&self) -> bool {
        self.environment == own_environment() && self.task.env.values().all(|value| value.expose().is_some())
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
        let mut spec = self.task.clone().name("pool-worker").label("pool-worker");
        spec.program =
            Program::Script(format!("#!/bin/bash -p\n{}", without_comments(include_str!("worker.sh"))));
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
