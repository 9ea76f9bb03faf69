//! What the client needs to know about LSF.

use hpc_core::{
    Family, GpuMode, Native,
    backend::{Feature, OptionRole, Reason, Rules},
};

use crate::{Lsf, batch};

/// The name under which the catalogue has LSF's names for cards.
pub(crate) const CARD_ALIASES: &str = "lsf";

/// The first words of each are whole sentences of LSF's, which a fake can show.
const REASONS: &[(Reason, &[&str])] = &[
    (
        Reason::DependencyFailed,
        &["Dependency condition invalid or never satisfied", "never satisfied", "ORPHAN"],
    ),
    (Reason::Dependency, &["Job dependency condition not satisfied", "Dependency", "dependency"]),
    (Reason::StartTime, &["The job has a specified start time", "start time", "rescheduling after"]),
    (Reason::NoSuchNode, &["no suitable hosts"]),
    (
        Reason::ArrayThrottle,
        &["The job array has reached its running element limit", "job array has reached"],
    ),
    (Reason::UsageLimit, &["limit", "Limit"]),
    (Reason::Unavailable, &["inactivated", "unavailable", "Reservation"]),
    (Reason::Priority, &["New job is waiting"]),
    (Reason::Resources, &["Not enough job slot(s)", "ot enough", "not satisfied"]),
    (Reason::LaunchFailed, &["failed"]),
    (Reason::Held, &["The job was suspended by the user while pending"]),
];

impl Lsf {
    /// What LSF can do and how it is asked, as [`Submission::resolve`](hpc_core::Submission::resolve) takes it.
    pub fn rules() -> Rules {
        use Feature::*;
        let features = [
            Queue,
            Account,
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
        let mut rules = Rules::new(Family::Lsf, features);
        rules.alternatives = &[(Qos, "leave it out, or name a service class with the native option -sla")];
        rules.default_log = "lsf-{id}.out";
        rules.role_of = role_of;
        rules.apply_arguments = Some(|spec, arguments| batch::apply_arguments(spec, arguments));
        rules.reasons = REASONS;
        rules.repeated_options = &["-R", "-f"];
        rules.lists_whole_arrays = true;
        let gpus = &mut rules.gpus;
        gpus.modes = &[GpuMode::Dedicated, GpuMode::ExclusiveProcess, GpuMode::Shared, GpuMode::Mps];
        gpus.selects_card = true;
        gpus.selects_memory = true;
        gpus.selects_vendor = true;
        gpus.cuts_mig = true;
        // Hosts are excluded one by one, in a string of limited length.
        gpus.max_excluded_nodes = 50;
        gpus.card_aliases = Some(CARD_ALIASES);
        gpus.accepts_unknown_cards = true;
        gpus.is_checked_on_node = true;
        gpus.read_option = Some(|option| Some(crate::gpu::parse(option.value.as_deref()?).ok()?.0));
        gpus.set_up_hint =
            "an administrator must turn on LSF_GPU_AUTOCONFIG, and have the vendor's library on each host";
        rules
    }
}

fn role_of(option: &Native) -> OptionRole {
    match option.name.as_str() {
        "-o" | "-oo" => OptionRole::Stdout,
        "-e" | "-eo" => OptionRole::Stderr,
        "-Jd" => OptionRole::Comment,
        "-q" => OptionRole::Queue,
        "-gpu" => OptionRole::GpusOnEachNode,
        "-R" if option.value.as_ref().is_some_and(|value| value.contains("ngpus")) => {
            OptionRole::GpusAnywhere
        }
        "-B" | "-env" | "-G" | "-g" | "-N" | "-Ne" | "-u" => OptionRole::Harmless,
        _ => OptionRole::Other,
    }
}
