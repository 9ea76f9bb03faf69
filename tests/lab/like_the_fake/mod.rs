//! One list of scenarios, which has the same results on real Slurm and on the fake that stands for it.

mod scenarios;
mod world;

use futures_util::future::join_all;
use hpc_sdk::{Node, NodeGpus, Queue, prelude::*};
use hpc_slurm::testing::FakeCluster;

use self::world::{Cluster, World};
use crate::{Lab, common::Place};

/// Runs them all side by side, each with a client of its own, and fails with those whose results are wrong.
async fn run_scenarios(place: &Place, cluster: Cluster<'_>, client: impl Fn() -> Client) {
    let scenarios = scenarios::all();
    assert!(scenarios.len() >= 25);
    let results = scenarios.iter().map(async |scenario| {
        let world = World::new(scenario.name, place, cluster, client());
        (scenario.run)(&world).await;
        let told = world.told();
        (told != scenario.expected)
            .then(|| format!("{}\n  expected {}\n  found    {told}", scenario.name, scenario.expected))
    });
    let wrong: Vec<String> = join_all(results).await.into_iter().flatten().collect();
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn the_scenarios_hold_on_the_fake() {
    let node =
        |name: &str, queue| Node::new(name, 32).memory(Memory::mib(256_000)).queue(queue).features([name]);
    let nodes = [
        node("cpu1", "cpu"),
        node("cpu2", "cpu"),
        node("a100", "gpu").gpus(NodeGpus::new("a100", 4)),
        node("amd", "gpu").gpus(NodeGpus::new("mi250", 2)),
        node("mig", "gpu").gpus(NodeGpus::new("1g.10gb", 4)),
    ];
    let place = Place::bare();
    let run = async {
        let queues = [Queue::new("cpu").default_queue(), Queue::new("gpu")];
        let fake = FakeCluster::with(nodes, queues).standing_for(Slurm::model()).max_array_tasks(1001);
        let client = || Client::with_profile(fake.clone(), world::profile(&place));
        run_scenarios(&place, Cluster::Fake(&fake), client).await;
    };
    hpc_slurm::testing::replay(run).unwrap();
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn the_scenarios_hold_on_slurm() {
    let lab = Lab::up("--set MaxArraySize=1001");
    let client = || {
        let [commands, _] = lab.clients_with(world::profile(&lab));
        commands
    };
    run_scenarios(&lab, Cluster::Lab, client).await;
}
