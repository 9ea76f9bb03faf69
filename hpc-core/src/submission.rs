use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    GpuPlan, JobSpec, Native, OptionRole, Program, Result, Rules, ScriptFile, Streams, Tag,
    gpu::{check::GpuCheck, route::OtherQueues},
    log_path::LogPath,
    profile::{ContainerRuntime, TagPlace},
    spec::validate::path_text,
    state::receipt::JobPaths,
    usage::HeldGpus,
};

/// What the client knows of a folder on the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It is there.
    Present,
    /// It is not there now.
    Missing,
    /// The client cannot look.
    Unknown,
}

/// A job that is ready for a backend: checked, with absolute paths and its GPUs in the site's terms.
///
/// A [`Client`](crate::Client) makes these. It sets no field that the backend's [`Rules`] leave out.
/// The backend must pass on the rest, or refuse it.
#[derive(Clone, Debug)]
pub struct Submission {
    pub(crate) spec: JobSpec,
    pub(crate) workdir: String,
    pub(crate) workdir_presence: Presence,
    /// The directory that relative paths in the spec started from.
    pub(crate) caller_dir: Option<String>,
    /// The home directory that `~` stands for, on a cluster that is reached through a remote runner.
    pub(crate) remote_home: Option<PathBuf>,
    pub(crate) streams: Streams,
    pub(crate) gpus: Option<GpuPlan>,
    pub(crate) notes: Vec<String>,
    pub(crate) other_queues: OtherQueues,
    /// The type to name if the site demands one.
    pub(crate) fallback_card: Option<String>,
    pub(crate) gpu_check: Option<GpuCheck>,
    /// The file in which the job says what its node has.
    pub(crate) gpu_reports: Option<String>,
    pub(crate) held_gpus: Option<HeldGpus>,
    /// Whether the job script samples what the job uses.
    pub(crate) is_sampled: bool,
    pub(crate) selects_by_memory: bool,
    pub(crate) container_runtime: Option<ContainerRuntime>,
    pub(crate) comment: Option<String>,
    pub(crate) tag: Option<Tag>,
    /// Whether the site takes only scripts that are too small for the job script's functions.
    pub(crate) needs_short_script: bool,
    pub(crate) receipt: Option<JobPaths>,
    /// What sets each task apart, where several specs were packed into one array.
    pub(crate) packed: Vec<PackedTask>,
    /// The key of each of those specs, or of the one spec.
    pub(crate) keys: Vec<Option<Arc<str>>>,
}

/// What one packed spec adds to what they all share.
#[derive(Clone)]
pub(crate) struct PackedTask {
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) streams: Option<Arc<Streams>>,
}

impl fmt::Debug for PackedTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PackedTask").field("args", &self.args).finish_non_exhaustive()
    }
}

impl Submission {
    /// Checks a spec and settles its paths.
    pub(crate) fn new(mut spec: JobSpec, rules: &Rules) -> Result<Self> {
        spec.validate()?;
        rules.check(&spec)?;
        spec.spread_ranks()?;
        spec.requeue = spec.requeue.or(spec.attempts.map(|attempts| attempts > 1));
        let workdir = Path::new("/").join(spec.workdir.as_deref().unwrap_or(Path::new("")));
        let workdir = path_text("workdir", &workdir)?.to_owned();
        let logs = [&spec.stdin, &spec.stdout, &spec.stderr].map(Option::as_deref);
        let streams = streams(logs, rules, &workdir, spec.array.is_some())?;
        let (notes, packed, other_queues) = Default::default();
        Ok(Self {
            spec,
            workdir,
            workdir_presence: Presence::Present,
            caller_dir: None,
            remote_home: None,
            streams,
            gpus: None,
            notes,
            other_queues,
            fallback_card: None,
            gpu_check: None,
            gpu_reports: None,
            held_gpus: None,
            is_sampled: false,
            selects_by_memory: false,
            container_runtime: None,
            comment: None,
            tag: None,
            needs_short_script: false,
            receipt: None,
            packed,
            keys: Vec::new(),
        })
    }

    /// The job. For its directory, streams and GPUs, use the methods here.
    pub fn spec(&self) -> &JobSpec {
        &self.spec
    }

    /// The absolute working directory.
    pub fn workdir(&self) -> &str {
        &self.workdir
    }

    /// Whether the working directory exists. It is looked for only where the scheduler
    /// [opens logs itself](crate::Capabilities::opens_logs), and so would make it or blame the log.
    pub fn workdir_presence(&self) -> Presence {
        self.workdir_presence
    }

    /// The directory to submit from, where the scheduler's command does not run in the caller's own.
    ///
    /// That is the working directory, unless a script's own directive chose that.
    pub fn submit_dir(&self) -> &str {
        match (&self.caller_dir, self.script_file().and_then(|file| file.workdir.as_ref())) {
            (Some(caller_dir), Some(own)) if Path::new(caller_dir).join(own) == Path::new(&self.workdir) => {
                caller_dir
            }
            _ => &self.workdir,
        }
    }

    /// Where the spec's script came from.
    pub fn script_file(&self) -> Option<&ScriptFile> {
        self.spec.script_file.as_deref().filter(|_| matches!(self.spec.program, Program::Script(_)))
    }

    /// The spec's script, byte for byte as its file has it where that is not UTF-8.
    pub fn script_bytes(&self) -> Option<&[u8]> {
        let Program::Script(text) = &self.spec.program else { return None };
        match self.script_file().and_then(|file| file.bytes.as_deref()) {
            Some(bytes) if String::from_utf8_lossy(bytes) == *text => Some(bytes),
            _ => Some(text.as_bytes()),
        }
    }

    /// Whether several specs were packed into this one array.
    pub fn is_packed(&self) -> bool {
        !self.packed.is_empty()
    }

    /// Whether a launcher starts a copy of the job script for each task, and not the program itself.
    pub fn has_script_for_each_task(&self) -> bool {
        let spec = &self.spec;
        let needs_setting_up = spec.container.is_some() || matches!(spec.program, Program::Script(_));
        spec.distributed || self.launcher_starts_container() || (spec.launcher.is_some() && needs_setting_up)
    }

    /// The names of the variables that the spec sets, for any of its packed tasks.
    pub fn variable_names(&self) -> BTreeSet<&str> {
        let of_tasks = self.packed.iter().flat_map(|task| &task.env).map(|(name, _)| name);
        self.spec.env.keys().chain(of_tasks).map(String::as_str).collect()
    }

    /// Whether the packed specs name different logs, which the job script then opens.
    pub(crate) fn has_logs_for_each_task(&self) -> bool {
        self.packed.first().is_some_and(|task| task.streams.is_some())
    }

    /// Where the standard streams go.
    pub fn streams(&self) -> &Streams {
        &self.streams
    }

    /// The GPUs to ask for.
    pub fn gpus(&self) -> Option<&GpuPlan> {
        self.gpus.as_ref()
    }

    /// Whether the site wants the job's memory named as a condition on hosts too, besides being reserved.
    pub fn selects_by_memory(&self) -> bool {
        self.selects_by_memory
    }

    /// Choices that were made for the caller.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Options to pass on as written. All are for this backend's family.
    pub fn native(&self) -> &[Native] {
        &self.spec.native
    }

    /// The job's comment or description. Listings must give it back, for it holds the [`Tag`].
    pub fn comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    /// The tag alone, for a backend that has a second place for it, which sites do not rewrite. Listings give it back
    /// as [`JobRecord::tag`](crate::JobRecord::tag).
    pub fn tag(&self) -> Option<&Tag> {
        self.tag.as_ref()
    }

    /// The spec of one task, with its key, and its own arguments and variables where several were packed into one array.
    pub fn task_spec(&self, index: Option<u32>) -> JobSpec {
        let mut spec = self.spec.clone();
        let place = index.filter(|_| self.is_packed()).unwrap_or(0);
        spec.key = self.keys.get(place as usize).and_then(|key| key.as_deref()).map(Into::into);
        if let Some(task) = index.and_then(|index| self.packed.get(index as usize)) {
            spec.array = None;
            spec = task.env.iter().fold(spec.args(&task.args), |spec, (name, value)| spec.env(name, value));
        }
        spec
    }

    /// Where the streams of one task go. Specs that were packed into one array may each have their own.
    pub fn task_streams(&self, index: Option<u32>) -> &Streams {
        let task = index.and_then(|index| self.packed.get(index as usize));
        task.and_then(|task| task.streams.as_deref()).unwrap_or(&self.streams)
    }

    /// The clusters that a native option sends it to.
    pub(crate) fn clusters(&self, rules: &Rules) -> Option<String> {
        self.native().iter().rfind(|option| (rules.role_of)(option) == OptionRole::Cluster)?.value.clone()
    }

    /// Marks the job so that it can be found again. A comment of the caller's stays in front.
    pub(crate) fn set_tag(&mut self, tag: &Tag, place: TagPlace, rules: &Rules) {
        self.tag = Some(tag.clone());
        let is_comment = |option: &mut Native| (rules.role_of)(option) == OptionRole::Comment;
        let own = self.spec.native.extract_if(.., is_comment).last().and_then(|option| option.value);
        self.comment = match (place, own) {
            (TagPlace::Comment, Some(own)) => Some(tag.added_to(&own)),
            (TagPlace::Comment, None) => Some(tag.closed()),
            (TagPlace::Name, own) => {
                self.spec.name = Some(format!("{}.{}", self.spec.display_name(), tag.closed()));
                own
            }
        };
    }
}

pub(crate) fn streams(
    [stdin, stdout, stderr]: [Option<&Path>; 3],
    rules: &Rules,
    workdir: &str,
    is_array: bool,
) -> Result<Streams> {
    let default = Path::new(rules.default_log);
    let path = |field, pattern| LogPath::new(field, pattern, workdir, is_array);
    let stdout = path("stdout", stdout.unwrap_or(default))?;
    let stderr = stderr.map(|pattern| path("stderr", pattern)).transpose()?;
    Ok(Streams {
        stdin: stdin.map(|pattern| path("stdin", pattern)).transpose()?,
        stderr: stderr.filter(|stderr| *stderr != stdout),
        are_native: false,
        are_appended_to: false,
        stdout,
    })
}

/// The path with `home` in place of a first `~`.
pub(crate) fn expand_home(path: &Path, home: Option<&Path>) -> PathBuf {
    match (home, path.strip_prefix("~")) {
        (Some(home), Ok(rest)) if rest.as_os_str().is_empty() => home.to_owned(),
        (Some(home), Ok(rest)) => home.join(rest),
        _ => path.to_owned(),
    }
}
