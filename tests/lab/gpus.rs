//! Requests resolved against the lab, with no profile.

use hpc_sdk::{diagnosis::Cause, prelude::*};

use crate::{
    BY_REST, Lab,
    common::{Place, assert_has},
};

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn each_request_lands_on_a_gpu_that_satisfies_it() {
    let (lab, one, gib) = (Lab::up("--no-accounting"), || GpuRequest::new(1), Memory::gib);
    // On `mixed`, devices 0 and 1 are the v100s; on `mig`, 0 to 3 are the small slices.
    let cases = [
        (one().card("A100"), "a100 0"),
        (one().vendor(GpuVendor::Nvidia).memory(gib(70)), "a100 0"),
        (one().vendor(GpuVendor::Amd), "amd 0"),
        (one().card("v100").card("k80").memory(gib(30)), "mixed 0"),
        (one().card("k80"), "mixed 2"),
        (one().mig("1g.10gb"), "mig 0"),
        (one().mode(GpuMode::Shared).memory(gib(10)), "shard 0 1"),
        (one().mode(GpuMode::Shared).memory(gib(30)), "shard 0 3"),
        (one().mode(GpuMode::Mps).memory(gib(4)), "mps 0 25"),
        (GpuRequest::new(4), "a100 0,1,2,3"),
    ];
    let report = "echo $SLURMD_NODENAME ${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES} $SLURM_SHARDS_ON_NODE $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
    for client in lab.clients() {
        for (gpus, expected) in cases.clone() {
            let job = client
                .submit(lab.shell(report).gpus(gpus.clone()).exclude_node(if gpus.count == 4 {
                    "mixed"
                } else {
                    "cpu1"
                }))
                .await
                .unwrap();
            assert!(job.wait().await.unwrap().is_success());
            assert_eq!(job.logs(Log::Stdout).await.unwrap().trim(), expected, "{gpus}");
        }
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn what_can_never_run_is_refused_with_what_would_work() {
    let lab = Lab::up("--no-accounting");
    let cases = [
        ("--card a10", "4 a100 (80G)"),
        ("--card a100 --gpus 5", "on a node: 4 1g.10gb, 1 3g.40gb, 4 a100"),
        ("--card k80 --gpu-memory 30G", "2 v100 (32G)"),
        ("--cpus-per-task 128", "1 task of up to 32 CPUs"),
        ("--gpu-mode shared --gpu-memory 60G", "l40s (48G)"),
        ("--time 3d", "up to 1d"),
    ];
    for (way, (flags, way_out)) in ["", BY_REST].into_iter().flat_map(|way| cases.map(|case| (way, case))) {
        let ran = lab.run(&format!("{way} hpc submit {flags} -- true"));
        assert!(ran.code == 1 && ran.err.contains(way_out), "{flags}: {ran:?}");
    }
    assert_eq!(lab.out("squeue -h -t all"), "");
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_drained_node_is_capacity_and_not_free() {
    let lab = Lab::up("--no-accounting");
    lab.out("scontrol update NodeName=a100 State=DRAIN Reason='bad DIMM | slot 2'");
    for way in ["", BY_REST] {
        let cards = lab.json(&format!("{way} hpc gpus --json"));
        let a100 = cards.iter().find(|line| line["card"] == "a100").unwrap();
        assert_eq!((cards.len(), a100["total"].as_u64(), a100["free"].as_u64()), (8, Some(4), Some(0)));
        assert_has(&lab.out(&format!("{way} hpc doctor")), &["a100: bad DIMM | slot 2"]);
        let id = lab.out(&format!("{way} hpc submit --card a100 -- true"));
        lab.until(&format!("{way} hpc why {id} | grep -q 'out of service'"));
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn why_explains_waiting_and_failure() {
    let lab = Lab::up("--no-accounting");
    for client in lab.clients() {
        let failed = client.submit(lab.shell("seq 100; echo no such file >&2; exit 2")).await.unwrap();
        failed.wait().await.unwrap();
        let why = failed.why().await.unwrap();
        assert!(why.cause == Cause::ProgramFailed && why.stderr_tail.unwrap().ends_with("100\nno such file"));
        let later = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
        let why = client.submit(lab.shell("true").start_time(later)).await.unwrap().why().await.unwrap();
        assert_eq!(
            (why.cause, why.can_start, why.estimated_start >= Some(later)),
            (Cause::StartTime, Some(true), true)
        );
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn four_causes_of_no_gpu_are_told_apart() {
    let lab = Lab::up_in(Place::bare().with_examples(&["no_gpu"]), "--no-accounting");
    let cause = |line: &str| lab.out(line).lines().last().unwrap().to_owned();
    assert_eq!(cause("no_gpu"), "cause: Some(NotRequested)");
    assert_eq!(cause("no_gpu 1 h100"), "cause: Some(RequestWrong)");
    let driver = |output: &str| {
        lab.out(&format!("printf '#!/bin/sh\\necho {output}' >bin/nvidia-smi; chmod +x bin/nvidia-smi"))
    };
    driver("Failed to initialize NVML: Driver/library version mismatch");
    assert_eq!(cause("no_gpu 2 k80"), "cause: Some(NotDetected)");
    driver("GPU 0: Tesla K80");
    assert_eq!(cause("no_gpu 2 k80"), "cause: None");

    // A site's wrapper that drops the request.
    lab.write(
        "site/sbatch",
        format!("#!/bin/bash\nexec {} \"${{@/--gres=*/--nice=0}}\"\n", lab.out("command -v sbatch")),
    );
    assert_eq!(cause("chmod +x site/sbatch; PATH=$PWD/site:$PATH no_gpu 1"), "cause: Some(RequestWrong)");

    lab.out("scontrol delete PartitionName=gpu");
    assert_eq!(cause("no_gpu 1"), "cause: Some(NoneConfigured)");
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn native_features_never_weaken_a_request() {
    let lab = Lab::up("--no-accounting");
    let spec = lab.shell("true").gpus(GpuRequest::new(1).vendor(GpuVendor::Nvidia).memory(Memory::gib(40)));
    for client in lab.clients() {
        for option in ["--prefer=t4", "--constraint=(nvidia&a100)|t4"] {
            // Slurm may refuse a preference that no allowed node meets.
            match client.submit(spec.clone().native(Native::slurm(option))).await {
                Ok(job) => assert_ne!(job.wait().await.unwrap().record().nodes, ["mps"], "{option}"),
                Err(error) => assert_eq!((error.kind(), option), (ErrorKind::Unsatisfiable, "--prefer=t4")),
            }
        }
    }
}
