//! Tasks, memory and GPUs in LSF's terms.

use hpc_core::{
    Error, GpuMode, GpuScope, GpuVendor, HostMemory, JobSpec, Memory, Native, Result, Submission,
    backend::{GpuOption, GpuPlan, Layout},
    hostlist,
};

use crate::{
    gpu::{self, with_unit},
    settings::{GpuSyntax, Settings},
};

/// The most that LSF takes in one option.
const MAX_REQUIREMENT_BYTES: usize = 4094;

#[derive(Default)]
pub(crate) struct Resources {
    pub(crate) slots: Option<u32>,
    pub(crate) memory_limit: Option<String>,
    /// Whether the limit has to be marked as one for the whole host.
    pub(crate) limits_each_host: bool,
    pub(crate) gpu: Vec<(&'static str, String)>,
    select: Vec<String>,
    pub(crate) rusage: Vec<String>,
    pub(crate) span: Option<String>,
    pub(crate) affinity: Option<String>,
}

/// A job as LSF counts it.
struct Shape<'a> {
    settings: &'a Settings,
    layout: Layout,
    /// LSF's tasks, of which a single threaded task takes several.
    slots: u32,
    slots_per_host: Option<u32>,
}

impl Resources {
    pub(crate) fn of(submission: &Submission, settings: &Settings) -> Result<Self> {
        let (spec, mut resources) = (submission.spec(), Self::default());
        let shape = resources.lay_out(spec, settings)?;
        let one_of = |group: &Vec<String>| {
            if group.len() == 1 { group[0].clone() } else { format!("({})", group.join(" || ")) }
        };
        resources.select.extend(spec.features.iter().map(one_of));
        resources.select.extend(
            hostlist::expand(&spec.excluded_nodes.join(","))?.iter().map(|host| format!("hname != '{host}'")),
        );
        if resources.select.iter().map(|term| term.len() + 4).sum::<usize>() > MAX_REQUIREMENT_BYTES {
            return Err(Error::unsupported("excluded_nodes", "LSF cannot take so many hosts")
                .with_hint("choose the nodes by a feature or a queue"));
        }
        submission.gpus().iter().try_for_each(|plan| resources.add_gpus(plan, &shape))?;
        let reserved = match spec.memory {
            Some(memory) => Some(with_unit(resources.add_memory(memory, submission.gpus(), &shape)?)),
            None => memory_in(submission.native()).map(Into::into),
        };
        if submission.selects_by_memory() {
            resources.select.extend(reserved.map(|size| format!("mem>{size}")));
        }
        Ok(resources)
    }

    fn lay_out<'a>(&mut self, spec: &JobSpec, settings: &'a Settings) -> Result<Shape<'a>> {
        let layout = spec.layout();
        let slots = if layout.tasks == 1 { layout.cpus_per_task } else { layout.tasks };
        let slots_per_host = layout
            .nodes
            .map(|nodes| spec.tasks_per_node.filter(|_| nodes > 1).unwrap_or(slots.div_ceil(nodes)));
        self.slots = (slots > 1).then_some(slots);
        self.affinity =
            (layout.tasks > 1 && layout.cpus_per_task > 1).then(|| format!("core({})", layout.cpus_per_task));
        self.span = match (layout.nodes, slots_per_host) {
            (Some(1), _) => (slots > 1).then(|| "hosts=1".into()),
            (Some(nodes), Some(each)) if slots.div_ceil(each) == nodes => Some(format!("ptile={each}")),
            (Some(nodes), _) => {
                return Err(Error::unsupported(
                    "tasks",
                    format!("LSF cannot spread {slots} tasks over exactly {nodes} hosts"),
                )
                .with_hint("use a multiple of the nodes"));
            }
            (None, _) => None,
        };
        Ok(Shape { settings, layout, slots, slots_per_host })
    }

    fn add_gpus(&mut self, plan: &GpuPlan, shape: &Shape<'_>) -> Result<()> {
        if plan.vendor == Some(GpuVendor::Intel) {
            return Err(Error::unsupported("gpus.vendor", "LSF selects only NVIDIA's and AMD's cards")
                .with_hint("name the queue or a feature of the hosts that have them"));
        }
        let (count, is_per_task) = match plan.scope {
            GpuScope::Node => (plan.count, false),
            GpuScope::Task => (plan.count, shape.layout.tasks > 1),
            GpuScope::Job
                if shape.layout.nodes.is_none() && plan.count.is_multiple_of(shape.layout.tasks) =>
            {
                (plan.count / shape.layout.tasks, true)
            }
            GpuScope::Job => {
                let error = Error::unsupported(
                    "gpus.count",
                    format!(
                        "LSF has no count for a whole job, and {} does not divide over the hosts",
                        plan.count
                    ),
                );
                return Err(error.with_hint("count for each node or task, or set `nodes` so that it divides"));
            }
        };
        let amount =
            shape.scoped(count.into(), is_per_task, false).map_err(|error| error.with_field("gpus.count"))?;
        let amount = format!("{}{}", amount.0, amount.1);
        let syntax = if plan.option == Some(GpuOption::Rusage) {
            GpuSyntax::Legacy
        } else {
            shape.settings.gpu_syntax()
        };
        let beyond_basic = [
            ("gpus.mig", plan.mig.is_some()),
            ("gpus.vendor", plan.vendor == Some(GpuVendor::Amd)),
            ("gpus.memory", plan.memory.is_some() && (plan.card.is_none() || plan.mode == GpuMode::Shared)),
            ("gpus.card", plan.card.is_some() && syntax == GpuSyntax::Basic),
        ];
        if let Some((field, _)) =
            beyond_basic.iter().find(|(_, is_set)| *is_set && syntax != GpuSyntax::Extended)
        {
            return Err(Error::unsupported(field, "this site's LSF cannot select by it").with_hint(
                "it needs LSB_GPU_NEW_SYNTAX=extend; a profile can name a queue or feature instead",
            ));
        }
        if syntax != GpuSyntax::Legacy {
            self.gpu = [vec![("num", amount)], gpu::pairs(plan)?].concat();
            return Ok(());
        }
        let resource = match plan.mode {
            GpuMode::ExclusiveProcess => "ngpus_excl_p",
            GpuMode::Shared => "ngpus_shared",
            mode => {
                return Err(Error::unsupported(
                    "gpus.mode",
                    format!("this site's older GPU syntax has no {mode} mode"),
                )
                .with_hint("use exclusive-process, for a card of your own with one process, or shared"));
            }
        };
        self.rusage.push(format!("{resource}={amount}"));
        self.select.extend(plan.card.iter().map(|model| format!("gpu_model0 == '{model}'")));
        Ok(())
    }

    /// Gives the size that is reserved.
    fn add_memory(
        &mut self,
        memory: HostMemory,
        gpus: Option<&GpuPlan>,
        shape: &Shape<'_>,
    ) -> Result<Memory> {
        let (size, is_per_task) = match (memory, gpus) {
            (HostMemory::PerNode(size), _) => (size, false),
            (HostMemory::PerTask(size), _) => (size, true),
            (HostMemory::PerCpu(size), _) => (size * shape.layout.cpus_per_task, true),
            (HostMemory::PerGpu(size), Some(plan)) if plan.scope != GpuScope::Job => {
                (size * plan.count, plan.scope == GpuScope::Task)
            }
            (HostMemory::PerGpu(_), _) => {
                return Err(Error::unsupported("memory", "LSF cannot count it for each GPU here")
                    .with_hint("count it for each node or task"));
            }
        };
        let is_per_task = is_per_task && shape.layout.tasks > 1;
        let (mib, scope) =
            shape.scoped(size.as_mib(), is_per_task, true).map_err(|error| error.with_field("memory"))?;
        self.rusage.push(format!("mem={}{scope}", with_unit(Memory::mib(mib))));

        // The reservation places the job, and the limit is what stops it. Sites differ in what that is a limit on.
        let has_cgroups =
            shape.settings.get("LSB_RESOURCE_ENFORCE").is_some_and(|kinds| kinds.contains("memory"));
        let limit = match (has_cgroups, shape.settings.is_on("LSB_JOB_MEMLIMIT")) {
            (false, true) if is_per_task => size * shape.layout.tasks,
            (false, true) => size * shape.layout.nodes.unwrap_or(shape.layout.tasks),
            _ => size,
        };
        (self.memory_limit, self.limits_each_host) =
            (Some(with_unit(limit)), has_cgroups && !is_per_task && shape.slots > 1);
        Ok(Memory::mib(mib))
    }

    /// The value of `-R`.
    pub(crate) fn requirement(&self) -> Option<String> {
        let sections = [
            ("select", Some(self.select.join(" && "))),
            ("rusage", Some(self.rusage.join(":"))),
            ("span", self.span.clone()),
            ("affinity", self.affinity.clone()),
        ];
        let sections = sections
            .into_iter()
            .filter_map(|(name, body)| Some(format!("{name}[{}]", body.filter(|body| !body.is_empty())?)));
        Some(sections.collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty())
    }
}

/// The memory that native options reserve, or else limit the job to, as they write it.
fn memory_in(options: &[Native]) -> Option<&str> {
    let values = |name| {
        options.iter().filter(move |option| option.name == name).filter_map(|option| option.value.as_deref())
    };
    let reserved = values("-R")
        .filter_map(|requirement| requirement.split_once("rusage[")?.1.split(']').next())
        .flat_map(|body| body.split([':', ',']))
        .find_map(|pair| pair.trim().strip_prefix("mem="));
    let size = reserved.or(values("-M").next())?.split(['/', '!']).next()?;
    size.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'.').then_some(size)
}

impl Shape<'_> {
    /// An amount with its scope. Before Fix Pack 9 there is no suffix, and the site's own scope has to be met.
    fn scoped(&self, amount: u64, is_per_task: bool, may_round_up: bool) -> Result<(u64, &'static str)> {
        if self.settings.has_fix_pack(9) {
            return Ok((amount, if is_per_task { "/task" } else { "/host" }));
        }
        let each = self.slots_per_host.map(u64::from);
        let converted = match (is_per_task, self.settings.reserves_per_task()) {
            (true, true) | (false, false) => Some(amount),
            (true, false) => each.map(|each| amount.saturating_mul(each)),
            (false, true) => each
                .filter(|each| may_round_up || amount.is_multiple_of(*each))
                .map(|each| amount.div_ceil(each)),
        };
        converted.map(|amount| (amount, "")).ok_or_else(|| {
            Error::new(
                hpc_core::ErrorKind::Unsupported,
                "this site's LSF counts it another way, and it cannot be converted exactly",
            )
            .with_hint("set `nodes`, with an amount that divides over the tasks on each")
        })
    }
}
