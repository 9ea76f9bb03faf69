//! Refusing what can never run. A wrong refusal is worse than none, so any doubt is left to the scheduler.

use super::survey::Inventory;
use crate::{Error, ErrorKind, JobSpec, OptionRole, Result, Rules, units::format_duration};

/// Whether the fields say all there is to say about where a job fits.
pub(super) fn knows_the_layout(spec: &JobSpec, rules: &Rules) -> bool {
    use OptionRole::{AppendsToLogs, Comment, EmptiesLogs, GpusOnEachNode, Harmless};
    rules
        .roles(spec)
        .all(|role| matches!(role, AppendsToLogs | Comment | EmptiesLogs | GpusOnEachNode | Harmless))
}

/// Whether the inventory could have anything to say about a spec.
pub(crate) fn is_worth_checking(spec: &JobSpec) -> bool {
    let layout = spec.layout();
    layout.tasks > 1 || layout.cpus_per_task > 1 || spec.memory.is_some() || spec.time_limit.is_some()
}

pub(super) fn check(spec: &JobSpec, rules: &Rules, inventory: &Inventory) -> Result<()> {
    if !knows_the_layout(spec, rules) {
        return Ok(());
    }
    check_time(spec, inventory)?;
    if inventory.has_unlisted_nodes(spec.queue.as_deref()) {
        return Ok(());
    }
    let (scope, layout) = (inventory.scope(spec.queue.as_deref()), spec.layout());
    let place =
        spec.queue.as_ref().map_or_else(|| "the cluster".to_owned(), |queue| format!("queue {queue:?}"));
    let refuse = |field, cause: String, hint: String| {
        Err(Error::new(ErrorKind::Unsatisfiable, cause).with_field(field).with_hint(hint))
    };

    let all_nodes: u32 = scope.iter().map(|class| class.nodes).sum();
    if let Some(nodes) = layout.nodes.filter(|nodes| *nodes > all_nodes) {
        return refuse(
            "nodes",
            format!("{place} has fewer than {nodes} nodes"),
            format!("it has {all_nodes}"),
        );
    }
    // Spread as widely as it may be, some node still has to take this much.
    let need = spec.per_node(layout.nodes.unwrap_or(layout.tasks.min(all_nodes)));
    let most_cpus = scope
        .iter()
        .map(|class| if class.cpus == 0 { u32::MAX } else { class.cpus })
        .max()
        .unwrap_or(u32::MAX);
    if layout.cpus_per_task > most_cpus {
        let (cpus, nodes) = (layout.cpus_per_task, layout.cpus_per_task.div_ceil(most_cpus));
        let hint = format!(
            "ask for 1 task of up to {most_cpus} CPUs, or for {cpus} tasks of 1 CPU over {nodes} nodes with a launcher, or let a small job submit that one"
        );
        return refuse(
            "cpus_per_task",
            format!("a task runs on one node, and no node of {place} has {cpus} CPUs"),
            hint,
        );
    }
    if need.cpus > most_cpus {
        return refuse(
            "tasks",
            format!("the tasks need {} CPUs on one node of {place}", need.cpus),
            format!("the largest has {most_cpus}; use more nodes or fewer tasks"),
        );
    }
    let sizes: Option<Vec<_>> = scope.iter().map(|class| class.memory).collect();
    match sizes.into_iter().flatten().max().filter(|most| need.memory > *most) {
        Some(most) => refuse(
            "memory",
            format!("no node of {place} has {:#}", need.memory),
            format!("the largest has {most:#}"),
        ),
        None => Ok(()),
    }
}

fn check_time(spec: &JobSpec, inventory: &Inventory) -> Result<()> {
    let Some(limit) = spec.time_limit.filter(|_| spec.qos.is_none() && spec.reservation.is_none()) else {
        return Ok(());
    };
    let named = inventory.queues.iter().filter(|queue| {
        spec.queue.as_ref().is_none_or(|names| names.split(',').any(|name| name == queue.name))
    });
    let limits: Option<Vec<_>> = named.map(|queue| queue.max_time).collect();
    let Some(longest) = limits.into_iter().flatten().max().filter(|longest| limit > *longest) else {
        return Ok(());
    };
    let longer: Vec<&str> = inventory
        .queues
        .iter()
        .filter(|queue| queue.max_time.is_none_or(|most| most >= limit))
        .map(|queue| queue.name.as_str())
        .collect();
    let place =
        spec.queue.as_ref().map_or_else(|| "any queue".to_owned(), |queue| format!("queue {queue:?}"));
    let way_out = if longer.is_empty() {
        "name a QOS that allows more".to_owned()
    } else {
        format!("use queue {}", longer.join(" or "))
    };
    let error = Error::new(
        ErrorKind::Unsatisfiable,
        format!("{} is longer than {place} allows", format_duration(limit)),
    );
    Err(error
        .with_field("time_limit")
        .with_hint(format!("ask for up to {}, or {way_out}", format_duration(longest))))
}
