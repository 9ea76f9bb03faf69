//! The testing kit of `hpc-core`, and a slurmrestd for tests.

use std::sync::{Arc, Mutex, PoisonError};

pub use hpc_core::testing::*;
use serde_json::{Value, json};
pub use wiremock;
use wiremock::{Mock, MockServer, Request, ResponseTemplate, matchers::any};

use crate::{SlurmRest, Token};

/// A wiremock server that speaks enough of slurmrestd v0.0.42 for single jobs: it takes them, lists them
/// and cancels them. A job is pending until the test sets its state.
///
/// ```
/// use hpc_slurm::{prelude::*, testing::MockSlurmrestd};
///
/// # #[tokio::main] async fn main() -> hpc_slurm::Result<()> {
/// let server = MockSlurmrestd::start().await;
/// let job = server.client().submit(JobSpec::new("train").gpus(GpuRequest::new(2))).await?;
/// assert_eq!(server.submitted()[0]["tres_per_node"], "gres/gpu:2");
///
/// server.set_state(job.id(), "FAILED", 3);
/// assert_eq!(job.wait().await?.exit_code(), Some(3));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct MockSlurmrestd {
    server: MockServer,
    jobs: Arc<Mutex<Vec<MockJob>>>,
}

#[derive(Debug)]
struct MockJob {
    sent: Value,
    state: String,
    exit_code: u8,
}

impl MockSlurmrestd {
    /// Starts the server on a free port of this host.
    pub async fn start() -> Self {
        let (server, jobs) = (MockServer::builder().start().await, Arc::<Mutex<Vec<MockJob>>>::default());
        let shared = jobs.clone();
        let respond = move |request: &Request| {
            answer(request, &mut shared.lock().unwrap_or_else(PoisonError::into_inner))
        };
        Mock::given(any()).respond_with(respond).with_priority(u8::MAX).mount(&server).await;
        Self { server, jobs }
    }

    /// The server, for mounting mocks that take the place of its own replies.
    pub fn server(&self) -> &MockServer {
        &self.server
    }

    /// A backend that talks to it.
    pub fn scheduler(&self) -> SlurmRest {
        SlurmRest::new(self.server.uri()).token(Token::new("mock-token"))
    }

    /// A client that talks to it, polls every 10 ms, and keeps nothing on disk.
    pub fn client(&self) -> hpc_core::Client {
        let mut profile = hpc_core::Profile::default();
        (profile.limits.poll_interval, profile.keeps_state) = (std::time::Duration::from_millis(10), false);
        hpc_core::Client::with_profile(self.scheduler(), profile)
    }

    /// The `job` object of each submission, in order.
    pub fn submitted(&self) -> Vec<Value> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner).iter().map(|job| job.sent.clone()).collect()
    }

    /// Gives a job one of Slurm's states, such as `RUNNING`, and an exit code.
    pub fn set_state(&self, id: &hpc_core::JobId, state: &str, exit_code: u8) {
        if let Some(job) = self
            .jobs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_mut((id.number() as usize).wrapping_sub(1))
        {
            (job.state, job.exit_code) = (state.to_owned(), exit_code);
        }
    }
}

fn answer(request: &Request, jobs: &mut Vec<MockJob>) -> ResponseTemplate {
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let numbered = || (1u64..).zip(jobs.iter());
    let full = |(number, job): (u64, &MockJob)| {
        let nodes = if job.state == "PENDING" { "" } else { "node1" };
        json!({"job_id": number, "job_state": [job.state], "exit_code": {"return_code": job.exit_code}, "nodes": nodes,
            "name": job.sent["name"], "comment": job.sent["comment"]})
    };
    let reply = match (
        request.method.as_str(),
        request.url.path().trim_end_matches('/').strip_prefix("/slurm/v0.0.42/"),
    ) {
        ("GET", Some("ping")) => json!({"meta": {"slurm": {"release": "24.11.0", "cluster": "mock"}}}),
        ("GET", Some("nodes")) => json!({"nodes": []}),
        ("GET", Some("partitions")) => json!({"partitions": []}),
        ("GET", Some("jobs/state")) => {
            json!({"jobs": Vec::from_iter(numbered().map(|(number, job)| json!({"job_id": number.to_string(), "state": [job.state]})))})
        }
        ("GET", Some(path)) if path.starts_with("job") => {
            json!({"jobs": Vec::from_iter(numbered().filter(|(number, _)| path == "jobs" || path == format!("job/{number}")).map(full))})
        }
        ("POST", Some("job/submit")) => {
            jobs.push(MockJob { sent: body["job"].clone(), state: "PENDING".into(), exit_code: 0 });
            json!({"job_id": jobs.len()})
        }
        ("DELETE", Some("jobs")) => {
            let is_named = |number: u64| {
                body["jobs"].as_array().is_some_and(|named| named.contains(&number.to_string().into()))
            };
            (1..)
                .zip(jobs.iter_mut())
                .filter(|(number, _)| is_named(*number))
                .for_each(|(_, job)| job.state = "CANCELLED".into());
            json!({"status": []})
        }
        _ => return ResponseTemplate::new(404).set_body_string("Unable to find requested URL endpoint."),
    };
    ResponseTemplate::new(200).set_body_json(reply)
}
