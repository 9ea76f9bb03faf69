//! What the client needs to know about Slurm.

use hpc_core::{
    Family, GpuMode, Native,
    backend::{Feature, OptionRole, Reason, Rules},
};

use crate::{Slurm, batch, options};

const REASONS: &[(Reason, &[&str])] = &[
    (Reason::DependencyFailed, &["DependencyNeverSatisfied"]),
    (Reason::Dependency, &["Dependency"]),
    (Reason::StartTime, &["BeginTime"]),
    (Reason::NoSuchNode, &["BadConstraints", "PartitionConfig"]),
    (Reason::TimeOverLimit, &["PartitionTimeLimit", "MaxWallDurationPerJob"]),
    (
        Reason::OverLimit,
        &[
            "PerJob",
            "PerNode",
            "PartitionNodeLimit",
            "QOSMin",
            "MaxMemPerLimit",
            "InvalidAccount",
            "InvalidQOS",
            "NotAllowed",
        ],
    ),
    (Reason::ArrayThrottle, &["JobArrayTaskLimit"]),
    (Reason::UsageLimit, &["Assoc", "QOS", "limit", "Limit", "Licenses"]),
    (
        Reason::Unavailable,
        &["ReqNodeNotAvail", "DOWN", "NodeDown", "PartitionDown", "PartitionInactive", "Reservation"],
    ),
    (Reason::Priority, &["Priority"]),
    (Reason::Resources, &["Resources"]),
    (Reason::LaunchFailed, &["failed"]),
    (Reason::Held, &["JobHeldUser", "JobHeldAdmin"]),
];

impl Slurm {
    /// What Slurm can do and how it is asked, as [`Submission::resolve`](hpc_core::Submission::resolve) takes it.
    pub fn rules() -> Rules {
        use Feature::*;
        let features = [
            Queue,
            Account,
            Qos,
            Reservation,
            Nodes,
            Tasks,
            TasksPerNode,
            CpusPerTask,
            Memory,
            Gpus,
            TimeLimit,
            StartTime,
            TaskLauncher,
            Distributed,
            NodeFeatures,
            ExcludedNodes,
            Exclusive,
            Array,
            Dependencies,
            Hold,
            Requeue,
            Attempts,
            Warning,
            Native,
            SignalAction,
            RequeueAction,
        ];
        let mut rules = Rules::new(Family::Slurm, features);
        rules.default_log = "slurm-{id}.out";
        rules.role_of = role_of;
        rules.apply_arguments = Some(|spec, arguments| batch::apply_arguments(spec, arguments));
        rules.reasons = REASONS;
        rules.launcher_starts_containers = true;
        rules.lists_refusals = true;
        rules.hides_memory_kills = true;
        let gpus = &mut rules.gpus;
        gpus.modes = &[GpuMode::Dedicated, GpuMode::Shared, GpuMode::Mps];
        gpus.counts_shares = true;
        gpus.selects_card = true;
        gpus.guards_by_features = true;
        gpus.is_checked_on_node = true;
        gpus.read_option = Some(|option| {
            let script = format!("#!/bin/sh\n#SBATCH {}={}\n", option.name, option.value.as_deref()?);
            batch::read(&batch::Source::new(&script)).ok()?.spec.gpus
        });
        gpus.resource_option = Some("--gres");
        gpus.set_up_hint = "an administrator must set GresTypes=gpu and each node's Gres in slurm.conf, and list the devices in gres.conf";
        rules
    }
}

/// Whether a list of generic or trackable resources has a GPU, or a share of one.
pub(crate) fn names_gpus(list: &str) -> bool {
    list.split([',', ':', '/', '=']).any(|word| matches!(word, "gpu" | "shard" | "mps"))
}

fn role_of(option: &Native) -> OptionRole {
    let Ok(Some(known)) = options::find(&option.name) else { return OptionRole::Other };
    let value = option.value.as_deref().unwrap_or_default();
    match known.long {
        "output" => OptionRole::Stdout,
        "error" => OptionRole::Stderr,
        "open-mode" if value.starts_with(['a', 'A']) => OptionRole::AppendsToLogs,
        "open-mode" => OptionRole::EmptiesLogs,
        "comment" => OptionRole::Comment,
        "clusters" => OptionRole::Cluster,
        "partition" => OptionRole::Queue,
        "dependency" if value.to_ascii_lowercase().contains("singleton") => OptionRole::WaitsForSameName,
        "prefer" => OptionRole::ReplacesFeatures,
        "gres" if names_gpus(value) => OptionRole::GpusOnEachNode,
        "gpus" | "gpus-per-node" | "gpus-per-socket" | "gpus-per-task" => OptionRole::GpusAnywhere,
        "tres-per-task" if names_gpus(value) => OptionRole::GpusAnywhere,
        "constraint" | "export" | "gres" | "gres-flags" | "mail-type" | "mail-user" | "nice" | "wckey" => {
            OptionRole::Harmless
        }
        _ => OptionRole::Other,
    }
}
