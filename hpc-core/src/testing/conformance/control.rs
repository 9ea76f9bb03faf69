//! Acting on jobs, and finding them.
#![allow(missing_docs)]

use super::Harness;
use crate::{
    Action, Array, Client, Control, ErrorKind, Feature, JobId, JobQuery, JobRef, JobState, Log, Signal,
};

pub async fn a_held_job_waits_for_its_release(h: Harness) {
    let gate = h.submit(h.shell("true").hold(true)).await;
    let job = h.submit(h.shell("true").after(&gate)).await;
    assert_eq!(gate.status().await.unwrap().state, JobState::Held);
    job.hold().await.unwrap();
    gate.release().await.unwrap();
    assert!(gate.wait().await.unwrap().is_success());
    assert_eq!(job.status().await.unwrap().state, JobState::Held);
    job.release().await.unwrap();
    assert!(job.wait().await.unwrap().is_success());
    assert_eq!(job.hold().await.unwrap_err().kind(), ErrorKind::AlreadyEnded);
}

pub async fn a_signal_reaches_the_program(h: Harness) {
    let job = h.running("trap 'exit 7' USR1").await;
    job.signal(Signal::Usr1).await.unwrap();
    assert_eq!(job.wait().await.unwrap().exit_code(), Some(7));
}

pub async fn a_signal_goes_past_a_shell_to_its_handler(h: Harness) {
    let handler = "trap 'echo handled; exit' USR1; touch started; while :; do sleep 0.2; done 2>/dev/null";
    std::fs::write(h.path("handler"), handler).unwrap();
    let job = h.submit(h.shell("bash handler | cat; echo after").stderr("/dev/null")).await;
    h.until_there_is("started").await;
    h.until(&job, JobState::Running).await;
    job.signal(Signal::Usr1).await.unwrap();
    assert!(job.wait().await.unwrap().is_success());
    assert_eq!(job.logs(Log::Stdout).await.unwrap(), "handled\nafter\n");
}

pub async fn a_signal_reaches_one_task_of_an_array(h: Harness) {
    let program = "trap 'exit 7' USR1; touch started-$HPC_ARRAY_INDEX; until [ -e done ]; do sleep 0.2; done";
    let tasks = h.submit(h.shell(program).array(Array::new(3))).await.tasks();
    for (index, task) in tasks.iter().enumerate() {
        h.until_there_is(&format!("started-{index}")).await;
        h.until(task, JobState::Running).await;
    }
    // On some schedulers, the last task has the array's own id.
    for signalled in [&tasks[2], &tasks[0]] {
        signalled.signal(Signal::Usr1).await.unwrap();
        assert_eq!(signalled.wait().await.unwrap().exit_code(), Some(7));
    }
    std::fs::write(h.path("done"), "").unwrap();
    assert!(tasks[1].wait().await.unwrap().is_success());
}

pub async fn a_job_that_is_not_running_is_not_signalled(h: Harness) {
    let job = h.submit(h.shell("true").hold(true)).await;
    assert_eq!(job.signal(Signal::Usr1).await.unwrap_err().kind(), ErrorKind::Rejected);
    job.release().await.unwrap();
    assert!(job.wait().await.unwrap().is_success());
    assert_eq!(job.signal(Signal::Usr1).await.unwrap_err().kind(), ErrorKind::AlreadyEnded);
}

pub async fn a_waiting_task_is_cancelled_alone(h: Harness) {
    let array = h.submit(h.shell("touch ran-$HPC_ARRAY_INDEX").array(Array::new(3)).hold(true)).await;
    let tasks = array.tasks();
    tasks[1].cancel().await.unwrap();
    array.release().await.unwrap();
    assert_eq!(array.wait().await.unwrap().state(), JobState::Cancelled);
    assert_eq!(
        tasks.iter().map(|task| task.state()).collect::<Vec<_>>(),
        [JobState::Completed, JobState::Cancelled, JobState::Completed]
    );
    assert!(!h.path("ran-1").exists());
    assert_eq!(h.client.status([tasks[1].id()]).await.remove(0).unwrap()[0].state, JobState::Cancelled);
}

pub async fn unknown_ids_are_not_found(h: Harness) {
    let (job, unknown) = (h.submit(h.lasting()).await, JobId::new(998_877));
    let found = h.client.status([&unknown, job.id()]).await;
    assert_eq!(found[0].as_ref().unwrap_err().kind(), ErrorKind::NotFound);
    assert!(!found[1].as_ref().unwrap()[0].state.is_final());

    let cancelled = h.client.control(Action::Cancel, [&unknown, job.id()]).await;
    assert_eq!(cancelled[0].as_ref().unwrap_err().kind(), ErrorKind::NotFound);
    assert!(cancelled[1].is_ok());
    assert_eq!(job.wait().await.unwrap().state(), JobState::Cancelled);

    assert!(h.scheduler.jobs(&JobQuery::ids::<JobId>([])).await.unwrap().records.is_empty());
    assert!(h.scheduler.control(&Control::new::<JobId>(Action::Cancel, [])).await.unwrap().is_empty());
}

pub async fn ids_are_read_as_they_are_shown(h: Harness) {
    let mut spec = h.lasting();
    spec.array = h.has(Feature::Array).then(|| Array::of([0, 3]));
    let job = h.submit(spec).await;
    for job in job.tasks().iter().chain([&job]) {
        for text in [job.id().to_string(), job.id().portable()] {
            assert_eq!(h.client.parse_id(&text).await.unwrap(), *job.id(), "{text}");
        }
    }
    let last = job.tasks().pop().unwrap();
    assert_eq!(last.status().await.unwrap().id.to_string(), last.id().to_string());
}

pub async fn keys_and_references_find_the_same_job(h: Harness) {
    let spec = h.shell("echo once >>runs; exit 4").key("step");
    let job = h.submit(spec.clone()).await;
    assert_eq!(h.submit(spec.clone()).await, job);
    assert_eq!(h.client.submit(spec.arg("other")).await.unwrap_err().kind(), ErrorKind::KeyConflict);

    let stored = serde_json::to_string(&job.reference()).unwrap();
    let restarted = Client::shared(h.scheduler.clone(), h.client.profile().clone());
    let again = restarted.attach(&serde_json::from_str::<JobRef>(&stored).unwrap()).await.unwrap();
    assert_eq!(again.wait().await.unwrap().exit_code(), Some(4));
    assert_eq!(restarted.labelled(h.client.label()).await.unwrap(), [job]);
    assert_eq!(h.read("runs"), "once\n");
}
