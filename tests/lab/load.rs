//! How many requests the controller gets. On a busy machine, polls can follow a cancel before it returns, and are
//! counted with it, so run this by itself.

use std::time::Duration;

use hpc_sdk::prelude::*;

use crate::{Lab, release};

/// The controller's requests since the last call, apart from sdiag's own.
fn requests(lab: &Lab) -> u32 {
    let report = lab.out("sdiag; sdiag --reset");
    let lines = report
        .lines()
        .filter(|line| line.trim_start().starts_with("REQUEST_") && !line.contains("STATS_INFO"));
    lines.filter_map(|line| line.split_once("count:")?.1.split(' ').next()?.parse::<u32>().ok()).sum()
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn large_workloads_take_few_requests() {
    let lab = Lab::up("--no-accounting");
    let spec = |number: u64| {
        JobSpec::new("/bin/echo").arg(format!("arg{number}")).queue("gpu").gpus(GpuRequest::new(1)).hold(true)
    };
    let has_light_requests = release().as_str() >= "24.11";
    // A poll that came between two counts would be counted too.
    let mut profile = lab.profile();
    profile.limits.poll_interval = Duration::from_secs(3600);
    for client in lab.clients_with(profile) {
        requests(&lab);
        let sweep: Vec<Job> =
            client.submit_all((0..10_000).map(spec)).await.into_iter().map(Result::unwrap).collect();
        let count = requests(&lab);
        assert!(count <= 12, "{count}");

        let distinct =
            client.submit_all((0..100).map(|number| spec(number).memory(Memory::mib(1000 + number)))).await;
        assert_eq!(requests(&lab), 100);

        client.refresh().await.unwrap();
        let count = requests(&lab);
        assert!(count == 1 || !has_light_requests, "{count}");

        // After a second, a cancel first makes sure that a sample of the ids still means these jobs. By REST, that
        // is two requests for each array in the sample.
        tokio::time::sleep(Duration::from_millis(1100)).await;
        assert!(
            client.cancel_all(sweep.iter().chain(distinct.iter().flatten())).await.iter().all(Result::is_ok)
        );
        let kills = lab.out(r"sdiag | sed -n 's/.*REQUEST_KILL_JOBS.*count:\([0-9]*\).*/\1/p'");
        assert!(kills == "1" || !has_light_requests, "{kills}");
        let count = requests(&lab);
        assert!(count <= 8 || !has_light_requests, "{count}");
    }
}
