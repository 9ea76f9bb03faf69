//! Output of real LSF clusters, from the folder that `HPC_CORPUS` names.

use std::time::Duration;

use hpc_lsf::{
    Action, JobRecord, Submission,
    backend::{Control, JobQuery},
    prelude::*,
    runner::Output,
    testing::ScriptedRunner,
};
use serde_json::{Value, json};

fn file(name: &str) -> String {
    std::fs::read_to_string(format!("{}/lsf/{name}", std::env::var("HPC_CORPUS").expect("HPC_CORPUS")))
        .unwrap()
}

fn printing(command: &str, text: &str) -> Lsf {
    Lsf::new().runner(ScriptedRunner::new().reply(command, Output::new(0, text, "")))
}

fn failing(command: &str, name: &str) -> Lsf {
    Lsf::new().runner(ScriptedRunner::new().reply(command, Output::new(255, "", file(name))))
}

fn gpus(record: &JobRecord) -> u32 {
    record.gpus.iter().map(|gpus| gpus.count).sum()
}

/// Some captures did not ask for the id or the state, as we always do.
async fn listed(name: &str) -> Vec<JobRecord> {
    let mut reply: Value = serde_json::from_str(&file(&format!("bjobs-json_{name}.json"))).unwrap();
    for row in reply["RECORDS"].as_array_mut().unwrap().iter_mut().filter_map(Value::as_object_mut) {
        row.entry("JOBID").or_insert("1".into());
        row.entry("STAT").or_insert("RUN".into());
        if let Some(slots) = row.remove("ALLOC_SLOT") {
            row.entry("EXEC_HOST").or_insert(slots);
        }
    }
    printing("bjobs", &reply.to_string()).jobs(&JobQuery::mine()).await.unwrap().records
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_bjobs() {
    let job = listed("gpu-two-hosts").await.remove(0);
    assert_eq!(
        (job.id.to_string(), job.state, job.nodes.len(), gpus(&job), job.ended),
        ("321".into(), JobState::Running, 2, 4, None)
    );
    assert_eq!(listed("gpu-mig").await.iter().map(gpus).collect::<Vec<_>>(), [2, 4, 2]);
    assert_eq!(listed("running").await[0].stdout, Some("/home/user1/output.24520".into()));
    let (held, killed) = (listed("held").await.remove(0), listed("killed-by-owner").await.remove(0));
    assert_eq!(
        (held.state, held.started, killed.state, killed.exit_code),
        (JobState::Held, None, JobState::Cancelled, None)
    );
    let finished = listed("finished").await;
    assert_eq!(
        [JobState::Failed, JobState::Completed]
            .map(|state| finished.iter().filter(|job| job.state == state && job.ended.is_some()).count()),
        [3, 3]
    );
    assert_eq!(
        failing("bjobs", "bjobs-error_lsf-down.txt").jobs(&JobQuery::mine()).await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_history() {
    let past = async |name: &str| {
        printing(&name[..5], &file(name)).history(&JobQuery::mine()).await.unwrap().records.remove(0)
    };
    let ran = |job: &JobRecord| job.ended.unwrap().duration_since(job.started.unwrap()).unwrap().as_secs();
    let job = past("bhist-l_exit-42.txt").await;
    assert_eq!((job.id.number(), job.state, job.exit_code, ran(&job)), (2212, JobState::Failed, Some(42), 5));
    let job = past("bhist-l-gpu_h100-done.txt").await;
    assert_eq!(
        (job.state, job.nodes.concat(), gpus(&job), ran(&job)),
        (JobState::Completed, "p1-r01-n4".into(), 8, 4601)
    );
    let job = past("bacct-l-UF-gpu_amd.txt").await;
    assert_eq!((job.id.number(), job.state, job.nodes.len(), ran(&job)), (3, JobState::Completed, 2, 35));
    assert_eq!(gpus(&job), 4);
    let job = past("bacct-l_done.txt").await;
    assert_eq!(
        (job.state, job.cpu_time, job.peak_memory),
        (JobState::Completed, Some(Duration::from_millis(3370)), Some(Memory::mib(12)))
    );
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_bsub_and_bkill() {
    let job = Submission::resolve(JobSpec::new("work"), &Lsf::rules(), &Profile::default(), None).unwrap();
    assert_eq!(
        printing("bsub", &file("bsub_default-queue.txt")).submit(&job).await.unwrap().id.number(),
        51662
    );
    let accepted = printing("bsub", &file("bsub_esub-notices.txt")).submit(&job).await.unwrap();
    assert_eq!((accepted.id.number(), accepted.notes.len()), (25_811_003, 3));
    for (name, is_temporary) in
        [("no-such-queue", false), ("select-syntax", false), ("esub", false), ("non-lsf-host", true)]
    {
        let name = format!("bsub-error_{name}.txt");
        let error = failing("bsub", &name).submit(&job).await.unwrap_err();
        assert_eq!(
            (error.is_temporary(), error.may_have_applied(), error.reply()),
            (is_temporary, false, Some(file(&name).trim()))
        );
    }
    let cancel = Control::new(Action::Cancel, [JobId::new(764_254_593)]);
    assert_eq!(printing("bkill", &file("bkill_accepted.txt")).control(&cancel).await.unwrap(), [Ok(())]);
    let about = printing("lsid", &file("lsid_community-edition.txt")).capabilities().await.unwrap();
    assert_eq!((about.version.as_deref(), about.cluster.as_str()), (Some("10.1.0.15"), "test-cluster"));
}

#[tokio::test]
#[ignore = "needs HPC_CORPUS"]
async fn corpus_inventory() {
    let cards = async |command: &str, name: &str| {
        let text = file(name);
        let hosts = text
            .lines()
            .skip(1)
            .filter(|line| !line.starts_with(' '))
            .filter_map(|line| line.split(' ').next());
        let hosts = json!({"RECORDS": hosts.map(|host| json!({"HOST_NAME": host, "STATUS": "ok"})).collect::<Vec<_>>()});
        let runner = ScriptedRunner::new()
            .reply("bhosts -json", Output::new(0, hosts.to_string(), ""))
            .reply(command, Output::new(0, text, ""));
        let line = |gpus: hpc_lsf::NodeGpus| {
            let known = [
                gpus.memory.map(|size| format!(" {size:#}")),
                gpus.capability.map(|capability| format!(" {capability}")),
                gpus.vendor.map(|vendor| format!(" {vendor}")),
            ];
            format!(
                "{}/{} {}{}",
                gpus.used,
                gpus.total,
                gpus.card.unwrap(),
                known.into_iter().flatten().collect::<String>()
            )
        };
        Lsf::new()
            .runner(runner)
            .nodes()
            .await
            .unwrap()
            .into_iter()
            .flat_map(|node| node.gpus)
            .map(line)
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(cards("lshosts -gpu", "lshosts-gpu_v100.txt").await, "0/1 TeslaV100_PCIE_ 7.0");
    assert_eq!(
        cards("lshosts -gpu", "lshosts-gpu_nvidia-and-amd.txt").await,
        "0/4 TeskaK20c nvidia, 0/2 TeskaK80c nvidia, 0/2 TeskaK20c nvidia, 0/2 Vega10_RadeonIn amd"
    );
    assert_eq!(cards("lsload -gpuload", "lsload-gpuload_v100-busy.txt").await, "0/1 TeslaV100_P 31.7G");
    assert_eq!(cards("lsload -gpuload", "lsload-gpuload-w_t4.txt").await, "0/1 TeslaT4 15G");
    assert_eq!(cards("bhosts -gpu", "bhosts-gpu-w_h100.txt").await, "8/8 NVIDIAH10080GBHBM3");
    assert_eq!(cards("bhosts -gpu", "bhosts-gpu_h100-truncated.txt").await, "1/2 NVIDIAH10080GBH");
    assert_eq!(cards("bhosts -gpu", "bhosts-gpu_no-gpus.txt").await, "");

    let nodes = printing("bhosts -json", &file("bhosts-json.json")).nodes().await.unwrap();
    assert_eq!(
        nodes.iter().map(|node| (node.state, node.cpus_used)).collect::<Vec<_>>(),
        [(hpc_lsf::NodeState::Up, 0); 2]
    );
    assert_eq!(
        printing("bqueues", &file("bqueues-json.json"))
            .queues()
            .await
            .unwrap()
            .iter()
            .filter(|queue| queue.is_open)
            .count(),
        9
    );
}
