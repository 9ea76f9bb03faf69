//! Packing specs that differ only in arguments, variables and log paths into one array.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Array, EnvValue, Feature, JobSpec, OptionRole, Program, Result, Rules, Streams, Submission, Tag,
    script::{FUNCTIONS_BYTES, SETTINGS_BYTES},
    shell::{join, quote},
    spec::Fingerprint,
    submission::{PackedTask, expand_home, streams},
    text::shortened,
};

/// Slurm copies the script for every task.
pub(super) const MAX_SCRIPT_BYTES: usize = 256 << 10;
/// Where a site allows no more than this, the job script's functions travel in a variable.
pub(super) const SMALL_SCRIPT_BYTES: usize = 64 << 10;

/// The most that a submission's script takes.
#[derive(Clone, Copy)]
pub(super) enum ScriptBytes {
    Whole(usize),
    /// Without the job script's functions.
    Short(usize),
}

/// How much goes into one submission.
#[derive(Clone, Copy)]
pub(super) struct PackLimits {
    pub(super) tasks: usize,
    pub(super) script_bytes: usize,
}

/// A spec with its arguments, plain variables, log paths and key taken out.
#[derive(Clone)]
pub(super) struct Template {
    /// Higher for one that was first seen later.
    pub(super) serial: usize,
    pub(super) spec: Arc<JobSpec>,
}

/// One spec, as its template and what sets it apart.
pub(in crate::client) struct Item {
    /// Its place among the caller's specs.
    pub(super) place: usize,
    pub(super) template: Template,
    pub(super) key: Option<Box<Key>>,
    /// How often it has been sent with no reply, and then given up.
    pub(super) sends_in_doubt: u8,
    args: Vec<String>,
    env: Vec<(String, String)>,
    logs: Option<Arc<[Option<PathBuf>; 2]>>,
}

pub(super) struct Key {
    pub(super) name: Arc<str>,
    /// The name under which the store has it, which differs only for some keys of format 1.
    pub(super) stored_name: Arc<str>,
    pub(super) spec: Fingerprint,
    pub(super) retries_failed: bool,
    /// The submission that holds it now, whose job is being retried.
    pub(super) replaces: Option<Tag>,
}

/// Turns specs into items, which share equal templates.
#[derive(Default)]
pub(in crate::client) struct Splitter {
    serials: HashMap<Arc<JobSpec>, usize>,
    last: Option<Template>,
    last_logs: Option<Arc<[Option<PathBuf>; 2]>>,
    count: usize,
}

impl Splitter {
    /// The spec's place, and its item if it is valid.
    pub(in crate::client) fn split(&mut self, mut spec: JobSpec) -> (usize, Result<Item>) {
        let place = self.count;
        self.count += 1;
        if let Err(error) = spec.validate() {
            return (place, Err(error.during(format!("submit {:?}", spec.display_name()))));
        }
        let retries_failed = std::mem::take(&mut spec.retry_failed);
        let key = spec.key.take().map(Arc::<str>::from).map(|name| {
            Box::new(Key {
                stored_name: name.clone(),
                name,
                spec: Fingerprint::of(&spec),
                retries_failed,
                replaces: None,
            })
        });
        let args = std::mem::take(&mut spec.args);
        let plain = spec.env.extract_if(.., |_, value| !value.is_secret());
        let env = plain.map(|(name, value)| (name, value.expose().unwrap_or_default().to_owned())).collect();
        let logs = [spec.stdout.take(), spec.stderr.take()];
        if self.last_logs.as_deref() != Some(&logs) {
            self.last_logs = logs.iter().any(Option::is_some).then(|| Arc::new(logs));
        }
        let template = match self.last.take().filter(|last| *last.spec == spec) {
            Some(last) => last,
            None => self.template_for(spec, place),
        };
        self.last = Some(template.clone());
        (place, Ok(Item { place, template, key, sends_in_doubt: 0, args, env, logs: self.last_logs.clone() }))
    }

    fn template_for(&mut self, spec: JobSpec, place: usize) -> Template {
        if let Some((spec, serial)) = self.serials.get_key_value(&spec) {
            return Template { serial: *serial, spec: spec.clone() };
        }
        // A stream may never end, so templates that no item uses any more go before the map would grow.
        if self.serials.len() >= 1024 && self.serials.len() == self.serials.capacity() {
            self.serials.retain(|spec, _| Arc::strong_count(spec) > 1);
            self.serials.reserve(self.serials.len());
        }
        let spec = Arc::new(spec);
        self.serials.insert(spec.clone(), place);
        Template { serial: place, spec }
    }
}

impl Item {
    /// How many jobs or tasks it queues.
    pub(super) fn tasks(&self) -> usize {
        self.template.spec.array.as_ref().map_or(1, |array| array.indices().len())
    }

    /// What a person would type to run it, cut to a length that is cheap to store.
    pub(super) fn command_line(&self) -> Arc<str> {
        const MOST_CHARS: usize = 1000;
        let spec = &self.template.spec;
        let program = match &spec.program {
            Program::Command(program) => program,
            Program::Script(text) => {
                let path = spec.script_file.as_ref().and_then(|file| file.path.as_deref());
                match (
                    path.filter(|path| !path.starts_with("/dev")).and_then(Path::to_str),
                    text.split_once('\n'),
                ) {
                    (Some(path), _) => path,
                    (None, Some((_, line))) if text.starts_with("#!") && line.lines().count() == 1 => {
                        return shortened(line.trim(), MOST_CHARS).into();
                    }
                    (None, _) => "script",
                }
            }
        };
        match &self.args[..] {
            [flag, line] if program == "bash" && flag == "-c" => shortened(line, MOST_CHARS).into(),
            args => {
                shortened(&join([program].into_iter().chain(args.iter().map(String::as_str))), MOST_CHARS)
                    .into()
            }
        }
    }

    pub(super) fn streams(
        &self,
        template: &JobSpec,
        rules: &Rules,
        workdir: &str,
        home: Option<&Path>,
        is_array: bool,
    ) -> Result<Streams> {
        let log = |which: usize| self.logs.as_ref().and_then(|logs| logs[which].as_deref());
        let is_native = |which, role| log(which).is_none() && rules.has_option(template, role);
        let paths = [template.stdin.as_deref(), log(0), log(1)].map(|path| Some(expand_home(path?, home)));
        let streams = streams(paths.each_ref().map(Option::as_deref), rules, workdir, is_array)?;
        Ok(Streams {
            are_native: is_native(0, OptionRole::Stdout) || is_native(1, OptionRole::Stderr),
            are_appended_to: rules.has_option(template, OptionRole::AppendsToLogs),
            ..streams
        })
    }
}

/// What all the items of a pack have in common.
struct Common<'a> {
    args: &'a [String],
    env: Vec<&'a (String, String)>,
    has_same_logs: bool,
}

impl<'a> Common<'a> {
    fn of(items: impl Iterator<Item = &'a Item> + Clone) -> Option<Self> {
        let first = items.clone().next()?;
        let shared = |item: &Item| first.args.iter().zip(&item.args).take_while(|(a, b)| a == b).count();
        Some(Self {
            args: &first.args[..items.clone().map(shared).min()?],
            env: first
                .env
                .iter()
                .filter(|pair| items.clone().all(|item| item.env.binary_search(pair).is_ok()))
                .collect(),
            has_same_logs: items.clone().all(|item| item.logs == first.logs),
        })
    }

    fn own_env<'i>(&self, item: &'i Item) -> impl Iterator<Item = &'i (String, String)> {
        item.env.iter().filter(|pair| self.env.binary_search(pair).is_err())
    }

    /// At least the length of the item's line in the script.
    fn line_bytes(&self, item: &Item, workdir: &str, default_log: &str) -> usize {
        let args: usize = item.args[self.args.len()..].iter().map(|arg| quote(arg).len() + 1).sum();
        let env: usize = self.own_env(item).map(|(name, value)| name.len() + quote(value).len() + 13).sum();
        let path = |path: &Option<PathBuf>| {
            let text = path.as_ref().and_then(|path| path.to_str()).unwrap_or(default_log);
            let bytes = quote(workdir).len() + quote(text).len() + 30 * text.matches('{').count() + 8;
            if text.contains("{rank}") { 2 * bytes + 24 } else { bytes }
        };
        let logs = if self.has_same_logs {
            0
        } else {
            item.logs.as_deref().unwrap_or(&[None, None]).iter().map(path).sum::<usize>() + 24
        };
        args + env + logs + 18
    }
}

/// Splits items into runs that keep to the limits, and gives the length and the script's size of each.
pub(super) fn split(
    template: &Submission,
    rules: &Rules,
    items: &[Item],
    limits: PackLimits,
) -> Vec<(usize, ScriptBytes)> {
    // A native pattern means another file in an array, and logs that differ are opened by the script.
    let is_about_logs = |role, common: &Common<'_>| match role {
        OptionRole::Stdout | OptionRole::Stderr => true,
        OptionRole::AppendsToLogs | OptionRole::EmptiesLogs => !common.has_same_logs,
        _ => false,
    };
    let Some(common) = Common::of(items.iter()) else { return Vec::new() };
    let can_pack = template.spec.array.is_none()
        && rules.supports(Feature::Array)
        && !rules.roles(&template.spec).any(|role| is_about_logs(role, &common));
    let most_tasks = if can_pack { limits.tasks } else { 1 };
    let (Program::Command(text) | Program::Script(text)) = &template.spec.program;
    let fixed: usize = [text]
        .into_iter()
        .chain(&template.spec.setup)
        .chain(&template.spec.launcher_options)
        .chain(common.args)
        .map(|text| quote(text).len() + 16)
        .sum();
    let mounts = template.container().into_iter().flat_map(|container| container.mounts);
    let fixed = fixed + mounts.map(|mount| 3 * (mount.source.len() + mount.target.len()) + 60).sum::<usize>();
    let is_short = limits.script_bytes <= SMALL_SCRIPT_BYTES;
    let fixed = fixed + SETTINGS_BYTES + 100 * common.env.len() + if is_short { 0 } else { FUNCTIONS_BYTES };
    let mut runs = Vec::<(usize, usize)>::new();
    for item in items {
        let line = common.line_bytes(item, template.workdir(), rules.default_log);
        match runs.last_mut() {
            Some((length, bytes)) if *length < most_tasks && *bytes + line <= limits.script_bytes => {
                (*length, *bytes) = (*length + 1, *bytes + line)
            }
            _ => runs.push((1, fixed + line)),
        }
    }
    let size = if is_short { ScriptBytes::Short } else { ScriptBytes::Whole };
    runs.into_iter().map(|(length, bytes)| (length, size(bytes))).collect()
}

/// The submission for some items of one template, and the streams of each.
pub(super) fn build(
    template: &Submission,
    rules: &Rules,
    items: &[Item],
) -> Result<(Submission, Vec<Arc<Streams>>)> {
    let mut submission = template.clone();
    let Some(common) = Common::of(items.iter()) else { return Ok((submission, Vec::new())) };
    submission.keys = items.iter().map(|item| Some(item.key.as_ref()?.name.clone())).collect();
    submission.spec.args = common.args.to_vec();
    [submission.spec.stdout, submission.spec.stderr] = items[0].logs.as_deref().cloned().unwrap_or_default();
    submission.spec.env.extend(common.env.iter().map(|(name, value)| (name.clone(), EnvValue::plain(value))));
    if items.len() > 1 {
        submission.spec.array = Some(Array::new(items.len() as u32));
    }
    let streams_of = |item: &Item| {
        let (home, is_array) = (template.remote_home.as_deref(), submission.spec.array.is_some());
        item.streams(&template.spec, rules, template.workdir(), home, is_array).map(Arc::new)
    };
    let streams = match common.has_same_logs {
        true => vec![streams_of(&items[0])?; items.len()],
        false => items.iter().map(streams_of).collect::<Result<_>>()?,
    };
    submission.streams = match common.has_same_logs {
        true => (*streams[0]).clone(),
        false => self::streams(
            [template.spec.stdin.as_deref(), Some("/dev/null".as_ref()), None],
            rules,
            template.workdir(),
            true,
        )?,
    };
    if items.len() > 1 {
        let task = |(item, streams): (&Item, &Arc<Streams>)| PackedTask {
            args: item.args[common.args.len()..].to_vec(),
            env: common.own_env(item).cloned().collect(),
            streams: (!common.has_same_logs).then(|| streams.clone()),
        };
        submission.packed = items.iter().zip(&streams).map(task).collect();
    }
    Ok((submission, streams))
}
