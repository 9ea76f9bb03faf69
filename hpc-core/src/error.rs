use std::{fmt, io, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Tag;

/// The result of every fallible call in the SDK.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, named for what the caller meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A spec, id or other value cannot work anywhere. Nothing was sent.
    Invalid,
    /// This backend or site cannot express the request. Nothing was sent.
    Unsupported,
    /// The cluster has nothing that could ever run the job.
    Unsatisfiable,
    /// The scheduler refused.
    Rejected,
    /// A job that this one depends on has already ended the wrong way.
    DependencyFailed,
    /// The key was used before, for a different spec.
    KeyConflict,
    /// A limit on queued jobs is reached. The same request can succeed later.
    QuotaFull,
    /// The scheduler holds as many jobs as it can, of all its users. The same request can succeed later.
    ClusterFull,
    /// The site's policy refused, and the scheduler does not say whether that is a full quota or a limit on each job.
    Policy,
    /// The array has more tasks, or a higher index, than the site allows.
    ArrayTooLarge,
    /// The script, or another text of the job, is longer than the site allows.
    ScriptTooLarge,
    /// The scheduler could not be reached, or is busy.
    Unavailable,
    /// No answer came before the deadline.
    Timeout,
    /// An answer came that cannot be read.
    Protocol,
    /// The caller's credentials are missing, wrong or expired.
    Auth,
    /// The caller may not do this.
    PermissionDenied,
    /// There is no such job or file.
    NotFound,
    /// The job has ended, so it cannot be controlled.
    AlreadyEnded,
    /// The SDK is set up wrongly: a missing command, a bad URL, a bad profile.
    Config,
    /// A file could not be read or written.
    Io,
    /// The client has been shut down.
    ShutDown,
    /// A backend or the client itself panicked, as a mock does on a call that it does not expect.
    Internal,
}

/// A failure: the action, its cause, the scheduler's own words and the way out.
///
/// ```
/// use hpc_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Rejected, "there is no queue \"gpus\"")
///     .during("submit \"train\"")
///     .with_hint("the queues are cpu, gpu");
/// assert_eq!(
///     error.to_string(),
///     "cannot submit \"train\": there is no queue \"gpus\"\n  hint: the queues are cpu, gpu"
/// );
/// assert!(!error.is_temporary());
/// ```
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(transparent)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    action: Option<String>,
    field: Option<String>,
    cause: String,
    reply: Option<String>,
    hint: Option<String>,
    may_have_applied: bool,
    tag: Option<Tag>,
    #[serde(skip)]
    source: Source,
}

/// The error underneath. Its text is in the cause, so it plays no part in comparing errors.
#[derive(Clone, Default)]
struct Source(Option<Arc<dyn std::error::Error + Send + Sync>>);

impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}

/// Replies can be whole web pages or job lists.
const MAX_REPLY_CHARS: usize = 2000;

impl Error {
    /// An error of this kind, with its cause as a lower-case clause.
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            action: None,
            field: None,
            cause: cause.into(),
            reply: None,
            hint: None,
            may_have_applied: false,
            tag: None,
            source: Source::default(),
        }))
    }

    /// A field whose value cannot work anywhere.
    pub fn invalid(field: &str, cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, cause).with_field(field)
    }

    /// A field that this backend cannot honour.
    pub fn unsupported(field: &str, cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, cause).with_field(field)
    }

    /// A reply that cannot be read.
    pub fn protocol(cause: impl Into<String>, reply: &str) -> Self {
        Self::new(ErrorKind::Protocol, cause).with_reply(reply)
    }

    /// A failure to read or write, with the action to follow "cannot".
    ///
    /// ```
    /// use std::{error::Error as _, io};
    ///
    /// let error = hpc_core::Error::io("read the graph", &io::ErrorKind::NotFound.into());
    /// let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    /// assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound));
    /// ```
    pub fn io(action: impl Into<String>, error: &io::Error) -> Self {
        let source = match error.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(error.kind(), error.to_string()),
        };
        Self::new(ErrorKind::Io, error.to_string()).during(action).with_source(source)
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Names what was being done, to follow "cannot". An earlier action becomes part of the cause.
    pub fn during(self, action: impl Into<String>) -> Self {
        self.edit(|details| {
            if let Some(inner) = details.action.replace(action.into()) {
                details.cause = format!("cannot {inner}: {}", details.cause);
            }
        })
    }

    /// Names the field of the spec that is at fault.
    pub fn with_field(self, field: &str) -> Self {
        self.edit(|details| details.field = Some(field.to_owned()))
    }

    /// Adds the scheduler's own words, up to 2,000 characters.
    pub fn with_reply(self, reply: &str) -> Self {
        let reply: String = reply.trim().chars().take(MAX_REPLY_CHARS).collect();
        self.edit(|details| details.reply = Some(reply).filter(|reply| !reply.is_empty()))
    }

    /// Adds the way out.
    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.edit(|details| details.hint = Some(hint.into()))
    }

    /// Keeps the error underneath, for [`std::error::Error::source`].
    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.edit(|details| details.source = Source(Some(Arc::new(source))))
    }

    /// Says whether the request may have taken effect in spite of the failure.
    pub fn with_may_have_applied(self, may_have_applied: bool) -> Self {
        self.edit(|details| details.may_have_applied = may_have_applied)
    }

    pub(crate) fn with_tag(self, tag: &Tag) -> Self {
        self.edit(|details| details.tag = Some(tag.clone()))
    }

    /// For a submission that could not be settled, what [`Client::find`](crate::Client::find) takes.
    pub fn tag(&self) -> Option<&Tag> {
        self.0.tag.as_ref()
    }

    /// The same error under another kind.
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The field of the spec that is at fault, such as `gpus.card`.
    pub fn field(&self) -> Option<&str> {
        self.0.field.as_deref()
    }

    /// The cause alone, in our words.
    pub fn cause_text(&self) -> &str {
        &self.0.cause
    }

    /// What the scheduler said.
    pub fn reply(&self) -> Option<&str> {
        self.0.reply.as_deref()
    }

    /// The way out.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// Whether the same request can succeed later. Check [`Self::may_have_applied`] before repeating it.
    pub fn is_temporary(&self) -> bool {
        use ErrorKind::{ClusterFull, Protocol, QuotaFull, Timeout, Unavailable};
        matches!(self.0.kind, QuotaFull | ClusterFull | Unavailable | Timeout | Protocol)
    }

    /// Whether the request may have taken effect anyway, as a submission that timed out often has.
    pub fn may_have_applied(&self) -> bool {
        self.0.may_have_applied
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(action) = &self.action {
            write!(f, "cannot {action}: ")?;
        }
        if let Some(field) = &self.field {
            write!(f, "{field}: ")?;
        }
        f.write_str(&self.cause)?;
        for line in self.reply.iter().flat_map(|reply| reply.lines()) {
            write!(f, "\n  {line}")?;
        }
        self.hint.iter().try_for_each(|hint| write!(f, "\n  hint: {hint}"))
    }
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.0.as_deref()?)
    }
}

impl fmt::Debug for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

// `main` and `unwrap` print this form, so it has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}
