//! Sending one submission so that it becomes one job, whatever happens to the reply.

use std::{
    collections::{BTreeSet, HashSet},
    pin::pin,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Client,
    calls::pauses,
    site::Site,
    twins::{Look, Sought},
};
use crate::{
    Accepted, Action, Control, Error, ErrorKind, Result, Submission, Tag, lock,
    state::journal::{Claim, Entry},
};

#[derive(Default)]
pub(super) struct Sending {
    count: AtomicU64,
    /// Submissions that this process is seeing through.
    in_hand: Mutex<HashSet<Tag>>,
    let_go: Notify,
    /// Jobs with no key that were accepted. Their intents are noted, so these can wait to be written together.
    unnoted: Mutex<Vec<Entry>>,
    named_clusters: Mutex<BTreeSet<String>>,
    pub(super) latest_look: tokio::sync::Mutex<Option<Look>>,
}

pub(super) struct InHand<'a>(&'a Sending, Vec<Tag>);

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        let mut in_hand = lock(&self.0.in_hand);
        self.1.iter().for_each(|tag| _ = in_hand.remove(tag));
        self.0.let_go.notify_waiters();
    }
}

impl Sending {
    pub(super) fn next_tag(&self, label: &str, run: &str) -> Tag {
        Tag::new(label, run, self.count.fetch_add(1, Ordering::Relaxed) + 1)
    }

    pub(super) fn hold(&self, tags: impl Iterator<Item = Tag>) -> InHand<'_> {
        let tags: Vec<Tag> = tags.collect();
        lock(&self.in_hand).extend(tags.iter().cloned());
        InHand(self, tags)
    }

    /// The clusters, other than the default one, that have taken jobs.
    pub(super) fn named_clusters(&self) -> BTreeSet<String> {
        lock(&self.named_clusters).clone()
    }
}

pub(super) enum Sent {
    Accepted(Accepted),
    Withheld,
    /// Another process took over its keys, so the job was cancelled.
    Overtaken,
}

impl Client {
    pub(super) async fn send(
        &self,
        site: &Site,
        mut submission: Submission,
        tag: &Tag,
        has_keys: bool,
        is_wanted: &(impl Fn() -> bool + Sync),
    ) -> Result<Sent> {
        let mut may_have_a_twin = false;
        let mut result =
            self.send_until_settled(site, &mut submission, tag, is_wanted, &mut may_have_a_twin).await;
        if let Err(refusal) = &result
            && let Some(other_way) = self.after_refusal(&submission, refusal).await
        {
            result = match other_way {
                Ok(rerouted) => {
                    submission = rerouted;
                    self.send_until_settled(site, &mut submission, tag, is_wanted, &mut may_have_a_twin).await
                }
                Err(explained) => Err(explained),
            };
        }
        let kept = result.as_ref().ok().and_then(|accepted| Some(accepted.as_ref()?.id.clone()));
        let sent = match result {
            Ok(Some(mut accepted)) => {
                lock(&self.0.sending.named_clusters).extend(accepted.id.cluster().map(str::to_owned));
                accepted.notes.splice(0..0, std::mem::take(&mut submission.notes));
                let entry = Entry::accepted(tag, &accepted.id, &submission);
                // If this cannot be noted, the intent is, and the job will be found by its tag.
                if !has_keys {
                    lock(&self.0.sending.unnoted).push(entry);
                    self.note_accepted(site, 64).await;
                    Ok(Sent::Accepted(accepted))
                } else if write(site, entry, has_keys).await {
                    Ok(Sent::Accepted(accepted))
                } else {
                    self.send_control(&Control::new(Action::Cancel, [accepted.id])).await;
                    return Ok(Sent::Overtaken);
                }
            }
            Ok(None) => Ok(Sent::Withheld),
            Err(error) if error.may_have_applied() => return Err(error),
            Err(error) => {
                write(site, Entry::Void { tag: tag.clone() }, has_keys).await;
                Err(error)
            }
        };
        if may_have_a_twin {
            self.hunt_twins(&Sought { tag: tag.clone(), cluster: submission.clusters() }, kept).await;
        }
        sent
    }

    /// Writes the notes that are waiting, if there are at least this many.
    pub(super) async fn note_accepted(&self, site: &Site, least: usize) {
        let entries = Some(lock(&self.0.sending.unnoted))
            .filter(|entries| entries.len() >= least)
            .map(|mut entries| std::mem::take(&mut *entries));
        site.journal.note(entries.unwrap_or_default()).await;
    }

    async fn send_until_settled(
        &self,
        site: &Site,
        submission: &mut Submission,
        tag: &Tag,
        is_wanted: &(impl Fn() -> bool + Sync),
        may_have_a_twin: &mut bool,
    ) -> Result<Option<Accepted>> {
        let mut pause = pauses();
        let mut end = None;
        loop {
            let turn = self.0.throttle.turn().await;
            if !is_wanted() {
                return Ok(None);
            }
            let sent = (Instant::now(), SystemTime::now());
            let end = *end.get_or_insert(sent.0 + self.profile().limits.patience);
            let error = match self.0.calls.submit(submission).await {
                Ok(accepted) => return Ok(Some(accepted)),
                Err(error) => error,
            };
            // The turn is kept while this is settled, so that a scheduler in trouble gets no more.
            if error.may_have_applied() {
                match self
                    .settle(site, &Sought { tag: tag.clone(), cluster: submission.clusters() }, sent, end)
                    .await
                {
                    Ok(Some(id)) => return Ok(Some(Accepted::new(id))),
                    Ok(None) => {
                        *may_have_a_twin = true;
                        if let Some(paths) = &mut submission.receipt {
                            paths.use_next_fence();
                        }
                    }
                    Err(cause) => return Err(unsettled(&error, &cause, tag)),
                }
            }
            drop(turn);
            if !error.is_temporary() || error.kind() == ErrorKind::QuotaFull || Instant::now() >= end {
                return Err(error.with_may_have_applied(false));
            }
            sleep(pause()).await;
        }
    }

    /// Finds out what became of a keyed submission whose outcome was never noted, and notes it.
    pub(super) async fn settle_intent(&self, site: &Site, claim: &Claim) -> Result<()> {
        let (sought, at) = (&Sought { tag: claim.tag.clone(), cluster: claim.cluster.clone() }, claim.at);
        let (sending, tag) = (&self.0.sending, &sought.tag);
        let let_go = pin!(sending.let_go.notified());
        if lock(&sending.in_hand).contains(tag) {
            let_go.await;
            return Ok(());
        }
        let _held = sending.hold([tag.clone()].into_iter());
        let now = Instant::now();
        let sent = (now.checked_sub(at.elapsed().unwrap_or_default()).unwrap_or(now), at);
        let earlier = Error::new(ErrorKind::Timeout, "an earlier submission with this key got no answer");
        let found = self
            .settle(site, sought, sent, now + self.profile().limits.patience)
            .await
            .map_err(|cause| unsettled(&earlier, &cause, tag))?;
        let entry = match &found {
            Some(id) => Entry::Accepted {
                tag: tag.clone(),
                at,
                id: id.clone(),
                array: claim.array.clone(),
                streams: Vec::new(),
            },
            None => Entry::Void { tag: tag.clone() },
        };
        if site.journal.write(vec![entry], true).await? && found.is_none() {
            self.hunt_twins_later(sought, None);
        }
        Ok(())
    }
}

/// False if another process has decided otherwise.
async fn write(site: &Site, entry: Entry, has_keys: bool) -> bool {
    site.journal.write(vec![entry], has_keys).await.unwrap_or(true)
}

fn unsettled(first: &Error, cause: &Error, tag: &Tag) -> Error {
    let text = format!(
        "{}; the job may exist, and looking for it failed: {}",
        first.cause_text(),
        cause.cause_text()
    );
    Error::new(first.kind(), text)
        .with_reply(first.reply().or(cause.reply()).unwrap_or_default())
        .with_hint(format!("do not just send it again: look for {tag} with `Client::find` or in the jobs' comments, or submit with the same key"))
        .with_may_have_applied(true)
        .with_tag(tag)
}
