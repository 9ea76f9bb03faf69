//! From options to typed fields, where a field means exactly the same.

use std::time::Duration;

use hpc_core::{
    Condition, Error, ErrorKind, GpuMode, GpuRequest, GpuScope, HostMemory, JobId, JobSpec, Memory, Result,
    hostlist,
};

use super::read::Directive;
use crate::{export::Export, values};

pub(super) struct Fields {
    pub(super) spec: JobSpec,
    /// Whether the job is for Slurm, which can be given whatever has no field.
    pub(super) is_at_home: bool,
    pub(super) has_one_gpu_option: bool,
}

fn count(text: &str) -> Result<u32> {
    text.parse().ok().filter(|count| *count > 0).ok_or_else(|| {
        Error::new(ErrorKind::Invalid, format!("{text:?} is not a count"))
            .with_hint("give a whole number above 0")
    })
}

/// `None` for 0, which asks for all there is.
fn size(text: &str) -> Result<Option<Memory>> {
    Ok(Some(Memory::parse_in(text, Memory::mib(1))?).filter(|size| size.as_bytes() > 0))
}

impl Fields {
    pub(super) fn add(&mut self, directive: &Directive) -> Result<()> {
        let value = directive.value.as_deref();
        // Each entry of --gres stands alone, so that a flag can replace the GPUs and keep the rest.
        let values = if directive.long == "gres" {
            value.unwrap_or_default().split(',').map(Some).collect()
        } else {
            vec![value]
        };
        for value in values {
            if self.set(directive, value.unwrap_or_default())?.is_none() {
                self.spec.native.push(directive.native(value));
            }
        }
        Ok(())
    }

    /// `None` where no field says the same.
    fn set(&mut self, directive: &Directive, value: &str) -> Result<Option<()>> {
        let (spec, text) = (&mut self.spec, Some(value.to_owned()).filter(|text| !text.is_empty()));
        match &*directive.long {
            "job-name" | "parsable" | "quiet" | "verbose" | "ignore-pbs" => {}
            "partition" => spec.queue = text,
            "account" => spec.account = text,
            "qos" => spec.qos = text,
            "reservation" => spec.reservation = text,
            "chdir" => spec.workdir = text.map(Into::into),
            "nodes" => match value.split_once('-').unwrap_or((value, value)) {
                (least, most) if least == most && !value.contains(',') => spec.nodes = Some(count(least)?),
                (least, _)
                    if !self.is_at_home
                        && let Ok(least) = count(least) =>
                {
                    spec.nodes = Some(least)
                }
                _ => return Ok(None),
            },
            "ntasks" => spec.tasks = Some(count(value)?),
            "cpus-per-task" => spec.cpus_per_task = Some(count(value)?),
            "ntasks-per-node" => {
                // Beside a number of tasks, it is only an upper limit.
                let each = count(value)?;
                let is_exact = spec
                    .nodes
                    .zip(spec.tasks)
                    .is_none_or(|(nodes, tasks)| nodes.saturating_mul(each) == tasks);
                return Ok(is_exact.then(|| spec.tasks_per_node = Some(each)));
            }
            "mem" | "mem-per-cpu" | "mem-per-gpu" if spec.memory.is_some() => return Ok(None),
            "mem" => return Ok(size(value)?.map(|size| spec.memory = Some(HostMemory::PerNode(size)))),
            "mem-per-cpu" => return Ok(size(value)?.map(|size| spec.memory = Some(HostMemory::PerCpu(size)))),
            "mem-per-gpu" if spec.gpus.is_some() => {
                return Ok(size(value)?.map(|size| spec.memory = Some(HostMemory::PerGpu(size))));
            }
            "time" if matches!(&*value.to_ascii_uppercase(), "-1" | "INFINITE" | "UNLIMITED") => {
                return Ok(None);
            }
            "time" => {
                let refuse = || {
                    Error::new(ErrorKind::Invalid, format!("{value:?} is not a time limit"))
                        .with_hint("write minutes, HH:MM:SS or D-HH:MM:SS")
                };
                let limit = values::duration(value).filter(|_| !value.contains('.')).ok_or_else(refuse)?;
                return Ok((!limit.is_zero()).then(|| spec.time_limit = Some(limit)));
            }
            "array" => spec.array = Some(value.replace(['[', ']'], "").parse()?),
            "hold" => spec.hold = true,
            "requeue" | "no-requeue" => spec.requeue = Some(directive.long == "requeue"),
            "exclusive" if value.is_empty() => spec.exclusive = true,
            "exclude" | "nodelist" if !value.contains('/') => {
                hostlist::expand(value)?;
                return Ok((directive.long == "exclude").then(|| spec.excluded_nodes.extend(text)));
            }
            // Slurm reads `a|b&c` from left to right, so only one kind of sign is safe.
            "constraint" if value.contains('|') && value.contains(['&', ',']) => return Ok(None),
            "constraint" if !value.is_empty() && !value.contains(['*', '(', '[', '!', ' ']) => {
                spec.features =
                    value.split(['&', ',']).map(|group| group.split('|').map(Into::into).collect()).collect();
            }
            "input" if value.eq_ignore_ascii_case("none") => {}
            "input" => return Ok(self.path(value).map(|path| self.spec.stdin = Some(path.into()))),
            "output" => return Ok(self.path(value).map(|path| self.spec.stdout = Some(path.into()))),
            "error" => return Ok(self.path(value).map(|path| self.spec.stderr = Some(path.into()))),
            "gres" if !self.is_at_home && (value.starts_with("shard") || value.starts_with("mps")) => {
                let gpus = GpuRequest::new(1).mode(GpuMode::Shared);
                spec.gpus = Some(match value.split(':').collect::<Vec<_>>()[..] {
                    [_, card, _] => gpus.card(card),
                    _ => gpus,
                });
            }
            "cpus-per-gpu"
                if !self.is_at_home
                    && spec.layout().tasks == 1
                    && let Some(gpus) = &spec.gpus =>
            {
                spec.cpus_per_task = Some(count(value)?.saturating_mul(gpus.count));
            }
            "gres" | "gpus" | "gpus-per-node" | "gpus-per-task" => return Ok(self.set_gpus(directive, value)),
            "dependency" => {
                return Ok(dependencies(value).map(|all| {
                    self.spec = all
                        .into_iter()
                        .fold(self.spec.clone(), |spec, (job, condition)| spec.depends_on(job, condition))
                }));
            }
            "signal" => return Ok(self.set_warning(value)),
            "export" => return Ok(self.set_variables(value)),
            _ => return Ok(None),
        }
        Ok(Some(()))
    }

    fn set_gpus(&mut self, directive: &Directive, value: &str) -> Option<()> {
        let (scope, amount) = match &*directive.long {
            "gres" if value == "gpu" => (GpuScope::Node, "1"),
            "gres" => (GpuScope::Node, value.strip_prefix("gpu:")?),
            "gpus" => (GpuScope::Job, value),
            "gpus-per-task" => (GpuScope::Task, value),
            _ => (GpuScope::Node, value),
        };
        let (card, number) = match amount.split_once(':') {
            Some((card, number)) => (Some(card), number),
            None if amount.bytes().all(|b| b.is_ascii_digit()) => (None, amount),
            None => (Some(amount), "1"),
        };
        let is_one_of_several = directive
            .value
            .as_deref()
            .unwrap_or_default()
            .split(',')
            .filter(|entry| entry.starts_with("gpu:") || directive.long != "gres")
            .count()
            > 1;
        let mut gpus =
            GpuRequest::new(count(number).ok().filter(|_| self.has_one_gpu_option && !is_one_of_several)?);
        gpus = card.into_iter().fold(gpus, |gpus, card| {
            if card.contains("g.") && card.starts_with(|c: char| c.is_ascii_digit()) {
                gpus.mig(card)
            } else {
                gpus.card(card)
            }
        });
        (gpus.scope, gpus.as_written) = (scope, Some(directive.native(Some(value))));
        self.spec.gpus = Some(gpus);
        Some(())
    }

    /// Without `B:` the signal goes to job steps alone, which no field can say.
    fn set_warning(&mut self, value: &str) -> Option<()> {
        let (signal, seconds) = value.split_once('@').unwrap_or((value, "60"));
        let signal = signal.strip_prefix("B:").or((!self.is_at_home).then_some(signal))?.parse().ok()?;
        let warned = self.spec.clone().warning(signal, Duration::from_secs(seconds.parse().ok()?));
        warned.validate().ok().map(|()| self.spec = warned)
    }

    /// `ALL,A=1` adds variables. A list without `ALL` also takes the others away.
    fn set_variables(&mut self, list: &str) -> Option<()> {
        let export = Export::parse(list);
        if !export.takes_all {
            return None;
        }
        let spec = export.assignments().fold(self.spec.clone(), |spec, (name, value)| spec.env(name, value));
        // sbatch also takes names that a spec refuses, such as CUDA_VISIBLE_DEVICES beside a GPU.
        if spec.validate().is_err_and(|error| error.field().is_some_and(|field| field.starts_with("env"))) {
            return None;
        }
        self.spec = spec;
        Some(())
    }

    /// A file name pattern with `{id}` and `{index}`, if those can say it.
    fn path(&self, pattern: &str) -> Option<String> {
        if pattern.eq_ignore_ascii_case("none") {
            return Some("/dev/null".into());
        }
        let (mut path, mut chars, is_array) = (String::new(), pattern.chars(), self.spec.array.is_some());
        while let Some(c) = chars.next() {
            match if c == '%' { (c, chars.next()) } else { (c, None) } {
                ('\\' | '{', _) => return None,
                (_, None) => path.push(c),
                (_, Some('%')) => path.push('%'),
                (_, Some('x')) => path += self.spec.name.as_deref().filter(|name| !name.contains('{'))?,
                (_, Some('a')) if is_array => path += "{index}",
                (_, Some('A')) if !is_array || pattern.contains("%a") || !self.is_at_home => path += "{id}",
                (_, Some('j')) if !is_array || !self.is_at_home => path += "{id}",
                _ => return None,
            }
        }
        Some(path).filter(|path| !path.is_empty())
    }
}

fn dependencies(list: &str) -> Option<Vec<(JobId, Condition)>> {
    let mut all = Vec::new();
    for term in list.split(',') {
        let (kind, ids) = term.split_once(':')?;
        let conditions = [
            ("afterok", Condition::Succeeded),
            ("afternotok", Condition::Failed),
            ("afterany", Condition::Ended),
            ("after", Condition::Started),
        ];
        let (_, condition) = conditions.into_iter().find(|(name, _)| *name == kind)?;
        all.extend(ids.split(':').map(|id| Some((id.parse().ok()?, condition))).collect::<Option<Vec<_>>>()?);
    }
    Some(all)
}
