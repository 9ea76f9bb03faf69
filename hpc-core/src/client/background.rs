//! The tasks that a client runs in the background.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{Error, ErrorKind};

#[derive(Clone, Default)]
pub(super) struct Background {
    tasks: TaskTracker,
    /// Asks tasks to finish what must not be left half done, and start nothing new.
    shutdown: CancellationToken,
    /// Stops them where they are.
    kill: CancellationToken,
}

impl Background {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let kill = self.kill.clone();
        let task = Box::pin(task);
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                () = kill.cancelled() => {}
                () = task => {}
            }
        });
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.shutdown.is_cancelled()
    }

    pub(super) async fn until_shut_down(&self) {
        self.shutdown.cancelled().await;
    }

    pub(super) async fn shut_down(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    #[cfg(feature = "testing")]
    pub(super) fn kill(&self) {
        self.kill.cancel();
        self.shutdown.cancel();
    }
}

pub(super) fn shut_down() -> Error {
    Error::new(ErrorKind::ShutDown, "the client has been shut down")
        .with_hint("jobs that were queued go on; use a new client, and find them by key, label or reference")
}
