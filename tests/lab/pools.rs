//! Tasks in a pool, by `hpc`.

use std::collections::BTreeSet;

use crate::{BY_REST, Lab, common::assert_has};

#[test]
#[ignore = "needs slurm-lab"]
fn no_task_is_lost_or_doubled_when_workers_and_clients_are_killed() {
    let lab = Lab::up("--quick-requeue");
    let task = "echo $HPC_JOB_ID $HPC_ATTEMPT >>started; until [ -e go ]; do sleep 0.1; done";
    lab.write("tasks", (0..200).map(|number| format!("{task} # {number}\n")).collect::<String>());
    let submit = "hpc submit --label storm --key storm --each tasks --workers 2 --tasks-per-worker 2 --gpus 1 --card a100";
    lab.run(&format!("timeout -s KILL 0.05 {submit}"));
    let ids = lab.out(submit);
    lab.until("test $(wc -l <started) = 4");

    lab.out("scancel --full --signal=KILL --name pool-worker");
    lab.run("timeout -s KILL 2 hpc wait --label storm");
    assert_eq!(lab.out(submit), ids);
    lab.out("touch go; timeout 200 hpc wait --label storm");

    let started = lab.read("started");
    let attempts: BTreeSet<&str> = started.lines().collect();
    assert_eq!((started.lines().count(), attempts.len()), (204, 204));
    for record in lab.json("hpc status --json --label storm") {
        assert!(attempts.contains(&*format!("{} {}", record["id"].as_str().unwrap(), record["attempt"])));
    }
    lab.until("test -z \"$(squeue -h)\"");
}

#[test]
#[ignore = "needs slurm-lab"]
fn each_task_of_a_worker_has_its_own_card() {
    let lab = Lab::up("--no-accounting");
    for (way, cards) in [("", "cli"), (BY_REST, "rest")] {
        let task = format!(
            "echo $CUDA_VISIBLE_DEVICES >>{cards}; until [ $(wc -l <{cards}) = 4 ]; do sleep 0.1; done\n"
        );
        lab.write("tasks", task.repeat(4));
        let flags = "--workers 1 --tasks-per-worker 4 --gpus 1 --card a100";
        lab.out(&format!("{way} hpc submit --each tasks {flags} | {way} xargs hpc wait"));
        assert_eq!(lab.out(&format!("sort {cards} | xargs")), "0 1 2 3");
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn tasks_fail_with_the_cause_if_no_worker_can_start() {
    let lab = Lab::up("--no-accounting");
    let id = lab.out("hpc submit --workers 1 --module missing -- true");
    assert_eq!(lab.run(&format!("timeout 100 hpc wait {id}")).code, 1);
    assert_has(&lab.out(&format!("hpc why {id}")), &["cannot load the module missing"]);
    assert_eq!(lab.out(&format!("hpc logs {id}")), "");
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_task_that_outlasts_a_workers_whole_time_runs_once() {
    let lab = Lab::up("--no-accounting --quick-requeue");
    lab.out("scontrol create PartitionName=short Nodes=cpu1 MaxTime=1");
    let id = lab.out("hpc submit --workers 1 --queue short -- sleep 600");
    let ended = &lab.json(&format!("hpc wait --json {id} || true"))[0];
    assert_eq!((&ended["state"], &ended["attempt"]), (&"timeout".into(), &0.into()));
}

#[test]
#[ignore = "needs slurm-lab"]
fn tasks_get_the_shell_options_that_their_user_exports() {
    let lab = Lab::up("--no-accounting");
    lab.write("line", "echo old >file; echo new >file; false | true; echo $? >>file");
    lab.out("env SHELLOPTS=pipefail hpc submit --each line --workers 1 | xargs hpc wait");
    assert_eq!(lab.out("cat file"), "new\n1");
}

#[test]
#[ignore = "needs slurm-lab"]
fn only_waiting_replaces_a_cancelled_worker() {
    let lab = Lab::up("");
    let id = lab.out("echo 'touch started; [ -e go ] || sleep 300' | hpc submit --each - --workers 1");
    lab.until("test -e started");
    lab.until("scancel --me; [ -z \"$(squeue -h)\" ]");
    lab.until(&format!("hpc why {id} | grep -q 'no worker is left'"));
    lab.out(&format!("hpc status; hpc show {id}; hpc logs {id}; hpc usage"));
    assert_eq!(lab.out("squeue -h"), "");
    lab.out(&format!("touch go; timeout 100 hpc wait {id}"));
}
