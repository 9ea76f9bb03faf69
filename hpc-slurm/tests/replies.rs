//! What Slurm's replies mean, where the lab cannot give them.

use hpc_slurm::{
    prelude::*,
    runner::Output,
    testing::{
        MockSlurmrestd, ScriptedRunner,
        wiremock::{Mock, ResponseTemplate, matchers::path_regex},
    },
};
use serde_json::json;

#[tokio::test]
async fn the_address_is_the_primary_controllers() {
    let config = "ClusterName = west\nSlurmctldHost[0] = ctl1(10.0.0.1)\nSlurmctldHost[1] = ctl2\nSlurmctldPort = 6810-6817\n";
    let runner = ScriptedRunner::new().reply("scontrol config", Output::new(0, config, ""));
    let about = Slurm::new().runner(runner).capabilities().await.unwrap();
    assert_eq!((about.address.host.as_deref(), about.address.port), (Some("ctl1"), Some(6810)));
    assert!(about.is_name_known && about.runner.is_some());

    let server = MockSlurmrestd::start().await;
    let pings = json!({"pings": [{"hostname": "ctl1", "responding": false}, {"hostname": "ctl2"}]});
    let reply = ResponseTemplate::new(200).set_body_json(pings);
    Mock::given(path_regex("ping$")).respond_with(reply).expect(1).mount(server.server()).await;
    let address = server.scheduler().capabilities().await.unwrap().address;
    assert_eq!((address.host.as_deref(), address.route), (Some("ctl1"), Some(server.server().uri())));
}

#[tokio::test]
async fn without_scontrol_nothing_is_guessed() {
    let about = Slurm::new().runner(ScriptedRunner::new()).capabilities().await.unwrap();
    assert_eq!((about.is_name_known, about.address), (false, Default::default()));
}
