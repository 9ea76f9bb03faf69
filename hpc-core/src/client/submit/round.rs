//! One round of a batch: look up keys, plan, note the intents, send, and note and deliver what is accepted.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::{Instant, timeout_at},
};

use super::{
    Run, Submitter, accepted_now,
    batch::Caller,
    dependencies::Antecedents,
    pack::Item,
    plan::{Planned, by_template},
    send::Sent,
};
use crate::{
    Accepted, Action, Array, Control, Error, ErrorKind, JobState, Result, Streams, Tag,
    client::{
        cluster::{Site, retry::is_an_outage},
        fate::origin_of,
        track::{NewTask, Tracked},
    },
    clock,
    origin::Origin,
    state::{
        keys::{Claim, Claimant},
        notes::{Answer, Commands, Draft, Intent, Submitted},
        store::{Sender, Store},
    },
};

/// One spec is sent at most this often with no reply.
const MOST_SENDS_IN_DOUBT: u8 = 3;
/// Notes are written at most this often. Their intents are noted already, so a crash meanwhile loses no job.
const NOTE_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Round<'a> {
    submitter: &'a Submitter,
    site: &'a Site,
    caller: Caller<'a>,
    slots: Option<OwnedSemaphorePermit>,
    end: RoundEnd,
}

#[derive(Default)]
pub(super) struct RoundEnd {
    /// The items that have no result yet.
    pub(super) again: Vec<Item>,
    /// The templates of which a job was accepted.
    pub(super) taken: Vec<usize>,
    pub(super) full: Option<QuotaRefusal>,
    /// The error for specs that are not sent because the scheduler stayed away.
    pub(super) outage: Option<Error>,
}

pub(super) struct QuotaRefusal {
    pub(super) refusal: Error,
    pub(super) template: usize,
    /// How many items were packed together.
    pub(super) items: usize,
    /// Whether the spec itself is an array.
    pub(super) is_array: bool,
}

/// A submission that has been through [`Submitter::send`].
struct Returned {
    planned: Planned,
    submitted: Submitted,
    streams: Vec<Arc<Streams>>,
    sent: Sent,
}

impl Returned {
    fn answer(&self) -> Option<Answer> {
        match &self.sent {
            Sent::Accepted(accepted) => Some(accepted_now(&accepted.id)),
            Sent::Withheld | Sent::Refused(_) => Some(Answer::NotQueued),
            Sent::Void(_) => Some(Answer::Void),
            Sent::Undecided(_) => None,
        }
    }
}

fn outage_in(error: &Error) -> Option<Error> {
    let unsent = Error::new(ErrorKind::Unavailable, "the scheduler is away, so this was not sent");
    is_an_outage(error).then(|| unsent.with_reply(error.cause_text()).with_hint("submit it again later"))
}

impl Submitter {
    fn may_be_full(&self, error: &Error) -> bool {
        self.cluster.profile().limits.wait_for_room
            && matches!(error.kind(), ErrorKind::QuotaFull | ErrorKind::ClusterFull | ErrorKind::Policy)
    }
}

impl<'a> Round<'a> {
    pub(super) fn new(
        submitter: &'a Submitter,
        site: &'a Site,
        caller: Caller<'a>,
        slots: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self { submitter, site, caller, slots, end: RoundEnd::default() }
    }

    pub(super) async fn run(mut self, items: Vec<Item>) -> RoundEnd {
        let sorted = self.submitter.sort_by_key(self.site, items).await;
        for (item, result) in sorted.finished {
            self.caller.finish(&item, result);
        }
        self.end.again = sorted.repeated;
        if !sorted.to_send.is_empty() {
            match self.submitter.cluster.store().await {
                Ok(store) => self.send_all(store, sorted.to_send).await,
                Err(error) => self.caller.fail(sorted.to_send, &error),
            }
        }
        self.slots = None;
        self.await_answers(sorted.unanswered).await;
        self.end
    }

    async fn await_answers(&mut self, unanswered: Vec<(Item, Arc<Submitted>)>) {
        if unanswered.is_empty() || self.caller.has_gone() {
            return;
        }
        let all =
            unanswered.iter().map(|(_, submitted)| (submitted.tag.clone(), submitted.clone())).collect();
        let errors = tokio::select! {
            biased;
            () = self.caller.until_gone() => return,
            errors = self.submitter.await_answers(self.site, all) => errors,
        };
        for (item, submitted) in unanswered {
            match errors.as_ref().map_or_else(Some, |errors| errors.get(&submitted.tag)) {
                Some(error) => self.caller.finish(&item, Err(error.clone())),
                None => self.end.again.push(item),
            }
        }
    }

    async fn send_all(&mut self, store: &Store, items: Vec<Item>) {
        let run = self.submitter.current_run(self.site).await;
        let mut all = Vec::new();
        for planned in self.plan(&run, items).await {
            let submitted = Submitted {
                tag: planned.tag.clone(),
                intent: intent(self.site, &planned, &run),
                answer: None,
            };
            all.push((planned, submitted));
        }
        let sender = match claim_keys(store, &mut all).await {
            Ok(Claimed::All(sender)) => sender,
            Ok(Claimed::None) => {
                return self.end.again.extend(all.into_iter().flat_map(|(planned, _)| planned.items));
            }
            Err(error) => {
                let (keyed, others): (Vec<Item>, Vec<Item>) = all
                    .into_iter()
                    .flat_map(|(planned, _)| planned.items)
                    .partition(|item| item.key.is_some());
                self.end.again.extend(others);
                return self.caller.fail(keyed, &error);
            }
        };
        if store.keeps_notes() {
            let mut draft = Draft::default();
            for (planned, submitted) in &all {
                draft.intent(&submitted.tag, &submitted.intent);
                let keys = planned.items.iter().enumerate();
                let keys = keys
                    .filter_map(|(at, item)| Some((planned.index_of(at), item.key.as_ref()?.name.clone())));
                draft.keys(&submitted.tag, keys.collect());
            }
            store.write(draft).await;
        }

        let (returns, returned) = mpsc::unbounded_channel();
        let sending = send_each(self.submitter, self.site, self.caller, &run, all, returns);
        tokio::join!(biased; sending, self.record_all(store, returned));
        if let Some(sender) = sender {
            sender.finish().await;
        }
    }

    /// Prepares each template for the site, and divides its items into submissions.
    async fn plan(&mut self, run: &Run, items: Vec<Item>) -> Vec<Planned> {
        let groups = by_template(items);
        let dependencies: Vec<_> = groups
            .iter()
            .flat_map(|items| &items[0].template.spec.dependencies)
            .map(|dependency| dependency.job.clone())
            .collect();
        let antecedents = Antecedents::find(&self.submitter.tracker, dependencies.iter()).await;
        let mut all = Vec::new();
        for items in groups {
            let mut spec = (*items[0].template.spec).clone();
            let prepared = match (&self.end.outage, antecedents.still_open(&spec.dependencies)) {
                (Some(outage), _) => Err(outage.clone()),
                (None, Err(error)) => Err(error),
                (None, Ok(open)) => {
                    spec.dependencies = open;
                    self.submitter
                        .cluster
                        .prepare(spec)
                        .await
                        .inspect_err(|error| self.end.outage = outage_in(error))
                }
            };
            match prepared {
                Ok(template) => all.extend(self.submitter.divide(self.site, run, template, items)),
                Err(error) => self.caller.fail(items, &error),
            }
        }
        all.sort_by_key(|planned| planned.items[0].place);
        all
    }

    /// Takes in submissions as they return. Those that come while the store is written share the next write.
    async fn record_all(&mut self, store: &Store, mut returned: mpsc::UnboundedReceiver<Returned>) {
        let (mut draft, mut next_write) = (Draft::default(), Instant::now());
        loop {
            let mut ready = Vec::new();
            let receiving = returned.recv_many(&mut ready, usize::MAX);
            let count =
                if draft.is_empty() { Ok(receiving.await) } else { timeout_at(next_write, receiving).await };
            self.record(store, ready, &mut draft).await;
            if !draft.is_empty() && (count == Ok(0) || Instant::now() >= next_write) {
                store.write(std::mem::take(&mut draft)).await;
                next_write = Instant::now() + NOTE_EVERY;
            }
            if count == Ok(0) {
                return;
            }
        }
    }

    async fn record(&mut self, store: &Store, ready: Vec<Returned>, draft: &mut Draft) {
        let keyed = ready.iter().filter(|returned| returned.planned.has_keys());
        let answers: Vec<_> =
            keyed.filter_map(|returned| Some((returned.planned.tag.clone(), returned.answer()?))).collect();
        let mut standing = BTreeMap::new();
        if !answers.is_empty() {
            // If this fails, whoever uses the keys next finds the answers by the notes or by a search.
            standing.extend(store.keys(move |keys| keys.answer(answers)).await.unwrap_or_default());
        }
        for mut returned in ready {
            let answer = standing.remove(&returned.planned.tag).or_else(|| returned.answer());
            if let (Sent::Accepted(accepted), Some(Answer::Void)) = (&returned.sent, &answer) {
                let _ = self.submitter.cluster.control(&Control::new(Action::Cancel, [&accepted.id])).await;
                returned.sent =
                    Sent::Void(Error::new(ErrorKind::Unavailable, "another process gave the submission up"));
            }
            if let (true, Some(answer)) = (store.keeps_notes(), &answer) {
                draft.answer(&returned.planned.tag, answer);
                if let Answer::Accepted { .. } = answer {
                    let mut streams = returned.streams.clone();
                    streams.dedup_by(|a, b| Arc::ptr_eq(a, b));
                    draft.streams(&returned.planned.tag, streams);
                    let commands = returned.planned.items.iter().map(Item::command_line);
                    draft.commands(&returned.planned.tag, Commands(commands.collect()));
                }
            }
            returned.submitted.answer = answer;
            self.settle(returned);
        }
    }

    /// Gives a submission's items their results, or keeps them for another round.
    fn settle(&mut self, Returned { planned, submitted, streams, sent }: Returned) {
        let (count, template) = (planned.items.len(), planned.items[0].template.serial);
        let error = match sent {
            Sent::Accepted(accepted) => {
                self.end.taken.push(template);
                return self.deliver(planned, &submitted, accepted, &streams);
            }
            Sent::Withheld => return self.end.again.extend(planned.items),
            Sent::Refused(error) if error.kind() == ErrorKind::ArrayTooLarge && count > 1 => {
                self.submitter.gate.array_was_too_large(count);
                return self.end.again.extend(planned.items);
            }
            Sent::Refused(error) if error.kind() == ErrorKind::ScriptTooLarge => {
                if self.submitter.gate.script_was_too_large(planned.script_bytes, count) {
                    return self.end.again.extend(planned.items);
                }
                error
            }
            Sent::Refused(refusal) | Sent::Void(refusal) if self.submitter.may_be_full(&refusal) => {
                let is_array = planned.template.spec.array.is_some();
                self.end.full = Some(QuotaRefusal { refusal, template, items: count, is_array });
                return self.end.again.extend(planned.items);
            }
            Sent::Void(error) => {
                for mut item in planned.items {
                    item.sends_in_doubt += 1;
                    if error.is_temporary() && item.sends_in_doubt < MOST_SENDS_IN_DOUBT {
                        self.end.again.push(item);
                    } else if error.is_temporary() {
                        let hint = format!(
                            "it was sent {MOST_SENDS_IN_DOUBT} times, and never found queued; submit it again later"
                        );
                        self.caller.finish(&item, Err(error.clone().with_hint(hint)));
                    } else {
                        self.caller.finish(&item, Err(error.clone()));
                    }
                }
                return;
            }
            Sent::Refused(error) | Sent::Undecided(error) => error,
        };
        self.end.outage = self.end.outage.take().or_else(|| outage_in(&error));
        self.caller.fail(planned.items, &error);
    }

    fn deliver(
        &mut self,
        planned: Planned,
        submitted: &Submitted,
        accepted: Accepted,
        streams: &[Arc<Streams>],
    ) {
        let origin = origin_of(submitted, Some(self.site.identity.clone()));
        let origin = Arc::new(Origin { is_first_hand: true, notes: accepted.notes, ..origin });
        let state = if planned.template.spec.hold { JobState::Held } else { JobState::Pending };
        let mut new = Vec::new();
        // The tasks of a spec that is itself an array all have its streams and its key.
        for (id, (item, streams)) in
            origin.tasks_of(&accepted.id).into_iter().zip(planned.items.iter().zip(streams).cycle())
        {
            new.push(NewTask {
                streams: Some(streams.clone()),
                key: item.key.as_ref().map(|key| key.name.clone()),
                state,
                slot: self.slots.as_mut().and_then(|slots| slots.split(1)),
                ..NewTask::new(id, &origin)
            });
        }
        let tasks = self.submitter.tracker.follow_new(self.site, new, accepted.leaves_receipts);
        if let [item] = &planned.items[..] {
            return self.caller.finish(item, Ok(Tracked::new(&accepted.id, tasks)));
        }
        for (item, task) in planned.items.iter().zip(tasks) {
            self.caller.finish(item, Ok(Tracked::of(task)));
        }
    }
}

fn intent(site: &Site, planned: &Planned, run: &Run) -> Intent {
    let (template, count) = (&planned.template, planned.items.len());
    // A script that is handed over as it is may name itself, and may run without the job script.
    let is_own_script = template.script_file().is_some();
    Intent {
        at: clock::now(),
        clusters: template.clusters(site.rules()),
        array: template.spec.array.clone().or_else(|| (count > 1).then(|| Array::new(count as u32))),
        name: (template.native().is_empty() && !is_own_script)
            .then(|| template.spec.display_name().to_owned()),
        workdir: Some(template.workdir().to_owned()),
        is_fenced: run.has_folder && !is_own_script,
        is_held: Some(template.spec.hold),
        sender: None,
    }
}

enum Claimed {
    /// The sender is there if there were any keys.
    All(Option<Sender>),
    /// Another caller has taken one of them since they were looked up.
    None,
}

async fn claim_keys(store: &Store, all: &mut [(Planned, Submitted)]) -> Result<Claimed> {
    let name_of = |tag: &Tag| format!("{}-{}", tag.run(), tag.number());
    let Some(name) =
        all.iter().find(|(planned, _)| planned.has_keys()).map(|(planned, _)| name_of(&planned.tag))
    else {
        return Ok(Claimed::All(None));
    };
    let mut claimants = Vec::new();
    for (planned, submitted) in all.iter_mut().filter(|(planned, _)| planned.has_keys()) {
        let mut claims = Vec::new();
        for (at, item) in planned.items.iter().enumerate() {
            if let Some(key) = &item.key {
                let claim = Claim {
                    key: key.stored_name.clone(),
                    index: planned.index_of(at),
                    spec: key.spec.clone(),
                };
                claims.push((claim, key.replaces.clone()));
            }
        }
        let intent = Intent { sender: Some(name.clone()), ..submitted.intent.clone() };
        claimants.push(Claimant { tag: planned.tag.clone(), intent, claims });
    }
    let sender = store.start_sender(name).await?;
    match store.keys(move |keys| keys.claim(claimants)).await {
        Ok(true) => Ok(Claimed::All(Some(sender))),
        unclaimed => {
            sender.finish().await;
            unclaimed.map(|_| Claimed::None)
        }
    }
}

/// Sends submissions, several at once, until a quota is full, the scheduler stays away or the caller goes.
async fn send_each(
    submitter: &Submitter,
    site: &Site,
    caller: Caller<'_>,
    run: &Run,
    all: Vec<(Planned, Submitted)>,
    returns: mpsc::UnboundedSender<Returned>,
) {
    let is_stopped = AtomicBool::new(false);
    let is_wanted = || !is_stopped.load(Ordering::Relaxed) && !caller.has_gone();
    let send = async |planned: Planned, mut submitted: Submitted| {
        let (sent, streams) = match is_wanted().then(|| submitter.build(site, run, &planned)) {
            Some(Ok((submission, streams))) => {
                (submitter.send(site, submission, &mut submitted, &is_wanted).await, streams)
            }
            Some(Err(error)) => (Sent::Refused(error), Vec::new()),
            None => (Sent::Withheld, Vec::new()),
        };
        let must_stop = match &sent {
            Sent::Refused(error) | Sent::Undecided(error) => {
                submitter.may_be_full(error) || is_an_outage(error)
            }
            Sent::Void(error) => submitter.may_be_full(error),
            Sent::Accepted(_) | Sent::Withheld => false,
        };
        if must_stop {
            is_stopped.store(true, Ordering::Relaxed);
        }
        let _ = returns.send(Returned { planned, submitted, streams, sent });
    };
    let sends: Vec<_> =
        all.into_iter().map(|(planned, submitted)| send(planned, submitted).boxed()).collect();
    let at_once = submitter.cluster.profile().limits.concurrent_submits as usize;
    stream::iter(sends).buffer_unordered(at_once).collect::<()>().await;
}
