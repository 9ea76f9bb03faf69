use std::{sync::Arc, time::Duration};

use futures_util::{Stream, stream};
use hpc_core::{Memory, Result};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::{Device, DeviceSource, Host, Usage};

/// Samples of what the visible devices are doing, and a running summary of them.
///
/// ```
/// use hpc_gpu::{Memory, testing::FakeDevices};
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> hpc_gpu::Result<()> {
/// let gpus = FakeDevices::nvidia("NVIDIA L4", Memory::gib(24), 1);
/// let mut sampler = gpus.host().sample(Duration::from_millis(5)).await?;
/// for busy in [0, 10] {
///     gpus.edit(0, |device| device.usage.utilisation = Some(busy));
///     sampler.next().await?;
/// }
/// assert_eq!(sampler.summary()[0].mean_utilisation, Some(5.0));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Sampler {
    host: Host,
    devices: Arc<[(Device, Arc<dyn DeviceSource>)]>,
    /// With no interval, samples do not wait for the timer's next millisecond.
    ticks: Option<Interval>,
    summaries: Vec<Summary>,
}

/// What one device did over the samples so far.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The device, as it was at the start.
    pub device: Device,
    /// The most memory in use.
    pub peak_memory: Option<Memory>,
    /// The mean utilisation, in percent.
    pub mean_utilisation: Option<f64>,
    /// The energy used, in joules, worked out from the power at each sample.
    pub energy: Option<f64>,
    utilisations: u64,
    last_power: Option<(Instant, f64)>,
}

impl Summary {
    fn add(&mut self, usage: &Usage, now: Instant) {
        self.peak_memory = self.peak_memory.max(usage.memory_used);
        if let Some(busy) = usage.utilisation {
            self.utilisations += 1;
            let mean = self.mean_utilisation.get_or_insert(0.0);
            *mean += (f64::from(busy) - *mean) / self.utilisations as f64;
        }
        if let Some(power) = usage.power
            && let Some((then, before)) = self.last_power.replace((now, power))
        {
            *self.energy.get_or_insert(0.0) += (power + before) / 2.0 * (now - then).as_secs_f64();
        }
    }
}

impl Sampler {
    pub(crate) fn new(host: Host, devices: Vec<(Device, Arc<dyn DeviceSource>)>, interval: Duration) -> Self {
        let mut ticks =
            tokio::time::interval(interval.clamp(Duration::from_nanos(1), Duration::from_secs(365 * 86_400)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let summary = |(device, _): &(Device, _)| Summary {
            device: device.clone(),
            peak_memory: None,
            mean_utilisation: None,
            energy: None,
            utilisations: 0,
            last_power: None,
        };
        Self {
            host,
            summaries: devices.iter().map(summary).collect(),
            devices: devices.into(),
            ticks: (!interval.is_zero()).then_some(ticks),
        }
    }

    /// Waits for the next sample: an entry for each device, in the order of [`summary`](Self::summary).
    pub async fn next(&mut self) -> Result<Vec<Usage>> {
        if let Some(ticks) = &mut self.ticks {
            ticks.tick().await;
        }
        let devices = self.devices.clone();
        let sample: Vec<Usage> = self
            .host
            .ask(move |_| Ok(devices.iter().map(|(device, source)| source.usage(device)).collect()))
            .await?;
        self.summaries
            .iter_mut()
            .zip(&sample)
            .for_each(|(summary, usage)| summary.add(usage, Instant::now()));
        Ok(sample)
    }

    /// The samples, as a stream that never ends.
    pub fn stream(&mut self) -> impl Stream<Item = Result<Vec<Usage>>> {
        stream::unfold(self, async |sampler| Some((sampler.next().await, sampler)))
    }

    /// What each device has done so far.
    pub fn summary(&self) -> &[Summary] {
        &self.summaries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_gap_in_the_readings_does_not_count_as_idle() {
        let gpus = crate::testing::FakeDevices::nvidia("L4", Memory::gib(24), 1);
        let mut summary = gpus.host().sample(Duration::ZERO).await.unwrap().summaries.remove(0);
        let busy = |percent, watts, gib| Usage {
            utilisation: Some(percent),
            power: Some(watts),
            memory_used: Some(Memory::gib(gib)),
            memory_free: None,
        };
        let start = Instant::now();
        for (second, usage) in (0..).zip([busy(100, 100.0, 9), Usage::default(), busy(50, 300.0, 2)]) {
            summary.add(&usage, start + Duration::from_secs(second));
        }
        assert_eq!(
            (summary.peak_memory, summary.mean_utilisation, summary.energy),
            (Some(Memory::gib(9)), Some(75.0), Some(400.0))
        );
    }
}
