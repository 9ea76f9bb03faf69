//! What a key promises, across clients that share a state folder.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use hpc_core::{
    ContentKeys,
    prelude::*,
    testing::{self, FakeCluster, Fault, Run},
};
use tempfile::TempDir;
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);

struct Site {
    cluster: FakeCluster,
    state: TempDir,
}

impl Site {
    /// A new client, as a restarted process would have.
    fn client(&self) -> Client {
        Client::with_profile(self.cluster.clone(), Profile::default().state_folder(self.state.path()))
    }

    fn jobs_queued(&self) -> usize {
        self.cluster.all_jobs().len()
    }

    fn key_folder(&self) -> PathBuf {
        let only_entry = |folder: &Path| files_in(folder).remove(0);
        only_entry(&only_entry(&self.state.path().join("clusters"))).join("keys")
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn on_a_site(test: impl AsyncFnOnce(&Site)) {
    let state = tempfile::tempdir().unwrap();
    testing::replay(async { test(&Site { cluster: FakeCluster::new(), state }).await }).unwrap();
}

fn step(key: &str) -> JobSpec {
    JobSpec::new("work").arg(key).workdir("/work").key(key)
}

#[test]
fn a_conflict_names_the_job_and_the_field() {
    on_a_site(async |site| {
        site.client().submit(step("a")).await.unwrap();
        for (other, named) in [
            (step("a").arg("--more"), "job 1, which differs in `args`"),
            (step("a").memory(Memory::gib(1)).env("A", "1"), "job 1, which differs in `env`, `memory`"),
            (step("a").workdir("/elsewhere"), "job 1, whose `workdir` is /work"),
        ] {
            let error = site.client().submit(other).await.unwrap_err();
            assert!(error.kind() == ErrorKind::KeyConflict && error.to_string().contains(named), "{error}");
        }
        assert_eq!(site.jobs_queued(), 1);
    });
}

#[test]
fn a_key_that_is_repeated_in_a_batch_gives_one_job() {
    on_a_site(async |site| {
        let jobs = site.client().submit_all(["a", "b", "a"].map(step)).await;
        let jobs: Vec<Job> = jobs.into_iter().map(Result::unwrap).collect();
        assert_eq!((&jobs[0], site.jobs_queued()), (&jobs[2], 2));
    });
}

#[test]
fn a_key_is_looked_up_and_forgotten_from_another_client() {
    on_a_site(async |site| {
        let first = site.client().submit_all(["a", "b"].map(step)).await.remove(1).unwrap();
        let client = site.client();
        assert_eq!(client.job_for_key("b").await.unwrap().as_ref(), Some(&first));
        assert_eq!(client.job_for_key("c").await.unwrap(), None);

        assert_eq!(client.forget_keys_of(["b", "c"].map(step)).await.unwrap(), 1);
        assert!(!client.forget_key("b").await.unwrap());
        assert_ne!(site.client().submit(step("b").arg("--other")).await.unwrap(), first);
        assert!(first.wait().await.unwrap().is_success());
    });
}

#[test]
fn a_retry_queues_only_what_ended_without_completing() {
    on_a_site(async |site| {
        site.cluster.script(|spec, _| match spec.args[0].as_str() {
            "fails" if spec.memory.is_none() => Some(Run::out_of_memory(MINUTE)),
            "runs" => Some(Run::completes(DAY)),
            _ => None,
        });
        let steps = ["completes", "fails", "runs"].map(step);
        let before = site.client().submit_all(steps.clone()).await;
        sleep(10 * MINUTE).await;

        let retries = steps.map(|spec| spec.memory(Memory::gib(64)).retry_failed(true));
        let (client, other) = (site.client(), site.client());
        let (after, meanwhile) = tokio::join!(client.submit_all(retries.clone()), other.submit_all(retries));
        let ids = |jobs: &[hpc_core::Result<Job>]| -> Vec<String> {
            jobs.iter().map(|job| job.as_ref().unwrap().id().to_string()).collect()
        };
        assert_eq!(ids(&before), ["1_0", "1_1", "1_2"]);
        assert_eq!(ids(&after), ["1_0", "2", "1_2"]);
        assert_eq!((ids(&meanwhile), site.jobs_queued()), (ids(&after), 4));

        let restarted = site.client().submit_all(["completes", "fails", "runs"].map(step)).await;
        assert_eq!(ids(&restarted), ids(&after));
    });
}

#[test]
fn a_working_directory_is_the_same_however_it_is_spelt() {
    on_a_site(async |site| {
        let spec = JobSpec::new("work").key("a");
        let job = site.client().submit(spec.clone()).await.unwrap();
        for folder in [PathBuf::from("."), std::env::current_dir().unwrap()] {
            assert_eq!(site.client().submit(spec.clone().workdir(folder)).await.unwrap(), job);
        }
    });
}

#[test]
fn every_record_has_its_key() {
    on_a_site(async |site| {
        let job = site.client().submit_all(["a", "b"].map(step)).await.remove(1).unwrap();
        let client = site.client();
        let by_id = client.status([JobId::new(1).task(1)]).await.remove(0).unwrap();
        let history = client.history(std::time::UNIX_EPOCH).await.unwrap();
        for mut records in [by_id, client.list().await.unwrap(), history] {
            assert_eq!(records.pop().unwrap().key.as_deref(), job.key());
        }
    });
}

#[test]
fn a_stored_dependency_never_means_a_later_job_with_its_id() {
    on_a_site(async |site| {
        site.cluster.on("work", [Run::exits(3, MINUTE)]);
        let parent = site.client().submit(step("a")).await.unwrap();
        let stored = serde_json::to_string(&JobSpec::new("next").after(&parent)).unwrap();
        site.cluster.inject(Fault::IdReuse(parent.id().clone()));
        sleep(8 * MINUTE).await;
        let error = site.client().submit(serde_json::from_str(&stored).unwrap()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DependencyFailed);
    });
}

#[test]
fn an_edited_list_queues_only_its_new_entries() {
    on_a_site(async |site| {
        for (lines, total) in [(&["a", "b", "b"][..], 3), (&["new", "b", "a", "b", "b"], 5)] {
            let mut keys = ContentKeys::new("sweep");
            let specs = lines.iter().map(|line| JobSpec::shell(*line).key(keys.key_for(line)));
            assert!(site.client().submit_all(specs).await.iter().all(Result::is_ok));
            assert_eq!(site.jobs_queued(), total);
        }
    });
}

#[test]
fn a_key_lasts_until_30_days_after_its_job_has_ended() {
    on_a_site(async |site| {
        site.cluster.script(|spec, _| (spec.args == ["long"]).then_some(Run::completes(60 * DAY)));
        site.client().submit(step("long")).await.unwrap();
        let mut last_day_held = 0;
        for day in 1..120 {
            sleep(DAY).await;
            let client = site.client();
            // Old keys are cleared out after a submission.
            client.submit(JobSpec::new("daily")).await.unwrap().wait().await.unwrap();
            if client.job_for_key("long").await.unwrap().is_some() {
                last_day_held = day;
            }
            client.shutdown().await;
        }
        assert!((90..105).contains(&last_day_held), "{last_day_held}");
    });
}

#[test]
fn damage_to_the_keys_is_an_error_and_never_a_second_job() {
    type Damage = fn(&Path);
    let damages: [Damage; 4] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, "").unwrap(),
        |file| fs::write(file, &fs::read(file).unwrap()[..40]).unwrap(),
        |file| fs::write(file, fs::read_to_string(file).unwrap().replace('"', "'")).unwrap(),
    ];
    for (damage, extension) in damages.iter().flat_map(|damage| [(damage, "rows"), (damage, "json")]) {
        on_a_site(async |site| {
            site.client().submit(step("a")).await.unwrap();
            for file in files_in(&site.key_folder()) {
                if file.extension().is_some_and(|found| found == extension) {
                    damage(&file);
                }
            }
            let client = site.client();
            let error = client.submit(step("a")).await.unwrap_err();
            assert!(error.to_string().contains("is damaged") && !error.may_have_applied(), "{error}");
            assert_eq!(site.jobs_queued(), 1);
            client.submit(JobSpec::new("no-key")).await.unwrap();
        });
    }
}

#[test]
fn what_a_dying_writer_left_is_not_damage() {
    on_a_site(async |site| {
        let job = site.client().submit(step("a")).await.unwrap();
        for file in files_in(&site.key_folder()) {
            if file.extension().is_some_and(|extension| extension == "rows") {
                fs::write(&file, fs::read_to_string(&file).unwrap() + "0123 {\"tag\":").unwrap();
            }
        }
        assert_eq!(site.client().submit(step("a")).await.unwrap(), job);
    });
}

#[test]
fn a_lock_that_is_never_freed_is_an_error() {
    on_a_site(async |site| {
        site.client().submit(step("a")).await.unwrap();
        let lock = File::options().write(true).open(site.key_folder().join("lock")).unwrap();
        lock.lock().unwrap();
        let error = site.client().submit(step("b")).await.unwrap_err();
        assert!(error.is_temporary() && error.hint().unwrap().contains("Ctrl-Z"), "{error}");
        assert_eq!(site.jobs_queued(), 1);
    });
}

#[test]
fn a_folder_that_cannot_be_written_fails_only_what_has_a_key() {
    on_a_site(async |site| {
        fs::write(site.state.path().join("clusters"), "").unwrap();
        let results = site.client().submit_all([step("a"), JobSpec::new("no-key")]).await;
        assert!(results[0].as_ref().unwrap_err().hint().unwrap().contains("state_folder"));
        assert!(results[1].as_ref().unwrap().wait().await.unwrap().is_success());
    });
}

#[test]
fn clusters_with_one_name_share_neither_keys_nor_jobs() {
    on_a_site(async |site| {
        let namesake = FakeCluster::new();
        let other = Client::with_profile(namesake.clone(), site.client().profile().clone());
        let here = site.client().submit(step("a")).await.unwrap();
        let there = other.submit(step("a")).await.unwrap();
        assert_eq!((here.id(), namesake.all_jobs().len()), (there.id(), 1));

        assert!(other.attach(&here.reference()).await.is_err());
        assert!(other.cancel_all([&here]).await[0].is_err());
        assert!(other.submit(JobSpec::new("next").after(&here)).await.is_err());
        assert!(here.wait().await.unwrap().is_success() && there.wait().await.unwrap().is_success());
    });
}

#[test]
fn a_submission_is_sent_at_most_three_times_in_doubt() {
    on_a_site(async |site| {
        for _ in 0..5 {
            site.cluster.inject(Fault::NeverArrives);
        }
        let error = site.client().submit(step("a")).await.unwrap_err();
        assert!(error.is_temporary() && !error.may_have_applied(), "{error}");
        assert_eq!((site.cluster.faults().len(), site.jobs_queued()), (3, 0));
    });
}

#[test]
fn a_request_that_lands_late_never_runs_and_is_never_shown() {
    on_a_site(async |site| {
        let client = site.client();
        client.submit(step("shows that the nodes reach the folder")).await.unwrap().wait().await.unwrap();
        site.cluster.inject(Fault::LandsLate(DAY));
        let job = client.submit(step("a").label("run")).await.unwrap();
        testing::kill(&client);
        sleep(DAY + MINUTE).await;

        let late = site.cluster.all_jobs().pop().unwrap();
        assert_eq!((late.state, late.started), (JobState::Failed, late.ended));
        assert_eq!(site.client().labelled("run").await.unwrap(), [job]);
    });
}
