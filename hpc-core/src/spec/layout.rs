use crate::{HostMemory, JobSpec, Memory};

/// How a job lies on its nodes, with the counts that the spec leaves implicit worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// How many nodes. `None` where the scheduler is free to spread the job.
    pub nodes: Option<u32>,
    /// How many tasks, in all.
    pub tasks: u32,
    /// How many CPUs for each task.
    pub cpus_per_task: u32,
}

impl JobSpec {
    /// The job's nodes, tasks and CPUs.
    ///
    /// ```
    /// let layout = hpc_core::JobSpec::new("mpi_app").nodes(2).tasks_per_node(4).layout();
    /// assert_eq!((layout.nodes, layout.tasks), (Some(2), 8));
    /// ```
    pub fn layout(&self) -> Layout {
        let per_node = self.tasks_per_node.unwrap_or(1).max(1);
        let tasks = self.tasks.unwrap_or(self.nodes.unwrap_or(1).saturating_mul(per_node));
        let implied = (tasks == 1 || self.tasks_per_node.is_some()).then(|| tasks.div_ceil(per_node));
        Layout { nodes: self.nodes.or(implied), tasks, cpus_per_task: self.cpus_per_task.unwrap_or(1) }
    }

    /// What the busiest node has to supply when the job is spread evenly over this many.
    pub(crate) fn per_node(&self, nodes: u32) -> NodeNeed {
        let (layout, nodes) = (self.layout(), nodes.max(1));
        let tasks = layout.tasks.div_ceil(nodes);
        let cpus = tasks.saturating_mul(layout.cpus_per_task);
        let gpus = self.gpus.as_ref().map_or(0, |gpus| gpus.scope.per_node(gpus.count, tasks, nodes));
        let memory = self.memory.map(|memory| match memory {
            HostMemory::PerNode(size) => size,
            HostMemory::PerTask(size) => size * tasks,
            HostMemory::PerCpu(size) => size * cpus,
            HostMemory::PerGpu(size) => size * gpus,
        });
        NodeNeed { cpus, gpus, memory: memory.unwrap_or_default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeNeed {
    pub(crate) cpus: u32,
    pub(crate) gpus: u32,
    pub(crate) memory: Memory,
}
