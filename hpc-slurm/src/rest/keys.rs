//! sbatch's options as keys for slurmrestd. Fields and native options both come this way.

use std::time::{Duration, UNIX_EPOCH};

use hpc_core::{
    Error, Memory, Native, Result,
    units::{parse_duration, whole_minutes},
};
use serde_json::{Value, json};

use super::submit::Description;
use crate::values;

/// Options whose text is passed on: the option, and its key.
const TEXTS: [(&str, &str); 26] = [
    ("array", "array"),
    ("chdir", "current_working_directory"),
    ("comment", "comment"),
    ("constraint", "constraints"),
    ("dependency", "dependency"),
    ("job-name", "name"),
    ("account", "account"),
    ("acctg-freq", "account_gather_frequency"),
    ("batch", "batch_features"),
    ("bb", "burst_buffer"),
    ("cluster-constraint", "cluster_constraint"),
    ("container", "container"),
    ("container-id", "container_id"),
    ("error", "standard_error"),
    ("input", "standard_input"),
    ("licenses", "licenses"),
    ("mail-user", "mail_user"),
    ("mcs-label", "mcs_label"),
    ("network", "network"),
    ("output", "standard_output"),
    ("partition", "partition"),
    ("prefer", "prefer"),
    ("qos", "qos"),
    ("reservation", "reservation"),
    ("wckey", "wckey"),
    ("extra", "extra"),
];

/// Options that take a whole number.
const NUMBERS: [(&str, &str); 11] = [
    ("core-spec", "core_specification"),
    ("cpus-per-task", "cpus_per_task"),
    ("mincpus", "minimum_cpus_per_node"),
    ("ntasks", "tasks"),
    ("ntasks-per-core", "tasks_per_core"),
    ("ntasks-per-node", "tasks_per_node"),
    ("ntasks-per-socket", "tasks_per_socket"),
    ("priority", "priority"),
    ("sockets-per-node", "sockets_per_node"),
    ("thread-spec", "thread_specification"),
    ("threads-per-core", "threads_per_core"),
];

pub(super) fn add(job: &mut Description, option: &Native) -> Result<()> {
    translate(job, option.name.trim_start_matches('-'), option.value.as_deref().unwrap_or_default())
        .ok_or_else(|| {
            Error::unsupported(
                "native",
                format!(
                    "{option} cannot be passed to slurmrestd v0.0.{}, or not with this value",
                    job.version
                ),
            )
            .with_hint("leave it out, or use Slurm's commands")
        })
}

fn translate(job: &mut Description, name: &str, value: &str) -> Option<()> {
    let key_in =
        |table: &[(&str, &'static str)]| table.iter().find(|entry| entry.0 == name).map(|entry| entry.1);
    let mib = || Some(Memory::parse_in(value, Memory::mib(1)).ok()?.as_mib());
    let minutes = || values::duration(value).map(whole_minutes);
    let flag = |flag: &str| ("flags", json!([flag]));
    if let Some(key) = key_in(&TEXTS) {
        job.set(key, value);
        return Some(());
    }
    if let Some(key) = key_in(&NUMBERS) {
        job.set(key, value.parse::<u32>().ok()?);
        return Some(());
    }
    match (name, value) {
        // These become variables. A job always gets the login environment here, and none of the caller's limits.
        ("export" | "get-user-env" | "ignore-pbs" | "verbose", _) => {}
        ("propagate", _) if value.eq_ignore_ascii_case("none") => {}
        ("gpu-bind" | "tres-bind" | "tres-per-task", _) if !job.is_old() && !value.contains("cpu") => {}
        ("tres-per-task", _) if !job.is_old() => {
            let cpus =
                value.split(',').find_map(|entry| entry.strip_prefix("cpu=").or(entry.strip_prefix("cpu:")));
            job.set("cpus_per_task", cpus?.parse::<u16>().ok()?);
        }
        ("cores-per-socket", _) if job.is_old() || job.version >= 44 => {
            job.set("cores_per_socket", value.parse::<u16>().ok()?)
        }
        ("ntasks-per-gpu", _) => {
            let tasks = value.parse::<u16>().ok()?;
            job.either(("ntasks_per_gpu", tasks.into()), ("ntasks_per_tres", tasks.into()));
        }
        ("overcommit" | "reboot" | "contiguous", _) if !job.is_old() => job.set(name, true),
        ("cpu-freq", _) if job.version != 39 => job.set("cpu_frequency", value),
        ("segment", _) if job.version >= 41 => job.set("segment_size", value.parse::<u16>().ok()?),
        ("oom-kill-step", "" | "0" | "1") if job.version >= 42 => {
            job.set("oom_kill_step", u8::from(value != "0"))
        }
        ("delay-boot", _) => job
            .either(("delay_boot", value.into()), ("delay_boot", values::duration(value)?.as_secs().into())),
        ("profile", _) => {
            let list = value.to_ascii_uppercase().replace("ALL", "ENERGY,LUSTRE,NETWORK,TASK");
            job.either(("profile", value.into()), ("profile", list.split(',').collect()));
        }
        ("switches", _) if !job.is_old() => {
            let (count, wait) =
                value.split_once('@').map_or((value, None), |(count, wait)| (count, Some(wait)));
            job.set("required_switches", count.parse::<u32>().ok()?);
            if let Some(wait) = wait {
                job.set("wait_for_switch", values::duration(wait)?.as_secs());
            }
        }
        ("mem", _) => job.set("memory_per_node", mib()?),
        ("mem-per-cpu", _) => job.set("memory_per_cpu", mib()?),
        ("mem-per-gpu", _) if job.is_old() => job.set("memory_per_gpu", mib()?),
        ("mem-per-gpu", _) => job.add_tres("memory_per_tres", [format!("gpu:{}", mib()?)]),
        ("gres", _) if job.is_old() => job.set("gres", value),
        ("gres", _) => job.add_tres("tres_per_node", value.split(',').map(Into::into)),
        ("exclude", _) => job.either(("exclude_nodes", value.into()), ("excluded_nodes", json!([value]))),
        ("hold", _) => job.set("hold", true),
        ("tmp", _) => job.set("temporary_disk_per_node", mib()?),
        ("time", _) if matches!(&*value.to_ascii_uppercase(), "0" | "-1" | "INFINITE" | "UNLIMITED") => {
            job.either(
                ("time_limit", "UNLIMITED".into()),
                ("time_limit", json!({"set": false, "infinite": true})),
            );
        }
        ("time", _) => job.set("time_limit", minutes()?),
        ("time-min", _) => job.set("time_minimum", minutes()?),
        ("nice", _) => job.set("nice", if value.is_empty() { 100 } else { value.parse::<i32>().ok()? }),
        ("nodes", _) => {
            let (least, most) = value.split_once('-').unwrap_or((value, value));
            job.nodes(least.parse().ok()?, most.parse().ok()?);
        }
        ("nodelist", _) if !value.contains('/') => {
            job.either(("nodelist", value.into()), ("required_nodes", json!([value])))
        }
        ("gpus", _) => job.gpus("job", value),
        ("gpus-per-node" | "gpus-per-socket" | "gpus-per-task", _) => {
            job.gpus(&name["gpus-per-".len()..], value)
        }
        ("cpus-per-gpu", _) if !job.is_old() => job.add_tres("cpus_per_tres", [format!("gpu:{value}")]),
        ("gres-flags", _) if job.is_old() => job.set("gres_flags", value),
        ("gres-flags", _) => {
            for word in value.to_ascii_lowercase().split(',') {
                let (key, flags) = match word {
                    "enforce-binding" => flag("GRES_BINDING_ENFORCED"),
                    "disable-binding" => flag("GRES_BINDING_DISABLED"),
                    _ => return None,
                };
                job.set(key, flags);
            }
        }
        ("gpu-bind", _) if job.is_old() => job.set("gpu_binding", value),
        ("gpu-freq", _) => {
            job.either(("gpu_frequency", value.into()), ("tres_freq", format!("gpu:{value}").into()))
        }
        ("mail-type", _) => job.either(("mail_type", value.into()), ("mail_type", mail_types(value)?)),
        ("open-mode", _) if value.starts_with(['a', 'A', 't', 'T']) => {
            let mode = if value.starts_with(['a', 'A']) { "append" } else { "truncate" };
            job.either(("open_mode", mode.into()), ("open_mode", json!([mode.to_ascii_uppercase()])))
        }
        ("exclusive", "user" | "mcs" | "topo") => {
            job.either(("exclusive", value.into()), ("shared", json!([value])))
        }
        ("exclusive", "" | "exclusive") => {
            job.either(("exclusive", "exclusive".into()), ("shared", json!(["none"])))
        }
        ("oversubscribe", _) => {
            job.either(("oversubscribe", true.into()), ("shared", json!(["oversubscribe"])))
        }
        ("requeue", _) => job.set("requeue", true),
        ("no-requeue", _) => job.either(("no_requeue", true.into()), ("requeue", false.into())),
        ("no-kill", "") => job.either(("no_kill", true.into()), ("kill_on_node_fail", false.into())),
        ("no-kill", "off" | "no") => {}
        ("spread-job", _) => job.either(("spread_job", true.into()), flag("SPREAD_JOB")),
        ("use-min-nodes", _) => job.either(("minimum_nodes", true.into()), flag("PREFER_MINIMUM_NODE_COUNT")),
        ("wait-all-nodes", "0" | "1") => job.set("wait_all_nodes", value == "1"),
        ("kill-on-invalid-dep", _) => match &*value.to_ascii_lowercase() {
            answer @ ("yes" | "no") => job.kill_on_invalid_dependency(answer == "yes"),
            _ => return None,
        },
        ("distribution", _) => job.set("distribution", value),
        ("hint", _) if job.is_old() => job.set("cpu_binding_hint", value),
        ("hint", "multithread") => {}
        ("hint", "nomultithread" | "compute_bound") => job.set("threads_per_core", 1),
        ("signal", _) if !job.is_old() => {
            let (signal, delay) = value.split_once('@').unwrap_or((value, "60"));
            let (letters, signal) = signal.split_once(':').unwrap_or(("", signal));
            let letters = letters.to_ascii_uppercase();
            let flags = [('B', "BATCH_JOB"), ('R', "RESERVATION_JOB")]
                .into_iter()
                .filter(|(letter, _)| letters.contains(*letter));
            job.set("kill_warning_flags", flags.map(|(_, flag)| flag).collect::<Vec<_>>());
            job.set("kill_warning_signal", signal);
            job.set("kill_warning_delay", delay.parse::<u16>().ok()?);
        }
        ("signal", _) if !value.starts_with("B:") => job.set("signal", value),
        ("begin", _) if job.is_old() => job.set("begin_time", value),
        ("begin" | "deadline", _) if !job.is_old() => {
            job.set(if name == "begin" { "begin_time" } else { name }, epoch(value)?)
        }
        ("cpus-per-gpu" | "deadline", _) if job.is_old() => job.set(&name.replace('-', "_"), value),
        _ => return None,
    }
    Some(())
}

/// `uts1700000000` or `now+1hour` as an epoch time. Other forms are in the cluster's time zone, which is not known here.
fn epoch(text: &str) -> Option<u64> {
    if let Some(seconds) = text.strip_prefix("uts") {
        return seconds.parse().ok();
    }
    let later = match text.to_ascii_lowercase().strip_prefix("now")? {
        "" => Duration::ZERO,
        rest => rest.strip_prefix('+').and_then(|later| {
            later.parse().map(Duration::from_secs).or_else(|_| parse_duration(later)).ok()
        })?,
    };
    Some(UNIX_EPOCH.elapsed().ok()?.checked_add(later)?.as_secs())
}

fn mail_types(list: &str) -> Option<Value> {
    let mut types = Vec::new();
    for word in list.to_ascii_uppercase().split(',') {
        types.extend_from_slice(match word {
            "NONE" => &[],
            "ALL" => &["BEGIN", "END", "FAIL", "REQUEUE", "STAGE_OUT", "INVALID_DEPENDENCY"],
            "INVALID_DEPEND" => &["INVALID_DEPENDENCY"],
            "TIME_LIMIT" => &["TIME=100%"],
            "TIME_LIMIT_90" => &["TIME=90%"],
            "TIME_LIMIT_80" => &["TIME=80%"],
            "TIME_LIMIT_50" => &["TIME=50%"],
            _ => {
                const SAME: [&str; 6] = ["BEGIN", "END", "FAIL", "REQUEUE", "STAGE_OUT", "ARRAY_TASKS"];
                std::slice::from_ref(SAME.iter().find(|same| **same == word)?)
            }
        });
    }
    Some(types.into())
}
