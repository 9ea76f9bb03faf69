//! The client's calls on many of the caller's jobs, of which it follows none.

use std::time::{Duration, SystemTime};

use super::{Client, attempts, cluster::retry::briefly, find};
use crate::{
    Error, ErrorKind, JobId, JobQuery, JobRecord, Pool, Result, Usage, clock,
    overview::{GpuDemand, JobFilter, JobGroup},
};

/// How far back the latest job is looked for, in turn. A month of history can take long to read.
const LATEST_WITHIN: [Duration; 3] =
    [Duration::from_secs(3600), Duration::from_secs(86_400), Duration::from_secs(30 * 86_400)];

impl Client {
    /// The caller's jobs that meet a filter, in order of id. [`describe`](Self::describe) adds their keys and commands.
    ///
    /// Where the cluster keeps no history, past jobs are those that were submitted through this state folder.
    /// The [`overview`](crate::overview) module has an example. Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked.
    pub async fn select(&self, filter: &JobFilter) -> Result<Vec<JobRecord>> {
        let cluster = &self.0.cluster;
        let mut records = match filter.since {
            None => {
                find::list_by(cluster, JobQuery { skips_details: filter.skips_details, ..JobQuery::mine() })
                    .await?
            }
            Some(since) => self.past_jobs(since).await.map_err(|error| error.during("list past jobs"))?,
        };
        records.retain(|record| filter.matches(record));
        Ok(records)
    }

    async fn past_jobs(&self, since: SystemTime) -> Result<Vec<JobRecord>> {
        match find::history(&self.0.cluster, since).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                find::remembered(&self.0.cluster, since).await
            }
            found => found,
        }
    }

    /// Gives records the keys and commands that their jobs were submitted with, as far as the state folder has them.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let state = tempfile::tempdir().unwrap();
    /// # let client = Client::with_profile(hpc_core::testing::FakeCluster::new(), Profile::default().state_folder(state.path()));
    /// # client.submit(JobSpec::new("train").arg("--fast")).await?;
    /// let mut records = client.select(&Default::default()).await?;
    /// client.describe(&mut records).await;
    /// assert_eq!(records[0].command.as_deref(), Some("train --fast"));
    /// # Ok(()) }
    /// ```
    pub async fn describe(&self, records: impl IntoIterator<Item = &mut JobRecord>) {
        find::describe(&self.0.cluster, records.into_iter().collect()).await;
    }

    /// The caller's latest [job, array or sweep](JobGroup) among those that meet a filter. It is empty if there has been none
    /// in 30 days. A pool's workers do not count.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::{overview::JobFilter, prelude::*};
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new());
    /// client.submit(JobSpec::new("first").hold(true)).await?;
    /// let second = client.submit(JobSpec::new("second").hold(true)).await?;
    /// assert_eq!(&client.latest(&JobFilter::new()).await?[0].id, second.id());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`select`](Self::select).
    pub async fn latest(&self, filter: &JobFilter) -> Result<Vec<JobRecord>> {
        let submitted = |records: &[JobRecord]| records.iter().map(|record| record.submitted).min().flatten();
        let mut latest = Vec::new();
        for within in LATEST_WITHIN {
            let since = filter.since.unwrap_or(clock::now() - within);
            let mut records = self.select(&filter.clone().since(since)).await?;
            records.retain(|record| !Pool::is_worker(record));
            let groups = JobGroup::fold(&records).map(JobGroup::records);
            latest = groups.max_by_key(|records| submitted(records)).unwrap_or_default().to_vec();
            // After an older job that still runs, a later one may have come and gone.
            if filter.since.is_some() || submitted(&latest) >= Some(since) {
                break;
            }
        }
        Ok(latest)
    }

    /// The records of those of these ids that are the caller's jobs, in the queue or past.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// # let client = Client::new(Local::new());
    /// # let job = client.submit(JobSpec::new("true").stdout("/dev/null").hold(true)).await?;
    /// let ids: Vec<JobId> = (job.id().number()..).take(10).map(JobId::new).collect();
    /// assert_eq!(client.own_among(&ids).await?.len(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The scheduler's, if it cannot be asked. An id that no job has is no error.
    pub async fn own_among(&self, ids: &[JobId]) -> Result<Vec<JobRecord>> {
        let (user, found) = tokio::join!(self.0.cluster.user(), self.status(ids));
        let (user, mut own) = (user?, Vec::new());
        for records in found {
            match records {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                records => own.extend(records?),
            }
        }
        own.retain(|record| record.user.as_ref().is_none_or(|owner| *owner == user));
        Ok(own)
    }

    /// What each of these jobs has used, in one batch. It is [`Job::usage`](crate::Job::usage) without the advice.
    ///
    /// [`UsageTotal`](crate::usage::UsageTotal) adds them up, and has an example.
    ///
    /// Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// The scheduler's, if its history cannot be read.
    pub async fn usage_of(&self, records: Vec<JobRecord>) -> Result<Vec<Usage>> {
        let attempts = attempts::of_listed(&self.0.cluster, records).await;
        Ok(attempts
            .map_err(|error| error.during("read what the jobs used"))?
            .into_iter()
            .map(Usage::of)
            .collect())
    }

    /// The GPUs that all users' jobs wait for, as far as the site shows them. A job is left out if it could not use a
    /// free GPU now, as when it is held or waits for another job.
    ///
    /// Dropping the future changes nothing.
    ///
    /// ```
    /// use std::time::Duration;
    /// use hpc_core::prelude::*;
    ///
    /// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
    /// let client = Client::new(Local::new().pretend_gpus("a100", 1));
    /// let spec = JobSpec::new("sleep").arg("60").gpus(GpuRequest::new(1)).stdout("/dev/null");
    /// let job = client.submit(spec.array(Array::new(3))).await?;
    /// assert_eq!(client.gpu_demand().await?[0].gpus, 2);
    /// job.cancel().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the backend cannot list other users' jobs, or the scheduler's.
    pub async fn gpu_demand(&self) -> Result<Vec<GpuDemand>> {
        let cluster = &self.0.cluster;
        let query = JobQuery { all_users: true, skips_details: true, ..JobQuery::mine() };
        let demand = async {
            let (site, listing) = tokio::try_join!(cluster.site(), briefly(|| cluster.jobs(&query)))?;
            if !site.capabilities.lists_all_users && !site.is_in_process() {
                return Err(Error::new(ErrorKind::Unsupported, "this backend lists only the caller's jobs"));
            }
            Ok(GpuDemand::of(&listing.records, site.rules()))
        };
        demand.await.map_err(|error| error.during("count the GPUs that jobs wait for"))
    }
}
