use super::{GpuSource, Usage};

/// The GPU time of many jobs.
///
/// ```
/// use std::time::{Duration, UNIX_EPOCH};
/// use hpc_core::{overview::JobFilter, prelude::*, testing::{FakeCluster, Run}, usage::UsageTotal};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> hpc_core::Result<()> {
/// let cluster = FakeCluster::new();
/// cluster.on("train", [Run::completes(Duration::from_secs(3600)).keeps_gpus_busy(75)]);
/// let client = Client::new(cluster);
/// client.submit(JobSpec::new("train").gpus(GpuRequest::new(2))).await?.wait().await?;
///
/// let records = client.select(&JobFilter::new().since(UNIX_EPOCH)).await?;
/// let total = UsageTotal::of(&client.usage_of(records).await?);
/// assert_eq!((total.gpu_seconds, total.idle_gpu_seconds), (7200, 1800));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct UsageTotal {
    /// How many jobs and tasks have held GPUs.
    pub jobs: u64,
    /// Their GPUs times the seconds for which they held them.
    pub gpu_seconds: u64,
    /// The part of that for which the GPUs' use is known.
    pub measured_gpu_seconds: u64,
    /// The part of the measured time that was idle: an hour at 75% has 15 idle minutes.
    pub idle_gpu_seconds: u64,
}

impl UsageTotal {
    /// Adds up jobs. One whose GPU time is not known is left out.
    pub fn of<'a>(usages: impl IntoIterator<Item = &'a Usage>) -> Self {
        let mut total = Self::default();
        for usage in usages {
            let Some(seconds) = usage.gpu_seconds else { continue };
            total.jobs += 1;
            total.gpu_seconds = total.gpu_seconds.saturating_add(seconds);
            // A shared card's figures have other jobs' work in them.
            if let Some(busy) = usage.gpu_utilization
                && usage.gpu_source != Some(GpuSource::SharedCard)
            {
                let idle = (seconds as f64 * (1.0 - busy / 100.0)).round() as u64;
                total.measured_gpu_seconds = total.measured_gpu_seconds.saturating_add(seconds);
                total.idle_gpu_seconds = total.idle_gpu_seconds.saturating_add(idle);
            }
        }
        total
    }

    /// The mean utilisation over the measured time, from 0 to 100.
    pub fn gpu_utilization(self) -> Option<f64> {
        let measured = self.measured_gpu_seconds as f64;
        (measured > 0.0).then(|| 100.0 * (1.0 - self.idle_gpu_seconds as f64 / measured))
    }
}
