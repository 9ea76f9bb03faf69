//! Our readings against NVIDIA's own, on a real card: `cargo test -p hpc-gpu --test hardware -- --ignored`.

use std::process::Command;

use hpc_gpu::Host;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn values_agree_with_nvidia_smi() {
    let query = "--query-gpu=name,uuid,memory.total,compute_cap,driver_version";
    let output = Command::new("nvidia-smi").args([query, "--format=csv,noheader,nounits"]).output().unwrap();
    let line = |gpu: hpc_gpu::Device| {
        let mib = gpu.memory_total.map_or("[N/A]".to_owned(), |size| (size.as_bytes() >> 20).to_string());
        format!(
            "{}, {}, {mib}, {}, {}\n",
            gpu.name,
            gpu.uuid.unwrap(),
            gpu.capability.unwrap(),
            gpu.driver_version.unwrap()
        )
    };
    let ours: String = hpc_gpu::devices()
        .unwrap()
        .into_iter()
        .filter(|device| device.partition.is_none())
        .map(line)
        .collect();
    assert!(!ours.is_empty());
    assert_eq!(ours, String::from_utf8_lossy(&output.stdout));
}

/// CUDA reads the variable once, so each value gets a process of its own.
#[tokio::test]
#[ignore = "needs an NVIDIA GPU"]
async fn visibility_agrees_with_the_driver() {
    const INNER: &str = "HPC_TEST_INNER";
    if std::env::var_os(INNER).is_some() {
        return assert_eq!(
            Host::new().visible().await.unwrap().len(),
            Host::new().cuda_properties().await.unwrap().len()
        );
    }
    let uuid = hpc_gpu::devices().unwrap().remove(0).uuid.unwrap();
    let lists = "|0|1|-1|0,1|1,0|0,0|0,-1|-1,0|0,|,0| 0|0 |00|+0|0x|0.5|99|0,99|all|NoDevFiles|GPU-|{}|{},0|0,{}|{},{}";
    let lists = lists.replace("{}", &uuid) + "|" + &uuid[..10] + "|" + &uuid.to_uppercase();
    let disagrees = |list: &&str| {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--ignored", "visibility_agrees"]).env(INNER, "1").env("CUDA_VISIBLE_DEVICES", list);
        !again.output().unwrap().status.success()
    };
    assert_eq!(lists.split('|').filter(disagrees).collect::<Vec<_>>(), [""; 0]);
}
