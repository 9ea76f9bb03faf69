//! The ledger's jobs as records.

use std::{sync::Arc, time::SystemTime};

use super::{Group, Ledger, Task, id_of};
use crate::{
    AllocatedGpus, GpuUnit, JobId, JobQuery, JobRecord, JobState, Listing, Reason, lock,
    state::trace::{Trace, TracedAttempt},
};

impl Ledger {
    /// The jobs that a query asks for, of those whose time of ending passes a test.
    pub(crate) fn listing(&self, query: &JobQuery, is_shown: impl Fn(Option<SystemTime>) -> bool) -> Listing {
        let ids: Vec<JobId> = match &query.ids {
            Some(ids) => {
                ids.iter().filter(|id| id.index().is_none() || !ids.contains(&id.whole())).cloned().collect()
            }
            None => self.groups.keys().map(|number| JobId::new(*number)).collect(),
        };
        let mut listing = Listing::default();
        for (number, places) in ids.iter().filter_map(|id| Some((id.number(), self.find(id)?))) {
            let group = &self.groups[&number];
            if query.skips_waiting && group.running == 0 && group.unfinished == group.tasks.len() {
                continue;
            }
            let is_skipped = |task: &Task| query.skips_waiting && task.is_waiting();
            let tasks = group.tasks[places].iter().filter(|task| !is_skipped(task) && is_shown(task.ended));
            if query.state_only {
                listing.brief.extend(tasks.map(|task| (id_of(number, task), task.state)));
                continue;
            }
            for task in tasks {
                if query.every_attempt
                    && let Some(past) = self.past.get(&id_of(number, task))
                {
                    listing.records.extend(past.iter().map(|attempt| self.record(number, group, attempt)));
                }
                listing.records.push(self.record(number, group, task));
            }
        }
        listing
    }

    fn record(&self, number: u64, group: &Group, task: &Task) -> JobRecord {
        let (id, submission) = (id_of(number, task), &group.submission);
        let words = |reason| self.policy.words_for(reason);
        let reason = match task.state {
            JobState::Held => words(Reason::Held),
            JobState::Pending if group.awaits_jobs => words(Reason::Dependency),
            JobState::Pending if group.awaits_time || task.is_delayed => words(Reason::StartTime),
            JobState::Pending if !self.ready.contains(&number) => words(Reason::ArrayThrottle),
            JobState::Pending => words(Reason::Resources),
            _ => task.exit.reason.as_deref(),
        };
        let (spec, layout) = (submission.spec(), submission.spec().layout());
        let devices = submission.gpus().filter(|plan| plan.unit == GpuUnit::Device);
        let requested_gpus = devices.map(|plan| {
            AllocatedGpus::new(plan.card.clone(), u32::try_from(plan.in_all(layout)).unwrap_or(u32::MAX))
        });
        let cpus = if spec.exclusive && !task.grants.is_empty() {
            task.grants.iter().map(|grant| self.slots.nodes[grant.node].cpus).fold(0, u32::saturating_add)
        } else {
            layout.tasks.saturating_mul(layout.cpus_per_task)
        };
        let memory = spec.memory.map(|_| {
            let nodes = u32::try_from(task.grants.len())
                .ok()
                .filter(|count| *count > 0)
                .or(layout.nodes)
                .unwrap_or(1);
            spec.per_node(nodes).memory * nodes
        });
        JobRecord {
            memory,
            trace: trace(task),
            account: spec.account.clone(),
            qos: spec.qos.clone(),
            time_limit: spec.time_limit,
            cpus: Some(cpus),
            requested_gpus: Vec::from_iter(requested_gpus),
            reason: reason.map(Into::into),
            exit_code: task.exit.code,
            signal: task.exit.signal,
            start_failure: task.exit.start_failure,
            failed_rank: task.exit.failed_rank.clone().filter(|_| task.state == JobState::Failed),
            peak_memory: task.exit.peak_memory,
            attempt: task.attempt,
            name: Some(submission.spec().display_name().to_owned()),
            queue: group.queue.clone(),
            comment: submission.comment().map(Into::into),
            submitted: task.requeued.or(Some(group.submitted)),
            started: task.started,
            ended: task.ended,
            nodes: task.grants.iter().map(|grant| self.slots.nodes[grant.node].name.clone()).collect(),
            gpus: self.slots.gpus_of(&task.grants),
            stdout: Some(submission.streams().stdout.for_job(&id)),
            stderr: submission.streams().stderr.as_ref().map(|path| path.for_job(&id)),
            ..JobRecord::new(id, task.state)
        }
        .without_placeholders()
    }
}

/// What the job script would have left in its receipts, as far as the record does not say it.
fn trace(task: &Task) -> Option<Arc<Trace>> {
    let samples = vec![lock(task.samples.as_ref()?).clone()?];
    let attempt = TracedAttempt {
        number: task.attempt,
        state: task.state,
        code: None,
        started: None,
        seconds: None,
        nodes: Vec::new(),
        gpus: 0,
        samples,
    };
    Some(Arc::new(Trace(vec![attempt])))
}
