use crate::common::{Place, assert_has};

#[test]
fn run_shows_the_output_and_passes_on_the_code() {
    let place = Place::bare();
    let ran = place.run("hpc run --env A='b c' -- bash -c 'echo $A; echo oops >&2; exit 3'");
    assert_eq!((ran.code, ran.out.as_str()), (3, "b c\n"));
    assert_has(&ran.err, &["oops", "failed (exit code 3)"]);
    assert_eq!(place.json("hpc --json run -- echo hi")[0]["state"], "completed");
    assert_eq!(place.out("ls"), "bin");
    let piped = place.run("hpc run -- seq 200000 | head -n 1");
    assert_eq!((piped.code, piped.out.as_str(), piped.err.as_str()), (0, "1\n", ""));
}

#[test]
fn ctrl_c_cancels_the_job() {
    let place = Place::bare();
    let mut hpc = place.command("exec hpc run -- bash -c 'trap \"touch told; exit\" TERM; touch started; sleep 60 & wait' 2>/dev/null").spawn().unwrap();
    place.until("test -e started");
    place.out(&format!("kill -INT {}", hpc.id()));
    assert_eq!((hpc.wait().unwrap().code(), place.path("told").exists()), (Some(130), true));
}

#[test]
fn refusals_name_the_way_out() {
    let place = Place::bare();
    let cases = [
        ("hpc submit -- true", 1, "hpc run"),
        ("hpc wait --label typo", 1, "no job has the label"),
        ("hpc run --stdout /dev/null/log -- true", 1, "/dev/null"),
        ("hpc run --time 1s -- sleep 9", 143, "time limit"),
        ("hpc run --gpus 1 -- true", 1, "no GPUs"),
        ("hpc run --nodes 2 --tasks 1 -- true", 2, "a task runs on one node"),
        ("hpc run --time 90 -- true", 2, "90m"),
        ("hpc submit --array 0-999999999 -- true", 2, "4000000"),
        ("hpc --profile none.toml status", 1, "none.toml"),
        ("truncate -s 1G big.sh; hpc convert --to lsf big.sh", 2, "16M"),
    ];
    for (line, code, words) in cases {
        let ran = place.run(line);
        assert!(ran.code == code && ran.err.contains(words) && ran.out.is_empty(), "{line}: {ran:?}");
    }
}

#[test]
fn a_scheduler_that_is_found_and_fails_is_never_replaced() {
    let place = Place::bare();
    place.out("for name in sbatch scontrol; do printf '#!/bin/sh\\necho Munge encode failed >&2; exit 1' >bin/$name; chmod +x bin/$name; done");
    let ran = place.run("HPC_SCHEDULER= hpc run -- touch ran");
    assert!(ran.code == 1 && ran.err.contains("Munge") && !place.path("ran").exists(), "{ran:?}");
}

#[test]
fn devices_come_from_a_tree() {
    let place = Place::bare();
    for node in 1..=2 {
        let properties =
            format!("simd_count 416\nsimd_per_cu 4\ndevice_id 29711\nlocation_id {}\n", node << 8);
        place.write(&format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"), properties);
    }
    let all = place.json("hpc devices --sysfs-root . --json");
    assert_eq!((all.len(), &all[0]["vendor"], all[0]["memory_total"].is_null()), (2, &"amd".into(), true));
    let visible =
        place.out("env -u CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES=1 hpc devices --sysfs-root . --visible");
    assert!(visible.lines().count() == 2 && visible.contains("0000:02:00.0"), "{visible}");
}

#[test]
fn the_examples_run_with_no_cluster() {
    let place = Place::bare().with_examples(&[
        "quickstart",
        "sweep",
        "dependencies",
        "gpu_info",
        "workflow_engine",
        "no_gpu",
    ]);
    assert_has(&place.out("quickstart"), &["pretend", "with GPU 0", "is completed"]);
    assert_has(&place.out("sweep"), &["_3 completed: trained at 0.003"]);
    assert_eq!(place.out("dependencies"), "evaluate: completed, alert: cancelled");
    assert_eq!(place.out("gpu_info"), "0 GPUs are visible");
    assert_has(&place.out("workflow_engine"), &["[6/6] reduce: completed", "best score: 28"]);
    assert_has(&place.out("no_gpu 1"), &["cause: Some(NoneConfigured)"]);
    assert_eq!(place.out("ls"), "bin");
}

#[test]
fn a_job_ends_with_its_process_however_that_dies() {
    for signal in ["HUP", "KILL"] {
        let place = Place::bare();
        let job = "(setsid sleep 100 & echo $! >apart); echo $$ >program; exec sleep 100";
        let mut hpc = place
            .command(&format!("exec env --default-signal=HUP hpc run -- sh -c '{job}'"))
            .spawn()
            .unwrap();
        place.until("test -s program");
        place.out(&format!("kill -{signal} {}", hpc.id()));
        hpc.wait().unwrap();
        for file in ["program", "apart"] {
            place.out(&format!("timeout 60 sh -c 'while grep -qs \"^State:.[RS]\" /proc/$(cat {file})/status; do sleep 0.1; done'"));
        }
    }
}

#[test]
fn a_job_ignores_no_signal_that_its_caller_does() {
    let ignored = Place::bare().out("trap '' HUP INT QUIT; hpc run -- grep SigIgn /proc/self/status");
    // The C library keeps two higher ones for itself.
    assert!(ignored.ends_with("0000000"), "{ignored}");
}

#[test]
fn a_log_that_is_the_commands_own_output_is_shown_once() {
    let place = Place::bare();
    for log in ["/dev/stdout", "out"] {
        place.out(&format!("ulimit -f 1000; hpc run --stdout {log} -- echo hello >out"));
        assert_eq!(place.read("out"), "hello\n");
    }
}

#[test]
fn the_callers_shell_options_change_no_outcome_and_show_no_value() {
    let place = Place::bare();
    place.write("rc", "set -euxC");
    let line = "env KEY=swordfish SHELLOPTS=errexit:nounset:xtrace BASH_ENV=$PWD/rc hpc run --env KEY -- sh -c 'exit 3'";
    let ran = place.run(line);
    assert!(ran.code == 3 && !ran.err.contains("swordfish"), "{ran:?}");
}
