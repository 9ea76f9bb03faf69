//! Which parts of a spec need something of a backend.

use super::{JobSpec, Launcher};
use crate::Action;

/// Something that a backend may or may not handle. Its [`Rules`](crate::backend::Rules) list those that it does.
///
/// Most stand for the [`JobSpec`] field of the same name. The job's name, directory and streams are no features:
/// every backend handles those, and the [job script](crate::backend::script) does the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray)]
#[non_exhaustive]
pub enum Feature {
    /// `queue`.
    Queue,
    /// `account`.
    Account,
    /// `qos`.
    Qos,
    /// `reservation`.
    Reservation,
    /// `nodes`.
    Nodes,
    /// `tasks`.
    Tasks,
    /// `tasks_per_node`.
    TasksPerNode,
    /// `cpus_per_task`.
    CpusPerTask,
    /// `memory`.
    Memory,
    /// `gpus`, as far as [`GpuRules`](crate::backend::GpuRules) say.
    Gpus,
    /// `time_limit`.
    TimeLimit,
    /// `start_time`.
    StartTime,
    /// [`Launcher::Srun`], which starts a copy of the program for each task.
    TaskLauncher,
    /// `distributed`.
    Distributed,
    /// `features`.
    NodeFeatures,
    /// `excluded_nodes`.
    ExcludedNodes,
    /// `exclusive`.
    Exclusive,
    /// `array`. Without it, the client does not pack jobs either.
    Array,
    /// `dependencies`.
    Dependencies,
    /// `hold`, [`Action::Hold`] and [`Action::Release`].
    Hold,
    /// `requeue`.
    Requeue,
    /// `attempts`.
    Attempts,
    /// `warning`.
    Warning,
    /// `native`.
    Native,
    /// [`Action::Signal`].
    SignalAction,
    /// [`Action::Requeue`].
    RequeueAction,
}

impl Feature {
    /// The features of the fields that are set. A new field does not compile until it has its place here.
    pub(crate) fn needed_by(spec: &JobSpec) -> impl Iterator<Item = Self> {
        let JobSpec {
            // The client's own.
            format: _,
            key: _,
            retry_failed: _,
            label: _,
            // The job script's.
            program: _,
            args: _,
            env: _,
            login_shell: _,
            modules: _,
            setup: _,
            script_file: _,
            launcher_options: _,
            container: _,
            mounts: _,
            // Every backend's.
            name: _,
            workdir: _,
            stdin: _,
            stdout: _,
            stderr: _,
            queue,
            account,
            qos,
            reservation,
            nodes,
            tasks,
            tasks_per_node,
            cpus_per_task,
            memory,
            gpus,
            time_limit,
            start_time,
            launcher,
            distributed,
            features,
            excluded_nodes,
            exclusive,
            array,
            dependencies,
            hold,
            requeue,
            attempts,
            warning,
            native,
        } = spec;
        let fields = [
            (Self::Queue, queue.is_some()),
            (Self::Account, account.is_some()),
            (Self::Qos, qos.is_some()),
            (Self::Reservation, reservation.is_some()),
            (Self::Nodes, nodes.is_some()),
            (Self::Tasks, tasks.is_some()),
            (Self::TasksPerNode, tasks_per_node.is_some()),
            (Self::CpusPerTask, cpus_per_task.is_some()),
            (Self::Memory, memory.is_some()),
            (Self::Gpus, gpus.is_some()),
            (Self::TimeLimit, time_limit.is_some()),
            (Self::StartTime, start_time.is_some()),
            (Self::TaskLauncher, *launcher == Some(Launcher::Srun)),
            (Self::Distributed, *distributed),
            (Self::NodeFeatures, !features.is_empty()),
            (Self::ExcludedNodes, !excluded_nodes.is_empty()),
            (Self::Exclusive, *exclusive),
            (Self::Array, array.is_some()),
            (Self::Dependencies, !dependencies.is_empty()),
            (Self::Hold, *hold),
            (Self::Requeue, requeue.is_some()),
            (Self::Attempts, attempts.is_some()),
            (Self::Warning, warning.is_some()),
            (Self::Native, !native.is_empty()),
        ];
        fields.into_iter().filter_map(|(feature, is_set)| is_set.then_some(feature))
    }

    /// The feature that an action needs. Every backend can cancel.
    pub(crate) fn of_action(action: Action) -> Option<Self> {
        match action {
            Action::Cancel => None,
            Action::Signal(_) => Some(Self::SignalAction),
            Action::Hold | Action::Release => Some(Self::Hold),
            Action::Requeue => Some(Self::RequeueAction),
        }
    }

    /// The name of its field, as [`Error::field`](crate::Error::field) gives it. An action has none.
    pub fn field(self) -> Option<&'static str> {
        Some(match self {
            Self::Queue => "queue",
            Self::Account => "account",
            Self::Qos => "qos",
            Self::Reservation => "reservation",
            Self::Nodes => "nodes",
            Self::Tasks => "tasks",
            Self::TasksPerNode => "tasks_per_node",
            Self::CpusPerTask => "cpus_per_task",
            Self::Memory => "memory",
            Self::Gpus => "gpus",
            Self::TimeLimit => "time_limit",
            Self::StartTime => "start_time",
            Self::TaskLauncher => "launcher",
            Self::Distributed => "distributed",
            Self::NodeFeatures => "features",
            Self::ExcludedNodes => "excluded_nodes",
            Self::Exclusive => "exclusive",
            Self::Array => "array",
            Self::Dependencies => "dependencies",
            Self::Hold => "hold",
            Self::Requeue => "requeue",
            Self::Attempts => "attempts",
            Self::Warning => "warning",
            Self::Native => "native",
            Self::SignalAction | Self::RequeueAction => return None,
        })
    }

    /// Whether a spec has its field set.
    pub fn is_set_in(self, spec: &JobSpec) -> bool {
        Self::needed_by(spec).any(|feature| feature == self)
    }

    /// Unsets its field in a spec.
    pub fn clear(self, spec: &mut JobSpec) {
        match self {
            Self::Queue => spec.queue = None,
            Self::Account => spec.account = None,
            Self::Qos => spec.qos = None,
            Self::Reservation => spec.reservation = None,
            Self::Nodes => spec.nodes = None,
            Self::Tasks => spec.tasks = None,
            Self::TasksPerNode => spec.tasks_per_node = None,
            Self::CpusPerTask => spec.cpus_per_task = None,
            Self::Memory => spec.memory = None,
            Self::Gpus => spec.gpus = None,
            Self::TimeLimit => spec.time_limit = None,
            Self::StartTime => spec.start_time = None,
            Self::TaskLauncher => spec.launcher = None,
            Self::Distributed => spec.distributed = false,
            Self::NodeFeatures => spec.features.clear(),
            Self::ExcludedNodes => spec.excluded_nodes.clear(),
            Self::Exclusive => spec.exclusive = false,
            Self::Array => spec.array = None,
            Self::Dependencies => spec.dependencies.clear(),
            Self::Hold => spec.hold = false,
            Self::Requeue => spec.requeue = None,
            Self::Attempts => spec.attempts = None,
            Self::Warning => spec.warning = None,
            Self::Native => spec.native.clear(),
            Self::SignalAction | Self::RequeueAction => {}
        }
    }
}
