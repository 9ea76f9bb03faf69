//! What jobs have used, as a stand-in for nvidia-smi tells it.

use serde_json::{Value, json};

use crate::{BY_REST, Lab, common::assert_has, root_file_system};

const MIB: u64 = 1 << 20;

impl Lab {
    /// Each node has four cards, whose utilisation and used memory are the lines of the file `use`.
    pub(crate) fn with_cards_in_use(mut self, lines: &str) -> Self {
        self.write("use", lines);
        let rows = format!(
            "awk '{{ print NR - 1 \", GPU-\" NR \", \" $0 \", 81920, Disabled\" }}' {}",
            self.path("use").display()
        );
        self.put_on_path("nvidia-smi", &format!("#!/bin/sh\ncase $1 in *utilization*) {rows} ;; esac\n"));
        self
    }

    fn show(&self, way: &str, id: &str) -> Value {
        self.json(&format!("{way} hpc show --json {id}")).remove(0)
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn usage_is_right_while_a_job_runs_and_after_it_has_left_the_queue() {
    let lab = Lab::up("--no-accounting --min-job-age 2")
        .with_cards_in_use("80, 9000\n40, 11000\n100, 70000\n100, 70000\n");
    for way in ["", BY_REST] {
        let flags = format!("--card a100 --gpus 2 --memory 2G --env PATH={}", lab.variable("PATH"));
        let hold =
            "python3 -c 'import os\nheld = b\"x\" * (200 << 20)\nwhile not os.path.exists(\"stop\"): pass'";
        let id = lab.out(&format!("rm -f stop; {way} hpc submit {flags} -- {hold}"));
        lab.until(&format!("{way} hpc show --json {id} | grep -q '\"gpu_utilization\":60'"));
        let live = lab.show(way, &id);
        assert_eq!(
            [&live["state"], &live["gpu_peak_memory"], &live["memory"]],
            [&json!("running"), &json!(11000 * MIB), &json!(2048 * MIB)]
        );

        lab.until(&format!("{way} hpc show --json {id} | grep -q '\"peak_memory\":2[0-9]\\{{8\\}}[,}}]'"));
        lab.out("touch stop");
        lab.until("test -z \"$(squeue -h -t all)\"");
        for _ in ["from the receipts", "from the note"] {
            let ended = lab.show(way, &id);
            let seconds = ended["attempts"][0]["ended"].as_u64().unwrap()
                - ended["attempts"][0]["started"].as_u64().unwrap();
            assert_eq!(
                [&ended["gpu_seconds"], &ended["gpu_utilization"]],
                [&json!(2 * seconds), &json!(60.0)]
            );
            assert!(ended["cpu_seconds"].as_f64().unwrap() > 0.0, "{ended}");
            assert_has(ended["advice"][0]["text"].as_str().unwrap(), &["smaller card", "t4 (16G)"]);
        }
    }
    assert_eq!(lab.out("find .local/state/hpc/runs -type f -name '*-*' ! -name 'gpus-*' | wc -l"), "0");
}

#[test]
#[ignore = "needs slurm-lab"]
fn unknown_is_not_zero_and_advice_follows_the_figures() {
    let lab = Lab::up("--no-accounting").with_cards_in_use("0, 1\n0, 1\n0, 1\n0, 1\n");
    let shown = |flags: &str| {
        let id = lab.out(&format!("hpc submit {flags}"));
        lab.run(&format!("hpc wait {id}"));
        (lab.show("", &id), lab.out(&format!("hpc show {id}")))
    };
    let (idle, text) = shown("--distributed --nodes 2 --gpus 2 -- sleep 4");
    assert_eq!([&idle["gpu_utilization"], &idle["advice"][0]["kind"]], [&json!(0.0), &json!("idle_gpus")]);
    assert!(!text.contains("of its 4 GPUs"), "{text}");
    assert_has(&shown("--nodes 2 --gpus 2 -- sleep 4").1, &["on 2 of its 4 GPUs"]);

    let (shared, _) = shown("--card l40s --gpu-mode shared -- sleep 4");
    assert_eq!([&shared["gpu_source"], &shared["advice"]], [&json!("shared_card"), &json!([])]);
    let (_, text) = shown("--card t4 -- sh -c 'echo torch.OutOfMemoryError: CUDA out of memory.; exit 1'");
    assert_has(&text, &["these cards have more", "l40s (48G), a100 (80G)"]);

    lab.write("off.toml", "gpus.skip_sampling = true");
    assert_eq!(shown("--profile off.toml --card a100 -- sleep 4").0["gpu_utilization"], Value::Null);
    lab.write("use", "[N/A], [N/A]\n");
    let (unknown, _) = shown("--card a100 -- sleep 4");
    assert_eq!([&unknown["gpu_utilization"], &unknown["gpu_peak_memory"]], [&Value::Null; 2]);
}

/// The lab has no driver for Slurm to read, so the figures are put in its database.
#[test]
#[ignore = "needs slurm-lab"]
fn a_job_with_no_samples_has_the_figures_of_accounting() {
    let lab = Lab::up("--set AccountingStorageTRES=gres/gpu,gres/gpumem,gres/gpuutil");
    let id = lab.out("sbatch --parsable --wait -p gpu --gres=gpu:2 --wrap true");
    lab.until(&format!("sacct -nj {id}.batch -o state | grep -q COMPLETED"));
    assert_eq!(lab.show("", &id)["gpu_utilization"], Value::Null);

    let tres =
        |name: &str| lab.out(&format!("sacctmgr -nP show tres format=name,id | sed -n 's/^{name}|//p'"));
    let used = format!("{}={},{}=150", tres("gpumem"), 6000 * MIB, tres("gpuutil"));
    let root = root_file_system();
    let update = format!("update {}_step_table set tres_usage_in_tot = '{used}'", lab.name);
    lab.out(&format!(
        "{root}/usr/lib/$(uname -m)-linux-gnu/ld-linux-*.so.? --library-path {root}/usr/lib/$(uname -m)-linux-gnu \
         {root}/usr/bin/mariadb --no-defaults -S $SLURM_LAB_DIR/db/mysql.sock slurm_acct_db -e \"{update}\""
    ));
    for way in ["", BY_REST] {
        let shown = lab.show(way, &id);
        assert_eq!(
            [&shown["gpu_utilization"], &shown["gpu_peak_memory"], &shown["gpu_source"]],
            [&json!(75.0), &json!(3000 * MIB), &json!("scheduler")]
        );
    }
}
