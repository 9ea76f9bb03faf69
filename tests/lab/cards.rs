//! Nodes whose cards are not what Slurm lists, as a stand-in for nvidia-smi tells it.

use crate::{Lab, common::assert_has};

impl Lab {
    /// Every node answers with four of this card, or with whatever else the text is.
    fn nodes_have(&mut self, card: &str) {
        let script = format!("#!/bin/sh\nfor i in 0 1 2 3; do echo \"$i, GPU-$i, {card}\"; done\n");
        self.put_on_path("nvidia-smi", &script);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_mislabelled_node_starts_no_program_and_is_avoided() {
    let mut lab = Lab::up("--no-accounting");
    lab.nodes_have("garbled");
    lab.out("hpc run --card a100 -- true");

    lab.nodes_have("NVIDIA A100-SXM4-80GB, 81920, Disabled");
    let id = lab.out("hpc submit --card a100 -- true");
    let ended = lab.json(&format!("hpc wait --json {id}"));
    assert_eq!(ended[0]["seen_gpus"][0]["name"], "NVIDIA A100-SXM4-80GB");

    lab.nodes_have("Tesla T4, 15360, [N/A]");
    let id = lab.out("hpc submit --gpu-memory 70G -- touch ran");
    lab.until("[ -z \"$(squeue -h)\" ]");
    assert_has(&lab.run("hpc submit --card a100 -- touch ran").err, &["a100 (a job found Tesla T4)"]);
    let why = &lab.json(&format!("hpc why --json {id}"))[0];
    assert_eq!([&why["cause"], &why["start_failure"]], ["wrong_gpu", "gpu"]);
    assert_has(why["reason"].as_str().unwrap(), &["on a100", "Tesla T4 with 15360 MiB"]);
    assert!(!lab.path("ran").exists());
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_probe_finds_a_size_that_is_not_published() {
    let mut lab = Lab::up("--no-accounting");
    lab.nodes_have("Tesla V100-SXM2-32GB, 32768, [N/A]");
    lab.out("scontrol update NodeName=mixed ActiveFeatures=nvidia AvailableFeatures=nvidia");
    let ask = "hpc run --card v100 --gpu-memory 32G -- true";
    assert_has(&lab.run(ask).err, &["hpc gpus --probe"]);
    assert_has(&lab.out("hpc gpus"), &["16G+ guessed", "80G published"]);

    lab.out("scontrol update NodeName=mixed State=drain Reason=test");
    assert_eq!(lab.run("timeout --preserve-status -s INT 5 hpc gpus --probe").code, 130);
    assert_eq!(lab.out("squeue -h; squeue -h -t cancelled -o %j"), "hpc-probe");
    lab.out("scontrol update NodeName=mixed State=resume");

    assert_has(&lab.out("hpc gpus --probe"), &["32G measured"]);
    lab.out(ask);
    assert_has(&lab.out("hpc profile"), &["memory = \"32G\"  # measured"]);

    lab.out("scontrol update NodeName=mixed AvailableFeatures=nvidia,rebuilt");
    assert_eq!(lab.run(ask).code, 1);
}
