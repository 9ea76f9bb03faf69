//! What users have stored must open in every later release. The files under `formats/` never change.

use std::{path::Path, time::Duration};

use hpc_core::{prelude::*, testing::FakeCluster};

fn spec() -> JobSpec {
    let gpus = GpuRequest::new(2).card("a100").memory(Memory::gib(40)).capability(8, 0);
    let spec = JobSpec::new("train")
        .arg("--fast")
        .gpus(gpus)
        .memory(Memory::gib(8))
        .time_limit(Duration::from_secs(600));
    spec.workdir("/work")
        .stdout("log-{id}")
        .env("A", "1")
        .warning(Signal::Usr1, Duration::from_secs(60))
        .key("step-1")
}

#[test]
fn a_spec_and_a_profile_of_format_1_open() {
    let stored = include_str!("formats/spec-1.json");
    assert_eq!(serde_json::from_str::<JobSpec>(stored).unwrap(), spec());
    assert!(
        serde_json::from_str::<JobSpec>(&stored.replace("\"format\":1", "\"format\":99"))
            .unwrap_err()
            .to_string()
            .contains("upgrade")
    );
    let profile: Profile = include_str!("formats/profile-1.toml").parse().unwrap();
    assert_eq!(
        (profile.limits.poll_interval.as_secs(), profile.gpus.cards[0].memory),
        (60, Some(Memory::gib(80)))
    );
}

#[tokio::test]
async fn a_state_folder_and_a_reference_of_format_1_find_their_job() {
    let state = tempfile::tempdir().unwrap();
    let journal = state.path().join(format!("journal/{}@fake", rustix::process::geteuid().as_raw()));
    std::fs::create_dir_all(&journal).unwrap();
    std::fs::write(journal.join("20822.v1.jsonl"), include_str!("formats/journal-1.jsonl")).unwrap();
    let cluster = FakeCluster::new().without_accounting();
    let client = Client::with_profile(cluster.clone(), Profile::default().state_folder(state.path()));

    let by_key = client.submit(spec()).await.unwrap();
    let by_reference = client
        .attach(&serde_json::from_str(include_str!("formats/reference-1.json")).unwrap())
        .await
        .unwrap();
    assert_eq!((&by_key, cluster.all_jobs().len()), (&by_reference, 0));
    assert_eq!(by_reference.wait().await.unwrap().exit_code(), Some(3));
    assert_eq!(by_reference.log_path(Log::Stdout).await.unwrap(), Path::new("/work/log-1"));
}
