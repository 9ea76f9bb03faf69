//! The examples, and the manual's commands.

use crate::{
    BY_REST, Lab,
    common::{Place, REPOSITORY, assert_has},
};

#[test]
#[ignore = "needs slurm-lab"]
fn the_examples_run() {
    let lab = Lab::up_in(
        Place::bare().with_examples(&["quickstart", "sweep", "dependencies", "multi_node", "rest"]),
        "--no-accounting",
    );
    assert_has(&lab.out("HPC_SCHEDULER= quickstart"), &["sbatch is on PATH", "with GPU 0", "is completed"]);
    assert_has(&lab.out("sweep"), &["_3 completed: trained at 0.003"]);
    assert_eq!(lab.out("dependencies"), "evaluate: completed, alert: cancelled");
    assert_has(&lab.out("multi_node"), &["completed", "rank 0 on node 0", "rank 3 on node 1"]);
    assert_has(&lab.out("SLURM_JWT=$(<token) rest"), &["POST /slurm/", "completed on"]);
}

#[test]
#[ignore = "needs slurm-lab"]
fn one_task_on_two_nodes_has_three_ways_out() {
    let lab = Lab::up_in(Place::bare().with_examples(&["one_task_two_nodes"]), "--no-accounting");
    let layouts = [
        "threads: completed on 1 nodes, 1 lines",
        "tasks: completed on 2 nodes, 64 lines",
        "nested: completed on 1",
        "inner: completed on 2 nodes, 64 lines",
    ];
    let output = lab.out("one_task_two_nodes gpu");
    assert_has(&output, &layouts);
    assert!(output.starts_with("cannot submit") && output.contains("a task runs on one node"));
}

#[test]
#[ignore = "needs slurm-lab"]
fn the_engine_resumes_after_a_crash_and_cancels_on_ctrl_c() {
    let lab = Lab::up_in(Place::bare().with_examples(&["workflow_engine"]), "");
    let step = |name: &str, needs: &[&str], gpus: u32| {
        let wait = if gpus > 0 { "until [ -e go ]; do sleep 0.2; done" } else { "" };
        serde_json::json!({"name": name, "command": format!("echo {name} >>runs; {wait}"), "needs": needs, "gpus": gpus, "memory_mib": 100})
    };
    lab.write(
        "graph.json",
        serde_json::json!([
            step("a", &[], 0),
            step("b", &["a"], 1),
            step("c", &["a"], 1),
            step("d", &["b", "c"], 0)
        ])
        .to_string(),
    );
    for (folder, way, signal, runs) in [
        ("cli", "", "KILL", "a b c d"),
        ("rest", BY_REST, "KILL", "a b c d"),
        ("stopped", "", "INT", "a b b c c d"),
    ] {
        let line = format!("{way} exec workflow_engine {folder} graph.json >/dev/null");
        let mut engine = lab.command(&line).spawn().unwrap();
        lab.until(&format!("test $(wc -l <{folder}/runs) = 3"));
        lab.out(&format!("kill -{signal} {}", engine.id()));
        engine.wait().unwrap();
        if signal == "INT" {
            lab.until("test -z \"$(squeue -h)\"");
        }
        lab.write(&format!("{folder}/go"), "");
        lab.out(&line);
        assert_eq!(lab.out(&format!("sort {folder}/runs | xargs")), runs);
    }
}

/// Every `sh` block of the manual runs, one page after another. `console` blocks need things that the lab lacks.
#[test]
#[ignore = "needs slurm-lab"]
fn the_manuals_commands_run() {
    let lab = Lab::up("");
    for page in std::fs::read_dir(format!("{REPOSITORY}/docs")).unwrap() {
        let text = std::fs::read_to_string(page.unwrap().path()).unwrap();
        for block in text.split("```sh\n").skip(1) {
            lab.out(&format!("set -e\n{}", block.split_once("```").unwrap().0));
        }
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn the_readmes_tour_has_real_output() {
    let lab = Lab::up("");
    let steps: Vec<&str> = include_str!("../../README.md").split("\n$ ").skip(1).collect();
    assert!(steps.len() >= 4);
    for step in steps {
        let step = step.split("\n```").next().unwrap();
        let (command, output) = step.split_once('\n').unwrap_or((step, ""));
        assert_eq!(lab.out(command), output);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_key_is_the_same_by_commands_and_by_rest() {
    let lab = Lab::up("--no-accounting");
    assert_eq!(
        lab.out("hpc submit --key k -- true"),
        lab.out(&format!("{BY_REST} hpc submit --key k -- true"))
    );
}
