use std::fmt;

use crate::JobId;

/// How a cluster writes job ids, where that is not as `41` and `41_3`.
///
/// ```
/// use hpc_core::{JobId, backend::{IdSpelling}};
///
/// #[derive(Debug)]
/// struct WithServer;
///
/// impl IdSpelling for WithServer {
///     fn read(&self, text: &str) -> Option<JobId> {
///         let job = text.strip_suffix(".server")?;
///         let Some((number, index)) = job.split_once('[') else { return Some(JobId::new(job.parse().ok()?)) };
///         Some(JobId::new(number.parse().ok()?).task(index.strip_suffix(']')?.parse().ok()?))
///     }
///
///     fn write(&self, id: &JobId) -> String {
///         match id.index() {
///             Some(index) => format!("{}[{index}].server", id.number()),
///             None => format!("{}.server", id.number()),
///         }
///     }
/// }
///
/// assert_eq!(WithServer.read("12[3].server"), Some(JobId::new(12).task(3)));
/// ```
pub trait IdSpelling: fmt::Debug + Send + Sync + 'static {
    /// Reads an id of this cluster's, for [`Client::parse_id`](crate::Client::parse_id).
    fn read(&self, text: &str) -> Option<JobId>;

    /// The text that `Display` shows for the ids that a client gives out. It must not itself use `Display` on `id`.
    fn write(&self, id: &JobId) -> String;
}
