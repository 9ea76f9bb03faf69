//! What is sent to releases of slurmrestd that the lab does not have, and to proxies.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hpc_slurm::{
    Action, Submission,
    backend::{Control, JobQuery},
    prelude::*,
    testing::wiremock::{
        Mock, MockServer, ResponseTemplate,
        matchers::{any, header, path_regex},
    },
};
use serde_json::{Value, json};

/// A server of one API version, at which array 41 has two running tasks and someone else has job 7.
async fn server(release: &str, version: u8) -> (SlurmRest, MockServer) {
    let server = MockServer::builder().start().await;
    let task = |number, index| json!({"job_id": number, "array_job_id": 41, "array_task_id": index, "job_state": "RUNNING", "user_name": "user1"});
    let reply = json!({
        "meta": {"slurm": {"release": release}, "client": {"user": "root"}},
        "jobs": [task(42, 0), task(41, 1), {"job_id": 7, "job_state": "RUNNING", "user_name": "root"}],
    });
    let served = path_regex(format!("v0.0.{version}/(ping|job/|jobs$)"));
    Mock::given(served).respond_with(ResponseTemplate::new(200).set_body_json(reply)).mount(&server).await;
    Mock::given(any()).respond_with(ResponseTemplate::new(404)).mount(&server).await;
    (SlurmRest::new(server.uri()), server)
}

/// Each request of one method, without its version.
async fn sent(server: &MockServer, method: &str) -> Vec<String> {
    let mut requests = server.received_requests().await.unwrap();
    requests.retain(|request| request.method == method && !request.url.path().ends_with("ping"));
    let line = |request: &hpc_slurm::testing::wiremock::Request| {
        let path = request.url.as_str().split_once("v0.0.").unwrap().1;
        format!("{}{}", &path[3..], String::from_utf8_lossy(&request.body))
    };
    requests.iter().map(line).collect()
}

fn token(claims: &Value) -> Token {
    Token::new(format!("e30.{}.x", URL_SAFE_NO_PAD.encode(claims.to_string())))
}

#[tokio::test]
async fn a_task_is_named_as_its_release_needs() {
    let usr1 = Action::Signal(Signal::Usr1);
    for (release, version, action, index, expected) in [
        ("23.02.7", 39, Action::Cancel, 0, Some("job/42")),
        ("23.02.7", 39, Action::Cancel, 1, None),
        ("23.11.4", 40, Action::Cancel, 1, Some("job/41?flags=ARRAY_TASK")),
        ("23.11.4", 40, usr1, 1, None),
        ("24.05.8", 41, usr1, 1, Some("job/41?signal=USR1&flags=BATCH_JOB&flags=ARRAY_TASK")),
        ("24.11.5", 40, Action::Cancel, 1, Some("job/41_1")),
    ] {
        let (slurm, server) = server(release, version).await;
        let results = slurm.control(&Control::new(action, [JobId::new(41).task(index)])).await.unwrap();
        assert_eq!(sent(&server, "DELETE").await, Vec::from_iter(expected), "{release}");
        assert_eq!(results[0].is_ok(), expected.is_some());
    }
}

#[tokio::test]
async fn history_has_no_flag_on_23_11() {
    for (release, expected) in [
        ("23.11.4", &["jobs?step=1", "jobs?step=2"][..]),
        ("23.11.10", &["jobs?step=1&step=2"]),
        ("24.05.8", &["jobs?show_duplicates=true&step=1&step=2"]),
    ] {
        let (slurm, server) = server(release, 40).await;
        slurm.history(&JobQuery::ids([1, 2].map(JobId::new))).await.unwrap();
        let mut requests = sent(&server, "GET").await;
        requests.sort();
        assert_eq!(requests, expected);
    }
}

#[tokio::test]
async fn a_server_without_the_light_query_is_asked_for_it_once() {
    let (slurm, server) = server("23.11.4", 40).await;
    for _ in 0..2 {
        assert_eq!(
            slurm.jobs(&JobQuery::ids([JobId::new(41)]).state_only()).await.unwrap().states().count(),
            2
        );
    }
    assert_eq!(sent(&server, "GET").await, ["jobs/state/?job_id=41", "job/41", "job/41"]);
}

#[tokio::test]
async fn nothing_that_kills_23_02_is_sent() {
    let (slurm, server) = server("23.02.7", 39).await;
    for (name, value) in [("--nice", "5"), ("-m", "cyclic")] {
        let spec = JobSpec::new("work").native(Native::slurm(name).value(value));
        let submission = Submission::resolve(spec, &Slurm::rules(), &Profile::default(), None).unwrap();
        assert_eq!(slurm.submit(&submission).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    slurm.control(&Control::new(Action::Hold, [JobId::new(7)])).await.unwrap();
    assert_eq!(sent(&server, "POST").await, [r#"job/7{"environment":["UNUSED=1"],"hold":true}"#]);
}

#[tokio::test]
async fn the_caller_is_not_taken_for_root() {
    let (slurm, server) = server("24.05.8", 41).await;
    let own_jobs =
        async |slurm: SlurmRest| slurm.jobs(&JobQuery::mine()).await.map(|jobs| jobs.records.len());
    let by_claim = slurm.token(token(&json!({"login": "user1", "iss": "site"})));
    assert_eq!(own_jobs(by_claim.clone()).await, Ok(2));
    assert_eq!(by_claim.capabilities().await.unwrap().user, None);

    let behind_proxy = by_claim.token(Token::new("opaque")).bearer(true);
    assert!(own_jobs(behind_proxy.clone()).await.unwrap_err().hint().unwrap().contains("`user`"));
    let reply = ResponseTemplate::new(200).set_body_json(json!({"jobs": []}));
    Mock::given(header("Authorization", "Bearer opaque"))
        .respond_with(reply)
        .with_priority(1)
        .mount(&server)
        .await;
    assert_eq!(own_jobs(behind_proxy.user("user1")).await, Ok(0));
}

#[tokio::test]
async fn a_signal_reaches_a_task_while_others_wait() {
    let (slurm, server) = server("23.02.7", 38).await;
    let refusal =
        json!({"errors": [{"error": "Job can not be altered now, try again later", "error_number": 2020}]});
    let answer = ResponseTemplate::new(500).set_body_json(refusal);
    Mock::given(path_regex("job/41")).respond_with(answer).with_priority(1).mount(&server).await;
    let signal = async |id| slurm.control(&Control::new(Action::Signal(Signal::Usr1), [id])).await;
    assert!(signal(JobId::new(41).task(0)).await.unwrap()[0].is_ok());
    assert!(signal(JobId::new(41)).await.unwrap_err().is_temporary());
}
