//! Resolving specs against a cached inventory.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Cluster,
    retry::{is_an_outage, patiently},
};
use crate::{
    Error, ErrorKind, GpuRequest, Inventory, JobSpec, Result, Submission, gpu::preflight, lock,
    submission::expand_home,
};

const FRESH_FOR: Duration = Duration::from_secs(600);
/// A refusal rests on an inventory no older than this. It keeps a batch of refusals to one refresh.
const FRESH_TO_REFUSE: Duration = Duration::from_secs(1);
/// For a request that names several cards, of which a free one is preferred.
const FRESH_TO_CHOOSE: Duration = Duration::from_secs(30);
const FAILURE_STANDS_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Cache {
    survey: tokio::sync::Mutex<Option<Survey>>,
    /// Requests that the scheduler has refused in the default queue.
    unrouted: Mutex<HashSet<GpuRequest>>,
    /// Whether the site has refused a request for naming no type of GPU.
    demands_type: AtomicBool,
    /// Whether a job has found the survey to be wrong.
    is_outdated: AtomicBool,
}

struct Survey {
    at: Instant,
    inventory: Result<Arc<Inventory>>,
}

impl Cluster {
    /// The cluster's totals, from a survey no older than this.
    pub(in crate::client) async fn surveyed(&self, max_age: Duration) -> Result<Arc<Inventory>> {
        let mut survey = self.inventory.survey.lock().await;
        survey.take_if(|_| self.inventory.is_outdated.swap(false, Ordering::Relaxed));
        let stands = |survey: &&Survey| match &survey.inventory {
            Ok(_) => survey.at.elapsed() < max_age,
            Err(error) => !is_an_outage(error) && survey.at.elapsed() < max_age.min(FAILURE_STANDS_FOR),
        };
        if let Some(survey) = survey.as_ref().filter(stands) {
            return survey.inventory.clone();
        }
        let (nodes, queues) = tokio::join!(self.nodes(), self.queues());
        let inventory =
            nodes.map(|nodes| Arc::new(Inventory::new(&nodes, queues.unwrap_or_default(), self.profile())));
        survey.insert(Survey { at: Instant::now(), inventory }).inventory.clone()
    }

    pub(in crate::client) fn outdate_inventory(&self) {
        self.inventory.is_outdated.store(true, Ordering::Relaxed);
    }

    /// `None` where the inventory cannot be read, and the scheduler has to decide.
    async fn inventory_for(&self, spec: &JobSpec, max_age: Duration) -> Result<Option<Arc<Inventory>>> {
        if self.site().await?.rules().passes_specs_on {
            return Ok(None);
        }
        if spec.gpus.is_none() {
            let is_needed = self.profile().preflight && preflight::is_worth_checking(spec);
            return Ok(if is_needed { self.surveyed(max_age).await.ok() } else { None });
        }
        // Without it a job could land on a MIG slice, so an outage is waited out.
        match patiently(self.end_of_patience(), is_an_outage, || self.surveyed(max_age)).await {
            Err(error) if is_an_outage(&error) || error.kind() == ErrorKind::Auth => Err(error),
            inventory => Ok(inventory
                .inspect_err(|error| tracing::debug!(%error, "going on without an inventory"))
                .ok()),
        }
    }

    /// Puts a spec in this site's terms.
    pub(in crate::client) async fn prepare(&self, mut spec: JobSpec) -> Result<Submission> {
        let site = self.site().await?;
        spec.workdir = Some(site.workdir(&spec)?);
        spec.stdin = spec.stdin.map(|path| expand_home(&path, site.remote_home()));
        let resolve = |inventory: Option<Arc<Inventory>>| {
            Submission::resolve(spec.clone(), site.rules(), self.profile(), inventory.as_deref())
        };
        let has_choice = spec.gpus.as_ref().is_some_and(|gpus| gpus.cards.len() > 1);
        let max_age = if has_choice { FRESH_TO_CHOOSE } else { FRESH_FOR };
        let mut submission = match resolve(self.inventory_for(&spec, max_age).await?) {
            Err(error) if matches!(error.kind(), ErrorKind::Unsatisfiable | ErrorKind::Unsupported) => {
                resolve(self.inventory_for(&spec, FRESH_TO_REFUSE).await?)
            }
            submission => submission,
        }?;
        self.reroute_if_known(&mut submission);
        if site.capabilities.opens_logs {
            submission.workdir_presence = site.presence_of(submission.workdir().as_ref()).await;
        }
        // A slice that the scheduler cuts for one job says nothing of the card.
        let gets_a_cut = submission.gpus().is_some_and(|plan| plan.mig.is_some());
        if submission.gpu_check.is_some() && !gets_a_cut && submission.clusters(site.rules()).is_none() {
            submission.gpu_reports = site.gpu_reports().and_then(|path| path.to_str().map(Into::into));
        }
        submission.remote_home = site.remote_home().map(Into::into);
        if submission.script_file().is_some() {
            submission.caller_dir = site.caller_dir().ok().and_then(|path| path.to_str().map(Into::into));
        }
        Ok(submission)
    }

    pub(in crate::client) fn reroute_if_known(&self, submission: &mut Submission) {
        if self.inventory.demands_type.load(Ordering::Relaxed) {
            submission.name_a_card();
        }
        if !submission.other_queues.names.is_empty()
            && submission.spec.gpus.as_ref().is_some_and(|gpus| lock(&self.inventory.unrouted).contains(gpus))
        {
            submission.reroute();
        }
    }

    /// Another way to send a job that was refused, or a clearer refusal.
    pub(in crate::client) async fn after_refusal(
        &self,
        submission: &Submission,
        refusal: &Error,
    ) -> Option<Result<Submission>> {
        if refusal.kind() == ErrorKind::Rejected && refusal.field() == Some("queue") {
            let names: Vec<String> = self.queues().await.ok()?.into_iter().map(|queue| queue.name).collect();
            return (!names.is_empty())
                .then(|| Err(refusal.clone().with_hint(format!("the queues are {}", names.join(", ")))));
        }
        // A site's own filter refuses in its own words.
        let words = refusal.reply().unwrap_or_default().to_ascii_lowercase();
        let asks_for = |signs: &[&str]| {
            refusal.kind() == ErrorKind::Rejected && signs.iter().any(|sign| words.contains(sign))
        };
        let mut rerouted = submission.clone();
        if asks_for(&["gpu", "gres"]) && asks_for(&["type", "model"]) && rerouted.name_a_card() {
            self.inventory.demands_type.store(true, Ordering::Relaxed);
            return Some(Ok(rerouted));
        }
        let needs_queue = refusal.kind() == ErrorKind::Unsatisfiable || asks_for(&["partition", "queue"]);
        if !needs_queue || submission.other_queues.names.is_empty() {
            return None;
        }
        if !rerouted.reroute() {
            return Some(Err(submission
                .other_queues
                .refusal()
                .with_reply(refusal.reply().unwrap_or_default())));
        }
        lock(&self.inventory.unrouted).extend(submission.spec.gpus.clone());
        Some(Ok(rerouted))
    }
}
