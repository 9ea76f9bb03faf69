//! Spreading the ranks of a distributed job evenly over its nodes.

use crate::{Error, GpuScope, JobSpec, Launcher, Result};

/// What each rank is told of its place.
const RANK_VARIABLES: [&str; 5] = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK"];

/// What each node of a distributed job has.
struct Spread {
    nodes: u32,
    ranks: u32,
    gpus: Option<u32>,
}

impl JobSpec {
    pub(super) fn validate_ranks(&self) -> Result<()> {
        if !self.distributed {
            return Ok(());
        }
        if self.launcher.as_ref().is_some_and(|launcher| *launcher != Launcher::Srun) {
            return Err(Error::invalid(
                "launcher",
                "the scheduler's own launcher starts a distributed job's ranks",
            )
            .with_hint("leave it out; for torchrun, make that the program, with one task on each node"));
        }
        if let Some(name) = RANK_VARIABLES.iter().find(|name| self.env.contains_key(**name)) {
            return Err(Error::invalid(
                &format!("env.{name}"),
                "each rank of a distributed job is given its own",
            )
            .with_hint("leave it out"));
        }
        self.spread().map(drop)
    }

    /// Writes a distributed job's counts out in full, with its GPUs counted for each node so that none is bound to a rank.
    pub(crate) fn spread_ranks(&mut self) -> Result<()> {
        if !self.distributed {
            return Ok(());
        }
        let Spread { nodes, ranks, gpus } = self.spread()?;
        (self.nodes, self.tasks, self.tasks_per_node) =
            (Some(nodes), Some(nodes.saturating_mul(ranks)), Some(ranks));
        self.launcher = Some(Launcher::Srun);
        if let (Some(request), Some(count)) = (&mut self.gpus, gpus) {
            (request.scope, request.count) = (GpuScope::Node, count);
        }
        self.validate()
    }

    fn spread(&self) -> Result<Spread> {
        let divided = |field, total: u32, what: &str, parts: u32| {
            total.is_multiple_of(parts).then(|| total / parts.max(1)).ok_or_else(|| {
                Error::invalid(field, format!("{total} {what} cannot be spread evenly over the nodes"))
                    .with_hint("give a count that is the same for each node")
            })
        };
        let gpus = self.gpus.as_ref().map(|gpus| (gpus.scope, gpus.count));
        let nodes = match (self.nodes, self.tasks, self.tasks_per_node) {
            (Some(nodes), ..) => nodes,
            (None, Some(tasks), Some(each)) => divided("tasks", tasks, "ranks", each)?,
            _ => 1,
        };
        let for_each_node = match gpus {
            Some((GpuScope::Job, count)) => Some(divided("gpus.count", count, "GPUs", nodes)?),
            Some((GpuScope::Node, count)) => Some(count),
            Some((GpuScope::Task, _)) | None => None,
        };
        let ranks = match (self.tasks_per_node, self.tasks) {
            (Some(each), _) => each,
            (None, Some(tasks)) => divided("tasks", tasks, "ranks", nodes)?,
            (None, None) => for_each_node.unwrap_or(1),
        };
        Ok(Spread { nodes, ranks, gpus: for_each_node.or(gpus.map(|(_, each)| each.saturating_mul(ranks))) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GpuRequest;

    fn spread(spec: JobSpec) -> Result<[u32; 3]> {
        let mut spec = spec.distributed(true);
        spec.spread_ranks()?;
        assert_eq!(spec.tasks, Some(spec.nodes.unwrap() * spec.tasks_per_node.unwrap()));
        Ok([spec.nodes.unwrap(), spec.tasks_per_node.unwrap(), spec.gpus.map_or(0, |gpus| gpus.count)])
    }

    #[test]
    fn ranks_and_gpus_are_counted_for_each_node() {
        let (job, gpus) = (|| JobSpec::new("train"), GpuRequest::new);
        for (spec, expected) in [
            (job(), [1, 1, 0]),
            (job().tasks(4), [1, 4, 0]),
            (job().nodes(2).tasks(6), [2, 3, 0]),
            (job().tasks(6).tasks_per_node(2), [3, 2, 0]),
            (job().nodes(2).gpus(gpus(4)), [2, 4, 4]),
            (job().nodes(2).tasks_per_node(1).gpus(gpus(4)), [2, 1, 4]),
            (job().nodes(2).gpus(gpus(6).per_job()), [2, 3, 3]),
            (job().nodes(2).tasks(4).gpus(gpus(2).per_task()), [2, 2, 4]),
        ] {
            assert_eq!(spread(spec).unwrap(), expected);
        }
        for (spec, field) in [
            (job().nodes(2).tasks(3), "tasks"),
            (job().tasks(3).tasks_per_node(2), "tasks"),
            (job().nodes(2).gpus(gpus(3).per_job()), "gpus.count"),
            (job().nodes(0), "nodes"),
        ] {
            assert_eq!(spread(spec).unwrap_err().field(), Some(field));
        }
    }
}
