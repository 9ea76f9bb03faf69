//! The usual meaning of directives whose exact one depends on the site, for a job that goes to another scheduler.

use hpc_core::{Condition, GpuMode, HostMemory, JobId, JobSpec, Memory, Native, batch::Reading};

use super::read::{minutes, sections};
use crate::{gpu, ids, variables};

/// Puts what it can of an option in fields, and the rest among the native options. `place` is such as `line 3`.
pub(super) fn add(reading: &mut Reading, option: &Native, place: &str) {
    let mut translator = Translator { reading, option, place };
    if translator.set(option.value.as_deref().unwrap_or_default()).is_none() {
        translator.reading.spec.native.push(option.clone());
    }
}

/// Turns `-wa` and `-wt`, each of which is half of a warning, into the field.
pub(super) fn add_warning(spec: &mut JobSpec) {
    let value = |name: &str| spec.native.iter().find(|option| option.name == name)?.value.as_deref();
    let (Some(signal), Some(before)) =
        (value("-wa").and_then(|name| name.parse().ok()), value("-wt").and_then(minutes))
    else {
        return;
    };
    let mut warned = spec.clone().warning(signal, before);
    warned.native.retain(|option| !matches!(option.name.as_str(), "-wa" | "-wt"));
    if warned.validate().is_ok() {
        *spec = warned;
    }
}

struct Translator<'a> {
    reading: &'a mut Reading,
    option: &'a Native,
    place: &'a str,
}

impl Translator<'_> {
    /// `None` where no field comes close.
    fn set(&mut self, value: &str) -> Option<()> {
        let spec = &mut self.reading.spec;
        match self.option.name.as_str() {
            "-gpu" => self.set_gpus(value)?,
            "-M" => {
                let size = self.size(value.trim_end_matches('!'))?;
                self.reading.spec.memory.get_or_insert(HostMemory::PerNode(size));
            }
            "-nnodes" => spec.nodes = Some(value.parse().ok()?),
            "-n" => {
                spec.tasks = Some(value.split(',').next()?.trim().parse().ok()?);
                self.remark("of a range of tasks, the job gets the least");
            }
            "-W" => spec.time_limit = Some(minutes(value.split('/').next()?)?),
            "-R" => self.add_requirement(value)?,
            "-env" => self.set_variables(value),
            "-w" => {
                let all: Option<Vec<_>> = value.split("&&").map(|term| condition(term.trim())).collect();
                *spec = all?
                    .into_iter()
                    .fold(spec.clone(), |spec, (job, condition)| spec.depends_on(job, condition));
            }
            "-ti" | "-hl" => {}
            _ => return None,
        }
        Some(())
    }

    fn remark(&mut self, text: &str) {
        self.reading.remarks.push(format!("{}: {text}", self.place));
    }

    /// Keeps the part of the option that no field can say.
    fn leave(&mut self, name: &str, value: String) {
        let mut rest = self.option.clone().value(value);
        rest.name = name.to_owned();
        self.reading.spec.native.push(rest);
    }

    fn size(&mut self, text: &str) -> Option<Memory> {
        if text.parse::<f64>().is_ok() {
            self.remark("only the LSF site knows the unit of a bare size, so write it like 4000MB");
            return None;
        }
        text.parse().ok()
    }

    fn set_gpus(&mut self, value: &str) -> Option<()> {
        let mut pairs: Vec<&str> = value.split(':').map(str::trim).collect();
        let is_unreadable =
            |pair: &mut &str| pair.strip_prefix("gmem=").is_some_and(|size| self.size(size).is_none());
        let bare: Vec<&str> = pairs.extract_if(.., is_unreadable).collect();
        let (mut gpus, rest) = gpu::parse(&pairs.join(":")).ok()?;
        // Sharing is only LSF's default, and a card of the job's own is never worse.
        if gpus.mode == GpuMode::Shared && !value.contains("j_exclusive=no") {
            gpus.mode = GpuMode::Dedicated;
        }
        self.reading.spec.gpus = Some(gpus);
        for rest in rest.and_then(|rest| rest.value).into_iter().chain(bare.into_iter().map(Into::into)) {
            self.leave("-gpu", rest);
        }
        Some(())
    }

    fn set_variables(&mut self, list: &str) {
        let mut rest = Vec::new();
        for entry in variables::entries(list) {
            let spec = &mut self.reading.spec;
            match (entry.split_once('='), entry.strip_prefix('~')) {
                (Some((name, value)), _) if !value.contains('$') => {
                    *spec = spec.clone().env(name, value.trim_matches('\''))
                }
                (None, Some(name)) if is_a_name(name) => spec.setup.push(format!("unset {name}")),
                _ => rest.push(entry),
            }
        }
        if !matches!(rest[..], [only] if only.eq_ignore_ascii_case("all")) {
            self.leave("-env", if rest.is_empty() { "none".into() } else { rest.join(",") });
        }
    }

    fn add_requirement(&mut self, text: &str) -> Option<()> {
        // Compound and alternative requirements have braces.
        if text.contains('{') {
            return None;
        }
        // Words before the first section are a `select`.
        let start = text
            .find('[')
            .map_or(text.len(), |open| text[..open].trim_end_matches(char::is_alphabetic).len());
        let (bare, rest) = text.split_at(start);
        if !bare.trim().is_empty() {
            self.select(bare);
        }
        for section in sections(rest).into_iter().filter(|section| !section.is_empty()) {
            let parts = section.strip_suffix(']').and_then(|section| section.split_once('['));
            match parts.filter(|(_, body)| !body.contains('[')) {
                Some(("select", body)) => self.select(body),
                Some(("rusage", body)) if !body.contains("||") => self.reserve(body),
                Some((name, body)) if self.lay_out(name, &body.replace(' ', "")).is_some() => {}
                _ => self.leave("-R", section),
            }
        }
        Some(())
    }

    fn lay_out(&mut self, section: &str, body: &str) -> Option<()> {
        let spec = &mut self.reading.spec;
        match (section, body.split_once('=')) {
            ("span", Some(("hosts", "1"))) => spec.nodes = Some(1),
            ("span", Some(("ptile", each))) => {
                let each: u32 = each.parse().ok().filter(|each| *each > 0)?;
                match spec.tasks {
                    // The last host takes what is left.
                    Some(tasks) if !tasks.is_multiple_of(each) => {
                        spec.nodes = Some(tasks.div_ceil(each));
                        self.remark(
                            "the tasks do not divide by ptile, so a host may get more of them than that",
                        );
                    }
                    Some(tasks) => (spec.nodes, spec.tasks_per_node) = (Some(tasks / each), Some(each)),
                    None => spec.tasks_per_node = Some(each),
                }
            }
            ("affinity", _) => {
                let count = body.strip_prefix("core(").or(body.strip_prefix("thread("))?;
                spec.cpus_per_task = Some(count.split([')', ',']).next()?.parse().ok()?);
            }
            _ => return None,
        }
        Some(())
    }

    fn select(&mut self, body: &str) {
        let Some(terms) = terms_of(body) else { return self.leave("-R", format!("select[{}]", body.trim())) };
        for term in terms {
            let names: Vec<&str> = term.split("||").map(str::trim).collect();
            let compact = term.replace([' ', '\'', '"'], "");
            let spec = &mut self.reading.spec;
            if names.iter().all(|name| is_a_name(name)) {
                spec.features.push(names.into_iter().map(Into::into).collect());
            } else if let (Some(host), 1) = (compact.strip_prefix("hname!="), names.len()) {
                spec.excluded_nodes.push(host.to_owned());
            } else {
                self.leave("-R", format!("select[{term}]"));
            }
        }
    }

    fn reserve(&mut self, body: &str) {
        let mut gpus = Vec::new();
        for pair in body.split([':', ',']).map(str::trim) {
            match pair.split_once('=').map(|(key, amount)| (key.trim(), amount.trim())) {
                Some(("mem", amount)) if self.reserve_memory(amount).is_some() => {}
                Some(("ngpus_physical" | "ngpus_excl_p" | "ngpus_excl_t" | "ngpus_shared", count)) => {
                    gpus.insert(0, format!("num={}", count.trim_end_matches(".00").trim_end_matches(".0")));
                }
                Some(("gmodel" | "gmem", _)) => gpus.push(pair.to_owned()),
                _ => self.leave("-R", format!("rusage[{pair}]")),
            }
        }
        let has_count = gpus.first().is_some_and(|first| first.starts_with("num="));
        if !gpus.is_empty() && (!has_count || self.set_gpus(&gpus.join(":")).is_none()) {
            self.leave("-R", format!("rusage[{body}]"));
        }
    }

    fn reserve_memory(&mut self, amount: &str) -> Option<()> {
        let (size, scope) = amount.split_once('/').unwrap_or((amount, ""));
        let size = self.size(size)?;
        if scope.is_empty() && self.reading.spec.tasks > Some(1) {
            self.remark("the memory is taken to be for each host, but some LSF sites count it for each slot");
        }
        self.reading.spec.memory = Some(match scope {
            "task" | "slot" => HostMemory::PerTask(size),
            _ => HostMemory::PerNode(size),
        });
        Some(())
    }
}

fn is_a_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// The terms that `&&` joins, without their brackets. `None` where `||` has the last word, or brackets nest.
fn terms_of(body: &str) -> Option<Vec<&str>> {
    let terms: Vec<&str> = body.split("&&").map(str::trim).collect();
    let mut plain = Vec::new();
    for term in &terms {
        let inner = term.strip_prefix('(').and_then(|term| term.strip_suffix(')'));
        if inner.unwrap_or(term).contains(['(', ')'])
            || (inner.is_none() && term.contains("||") && terms.len() > 1)
        {
            return None;
        }
        plain.push(inner.unwrap_or(term).trim());
    }
    Some(plain)
}

fn condition(term: &str) -> Option<(JobId, Condition)> {
    let (kind, job) = term.strip_suffix(')').map_or(Some(("done", term)), |term| term.split_once('('))?;
    let conditions = [
        ("done", Condition::Succeeded),
        ("exit", Condition::Failed),
        ("ended", Condition::Ended),
        ("started", Condition::Started),
    ];
    Some((ids::read(job)?, conditions.into_iter().find(|(name, _)| *name == kind)?.1))
}
