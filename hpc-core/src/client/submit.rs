//! Taking a batch of specs to a result for each.
//!
//! It goes in rounds. A round looks up the keys, packs what is left, notes the intents in one write and sends.
//! What is refused for its size, or for a full quota, goes into the next round.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::timeout,
};

use super::{
    Client, Event, Job,
    pack::{self, Item, Templates},
    prepare::is_an_outage,
    room::Room,
    send::Sent,
    site::Site,
    watch::{Origin, Watch},
};
use crate::{
    Accepted, Array, Error, ErrorKind, JobSpec, JobState, Result, Streams, Submission, Tag,
    state::journal::{Claim, Entry, Key},
};

struct Batch<'a> {
    client: &'a Client,
    site: &'a Site,
    templates: Templates,
    /// An item is here until it has its result.
    items: Vec<Option<Item>>,
    results: Vec<Option<Result<Job>>>,
    open: VecDeque<usize>,
    packs: bool,
    /// Under a full quota, how many jobs the next round tries.
    window: Option<usize>,
    room: Room,
    /// Set once the scheduler has been away for longer than the patience, which the whole batch shares.
    outage: OnceLock<Error>,
    /// Closed when the caller has gone.
    caller: watch::Receiver<()>,
}

/// Items that travel as one submission.
struct Parcel {
    tag: Tag,
    template: Arc<Submission>,
    /// Which of the batch's templates that is.
    kind: usize,
    places: Vec<usize>,
}

impl Client {
    pub(super) fn submit_each(
        &self,
        specs: impl IntoIterator<Item = JobSpec>,
        packs: bool,
    ) -> impl Future<Output = Vec<Result<Job>>> + Send + 'static {
        let mut templates = Templates::default();
        let (items, results): (Vec<_>, Vec<_>) = specs
            .into_iter()
            .map(|spec| {
                templates.split(spec).map_or_else(|error| (None, Some(Err(error))), |item| (Some(item), None))
            })
            .unzip();
        let (client, count) = (self.clone(), items.len());
        let (present, caller) = watch::channel(());
        let work = async move {
            let open: VecDeque<usize> = (0..count).filter(|place| items[*place].is_some()).collect();
            let site = if open.is_empty() { Err(abandoned()) } else { client.site().await };
            let site = match site {
                Ok(site) => site,
                Err(error) => {
                    return results
                        .into_iter()
                        .map(|result| result.unwrap_or_else(|| Err(error.clone().during("submit"))))
                        .collect();
                }
            };
            Batch {
                client: &client,
                site,
                templates,
                items,
                results,
                open,
                packs,
                window: None,
                room: Room::default(),
                outage: OnceLock::new(),
                caller,
            }
            .run()
            .await
        };
        // In a task of its own, a submission that is on its way is seen through and noted even if the caller goes.
        async move {
            let _present = present;
            tokio::spawn(work)
                .await
                .unwrap_or_else(|_| vec![Err(abandoned().with_may_have_applied(true)); count])
        }
    }
}

pub(super) fn abandoned() -> Error {
    Error::new(ErrorKind::Unavailable, "the submission was abandoned")
}

impl Batch<'_> {
    async fn run(mut self) -> Vec<Result<Job>> {
        let client = self.client;
        self.site.open_receipts(&client.0.run).await;
        let mut at_the_door = None;
        let mut pause = client.profile().limits.poll_interval / 10;
        while !self.open.is_empty() && self.caller.has_changed().is_ok() {
            if let Some(outage) = self.outage.get().cloned() {
                let places = Vec::from(std::mem::take(&mut self.open));
                self.fail(&places, &outage);
                break;
            }
            let room = pin!(client.0.throttle.room.notified());
            let Some((refusal, size)) = self.round().await else {
                self.window = self.window.map(|window| window.saturating_mul(2));
                continue;
            };
            self.window = Some((size / 2).max(1));
            if size > 1 {
                continue;
            }
            client.0.subscribers.tell(&Event::WaitingForRoom(refusal));
            let wait = async {
                if at_the_door.is_none() {
                    at_the_door = Some(client.0.throttle.at_the_door.lock().await);
                }
                let _ = timeout(pause, room).await;
            };
            tokio::select! {
                () = wait => pause = (pause * 2).min(client.profile().limits.poll_interval * 3),
                _ = self.caller.changed() => {}
            }
        }
        self.results.into_iter().map(|result| result.unwrap_or_else(|| Err(abandoned()))).collect()
    }

    fn item(&self, place: usize) -> Option<&Item> {
        self.items[place].as_ref()
    }

    fn finish(&mut self, place: usize, result: Result<Job>) {
        let Some(item) = self.items[place].take() else { return };
        let action = || format!("submit {:?}", self.templates.get(item.template).display_name());
        self.results[place] = Some(result.map_err(|error| error.during(action())));
    }

    fn fail(&mut self, places: &[usize], error: &Error) {
        places.iter().for_each(|place| self.finish(*place, Err(error.clone())));
    }

    fn note_outage(&self, error: &Error) {
        if is_an_outage(error) {
            let unsent = Error::new(ErrorKind::Unavailable, "the scheduler is away, so this was not sent");
            let _ = self.outage.set(unsent.with_reply(error.cause_text()).with_hint("submit it again later"));
        }
    }

    fn put_back(&mut self, mut places: Vec<usize>) {
        places.sort_unstable();
        places.into_iter().rev().for_each(|place| self.open.push_front(place));
    }

    /// Gives the refusal and the number of specs refused, if the quota was full.
    async fn round(&mut self) -> Option<(Error, usize)> {
        let count = self.window.unwrap_or(usize::MAX).min(self.open.len());
        let (mut places, mut slots) = self.take(count).await?;
        if let Err(error) = self.resolve_keys(&mut places).await {
            self.fail(&places, &error);
            return None;
        }
        let parcels = self.wrap(places).await;
        let _held = self.client.0.sending.hold(parcels.iter().map(|parcel| parcel.tag.clone()));
        match self.note_intents(&parcels).await {
            Ok(true) => self.send(parcels, &mut slots).await,
            outcome => {
                let places: Vec<usize> = parcels.into_iter().flat_map(|parcel| parcel.places).collect();
                outcome
                    .map(|_| self.put_back(places.clone()))
                    .unwrap_or_else(|error| self.fail(&places, &error));
                None
            }
        }
    }

    /// Takes up to `count` specs for a round, as many as the cap on queued jobs has room for.
    async fn take(&mut self, count: usize) -> Option<(Vec<usize>, Option<OwnedSemaphorePermit>)> {
        let throttle = &self.client.0.throttle;
        if !throttle.is_capped() {
            return Some((self.open.drain(..count).collect(), None));
        }
        let tasks = |place: &usize| {
            let array = self.item(*place).and_then(|item| self.templates.get(item.template).array.as_ref());
            array.map_or(1, |array| array.indices().len())
        };
        let (first, mut caller) = (tasks(self.open.front()?), self.caller.clone());
        let slots = tokio::select! {
            slots = throttle.slots(first, first + count - 1) => slots?,
            _ = caller.changed() => return None,
        };
        let mut room = slots.num_permits().saturating_sub(first);
        let fitting = self
            .open
            .iter()
            .take(count)
            .skip(1)
            .map_while(|place| room.checked_sub(tasks(place)).map(|left| room = left));
        let fitting = 1 + fitting.count();
        Some((self.open.drain(..fitting).collect(), Some(slots)))
    }

    /// Gives their jobs to specs whose keys are known, and leaves in `places` those that must be sent.
    async fn resolve_keys(&mut self, places: &mut Vec<usize>) -> Result<()> {
        let keyed: Vec<(usize, String)> = places
            .iter()
            .filter_map(|place| Some((*place, self.item(*place)?.key.as_ref()?.0.clone())))
            .collect();
        let claims = self.site.journal.claims(keyed.iter().map(|(_, key)| key.clone()).collect()).await?;
        let (mut later, mut known, mut first_uses) = (Vec::new(), Vec::new(), HashSet::new());
        let mut unsettled = BTreeMap::<Tag, (Claim, Vec<usize>)>::new();
        let mut origin = None;
        for ((place, key), claim) in keyed.into_iter().zip(claims) {
            let digest = self.item(place).and_then(|item| item.key.as_ref()).map(|key| key.1);
            match claim {
                None if first_uses.insert(key.clone()) => {}
                None => later.push(place),
                Some(claim) if Some(claim.digest) != digest => {
                    let error =
                        Error::new(ErrorKind::KeyConflict, format!("{key:?} was used for a different spec"));
                    self.finish(
                        place,
                        Err(error.with_field("key").with_hint("give each different job its own key")),
                    );
                }
                Some(claim @ Claim { id: None, .. }) => {
                    unsettled.entry(claim.tag.clone()).or_insert((claim, Vec::new())).1.push(place)
                }
                Some(claim) => known.push((place, self.known_job(place, claim, &mut origin))),
            }
        }
        self.client.confirm(known.iter_mut().map(|(_, job)| job).collect()).await;
        known.into_iter().for_each(|(place, job)| self.finish(place, job));

        let (client, site) = (self.client, self.site);
        let settled = futures_util::future::join_all(
            unsettled.values().map(|(claim, _)| client.settle_intent(site, claim)),
        )
        .await;
        for ((.., waiting), result) in unsettled.into_values().zip(settled) {
            result.map(|()| later.extend(&waiting)).unwrap_or_else(|error| self.fail(&waiting, &error));
        }
        let deferred: HashSet<usize> = later.iter().copied().collect();
        places.retain(|place| self.items[*place].is_some() && !deferred.contains(place));
        self.put_back(later);
        Ok(())
    }

    fn known_job(&self, place: usize, claim: Claim, last: &mut Option<Arc<Origin>>) -> Result<Job> {
        let (Some(id), Some(item)) = (claim.id, self.item(place)) else { return Err(abandoned()) };
        let new = || Origin {
            cluster: self.site.cluster.clone(),
            tag: Some(claim.tag.clone()),
            submitted: Some(claim.at),
            is_first_hand: false,
            notes: Vec::new(),
        };
        let origin = last
            .take()
            .filter(|origin| origin.tag.as_ref() == Some(&claim.tag))
            .unwrap_or_else(|| Arc::new(new()));
        let template = self.templates.get(item.template);
        let is_array = claim.index.is_some() || template.array.is_some();
        let workdir = self.site.workdir(template)?;
        let (family, home) = (self.site.capabilities.family, self.site.remote_home());
        let streams = item.streams(template, family, &workdir.to_string_lossy(), home, is_array)?;
        let id = claim.index.map_or(id.clone(), |index| id.task(index));
        Ok(self.client.unconfirmed(id, template.array.as_ref(), last.insert(origin), Some(Arc::new(streams))))
    }

    /// Prepares each template for the site, and divides its items into parcels.
    async fn wrap(&mut self, places: Vec<usize>) -> Vec<Parcel> {
        let client = self.client;
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for place in places {
            self.item(place)
                .into_iter()
                .for_each(|item| groups.entry(item.template).or_default().push(place));
        }
        let antecedents = groups.keys().flat_map(|template| &self.templates.get(*template).dependencies);
        let antecedents = client
            .antecedents(self.site, antecedents.map(|dependency| dependency.job.clone()).collect())
            .await;
        let limit = if self.packs { client.array_limit(self.site) } else { 1 };

        let mut parcels = Vec::new();
        for (kind, places) in groups {
            let spec = self.templates.get(kind);
            let prepared = match self
                .outage
                .get()
                .cloned()
                .map_or_else(|| antecedents.still_open(&spec.dependencies), Err)
            {
                Ok(dependencies) => {
                    let mut spec = spec.clone();
                    spec.dependencies = dependencies;
                    client.prepare(spec).await.inspect_err(|error| self.note_outage(error))
                }
                Err(error) => Err(error),
            };
            let template = match prepared {
                Ok(template) => Arc::new(template),
                Err(error) => {
                    self.fail(&places, &error);
                    continue;
                }
            };
            let items: Vec<&Item> = places.iter().filter_map(|place| self.item(*place)).collect();
            let mut places = places.iter().copied();
            for length in pack::split(&template, &items, limit) {
                let tag = client.0.sending.next_tag(client.label(), &client.0.run);
                parcels.push(Parcel {
                    tag,
                    template: template.clone(),
                    kind,
                    places: places.by_ref().take(length).collect(),
                });
            }
        }
        parcels.sort_by_key(|parcel| parcel.places.first().copied());
        parcels
    }

    fn keys(&self, parcel: &Parcel) -> Vec<Key> {
        let key = |(index, place): (usize, &usize)| {
            let (name, digest) = self.item(*place)?.key.as_deref()?.clone();
            Some(Key { name, digest, index: index as u32 })
        };
        parcel.places.iter().enumerate().filter_map(key).collect()
    }

    /// False if another caller has taken one of the keys meanwhile.
    async fn note_intents(&self, parcels: &[Parcel]) -> Result<bool> {
        let intent = |parcel: &Parcel| Entry::Intent {
            tag: parcel.tag.clone(),
            at: SystemTime::now(),
            cluster: parcel.template.clusters(),
            packed: parcel.places.len() > 1,
            array: parcel
                .template
                .spec
                .array
                .clone()
                .or(Some(parcel.places.len() as u32).filter(|tasks| *tasks > 1).map(Array::new)),
            keys: self.keys(parcel),
        };
        self.site
            .journal
            .write(parcels.iter().map(intent).collect(), parcels.iter().any(|parcel| self.has_keys(parcel)))
            .await
    }

    fn has_keys(&self, parcel: &Parcel) -> bool {
        parcel.places.iter().any(|place| self.item(*place).is_some_and(|item| item.key.is_some()))
    }

    async fn send(
        &mut self,
        parcels: Vec<Parcel>,
        slots: &mut Option<OwnedSemaphorePermit>,
    ) -> Option<(Error, usize)> {
        let (client, limits) = (self.client, &self.client.profile().limits);
        let is_full = AtomicBool::new(false);
        let sends: Vec<_> = parcels
            .iter()
            .enumerate()
            .map(|(at, parcel)| self.send_one(parcel, &is_full).map(move |sent| (at, sent)).boxed())
            .collect();
        let outcomes: Vec<_> =
            stream::iter(sends).buffer_unordered(limits.concurrent_submits as usize).collect().await;

        client.note_accepted(self.site, 1).await;
        let (mut again, mut quota, mut unsent) = (Vec::new(), None, Vec::new());
        let mut parcels: Vec<_> = parcels.into_iter().map(Some).collect();
        for (parcel, outcome) in
            outcomes.into_iter().filter_map(|(at, outcome)| Some((parcels[at].take()?, outcome)))
        {
            let size = parcel.places.len();
            match outcome {
                Ok((Sent::Accepted(accepted), streams, at)) => {
                    self.deliver(&parcel, (accepted, at), streams, slots)
                }
                Ok((Sent::Withheld, ..)) => {
                    unsent.push(parcel.tag);
                    again.extend(parcel.places);
                }
                Ok((Sent::Overtaken, ..)) => again.extend(parcel.places),
                Err(error) if error.kind() == ErrorKind::ArrayTooLarge && size > 1 => {
                    client.0.throttle.array_was_too_large(size);
                    again.extend(parcel.places);
                }
                Err(error) if client.may_be_full(&error) => {
                    match self.room.may_come(client, (parcel.kind, &parcel.template), size, &error).await {
                        Ok(()) => {
                            quota = Some((error, size));
                            again.extend(parcel.places);
                        }
                        Err(error) => self.fail_all_like(&parcel, &error),
                    }
                }
                Err(error) => self.fail(&parcel.places, &error),
            }
        }
        if !unsent.is_empty() {
            self.window = Some(limits.concurrent_submits as usize);
        }
        let void = unsent.into_iter().map(|tag| Entry::Void { tag }).collect();
        let has_keys = again.iter().any(|place| self.item(*place).is_some_and(|item| item.key.is_some()));
        let _ = self.site.journal.write(void, has_keys).await;
        self.put_back(again);
        quota
    }

    async fn send_one(
        &self,
        parcel: &Parcel,
        is_full: &AtomicBool,
    ) -> Result<(Sent, Vec<Arc<Streams>>, SystemTime)> {
        let is_wanted = || {
            !is_full.load(Ordering::Relaxed)
                && self.outage.get().is_none()
                && self.caller.has_changed().is_ok()
        };
        if !is_wanted() {
            return Ok((Sent::Withheld, Vec::new(), SystemTime::now()));
        }
        let items: Vec<&Item> = parcel.places.iter().filter_map(|place| self.item(*place)).collect();
        let (mut submission, streams) = pack::build(&parcel.template, self.site.capabilities.family, &items)?;
        self.client.reroute_if_known(&mut submission);
        self.client.mark(&mut submission, &parcel.tag, self.site);
        let sent =
            self.client.send(self.site, submission, &parcel.tag, self.has_keys(parcel), &is_wanted).await;
        is_full.fetch_or(sent.as_ref().is_err_and(|error| self.client.may_be_full(error)), Ordering::Relaxed);
        Ok((sent.inspect_err(|error| self.note_outage(error))?, streams, SystemTime::now()))
    }

    /// Fails a parcel, and the specs still to be sent that ask for the same.
    fn fail_all_like(&mut self, parcel: &Parcel, error: &Error) {
        let (alike, others): (Vec<usize>, Vec<usize>) = self
            .open
            .iter()
            .partition(|place| self.item(**place).is_some_and(|item| item.template == parcel.kind));
        self.open = others.into();
        self.fail(&[&parcel.places[..], &alike].concat(), error);
    }

    fn deliver(
        &mut self,
        parcel: &Parcel,
        (accepted, at): (Accepted, SystemTime),
        streams: Vec<Arc<Streams>>,
        slots: &mut Option<OwnedSemaphorePermit>,
    ) {
        self.room.was_found_for(parcel.kind);
        let (id, spec) = (accepted.id, &parcel.template.spec);
        if !accepted.leaves_receipts {
            self.client.poll_soon();
        }
        let origin = Arc::new(Origin {
            cluster: self.site.cluster.clone(),
            tag: Some(parcel.tag.clone()),
            submitted: Some(at),
            is_first_hand: true,
            notes: accepted.notes,
        });
        let state = if spec.hold { JobState::Held } else { JobState::Pending };
        let ids: Vec<_> = match (&spec.array, parcel.places.len()) {
            (Some(array), _) => array.indices().into_iter().map(|index| id.task(index)).collect(),
            (None, 1) => vec![id.clone()],
            (None, count) => (0..count as u32).map(|index| id.task(index)).collect(),
        };
        let watch =
            |(id, streams): (_, &Arc<Streams>)| Watch::new(id, origin.clone(), Some(streams.clone()), state);
        let mut watches: Vec<_> = ids.into_iter().zip(streams.iter().cycle()).map(watch).collect();
        watches
            .iter()
            .for_each(|watch| watch.status().slot = slots.as_mut().and_then(|slots| slots.split(1)));
        self.client.follow(&mut watches);
        watches.iter().for_each(|watch| self.client.0.subscribers.tell_of(watch));
        match parcel.places[..] {
            [place] => self.finish(place, Ok(Job::new(self.client, id, watches))),
            _ => parcel.places.iter().zip(watches).for_each(|(place, watch)| {
                self.finish(*place, Ok(Job::new(self.client, watch.id.clone(), [watch])))
            }),
        }
    }
}
