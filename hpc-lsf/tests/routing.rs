//! LSF lets a GPU job wait for ever in a queue with no GPUs, so the queue is chosen before the job is sent.

use hpc_core::{
    GpuRequest, JobSpec, Node, NodeGpus, Profile, Queue, Submission, backend::Inventory, batch::Source,
};
use hpc_lsf::Lsf;

fn resolve(spec: JobSpec, profile: &Profile) -> Submission {
    let node = |queue: &str, card: Option<&str>| {
        let mut node = Node::new(format!("{queue}1"), 8);
        (node.queues, node.gpus) =
            (vec![queue.into()], Vec::from_iter(card.map(|card| NodeGpus::new(card, 2))));
        node
    };
    let nodes =
        [node("normal", None), node("small", Some("TeslaT4")), node("large", Some("NVIDIAA100_PCIE_40GB"))];
    let queues = vec![Queue::new("normal").default_queue(), Queue::new("small"), Queue::new("large")];
    Submission::resolve(spec, &Lsf::rules(), profile, Some(&Inventory::new(&nodes, queues, profile))).unwrap()
}

#[test]
fn a_scripts_own_gpu_directive_gets_a_queue_or_a_note() {
    let script = |gpus: &str| {
        let reading = hpc_lsf::batch::read(&Source::new(&format!("#BSUB -gpu {gpus}\ntrue\n"))).unwrap();
        resolve(reading.spec, &Profile::default())
    };
    let routed = script("num=1:gmodel=NVIDIAA100_PCIE_40GB");
    assert_eq!(routed.spec().queue.as_deref(), Some("large"));
    assert_eq!(routed.native()[0].value.as_deref(), Some("num=1:gmodel=NVIDIAA100_PCIE_40GB"));

    let doubtful = script("num=1");
    assert_eq!(doubtful.spec().queue, None);
    assert!(doubtful.notes()[0].contains("name one of large, small"), "{:?}", doubtful.notes());
}

#[test]
fn a_queue_among_the_profiles_options_counts() {
    let mut profile = Profile::default();
    profile.options = vec!["-q small".into()];
    let submission = resolve(JobSpec::new("train").gpus(GpuRequest::new(1)), &profile);
    assert_eq!((submission.spec().queue.as_deref(), submission.native().len()), (Some("small"), 0));
}
