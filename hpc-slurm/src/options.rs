//! The options of sbatch.

use hpc_core::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Takes {
    Nothing,
    Value,
    /// A value only after `=`.
    OptionalValue,
}

/// Long names, with `=` for a value or `?` for an optional one, and then any short letter.
const OPTIONS: &str = "account=A acctg-freq= array=a batch= bb= bbf= begin=b chdir=D cluster= cluster-constraint= \
    clusters=M comment= consolidate-segments constraint=C container= container-id= contiguous core-spec=S \
    cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task=c deadline= delay-boot= dependency=d distribution=m \
    error=e exclude=x exclusive? export= export-file= extra= extra-node-info=B get-user-env? gid= gpu-bind= \
    gpu-freq= gpus=G gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= help:h hint= hold:H \
    ignore-pbs input=i job-name=J kill-on-invalid-dep= licenses=L mail-type= mail-user= mcs-label= mem= \
    mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice? no-kill?k no-requeue nodefile=F nodelist=w \
    nodes=N ntasks=n ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= oom-kill-step? \
    open-mode= output=o overcommit:O oversubscribe:s parsable partition=p power= prefer= priority= profile= \
    propagate? qos=q quiet:Q reboot requeue reservation= resv-ports? segment= signal= sockets-per-node= \
    spread-job spread-segments stepmgr switches= tasks-per-node= test-only thread-spec= threads-per-core= \
    time=t time-min= tmp= tres-bind= tres-per-task= uid= usage use-min-nodes verbose:v version:V wait:W \
    wait-all-nodes= wckey= wrap=";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Known {
    pub(crate) long: &'static str,
    short: &'static str,
    pub(crate) takes: Takes,
}

pub(crate) fn all() -> impl Iterator<Item = Known> {
    OPTIONS.split_whitespace().map(|entry| {
        let (long, short) = entry.split_once(['=', '?', ':']).unwrap_or((entry, ""));
        let takes = match entry.as_bytes().get(long.len()) {
            Some(b'=') => Takes::Value,
            Some(b'?') => Takes::OptionalValue,
            _ => Takes::Nothing,
        };
        Known { long, short, takes }
    })
}

/// The option that `-p`, `--partition` or `--part` means. `None` may be one that a site's plugin adds.
pub(crate) fn find(name: &str) -> Result<Option<Known>> {
    let Some(start) = name.strip_prefix("--") else {
        return Ok(all().find(|known| !known.short.is_empty() && name.strip_prefix('-') == Some(known.short)));
    };
    let matches: Vec<Known> = all().filter(|known| known.long.starts_with(start)).collect();
    let known = match matches[..] {
        [] => return Ok(None),
        [known] => known,
        _ => *matches.iter().find(|known| known.long == start).ok_or_else(|| {
            let names: Vec<_> = matches.iter().map(|known| format!("--{}", known.long)).collect();
            Error::invalid("native", format!("{name} is ambiguous"))
                .with_hint(format!("write one of {}", names.join(", ")))
        })?,
    };
    let long = match known.long {
        "tasks-per-node" => "ntasks-per-node",
        "cluster" => "clusters",
        long => long,
    };
    Ok(Some(Known { long, ..known }))
}
