//! What a job has used, and what to ask for next time. See [`Job::usage`].

pub(crate) mod advice;
pub(crate) mod samples;
mod total;

use std::time::Duration;

use self::samples::Samples;
pub use self::{
    advice::{Advice, CardSize},
    total::UsageTotal,
};
use crate::{
    GpuMode, GpuRequest, GpuScope, Job, JobRecord, Layout, Memory, Result, clock, state::trace::TracedAttempt,
};

/// What a job has used, over all its attempts. What is not known is `None`, and never 0.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// Each attempt, as [`Job::attempts`] gives them.
    pub attempts: Vec<JobRecord>,
    /// How long they have run.
    pub run_time: Option<Duration>,
    /// The job's GPUs, over all its nodes.
    pub gpus: Option<u32>,
    /// Its GPUs times the seconds for which it has held them. A share of a card counts as the card.
    pub gpu_seconds: Option<u64>,
    /// The mean utilisation of its GPUs, from 0 to 100.
    pub gpu_utilization: Option<f64>,
    /// The same for each of some stretches of its run, on its first node.
    pub gpu_utilization_over_time: Vec<f64>,
    /// The most memory that was seen in use on one GPU.
    pub gpu_peak_memory: Option<Memory>,
    /// The memory that such a GPU has.
    pub gpu_memory: Option<Memory>,
    /// Where those figures come from.
    pub gpu_source: Option<GpuSource>,
    /// How many GPUs were sampled. Only a distributed job samples more than its first node.
    pub sampled_gpus: Option<u32>,
    /// How many of those were seen at work.
    pub busy_gpus: Option<u32>,
    /// The CPUs that it was given, over all its nodes.
    pub cpus: Option<u32>,
    /// User and system time over all its processes.
    pub cpu_time: Option<Duration>,
    /// The share of its CPUs' time that it used, in percent.
    pub cpu_utilization: Option<f64>,
    /// The host memory that it was given on each node.
    pub memory: Option<Memory>,
    /// The most host memory that it used on one node or, where only the scheduler measured it, in one task.
    pub peak_memory: Option<Memory>,
    /// What the figures suggest.
    pub advice: Vec<Advice>,
}

/// Where the figures of a job's GPUs come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GpuSource {
    /// The job sampled cards that it had to itself.
    Samples,
    /// It sampled a card that it shared. The figures are the card's, with the work of other jobs in them.
    SharedCard,
    /// The scheduler's accounting. That keeps the highest utilisation that it saw, so the mean may be lower.
    Scheduler,
}

/// The GPUs that a submission will hold. A count that only the scheduler can tell is 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeldGpus {
    pub(crate) in_all: u32,
    pub(crate) on_each_node: u32,
    pub(crate) are_shared: bool,
}

impl HeldGpus {
    pub(crate) fn new(request: &GpuRequest, layout: Layout) -> Self {
        let in_all = request.count.saturating_mul(match request.scope {
            GpuScope::Node => layout.nodes.unwrap_or(0),
            GpuScope::Task => layout.tasks,
            GpuScope::Job => 1,
        });
        let on_each_node = match (request.scope, layout.nodes) {
            (GpuScope::Node, _) => request.count,
            (_, Some(1)) => in_all,
            _ => 0,
        };
        Self { in_all, on_each_node, are_shared: matches!(request.mode, GpuMode::Shared | GpuMode::Mps) }
    }
}

/// One attempt that has started, by the scheduler's record and its own.
struct Attempt<'a> {
    record: &'a JobRecord,
    own: Option<&'a TracedAttempt>,
}

impl<'a> Attempt<'a> {
    fn of(record: &'a JobRecord) -> Option<Self> {
        let own =
            record.trace.as_ref().and_then(|trace| trace.0.iter().find(|own| own.number == record.attempt));
        let has_started = !record.state.is_waiting() && (record.started.is_some() || own.is_some());
        has_started.then_some(Self { record, own })
    }

    fn samples(&self) -> &'a [Samples] {
        self.own.map_or(&[], |own| &own.samples)
    }

    fn run_time(&self, is_last: bool) -> Option<Duration> {
        let sampled = self.samples().iter().map(|samples| Duration::from_secs(samples.seconds)).max();
        match (self.record.started, self.record.ended) {
            (Some(start), Some(end)) => end.duration_since(start).ok(),
            (Some(start), None) if is_last && !self.record.state.is_final() => {
                clock::since(start).max(sampled)
            }
            _ => sampled,
        }
    }

    fn gpus(&self) -> Option<u32> {
        let listed = self.record.gpus.iter().map(|gpus| gpus.count).fold(0, u32::saturating_add);
        let counts = [listed, self.own.map_or(0, |own| own.gpus), self.count(|samples| samples.cards)];
        counts.into_iter().find(|count| *count > 0)
    }

    fn count(&self, on_node: fn(&Samples) -> u32) -> u32 {
        self.samples().iter().map(on_node).fold(0, u32::saturating_add)
    }

    /// The CPU time, and the CPUs that it is for. Samples may be of some nodes only.
    fn cpu_time(&self) -> Option<(Duration, f64)> {
        let sampled: Vec<Duration> = self.samples().iter().filter_map(|samples| samples.cpu_time).collect();
        let share = (sampled.len() as f64 / self.record.nodes.len().max(1) as f64).min(1.0);
        let (cpus, sampled) =
            (f64::from(self.record.cpus.unwrap_or(0)), sampled.into_iter().reduce(Duration::saturating_add));
        match self.record.cpu_time {
            Some(accounted) if Some(accounted) >= sampled => Some((accounted, cpus)),
            _ => Some((sampled?, cpus * share)),
        }
    }
}

/// A mean of values with weights.
#[derive(Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.weight += weight;
    }

    fn get(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

impl Usage {
    pub(crate) fn of(records: Vec<JobRecord>) -> Self {
        let mut usage = Self::default();
        let (mut gpu, mut cpu) = (Mean::default(), Mean::default());
        let (mut run_time, mut gpu_seconds) = (Some(Duration::ZERO), Some(0));
        for (place, record) in records.iter().enumerate() {
            let Some(attempt) = Attempt::of(record) else { continue };
            let time = attempt.run_time(place + 1 == records.len());
            run_time = run_time.zip(time).map(|(total, time)| total.saturating_add(time));
            let held =
                attempt.gpus().zip(time).map(|(gpus, time)| time.as_secs().saturating_mul(gpus.into()));
            gpu_seconds = gpu_seconds.zip(held).map(|(total, held)| held.saturating_add(total));
            (usage.run_time, usage.gpu_seconds) = (run_time, gpu_seconds);

            let seconds = time.unwrap_or_default().as_secs_f64().max(1.0);
            usage.add_gpus(&attempt, seconds, &mut gpu);
            usage.add_host(&attempt, seconds, &mut cpu);
        }
        Self { attempts: records, gpu_utilization: gpu.get(), cpu_utilization: cpu.get(), ..usage }
    }

    fn add_gpus(&mut self, attempt: &Attempt<'_>, seconds: f64, mean: &mut Mean) {
        self.gpus = attempt.gpus().or(self.gpus);
        let known: Vec<&Samples> = attempt
            .samples()
            .iter()
            .filter(|samples| samples.gpu_peak.is_some() || samples.utilization().is_some())
            .collect();
        for samples in &known {
            if let Some(utilization) = samples.utilization() {
                mean.add(utilization, seconds * f64::from(samples.cards));
            }
            if samples.gpu_peak > self.gpu_peak_memory {
                (self.gpu_peak_memory, self.gpu_memory) = (samples.gpu_peak, samples.gpu_size);
            }
        }
        if let Some(first) = known.first() {
            self.gpu_source = Some(if first.is_shared { GpuSource::SharedCard } else { GpuSource::Samples });
            self.gpu_utilization_over_time.extend(first.utilization_over_time());
            self.sampled_gpus = Some(attempt.count(|samples| samples.cards));
            if first.utilization().is_some() {
                self.busy_gpus = self.busy_gpus.max(Some(attempt.count(|samples| samples.busy_cards)));
            }
        } else if let Some(utilization) = attempt.record.peak_gpu_utilization {
            mean.add(utilization.into(), seconds * f64::from(attempt.gpus().unwrap_or(1)));
            self.gpu_peak_memory = self.gpu_peak_memory.max(attempt.record.peak_gpu_memory);
            self.gpu_source = self.gpu_source.or(Some(GpuSource::Scheduler));
        }
    }

    fn add_host(&mut self, attempt: &Attempt<'_>, seconds: f64, mean: &mut Mean) {
        let (record, samples) = (attempt.record, attempt.samples());
        self.cpus = record.cpus.or(self.cpus);
        if let Some((time, cpus)) = attempt.cpu_time() {
            self.cpu_time = Some(self.cpu_time.unwrap_or_default().saturating_add(time));
            let measured_for = match samples.first() {
                Some(samples) if Some(time) != record.cpu_time => (samples.seconds as f64).max(1.0),
                _ => seconds,
            };
            if cpus > 0.0 {
                mean.add(100.0 * time.as_secs_f64() / (measured_for * cpus), seconds * cpus);
            }
        }
        let given = record.memory.map(|all| Memory::bytes(all.as_bytes() / record.nodes.len().max(1) as u64));
        self.memory = given.or(samples.first().and_then(|samples| samples.asked)).or(self.memory);
        let peaks = samples.iter().map(|samples| samples.peak).chain([record.peak_memory, self.peak_memory]);
        self.peak_memory = peaks.max().flatten();
    }
}

impl Job {
    /// What it has used so far, against what it asked for, with advice. It needs nothing of an administrator.
    ///
    /// A GPU job samples its cards and processes after 2 seconds, and then at growing pauses of up to 30. Without
    /// samples, the figures are those of the scheduler's accounting. Dropping the future does nothing to the job.
    ///
    /// ```
    /// use std::time::Duration;
    /// use hpc_core::{prelude::*, testing::{FakeCluster, Run}, usage::Advice};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
    /// let cluster = FakeCluster::new();
    /// cluster.on("train", [Run::completes(Duration::from_secs(3600)).keeps_gpus_busy(0)]);
    ///
    /// let job = Client::new(cluster).submit(JobSpec::new("train").gpus(GpuRequest::new(2))).await?;
    /// job.wait().await?;
    /// let usage = job.usage().await?;
    /// assert_eq!((usage.gpu_seconds, usage.gpu_utilization), (Some(7200), Some(0.0)));
    /// assert_eq!(usage.advice, [Advice::IdleGpus]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`attempts`](Self::attempts).
    pub async fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::of(self.attempts().await?);
        usage.advice = advice::gather(self, &usage).await;
        Ok(usage)
    }
}
