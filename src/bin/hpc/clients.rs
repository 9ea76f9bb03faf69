//! A job is either the cluster's or a task of its pool. Commands on jobs that exist ask whichever has it.

use hpc_sdk::{Client, Connection, JobId, Pool, Result};

pub(crate) struct Clients {
    pub(crate) cluster: Client,
    /// `None` if no task has ever been put in the pool.
    pool: Option<Client>,
}

impl Clients {
    pub(crate) async fn of(connection: Connection) -> Self {
        // Each batch of tasks says how many workers it may have, so the number here is never used.
        let pool = Pool::new(connection.client.clone(), 1);
        Self { pool: pool.has_been_used().await.then(|| pool.into_client()), cluster: connection.client }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Client> {
        [&self.cluster].into_iter().chain(&self.pool)
    }

    pub(crate) fn owner_of(&self, id: &JobId) -> &Client {
        self.pool.as_ref().filter(|_| Pool::is_task(id)).unwrap_or(&self.cluster)
    }

    /// Asks each client about its own ids, and gives the answers in the order of the ids.
    pub(crate) async fn ask<T>(
        &self,
        ids: &[JobId],
        question: impl AsyncFn(&Client, &[JobId]) -> Vec<Result<T>>,
    ) -> Vec<Result<T>> {
        let Some(pool) = &self.pool else { return question(&self.cluster, ids).await };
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
        let mut answers = Vec::new();
        for client in self.all() {
            answers.extend(question(client).await?);
        }
        Ok(answers)
    }
}
