//! Jobs with a number of attempts, while no client runs.

use serde_json::Value;

use crate::{BY_REST, Lab};

impl Lab {
    fn attempt_states(&self, way: &str, id: &str) -> Vec<Value> {
        let shown = &self.json(&format!("{way} hpc show --json {id}"))[0];
        shown["attempts"].as_array().unwrap().iter().map(|attempt| attempt["state"].clone()).collect()
    }
}

/// Counts to 3, a step for each attempt, and saves on USR1.
const TRAIN: &str = r#"
    step=$(cat "$1" 2>/dev/null || echo 0)
    echo "attempt $HPC_ATTEMPT from $step"
    ((step < 2)) || exit 0
    trap 'sleep 1; echo $((step + 1)) >"$1"; echo saved; exit 0' USR1
    while :; do sleep 1; done
"#;

#[test]
#[ignore = "needs slurm-lab"]
fn a_pipeline_outlives_its_time_limit_twice() {
    let lab = Lab::up("--no-accounting --min-job-age 2 --quick-requeue");
    lab.write("train", TRAIN);
    lab.write("job.sh", "#!/bin/bash\n#SBATCH -t 1 --signal=B:USR1@50\nbash train $1 | cat\n");
    let jobs = [
        ("", "job.sh -- state-1"),
        (BY_REST, "--time 1m --warn USR1@50s -- bash -c 'bash train state-2 | cat'"),
    ]
    .map(|(way, job)| (way, lab.out(&format!("{way} hpc submit --attempts 5 {job}"))));
    let short = lab.out("hpc submit --attempts 2 job.sh -- state-3");
    lab.until("test -e state-1 -a -e state-2");
    lab.until("test -z \"$(squeue -h -t all)\"");

    for (way, id) in jobs {
        let log = lab.out(&format!("{way} hpc logs {id} | grep -v CANCELLED"));
        assert_eq!(log, "attempt 0 from 0\nsaved\nattempt 1 from 1\nsaved\nattempt 2 from 2");
        assert_eq!(lab.attempt_states(way, &id), ["timeout", "timeout", "completed"]);
        // By now a client has noted the end, and the receipts are gone.
        assert_eq!(lab.attempt_states(way, &id).len(), 3);
    }
    assert_eq!(lab.attempt_states("", &short), ["timeout", "timeout"]);
    assert_eq!(lab.out("find .local/state/hpc/runs -type f | wc -l"), "0");
}

#[test]
#[ignore = "needs slurm-lab"]
fn any_command_resumes_after_a_time_limit_preemption_or_a_node_failure() {
    let lab = Lab::up("--quick-requeue --set PreemptType=preempt/partition_prio --set PreemptMode=CANCEL");
    lab.out(
        "scontrol create PartitionName=low Nodes=cpu2 PriorityTier=1 PreemptMode=CANCEL
         scontrol create PartitionName=grace Nodes=mps PriorityTier=1 PreemptMode=CANCEL GraceTime=20
         scontrol create PartitionName=high Nodes=cpu2,mps PriorityTier=5 PreemptMode=off",
    );
    lab.write("work", "touch $HPC_JOB_ID.$HPC_ATTEMPT; ((HPC_ATTEMPT == 1)) || { sleep 600 & wait; }");
    let submit =
        |flags: &str, first: &str| lab.out(&format!("hpc submit {flags} -- bash -c '{first}; . work'"));
    let jobs = [
        (submit("--attempts 3 --time 1m", ":"), "timeout"),
        (submit("--attempts 3 --time 1m", "trap \"\" TERM"), "timeout"),
        (submit("--attempts 3 --queue low", ":"), "preempted"),
        (submit("--attempts 3 --queue low", "trap \"\" TERM"), "preempted"),
        (submit("--attempts 3 --queue grace", "trap \"sleep 2; exit 0\" TERM"), "preempted"),
        (submit("--attempts 3 --card a100", ":"), "node_failure"),
    ];
    let cancelled =
        lab.out("hpc submit --attempts 3 --time 1m -- bash -c 'touch $HPC_JOB_ID.$HPC_ATTEMPT; sleep 600'");
    for (id, _) in &jobs {
        lab.until(&format!("test -e {id}.0"));
    }
    lab.out(
        "sbatch -p high -N 2 --exclusive --wrap true && scontrol update NodeName=a100 State=down Reason=test",
    );
    lab.until("! scontrol show job | grep -q COMPLETING");
    // On 22.05 the node comes back by itself.
    lab.until("scontrol update NodeName=a100 State=resume || sinfo -hN -n a100 -o %T | grep -qv down");

    lab.until(&format!("test -e {cancelled}.1"));
    lab.out(&format!("scancel {cancelled}"));
    lab.until("test -z \"$(squeue -h)\"");
    assert_eq!(lab.attempt_states("", &cancelled), ["timeout", "cancelled"]);
    for (id, first) in jobs {
        assert_eq!(lab.attempt_states("", &id), [first, "completed"], "job {id}");
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn ranks_are_left_to_save_and_an_unfinished_job_starts_no_dependent() {
    let lab = Lab::up("--quick-requeue");
    lab.write("bare.toml", "receipts = false");
    lab.write("save", "trap 'sleep $((RANK * 8)); echo saved $RANK; exit 99' USR1; touch ready-$RANK; while :; do sleep 1 & wait; done");
    let flags = "--attempts 1 --time 1h --warn USR1@1m --distributed --nodes 2";
    let id = lab.out(&format!("hpc --profile bare.toml submit {flags} -- bash save"));
    let next = lab.out(&format!("hpc submit --after {id} -- true"));
    lab.until("test -e ready-0 -a -e ready-1");
    lab.out(&format!("hpc signal USR1 {id}"));
    let ended = lab.json(&format!("hpc --profile bare.toml wait --json {id} {next} || true"));
    assert_eq!([&ended[0]["state"], &ended[1]["state"]], ["timeout", "cancelled"]);
    assert_eq!(lab.out(&format!("hpc logs {id} | grep saved")), "saved 0\nsaved 1");
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_rank_that_fails_after_a_request_to_save_still_ends_the_job() {
    let lab = Lab::up("--no-accounting");
    lab.write("rank", "trap '((RANK == 0)) || exit 9' USR1; touch $RANK.ready; while :; do sleep 1; done");
    let id = lab.out("hpc submit --distributed --tasks 2 --time 4h --attempts 2 --warn USR1@1s -- bash rank");
    lab.until("test -e 0.ready -a -e 1.ready");
    assert_eq!(lab.run(&format!("hpc signal USR1 {id}; timeout 200 hpc wait {id}")).code, 9);
    assert_eq!(lab.attempt_states("", &id), ["failed"]);
}
