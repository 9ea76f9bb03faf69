use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;

use crate::{
    Accepted, Capabilities, ComputeCapability, Control, Error, ErrorKind, Family, GpuMode, GpuVendor,
    JobQuery, Listing, Memory, Node, NodeGpus, Preview, Queue, Result, Rules, Scheduler, StateKeeping,
    Submission,
    inprocess::{
        self, Engine,
        process::{self, Processes},
    },
};

/// Runs jobs as child processes, so that an engine works unchanged on a laptop.
///
/// It keeps to CPU and GPU slots, time limits, arrays and dependencies. Queue, account, QOS, reservation
/// and host memory are accepted and have no effect. Jobs are killed when the tokio runtime shuts down.
///
/// ```
/// use hpc_core::prelude::*;
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// let client = Client::new(Local::new().pretend_gpus("a100", 2));
/// let spec = JobSpec::shell("test $CUDA_VISIBLE_DEVICES = 0,1").gpus(GpuRequest::new(2)).stdout("/dev/null");
/// assert!(client.submit(spec).await?.wait().await?.is_success());
/// # Ok(()) }
/// ```
pub struct Local {
    cpus: u32,
    gpus: Vec<LocalGpu>,
    driver_failure: Option<Error>,
    engine: OnceLock<Arc<Engine>>,
}

/// A GPU that the local backend hands out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalGpu {
    /// The card's name.
    pub card: String,
    /// What picks this device in `CUDA_VISIBLE_DEVICES` or, for AMD, `ROCR_VISIBLE_DEVICES`.
    pub selector: String,
    /// Its maker.
    pub vendor: Option<GpuVendor>,
    /// Its memory.
    pub memory: Option<Memory>,
    /// Its compute capability.
    pub capability: Option<ComputeCapability>,
}

impl LocalGpu {
    /// A device of this card, picked by an index or a UUID.
    pub fn new(card: impl Into<String>, selector: impl Into<String>) -> Self {
        Self { card: card.into(), selector: selector.into(), vendor: None, memory: None, capability: None }
    }
}

/// Into how many parts a GPU is divided for jobs that share it.
const SHARDS: u32 = 16;

impl Default for Local {
    fn default() -> Self {
        Self::new()
    }
}

impl Local {
    /// A slot for each of this machine's CPUs, and no GPUs.
    pub fn new() -> Self {
        Self {
            cpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32),
            gpus: Vec::new(),
            driver_failure: None,
            engine: OnceLock::new(),
        }
    }

    /// Sets the number of CPU slots, which may be more than the machine has.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Adds GPUs.
    pub fn gpus(mut self, gpus: impl IntoIterator<Item = LocalGpu>) -> Self {
        self.gpus.extend(gpus);
        self
    }

    /// Adds GPUs that need not exist. Jobs are scheduled and get their variables as if they did.
    pub fn pretend_gpus(self, card: &str, count: u8) -> Self {
        let first = self.gpus.len();
        self.gpus((first..first + usize::from(count)).map(|index| LocalGpu::new(card, index.to_string())))
    }

    /// Says why this machine's GPUs could not be listed. A job that asks for one gets this error.
    pub fn without_gpus_because(self, error: Error) -> Self {
        Self { driver_failure: Some(error), ..self }
    }

    pub(crate) fn rules() -> Rules {
        let mut rules = inprocess::rules(Family::Local);
        rules.default_log = "local-{id}.out";
        rules.state = StateKeeping::Never;
        rules.takes_site_options = false;
        rules.gpus.modes = &[GpuMode::Dedicated, GpuMode::Shared, GpuMode::Mps];
        rules.gpus.set_up_hint = "`hpc devices` shows what this machine has";
        rules
    }

    fn engine(&self) -> &Arc<Engine> {
        self.engine.get_or_init(|| {
            let mut gpus = self.gpus.clone();
            gpus.sort_by_key(|gpu| (gpu.card.clone(), gpu.memory));
            let cards: Vec<Vec<LocalGpu>> =
                gpus.chunk_by(|a, b| (&a.card, a.memory) == (&b.card, b.memory)).map(<[_]>::to_vec).collect();
            let mut node = Node::new("localhost", self.cpus);
            for devices in &cards {
                let (LocalGpu { card, vendor, memory, capability, .. }, count) =
                    (devices[0].clone(), devices.len() as u32);
                // A job picks its card by name, so two sizes of one card need two.
                let is_ambiguous = cards.iter().filter(|other| other[0].card == card).count() > 1;
                let card = memory
                    .filter(|_| is_ambiguous)
                    .map_or(card.clone(), |memory| format!("{card} {}MiB", memory.as_mib()));
                node.gpus.push(NodeGpus {
                    vendor,
                    memory,
                    capability,
                    ..NodeGpus::new(card, count).shards(count * SHARDS)
                });
            }
            Engine::new(vec![node], Vec::new(), Arc::new(Processes(cards)), false)
        })
    }
}

/// Numbers start from the process's id, so that two programs in one folder do not share log files.
fn next_number() -> u64 {
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    u64::from(std::process::id()) * 1000 + TAKEN.fetch_add(1, Ordering::Relaxed) + 1
}

#[async_trait]
impl Scheduler for Local {
    async fn capabilities(&self) -> Result<Capabilities> {
        Ok(Capabilities {
            keeps_ended_jobs: Duration::MAX,
            changes: Some(self.engine().changes.subscribe()),
            ..Capabilities::new(Self::rules(), format!("local-{}", std::process::id()))
        })
    }

    async fn preview(&self, submission: &Submission) -> Result<Preview> {
        Ok(Preview::new("bash", process::script(submission).text))
    }

    async fn submit(&self, submission: &Submission) -> Result<Accepted> {
        if let Some(error) = self.driver_failure.clone().filter(|_| submission.gpus().is_some()) {
            return Err(error.with_kind(ErrorKind::Unsatisfiable).with_field("gpus"));
        }
        self.engine().submit(next_number(), submission).map(Accepted::new).map_err(|error| match error.kind() {
            ErrorKind::Unsatisfiable => error.with_hint(format!(
                "the local backend is one node with {} CPU slots and {} GPUs; `Local::cpus` and `Local::pretend_gpus` add more",
                self.cpus,
                self.gpus.len()
            )),
            _ => error,
        })
    }

    async fn jobs(&self, query: &JobQuery) -> Result<Listing> {
        Ok(self.engine().ledger().listing(query, |_| true))
    }

    async fn history(&self, query: &JobQuery) -> Result<Listing> {
        Ok(self.engine().ledger().listing(query, |ended| ended.is_none() || ended >= query.since))
    }

    async fn control(&self, request: &Control) -> Result<Vec<Result<()>>> {
        Ok(self.engine().control(request))
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.driver_failure.clone().map_or_else(
            || Ok(self.engine().ledger().nodes()),
            |error| Err(error.with_kind(ErrorKind::Config)),
        )
    }

    async fn queues(&self) -> Result<Vec<Queue>> {
        Ok(Vec::new())
    }
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local").field("cpus", &self.cpus).field("gpus", &self.gpus).finish()
    }
}
