//! What the commands and slurmrestd say of jobs, with no client in between.

use hpc_sdk::{
    Action, JobRecord, Submission,
    backend::{Control, JobQuery},
    prelude::*,
};

use crate::{Lab, release};

/// The backend for the commands, and the one for REST.
fn backends(lab: &Lab) -> [Box<dyn Scheduler>; 2] {
    let commands = lab.variable("PATH").split(':').next().unwrap();
    [
        Box::new(Slurm::new().commands_in(commands).config_file(lab.variable("SLURM_CONF"))),
        Box::new(SlurmRest::new(lab.variable("SLURMRESTD_URL")).token(Token::from_file(lab.path("token")))),
    ]
}

fn sbatch(lab: &Lab, options: &str) -> JobId {
    lab.out(&format!("sbatch --parsable -o /dev/null {options}")).parse().unwrap()
}

async fn live(backend: &dyn Scheduler, id: &JobId) -> JobRecord {
    backend.jobs(&JobQuery::ids([id])).await.unwrap().records.remove(0)
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn the_dependent_of_a_cancelled_waiting_task_is_cancelled() {
    let lab = Lab::up("");
    for (backend, is_rest) in backends(&lab).iter().zip([false, true]) {
        let array = sbatch(&lab, "--hold --array=0-30 --wrap true");
        let mut dependents = Vec::new();
        for index in [0, 1, 2] {
            let spec = lab.shell("true").after(array.task(index));
            let submission = Submission::resolve(spec, &Slurm::rules(), &Profile::default(), None).unwrap();
            dependents.push(backend.submit(&submission).await.unwrap().id);
        }
        if is_rest && release() != "22.05" {
            // A backend that did not submit the dependent finds it for a few tasks, and the one that did for many.
            let [_, other] = backends(&lab);
            for (backend, indices) in [(&other, 1..2), (backend, 2..30)] {
                let cancel = Control::new(Action::Cancel, indices.map(|index| array.task(index)));
                assert!(backend.control(&cancel).await.unwrap().iter().all(Result::is_ok));
            }
        } else {
            lab.out(&format!("scancel {array}_1 {array}_2"));
        }
        assert_eq!(live(&**backend, &array.task(0)).await.state, JobState::Held);
        lab.out(&format!("scontrol release {array}_0"));
        for (id, state) in
            dependents.iter().zip([JobState::Completed, JobState::Cancelled, JobState::Cancelled])
        {
            lab.until(&format!("[ -z \"$(squeue -h -j {id})\" ]"));
            assert_eq!(live(&**backend, id).await.state, state, "by REST: {is_rest}");
        }
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn history_has_high_exit_codes_as_they_were() {
    let lab = Lab::up("");
    let id = sbatch(
        &lab,
        "--array=0-2 --wrap 'codes=\"11 128 139\"; set $codes; shift $SLURM_ARRAY_TASK_ID; exit $1'",
    );
    lab.until(&format!("[ $(sacct -nX -j {id} -o State | grep -c FAILED) = 3 ]"));
    let [commands, rest] = backends(&lab);
    for query in [JobQuery::ids([&id]), JobQuery::mine()] {
        let codes = async |backend: &dyn Scheduler| {
            let records = backend.history(&query).await.unwrap().records;
            Vec::from_iter(records.iter().map(|record| record.exit_code))
        };
        if release() == "22.05" {
            // Its accounting gives the true code in no form.
            assert_eq!(codes(&*commands).await, [Some(11), None, Some(11)]);
        } else {
            assert_eq!([codes(&*commands).await, codes(&*rest).await], [[Some(11), Some(128), Some(139)]; 2]);
        }
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_requeued_job_waits_while_its_last_attempt_ends() {
    let lab = Lab::up("--set KillWait=60");
    let id = sbatch(&lab, "--wrap 'trap \"\" TERM; touch up; until rm stop; do sleep 0.1; done'");
    let [commands, rest] = backends(&lab);
    for (command, expected) in [("scontrol requeue", JobState::Pending), ("scancel", JobState::Running)] {
        lab.until(&format!("scontrol update JobId={id} StartTime=now; rm up"));
        lab.out(&format!("{command} {id}"));
        for backend in [&commands, &rest] {
            let record = live(&**backend, &id).await;
            assert_eq!((record.state, record.attempt), (expected, 1), "{command}");
        }
        assert_eq!(lab.out(&format!("squeue -h -j {id} -o %T; touch stop")), "COMPLETING");
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn history_tells_each_attempt() {
    use JobState::{Cancelled, Completed, Failed, NodeFailure};

    let lab = Lab::up("");
    let script = "touch up$SLURM_RESTART_COUNT; case $SLURM_RESTART_COUNT in 2) exit 139;; 3|4) ;; *) exec sleep 300;; esac";
    let id = sbatch(&lab, &format!("--wrap '{script}'"));
    let start = |attempt: &str| {
        // A node takes a launch that follows at once on the last attempt's end for a revoked one.
        lab.until(&format!("[ -z \"$(squeue -h -t completing -j {id})\" ] && sleep 2"));
        lab.until(&format!("scontrol update JobId={id} StartTime=now; [ -e up{attempt} ]"));
    };
    let end = || lab.until(&format!("[ -z \"$(squeue -h -j {id})\" ]"));
    start("");
    lab.out(&format!("scontrol requeue {id}"));
    start("1");
    lab.out(&format!("scontrol update NodeName=$(squeue -h -j {id} -o %N) State=down Reason=test"));
    for attempt in ["2", "3"] {
        start(attempt);
        end();
        // Accounting's times are whole seconds.
        lab.out(&format!("sleep 2; scontrol requeue {id}"));
    }
    start("4");
    lab.until(&format!(
        "sacct -nX -j {id} -o State | grep COMPLETED && [ $(sacct -nXD -j {id} | wc -l) = 5 ]"
    ));

    for backend in backends(&lab) {
        for mut query in [JobQuery::ids([&id]), JobQuery::mine()] {
            let last = backend.history(&query).await.unwrap().records.pop().unwrap();
            assert_eq!((last.attempt, last.state), (4, Completed));
            query.every_attempt = true;
            let all = backend.history(&query).await.unwrap().records;
            assert_eq!(
                Vec::from_iter(all.iter().map(|record| (record.attempt, record.state))),
                [(0, Cancelled), (1, NodeFailure), (2, Failed), (3, Completed), (4, Completed)]
            );
            assert_eq!(all[0].reason.as_deref(), Some("requeued"));
            assert!(release() == "22.05" || all[2].exit_code == Some(139), "{:?}", all[2]);
            for record in &all {
                let has_times = record.started.is_some() && record.started <= record.ended;
                assert!(has_times && record.nodes.len() == 1, "{record:?}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn records_show_what_a_job_asks_for() {
    let lab = Lab::up("");
    let requests = [
        ("-c3", 3, None),
        ("--gres=gpu:a100:2", 1, Some((Some("a100"), 2))),
        ("-N2 -n2 -c2 --gres=gpu:1", 4, Some((None, 2))),
        ("-n3 --gpus-per-task=a100:1", 3, Some((Some("a100"), 3))),
        ("--gpus=2", 1, Some((None, 2))),
    ];
    let submit =
        |options| sbatch(&lab, &format!("--hold -p gpu -A root -q normal -t 1:30:00 {options} --wrap true"));
    let ids = requests.map(|(options, ..)| submit(options));
    let check = |records: Vec<JobRecord>, source: &str| {
        for (id, (options, cpus, gpus)) in ids.iter().zip(requests) {
            let job = records.iter().find(|record| record.id == *id).unwrap();
            let requested = job.requested_gpus.iter().map(|gpus| (gpus.card.as_deref(), gpus.count));
            assert_eq!(Vec::from_iter(requested), Vec::from_iter(gpus), "{source}: {options}");
            assert_eq!(
                (
                    job.account.as_deref(),
                    job.qos.as_deref(),
                    job.time_limit.map(|limit| limit.as_secs()),
                    job.cpus
                ),
                (Some("root"), Some("normal"), Some(5400), Some(cpus)),
                "{source}: {options}"
            );
        }
    };
    let query = JobQuery::ids(&ids);
    for backend in backends(&lab) {
        check(backend.jobs(&query).await.unwrap().records, "waiting");
    }
    let shown = &lab.json(&format!("hpc status --json {}", ids[1]))[0];
    assert_eq!((&shown["account"], &shown["time_limit_seconds"]), (&"root".into(), &5400.into()));
    assert_eq!(shown["requested_gpus"], serde_json::json!([{"card": "a100", "count": 2}]));

    lab.out("squeue -h -o %i | xargs scontrol release");
    lab.until("[ $(sacct -nX -o State | grep -c COMPLETED) = 5 ]");
    for backend in backends(&lab) {
        check(backend.jobs(&query).await.unwrap().records, "ended");
        check(backend.history(&query).await.unwrap().records, "history");
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn the_controller_has_one_name_either_way() {
    let lab = Lab::up("--no-accounting");
    for backend in backends(&lab) {
        assert_eq!(backend.capabilities().await.unwrap().address.host.as_deref(), Some("localhost"));
    }
}
