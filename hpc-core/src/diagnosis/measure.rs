//! Finding out what a cluster's GPUs are, by a short job on each kind of node where that is not known.

use std::time::Duration;

use super::{Finding, Severity};
use crate::{
    Client, Error, ErrorKind, GpuRequest, Inventory, Job, JobSpec, Result,
    gpu::survey::{Availability, Class, Kind},
};

/// A job that can only land on these GPUs. `None` where they are not the caller's to use.
fn probe_for(inventory: &Inventory, class: &Class, kind: &Kind) -> Option<JobSpec> {
    let mut gpus = GpuRequest::new(1);
    gpus.cards.extend(kind.gpus.card.clone());
    (gpus.mig, gpus.vendor) = (kind.facts.slice.clone(), kind.facts.vendor);
    let mut spec = JobSpec::new("true")
        .name("hpc-probe")
        .gpus(gpus)
        .time_limit(Duration::from_secs(120))
        .stdout("/dev/null");
    let availability = |queue: &&String| inventory.availability(class, Some(queue), &spec);
    let queue = class.queues.iter().rev().max_by_key(availability);
    if queue.is_some_and(|queue| availability(&queue) <= Availability::Reserved) {
        return None;
    }
    spec.queue = queue.cloned();
    let has_that_type = |other: &&Class| {
        other.kinds.iter().any(|own| kind.gpus.card.is_none() || own.gpus.card == kind.gpus.card)
    };
    let others = inventory.scope(spec.queue.as_deref()).into_iter().filter(has_that_type);
    spec.excluded_nodes =
        others.filter(|other| other.hosts != class.hosts).map(|other| other.hosts.clone()).collect();
    Some(spec)
}

pub(crate) async fn measure_gpus(client: &Client, stop: impl Future<Output = ()>) -> Result<Vec<Finding>> {
    let profile = client.profile();
    if !profile.receipts || !profile.keeps_state || profile.gpus.skip_check {
        return Err(Error::new(ErrorKind::Config, "the profile keeps jobs from telling what they see")
            .during("probe the GPUs")
            .with_hint("remove `receipts`, `keeps_state` and `gpus.skip_check` from it"));
    }
    let inventory = client.inventory().await?;
    let (mut titles, mut specs) = (Vec::new(), Vec::new());
    for class in &inventory.classes {
        for kind in class.kinds.iter().filter(|kind| kind.facts.has_gaps()) {
            if let Some(spec) = probe_for(&inventory, class, kind) {
                titles.push(format!("{} on {}", kind.title(), class.hosts));
                specs.push(spec);
            }
        }
    }

    let jobs = client.submit_all(specs).await;
    let all_ended = futures_util::future::join_all(jobs.iter().flatten().map(Job::wait));
    tokio::select! {
        _ = all_ended => {}
        () = stop => {}
    }
    let left = jobs.iter().flatten().filter(|job| !job.state().is_final());
    for result in client.cancel_all(left).await {
        if let Err(error) = result
            && error.kind() != ErrorKind::AlreadyEnded
        {
            return Err(error);
        }
    }

    let finding = |(title, job): (&String, &Result<Job>)| match job.as_ref().map(Job::record) {
        Err(error) => Finding::from_error(&format!("{title}: the probe was refused"), error),
        Ok(record) => match record.seen_gpus.first() {
            Some(seen) => Finding::new(Severity::Ok, format!("{title}: it is {seen}")),
            None if record.started.is_none() => {
                Finding::new(Severity::Note, format!("{title}: the probe had not started, and was cancelled"))
            }
            None => Finding::new(Severity::Note, format!("{title}: the probe could not tell"))
                .fix("it needs nvidia-smi on the node's PATH, and a state folder that the node can write"),
        },
    };
    Ok(titles.iter().zip(&jobs).map(finding).collect())
}
