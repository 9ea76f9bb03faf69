//! The `hpc` command in place of sbatch, squeue, sacct and seff.

use serde_json::json;

use crate::{BY_REST, Lab, common::assert_has, sites::AS_USER};

#[test]
#[ignore = "needs slurm-lab"]
fn options_of_sbatch_give_the_job_that_sbatch_does() {
    let lab = Lab::up("");
    lab.write("job.sh", "#!/bin/bash\n#SBATCH --time=5 --mem=10 -o %x.log\ntrue\n");
    let first = lab.out("sbatch --parsable -H job.sh");
    let options = format!(
        "-H -p gpu -t 30 -J fit --gres=gpu:a100:2 -c2 --mem 200 --dependency=afterany:{first} --nice=5"
    );
    for rest in ["job.sh --time 1", "--wrap 'echo a'", "<job.sh"] {
        let fields = |submit: &str| {
            let id = lab.out(&format!("{submit} {options} {rest}"));
            lab.out(&format!("squeue -hj {id} -O Name,Partition,TimeLimit,tres-per-node:30,cpus-per-task,MinMemory,Dependency:40,Nice,Reason"))
        };
        let expected = fields("sbatch --parsable");
        for way in ["", BY_REST] {
            assert_eq!(fields(&format!("{way} hpc submit")), expected, "{way} {rest}");
        }
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_sweep_is_followed_explained_retried_and_added_up() {
    for options in ["--min-job-age 2", "--min-job-age 2 --no-accounting"] {
        let lab = Lab::up(options).with_cards_in_use("25, 1\n25, 1\n25, 1\n25, 1\n");
        // The first line ends only once the others' output has been followed.
        let lines = [
            "until grep -q broken followed; do sleep 0.2; done; sleep 3; echo first",
            "sleep 3; [ -e mended ] || { echo broken; exit 3; }",
        ];
        lab.write("lines", lines.join("\n"));
        let submit = "hpc submit --each lines --name fit --card a100 --key fit";
        let array = lab.out(submit).split('_').next().unwrap().to_owned();
        lab.out("timeout 100 hpc logs -f >followed");
        assert_eq!(lab.read("followed"), format!("{array}_1: broken\n{array}_0: first\n"));

        lab.until("[ -z \"$(squeue -h -t all)\" ]");
        lab.until("hpc status | grep -q '1 failed'");
        assert_has(&lab.out("hpc why --name fit"), &[&format!("1 failed: {array}_1"), "| broken"]);
        lab.out(&format!("touch mended; {submit} --retry-failed; timeout 100 hpc wait --name fit"));

        let total = &lab.json("hpc usage --json")[0];
        assert_eq!([&total["name"], &total["jobs"]], [&json!("fit"), &json!(3)], "{options}");
        let [held, idle] = ["gpu_seconds", "idle_gpu_seconds"].map(|field| total[field].as_f64().unwrap());
        assert!(held >= 9.0 && (idle - 0.75 * held).abs() <= 1.5, "{total}");
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn other_users_waiting_jobs_count_as_demand() {
    let lab = Lab::up("");
    lab.out(
        "sbatch -p gpu --gres=gpu:a100:4 --wrap 'sleep 300'; sbatch -H -p gpu --gres=gpu:a100:1 --wrap true",
    );
    lab.until("squeue -h -t running | grep -q .");
    lab.out(&format!("{AS_USER} sbatch -p gpu --gres=gpu:a100:2 --array=1-3 --wrap true"));
    for way in ["", BY_REST] {
        let gpus = lab.json(&format!("{way} hpc gpus --json"));
        let a100 = gpus.iter().find(|gpus| gpus["card"] == "a100").unwrap();
        assert_eq!([&a100["free"], &a100["waiting"]], [&json!(0), &json!(6)], "{way}");
        assert_eq!(lab.json(&format!("{way} hpc queues --json"))[1]["waiting_gpus"], 6);
    }
    // A range and --all take the caller's own jobs, although root could cancel any.
    lab.out("hpc cancel 1-9; hpc cancel --all");
    assert_eq!(lab.out("sacct -nXa -s CA -S now-1hour -E now -o user | sort -u | xargs"), "root");
}

#[test]
#[ignore = "needs slurm-lab"]
fn by_rest_a_long_queue_leaves_the_demand_unknown() {
    let lab = Lab::up("--no-accounting");
    lab.out("seq 2001 | xargs -P4 -I{} sbatch -Q -H --export=NIL --wrap true");
    let ran = lab.run(&format!("{BY_REST} hpc gpus --json"));
    assert_has(&ran.out, &[r#""waiting":null"#]);
    assert_has(&ran.err, &["2001 jobs"]);
}

#[test]
#[ignore = "needs slurm-lab"]
fn input_is_passed_on_and_each_end_is_printed_as_it_comes() {
    let lab = Lab::up("");
    for way in ["", BY_REST] {
        let ran = lab.run(&format!("{{ echo a; sleep 5; echo b; }} | {way} hpc run -- cat"));
        assert_eq!(ran.out, "a\nb\n");
        assert_has(&ran.err, &["hpc: job ", " is pending"]);
    }
    let slow = lab.out("hpc submit -- sh -c 'until [ -s ends ]; do sleep 0.2; done'");
    let quick = lab.out("hpc submit -- true");
    lab.out(&format!("timeout 100 hpc wait --json {slow} {quick} >ends"));
    assert_eq!(Vec::from_iter(lab.json("cat ends").iter().map(|end| end["id"].clone())), [quick, slow]);
}

#[test]
#[ignore = "needs slurm-lab"]
fn old_jobs_are_read_while_only_accounting_is_up() {
    let lab = Lab::up("");
    let id = lab.out("hpc submit --stdout old.log -- sh -c 'echo oops; exit 3'");
    let running = lab.out("hpc submit -- sleep 300");
    lab.until(&format!(
        "sacct -nXj {id} -o state | grep -q FAILED && sacct -nXj {running} -o state | grep -q RUNNING"
    ));
    lab.daemon("stop", "slurmctld");

    let listed = lab.run("hpc status --since 1h");
    assert_has(&listed.out, &["failed", "unknown"]);
    assert_has(&listed.err, &["waiting for the scheduler", "from accounting alone"]);
    assert_has(&lab.out(&format!("hpc why {id}")), &["code 3", "| oops", "ran: sh -c"]);

    lab.daemon("start", "slurmctld");
    assert_eq!(lab.json(&format!("hpc status --json {running}"))[0]["state"], "running");
}
