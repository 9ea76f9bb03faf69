//! The job script's check of its GPUs, with a stand-in for nvidia-smi and with captured hosts.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use hpc_core::{
    Submission,
    backend::script::{self, Dialect},
};
use hpc_slurm::prelude::*;

/// Rows of index, UUID, name, MiB, MIG mode and capability.
const A100: &str = "0, GPU-aa, NVIDIA A100-SXM4-40GB, 40960, Disabled, 8.0";
const MIXED: &str =
    "0, GPU-aa, NVIDIA A100 80GB PCIe, 81920, Disabled, 8.0\n1, GPU-bb, Tesla T4, 15360, [N/A], 7.5";

/// Runs a job's script, and gives why it did not start its program. `QUERY` and `LIST` are what nvidia-smi prints.
fn refusal(gpus: &GpuRequest, variables: &[(&str, &str)]) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let tool = folder.path().join("nvidia-smi");
    let body = "#!/bin/sh\n[ -z \"$HANGS\" ] || exec sleep 600\nif [ $1 = -L ]; then echo \"$LIST\"; else echo \"$QUERY\"; fi\n";
    fs::write(&tool, body).unwrap();
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();

    let mut profile = Profile::default();
    profile.gpus.cards.push(serde_json::from_value(listed_as(gpus)).unwrap());
    let spec = JobSpec::new("echo").arg("ran").gpus(gpus.clone());
    let submission = Submission::resolve(spec, &Slurm::rules(), &profile, None).unwrap();
    let script = script::render(&submission, &Dialect::new("1", "0", Vec::new()));
    let mut bash = Command::new("bash");
    bash.args(["-pc", &script.text])
        .env_clear()
        .env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
    let output = bash.env("hpc_sysfs", "/nowhere").envs(variables.iter().copied()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.stdout == b"ran\n", output.status.success()),
        (said.is_empty(), said.is_empty()),
        "{said}"
    );
    Some(said).filter(|said| !said.is_empty())
}

/// A site's claim to have just what is asked for.
fn listed_as(gpus: &GpuRequest) -> serde_json::Value {
    let card = gpus.cards.first().or(gpus.mig.as_ref()).map_or("unnamed", String::as_str);
    serde_json::json!({"card": card, "memory": "1000G", "capability": "99.0", "vendor": gpus.vendor, "type": "listed"})
}

fn one() -> GpuRequest {
    GpuRequest::new(1)
}

#[test]
fn what_is_less_than_the_request_stops_the_job() {
    for (gpus, query, visible, words) in [
        (one().memory(Memory::gib(48)), A100, "0", "A100-SXM4-40GB with 40960 MiB, and it asked for 48G"),
        (one().memory(Memory::gib(42)), A100, "0", "it asked for 42G"),
        (
            one(),
            "0, GPU-a, NVIDIA A30, 24576, Enabled\n1, GPU-b, NVIDIA A30, 24576, Disabled",
            "0",
            "A30 in MIG mode",
        ),
        (one().card("a100-80gb"), A100, "0", "it asked for 80G"),
        (one().card("a10"), A100, "0", "another card"),
        (one().vendor(GpuVendor::Amd), A100, "0", "another card"),
        (one().capability(9, 0), A100, "0", "capability 9.0, not 8.0"),
        (GpuRequest::new(2), A100, "0,1", "too few GPUs (1), and it asked for 2"),
        (one(), "No devices were found", "0", "too few GPUs (0)"),
        (one().card("a100"), MIXED, "1", "Tesla T4"),
        (one().card("a100"), MIXED, "GPU-bb", "Tesla T4"),
        (one().card("h100"), A100, "3", "another card"),
    ] {
        let said = refusal(&gpus, &[("QUERY", query), ("CUDA_VISIBLE_DEVICES", visible)]).unwrap_or_default();
        assert!(said.contains(words), "{gpus}: {said}");
    }
}

#[test]
fn what_is_right_or_in_doubt_runs() {
    for (gpus, query, visible) in [
        (one().card("a100").memory(Memory::gib(80)).capability(8, 0), MIXED, "0"),
        (one().card("t4").memory(Memory::gib(16)), MIXED, "1"),
        (one().card("a100"), A100, "3"),
        (one().card("v100"), "0, GPU-aa, Tesla V100S-PCIE-32GB, 32768, [N/A]", "0"),
        (one().card("a100"), "0, GPU-aa, NVIDIA PG506-232, 98304, Disabled", "0"),
        (one().memory(Memory::gib(128)), "0, GPU-aa, NVIDIA GB10, [N/A], [N/A]", "0"),
        (one().memory(Memory::gib(288)), "0, GPU-aa, NVIDIA B300 SXM6 AC, 275040, Disabled", "0"),
        (one().card("h100"), A100, ""),
        (one().card("h100"), A100, "GPU-unheard-of"),
        (one().card("h100"), "Failed to initialize NVML: Driver/library version mismatch", "0"),
        (one().card("h100"), "$(echo x) `echo y` *, 1, ", "0"),
    ] {
        assert_eq!(
            refusal(&gpus, &[("QUERY", query), ("CUDA_VISIBLE_DEVICES", visible)]),
            None,
            "{gpus}: {query}"
        );
    }
    assert_eq!(refusal(&one().card("t4"), &[("QUERY", MIXED)]), None);
    assert_eq!(refusal(&one().card("t4"), &[("HANGS", "1"), ("CUDA_VISIBLE_DEVICES", "0")]), None);
}

#[test]
fn a_scripts_count_for_the_job_may_be_spread_over_nodes() {
    let script = hpc_slurm::batch::Source::new("#!/bin/sh\n#SBATCH --gpus=8\n");
    let gpus = hpc_slurm::batch::read(&script).unwrap().spec.gpus.unwrap();
    assert_eq!(refusal(&gpus, &[("QUERY", A100), ("CUDA_VISIBLE_DEVICES", "0")]), None);
}

fn captured(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("HPC_CORPUS").expect("HPC_CORPUS")).join("gpu").join(name)
}

/// The row that nvidia-smi would give for a capture of all its fields, or of `-q` as XML or text.
fn row_of(name: &str) -> String {
    let text = fs::read_to_string(captured(name)).unwrap();
    let after = |marks: &[&str], end: char| {
        let rest = marks.iter().fold(&*text, |rest, mark| rest.split_once(mark).unwrap().1);
        rest.split(end).next().unwrap().trim().to_owned()
    };
    let (card, memory) = match name.rsplit('.').next().unwrap() {
        "xml" => {
            // The slices' memory comes before the card's own.
            let own = text.rsplit_once("<fb_memory_usage>").unwrap().1.split_once("<total>").unwrap().1;
            (after(&["<product_name>"], '<'), own.split('<').next().unwrap().to_owned())
        }
        "txt" => (after(&["Product Name", ":"], '\n'), after(&["FB Memory Usage", "Total", ":"], '\n')),
        _ => {
            let mut lines = text.lines().map(|line| line.split(", "));
            let pairs: Vec<_> = lines.next().unwrap().zip(lines.next().unwrap()).collect();
            let field = |name| pairs.iter().find(|(own, _)| *own == name).unwrap().1;
            return ["index", "uuid", "name", "memory.total [MiB]", "mig.mode.current"].map(field).join(", ");
        }
    };
    format!("0, GPU-aa, {card}, {memory}, [N/A]")
}

#[test]
#[ignore = "needs HPC_CORPUS"]
fn corpus_nvidia_cards_meet_their_own_label_and_no_more() {
    for (name, card, gib, more) in [
        ("h100-590/query-gpu.csv", "h100", 80, 94),
        ("l40s-595/query-gpu.csv", "l40s", 48, 64),
        ("a100-80gb-mig-535.xml", "a100", 80, 94),
        ("t4-515.xml", "t4", 16, 20),
        ("quadro-p400-418.xml", "p400", 2, 4),
        ("rtx4000-sff-ada-595.xml", "rtx4000ada", 20, 24),
        ("rtx2080ti-x4-545.q.txt", "rtx2080ti", 11, 16),
    ] {
        let row = row_of(&format!("nvidia/{name}"));
        let host = [("QUERY", &*row), ("CUDA_VISIBLE_DEVICES", "0")];
        assert_eq!(refusal(&one().card(card).memory(Memory::gib(gib)), &host), None, "{row}");
        assert!(refusal(&one().memory(Memory::gib(more)), &host).is_some(), "{row}");
    }

    let list = fs::read_to_string(captured("nvidia/h200-mig-590/list.txt")).unwrap();
    let row = row_of("nvidia/h200-mig-590/query-gpu.csv");
    let slice = "MIG-00000002-0000-0000-0000-000000000002";
    let host = [("QUERY", &*row), ("LIST", &list), ("CUDA_VISIBLE_DEVICES", slice)];
    assert_eq!(refusal(&one().mig("2g.35gb"), &host), None);
    assert!(refusal(&one(), &host).unwrap().contains("H200 MIG 2g.35gb, and it asked for a whole card"));
    assert!(refusal(&one().mig("3g.71gb"), &host).unwrap().contains("71G"));

    let lost = fs::read_to_string(captured("nvidia/one-gpu-lost.list.txt")).unwrap();
    let rows =
        format!("{}\n1, GPU-bb, NVIDIA GeForce RTX 2080 Ti, 11264, [N/A]", lost.lines().next().unwrap());
    assert_eq!(refusal(&one().card("rtx2080ti"), &[("QUERY", &rows), ("CUDA_VISIBLE_DEVICES", "1")]), None);
}

#[test]
#[ignore = "needs HPC_CORPUS"]
fn corpus_amd_cards_are_read_from_sysfs() {
    let stops = |name: &str, gpus: GpuRequest| {
        let root = tempfile::tempdir().unwrap();
        let mut tar = Command::new("tar");
        tar.arg("xzf").arg(captured(&format!("amd/{name}.tar.gz"))).arg("-C").arg(root.path());
        assert!(tar.status().unwrap().success());
        let sysfs = root.path().join("sys");
        refusal(&gpus, &[("hpc_sysfs", sysfs.to_str().unwrap()), ("ROCR_VISIBLE_DEVICES", "1,2")]).is_some()
    };
    assert!(!stops("kfd-mi210-x8", GpuRequest::new(2).card("mi210").memory(Memory::gib(64))));
    assert!(stops("kfd-mi210-x8", GpuRequest::new(3).card("mi210")));
    assert!(stops("kfd-mi210-x8", one().card("mi300x")));
    assert!(!stops("kfd-mi308x-x8-partitioned", one().vendor(GpuVendor::Amd).memory(Memory::gib(48))));
    assert!(stops("kfd-mi308x-x8-partitioned", one().card("mi308x")));
    for desktop in ["phoenix", "vangogh", "rx6900xt", "vega56", "rx7900xtx", "hd7870"] {
        assert!(!stops(&format!("sysfs-{desktop}"), one().card("a100")), "{desktop}");
    }
}
