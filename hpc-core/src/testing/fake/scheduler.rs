//! How the fake answers a client, faults included.

use std::{
    sync::atomic::Ordering,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::time::sleep;

use super::{Call, Conditions, FakeCluster, Fault, logs::Logs, model::settle_time_limit};
use crate::{
    Accepted, Capabilities, ClusterAddress, Control, Error, ErrorKind, JobId, JobQuery, JobRecord, JobState,
    Listing, Node, Preview, Queue, Result, Scheduler, Submission, Tag, inprocess::process, lock,
};

const MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);

impl FakeCluster {
    /// Logs a call, and lets the faults have their way with it.
    fn receive(&self, call: Call) -> Result<SystemTime> {
        if self.scripted.as_ref().is_some_and(|scripted| scripted.has_panicked.load(Ordering::Relaxed)) {
            let error =
                Error::new(ErrorKind::Internal, "a closure that was given to `FakeCluster::script` panicked");
            return Err(error.with_hint("its message is in the test's output"));
        }
        let (now, mut conditions) = (self.engine.now(), self.conditions());
        conditions.calls.push(call);
        let is_calm = conditions.down_until.max(conditions.accounting_down_until) <= Some(now);
        let fault = conditions.random.as_mut().filter(|_| is_calm).and_then(|(random, share)| {
            let ledger = (random.f64() < *share).then(|| self.engine.ledger())?;
            let running = random
                .choice(ledger.running())
                .and_then(|(id, nodes)| Some((id, (*nodes.first()?).to_owned())));
            Fault::random(random, running)
        });
        drop(conditions);
        fault.into_iter().for_each(|fault| self.inject(fault));
        match self.conditions().down_until > Some(now) {
            true => Err(Error::new(ErrorKind::Unavailable, "the fake cluster is down")),
            false => Ok(now),
        }
    }

    fn queue(&self, submission: &Submission) -> Result<Accepted> {
        let mut submission = self.model.take(submission)?;
        let is_known = |feature: &String| self.engine.ledger().has_feature(feature);
        if !submission.spec.features.iter().flatten().all(is_known) {
            return Err(Error::new(ErrorKind::Rejected, "no node has one of the features"));
        }
        if self.scripted.is_some() {
            settle_time_limit(&mut submission.spec, self.engine.ledger().queues())?;
        }
        let mut conditions = self.conditions();
        let tasks = submission.spec().array.as_ref().map_or(1, |array| array.indices().len());
        if conditions.max_array_tasks.is_some_and(|most| tasks > most) {
            return Err(Error::new(ErrorKind::ArrayTooLarge, "the array is too large"));
        }
        if conditions.full_until > Some(self.engine.now())
            || conditions.quota.is_some_and(|quota| self.engine.ledger().unfinished() + tasks > quota)
        {
            return Err(Error::new(ErrorKind::QuotaFull, "the limit on queued jobs is reached"));
        }
        conditions.last_number += 1;
        if conditions.drops_comments {
            submission.comment = None;
        }
        if conditions.shares_no_files {
            submission.receipt = None;
        }
        self.engine.submit(conditions.last_number, &submission).map(Accepted::new)
    }

    /// The jobs that have taken over reused ids.
    fn strangers(&self, query: &JobQuery, now: SystemTime) -> Vec<JobRecord> {
        let conditions = self.conditions();
        let reused =
            JobQuery::ids(conditions.reused.iter().filter(|id| query.ids.is_some() && query.wants(id)));
        let stranger = |old: JobRecord| {
            let start = old.ended.map_or(now, |ended| (ended + conditions.keeps_ended_jobs).min(now));
            let state =
                if now < start + Duration::from_secs(600) { JobState::Running } else { JobState::Completed };
            let comment = Some(Tag::new("stranger", "0", 1).to_string());
            JobRecord { submitted: Some(start), comment, ..JobRecord::new(old.id, state) }
                .without_placeholders()
        };
        self.engine
            .ledger()
            .listing(&reused, |ended| conditions.has_purged(ended, now))
            .records
            .into_iter()
            .map(stranger)
            .collect()
    }
}

impl Conditions {
    fn has_purged(&self, ended: Option<SystemTime>, now: SystemTime) -> bool {
        ended.is_some_and(|ended| {
            Some(ended) <= self.purged_until
                || now.duration_since(ended).is_ok_and(|age| age >= self.keeps_ended_jobs)
        })
    }
}

#[async_trait]
impl Scheduler for FakeCluster {
    async fn capabilities(&self) -> Result<Capabilities> {
        self.conditions().calls.push(Call::Capabilities);
        let conditions = self.conditions();
        let logs = self.scripted.as_ref().map(|scripted| lock(&scripted.logs).clone());
        Ok(Capabilities {
            id_spelling: self.model.id_spelling.clone(),
            fake_logs: if let Some(Logs::InMemory(logs)) = logs { Some(logs) } else { None },
            address: ClusterAddress { host: Some(conditions.host.clone()), ..ClusterAddress::default() },
            keeps_ended_jobs: conditions.keeps_ended_jobs,
            message_timeout: MESSAGE_TIMEOUT,
            lists_all_users: true,
            ..Capabilities::new(self.model.rules.clone(), &conditions.name)
        })
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        self.model.take(submission)?;
        Ok(Preview::new("fake", process::script(submission).text))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        self.receive(Call::Submit)?;
        let Some(fault) = self.conditions().next_submissions.pop_front() else {
            return self.queue(submission);
        };
        self.conditions().faults.push(fault.clone());
        if let Fault::LandsLate(delay) = fault {
            let (cluster, submission) = (self.clone(), submission.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                cluster.queue(&submission)
            });
        } else if fault == Fault::AcceptedThenTimedOut {
            let _ = self.queue(submission);
        }
        sleep(MESSAGE_TIMEOUT).await;
        Err(Error::new(ErrorKind::Timeout, "the fake cluster gave no answer").with_may_have_applied(true))
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        let now = self.receive(if query.state_only { Call::States } else { Call::Jobs })?;
        let strangers = self.strangers(query, now);
        let conditions = self.conditions();
        let mut listing = Listing::new(strangers);
        listing.append(self.engine.ledger().listing(query, |ended| !conditions.has_purged(ended, now)));
        Ok(listing)
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        let now = self.receive(Call::History)?;
        let strangers = self.strangers(query, now);
        let conditions = self.conditions();
        if conditions.has_no_accounting {
            return Err(Error::new(ErrorKind::Unsupported, "the fake cluster keeps no history"));
        }
        if conditions.accounting_down_until > Some(now) {
            return Err(Error::new(ErrorKind::Unavailable, "the fake cluster's accounting is down"));
        }
        let has_arrived = |ended: Option<SystemTime>| {
            ended.is_none_or(|ended| {
                Some(ended) >= query.since && now.duration_since(ended).is_ok_and(|age| age >= conditions.lag)
            })
        };
        let mut listing = self.engine.ledger().listing(query, has_arrived);
        listing.append(Listing::new(strangers));
        Ok(listing)
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        let now = self.receive(Call::Control(request.action, request.ids.len()))?;
        let strangers = self.strangers(&JobQuery::ids(&request.ids), now);
        let mut conditions = self.conditions();
        conditions
            .strangers_touched
            .extend(strangers.into_iter().map(|record| record.id).filter(|id| request.ids.contains(id)));
        let is_live = |id: &JobId| {
            !self
                .engine
                .ledger()
                .listing(&JobQuery::ids([id]).state_only(), |ended| !conditions.has_purged(ended, now))
                .brief
                .is_empty()
        };
        let are_live: Vec<bool> = request.ids.iter().map(is_live).collect();
        let live = request.ids.iter().zip(&are_live).filter(|(_, is_live)| **is_live).map(|(id, _)| id);
        let mut results = self.engine.control(&Control::new(request.action, live)).into_iter();
        let unknown = || Err(Error::new(ErrorKind::NotFound, "there is no such job"));
        Ok(are_live
            .into_iter()
            .map(|is_live| is_live.then(|| results.next()).flatten().unwrap_or_else(unknown))
            .collect())
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.receive(Call::Nodes).map(|_| self.engine.ledger().nodes())
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        self.receive(Call::Queues).map(|_| self.queues_now())
    }
}
