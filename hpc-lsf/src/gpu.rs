//! The argument of `bsub -gpu`.

use hpc_core::{Error, GpuMode, GpuRequest, GpuScope, GpuVendor, Memory, Native, Result, backend::GpuPlan};

/// Reads a `-gpu` string. Keys with no typed field, such as `glink`, come back as a native option.
///
/// What the string leaves out has LSF's built-in default, which is one shared GPU. `gmem` needs a unit.
///
/// ```
/// use hpc_lsf::{GpuMode, gpu};
///
/// let (request, rest) = gpu::parse("num=2/task:j_exclusive=yes:gmodel=TeslaV100-32G:glink=yes")?;
/// assert_eq!(request.to_string(), "2 TeslaV100 GPUs with 32G a task");
/// assert_eq!((request.mode, rest.unwrap().value.as_deref()), (GpuMode::Dedicated, Some("glink=yes")));
/// # Ok::<(), hpc_lsf::Error>(())
/// ```
pub fn parse(text: &str) -> Result<(GpuRequest, Option<Native>)> {
    let mut request = GpuRequest::new(1);
    let (mut is_one_process, mut is_own, mut has_mps, mut rest) = (false, false, false, Vec::new());
    for pair in text.split(':').map(str::trim).filter(|pair| !matches!(*pair, "" | "-")) {
        let refuse = |hint| {
            Error::invalid("gpus", format!("{pair:?} in a -gpu string cannot be read")).with_hint(hint)
        };
        let (key, value) =
            pair.split_once('=').ok_or_else(|| refuse("write key=value pairs, joined by colons"))?;
        let size =
            |text: &str| text.parse::<Memory>().map_err(|_| refuse("give the size a unit, such as 16G"));
        match (key.trim().to_ascii_lowercase().as_str(), value.trim().to_ascii_lowercase().as_str()) {
            ("num", value) => {
                let (count, scope) = value
                    .strip_suffix("/task")
                    .map_or((value.trim_end_matches("/host"), GpuScope::Node), |count| {
                        (count, GpuScope::Task)
                    });
                (request.count, request.scope) =
                    (count.parse().map_err(|_| refuse("write N, N/host or N/task"))?, scope);
            }
            ("mode", mode @ ("shared" | "exclusive_process")) => is_one_process = mode != "shared",
            ("j_exclusive", answer @ ("yes" | "no")) => is_own = answer == "yes",
            ("mps", answer @ ("yes" | "no")) => has_mps = answer == "yes",
            ("gvendor", vendor) => request.vendor = Some(vendor.parse()?),
            ("gmem", amount) => request.memory = request.memory.max(Some(size(amount)?)),
            ("gmodel", _) => {
                let (model, memory) = value
                    .trim()
                    .split_once(['-', '#'])
                    .map_or((value.trim(), None), |(model, memory)| (model, Some(memory)));
                (request.cards, request.memory) =
                    (vec![model.to_owned()], request.memory.max(memory.map(size).transpose()?));
            }
            ("mps" | "mig" | "aff" | "block" | "gpack" | "gtile" | "glink" | "nvlink", _) => rest.push(pair),
            _ => return Err(refuse("see `man bsub` for the keys and their values")),
        }
    }
    request.mode = match (has_mps, is_one_process, is_own) {
        (true, ..) => GpuMode::Mps,
        (_, true, _) => GpuMode::ExclusiveProcess,
        (.., true) => GpuMode::Dedicated,
        _ => GpuMode::Shared,
    };
    Ok((request, (!rest.is_empty()).then(|| Native::lsf("-gpu").value(rest.join(":")))))
}

/// A size that means the same at a KB, MB or GB site.
pub(crate) fn with_unit(size: Memory) -> String {
    match size.as_mib() {
        mib if mib.is_multiple_of(1024) => format!("{}G", mib / 1024),
        mib => format!("{mib}M"),
    }
}

/// The pairs after `num`. Mode and `j_exclusive` are always written, since sites change the defaults.
pub(crate) fn pairs(plan: &GpuPlan) -> Result<Vec<(&'static str, String)>> {
    let (mode, is_own) = match plan.mode {
        GpuMode::Dedicated | GpuMode::Mps => ("shared", "yes"),
        GpuMode::ExclusiveProcess => ("exclusive_process", "yes"),
        GpuMode::Shared => ("shared", "no"),
        mode => {
            return Err(
                Error::unsupported("gpus.mode", format!("LSF has no {mode} mode")).with_hint("use dedicated")
            );
        }
    };
    let is_amd = plan.vendor == Some(GpuVendor::Amd);
    if is_amd && matches!(plan.mode, GpuMode::Mps | GpuMode::ExclusiveProcess) {
        return Err(Error::unsupported("gpus.mode", format!("AMD cards have no {} mode", plan.mode))
            .with_hint("use dedicated or shared"));
    }
    // LSF makes its names from the driver's in this way.
    let model = plan.card.as_ref().map(|card| card.replace(' ', "").replace(['-', '/'], "_"));
    let optional = [
        ("mps", (plan.mode == GpuMode::Mps).then(|| "yes".to_owned())),
        ("gvendor", is_amd.then(|| "amd".to_owned())),
        ("gmodel", model),
        ("gmem", plan.memory.map(with_unit)),
        ("mig", plan.mig.as_deref().map(instances).transpose()?),
    ];
    let always = [("mode", mode.to_owned()), ("j_exclusive", is_own.to_owned())];
    Ok(always
        .into_iter()
        .chain(optional.into_iter().filter_map(|(key, value)| Some((key, value?))))
        .collect())
}

/// `3g.40gb` is 3/3: left out, the compute instance would be 1.
fn instances(slice: &str) -> Result<String> {
    let part = |letter| slice.split('.').find_map(|part| part.strip_suffix(letter)?.parse::<u8>().ok());
    match (part('g'), part('c').or(part('g'))) {
        (Some(gpu @ (1..=4 | 7)), Some(compute @ (1..=4 | 7)))
            if compute <= gpu && (gpu, compute) != (4, 3) =>
        {
            Ok(format!("{gpu}/{compute}"))
        }
        _ => Err(Error::unsupported("gpus.mig", format!("LSF has no slice {slice:?}"))
            .with_hint("write it like 1g.10gb, with 1, 2, 3, 4 or 7 before the g")),
    }
}
