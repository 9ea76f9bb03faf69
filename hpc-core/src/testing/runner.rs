use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use crate::{
    Error, ErrorKind, Result, lock,
    runner::{Command, CommandRunner, Output},
};

/// A [`CommandRunner`] with prepared replies. Clones share them.
///
/// Replies to one command are given in order, and the last is repeated. A command that has none counts as
/// not installed.
///
/// ```
/// use hpc_core::runner::{Command, CommandRunner, Output};
/// use hpc_core::testing::ScriptedRunner;
///
/// # #[tokio::main] async fn main() -> hpc_core::Result<()> {
/// let runner = ScriptedRunner::new().reply("sbatch", Output::new(0, "41\n", ""));
/// assert_eq!(runner.run(&Command::new("sbatch", ["--parsable"])).await?.text(), "41\n");
/// assert_eq!(runner.commands()[0].args, ["--parsable"]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct ScriptedRunner(Arc<Mutex<Script>>);

#[derive(Debug, Default)]
struct Script {
    replies: Vec<(String, Result<Output>)>,
    commands: Vec<Command>,
}

impl ScriptedRunner {
    /// A runner with no replies.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a reply to commands that have all these words, such as `sbatch` or `scontrol config`.
    pub fn reply(self, words: &str, output: Output) -> Self {
        lock(&self.0).replies.push((words.to_owned(), Ok(output)));
        self
    }

    /// Adds a failure of the runner itself, such as a timeout.
    pub fn fail(self, words: &str, error: Error) -> Self {
        lock(&self.0).replies.push((words.to_owned(), Err(error)));
        self
    }

    /// The commands that were run, in order.
    pub fn commands(&self) -> Vec<Command> {
        lock(&self.0).commands.clone()
    }
}

#[async_trait]
impl CommandRunner for ScriptedRunner {
    async fn run(&self, command: &Command) -> Result<Output> {
        let script = &mut *lock(&self.0);
        script.commands.push(command.clone());
        let has = |word: &str| {
            command.program.rsplit('/').next() == Some(word) || command.args.iter().any(|arg| arg == word)
        };
        let Some(first) = script.replies.iter().position(|(words, _)| words.split_whitespace().all(has))
        else {
            return Err(Error::new(ErrorKind::Config, format!("no reply is scripted for: {command}")));
        };
        let is_last = script.replies[first + 1..].iter().all(|later| later.0 != script.replies[first].0);
        if is_last { script.replies[first].1.clone() } else { script.replies.remove(first).1 }
    }

    fn is_local(&self) -> bool {
        true
    }
}
