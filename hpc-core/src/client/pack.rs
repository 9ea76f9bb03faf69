//! Packing specs that differ only in arguments, variables and log paths into one array.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;
use uuid::Uuid;

use crate::{
    Array, EnvValue, Family, JobSpec, Native, Result, Streams, Submission,
    script::OVERHEAD_BYTES,
    shell::quote,
    submission::{PackedTask, expand_home, streams},
};

/// Slurm copies the script for every task.
const MAX_SCRIPT_BYTES: usize = 256 << 10;

/// What sets one spec apart from others of the same template.
pub(super) struct Item {
    pub(super) template: usize,
    pub(super) key: Option<Box<(String, Uuid)>>,
    args: Vec<String>,
    env: Vec<(String, String)>,
    logs: Option<Arc<[Option<PathBuf>; 2]>>,
}

/// Specs with their arguments, plain variables, log paths and keys taken out.
#[derive(Default)]
pub(super) struct Templates {
    specs: Vec<Arc<JobSpec>>,
    places: HashMap<Arc<JobSpec>, usize>,
    last_logs: Option<Arc<[Option<PathBuf>; 2]>>,
}

impl Templates {
    pub(super) fn get(&self, template: usize) -> &JobSpec {
        &self.specs[template]
    }

    pub(super) fn split(&mut self, mut spec: JobSpec) -> Result<Item> {
        spec.validate().map_err(|error| error.during(format!("submit {:?}", spec.display_name())))?;
        // Where a script lies does not make it another job.
        let script_file = spec.script_file.take();
        let key = spec.key.take().map(|key| Box::new((key, digest(&spec))));
        spec.script_file = script_file;
        let args = std::mem::take(&mut spec.args);
        let plain = spec.env.extract_if(.., |_, value| !value.is_secret());
        let env = plain.map(|(name, value)| (name, value.expose().unwrap_or_default().to_owned())).collect();
        let logs = [spec.stdout.take(), spec.stderr.take()];
        if self.last_logs.as_deref() != Some(&logs) {
            self.last_logs = logs.iter().any(Option::is_some).then(|| Arc::new(logs));
        }
        let is_as_the_last = self.specs.last().is_some_and(|last| **last == spec);
        let template = if is_as_the_last { self.specs.len() - 1 } else { self.place_of(spec) };
        Ok(Item { template, key, args, env, logs: self.last_logs.clone() })
    }

    fn place_of(&mut self, spec: JobSpec) -> usize {
        *self.places.entry(Arc::new(spec)).or_insert_with_key(|spec| {
            self.specs.push(spec.clone());
            self.specs.len() - 1
        })
    }
}

/// Unset fields are left out, so that a later release with more fields gets the same digest.
fn digest(spec: &JobSpec) -> Uuid {
    fn prune(value: Value) -> Value {
        let Value::Object(fields) = value else { return value };
        let is_set = |value: &Value| {
            !matches!(value, Value::Null | Value::Bool(false))
                && value.as_array().is_none_or(|items| !items.is_empty())
        };
        let sorted: BTreeMap<_, _> = fields
            .into_iter()
            .filter(|field| is_set(&field.1))
            .map(|(name, value)| (name, prune(value)))
            .collect();
        Value::Object(sorted.into_iter().collect())
    }
    let text = prune(serde_json::to_value(spec).unwrap_or_default()).to_string();
    Uuid::new_v5(&Uuid::NAMESPACE_OID, text.as_bytes())
}

impl Item {
    pub(super) fn streams(
        &self,
        template: &JobSpec,
        family: Family,
        workdir: &str,
        home: Option<&Path>,
        is_array: bool,
    ) -> Result<Streams> {
        let log = |which: usize| self.logs.as_ref().and_then(|logs| logs[which].as_deref());
        let names_a_stream = |option: &Native| option.stream().is_some_and(|which| log(which).is_none());
        let paths = [template.stdin.as_deref(), log(0), log(1)].map(|path| Some(expand_home(path?, home)));
        let streams = streams(paths.each_ref().map(Option::as_deref), family, workdir, is_array)?;
        Ok(Streams {
            are_native: template.native.iter().any(names_a_stream),
            are_appended_to: template.native.iter().any(Native::appends_to_logs),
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
    fn line_bytes(&self, item: &Item, workdir: &str) -> usize {
        let args: usize = item.args[self.args.len()..].iter().map(|arg| quote(arg).len() + 1).sum();
        let env: usize = self.own_env(item).map(|(name, value)| name.len() + quote(value).len() + 13).sum();
        let path = |path: &Option<PathBuf>| {
            let text = path.as_ref().and_then(|path| path.to_str()).unwrap_or("slurm-{id}.out");
            quote(workdir).len() + quote(text).len() + 30 * text.matches('{').count() + 8
        };
        let logs = if self.has_same_logs {
            0
        } else {
            item.logs.as_deref().unwrap_or(&[None, None]).iter().map(path).sum::<usize>() + 24
        };
        args + env + logs + 18
    }
}

/// Splits items into runs of at most `limit` whose scripts stay small, and gives their lengths.
pub(super) fn split(template: &Submission, items: &[&Item], limit: usize) -> Vec<usize> {
    // A native pattern means another file in an array, and logs that differ are opened by the script.
    let is_about_logs = |option: &Native, common: &Common<'_>| {
        option.stream().is_some() || (option.name.starts_with("--open") && !common.has_same_logs)
    };
    let can_pack = |common: &Common<'_>| {
        limit > 1
            && template.spec.array.is_none()
            && !template.native().iter().any(|option| is_about_logs(option, common))
    };
    let Some(common) = Common::of(items.iter().copied()).filter(can_pack) else {
        return vec![1; items.len()];
    };
    let (crate::Program::Command(text) | crate::Program::Script(text)) = &template.spec.program;
    let fixed: usize = [text]
        .into_iter()
        .chain(&template.spec.setup)
        .chain(common.args)
        .map(|text| quote(text).len() + 16)
        .sum();
    let room = MAX_SCRIPT_BYTES.saturating_sub(OVERHEAD_BYTES + fixed + 100 * common.env.len());
    let mut runs = Vec::new();
    let mut used = usize::MAX;
    for item in items {
        let bytes = common.line_bytes(item, template.workdir());
        match runs.last_mut() {
            Some(run) if *run < limit && used.saturating_add(bytes) <= room => {
                (*run, used) = (*run + 1, used + bytes)
            }
            _ => {
                runs.push(1);
                used = bytes;
            }
        }
    }
    runs
}

/// The submission for some items of one template, and the streams of each.
pub(super) fn build(
    template: &Submission,
    family: Family,
    items: &[&Item],
) -> Result<(Submission, Vec<Arc<Streams>>)> {
    let mut submission = template.clone();
    let Some(common) = Common::of(items.iter().copied()) else { return Ok((submission, Vec::new())) };
    submission.spec.args = common.args.to_vec();
    [submission.spec.stdout, submission.spec.stderr] = items[0].logs.as_deref().cloned().unwrap_or_default();
    submission.spec.env.extend(common.env.iter().map(|(name, value)| (name.clone(), EnvValue::plain(value))));
    if items.len() > 1 {
        submission.spec.array = Some(Array::new(items.len() as u32));
    }
    let streams_of = |item: &Item| {
        let (home, is_array) = (template.remote_home.as_deref(), submission.spec.array.is_some());
        item.streams(&template.spec, family, template.workdir(), home, is_array).map(Arc::new)
    };
    let streams = match common.has_same_logs {
        true => vec![streams_of(items[0])?; items.len()],
        false => items.iter().map(|item| streams_of(item)).collect::<Result<_>>()?,
    };
    submission.streams = match common.has_same_logs {
        true => (*streams[0]).clone(),
        false => self::streams(
            [template.spec.stdin.as_deref(), Some("/dev/null".as_ref()), None],
            family,
            template.workdir(),
            true,
        )?,
    };
    if items.len() > 1 {
        let task = |(item, streams): (&&Item, &Arc<Streams>)| PackedTask {
            args: item.args[common.args.len()..].to_vec(),
            env: common.own_env(item).cloned().collect(),
            streams: (!common.has_same_logs).then(|| streams.clone()),
        };
        submission.packed = items.iter().zip(&streams).map(task).collect();
    }
    Ok((submission, streams))
}
