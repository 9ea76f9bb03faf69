//! What goes wrong between a client and slurmrestd.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hpc_slurm::{
    Error,
    backend::JobQuery,
    prelude::*,
    testing::{
        MockSlurmrestd,
        wiremock::{
            Mock, MockServer, ResponseTemplate,
            matchers::{any, header, path_regex},
        },
    },
};
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
};

fn jwt(seconds_left: i64) -> String {
    let claims =
        json!({"sun": "user1", "exp": UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + seconds_left});
    format!("e30.{}.s3cret", URL_SAFE_NO_PAD.encode(claims.to_string()))
}

fn refused_token() -> ResponseTemplate {
    ResponseTemplate::new(511)
        .set_body_json(json!({"errors": [{"error_number": 1007, "error": "Protocol authentication error"}]}))
}

async fn replying(path: &str, reply: ResponseTemplate) -> MockSlurmrestd {
    let server = MockSlurmrestd::start().await;
    Mock::given(path_regex(path)).respond_with(reply).mount(server.server()).await;
    server
}

async fn failure(slurm: SlurmRest) -> Error {
    slurm.jobs(&JobQuery::mine()).await.unwrap_err()
}

#[tokio::test]
async fn each_fault_has_its_own_error_and_changes_no_state() {
    let faults = [
        (refused_token(), ErrorKind::Auth, "credentials"),
        (ResponseTemplate::new(401).set_body_string("Authentication failure"), ErrorKind::Auth, "credentials"),
        (ResponseTemplate::new(502).set_body_string("<html>Bad Gateway for mock-token</html>"), ErrorKind::Unavailable, "web page"),
        (ResponseTemplate::new(200).set_body_string("<html>Sign in</html>"), ErrorKind::Protocol, "web page"),
        (ResponseTemplate::new(200).set_body_string(r#"{"jobs": [{"job_id": 1, "job_st"#), ErrorKind::Protocol, "incomplete"),
        (ResponseTemplate::new(200).set_body_string("{}"), ErrorKind::Protocol, "unknown shape"),
        (
            ResponseTemplate::new(200).set_body_json(json!({"jobs": [], "errors": [{"error_number": 1800, "error": "Unable to contact slurm controller (connect failure)"}]})),
            ErrorKind::Unavailable,
            "cannot be reached",
        ),
    ];
    for (reply, kind, words) in faults {
        let server = MockSlurmrestd::start().await;
        let client = server.client();
        let job = client.submit(JobSpec::new("work")).await.unwrap();
        Mock::given(any()).respond_with(reply).mount(server.server()).await;
        let error = client.refresh().await.unwrap_err();
        assert!(error.kind() == kind && error.cause_text().contains(words), "{error:?}");
        assert!(!format!("{error:?} {client:?} {:?}", server.scheduler()).contains("mock-token"));
        assert_eq!(job.state(), JobState::Pending);
    }
}

#[tokio::test]
async fn a_wrong_address_or_version_is_named() {
    assert!(failure(SlurmRest::new("localhost:6820")).await.cause_text().contains("not a URL"));
    let server = MockSlurmrestd::start().await;
    assert!(
        failure(server.scheduler().api_version(40)).await.cause_text().contains("does not serve API v0.0.40")
    );
    assert!(
        failure(SlurmRest::new(server.server().uri() + "/slurm"))
            .await
            .cause_text()
            .contains("any API version")
    );
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(
        failure(SlurmRest::new(format!("unix:{}/none", folder.path().display()))).await.kind(),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn a_token_is_replaced_after_a_refusal_and_before_it_expires() {
    let (server, asked) = (MockSlurmrestd::start().await, Arc::new(AtomicU32::new(0)));
    Mock::given(header("X-SLURM-USER-TOKEN", "stale"))
        .respond_with(refused_token())
        .mount(server.server())
        .await;
    let count = asked.clone();
    let source = move || {
        std::future::ready(Ok(["stale".to_owned(), jwt(1), jwt(3600)]
            [count.fetch_add(1, Ordering::Relaxed) as usize]
            .clone()))
    };
    let slurm = server.scheduler().token(Token::from_fn(source));
    slurm.queues().await.unwrap();
    tokio::time::sleep(Duration::from_millis(1100)).await;
    slurm.queues().await.and(slurm.queues().await).unwrap();
    assert_eq!(asked.load(Ordering::Relaxed), 3);

    let refusing = replying("ping", refused_token()).await;
    assert_eq!(
        failure(refusing.scheduler().token(Token::new(jwt(-5)))).await.cause_text(),
        "the token has expired"
    );
}

#[tokio::test]
async fn tokens_come_from_files_and_commands() {
    let (server, file) = (MockSlurmrestd::start().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(file.path(), "\u{feff}SLURM_JWT=abc\r\n").unwrap();
    for token in [Token::from_file(file.path()), Token::from_command("echo", ["SLURM_JWT=abc"])] {
        server.scheduler().token(token).queues().await.unwrap();
    }
    assert!(
        server
            .server()
            .received_requests()
            .await
            .unwrap()
            .iter()
            .all(|request| request.headers["X-SLURM-USER-TOKEN"] == "abc")
    );
}

#[tokio::test]
async fn a_token_never_follows_a_redirect() {
    let elsewhere = MockServer::builder().start().await;
    let server = replying("", ResponseTemplate::new(307).insert_header("Location", elsewhere.uri())).await;
    assert!(failure(server.scheduler()).await.cause_text().contains("redirects"));
    assert!(elsewhere.received_requests().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_job_whose_gpus_were_ignored_is_cancelled() {
    let reply = json!({"job_id": 7, "warnings": [{"description": "Ignoring unknown field \"tres_per_node\" of type string"}]});
    let server = replying("submit", ResponseTemplate::new(200).set_body_json(reply)).await;
    Mock::given(path_regex("job/7$"))
        .respond_with(ResponseTemplate::new(200).set_body_string("{}"))
        .expect(1)
        .mount(server.server())
        .await;
    let error = server.client().submit(JobSpec::new("work").gpus(GpuRequest::new(1))).await.unwrap_err();
    assert!(error.cause_text().contains("job 7 has been cancelled"), "{error}");
}

#[tokio::test]
async fn a_success_may_carry_errors() {
    let reply = json!({"job_id": 7, "errors": [{"error_code": 2042, "error": "Job is in held state"}]});
    let server = replying("submit", ResponseTemplate::new(200).set_body_json(reply)).await;
    assert_eq!(server.client().submit(JobSpec::new("work").hold(true)).await.unwrap().id().number(), 7);
}

#[tokio::test]
async fn a_name_that_is_not_utf8_spoils_nothing() {
    let body = b"{\"jobs\": [{\"job_id\": 1, \"name\": \"caf\xe9\", \"job_state\": [\"RUNNING\"]}]}".to_vec();
    let server = replying("jobs$", ResponseTemplate::new(200).set_body_bytes(body)).await;
    assert_eq!(server.client().list().await.unwrap()[0].state, JobState::Running);
}

#[tokio::test]
async fn states_come_by_short_urls_and_under_the_right_ids() {
    let rows = json!({"jobs": [{"job_id": "169_0", "state": ["RUNNING"]}, {"job_id": "163_[1-2]", "state": ["PENDING"]}]});
    let server = replying("jobs/state", ResponseTemplate::new(200).set_body_json(rows)).await;
    let listing = server.scheduler().jobs(&JobQuery::ids([JobId::new(163)]).state_only()).await.unwrap();
    assert_eq!(
        listing.states().map(|(id, _)| id.to_string()).collect::<Vec<_>>(),
        ["163_0", "163_1", "163_2"]
    );

    let server = MockSlurmrestd::start().await;
    server
        .scheduler()
        .jobs(&JobQuery::ids((10_000_000..10_006_000).map(JobId::new)).state_only())
        .await
        .unwrap();
    let requests = server.server().received_requests().await.unwrap();
    assert!(
        requests
            .iter()
            .all(|request| request.url.as_str().len() < 8192 && !request.url.path().ends_with("/jobs"))
    );
}

async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, reply: &str) {
    let _ = stream.read(&mut [0; 4096]).await;
    let _ = stream.write_all(reply.as_bytes()).await;
    let _ = stream.shutdown().await;
}

#[tokio::test]
async fn a_connection_that_is_cut_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let slurm = SlurmRest::new(format!("http://{}", listener.local_addr().unwrap()));
    let serve = async {
        answer(listener.accept().await.unwrap().0, "HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n{").await
    };
    assert!(tokio::join!(failure(slurm), serve).0.cause_text().contains("cut its reply off"));
}

#[tokio::test]
async fn tls_trusts_the_sites_own_authority_alone() {
    use tokio_rustls::rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};

    let [site, stranger] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let key = PrivateKeyDer::Pkcs8(site.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![site.cert.der().clone()], key)
        .unwrap();
    let (acceptor, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let slurm = SlurmRest::new(format!("https://{}", listener.local_addr().unwrap()));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                answer(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{\"meta\": {\"slurm\": {\"cluster\": \"safe\"}}}").await;
            }
        }
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), stranger.cert.pem()).unwrap();
    assert!(failure(slurm.clone().ca_file(file.path())).await.cause_text().contains("not trusted"));
    std::fs::write(file.path(), site.cert.pem()).unwrap();
    assert_eq!(slurm.ca_file(file.path()).capabilities().await.unwrap().cluster, "safe");
}

#[tokio::test]
async fn a_policy_that_takes_none_of_a_sweep_is_not_waited_for() {
    let reply = json!({"errors": [{"error_number": 2050, "error": "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"}]});
    let server = replying("submit", ResponseTemplate::new(500).set_body_json(reply)).await;
    let results = server
        .client()
        .submit_all((0..1000).map(|number| JobSpec::new("work").arg(number.to_string())))
        .await;
    assert!(
        results.iter().all(|result| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Policy))
    );
    assert!(server.server().received_requests().await.unwrap().len() < 20);
}
