//! The scenarios. Each tells what it sees: events, with an end's code and signal, and the results of calls.

use futures_util::{FutureExt, future::LocalBoxFuture};
use hpc_sdk::prelude::*;
use tokio::time::sleep;

use super::world::{Program, World, seconds};

pub(super) struct Scenario {
    pub(super) name: &'static str,
    pub(super) expected: &'static str,
    pub(super) run: for<'a> fn(&'a World<'a>) -> LocalBoxFuture<'a, ()>,
}

macro_rules! scenarios {
    ($($name:ident: $expected:literal,)*) => {
        vec![$(Scenario { name: stringify!($name), expected: $expected, run: |world| $name(world).boxed_local() },)*]
    };
}

pub(super) fn all() -> Vec<Scenario> {
    scenarios! {
        completes: "running; completed code 0",
        fails: "running; failed code 3; failed for ProgramFailed",
        fails_with_a_high_code: "running; failed code 200",
        is_cancelled: "running; cancelled signal 15; ok; AlreadyEnded",
        saves_when_cancelled: "running; cancelled",
        fails_when_cancelled: "running; cancelled code 5",
        is_killed_after_ignoring_a_cancel: "running; cancelled signal 9",
        is_cancelled_while_held: "held for Held; cancelled",
        dies_of_a_signal: "running; failed signal 10",
        dies_of_term: "running; failed signal 15",
        is_cancelled_by_kill: "running; cancelled signal 15",
        handles_a_signal: "running; failed code 7",
        ignores_a_signal: "running; completed code 0",
        outlives_a_harmless_signal: "running; completed code 0",
        is_not_signalled_or_requeued_while_held: "Rejected; Rejected",
        goes_on_when_held_while_running: "running; ok; ok; completed code 0",
        has_its_limit_rounded_up: "running; completed code 0; Some(60s)",
        times_out: "running; timeout signal 15; timeout for TimeLimit",
        times_out_by_a_native_option: "running; timeout signal 15",
        dies_of_its_warning: "running; failed signal 10",
        saves_on_its_warning: "running; completed code 0",
        is_requeued: "running; pending #1; pending for StartTime; cancelled; 2 attempts",
        is_requeued_after_its_end: "running; failed code 3; ok; pending #1",
        forbids_a_requeue: "running; Rejected",
        is_requeued_when_its_node_fails: "running; pending #1",
        ends_when_its_node_fails: "running; node_failure",
        waits_for_another_job: "pending for Dependency; running; completed code 0",
        is_cancelled_when_another_job_fails: "cancelled; cancelled for DependencyFailed; DependencyFailed dependencies",
        waits_for_its_start_time: "pending for StartTime",
        lacks_its_directory: "failed at Workdir code 1",
        lacks_its_input: "failed at Log signal 53",
        cannot_open_its_log: "failed at Log signal 53",
        writes_its_logs: "running; completed code 0; one\n; two\n",
        has_an_empty_default_log: "running; completed code 0; true; \"\"",
        gets_gpus_by_a_native_option: "running; completed code 0; 2 a100",
        has_one_task_signalled_and_one_cancelled: "failed signal 10; completed code 0; cancelled",
        is_in_history_by_time: "running; failed code 3; true; false",
        is_refused: "Rejected queue; Unsatisfiable gpus.count; Rejected; ArrayTooLarge; NotFound dependencies",
        has_its_options_refused: "Rejected native; Invalid native; Unsupported native; ok",
    }
}

async fn signal(w: &World<'_>, program: Program, signal: Signal) {
    let watched = w.start(w.spec(program)).await;
    watched.job.signal(signal).await.unwrap();
    w.finish(watched).await;
}

/// Such a job may or may not be seen running, so only its end is told.
async fn fail_to_start(w: &World<'_>, spec: JobSpec) {
    w.tell_end(&w.client.submit(spec).await.unwrap().wait().await.unwrap());
}

fn is_waiting_again(state: JobState, attempt: u32) -> bool {
    state == JobState::Pending && attempt > 0
}

async fn completes(w: &World<'_>) {
    w.run(w.spec(Program::brief(0))).await;
}

async fn fails(w: &World<'_>) {
    let job = w.run(w.spec(Program::brief(3))).await;
    w.tell_why(&job).await;
}

async fn fails_with_a_high_code(w: &World<'_>) {
    w.run(w.spec(Program::brief(200))).await;
}

async fn is_cancelled(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless())).await;
    watched.job.cancel().await.unwrap();
    let job = w.finish(watched).await;
    w.tell_result(job.cancel().await);
    w.tell_result(job.hold().await);
}

async fn saves_when_cancelled(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless().exits_on(Signal::Term, 0))).await;
    watched.job.cancel().await.unwrap();
    w.finish(watched).await;
}

async fn fails_when_cancelled(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless().exits_on(Signal::Term, 5))).await;
    watched.job.cancel().await.unwrap();
    w.finish(watched).await;
}

async fn is_killed_after_ignoring_a_cancel(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless().ignores(Signal::Term))).await;
    watched.job.cancel().await.unwrap();
    w.finish(watched).await;
}

async fn is_cancelled_while_held(w: &World<'_>) {
    let watched = w.submit(w.spec(Program::endless()).hold(true)).await;
    w.tell_why(&watched.job).await;
    watched.job.cancel().await.unwrap();
    w.finish(watched).await;
}

async fn dies_of_a_signal(w: &World<'_>) {
    signal(w, Program::endless(), Signal::Usr1).await;
}

async fn dies_of_term(w: &World<'_>) {
    signal(w, Program::endless(), Signal::Term).await;
}

async fn is_cancelled_by_kill(w: &World<'_>) {
    signal(w, Program::endless(), Signal::Kill).await;
}

async fn handles_a_signal(w: &World<'_>) {
    signal(w, Program::endless().exits_on(Signal::Usr1, 7), Signal::Usr1).await;
}

async fn ignores_a_signal(w: &World<'_>) {
    signal(w, Program::exits(0, 40).ignores(Signal::Usr2), Signal::Usr2).await;
}

async fn outlives_a_harmless_signal(w: &World<'_>) {
    signal(w, Program::exits(0, 40), Signal::Urg).await;
}

async fn is_not_signalled_or_requeued_while_held(w: &World<'_>) {
    let job = w.submit(w.spec(Program::endless()).hold(true)).await.job;
    w.tell_result(job.signal(Signal::Usr1).await);
    w.tell_result(job.requeue().await);
}

async fn goes_on_when_held_while_running(w: &World<'_>) {
    let watched = w.start(w.spec(Program::exits(0, 40))).await;
    w.tell_result(watched.job.hold().await);
    w.tell_result(watched.job.release().await);
    w.finish(watched).await;
}

async fn has_its_limit_rounded_up(w: &World<'_>) {
    let job = w.run(w.spec(Program::exits(0, 45)).time_limit(seconds(5))).await;
    w.tell(format!("{:?}", job.record().time_limit));
}

async fn times_out(w: &World<'_>) {
    let job = w.run(w.spec(Program::endless()).time_limit(seconds(60))).await;
    w.tell_why(&job).await;
}

async fn times_out_by_a_native_option(w: &World<'_>) {
    w.run(w.spec(Program::endless()).native(Native::slurm("--time=1"))).await;
}

async fn dies_of_its_warning(w: &World<'_>) {
    w.run(w.spec(Program::endless()).time_limit(seconds(120)).warning(Signal::Usr1, seconds(50))).await;
}

async fn saves_on_its_warning(w: &World<'_>) {
    let spec = w.spec(Program::endless().exits_on(Signal::Usr1, 0));
    w.run(spec.time_limit(seconds(120)).warning(Signal::Usr1, seconds(50))).await;
}

async fn is_requeued(w: &World<'_>) {
    let mut watched = w.start(w.spec(Program::endless())).await;
    watched.job.requeue().await.unwrap();
    w.follow(&mut watched, is_waiting_again).await;
    sleep(seconds(10)).await;
    w.tell_why(&watched.job).await;
    watched.job.cancel().await.unwrap();
    let job = w.finish(watched).await;
    sleep(seconds(10)).await;
    w.tell(format!("{} attempts", job.attempts().await.unwrap().len()));
}

async fn is_requeued_after_its_end(w: &World<'_>) {
    let job = w.run(w.spec(Program::brief(3))).await;
    w.tell_result(job.requeue().await);
    let record = w.client.status([job.id()]).await.remove(0).unwrap().remove(0);
    w.tell(format!("{} #{}", record.state, record.attempt));
}

async fn forbids_a_requeue(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless()).requeue(false)).await;
    w.tell_result(watched.job.requeue().await);
}

async fn is_requeued_when_its_node_fails(w: &World<'_>) {
    let mut watched = w.start(w.spec(Program::endless()).queue("gpu").feature("amd")).await;
    w.fail_node("amd");
    w.follow(&mut watched, is_waiting_again).await;
}

async fn ends_when_its_node_fails(w: &World<'_>) {
    let watched = w.start(w.spec(Program::endless()).queue("gpu").feature("mig").requeue(false)).await;
    w.fail_node("mig");
    w.finish(watched).await;
}

async fn waits_for_another_job(w: &World<'_>) {
    let first = w.submit(w.spec(Program::brief(0)).hold(true)).await.job;
    let second = w.submit(w.spec(Program::brief(0)).after(&first)).await;
    w.tell_why(&second.job).await;
    first.release().await.unwrap();
    w.finish(second).await;
}

async fn is_cancelled_when_another_job_fails(w: &World<'_>) {
    let first = w.submit(w.spec(Program::brief(1)).hold(true)).await.job;
    let second = w.submit(w.spec(Program::brief(0)).after(&first)).await;
    first.release().await.unwrap();
    let second = w.finish(second).await;
    w.tell_why(&second).await;
    first.wait().await.unwrap();
    w.tell_result(w.client.submit(w.spec(Program::brief(0)).after(&first)).await);
}

async fn waits_for_its_start_time(w: &World<'_>) {
    let job = w.client.submit(w.spec(Program::brief(0)).start_time(w.now() + seconds(3600))).await.unwrap();
    w.tell_why(&job).await;
}

async fn lacks_its_directory(w: &World<'_>) {
    fail_to_start(w, w.spec(Program::brief(0)).workdir(w.path("missing"))).await;
}

async fn lacks_its_input(w: &World<'_>) {
    fail_to_start(w, w.spec(Program::brief(0)).stdin("missing")).await;
}

async fn cannot_open_its_log(w: &World<'_>) {
    fail_to_start(w, w.spec(Program::brief(0)).stdout("/dev/null/log")).await;
}

async fn writes_its_logs(w: &World<'_>) {
    let job = w.run(w.spec(Program::brief(0).prints("one\n", "two\n")).stdout("out").stderr("errors")).await;
    w.tell(job.logs(Log::Stdout).await.unwrap());
    w.tell(job.logs(Log::Stderr).await.unwrap());
}

async fn has_an_empty_default_log(w: &World<'_>) {
    let job = w.run(w.spec(Program::brief(0))).await;
    w.tell(job.log_path(Log::Stdout).await.unwrap() == w.path(&format!("slurm-{}.out", job.id())));
    w.tell(format!("{:?}", job.logs(Log::Stdout).await.unwrap()));
}

async fn gets_gpus_by_a_native_option(w: &World<'_>) {
    let job = w.run(w.spec(Program::brief(0)).queue("gpu").native(Native::slurm("--gres=gpu:a100:2"))).await;
    for gpus in &job.record().gpus {
        w.tell(format!("{} {}", gpus.count, gpus.card.as_deref().unwrap()));
    }
}

async fn has_one_task_signalled_and_one_cancelled(w: &World<'_>) {
    let array = w.submit(w.spec(Program::exits(0, 40)).array(Array::new(3).max_running(2))).await.job;
    let tasks = array.tasks();
    while tasks[0].status().await.unwrap().state != JobState::Running {
        sleep(seconds(1)).await;
    }
    w.until_ready(&tasks[0]).await;
    tasks[2].cancel().await.unwrap();
    tasks[0].signal(Signal::Usr1).await.unwrap();
    for task in tasks {
        w.tell_end(&task.wait().await.unwrap());
    }
}

async fn is_in_history_by_time(w: &World<'_>) {
    let before = w.now() - seconds(5);
    let job = w.run(w.spec(Program::brief(3))).await;
    sleep(seconds(10)).await;
    for since in [before, w.now() - seconds(2)] {
        w.tell(w.client.history(since).await.unwrap().iter().any(|record| record.id == *job.id()));
    }
}

async fn is_refused(w: &World<'_>) {
    let spec = w.spec(Program::brief(0));
    for refused in [
        spec.clone().queue("none"),
        spec.clone().queue("gpu").gpus(GpuRequest::new(9)),
        spec.clone().feature("none"),
        spec.clone().array(Array::new(2000)),
        spec.after(JobId::new(998_877)),
    ] {
        w.tell_result(w.client.submit(refused).await);
    }
}

async fn has_its_options_refused(w: &World<'_>) {
    let spec = w.spec(Program::brief(0)).queue("cpu").hold(true);
    for option in [
        Native::slurm("--frobnicate"),
        Native::slurm("--partition=gpu"),
        Native::lsf("-x"),
        Native::slurm("--mail-type=NONE"),
    ] {
        w.tell_result(w.client.submit(spec.clone().native(option)).await);
    }
}
