//! A scheduler that the SDK has never heard of, as a backend from another crate would bring it.

mod backend;
mod server;

use hpc_core::{
    Client, ErrorKind, GpuMode, GpuRequest, JobSpec, JobState, Log, Memory, Native, Profile,
    conformance_suite, diagnosis::Cause, testing::conformance::Target,
};

use crate::{
    backend::{PBS, Pbs},
    server::Server,
};

mod conformance {
    use super::*;
    conformance_suite!(Target::new(|| Pbs::new(Server::start())));
}

/// A backend that can only submit, list and cancel.
mod conformance_with_no_features {
    use super::*;

    fn bare() -> Pbs {
        let mut pbs = Pbs::new(Server::start());
        pbs.rules.features.clear();
        pbs
    }
    conformance_suite!(Target::new(bare));
}

fn client_with(profile: &str) -> Client {
    let profile: Profile =
        format!("keeps_state = false\nlimits.poll_interval = \"100ms\"\n{profile}").parse().unwrap();
    Client::with_profile(Pbs::new(Server::start()), profile)
}

fn quiet(command: &str) -> JobSpec {
    JobSpec::shell(command).stdout("/dev/null")
}

#[tokio::test]
async fn ids_are_spelt_its_own_way() {
    let client = client_with("");
    let array = client.submit(quiet("true").array("0,3".parse().unwrap()).hold(true)).await.unwrap();
    let task = array.tasks().remove(1);
    assert_eq!([array.id().to_string(), task.id().to_string()], ["12.server", "12[3].server"]);

    let id = client.parse_id("12[3].server").await.unwrap();
    assert_eq!(client.list().await.unwrap()[1].id.to_string(), "12[3].server");
    assert_eq!(client.parse_id("12[3].elsewhere").await.unwrap_err().kind(), ErrorKind::Invalid);
    let unknown = client.job(client.parse_id("99").await.unwrap()).await.unwrap_err();
    assert!(unknown.to_string().contains("job 99.server"), "{unknown}");
    client.job(id).await.unwrap().cancel().await.unwrap();
    assert_eq!(task.wait().await.unwrap().id().to_string(), "12[3].server");
    assert_eq!(serde_json::to_string(task.id()).unwrap(), r#""12_3""#);
}

#[tokio::test]
async fn its_own_options_are_passed_on_and_others_refused() {
    let client = client_with("gpus.options = [\"-l place=scatter\"]");
    let spec = quiet("true").gpus(GpuRequest::new(1)).native(Native::new(PBS, "-p").value("5"));
    let request = client.preview(spec.clone()).await.unwrap().request;
    assert!(request.ends_with("-l ngpus=1 -p 5 -l place=scatter"), "{request}");
    assert_eq!(serde_json::from_str::<JobSpec>(&serde_json::to_string(&spec).unwrap()).unwrap(), spec);

    let commented = client.submit(quiet("true").native(Native::new(PBS, "-c").value("mine"))).await.unwrap();
    assert!(commented.status().await.unwrap().comment.unwrap().starts_with("mine hpc:"));
    for (spec, field) in [
        (spec.clone().native(Native::lsf("-p")), "native"),
        (spec.clone().native(Native::new(hpc_core::Family::Named("Flux"), "-p")), "native"),
        (spec.clone().qos("high"), "qos"),
        (spec.gpus(GpuRequest::new(1).mode(GpuMode::Shared)), "gpus.mode"),
    ] {
        let refusal = client.submit(spec).await.unwrap_err();
        assert_eq!((refusal.kind(), refusal.field()), (ErrorKind::Unsupported, Some(field)));
        assert!(refusal.to_string().contains("PBS"), "{refusal}");
    }
}

#[tokio::test]
async fn gpus_are_selected_by_memory() {
    let client = client_with("");
    let with = |gpus: GpuRequest| client.submit(quiet("true").gpus(gpus));
    for (gib, node) in [(10, "small"), (40, "large")] {
        let job = with(GpuRequest::new(2).memory(Memory::gib(gib))).await.unwrap();
        assert_eq!(job.wait().await.unwrap().record().nodes, [node]);
    }
    let too_large = with(GpuRequest::new(1).memory(Memory::gib(100))).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::Unsatisfiable);
    // It can be told neither a card nor nodes to stay off, so the job might get the other one.
    assert_eq!(with(GpuRequest::new(1).card("t4")).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn its_reasons_and_checks_are_used() {
    let client = client_with("");
    let first = client.submit(quiet("true").hold(true)).await.unwrap();
    let second = client.submit(quiet("true").after(&first)).await.unwrap();
    while second.status().await.unwrap().reason.is_none() {
        tokio::task::yield_now().await;
    }
    assert_eq!(second.why().await.unwrap().cause, Cause::Dependency);
    let findings = client.doctor(None).await;
    assert_eq!(
        [&findings[0].summary, &findings.last().unwrap().summary],
        ["PBS answers", "this server needs no licence"]
    );
}

/// The state folder has to be the default one, so this runs itself again with another home for that.
#[tokio::test]
async fn keys_survive_a_restart_with_default_settings() {
    let Some(folder) = std::env::var_os("PBS_TEST_FOLDER") else {
        let folder = tempfile::tempdir().unwrap();
        let again = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "keys_survive_a_restart_with_default_settings"])
            .envs([("PBS_TEST_FOLDER", folder.path()), ("XDG_STATE_HOME", folder.path())])
            .output()
            .unwrap();
        let output = String::from_utf8_lossy(&again.stdout);
        return assert!(output.contains(" 1 passed"), "{output}");
    };
    let server = Server::start();
    let specs = ["a", "b"].map(|key| JobSpec::new("echo").arg(key).key(key).workdir(&folder));
    let first = Client::new(Pbs::new(server.clone()));
    first.submit_all(specs.clone()).await;
    hpc_core::testing::kill(&first);

    let again = Client::new(Pbs::new(server.clone())).submit_all(specs).await.remove(1).unwrap();
    assert_eq!((again.id().to_string(), server.qstat().len()), ("12[1].server".into(), 2));
    assert_eq!(again.wait().await.unwrap().state(), JobState::Completed);
    assert_eq!(again.logs(Log::Stdout).await.unwrap(), "b\n");
    assert!(again.log_path(Log::Stdout).await.unwrap().ends_with("pbs-12_1.out"));
}
