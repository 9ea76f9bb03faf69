//! Replies of real clusters, from the folder that `HPC_CORPUS` names.

use hpc_slurm::{
    Action, JobRecord, Node,
    backend::{Control, JobQuery, async_trait},
    prelude::*,
    runner::{Command, CommandRunner, Output},
    testing::{
        ScriptedRunner,
        wiremock::{
            Mock, MockServer, ResponseTemplate,
            matchers::{any, path_regex, query_param},
        },
    },
};

fn file(name: &str) -> String {
    let path = format!("{}/slurm/{name}", std::env::var("HPC_CORPUS").expect("HPC_CORPUS"));
    String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_else(|error| panic!("{path}: {error}")))
        .into_owned()
}

/// A server of the capture's version that answers everything but a ping with it.
async fn serving(name: &str, status: u16) -> (SlurmRest, MockServer) {
    let (server, ping) =
        (MockServer::builder().start().await, ResponseTemplate::new(200).set_body_string("{}"));
    Mock::given(path_regex("ping$")).respond_with(ping).mount(&server).await;
    Mock::given(any())
        .respond_with(ResponseTemplate::new(status).set_body_string(file(name)))
        .mount(&server)
        .await;
    let version = name.split_once("v0.0.").map_or(40, |(_, rest)| rest[..2].parse().unwrap());
    (SlurmRest::new(server.uri()).api_version(version), server)
}

fn line(record: &JobRecord) -> String {
    let gpus: u32 = record.gpus.iter().map(|gpus| gpus.count).sum();
    let reason = record
        .reason
        .as_deref()
        .filter(|_| record.state == JobState::Pending)
        .map(|reason| format!(" {reason}"));
    let more = reason
        .or(record.exit_code.map(|code| format!(" exit {code}")))
        .or((gpus > 0).then(|| format!(" {gpus} GPUs")));
    format!("{} {}{}", record.id, record.state, more.unwrap_or_default())
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_jobs() {
    let cases = "\
        23.02-v0.0.39/slurm-job-running 310 running
        23.02-v0.0.39/slurm-job-pending 326 pending Resources
        23.02-v0.0.39/slurmdb-job-completed 307 completed exit 0
        23.02.7-v0.0.39/slurm-job-gpus-running 78 running 2 GPUs
        23.02.7-v0.0.39/slurmdb-jobs-failed 80 failed
        23.11.4-v0.0.40/slurm-job-gpus-running 78 running 2 GPUs
        23.11.4-v0.0.40/slurmdb-jobs-failed 80 failed exit 3
        23.11.10-v0.0.40/slurm-job-gpus-running 78 running 2 GPUs
        23.11.10-v0.0.40/slurmdb-jobs-failed 80 failed exit 3
        24.05.8-v0.0.41/slurm-job-gpus-running 78 running 2 GPUs
        24.05.8-v0.0.41/slurmdb-jobs-failed 80 failed exit 3
        23.11-v0.0.40/slurm-job-gpus-running 790 running 6 GPUs
        23.11-v0.0.40/slurm-job-gpus-pending 791 pending BeginTime
        23.11-v0.0.40/slurm-job-gpus-multi-types 796 running 2 GPUs
        23.11-v0.0.40/slurmdb-job-failed 510 failed exit 1
        24.05-v0.0.41/slurm-job-gpus-running 9 running 4 GPUs
        24.05-v0.0.41/slurm-job-gpus-pending 2 pending BeginTime
        24.05-v0.0.41/slurm-job-gpus-per-task 14 running 4 GPUs
        24.05-v0.0.41/slurmdb-job-failed 649719 failed exit 1
        25.05-v0.0.43/slurm-job-gpus-running 4751 running 4 GPUs
        25.05-v0.0.43/slurm-job-gpus-pending 4745 pending BeginTime
        25.05-v0.0.43/slurmdb-job-failed 4732 failed exit 1
        25.11-v0.0.44/slurm-job-gpus-running 5557 running 4 GPUs
        25.11-v0.0.44/slurm-job-gpus-pending 4965 pending BeginTime
        25.11-v0.0.44/slurm-job-gpus-multi-nodes 5679 running 8 GPUs
        25.11-v0.0.44/slurmdb-job-failed 5739 failed exit 1
        25.11-v0.0.44/slurmdb-job-timeout 5737 timeout";
    for (name, expected) in cases.lines().filter_map(|case| case.trim().split_once(' ')) {
        let (slurm, _server) = serving(&format!("rest/{name}.json"), 200).await;
        let listing = if name.contains("slurmdb") {
            slurm.history(&JobQuery::mine()).await
        } else {
            slurm.jobs(&JobQuery::mine()).await
        };
        assert_eq!(listing.unwrap().records.iter().map(line).collect::<Vec<_>>(), [expected], "{name}");
    }
    let (slurm, _server) = serving("rest/site-22.05-v0.0.38/jobs.json", 200).await;
    let states: Vec<_> =
        slurm.jobs(&JobQuery::mine()).await.unwrap().records.iter().map(|job| job.state).collect();
    assert_eq!(states, [JobState::Running, JobState::Running, JobState::Completed]);
    // `sacct --json` has the shape of slurmdb's reply.
    for name in ["cli/sacct-23.02.6.json", "cli/sacct-23.11.5.json"] {
        let (slurm, _server) = serving(name, 200).await;
        assert_eq!(line(&slurm.history(&JobQuery::mine()).await.unwrap().records[0]), "4 running 2 GPUs");
    }
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_absences_and_refusals() {
    let query = JobQuery::ids([JobId::new(1)]);
    for release in ["23.02-v0.0.39", "23.11-v0.0.40", "24.05-v0.0.41", "25.05-v0.0.43", "25.11-v0.0.44"] {
        let (slurm, _server) = serving(&format!("rest/{release}/slurm-job-unfound.json"), 404).await;
        assert_eq!(slurm.jobs(&query).await.unwrap(), Default::default());
        if release != "23.02-v0.0.39" {
            let (slurm, _server) = serving(&format!("rest/{release}/slurmdb-job-unfound.json"), 200).await;
            assert_eq!(slurm.history(&query).await.unwrap(), Default::default());
        }
    }
    // Its claims say that it expired in 1970, which on 23.11 is the only way to tell.
    let expired = Token::new("e30.eyJleHAiOjF9.x");
    for (name, status) in [("23.11-v0.0.40", 500), ("25.05-v0.0.43", 511), ("25.11-v0.0.44", 511)] {
        let (slurm, _server) = serving(&format!("rest/{name}/slurm-jwt-expired-token.json"), status).await;
        assert_eq!(slurm.token(expired.clone()).jobs(&query).await.unwrap_err().kind(), ErrorKind::Auth);
    }
    let (slurm, _server) = serving("rest/25.11-v0.0.44/slurm-jwt-missing-headers.txt", 500).await;
    assert_eq!(slurm.jobs(&query).await.unwrap_err().kind(), ErrorKind::Auth);

    let server = MockServer::builder().start().await;
    let reply = |status, name| {
        ResponseTemplate::new(status).set_body_string(file(&format!("rest/25.11-v0.0.44/{name}")))
    };
    Mock::given(path_regex("44/ping")).respond_with(reply(200, "slurm-ping.json")).mount(&server).await;
    Mock::given(any()).respond_with(reply(404, "slurm-not-found.txt")).mount(&server).await;
    assert!(SlurmRest::new(server.uri()).capabilities().await.unwrap().version.unwrap().starts_with("25.11"));
}

/// Each release answers as it did when it was captured, flaws included.
#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_older_servers() {
    for (release, version, has_states, with_flag, unfound) in [
        ("23.02.7", 39, false, "slurmdb-jobs-unfound", Some("slurmdb-jobs-unfound")),
        ("23.11.4", 40, false, "slurmdb-jobs-empty-with-flag", None),
        ("23.11.10", 40, true, "slurmdb-jobs-empty-with-flag", None),
        ("24.05.8", 41, true, "slurmdb-jobs-failed", Some("slurmdb-jobs-unfound")),
    ] {
        let server = MockServer::builder().start().await;
        let reply = |status, name: &str| {
            ResponseTemplate::new(status)
                .set_body_string(file(&format!("rest/{release}-v0.0.{version}/{name}")))
        };
        let states = if has_states {
            reply(200, "slurm-jobs-state.json")
        } else {
            reply(404, "slurm-jobs-state-not-found.txt")
        };
        let mut mocks = vec![
            Mock::given(path_regex("ping$")).respond_with(reply(200, "slurm-ping.json")),
            Mock::given(path_regex("jobs/state")).respond_with(states),
            Mock::given(path_regex("job/78")).respond_with(reply(200, "slurm-job-gpus-running.json")),
        ];
        mocks.extend(unfound.map(|name| {
            Mock::given(query_param("step", "9999")).respond_with(reply(200, &format!("{name}.json")))
        }));
        mocks.push(
            Mock::given(query_param("show_duplicates", "true"))
                .respond_with(reply(200, &format!("{with_flag}.json"))),
        );
        mocks.push(
            Mock::given(query_param("step", "80")).respond_with(reply(200, "slurmdb-jobs-failed.json")),
        );
        for mock in mocks {
            mock.mount(&server).await;
        }
        let slurm = SlurmRest::new(server.uri()).api_version(version);
        let about = slurm.capabilities().await.unwrap();
        assert_eq!((about.version.as_deref(), about.user), (Some(release), None));
        let query = |number| JobQuery::ids([JobId::new(number)]);
        let live = slurm.jobs(&query(78).state_only()).await.unwrap();
        assert_eq!(Vec::from_iter(live.states().map(|(_, state)| state)), [JobState::Running], "{release}");
        assert_eq!(slurm.history(&query(80)).await.unwrap().records[0].state, JobState::Failed);
        if unfound.is_some() {
            assert_eq!(slurm.history(&query(9999)).await.unwrap(), Default::default());
        }
    }
    let (slurm, _server) = serving("rest/23.02.7-v0.0.39/slurm-job-hold-refused.json", 500).await;
    let held = slurm.control(&Control::new(Action::Hold, [JobId::new(79)])).await.unwrap();
    assert!(held[0].as_ref().unwrap_err().reply().unwrap().contains("Missing required field"));
}

/// Nodes with GPUs, GPUs, and GPUs in use.
fn totals(nodes: &[Node]) -> (usize, u32, u32) {
    let gpus = || nodes.iter().flat_map(|node| &node.gpus);
    (
        nodes.iter().filter(|node| !node.gpus.is_empty()).count(),
        gpus().map(|gpus| gpus.total).sum(),
        gpus().map(|gpus| gpus.used).sum(),
    )
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_nodes_and_partitions() {
    let nodes = async |name: &str| {
        let (slurm, _server) = serving(&format!("rest/{name}.json"), 200).await;
        slurm.nodes().await.unwrap()
    };
    for (name, all, with_gpus) in
        [("23.11-v0.0.40", 6, 2), ("24.05-v0.0.41", 100, 0), ("25.05-v0.0.43", 6, 2), ("25.11-v0.0.44", 8, 4)]
    {
        let nodes = nodes(&format!("{name}/slurm-nodes")).await;
        assert_eq!((nodes.len(), totals(&nodes).0), (all, with_gpus), "{name}");
    }
    assert_eq!(nodes("23.02-v0.0.39/slurm-node-idle").await[0].state, hpc_slurm::NodeState::Drained);
    assert_eq!(totals(&nodes("25.05-v0.0.43/slurm-node-with-gpus-model-mixed").await), (1, 4, 1));
    assert_eq!(totals(&nodes("25.11-v0.0.44/slurm-node-with-gpus-mixed").await), (1, 4, 1));
    let site = nodes("site-23.11-v0.0.40/nodes").await;
    let slices = &site.iter().find(|node| node.name == "n0162").unwrap().gpus[0];
    // Two of its 12 nodes are in no partition, so no job can use them.
    assert_eq!((site.len(), totals(&site).0, slices.total, slices.used), (10, 7, 21, 9));

    for (name, expected) in [("23.02-v0.0.39", "batch debug interactive"), ("25.11-v0.0.44", "normal gpu")] {
        let (slurm, _server) = serving(&format!("rest/{name}/slurm-partitions.json"), 200).await;
        assert_eq!(
            slurm.queues().await.unwrap().into_iter().map(|queue| queue.name).collect::<Vec<_>>().join(" "),
            expected
        );
    }
    let runner =
        ScriptedRunner::new().reply("scontrol", Output::new(0, file("cli/scontrol-partitions-site.txt"), ""));
    let queues = Slurm::new().runner(runner).queues().await.unwrap();
    let default = queues.iter().find(|queue| queue.is_default).unwrap();
    assert_eq!((queues.len(), default.name.as_str(), default.is_open), (15, "batch", false));
}

/// Captured values, put in the columns that a command asks for.
#[derive(Debug)]
struct Recast(Vec<Vec<(&'static str, String)>>);

impl Recast {
    fn slurm(text: &str, headings: &'static str, split: fn(&str) -> Vec<&str>) -> Slurm {
        let rows = text.lines().map(|line| {
            headings.split(' ').zip(split(line).into_iter().map(Into::into)).collect::<Vec<(_, String)>>()
        });
        let repeated = rows.enumerate().flat_map(|(at, row)| {
            let count = if row[0].0 == "Nodes" { row[0].1.parse().unwrap() } else { 1 };
            (0..count).map(move |node| [row.clone(), vec![("NodeList", format!("n{at}-{node}"))]].concat())
        });
        Slurm::new().runner(Self(repeated.collect()))
    }
}

#[async_trait]
impl CommandRunner for Recast {
    async fn run(&self, command: &Command) -> hpc_slurm::Result<Output> {
        let option = |name| command.args.iter().find_map(|arg| arg.strip_prefix(name));
        let Some(format) = option("--Format=").or(option("--format=")) else {
            return Ok(Output::new(1, "", ""));
        };
        let cell = |row: &Vec<(&str, String)>, field: &str| {
            let (name, mark) =
                field.split_once(':').unwrap_or((field, option("--delimiter=").unwrap_or_default()));
            row.iter()
                .find(|(heading, _)| *heading == name)
                .map(|(_, value)| value.clone())
                .unwrap_or_default()
                + mark
        };
        let rows = self
            .0
            .iter()
            .map(|row| format.split(',').map(|field| cell(row, field)).collect::<String>() + "\n");
        Ok(Output::new(0, rows.collect::<String>(), ""))
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_values_of_sinfo_and_sacct() {
    let nodes = async |name: &str, headings| {
        Recast::slurm(&file(&format!("cli/sinfo-{name}.txt")), headings, |line| {
            line.split_whitespace().collect()
        })
        .nodes()
        .await
        .unwrap()
    };
    for (name, all, used) in [
        ("used-20.11.8", 48, 7),
        ("used-21.08.5", 16, 0),
        ("used-25.05", 4232, 4226),
        ("used-25.11.1-1", 101, 77),
        ("truncated-23.11.10", 10, 0),
    ] {
        let totals = totals(&nodes(&format!("gres-{name}"), "Nodes Gres GresUsed").await);
        assert_eq!((totals.1, totals.2), (all, used), "{name}");
    }
    let headings = "NodeList - Memory CPUsState StateComplete Partition Gres GresUsed";
    assert_eq!(totals(&nodes("nodes-25.05.3", headings).await), (5, 20, 6));
    assert_eq!(
        nodes("nodes-two-types-25.11.2", headings).await[0]
            .gpus
            .iter()
            .map(|gpus| gpus.used)
            .collect::<Vec<_>>(),
        [0, 1]
    );
    let mut site = nodes("nodes-site-gres", "NodeList Gres GresUsed StateComplete").await;
    assert_eq!((site.len(), totals(&site).1, totals(&site).2), (298, 664, 627));
    site.retain(|node| node.state != hpc_slurm::NodeState::Drained);
    assert_eq!((totals(&site).1, totals(&site).2), (656, 621));

    let headings = "JobID - User - State Start End - - - - - - ExitCode - MaxRSS - - - - - - Submit - - - - NodeList Partition AllocTRES - JobName";
    let text = file("cli/sacct-site-2025.txt");
    let listing = Recast::slurm(&text, headings, |line| line.split('|').collect())
        .history(&JobQuery::mine())
        .await
        .unwrap();
    let count = |state| listing.records.iter().filter(|record| record.state == state).count();
    assert_eq!(
        [JobState::Completed, JobState::Running, JobState::Timeout, JobState::Failed].map(count),
        [49, 32, 3, 2]
    );
    assert!(
        listing.unreadable.is_empty() && count(JobState::Pending) >= 31 && count(JobState::Cancelled) >= 5
    );
}
