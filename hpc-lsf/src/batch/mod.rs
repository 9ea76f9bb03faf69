//! Reading and writing `#BSUB` scripts.
//!
//! ```
//! use hpc_lsf::{Profile, batch::{self, Source}};
//!
//! let script = "#!/bin/bash\n#BSUB -q gpu -W 1:30\n#BSUB -gpu \"num=2:j_exclusive=yes\"\n./train\n";
//! let spec = batch::read(&Source::new(script))?.spec;
//! assert_eq!(spec.time_limit.unwrap().as_secs(), 90 * 60);
//!
//! let written = batch::write(&spec.account("physics"), &Profile::default())?;
//! assert!(written.text.contains("#BSUB -P physics\n"));
//! # Ok::<(), hpc_lsf::Error>(())
//! ```

mod abroad;
mod arguments;
#[cfg(feature = "testing")]
mod model;
mod read;

pub use arguments::apply_arguments;
pub use hpc_core::batch::*;
use hpc_core::{Array, Card, Error, Family, GpuFacts, JobSpec, NodeGpus, Profile, Result, backend::Syntax};
pub use read::read;

use crate::{Lsf, bsub, rules::CARD_ALIASES, settings::Settings};

/// How `bsub <` reads a script: `#BSUB` lines count anywhere.
pub const SYNTAX: Syntax = {
    let mut syntax = Syntax::new(Family::Lsf, "#BSUB");
    syntax.stops_at_commands = false;
    syntax.is_lenient = true;
    syntax.variable_prefix = Some("LSB_");
    syntax.stand_ins = &[("LSB_JOBINDEX", "${HPC_ARRAY_INDEX:-0}"), ("LSB_JOBID", "${HPC_JOB_ID%_*}")];
    syntax.launchers = &["blaunch", "jsrun"];
    syntax.task_launcher = r#"blaunch -z "$LSB_HOSTS""#;
    syntax
};

/// Writes a spec as a script for `bsub <`, in current syntax, with plain directives and no wrapper.
///
/// An array keeps its indices, unless it has a 0: then each is raised by 1, with a remark.
pub fn write(spec: &JobSpec, profile: &Profile) -> Result<Written> {
    let mut spec = spec.clone();
    let remark = if profile.gpus.cards.is_empty() { leave_out_unknown_card(&mut spec) } else { None };
    let indices = spec.array.as_ref().map(Array::indices).unwrap_or_default();
    if let Some(array) = spec.array.as_mut().filter(|_| indices.first() > Some(&0)) {
        *array = array
            .throttle()
            .into_iter()
            .fold(Array::of(indices.iter().map(|index| index - 1)), Array::max_running);
    }
    let mut written = SYNTAX.write(&spec, &Lsf::rules(), profile, |submission| {
        if submission.spec().start_time.is_some() {
            return Err(Error::unsupported(
                "start_time",
                "-b is in the cluster's time zone, which is not known here",
            ));
        }
        let (mut options, streams) =
            (bsub::options(submission, &Settings::default(), None)?, submission.streams());
        options.retain(|(name, _)| name != "-J" || submission.spec().name.is_some() || spec.array.is_some());
        let default = Some(if spec.array.is_some() { "lsf-%J_%I.out" } else { "lsf-%J.out" }.to_owned());
        let has_own = options.iter().any(|(name, _)| matches!(name.as_str(), "-o" | "-oo"));
        let path = |path: Option<_>, original: &Option<std::path::PathBuf>| {
            Some(Syntax::path(path?, original.as_ref()?, str::to_owned, "%J", "%I"))
        };
        let paths = [
            ("-cwd", spec.workdir.as_ref().map(|path| path.display().to_string())),
            ("-i", path(streams.stdin.as_ref(), &spec.stdin)),
            // With no file, LSF would send the output by mail.
            ("-oo", path(Some(&streams.stdout), &spec.stdout).or(default.filter(|_| !has_own))),
            ("-eo", path(streams.stderr.as_ref(), &spec.stderr)),
        ];
        options.extend(
            paths.into_iter().filter(|(_, path)| path.is_some()).map(|(name, path)| (name.to_owned(), path)),
        );
        let line = |(name, value): (String, Option<String>)| {
            value.map_or(Ok(name.clone()), |value| Ok(format!("{name} {}", SYNTAX.quote(&value)?)))
        };
        options.into_iter().map(line).collect()
    })?;
    written.remarks.extend(remark);
    written.remarks.extend(
        (indices.first() == Some(&0))
            .then(|| "LSF counts an array from 1, so each index is raised by 1".to_owned()),
    );
    Ok(written)
}

/// With no cluster to ask, a card whose LSF name is not known is asked for by its memory and vendor.
fn leave_out_unknown_card(spec: &mut JobSpec) -> Option<String> {
    let gpus = spec.gpus.as_mut()?;
    let [name] = &gpus.cards[..] else { return None };
    let is_as_written = gpus.as_written.as_ref().is_some_and(|option| option.family == Family::Lsf);
    if is_as_written || Card::named(name).is_some_and(|card| card.alias(CARD_ALIASES).is_some()) {
        return None;
    }
    let remark =
        format!("card {name} has no known LSF name: take one from `bhosts -gpu -w`, and add it as gmodel");
    let facts = GpuFacts::of(&NodeGpus::new(name, 1));
    (gpus.cards, gpus.memory, gpus.vendor) =
        (Vec::new(), gpus.memory.max(facts.memory), gpus.vendor.or(facts.vendor));
    Some(remark)
}
