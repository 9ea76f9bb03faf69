//! The real NVML and CUDA code paths, against a stand-in library.

use std::{process::Command, time::Duration};

use hpc_gpu::{ComputeMode, ErrorKind, GpuMode, GpuRequest, Host, Memory, Nvidia};

fn host(scenario: &str) -> (Host, tempfile::TempDir) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("driver.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin/driver.rs");
    let mut rustc = Command::new("rustc");
    rustc
        .args(["--edition=2024", "--crate-type=cdylib", source, "-o"])
        .arg(&library)
        .env("SCENARIO", scenario);
    assert!(rustc.status().unwrap().success());
    let card = folder.path().join("sys/bus/pci/devices/0000:3b:00.0");
    std::fs::create_dir_all(&card).unwrap();
    std::fs::write(card.join("vendor"), "0x10de\n").unwrap();
    std::fs::write(card.join("class"), "0x030200\n").unwrap();
    let driver = Nvidia::with_library(&library).with_root(folder.path()).with_processes();
    (Host::with(driver).cuda_library(&library).variables::<String>([]), folder)
}

async fn seen(host: &Host, list: &str) -> Vec<String> {
    let visible = host.clone().variables([("CUDA_VISIBLE_DEVICES", list)]).visible().await.unwrap();
    visible.into_iter().filter_map(|device| device.uuid).collect()
}

#[tokio::test]
async fn a_healthy_card_reports_everything() {
    let (host, _library) = host("healthy");
    let [first, second] = &host.devices().await.unwrap()[..] else { panic!("two GPUs") };
    assert_eq!(
        (first.name.as_str(), first.pci_address.as_deref()),
        ("NVIDIA A100-SXM4-80GB", Some("0000:3b:00.0"))
    );
    assert_eq!(
        [first.memory_total, first.usage.memory_used, first.usage.memory_free],
        [81_920, 1024, 80_396].map(|mib| Some(Memory::mib(mib)))
    );
    assert_eq!(
        (first.usage.utilisation, first.usage.power, first.temperature),
        (Some(87), Some(250.5), Some(61.0))
    );
    assert_eq!(
        (first.ecc_corrected, first.ecc_uncorrected, first.driver_version.as_deref()),
        (Some(4), Some(0), Some("535.54.03"))
    );
    assert_eq!(
        (first.capability, second.compute_mode),
        ("8.0".parse().ok(), Some(ComputeMode::ExclusiveProcess))
    );
    let processes: Vec<_> =
        first.processes.iter().flatten().map(|process| (process.pid, process.is_mps)).collect();
    assert_eq!(processes, [(700, false), (701, true)]);

    assert_eq!(seen(&host, "1,0").await, ["GPU-2-cafe", "GPU-1-cafe"]);
    assert_eq!(host.sample(Duration::ZERO).await.unwrap().next().await.unwrap(), [first.usage, second.usage]);
    let exclusive = host.clone().variables([("CUDA_VISIBLE_DEVICES", "1")]);
    let request = GpuRequest::new(1).card("a100").memory(Memory::gib(80));
    assert!(exclusive.verify(&request.clone().mode(GpuMode::ExclusiveProcess)).await.unwrap().is_met());
    assert!(!exclusive.verify(&request).await.unwrap().is_met());
}

#[tokio::test]
async fn cuda_gives_the_properties() {
    let (host, _library) = host("healthy");
    let gpu = host.cuda_properties().await.unwrap().remove(1);
    assert_eq!(
        (gpu.ordinal, gpu.cuda_version.as_str(), gpu.multiprocessors, gpu.warp_size),
        (1, "12.2", 108, 32)
    );
    assert_eq!(
        (gpu.max_block_size, gpu.max_grid_size[1], gpu.max_shared_memory_per_block),
        ([1024, 1024, 64], 65_535, Memory::kib(48))
    );
    assert!(
        gpu.supports_double && gpu.overlaps_transfers && gpu.can_map_host_memory && !gpu.has_kernel_timeout
    );
}

#[tokio::test]
async fn mig_slices_are_devices() {
    let (host, _library) = host("mig");
    let devices = host.devices().await.unwrap();
    let summary: Vec<_> = devices
        .iter()
        .map(|device| (device.index.unwrap(), device.is_divided, device.facts().slice))
        .collect();
    let slice = (0, false, Some("2g.20gb".to_owned()));
    assert_eq!(summary, [(0, true, None), slice.clone(), slice, (1, false, None)]);
    assert_eq!(
        (devices[1].memory_total, devices[1].compute_units, devices[1].usage.utilisation),
        (Some(Memory::mib(19_968)), Some(28), None)
    );
    for list in ["MIG-102-cafe", "MIG-GPU-1-cafe/5/0", "MIG-102,MIG-100"] {
        assert_eq!(seen(&host, list).await, ["MIG-102-cafe"], "{list}");
    }
    assert_eq!(seen(&host, "1,0").await, ["MIG-100-cafe"]);
    assert!(!host.verify(&GpuRequest::new(1)).await.unwrap().is_met());
    assert!(host.verify(&GpuRequest::new(1).mig("2g.20gb")).await.unwrap().is_met());
}

#[tokio::test]
async fn unified_memory_is_absent_and_not_zero() {
    let (host, _library) = host("unified");
    let device = host.devices().await.unwrap().remove(0);
    assert_eq!(
        (device.memory_total, device.usage.memory_used, device.facts().memory),
        (None, None, Some(Memory::gib(128)))
    );
}

#[tokio::test]
async fn an_old_driver_still_gives_the_memory() {
    assert_eq!(host("old").0.devices().await.unwrap()[0].memory_total, Some(Memory::mib(11_441)));
}

#[tokio::test]
async fn a_lost_gpu_leaves_the_others_their_numbers() {
    let (host, _library) = host("lost");
    let devices = host.devices().await.unwrap();
    assert_eq!(
        devices.iter().map(|device| (device.index, device.fault.is_some())).collect::<Vec<_>>(),
        [(Some(0), true), (Some(1), false)]
    );
    assert_eq!(host.visible().await.unwrap(), devices[1..]);
    assert!(host.variables([("CUDA_VISIBLE_DEVICES", "0")]).visible().await.is_err());
}

#[tokio::test]
async fn a_broken_driver_gives_its_cause() {
    for (scenario, cause) in
        [("mismatch", "version mismatch"), ("unloaded", "not loaded"), ("denied", "permission")]
    {
        let error = host(scenario).0.devices().await.unwrap_err();
        assert!(error.cause_text().contains(cause) && error.hint().is_some(), "{error}");
    }
    assert!(host("mismatch").0.cuda_properties().await.unwrap_err().to_string().contains("803"));
}

#[tokio::test]
async fn a_call_that_hangs_meets_the_deadline() {
    let (host, _library) = host("hang");
    let host = host.deadline(Duration::from_millis(300));
    for _ in 0..2 {
        assert_eq!(host.devices().await.unwrap_err().kind(), ErrorKind::Timeout);
    }
}

#[tokio::test]
async fn a_library_with_no_card_is_no_fault() {
    let (host, folder) = host("unloaded");
    std::fs::remove_dir_all(folder.path().join("sys")).unwrap();
    assert_eq!(host.devices().await.unwrap(), []);
}

#[tokio::test]
async fn processes_are_listed_only_when_asked() {
    let (_, folder) = host("healthy");
    let devices = Host::with(Nvidia::with_library(folder.path().join("driver.so"))).devices().await.unwrap();
    assert_eq!(devices[0].processes, None);
}
