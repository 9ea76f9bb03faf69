//! What users have stored must open in every later release. The files under `formats/` never change.

use std::{fs, path::Path, process::Command, time::Duration};

use hpc_core::{
    ContentKeys,
    prelude::*,
    testing::{self, FakeCluster},
};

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
    fs::create_dir_all(&journal).unwrap();
    fs::write(journal.join("20822.v1.jsonl"), include_str!("formats/journal-1.jsonl")).unwrap();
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

/// `state-1` is the folder that 0.1.0 left on Slurm after a list with the key `sweep`, the keys `one` and `held`, and a
/// cancel of the last. The cluster here has never heard of those jobs, so all that is known of them comes from there.
#[test]
fn a_whole_state_folder_of_format_1_gives_the_same_jobs() {
    let state = tempfile::tempdir().unwrap();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/state-1/.");
    assert!(Command::new("cp").arg("-R").arg(stored).arg(state.path()).status().unwrap().success());
    let journals = state.path().join("journal");
    let own = format!("{}@fake", rustix::process::geteuid().as_raw());
    fs::rename(journals.join("root@lab"), journals.join(own)).unwrap();

    let edited_list = ["exit 5", "exit 0", "exit 3", "exit 0"];
    let mut keys = ContentKeys::new("sweep");
    let mut specs = edited_list.map(|line| JobSpec::shell(line).key(keys.key_for(line))).to_vec();
    specs.push(JobSpec::new("sh").args(["-c", "exit 7"]).key("one"));
    specs.push(JobSpec::new("true").hold(true).key("held"));
    specs.push(JobSpec::shell("exit 3").key("sweep:2"));
    let expected = [
        ("1_3", JobState::Failed, Some(5)),
        ("1_0", JobState::Completed, Some(0)),
        ("1_1", JobState::Failed, Some(3)),
        ("1_2", JobState::Completed, Some(0)),
        ("2", JobState::Failed, Some(7)),
        ("3", JobState::Cancelled, None),
        ("1_1", JobState::Failed, Some(3)),
    ];

    let check = async {
        let cluster = FakeCluster::new().without_accounting();
        // The second client finds the journal taken in and the receipts gone.
        for _ in 0..2 {
            let client = Client::with_profile(cluster.clone(), Profile::default().state_folder(state.path()));
            for (job, expected) in client.submit_all(specs.clone()).await.into_iter().zip(expected) {
                let outcome = job.unwrap().wait().await.unwrap();
                let id = outcome.record().id.to_string();
                assert_eq!((id.as_str(), outcome.state(), outcome.exit_code()), expected);
            }
            assert_eq!(client.labelled("old").await.unwrap().len(), 6);
            let log = client.job_for_key("one").await.unwrap().unwrap().log_path(Log::Stdout).await.unwrap();
            assert_eq!(log, Path::new("/tmp/sweep/slurm-2.out"));
            let mut keys = ContentKeys::new("sweep");
            let changed = edited_list.map(|line| JobSpec::shell(line).queue("gpu").key(keys.key_for(line)));
            for result in client.submit_all(changed).await {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::KeyConflict);
            }
            let conflict = client.submit(JobSpec::new("other").key("one")).await.unwrap_err();
            assert_eq!((conflict.kind(), cluster.all_jobs().len()), (ErrorKind::KeyConflict, 0));
        }
    };
    testing::replay(check).unwrap();
}
