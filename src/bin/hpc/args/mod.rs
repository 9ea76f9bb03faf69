//! The command line.

mod job;
mod pick;
mod words;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use hpc_sdk::{Backend, Signal};

pub(crate) use self::{
    job::JobArgs,
    pick::PickArgs,
    words::{Words, own_flag_among},
};

const EXAMPLES: &str = "\
Examples:
  hpc run --gpus 1 --gpu-memory 40G --time 2h -- python train.py
  hpc submit job.sh
  hpc --ssh login.example.org gpus

A sweep, with a shell command on each line of a file:
  hpc submit --each commands.txt --name fit --gpus 1 --key fit
  hpc wait --name fit
  hpc why --name fit      # what failed, and why
  hpc submit --each commands.txt --name fit --gpus 1 --key fit --retry-failed
  hpc usage               # whether the GPUs were used

Exit codes: 0 done; 1 refused or failed; 2 bad usage or settings;
75 the scheduler is unreachable; 130 interrupted. `run` and `wait` pass on the job's own.";

const SBATCH_HELP: &str = "\
The options of sbatch work too, such as -p gpu, -t 30, -J name, --gres=gpu:2, --constraint and --dependency. \
Flags override a script's directives, and go before it: the words after it are its own.";

/// Run GPU jobs on Slurm, LSF or this machine
#[derive(Parser)]
#[command(name = "hpc", version, after_help = EXAMPLES)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) global: Global,
    #[command(subcommand)]
    pub(crate) command: Command,
}

impl Cli {
    /// Reads this process's arguments, or exits with a message.
    pub(crate) fn read() -> Self {
        let (flags, words) = words::divide(std::env::args_os().collect());
        let mut cli = Self::parse_from(flags);
        if let Command::Run(RunArgs { work, .. }) | Command::Submit(SubmitArgs { work, .. }) =
            &mut cli.command
        {
            work.words = words;
        }
        cli
    }
}

#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub(crate) struct Global {
    /// slurm, slurm-rest, lsf or local [default: the one that is found]
    #[arg(long, global = true, value_name = "NAME", value_parser = parsed::<Backend>)]
    pub(crate) scheduler: Option<Backend>,
    /// Run the scheduler's commands on this host
    #[arg(long, global = true, value_name = "HOST")]
    pub(crate) ssh: Option<String>,
    /// A site profile [default: $HPC_PROFILE, or ~/.config/hpc/profile.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) profile: Option<PathBuf>,
    /// Mark new jobs with this label; with other commands, take the jobs that carry it
    #[arg(long, global = true)]
    pub(crate) label: Option<String>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Submit a job, follow its output, and exit with its code. Ctrl-C cancels it
    #[command(after_help = format!("{SBATCH_HELP} Piped input goes to the program.

Examples:
  hpc run --queue gpu --gpus 2 --card a100 -- python train.py
  hpc run -t 30 job.sh --its-own-flag"))]
    Run(RunArgs),
    /// Submit jobs, and print their ids
    #[command(after_help = format!("{SBATCH_HELP}

Examples:
  hpc submit --gpus 1 -- python train.py
  hpc submit --time 4h job.sh --its-own-flag
  hpc submit -p gpu --gres=gpu:1 --wrap 'nvidia-smi -L'
  hpc submit --each commands.txt --key fit                  # each line once
  hpc submit --each commands.txt --key fit --retry-failed   # the failed lines"))]
    Submit(SubmitArgs),
    /// List jobs, with arrays folded [default: yours in the queue, and those that have just ended]
    #[command(after_help = "Examples:\n  hpc status --watch\n  hpc status --since 2d --state failed --tasks")]
    Status(StatusArgs),
    /// Wait for jobs to end, and exit with the code of the first that did not complete
    Wait(PickArgs),
    /// Cancel jobs
    Cancel {
        #[command(flatten)]
        jobs: PickArgs,
        /// Cancel every job of yours
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
    /// Keep jobs from starting
    Hold(PickArgs),
    /// Let held jobs start
    Release(PickArgs),
    /// Stop jobs and queue them again
    Requeue(PickArgs),
    /// Send running jobs a signal, such as USR1
    Signal {
        #[arg(value_parser = parsed::<Signal>)]
        signal: Signal,
        #[command(flatten)]
        jobs: PickArgs,
    },
    /// Print what a job has written [default: your latest]
    Logs(LogsArgs),
    /// Show a job in full: its request, attempts, logs, usage and advice [default: your latest]
    Show(PickArgs),
    /// Say why jobs wait, or why they failed [default: your latest]
    Why(PickArgs),
    /// Add up your GPU-hours, and how many of them were idle [default: of the last 7 days]
    Usage {
        #[command(flatten)]
        jobs: PickArgs,
        /// What to add them up by
        #[arg(long, default_value = "name")]
        by: UsageBy,
    },
    /// Show the queues, their limits and their GPUs
    Queues,
    /// Show the cluster's GPUs, and how many are waited for
    #[command(after_help = "In the bars, # is in use, x out of service and . free.")]
    Gpus {
        /// First run a short job on each kind of node whose cards are not known, and remember them
        #[arg(long)]
        probe: bool,
    },
    /// Show this host's GPUs
    Devices {
        /// Only those that this process may use, in its order
        #[arg(long)]
        visible: bool,
        /// Read AMD cards from the tree under this folder, in place of this host's GPUs
        #[arg(long, value_name = "DIR")]
        sysfs_root: Option<PathBuf>,
    },
    /// Check the scheduler, its GPUs and this host, and whether a job would see a GPU
    #[command(
        after_help = "Examples:\n  hpc doctor\n  hpc doctor --probe --gpus 2 --card a100\n  hpc doctor job.sh"
    )]
    Doctor(DoctorArgs),
    /// Draft a site profile from the cluster
    #[command(after_help = "Example:\n  hpc profile >site.toml")]
    Profile,
    /// Translate a batch script, and list on standard error what has no equivalent
    #[command(after_help = "Example:\n  hpc convert --to lsf job.sh >job.lsf")]
    Convert {
        /// The scheduler to write for
        #[arg(long, ignore_case = true)]
        to: Dialect,
        script: PathBuf,
    },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(hpc completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// Print what would be sent, and send nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Run this file as a batch script, even if it has no directives
    #[arg(long, value_name = "FILE", conflicts_with = "wrap")]
    pub(crate) script: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) work: WorkArgs,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

/// What `run` and `submit` are to run.
#[derive(Args)]
pub(crate) struct WorkArgs {
    /// A batch script and its arguments or, after --, a program and its arguments [default: a script on standard input]
    #[arg(value_name = "SCRIPT|-- PROGRAM")]
    _only_for_help: Vec<String>,
    /// Run this shell command
    #[arg(long, value_name = "COMMAND", allow_hyphen_values = true)]
    pub(crate) wrap: Option<String>,
    #[arg(skip)]
    pub(crate) words: Words,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub(crate) jobs: PickArgs,
    /// As with squeue. Only your own jobs are listed anyway
    #[arg(long = "me", hide = true)]
    _me: bool,
    /// Give each task a row, with its command
    #[arg(long)]
    pub(crate) tasks: bool,
    /// Show it again every few seconds, until all the jobs have ended
    #[arg(long, short)]
    pub(crate) watch: bool,
}

#[derive(Args)]
pub(crate) struct LogsArgs {
    #[command(flatten)]
    pub(crate) jobs: PickArgs,
    /// Go on until the job, or each of its tasks, has ended
    #[arg(long, short)]
    pub(crate) follow: bool,
    /// Start with the last N lines
    #[arg(long, short = 'n', value_name = "N")]
    pub(crate) tail: Option<usize>,
    /// Print the file's path in place of its text
    #[arg(long, conflicts_with_all = ["follow", "tail"])]
    pub(crate) path: bool,
    /// Print standard error, where that is a file of its own
    #[arg(long)]
    pub(crate) stderr: bool,
    /// Print this rank's log, where the path has {rank}
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    pub(crate) rank: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum UsageBy {
    Name,
    Label,
}

#[derive(Args)]
pub(crate) struct SubmitArgs {
    #[command(flatten)]
    pub(crate) work: WorkArgs,
    /// A file with a shell command on each line, or - for standard input
    #[arg(long, conflicts_with = "wrap", value_name = "FILE")]
    pub(crate) each: Option<PathBuf>,
    /// Run the commands as tasks of a pool, inside this many jobs. The job flags describe one task
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub(crate) workers: Option<u32>,
    /// How many tasks each worker runs at once, each on its own GPUs
    #[arg(long, requires = "workers", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub(crate) tasks_per_worker: Option<u32>,
    /// Print what would be sent, and send nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Wait for `hpc release`
    #[arg(long)]
    pub(crate) hold: bool,
    /// Then wait for the jobs to end, as `hpc wait` does
    #[arg(long, short = 'W')]
    pub(crate) wait: bool,
    /// Submitting again with this key prints the same ids, and queues nothing
    #[arg(long)]
    pub(crate) key: Option<String>,
    /// Also queue again what ended under this key without completing
    #[arg(long, requires = "key")]
    pub(crate) retry_failed: bool,
    /// Free the key, so that the same submission gives new jobs the next time, and queue nothing
    #[arg(long, requires = "key", conflicts_with_all = ["retry_failed", "dry_run"])]
    pub(crate) forget: bool,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// A batch script to check
    pub(crate) script: Option<PathBuf>,
    #[arg(last = true, hide = true)]
    pub(crate) program: Vec<String>,
    /// Also run a short job, and see what it is given
    #[arg(long)]
    pub(crate) probe: bool,
    #[command(flatten)]
    pub(crate) job: JobArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Dialect {
    Slurm,
    Lsf,
}

fn parsed<T: std::str::FromStr<Err = hpc_sdk::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: hpc_sdk::Error| error.to_string())
}
