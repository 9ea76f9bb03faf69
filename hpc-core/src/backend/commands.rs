use std::{collections::HashMap, sync::Arc, time::Duration};

use super::Capabilities;
use crate::runner::{Command, CommandRunner, EnvFilter, LocalRunner};

/// Where a scheduler's commands are, and how they are run.
///
/// ```
/// use hpc_core::{runner::EnvFilter, backend::{Commands}};
///
/// let mut commands = Commands::new(EnvFilter { remove: &["PBS_DEFAULT"], keep: &[] });
/// commands.folder = Some("/opt/pbs/bin".into());
/// assert_eq!(commands.prepare("qstat", ["-f"]).to_string(), "/opt/pbs/bin/qstat -f");
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Commands {
    /// What runs them, here or on another host.
    pub runner: Arc<dyn CommandRunner>,
    /// The folder that has them. Without one, they are found on `PATH`.
    pub folder: Option<String>,
    /// Programs to run in place of some, by the command's name.
    pub replacements: HashMap<String, String>,
    /// Variables that each gets.
    pub env: Vec<(String, String)>,
    /// Variables that would filter or reshape what they do.
    pub filter: EnvFilter,
    /// How long each may take.
    pub deadline: Duration,
}

impl Commands {
    /// The commands on this host's `PATH`, with 2 minutes for each.
    pub fn new(filter: EnvFilter) -> Self {
        Self {
            runner: Arc::new(LocalRunner),
            folder: None,
            replacements: HashMap::new(),
            env: Vec::new(),
            filter,
            deadline: Duration::from_secs(120),
        }
    }

    /// One of the commands, ready for the runner.
    pub fn prepare<S: Into<String>>(&self, name: &str, args: impl IntoIterator<Item = S>) -> Command {
        let program = match (self.replacements.get(name), &self.folder) {
            (Some(path), _) => path.clone(),
            (None, Some(folder)) => format!("{folder}/{name}"),
            (None, None) => name.to_owned(),
        };
        Command {
            filter: self.filter,
            deadline: self.deadline,
            env: self.env.clone(),
            ..Command::new(program, args)
        }
    }

    /// Tells the client to look for the user and the cluster's files where the commands run.
    pub fn describe_in(&self, capabilities: &mut Capabilities) {
        capabilities.runner = Some(self.runner.clone());
        capabilities.remote = (!self.runner.is_local()).then(|| self.runner.clone());
    }
}
