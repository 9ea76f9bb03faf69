//! Arguments of sbatch over a spec, as Slurm then shows the job.

use std::time::Duration;

use hpc_sdk::prelude::*;

use crate::Lab;

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn arguments_override_fields_and_keep_the_card() {
    let lab = Lab::up("--no-accounting");
    let spec = lab.shell("true").queue("cpu").memory(Memory::gib(4)).time_limit(Duration::from_secs(600));
    let spec = spec.gpus(GpuRequest::new(1).card("a100")).hold(true);
    let arguments =
        ["-p", "gpu", "--mem-per-cpu=2G", "-t", "90", "--gres=gpu:2", "-Jgiven", "--mail-type=END"];
    for client in lab.clients() {
        let spec = client.apply_arguments(spec.clone(), arguments).await.unwrap().spec;
        let number = client.submit(spec).await.unwrap().id().number();
        let shown = lab.shown().remove(&number).unwrap();
        let fields =
            ["Partition", "MinMemoryCPU", "TimeLimit", "JobName", "MailType"].map(|name| &shown[name]);
        assert_eq!(fields, ["gpu", "2G", "01:30:00", "given", "END"]);
        assert!(shown["TresPerNode"].ends_with("gpu:a100:2"), "{shown:?}");
    }
}
