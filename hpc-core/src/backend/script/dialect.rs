use crate::Signal;

/// What differs between schedulers inside the job script. The texts are bash.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dialect {
    /// Expands to the job's number, which an array's tasks share.
    pub number: &'static str,
    /// Expands to the array index, counted as in the spec.
    pub index: &'static str,
    /// Expands to the number of earlier attempts. Without it, they are counted by the job's receipts.
    pub attempt: Option<&'static str>,
    /// Expands to the list of the job's nodes.
    pub nodes: Option<&'static str>,
    /// Expands to the time limit in seconds, for a job that has its queue's.
    pub default_limit: Option<&'static str>,
    /// The words that start a copy of the program for each task.
    pub launcher: Vec<String>,
    /// Where among them the spec's own options go. With `None`, the launcher has no use for any.
    pub launcher_options_at: Option<usize>,
    /// Bash for one more word after them, which names the hosts.
    pub launcher_hosts: Option<&'static str>,
    /// Whether the script opens the standard streams itself.
    pub redirects: bool,
    /// What becomes of text that is in a log as an attempt starts.
    pub log_mode: LogMode,
    /// Whether the script makes the folder of a log that it opens.
    pub makes_log_folders: bool,
    /// Whether the job starts with no environment, and the script has to fetch the user's.
    pub fetches_environment: bool,
    /// Whether the script sends the warning signal itself, by the spec's time limit.
    pub times_warning: bool,
    /// A signal that the spec's own script asks to be sent. If it traps or ignores that, no other process gets it.
    pub scripts_signal: Option<Signal>,
    /// The file name under which a spec's own script runs.
    pub script_name: &'static str,
    /// Comment lines for the top of the script, which the scheduler reads.
    pub comments: Vec<String>,
    /// Bash that follows the shared functions, and redefines those at the end of `main.sh`, `ranks.sh`,
    /// `attempts.sh` and `container.sh`.
    pub functions: Vec<&'static str>,
    /// How a packed job is kept from acting on its neighbours.
    pub own_task: Option<OwnTask>,
}

/// Inside a task of an array, the id that a program takes for its own may mean the whole array.
#[derive(Clone, Copy, Debug)]
pub struct OwnTask {
    /// Expands to that id.
    pub id: &'static str,
    /// Expands to the id that means this task alone.
    pub name: &'static str,
    /// The commands in whose arguments the one is replaced by the other.
    pub commands: &'static [&'static str],
    /// The one of them that submits a job, where that is done in dependencies alone.
    pub submit_command: &'static str,
    /// A regular expression for what comes just before an id in a dependency.
    pub before_dependency: &'static str,
}

/// What the job script does with text that is in a log as an attempt starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogMode {
    /// Nothing: the scheduler has seen to it.
    Keep,
    /// It keeps the text, and notes where the job's own begins.
    Append,
    /// It empties a log that it opens itself, as the scheduler does one that it opens.
    Truncate,
    /// It empties the log on the first attempt, so that later ones append.
    TruncateFirst,
    /// As `TruncateFirst`, unless the log has been written to since the launch, as a site's prolog may do.
    TruncateStale,
}

impl LogMode {
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Keep => "keep",
            Self::Append => "append",
            Self::Truncate => "truncate",
            Self::TruncateFirst => "truncate-first",
            Self::TruncateStale => "truncate-stale",
        }
    }
}

impl Dialect {
    /// A scheduler that opens the streams itself.
    pub fn new(number: &'static str, index: &'static str, launcher: Vec<String>) -> Self {
        Self {
            number,
            index,
            attempt: None,
            nodes: None,
            default_limit: None,
            launcher,
            launcher_options_at: Some(1),
            launcher_hosts: None,
            redirects: false,
            log_mode: LogMode::TruncateFirst,
            makes_log_folders: true,
            fetches_environment: false,
            times_warning: false,
            scripts_signal: None,
            script_name: "script",
            comments: Vec::new(),
            functions: Vec::new(),
            own_task: None,
        }
    }
}
