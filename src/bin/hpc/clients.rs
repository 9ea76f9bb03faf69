//! A job is either the cluster's or a task of its pool. Commands on jobs that exist ask whichever has it.

use hpc_sdk::{Client, Connection, JobId, JobRecord, Pool, Result, overview::JobFilter};
use tokio::sync::OnceCell;

pub(crate) struct Clients {
    pub(crate) cluster: Client,
    /// `None` if no task has ever been put in the pool. Finding that out asks the scheduler, so it is put off.
    pool: OnceCell<Option<Client>>,
    replaces_workers: bool,
}

impl Clients {
    pub(crate) fn of(connection: Connection) -> Self {
        Self { cluster: connection.client, pool: OnceCell::new(), replaces_workers: false }
    }

    /// For a command that waits for tasks to end, and so needs them to have workers.
    pub(crate) fn for_waiting(connection: Connection) -> Self {
        Self { replaces_workers: true, ..Self::of(connection) }
    }

    async fn pool(&self) -> Option<&Client> {
        let open = async || {
            // Each batch of tasks says how many workers it may have, so the number here is never used.
            let pool = Pool::new(self.cluster.clone(), 1);
            let pool = if self.replaces_workers { pool } else { pool.without_replacing_workers() };
            pool.has_been_used().await.then(|| pool.into_client())
        };
        self.pool.get_or_init(open).await.as_ref()
    }

    pub(crate) async fn owner_of(&self, id: &JobId) -> &Client {
        match Pool::is_task(id) {
            true => self.pool().await.unwrap_or(&self.cluster),
            false => &self.cluster,
        }
    }

    pub(crate) async fn select(&self, filter: &JobFilter) -> Result<Vec<JobRecord>> {
        self.collect(async |client| client.select(filter).await).await
    }

    /// Gives records their keys and commands.
    pub(crate) async fn describe(&self, records: &mut [JobRecord]) {
        let (tasks, jobs): (Vec<_>, Vec<_>) =
            records.iter_mut().partition(|record| Pool::is_task(&record.id));
        self.cluster.describe(jobs).await;
        if !tasks.is_empty()
            && let Some(pool) = self.pool().await
        {
            pool.describe(tasks).await;
        }
    }

    /// Asks each client about its own ids, and gives the answers in the order of the ids.
    pub(crate) async fn ask<T>(
        &self,
        ids: &[JobId],
        question: impl AsyncFn(&Client, &[JobId]) -> Vec<Result<T>>,
    ) -> Vec<Result<T>> {
        // An id is spelt as the cluster writes it only once the client knows the cluster.
        let Some(pool) = self.pool().await else { return question(&self.cluster, ids).await };
        let (tasks, jobs): (Vec<JobId>, Vec<JobId>) = ids.iter().cloned().partition(Pool::is_task);
        let mut of_tasks = question(pool, &tasks).await.into_iter();
        let mut of_jobs = question(&self.cluster, &jobs).await.into_iter();
        ids.iter().filter_map(|id| if Pool::is_task(id) { of_tasks.next() } else { of_jobs.next() }).collect()
    }

    /// Joins what each client answers.
    pub(crate) async fn collect<T>(
        &self,
        question: impl AsyncFn(&Client) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let of_pool = async {
            match self.pool().await {
                Some(pool) => question(pool).await,
                None => Ok(Vec::new()),
            }
        };
        let (mut answers, of_tasks) = tokio::try_join!(question(&self.cluster), of_pool)?;
        answers.extend(of_tasks);
        Ok(answers)
    }
}
