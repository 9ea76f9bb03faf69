//! What sbatch works out from a job's options. slurmrestd leaves that to its client.

use std::collections::BTreeSet;

use hpc_core::hostlist;

use crate::lower::SbatchOptions;

/// A job's options, as sbatch would be given them.
pub(super) struct Options {
    options: SbatchOptions,
    /// From 23.11, sbatch writes GPUs and CPUs for each task as trackable resources.
    pub(super) has_tres: bool,
}

impl Options {
    pub(super) fn new(options: SbatchOptions, release: &str) -> Self {
        Self { options, has_tres: release.is_empty() || release >= "23.11" }
    }

    pub(super) fn get(&self, long: &str) -> Option<&str> {
        self.options.get(&format!("--{long}"))
    }

    /// `--tres-per-task`, with what `--cpus-per-task` and `--gpus-per-task` add to it.
    pub(super) fn tres_per_task(&self) -> Option<String> {
        let own = self.get("tres-per-task").into_iter().flat_map(|list| list.split(','));
        let mut entries: Vec<String> = own.map(|entry| entry.replacen("gres:", "gres/", 1)).collect();
        for amount in self.get("gpus-per-task").into_iter().flat_map(|list| list.split(',')) {
            entries.push(match amount.rsplit_once(':') {
                Some((card, count)) => format!("gres/gpu:{card}={count}"),
                None => format!("gres/gpu={amount}"),
            });
        }
        if let Some(cpus) = self.get("cpus-per-task").filter(|_| self.has_tres)
            && !entries.iter().any(|entry| entry.starts_with("cpu"))
        {
            entries.insert(0, format!("cpu={cpus}"));
        }
        Some(entries.join(",")).filter(|list| !list.is_empty())
    }

    /// How resources are bound to tasks. Whatever is asked for each task is that task's alone.
    pub(super) fn tres_bind(&self) -> Option<String> {
        let for_gpus = self.get("gpu-bind").map(|how| format!("gres/gpu:{how}"));
        let mut bindings = Vec::from_iter(for_gpus.or(self.get("tres-bind").map(Into::into)));
        let per_task = self.tres_per_task().unwrap_or_default();
        for entry in per_task.split(',').filter_map(|entry| entry.strip_prefix("gres/")) {
            let name = entry.split([':', '=']).next().unwrap_or(entry);
            let count =
                entry.rsplit([':', '=']).next().and_then(|count| count.parse::<u64>().ok()).unwrap_or(1);
            if !bindings.iter().any(|binding| binding.contains(name)) {
                bindings.push(format!("gres/{name}:per_task:{count}"));
            }
        }
        Some(bindings.join("+")).filter(|list| !list.is_empty())
    }

    fn count(&self, long: &str) -> Option<u64> {
        self.get(long)?.parse().ok()
    }

    /// The least number of nodes, and whether that is also the most.
    pub(super) fn nodes(&self) -> Option<(u64, bool)> {
        if let Some(range) = self.get("nodes") {
            let (least, most) = range.split_once('-').unwrap_or((range, range));
            return Some((least.parse().ok()?, least == most));
        }
        if let Some(hosts) = self.get("nodelist").and_then(|list| hostlist::expand(list).ok()) {
            return Some((BTreeSet::from_iter(hosts).len() as u64, true));
        }
        Some((self.count("ntasks")?.div_ceil(self.count("ntasks-per-node")?.max(1)), false))
    }

    /// The number of tasks, where it is given or follows from the shape of the nodes or from the GPUs.
    pub(super) fn tasks(&self) -> Option<u64> {
        let nodes = self.nodes().filter(|(_, is_exact)| *is_exact).map(|(nodes, _)| nodes);
        let shape = ["sockets-per-node", "cores-per-socket", "threads-per-core"].map(|long| self.count(long));
        match (self.count("ntasks"), self.count("ntasks-per-node"), nodes) {
            (Some(tasks), ..) => Some(tasks),
            // Later releases work this out on the node.
            (None, Some(each), _) if !self.has_tres && self.nodes().is_none_or(|(_, is_exact)| is_exact) => {
                each.checked_mul(nodes.unwrap_or(1))
            }
            (None, None, Some(nodes)) if shape.iter().any(Option::is_some) => {
                Some(shape.into_iter().flatten().fold(nodes, u64::saturating_mul))
            }
            _ => self.tasks_for_gpus(nodes),
        }
    }

    /// The tasks that follow from the GPUs, by `--ntasks-per-gpu` or `--gpus-per-task`.
    fn tasks_for_gpus(&self, nodes: Option<u64>) -> Option<u64> {
        let count = |list: &str| {
            let counts = list.split(',').map(|amount| amount.rsplit(':').next()?.parse::<u32>().ok());
            counts.map(|count| u64::from(count.unwrap_or(1))).sum::<u64>()
        };
        let in_gres =
            self.get("gres").and_then(|list| list.split(',').find(|entry| entry.starts_with("gpu")));
        let on_each_node = self.get("gpus-per-node").or(in_gres).map(count);
        // With tasks for each GPU, sbatch counts on the fewest nodes that the job can have.
        let fewest = self.get("ntasks-per-gpu").map(|_| self.nodes().map_or(1, |(least, _)| least));
        let nodes = nodes.or(fewest);
        let gpus = self.get("gpus").map(count).or_else(|| on_each_node?.checked_mul(nodes?))?;
        match (self.get("ntasks-per-gpu"), self.get("gpus-per-task")) {
            (Some(tasks), _) => gpus.checked_mul(tasks.parse().ok()?),
            (None, Some(each)) => gpus.checked_div(count(each)).filter(|tasks| *tasks > 0),
            (None, None) => None,
        }
    }
}
