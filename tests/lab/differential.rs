//! Generated specs, by the commands and by REST, against what the controller shows.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use hpc_sdk::{Program, prelude::*};

use crate::Lab;

/// What `scontrol show job` says of resources and placement.
pub(crate) const COMPARED: &str = "JobName Partition Account QOS Reservation NumNodes NumCPUs NumTasks CPUs/Task NtasksPerN:B:S:C \
    MinCPUsNode MinMemoryNode MinMemoryCPU MemPerTres CpusPerTres TresPerNode TresPerJob TresPerTask TimeLimit TimeMin Features ReqNodeList \
    ExcNodeList OverSubscribe Exclusive Contiguous ArrayTaskId Dependency Requeue Nice WorkDir StdIn StdOut StdErr MailUser MailType MinTmpDiskNode";

/// The fields in which two jobs differ, once ids and the spellings of one meaning are evened out.
pub(crate) fn differences(jobs: [&BTreeMap<String, String>; 2]) -> Vec<String> {
    let value = |job: &BTreeMap<String, String>, name: &str| {
        let value = job.get(name).cloned().unwrap_or_default().replace("gres:", "gres/");
        match name {
            "StdOut" | "StdErr" => {
                let part = |part: &str| match part.trim_end_matches(['.', '_']) {
                    id if id == job["JobId"] || matches!(id, "%j" | "%A") => "ID".to_owned(),
                    "4294967294" => "%a.".to_owned(),
                    _ => part.to_owned(),
                };
                value.replace("%x", &job["JobName"]).split_inclusive(['-', '_', '.']).map(part).collect()
            }
            "NumNodes" => value
                .split_once('-')
                .filter(|(least, most)| least == most)
                .map_or(&*value, |(least, _)| least)
                .to_owned(),
            // On 22.05 the figure of a waiting job may not count a CPU for each node yet.
            "NumCPUs" => value
                .parse::<u32>()
                .ok()
                .max(job["NumNodes"].split('-').next().unwrap().parse().ok())
                .unwrap()
                .to_string(),
            "Features" => value.replace(',', "&"),
            // sbatch repeats --cpus-per-task here.
            "TresPerTask" => {
                value.split(',').filter(|entry| entry.contains("gres")).collect::<String>().replace('=', ":")
            }
            _ => value,
        }
    };
    let differs = |name: &str| {
        Some([value(jobs[0], name), value(jobs[1], name)])
            .filter(|[a, b]| a != b)
            .map(|values| format!("{name} {values:?}"))
    };
    COMPARED.split_whitespace().filter_map(differs).collect()
}

/// A spec, and fields that the controller must show for it.
fn generate(lab: &Lab, seed: u64, gate: &JobId) -> (JobSpec, Vec<(&'static str, String)>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut spec =
        if random.u8(..4) == 0 { JobSpec::script("#!/bin/sh\ntrue\n") } else { JobSpec::new("true") };
    let (n, mut shown) = (random.u32(2..5), Vec::new());
    spec = spec.workdir(lab.path("")).queue("gpu").hold(true);
    macro_rules! sometimes {
        ($($change:expr $(=> $field:literal: $value:expr)?;)*) => {$(
            if random.u8(..4) == 0 {
                spec = $change;
                $(shown.push(($field, $value.to_string()));)?
            }
        )*};
    }
    let file = |name: &str| lab.path(name).display().to_string();
    sometimes! {
        spec.name(format!("n{seed}$(x)")) => "JobName": format!("n{seed}$(x)");
        spec.args(["a b", "$c"]);
        spec.account("root") => "Account": "root";
        spec.qos("normal") => "QOS": "normal";
        spec.reservation("all") => "Reservation": "all";
        spec.cpus_per_task(n) => "CPUs/Task": n;
        spec.stdin("in put") => "StdIn": file("in put");
        spec.stdout("out,ž") => "StdOut": file("out,ž");
        spec.stderr("err") => "StdErr": file("err");
        spec.env("IDS", "1,2");
        spec.login_shell(true);
        spec.module("cuda");
        spec.setup("true");
        spec.any_feature(["nvidia", "amd"]) => "Features": "nvidia|amd";
        spec.exclude_node("mig") => "ExcNodeList": "mig";
        spec.exclusive(true);
        spec.array(Array::new(n).max_running(2)) => "ArrayTaskId": format!("0-{}%2", n - 1);
        spec.after(gate) => "Dependency": format!("afterok:{gate}(unfulfilled)");
        spec.requeue(n == 2) => "Requeue": u8::from(n == 2);
        spec.native(Native::slurm("--nice").value(n.to_string())) => "Nice": n;
        spec.key(format!("key {seed}"));
        spec.start_time(UNIX_EPOCH + Duration::from_secs(4_000_000_000 + seed)).hold(false) => "EligibleTime": 4_000_000_000 + seed;
        spec.time_limit(Duration::from_secs(u64::from(n) * 600 - 59)) => "TimeLimit": format!("00:{n}0:00");
    }
    // The controller gives a job that waits for another no time at which it is eligible.
    shown.retain(|(field, _)| *field != "EligibleTime" || spec.dependencies.is_empty());
    if spec.time_limit.is_some() && random.bool() {
        spec = spec.warning(Signal::Usr1, Duration::from_secs(90));
    }
    if matches!(spec.program, Program::Command(_)) && random.u8(..4) == 0 {
        spec = spec.launcher(Launcher::Srun);
    }
    if spec.launcher.is_some() {
        spec = spec.launcher_option("--label");
    }
    if spec.requeue != Some(false) && random.u8(..4) == 0 {
        spec = spec.attempts(n).container("image.sif").mount(Mount::new("/data"));
    }
    let size = Memory::mib(100 * u64::from(n) + 1);
    let mut choose = |spec: JobSpec, options: Vec<(JobSpec, &'static str, String)>| match options
        .into_iter()
        .nth(random.usize(..5))
    {
        Some((spec, field, value)) => {
            shown.push((field, value));
            spec
        }
        None => spec,
    };
    let with = |spec: &JobSpec| spec.clone();
    let layouts = vec![
        (with(&spec).nodes(2).tasks(n), "NumTasks", n.to_string()),
        (with(&spec).tasks(2), "NumTasks", "2".into()),
        (with(&spec).nodes(2).tasks_per_node(2), "NumTasks", "4".into()),
    ];
    spec = choose(spec, layouts);
    let scoped = match (spec.nodes, spec.tasks) {
        (None, Some(_)) if n == 2 => (GpuRequest::new(1).per_task(), "TresPerTask", "gpu:1"),
        (None, Some(_)) => (GpuRequest::new(2).per_job(), "TresPerJob", "gpu:2"),
        (None, None) => (GpuRequest::new(n).card("A100"), "TresPerNode", &*format!("gpu:a100:{n}")),
        (_, Some(3)) => (GpuRequest::new(4).per_job(), "TresPerJob", "gpu:4"),
        _ => (GpuRequest::new(4).per_job(), "TresPerNode", "gpu:2"),
    };
    let gpus = vec![
        (with(&spec).gpus(GpuRequest::new(1)), "TresPerNode", "gpu:1".into()),
        (with(&spec).gpus(scoped.0), scoped.1, scoped.2.into()),
    ];
    spec = choose(spec, gpus);
    let mut memories = vec![
        (with(&spec).memory(size), "MinMemoryNode", size.to_string()),
        (with(&spec).memory_per_cpu(size), "MinMemoryCPU", size.to_string()),
    ];
    memories.extend(
        spec.gpus
            .is_some()
            .then(|| (with(&spec).memory_per_gpu(size), "MemPerTres", format!("gpu:{}", size.as_mib()))),
    );
    (choose(spec, memories), shown)
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn generated_specs_ask_for_the_same_either_way() {
    let lab = Lab::up("");
    lab.out(
        "scontrol create reservation ReservationName=all StartTime=now Duration=600 Users=root Nodes=ALL",
    );
    // With no state folder, a key does not find the other client's job.
    // Before 23.11, slurmrestd does not tell that it serves the cluster which has the gate.
    let clients = lab.clients_with(format!("keeps_state = false\ncluster = {:?}", lab.name).parse().unwrap());
    let gate = clients[0].submit(lab.shell("true").hold(true)).await.unwrap();
    let (specs, expected): (Vec<_>, Vec<_>) = (0..200).map(|seed| generate(&lab, seed, gate.id())).unzip();

    let stored: Vec<_> = specs.iter().map(|spec| serde_json::json!(spec)).collect();
    let bare = serde_json::json!(JobSpec::new(""));
    for (field, unset) in bare.as_object().unwrap().iter().filter(|(field, _)| *field != "format") {
        assert!(stored.iter().filter(|spec| spec[field] != *unset).count() >= 10, "{field} is rarely set");
    }

    let mut ids = Vec::new();
    for spec in &specs {
        let (cli, rest) = tokio::join!(clients[0].submit(spec.clone()), clients[1].submit(spec.clone()));
        ids.push(
            [cli, rest].map(|job| job.unwrap_or_else(|error| panic!("{error}\n{spec:?}")).id().number()),
        );
    }
    let (shown, mut wrong) = (lab.shown(), Vec::new());
    for (seed, (ids, expected)) in ids.iter().zip(expected).enumerate() {
        let jobs = ids.map(|id| &shown[&id]);
        let lacks = |(field, value): &(&str, String)| {
            // A GPU request adds the nodes that have other cards to those that the spec excludes.
            let has_it = |shown: &String| match *field {
                "ExcNodeList" => shown.split(',').any(|host| host == value),
                _ => shown.replace('=', ":").ends_with(value),
            };
            !jobs.iter().all(|job| job.get(*field).is_some_and(has_it))
        };
        let missing = expected
            .iter()
            .filter(|pair| lacks(pair))
            .map(|(field, value)| format!("{field} is {:?}, not {value}", jobs.map(|job| job.get(*field))));
        wrong.extend(
            differences(jobs)
                .into_iter()
                .chain(missing)
                .map(|difference| format!("seed {seed}: {difference}")),
        );
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
