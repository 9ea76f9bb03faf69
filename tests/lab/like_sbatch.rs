//! Programs and scripts, run under plain sbatch and through us, must see and leave the same.
//!
//! What may differ is read from the list in docs/jobs.md, so that the manual and this test cannot part.

use std::collections::{BTreeMap, BTreeSet};

use crate::{BY_REST, Lab, common::REPOSITORY, release};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Sbatch,
    Commands,
    Rest,
    Packed,
}

/// One piece of work, which each route runs in a folder of its own.
struct Case {
    name: String,
    work: Work,
    /// What is done to the job once it is ready for a signal: as Slurm's command and as ours.
    action: Option<[&'static str; 2]>,
}

enum Work {
    Script(String),
    /// A line of bash, with the flags for sbatch and for `hpc`.
    Program {
        line: String,
        flags: [&'static str; 2],
    },
}

/// Writes what a process is given, for comparison.
const REPORT: &str = r#"#!/bin/bash
grep -zv ^BASH_FUNC_ /proc/$PPID/environ | tr '\n\0' ' \n' >"$1.env"
read -r _ _ _ _ group _ </proc/$PPID/stat
echo "umask $(umask), leads its group: $((group == PPID)), $(grep -E 'SigIgn|SigBlk' /proc/self/status | xargs)" >"$1.process"
"#;

const HEADERS: [&str; 27] = [
    "-J plain",
    "-N 2",
    "-n 3",
    "-N 2 -n 5 -c 2 --mem-per-cpu=100",
    "--ntasks-per-node=2",
    "-N 2 --ntasks-per-node=2 -m cyclic",
    "-N 1-2 --ntasks-per-node=2",
    "-n 4 --ntasks-per-node=2 --mem=1G",
    "-w cpu1,cpu2",
    "-N 1 -n 4 --ntasks-per-socket=2 --ntasks-per-core=1",
    "-n 2 --hint=nomultithread",
    "-N 1 --threads-per-core=1 --sockets-per-node=2",
    "-n 4 -m plane=2 -N 2",
    "-p gpu --gres=gpu:a100:2",
    "-p gpu -N 1 -n 2 --gpus-per-task=a100:1",
    "-p gpu -w a100 -n 2 -c 2 --gpus-per-task=2",
    "-p gpu -w a100 --gpus=2 --cpus-per-gpu=2 --mem-per-gpu=1G",
    "-p gpu -w a100 -n 2 --gpus-per-node=2 --gpu-bind=single:1",
    "-p gpu -w a100 --gpus=2 --ntasks-per-gpu=2",
    "-p gpu --gres=gpu:a100:2 --ntasks-per-gpu=2",
    "-p gpu -N 1-2 --gpus-per-node=a100:2 --ntasks-per-gpu=2",
    "--export=PATH=/nowhere",
    "--export=NONE",
    "--export=OWN,A=1",
    "-D sub -o out-%x.txt -e %4t%s.err -i /dev/null",
    "-a 3 -o task-%a.txt --open-mode=append",
    "-t 5 --signal=USR1@60 --no-requeue --nice=3",
];

const SCRIPT_BODY: &str = r#"
report script
srun --export=ALL /bin/bash -c 'FOLDER/bin/report rank$SLURM_PROCID; true'
cmp "$0" "$SLURM_SUBMIT_DIR/job.sh" && basename "$0"
scontrol show job "$SLURM_JOB_ID" | grep -o 'Command=[^ ]*' | head -n 1 >scontrol.env
printf '[%s]' "$@"
echo error >&2
exit 3
"#;

fn cases(lab: &Lab) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |name: &str, work, action| cases.push(Case { name: name.to_owned(), work, action });
    // The lab's commands are on no login shell's PATH.
    let path = format!("PATH={}", lab.variable("PATH"));
    let body = SCRIPT_BODY.replace("FOLDER/", &lab.path("").display().to_string());
    let script = |first: &str, header: &str, body: &str| {
        Work::Script(format!("{first}\n#SBATCH {header}\n{path}\n{body}"))
    };
    for header in HEADERS {
        add(header, script("#!/bin/bash", header, &body), None);
    }
    for first in ["#!/bin/sh", "#!/bin/bash -e", "#!/usr/bin/env bash"] {
        add(first, script(first, "-n 2", &body), None);
    }
    let count = format!("/usr/bin/python3 {REPOSITORY}/tests/common/count_signals.py signals");
    let (cancel, usr1) = (["scancel", "hpc cancel"], ["scancel --batch -s USR1", "hpc signal USR1"]);
    add("a cancelled script", script("#!/bin/bash", "-J a", &format!("exec {count}")), Some(cancel));
    add("a signalled script", script("#!/bin/bash", "-J a", &format!("exec {count}")), Some(usr1));
    let ranks = script("#!/bin/bash", "-n 2", &format!("srun {count}; echo after"));
    add("a script's ranks", ranks, Some(["scancel -s TERM", "hpc signal TERM"]));
    let ranks = script("#!/bin/bash", "-n 2", &format!("trap 'echo trapped' USR1; srun {count}; echo after"));
    add("a trap and ranks", ranks, Some(["scancel --full -s USR1"; 2]));
    let ignores = "trap '' USR1; srun sh -c ': >signals.ready; sleep 3; : >signals'; echo $?";
    // Slurm sends such a warning to the batch shell alone.
    let warning = ["scancel --batch -s USR1"; 2];
    add("an ignored warning", script("#!/bin/bash", "-t 60 --signal=B:USR1", ignores), Some(warning));
    // The slurmrestd of 22.05 can only signal a whole job, as the manual says.
    if release() != "22.05" {
        add("an ignored signal", script("#!/bin/bash", "-t 60 --signal=B:USR1", ignores), Some(usr1));
    }
    let ranks = script("#!/bin/sh", "-n 2", &format!("srun {count}; echo after"));
    add("the ranks of sh", ranks, Some(["scancel -s USR1", "hpc signal USR1"]));

    let program = |line: &str, flags| Work::Program { line: line.to_owned(), flags };
    let report = format!("{}/report program", lab.path("bin").display());
    let gpus = [
        "-p gpu --gres=gpu:a100:1 -c 2 --mem=1G -t 5",
        "--queue gpu --card a100 --cpus 2 --mem 1G --time 5m",
    ];
    add("a program", program(&format!("{report}; echo out; echo error >&2"), ["", ""]), None);
    add("a GPU program", program(&format!("{report}; exit 200"), gpus), None);
    add("a killed program", program("kill -KILL $$", ["", ""]), None);
    add(
        "a program's group",
        program("sleep 60 & trap '' TERM; sleep 1; kill 0; wait $!; echo $?", ["", ""]),
        None,
    );
    add("a program's last words", program("exec > >(cat >copy); echo last; sleep 1", ["", ""]), None);
    add("a cancelled program", program(&format!("exec {count}"), ["", ""]), Some(cancel));
    add("a signalled program", program(&format!("exec {count}"), ["", ""]), Some(usr1));
    add("a program with no handler", program(": >signals0.ready; exec sleep 99", ["", ""]), Some(usr1));
    cases
}

impl Route {
    /// What comes before a command. Each folder is two below the lab's.
    fn prefix(self) -> String {
        if self == Self::Rest { BY_REST.replace("=rest.toml", "=../../rest.toml") } else { String::new() }
    }
}

/// Submits a case, and gives the job's id.
fn submit(lab: &Lab, folder: &str, work: &Work, route: Route) -> String {
    lab.write(&format!("{folder}/sub/.keep"), "");
    let line = match work {
        Work::Script(text) => {
            lab.write(&format!("{folder}/job.sh"), text);
            let command = if route == Route::Sbatch { "sbatch --parsable" } else { "hpc submit" };
            format!("{command} job.sh one 'two words' ''")
        }
        Work::Program { line, flags: [theirs, ours] } => {
            let quoted = hpc_sdk::backend::shell::quote(line);
            lab.write(&format!("{folder}/job.sh"), format!("{line}\ntrue\n"));
            match route {
                Route::Sbatch => {
                    let wrapped =
                        hpc_sdk::backend::shell::quote(&format!("exec bash -c {quoted}")).into_owned();
                    format!("sbatch --parsable -J job {theirs} <<<'#!/bin/bash\n'{wrapped}")
                }
                Route::Packed => format!("hpc submit --name job {ours} --each job.sh"),
                _ => format!("hpc submit --name job {ours} -- bash -c {quoted}"),
            }
        }
    };
    let ids = lab.out(&format!(
        "cd {folder}; umask 027; unset ${{!SLURMRESTD_@}}; OWN=mine {} {line}",
        route.prefix()
    ));
    ids.lines().next().unwrap().to_owned()
}

/// How a job ended and all that it left, by name, without its id, its folder and Slurm's own messages.
fn left_by(lab: &Lab, folder: &str, id: &str) -> BTreeMap<String, String> {
    let without_ids = |text: &str| {
        let text = text.replace(folder, "FOLDER").replace(id, "ID");
        let words = text.split_inclusive(|c: char| !c.is_ascii_digit());
        words
            .map(|word| {
                if word.starts_with("700") && word.len() >= 6 {
                    format!("ID{}", &word[6..])
                } else {
                    word.into()
                }
            })
            .collect::<String>()
    };
    // A shell shows the same for a signal and for an exit with 128 more, which the manual allows.
    let job = lab.json(&format!("hpc status --json {id}")).remove(0);
    let status = job["exit_code"].as_i64().or(job["signal"].as_i64().map(|signal| signal + 128));
    let mut left = BTreeMap::from([("outcome".to_owned(), format!("{} {status:?}", job["state"]))]);
    let neighbour = id.strip_suffix("_0").map_or("none".into(), |array| format!("*{array}_1.out"));
    for line in lab
        .out(&format!(
            "cd {folder}; find . -type f ! -name '{neighbour}' ! -name '*.ready' -printf '%m %p\n'"
        ))
        .lines()
    {
        let (mode, file) = line.split_once(' ').unwrap();
        let text = without_ids(&lab.read(&format!("{folder}/{file}")));
        if file.ends_with(".env") {
            for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
                left.insert(format!("{file} {name}"), value.to_owned());
            }
        } else {
            let is_slurms = |line: &&str| {
                line.starts_with("slurmstepd") || line.starts_with("srun: ") || line.starts_with("[20")
            };
            let lines: Vec<&str> = text.lines().filter(|line| !is_slurms(line)).collect();
            left.insert(without_ids(file), format!("{mode} {}", lines.join("\n")));
        }
    }
    left
}

/// The variables that the manual's list of differences names for a route. `*` ends the start of a name.
fn allowed_variables(route: Route) -> Vec<String> {
    let manual = std::fs::read_to_string(format!("{REPOSITORY}/docs/jobs.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("What differs")).unwrap();
    let mut scopes = vec!["| Every job |".to_owned()];
    if route == Route::Rest {
        scopes.extend(["| By REST |".to_owned(), format!("| By REST on {} |", release())]);
    }
    let applies = |row: &&str| scopes.iter().any(|scope| row.starts_with(scope));
    let quoted = section.lines().filter(applies).flat_map(|row| row.split('`').skip(1).step_by(2));
    quoted.map(|name| name.trim_end_matches('=').to_owned()).collect()
}

/// Values that no two runs share, under sbatch itself too.
fn is_particular_to_a_run(name: &str) -> bool {
    ["_TIME", "_PID", "_PORT", "_SLUID", "_IPADDR"].iter().any(|end| name.ends_with(end))
}

fn differences(
    route: Route,
    theirs: &BTreeMap<String, String>,
    ours: &BTreeMap<String, String>,
) -> Vec<String> {
    let allowed = allowed_variables(route);
    let is_allowed = |name: &str| {
        allowed
            .iter()
            .any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)))
    };
    let mut differences = Vec::new();
    for key in theirs.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
        let (expected, found) = (theirs.get(key), ours.get(key));
        if let Some((_, name)) = key.split_once(".env ") {
            // By REST, the login environment takes the place of the caller's, as the manual's list says.
            let is_the_jobs = (name.starts_with("SLURM_") && !name.starts_with("SLURM_LAB"))
                || name.ends_with("_VISIBLE_DEVICES")
                || ["A", "Command"].contains(&name);
            let is_like = is_particular_to_a_run(name) && expected.is_some() == found.is_some();
            if is_allowed(name) || is_like || (route == Route::Rest && !is_the_jobs) {
                continue;
            }
        }
        if expected != found {
            differences.push(format!("{key}: {expected:?} by sbatch, {found:?} by {route:?}"));
        }
    }
    differences
}

#[test]
#[ignore = "needs slurm-lab and python3"]
fn jobs_see_and_leave_the_same_as_under_sbatch() {
    let lab =
        Lab::up("--set FirstJobId=700001 --set SchedulerParameters=batch_sched_delay=0,sched_interval=1");
    lab.write("bin/report", REPORT);
    lab.out("chmod +x bin/report");
    let (cases, mut wrong) = (cases(&lab), Vec::new());
    let routes = |case: &Case| match case.work {
        Work::Script(_) => &[Route::Sbatch, Route::Commands, Route::Rest][..],
        Work::Program { .. } => &[Route::Sbatch, Route::Commands, Route::Rest, Route::Packed],
    };
    for (number, case) in cases.iter().enumerate() {
        // One after another, each job is given the same nodes and GPUs.
        let mut left = Vec::new();
        for route in routes(case) {
            let folder = format!("{route:?}/{number}");
            let id = submit(&lab, &folder, &case.work, *route);
            if let Some([theirs, ours]) = case.action {
                let tasks = if case.name.contains("ranks") { 2 } else { 1 };
                lab.until(&format!("test $(ls {folder}/*.ready | wc -l) = {tasks}"));
                let command = if *route == Route::Sbatch { theirs } else { ours };
                lab.out(&format!("cd {folder}; sleep 0.3; {} {command} {id}", route.prefix()));
            }
            lab.until(&format!("test -z \"$(squeue -h)\" # {} by {route:?}", case.name));
            left.push((*route, left_by(&lab, &folder, &id)));
        }
        for (route, ours) in &left[1..] {
            wrong.extend(
                differences(*route, &left[0].1, ours).iter().map(|line| format!("{}: {line}", case.name)),
            );
        }
        let has_reported = left[0].1.keys().any(|key| key.contains(".env ") || key.contains("signals"));
        assert!(has_reported || matches!(case.work, Work::Program { .. }), "{}: {:?}", case.name, left[0]);
    }
    assert!(wrong.is_empty(), "on Slurm {}:\n{}", release(), wrong.join("\n"));
}

/// Most sites use `proctrack/cgroup`, which the lab cannot. It ends a job by CONT and TERM to the batch shell and to
/// each step's tasks, and to nothing else.
#[test]
#[ignore = "needs slurm-lab and python3"]
fn a_job_that_is_ended_as_under_cgroups_gets_one_term_and_time_to_save() {
    let lab = Lab::up("--no-accounting --min-job-age 2 --set SchedulerParameters=batch_sched_delay=0");
    let count = format!("/usr/bin/python3 {REPOSITORY}/tests/common/count_signals.py signals");
    let jobs = [
        (format!("-- {count}"), 1),
        (format!("-- bash -c '{count} | cat; touch more'"), 1),
        ("one.sh".to_owned(), 1),
        (format!("--env PATH --tasks 2 --launcher srun -- {count}"), 2),
        ("--env PATH --tasks 2 ranks.sh".to_owned(), 2),
    ];
    for route in [Route::Commands, Route::Rest] {
        for (number, (job, tasks)) in jobs.iter().enumerate() {
            let folder = format!("{route:?}/{number}");
            lab.write(&format!("{folder}/one.sh"), format!("#!/bin/bash\n{count}\ntouch more\n"));
            lab.write(&format!("{folder}/ranks.sh"), format!("#!/bin/bash\nsrun {count}\ntouch more\n"));
            let run = |line: &str| lab.out(&format!("cd {folder}; {} {line}", route.prefix()));
            let id = run(&format!("hpc submit {job}"));
            lab.until(&format!("test $(ls {folder}/*.ready | wc -l) = {tasks}"));
            for signal in ["CONT", "TERM"] {
                run(&format!("scancel --batch --signal={signal} {id}"));
                if *tasks > 1 {
                    run(&format!("kill -s {signal} $(cat signals0.ready) $(cat signals1.ready)"));
                }
            }
            lab.until(&format!("test -z \"$(squeue -h)\" # {job} by {route:?}"));
            let seen: Vec<String> =
                (0..*tasks).map(|rank| lab.read(&format!("{folder}/signals{rank}"))).collect();
            assert_eq!(seen, vec!["15"; *tasks], "{job} by {route:?}");
            assert!(!lab.path(&format!("{folder}/more")).exists(), "{job} by {route:?}");
        }
    }
}
