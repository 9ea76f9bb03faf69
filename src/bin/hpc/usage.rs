//! `hpc usage`: GPU-hours, and how many of them were idle.

use std::{cmp::Reverse, collections::BTreeMap};

use hpc_sdk::{JobRecord, JobState, Pool, Result, Tag, Usage, usage::UsageTotal};
use serde_json::json;

use crate::{
    args::UsageBy,
    clients::Clients,
    output::{
        self, Output, remark,
        table::{Fit, Table, bar, cell, optional},
    },
    pick::{DAY, Pick},
};

pub(crate) async fn usage(clients: &Clients, mut pick: Pick, by: UsageBy, out: Output) -> Result<u8> {
    pick.look_back(7 * DAY);
    let picked = pick.records(clients, false).await?;
    let mut records = picked.found;
    // A pool's GPUs are held by its workers.
    let has_tasks = records.iter().any(|record| Pool::is_task(&record.id));
    records.retain(|record| !Pool::is_task(&record.id) && may_have_held_gpus(record));
    if has_tasks && !records.iter().any(Pool::is_worker) {
        remark(format_args!(
            "a pool's GPUs are counted under its workers: see `hpc usage --name pool-worker`"
        ));
    }
    let group_of = |record: &JobRecord| match by {
        UsageBy::Name => record.given_name().map(str::to_owned),
        UsageBy::Label => Tag::of(record).map(|tag| tag.label().to_owned()),
    };
    let names: Vec<Option<String>> = records.iter().map(group_of).collect();
    let usages = clients.cluster.usage_of(records).await?;
    let mut groups = BTreeMap::<Option<String>, Vec<&Usage>>::new();
    for (name, usage) in names.into_iter().zip(&usages) {
        groups.entry(name).or_default().push(usage);
    }
    let mut totals: Vec<_> =
        groups.into_iter().map(|(name, usages)| (name, UsageTotal::of(usages))).collect();
    totals.retain(|(_, total)| total.jobs > 0);
    totals.sort_by_key(|(_, total)| Reverse(total.gpu_seconds));

    if out.json {
        output::lines(totals.iter().map(|(name, total)| {
            let mut object = json!(total);
            object[if by == UsageBy::Name { "name" } else { "label" }] = json!(name);
            object["gpu_utilization"] = json!(total.gpu_utilization());
            object
        }))?;
    } else if totals.is_empty() {
        remark(format_args!("none of those jobs has held a GPU; --since looks further back"));
    } else {
        if totals.len() > 1 {
            totals.push((Some("(all)".into()), UsageTotal::of(&usages)));
        }
        table(by, &totals).print()?;
        if totals.iter().any(|(_, total)| total.gpu_utilization().is_none()) {
            remark(format_args!(
                "use is unknown for a job that ended within 2 s, was sent some other way, or had no driver to ask"
            ));
        }
    }
    Ok(picked.code)
}

/// With no accounting, only the job's own records say whether it had any.
fn may_have_held_gpus(record: &JobRecord) -> bool {
    let has_run = !matches!(record.state, JobState::Pending | JobState::Held) || record.attempt > 0;
    has_run
        && (!record.gpus.is_empty()
            || !record.requested_gpus.is_empty()
            || record.cpus.is_none()
            || !record.seen_gpus.is_empty())
}

pub(crate) fn hours(seconds: u64) -> String {
    match seconds {
        1..36 => "<0.01".into(),
        _ => format!("{:.2}", seconds as f64 / 3600.0),
    }
}

pub(crate) fn table(by: UsageBy, totals: &[(Option<String>, UsageTotal)]) -> Table {
    let row = |(name, total): &(Option<String>, UsageTotal)| {
        let unmeasured = total.gpu_seconds - total.measured_gpu_seconds;
        [
            optional(name.as_ref()),
            cell(total.jobs),
            cell(hours(total.gpu_seconds)),
            optional(total.gpu_utilization().map(|_| hours(total.idle_gpu_seconds))),
            optional((unmeasured > 0).then(|| hours(unmeasured))),
            cell(
                total.gpu_utilization().map_or("unknown".into(), |busy| format!("{} {busy:.0}%", bar(busy))),
            ),
        ]
    };
    let columns = [
        (if by == UsageBy::Name { "NAME" } else { "LABEL" }, Fit::CutMiddle(12)),
        ("JOBS", Fit::Keep),
        ("GPU-HOURS", Fit::Keep),
        ("IDLE", Fit::Keep),
        ("UNMEASURED", Fit::Spare(10)),
        ("GPU USE", Fit::Keep),
    ];
    Table::new(columns, totals.iter().map(row))
}
