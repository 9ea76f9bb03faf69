//! `hpc run` and `hpc submit`: whose words are whose, piped input, and output that closes.

use crate::common::{Place, assert_has};

fn with_script() -> Place {
    let place = Place::bare();
    place.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH --array=7 --output=/dev/stdout\necho $SLURM_ARRAY_TASK_ID \"$@\"\n",
    );
    place.out("chmod +x job.sh");
    place
}

#[test]
fn a_file_with_directives_is_a_script_however_it_is_named() {
    let place = with_script();
    for words in ["job.sh", "./job.sh", "-- ./job.sh", "--script job.sh", "<job.sh", "- <job.sh"] {
        assert_eq!(place.out(&format!("hpc run {words}")), "7", "{words}");
    }
    assert_has(&place.out("hpc submit --dry-run -- ./job.sh"), &["export SLURM_ARRAY_TASK_ID"]);
    assert_has(&place.run("hpc run sh job.sh").err, &["sh ignores the directives in job.sh"]);
}

#[test]
fn words_after_a_script_are_its_own() {
    let place = with_script();
    let ran = place.run("hpc run job.sh --name x -t 5");
    assert_eq!(ran.out, "7 --name x -t 5\n");
    assert_has(&ran.err, &["--name comes after job.sh"]);
    let ran = place.run("hpc run job.sh a -- --name -- b");
    assert_eq!((&*ran.out, &*ran.err), ("7 a --name -- b\n", ""));
    assert_has(&place.out("hpc submit --dry-run job.sh --name x"), &["hpc_command=(--name x"]);
}

#[test]
fn options_of_sbatch_work_on_any_scheduler() {
    let place = Place::lsf("LSB_GPU_NEW_SYNTAX=extend");
    let sent = place.out("hpc submit --dry-run -J fit -t 30 --gres=gpu:2 -H --wrap 'echo a b'");
    assert_has(
        sent.lines().find(|line| line.starts_with("bsub")).unwrap(),
        &["-J fit", "-W 0:30", "num=2/host", "-H"],
    );
    assert_eq!(Place::bare().out("hpc run -t 1 --export=ALL,A=b --wrap 'echo $A'"), "b");
}

#[test]
fn piped_input_reaches_the_program() {
    let place = Place::bare();
    place.out("head -c 20000000 /dev/urandom >data");
    assert_eq!(place.out("cat data | hpc run -- cksum"), place.out("cksum <data"));
    assert_eq!(place.out("hpc run -- cksum <data"), place.out("cksum <data"));
    // The second line is written only once the job has read the first.
    let talk = "{ echo one; until [ -e read ]; do sleep 0.1; done; echo two; }";
    assert_eq!(place.out(&format!("{talk} | timeout 100 hpc run -- sh -c 'read a; touch read; cat'")), "two");
    assert_eq!(place.out("mkfifo idle; timeout 100 hpc run -- echo done <>idle"), "done");
    assert_eq!(place.out("ls -A | xargs"), "bin data idle read");
}

#[test]
fn endless_input_stops_only_a_job_that_reads_past_the_limit() {
    let place = Place::bare();
    let waits = "until grep -q 'over the limit' said; do sleep 0.1; done; head -n 1";
    assert_eq!(place.out(&format!("timeout 200 hpc run -- sh -c \"{waits}\" < <(yes) 2>said")), "y");
    let ran = place.run("timeout 200 hpc run -- wc -c < <(yes)");
    assert_eq!((ran.code, &*ran.out), (143, ""));
    assert_has(&ran.err, &["has read to the limit"]);
}

#[test]
fn a_job_whose_output_is_no_longer_read_is_cancelled() {
    let place = Place::bare();
    let ran = place.run("timeout 100 hpc run -- sh -c 'while sleep 0.1; do echo y; done' | head -n 1");
    assert_eq!((ran.code, &*ran.out, &*place.out("ls -A")), (141, "y\n", "bin"));
}

#[test]
fn a_hangup_cancels_the_job_except_under_nohup() {
    for (start, code) in [("env --default-signal=HUP", 129), ("nohup", 0)] {
        let place = Place::bare();
        let job = "touch started; until [ -e go ]; do sleep 0.1; done";
        let mut hpc =
            place.command(&format!("exec {start} hpc run -- sh -c '{job}' &>/dev/null")).spawn().unwrap();
        place.until("test -e started");
        place.out(&format!("kill -HUP {}", hpc.id()));
        if code == 0 {
            place.out("sleep 1; touch go");
        }
        assert_eq!(hpc.wait().unwrap().code(), Some(code));
    }
}

#[test]
fn messages_name_flags() {
    let place = Place::bare();
    for (flags, words) in [
        ("--nodes 2 --tasks 1", "--tasks: "),
        ("--launcher-option=-l", "set --launcher or --distributed"),
        ("--workdir /no/such", "give a --workdir"),
        ("--attempts 2 --no-requeue", "--no-requeue is given"),
    ] {
        assert_has(&place.run(&format!("hpc run {flags} -- true")).err, &[words]);
    }
}
