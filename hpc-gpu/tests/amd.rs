//! Trees from real machines, and one written here.

use std::{fs, path::Path, process::Command};

use hpc_gpu::{Amd, Device, DeviceSource, Memory, Partition};

fn captured(name: &str) -> Vec<Device> {
    let root = tempfile::tempdir().unwrap();
    let archive =
        Path::new(&std::env::var("HPC_CORPUS").expect("HPC_CORPUS")).join(format!("gpu/amd/{name}.tar.gz"));
    assert!(
        Command::new("tar").arg("xzf").arg(archive).arg("-C").arg(root.path()).status().unwrap().success()
    );
    Amd::with_root(root.path()).devices().unwrap()
}

fn line(device: &Device) -> String {
    let known = [
        device.pci_address.clone(),
        device.gfx_target.clone(),
        device.compute_units.map(|units| format!("{units}CU")),
        device.memory_total.map(|size| format!("{}B", size.as_bytes())),
        device.uuid.clone(),
    ];
    known.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs HPC_CORPUS"]
fn corpus_instinct_cards_come_in_the_order_of_their_nodes() {
    let devices = captured("kfd-mi210-x8");
    let buses: Vec<_> = devices.iter().map(|device| &device.pci_address.as_ref().unwrap()[5..7]).collect();
    assert_eq!(buses, ["63", "43", "03", "26", "e3", "c3", "83", "a3"]);
    for device in &devices {
        assert_eq!(
            (device.name.as_str(), device.gfx_target.as_deref(), device.compute_units),
            ("AMD Instinct MI210", Some("gfx90a"), Some(104))
        );
        assert_eq!((device.memory_total, &device.partition), (None, &None));
    }
}

#[test]
#[ignore = "needs HPC_CORPUS"]
fn corpus_partitions_are_devices() {
    let devices = captured("kfd-mi308x-x8-partitioned");
    assert_eq!((devices.len(), devices[0].uuid.as_deref()), (32, Some("GPU-084cafeae17e7696")));
    assert_eq!(devices.chunk_by(|a, b| (&a.uuid, &a.pci_address) == (&b.uuid, &b.pci_address)).count(), 8);
    assert!(devices.iter().any(|device| device.pci_address.as_ref().unwrap().starts_with("0001:")));
    for (place, device) in (0..).zip(&devices) {
        assert_eq!((device.gfx_target.as_deref(), device.compute_units), (Some("gfx942"), Some(20)));
        assert_eq!(
            (device.facts().memory, &device.partition),
            (Some(Memory::gib(48)), &Some(Partition::Amd { number: place % 4, mode: None }))
        );
    }
}

#[test]
#[ignore = "needs HPC_CORPUS"]
fn corpus_desktop_cards_report_what_they_have() {
    let cases = [
        ("phoenix", "0000:64:00.0 gfx1103 12CU 4294967296B"),
        ("vangogh", "0000:04:00.0 gfx1033 8CU 8589934592B"),
        ("rx6900xt", "0000:0c:00.0 17163091968B GPU-946d7e1ef9b172dd"),
        ("vega56", "0000:0b:00.0 8573157376B"),
    ];
    for (name, expected) in cases {
        assert_eq!(captured(&format!("sysfs-{name}")).iter().map(line).collect::<Vec<_>>(), [expected]);
    }
    let [card] = &captured("sysfs-rx7900xtx")[..] else { panic!("one card") };
    assert_eq!((card.pci_address.as_deref(), card.memory_total), (Some("0000:03:00.0"), None));
    let [card] = &captured("sysfs-hd7870")[..] else { panic!("one card") };
    assert!(card.index.is_none() && card.fault.as_ref().unwrap().contains("radeon"));
}

#[test]
fn a_hidden_node_is_passed_over_and_the_rest_renumbered() {
    let root = tempfile::tempdir().unwrap();
    assert_eq!(Amd::with_root(root.path()).devices().unwrap(), []);
    let write = |path: &str, text: &str| {
        let path = root.path().join("sys/class").join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    };
    write("kfd/kfd/topology/nodes/2/name", "its properties cannot be read");
    write(
        "kfd/kfd/topology/nodes/10/properties",
        "simd_count 440\nsimd_per_cu 4\nlocation_id 49408\ndevice_id 29704\n",
    );
    write("drm/card1/device/uevent", "DRIVER=amdgpu\nPCI_ID=1002:7408\nPCI_SLOT_NAME=0000:c1:00.0\n");
    write("drm/card1/device/gpu_busy_percent", "40\n");
    write("drm/card1/device/ras/umc_err_count", "ue: 1\nce: 6\n");
    write("drm/card1/device/hwmon/hwmon3/power1_average", "90000000\n");
    let [card] = &Amd::with_root(root.path()).devices().unwrap()[..] else { panic!("one card") };
    assert_eq!(
        (card.name.as_str(), card.index, card.ecc_corrected),
        ("AMD Instinct MI250X", Some(0), Some(6))
    );
    assert_eq!(
        (card.usage.utilisation, card.usage.power, card.usage.memory_used),
        (Some(40), Some(90.0), None)
    );
    assert!(Amd::with_root(root.path().join("missing")).devices().is_err());
}
