//! How jobs end.
#![allow(missing_docs)]

use std::time::Duration;

use futures_util::future::join_all;

use super::Harness;
use crate::{Feature, JobState, Signal, StartFailure, diagnosis::Cause};

pub async fn exit_codes_are_reported(h: Harness) {
    let codes = [0, 3, 137, 200];
    let outcomes = join_all(codes.map(|code| h.outcome(h.shell(&format!("exit {code}"))))).await;
    for (code, outcome) in codes.into_iter().zip(outcomes) {
        let state = if code == 0 { JobState::Completed } else { JobState::Failed };
        assert_eq!((outcome.state(), outcome.exit_code(), outcome.signal()), (state, Some(code), None));
    }
}

pub async fn a_killed_program_fails(h: Harness) {
    let program = h.outcome(h.shell("kill -KILL $$")).await;
    assert_eq!((program.state(), program.shell_status()), (JobState::Failed, 137));
    let whole_script =
        h.outcome(h.shell("read -r _ _ _ script _ </proc/$PPID/stat; kill -KILL $script; sleep 60")).await;
    assert_eq!((whole_script.state(), whole_script.shell_status()), (JobState::Failed, 137));
}

pub async fn a_log_that_cannot_be_opened_fails_the_job(h: Harness) {
    let outcome = h.outcome(h.shell("touch ran").stdout("/dev/null/no/out")).await;
    assert_eq!((outcome.state(), outcome.start_failure()), (JobState::Failed, Some(StartFailure::Log)));
    let packed = ["one", "two"].map(|name| h.shell("touch ran").stdout(format!("/dev/null/{name}")));
    for job in h.client.submit_all(packed).await {
        let own = job.unwrap().wait().await.unwrap();
        assert_eq!(
            (own.start_failure(), own.shell_status()),
            (outcome.start_failure(), outcome.shell_status())
        );
    }
    assert!(!h.path("ran").exists());
}

pub async fn a_failed_set_up_has_its_own_cause(h: Harness) {
    let cases = [
        (h.shell("touch ran").module("no-such-module"), StartFailure::Module, Cause::ModuleFailed),
        (h.shell("touch ran").setup("true").setup("set -e; false"), StartFailure::Setup, Cause::SetupFailed),
    ];
    for (spec, failure, cause) in cases {
        let job = h.submit(spec).await;
        assert_eq!(job.wait().await.unwrap().start_failure(), Some(failure));
        assert_eq!(job.why().await.unwrap().cause, cause);
    }
    assert_eq!(h.outcome(h.shell("exit 1").setup("true")).await.start_failure(), None);
    assert!(!h.path("ran").exists());
}

pub async fn a_missing_directory_fails_the_job(h: Harness) {
    let ran = h.path("ran");
    let spec = h.shell("touch \"$0\"").arg(ran.to_str().unwrap()).workdir(h.path("missing/run"));
    for spec in [spec.clone().stdout(h.path("out")), spec] {
        let job = h.submit(spec).await;
        let outcome = job.wait().await.unwrap();
        assert_eq!(
            (outcome.state(), outcome.start_failure()),
            (JobState::Failed, Some(StartFailure::Workdir))
        );
        assert_eq!(job.why().await.unwrap().cause, Cause::MissingWorkdir);
    }
    assert!(!ran.exists() && !h.path("missing").exists());
}

pub async fn a_cancelled_job_is_cancelled_even_if_it_exits_0(h: Harness) {
    let job = h.running("trap 'echo saved >checkpoint; exit 0' TERM INT").await;
    job.cancel().await.unwrap();
    assert_eq!(job.wait().await.unwrap().state(), JobState::Cancelled);
    assert_eq!(h.read("checkpoint"), "saved\n");
    job.cancel().await.unwrap();
    h.client.control(crate::Action::Cancel, [job.id()]).await.remove(0).unwrap();
}

pub async fn a_time_limit_ends_the_job(h: Harness) {
    let mut spec =
        h.shell("trap 'touch warned' USR1; while :; do sleep 0.2; done").time_limit(Duration::from_secs(4));
    if h.has(Feature::Warning) {
        spec = spec.warning(Signal::Usr1, Duration::from_secs(2));
    }
    assert_eq!(h.outcome(spec).await.state(), JobState::Timeout);
    assert_eq!(h.path("warned").exists(), h.has(Feature::Warning));
}

pub async fn a_requeue_is_a_new_attempt(h: Harness) {
    let job = h.running("").await;
    job.requeue().await.unwrap();
    while job.status().await.unwrap().attempt == 0 {
        assert!(!job.state().is_final(), "{:?}", job.record());
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    job.cancel().await.unwrap();
    let outcome = job.wait().await.unwrap();
    assert_eq!((outcome.state(), outcome.record().attempt), (JobState::Cancelled, 1));
}
