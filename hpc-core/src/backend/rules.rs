//! What a backend tells the client about its kind of scheduler.

use std::{collections::BTreeSet, time::Duration};

use super::Feature;
use crate::{
    Error, ErrorKind, Family, GpuMode, JobRecord, JobSpec, JobState, Native, Result, batch::Reading,
};

/// What differs between kinds of scheduler. The client goes by these, and by no scheduler's name.
///
/// [`Rules::new`] gives the most careful value of each, and a backend sets those that it knows better.
///
/// ```
/// use hpc_core::{ErrorKind, Family, JobSpec, Profile, Submission, backend::{Feature, Rules}};
///
/// let mut rules = Rules::new(Family::Named("PBS"), [Feature::Queue, Feature::TimeLimit]);
/// rules.default_log = "pbs-{id}.out";
///
/// let resolve = |spec| Submission::resolve(spec, &rules, &Profile::default(), None);
/// assert!(resolve(JobSpec::new("work").queue("short")).is_ok());
/// let refusal = resolve(JobSpec::new("work").qos("high")).unwrap_err();
/// assert_eq!((refusal.kind(), refusal.field()), (ErrorKind::Unsupported, Some("qos")));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rules {
    /// The kind of scheduler. Messages use its name, and only its own native options are taken.
    pub family: Family,
    /// What the backend handles. The client refuses the rest, so a field of a later release is never dropped.
    pub features: BTreeSet<Feature>,
    /// For some features that it lacks, what to do instead.
    pub alternatives: &'static [(Feature, &'static str)],
    /// The log of a job that names none.
    pub default_log: &'static str,
    /// When keys and receipts are kept on disk.
    pub state: StateKeeping,
    /// What a native option does, as far as the client has to know.
    pub role_of: fn(&Native) -> OptionRole,
    /// Applies arguments of its submit command to a spec, for [`Client::apply_arguments`](crate::Client::apply_arguments).
    pub apply_arguments: Option<ApplyArguments>,
    /// Whether it is a cluster, to which the `options` of a site's profile apply.
    pub takes_site_options: bool,
    /// Whether its launcher starts a job's [container](crate::Submission::container) where the profile names Pyxis.
    pub launcher_starts_containers: bool,
    /// The options that add up, so that a job's own does not replace a profile's.
    pub repeated_options: &'static [&'static str],
    /// How GPUs can be asked for.
    pub gpus: GpuRules,
    /// For each reason, words by which to know it in a record's [`reason`](JobRecord::reason). The first entry with
    /// a word that occurs there counts.
    pub reasons: &'static [(Reason, &'static [&'static str])],
    /// Whether a submission that was refused as impossible is listed as a failed job.
    pub lists_refusals: bool,
    /// Whether the queue keeps every task of an array until all have ended, so that history has no more of them.
    pub lists_whole_arrays: bool,
    /// Whether the queue may show a job that was killed for its memory as merely killed. History is then asked too.
    pub hides_memory_kills: bool,
    /// Whether it hands each spec to another client, as a pool does. That one then resolves the resources, and no job
    /// script runs for the spec, so there is no fence and no receipt.
    pub passes_specs_on: bool,
    /// Whether options of every family are taken, as a fake does that stands for no scheduler in particular.
    pub(crate) takes_any_family: bool,
}

/// Applies arguments of a submit command to a spec.
pub type ApplyArguments = fn(JobSpec, &[String]) -> Result<Reading>;

/// When a client keeps keys and receipts on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StateKeeping {
    /// In the profile's state folder, or else the user's.
    Always,
    /// Only where the profile names a folder, so that a test leaves nothing in the user's home.
    InNamedFolder,
    /// Never, because jobs end with the client's process.
    Never,
}

/// What a native option does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptionRole {
    /// It names the file for standard output.
    Stdout,
    /// It names the file for standard error.
    Stderr,
    /// It keeps what earlier jobs wrote to the logs.
    AppendsToLogs,
    /// It empties the logs as the job starts.
    EmptiesLogs,
    /// It sets the comment, where the client keeps the job's tag. It reaches the backend as part of
    /// [`Submission::comment`](crate::Submission::comment).
    Comment,
    /// It sends the job to the clusters that its value names.
    Cluster,
    /// It sends the job to the queues that its value names.
    Queue,
    /// It makes the job wait for others of the same name.
    WaitsForSameName,
    /// The scheduler tries it in place of the job's node features.
    ReplacesFeatures,
    /// It asks for GPUs on each node, or says more about them.
    GpusOnEachNode,
    /// It asks for GPUs in a way that may spread the job over more nodes.
    GpusAnywhere,
    /// It cannot make a job fit that would not fit without it.
    Harmless,
    /// Anything else. The client then leaves it to the scheduler to say whether the job fits.
    Other,
}

/// Why a scheduler keeps a job waiting, or has cancelled it. [`Job::why`](crate::Job::why) explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// A job that it depends on ended the wrong way.
    DependencyFailed,
    /// It waits for another job.
    Dependency,
    /// Its start time has not come.
    StartTime,
    /// No node has what it asks for.
    NoSuchNode,
    /// Its time limit is longer than is allowed.
    TimeOverLimit,
    /// It asks for more than one job may have.
    OverLimit,
    /// Its array runs as many tasks as it may.
    ArrayThrottle,
    /// The user or account runs as much as it may.
    UsageLimit,
    /// Its nodes or its queue are out of service or reserved.
    Unavailable,
    /// Other jobs come first.
    Priority,
    /// What it needs is in use.
    Resources,
    /// It could not be started, and was held.
    LaunchFailed,
    /// Someone has held it.
    Held,
}

/// How a scheduler can be asked for GPUs. By default, only for a number of whole ones.
///
/// The client leaves to the scheduler what that can select by. For the rest it names a card, requires node features
/// or excludes nodes, and refuses the job if none of that makes sure of the right GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuRules {
    /// The modes that it has.
    pub modes: &'static [GpuMode],
    /// Whether a shared GPU is asked for as a number of shards or MPS shares, and not by its mode.
    pub counts_shares: bool,
    /// Whether it selects by a card's name, as the nodes list it.
    pub selects_card: bool,
    /// Whether it selects by the memory that is free on each device. Otherwise, no part of a shared GPU is reserved
    /// unless it counts shares.
    pub selects_memory: bool,
    /// Whether it selects by vendor. It then gives AMD's cards only to a job that asks for them.
    pub selects_vendor: bool,
    /// Whether it lists whole cards, and cuts a MIG slice from one itself.
    pub cuts_mig: bool,
    /// Whether a job that names no card also gets node features, against weaker nodes that are added while it waits.
    pub guards_by_features: bool,
    /// The most nodes that a job can be kept off.
    pub max_excluded_nodes: u32,
    /// Under which name the catalogue has this scheduler's own names for cards. See [`Card::alias`](crate::Card::alias).
    pub card_aliases: Option<&'static str>,
    /// Whether it accepts a job for a card that its queue does not have, and lets that wait for ever. The client then
    /// chooses the queue before it sends the job, and not after a refusal.
    pub accepts_unknown_cards: bool,
    /// The native option for a generic resource, by which a profile can ask for GPU memory.
    pub resource_option: Option<&'static str>,
    /// Whether the job script checks its GPUs before the program starts, since the listing may be wrong.
    pub is_checked_on_node: bool,
    /// What a script's own option asks for, by which a request that has since been edited is told.
    pub read_option: Option<fn(&Native) -> Option<crate::GpuRequest>>,
    /// What to do where no node lists a GPU.
    pub set_up_hint: &'static str,
}

impl Default for GpuRules {
    fn default() -> Self {
        Self {
            modes: &[GpuMode::Dedicated],
            counts_shares: false,
            selects_card: false,
            selects_memory: false,
            selects_vendor: false,
            cuts_mig: false,
            guards_by_features: false,
            max_excluded_nodes: u32::MAX,
            card_aliases: None,
            accepts_unknown_cards: false,
            resource_option: None,
            is_checked_on_node: false,
            read_option: None,
            set_up_hint: "an administrator must tell the scheduler of each node's GPUs",
        }
    }
}

impl Rules {
    /// The rules of a scheduler whose backend handles these features.
    pub fn new(family: Family, features: impl IntoIterator<Item = Feature>) -> Self {
        Self {
            family,
            features: features.into_iter().collect(),
            alternatives: &[],
            default_log: "job-{id}.out",
            state: StateKeeping::Always,
            role_of: |_| OptionRole::Other,
            apply_arguments: None,
            takes_site_options: true,
            launcher_starts_containers: false,
            repeated_options: &[],
            gpus: GpuRules::default(),
            reasons: &[],
            lists_refusals: false,
            lists_whole_arrays: false,
            hides_memory_kills: false,
            passes_specs_on: false,
            takes_any_family: false,
        }
    }

    /// Whether the backend handles a feature.
    pub fn supports(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Refuses a feature that the backend lacks.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`], with the field of the spec if the feature is one.
    pub fn require(&self, feature: Feature) -> Result<()> {
        if self.supports(feature) {
            return Ok(());
        }
        let backend = if self.passes_specs_on { "a pool".to_owned() } else { self.family.to_string() };
        let (error, usual_hint) = match feature.field() {
            Some(field) => {
                (Error::unsupported(field, format!("{backend} has no such setting")), "leave it out")
            }
            None => (
                Error::new(ErrorKind::Unsupported, format!("{backend} cannot be asked for that here")),
                "cancel the job, and submit it again",
            ),
        };
        let own_hint = self.alternatives.iter().find(|(lacking, _)| *lacking == feature);
        Err(error.with_hint(own_hint.map_or(usual_hint, |(_, hint)| hint)))
    }

    /// Refuses a spec with a field or a native option that the backend does not handle.
    pub(crate) fn check(&self, spec: &JobSpec) -> Result<()> {
        let is_foreign = |option: &&Native| option.family != self.family && !self.takes_any_family;
        let foreign: Vec<&Native> = spec.native.iter().filter(is_foreign).collect();
        if let Some(first) = foreign.first() {
            let names: Vec<String> = foreign.iter().map(ToString::to_string).collect();
            let cause =
                format!("only {} takes {}, and this is {}", first.family, names.join(", "), self.family);
            let hint = if first.line.is_some() {
                "take that out of the script, or translate it with `hpc convert`"
            } else {
                "leave that out, or use a typed field"
            };
            return Err(Error::unsupported("native", cause).with_hint(hint));
        }
        Feature::needed_by(spec).try_for_each(|feature| self.require(feature))
    }

    /// The roles of a spec's native options.
    pub(crate) fn roles<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = OptionRole> + 'a {
        spec.native.iter().map(self.role_of)
    }

    pub(crate) fn has_option(&self, spec: &JobSpec, role: OptionRole) -> bool {
        self.roles(spec).any(|other| other == role)
    }

    /// The reasons that the scheduler's words for a job fit, the best first.
    pub(crate) fn reasons_of<'a>(&self, record: &'a JobRecord) -> impl Iterator<Item = Reason> + 'a {
        let text = record.reason.as_deref().unwrap_or_default();
        let fitting = self.reasons.iter().filter(|(_, words)| words.iter().any(|word| text.contains(word)));
        fitting.map(|(reason, _)| *reason)
    }

    /// Whether a record is of a submission that was refused, and never became a job.
    pub(crate) fn was_refused(&self, record: &JobRecord) -> bool {
        if !self.lists_refusals || record.state != JobState::Failed || !record.nodes.is_empty() {
            return false;
        }
        // History may drop the reason, and has such a one end as it is submitted.
        let lifetime =
            record.submitted.zip(record.ended).and_then(|(start, end)| end.duration_since(start).ok());
        lifetime.is_some_and(|time| time <= Duration::from_secs(1))
            || self.reasons_of(record).next() == Some(Reason::NoSuchNode)
    }
}
