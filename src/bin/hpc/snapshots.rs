//! Each table, as terminals of 80 and 160 columns show it.

use std::time::{Duration, SystemTime};

use hpc_sdk::{
    AllocatedGpus, JobRecord,
    JobState::{self, *},
    Memory, Node, NodeGpus, NodeState, Queue, QueueAccess, Restriction, Usage,
    overview::GpuDemand,
    usage::{Advice, UsageTotal},
};
use unicode_width::UnicodeWidthStr;

use crate::{args::UsageBy, gpus, output::job_table, queues, show, site, usage};

fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

/// The text at both widths, and in a pipe.
fn at_each_width(render: impl Fn(Option<usize>) -> String) -> String {
    let mut all = String::new();
    for width in [80, 160] {
        let text = anstream::adapter::strip_str(&render(Some(width))).to_string();
        assert!(text.lines().all(|line| line.width() <= width), "{text}");
        all += &format!("--- {width} columns\n{text}");
    }
    let piped = render(None);
    assert!(!piped.contains(['…', '\x1b']), "{piped}");
    all + "--- a pipe\n" + &piped
}

fn job(id: &str, name: &str, state: JobState, minutes: u64) -> JobRecord {
    let mut job = JobRecord::new(id.parse().unwrap(), state);
    (job.name, job.queue, job.time_limit) =
        (Some(name.into()), Some("gpu-long".into()), Some(Duration::from_hours(12)));
    job.requested_gpus = vec![AllocatedGpus::new(Some("a100".into()), 2)];
    job.command = Some(format!("python train.py --config configs/{name}.yaml --seed {minutes}").into());
    if state == Pending {
        return job.with_reason("QOSMaxGRESPerUser");
    }
    job.nodes = vec![format!("gpu{:03}", minutes % 7)];
    job.started = Some(now() - Duration::from_mins(minutes + 30));
    job.submitted = Some(now() - Duration::from_hours(9));
    job.ended = state.is_final().then(|| now() - Duration::from_mins(30));
    job.exit_code = state.is_final().then_some(i32::from(state != Completed));
    job
}

fn jobs() -> Vec<JobRecord> {
    let mut jobs = vec![
        job("48211907", "resnet50-imagenet-augmentation-ablation", Running, 310),
        job("48211950", "評価 \x1b[2J\x1b]0;title\x07", OutOfMemory, 4),
    ];
    let states = [[Failed; 2].as_slice(), &[Completed; 40], &[Running; 8], &[Pending; 500]].concat();
    jobs.extend(
        (0..).zip(states).map(|(index, state)| job(&format!("48212004_{index}"), "sweep", state, index)),
    );
    jobs
}

fn nodes() -> Vec<Node> {
    let node = |number: u32, card: &str, used| {
        let mut gpus = NodeGpus::new(card, 4);
        gpus.used = used;
        Node::new(format!("gpu{number:03}"), 64).queue("gpu").queue("gpu-long").queue("preempt").gpus(gpus)
    };
    let mut nodes: Vec<Node> = (0..12).map(|number| node(number * 2, "a100", 3 + number % 2)).collect();
    nodes[0].state = NodeState::Drained;
    nodes.push(node(40, "nvidia_h100_80gb_hbm3", 4));
    nodes.push(Node::new("viz1", 32).queue("viz").gpus(NodeGpus::new("l40s", 2).shards(8)));
    nodes
}

fn demand() -> Vec<GpuDemand> {
    let demand = |(queue, card, gpus): (&str, Option<&str>, u64)| {
        let mut demand = GpuDemand::default();
        (demand.queue, demand.card, demand.gpus) = (Some(queue.into()), card.map(Into::into), gpus);
        demand
    };
    [("gpu", Some("a100"), 120), ("gpu-long", None, 7), ("viz", None, 1)].map(demand).into()
}

#[test]
fn status() {
    insta::assert_snapshot!(at_each_width(|room| job_table::folded(&jobs(), now()).render(room)));
}

#[test]
fn tasks() {
    insta::assert_snapshot!(at_each_width(|room| job_table::each_task(&jobs()[..5], now()).render(room)));
}

#[test]
fn gpus() {
    insta::assert_snapshot!(at_each_width(|room| gpus::table(&nodes(), Some(&demand())).render(room)));
}

#[test]
fn queues() {
    let mut long = Queue::new("gpu-long").max_time(Duration::from_hours(7 * 24));
    long.qos = Some(Restriction::new(vec!["long".into(), "urgent".into()], false));
    let all = [
        Queue::new("cpu").default_queue(),
        Queue::new("gpu").max_time(Duration::from_hours(12)),
        long,
        Queue::new("viz").access(QueueAccess::Denied),
    ];
    let (nodes, demand) = (nodes(), demand());
    let totals = all.each_ref().map(|queue| queues::QueueTotals::of(queue, &nodes, Some(&demand)));
    insta::assert_snapshot!(at_each_width(|room| queues::table(&totals).render(room)));
}

#[test]
fn usage() {
    let total = |(name, hours, busy): (&str, u64, Option<f64>)| {
        let mut usage = Usage::default();
        (usage.gpu_seconds, usage.gpu_utilization) = (Some(hours * 3600), busy);
        (Some(name.to_owned()), UsageTotal::of([&usage]))
    };
    let totals = [
        ("resnet50-imagenet-augmentation-ablation", 1200, Some(91.0)),
        ("sweep", 40, Some(12.0)),
        ("old", 3, None),
    ]
    .map(total);
    insta::assert_snapshot!(at_each_width(|room| usage::table(UsageBy::Name, &totals).render(room)));
}

#[test]
fn show() {
    let mut record = job("48211907", "train", Completed, 400);
    (record.attempt, record.cpus, record.memory) = (1, Some(16), Some(Memory::gib(64)));
    let mut used = Usage::default();
    used.attempts = vec![job("48211907", "train", Preempted, 90), record.clone()];
    (used.run_time, used.gpus, used.gpu_seconds) = (Some(Duration::from_mins(490)), Some(2), Some(58_800));
    (used.gpu_utilization, used.gpu_utilization_over_time) =
        (Some(47.0), vec![0.0, 20.0, 50.0, 50.0, 100.0, 45.0]);
    (used.gpu_peak_memory, used.gpu_memory) = (Some(Memory::gib(31)), Some(Memory::gib(80)));
    (used.cpus, used.cpu_utilization, used.memory) = (Some(16), Some(22.0), Some(Memory::gib(64)));
    used.advice = vec![Advice::UnusedGpus { busy: 1, sampled: 2 }];
    let facts = [show::request_facts(&record), show::usage_facts(&record, &used)].concat();
    insta::assert_snapshot!(at_each_width(|room| show::render(
        std::slice::from_ref(&record),
        &facts,
        now(),
        room
    )));
}

#[test]
fn devices() {
    let mut device = hpc_sdk::gpu::Device::new(hpc_sdk::GpuVendor::Nvidia, "NVIDIA A100-SXM4-80GB");
    (device.index, device.memory_total) = (Some(0), Some(Memory::gib(80)));
    device.uuid = Some("GPU-5c89852c-d268-c3f3-1b07-005d5ae1dc3f".into());
    device.pci_address = Some("0000:07:00.0".into());
    insta::assert_snapshot!(at_each_width(
        |room| site::device_table(std::slice::from_ref(&device)).render(room)
    ));
}
