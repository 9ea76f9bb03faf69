//! Keys and history through the client and the command.

use std::{os::unix::fs::PermissionsExt, time::SystemTime};

use hpc_sdk::{
    backend::async_trait,
    prelude::*,
    runner::{Command, CommandRunner, LocalRunner, Output},
};

use crate::Lab;

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_wrapper_that_hides_the_id_doubles_nothing() {
    let lab = Lab::up("");
    let wrappers = [
        ("sbatch \"$@\" >/dev/null; exit 124", true),
        ("sbatch \"$@\" >/dev/null; echo 'Connection closed by remote host.' >&2; exit 255", true),
        ("sbatch \"$@\"; echo 4712", true),
        ("echo 'Name an account.' >&2; exit 1", false),
    ];
    for (number, (line, queues)) in wrappers.into_iter().enumerate() {
        let wrapper = lab.path(&format!("wrapper{number}"));
        std::fs::write(&wrapper, format!("#!/bin/bash\nPATH={}\n{line}\n", lab.variable("PATH"))).unwrap();
        std::fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
        let commands = lab.variable("PATH").split(':').next().unwrap();
        let slurm = Slurm::new().commands_in(commands).config_file(lab.variable("SLURM_CONF"));
        let wrapped = Client::with_profile(slurm.command("sbatch", wrapper.to_str().unwrap()), lab.profile());

        let spec = lab.shell("true").hold(true).key(format!("job-{number}"));
        let first = wrapped.submit(spec.clone()).await;
        let again = lab.clients()[0].submit(spec).await.unwrap();
        match first {
            Ok(job) => assert!(queues && job == again),
            Err(error) => assert!(!queues && error.to_string().contains("Name an account."), "{error}"),
        }
        assert_eq!((lab.shown().len(), again.id().number()), (number + 1, number as u64 + 1));
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn history_has_jobs_that_were_cancelled_while_they_could_not_start() {
    let (start, lab) = (SystemTime::now(), Lab::up("--min-job-age 2"));
    lab.out("sbatch --wrap ': >up; sleep 300'; sbatch -H --wrap true; sbatch -d afterok:1 --wrap true");
    lab.until("[ -e up ]");
    lab.out("scontrol requeue 1");
    lab.until("[ -z \"$(squeue -h -t running,completing)\" ]");
    lab.out("scancel 1 2 3");
    lab.until("[ -z \"$(squeue -h -t all)\" ]");
    for client in lab.clients() {
        let records = client.history(start).await.unwrap();
        let found: Vec<_> = records.iter().map(|record| (record.id.number(), record.state)).collect();
        assert_eq!(found, [1, 2, 3].map(|number| (number, JobState::Cancelled)));
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_retry_follows_a_cancel_at_once_and_replaces_the_job_in_its_label() {
    let lab = Lab::up("");
    lab.write(
        "list",
        "true\n[ -e up ] || { trap 'sleep 3; exit 1' TERM; : >up; while :; do sleep 300 & wait; done; }\n",
    );
    let submit = "hpc submit --label run --key run --each list";
    assert_eq!(lab.out(submit), "1_0\n1_1");
    lab.until("[ -e up ]");
    let retried = lab.out(&format!("hpc cancel 1_1 && {submit} --retry-failed --time 5m"));
    assert!(retried.starts_with("1_0\n") && !retried.contains("1_1"), "{retried}");
    assert_eq!(lab.out(submit), retried);
    assert_eq!(lab.out("hpc wait --label run --json").lines().count(), 2);
}

/// Runs each command as a user, as `sudo -u` would.
#[derive(Debug)]
struct AsUser(&'static str);

#[async_trait]
impl CommandRunner for AsUser {
    async fn run(&self, command: &Command) -> hpc_sdk::Result<Output> {
        let mut command = command.clone();
        let program = std::mem::replace(&mut command.program, "setpriv".into());
        let before = ["--reuid", self.0, "--regid", self.0, "--clear-groups", &program];
        command.args.splice(0..0, before.map(String::from));
        LocalRunner.run(&command).await
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn users_behind_one_process_keep_their_own_keys() {
    let lab = Lab::up("");
    let commands = lab.variable("PATH").split(':').next().unwrap();
    for (user, number) in [("root", 1), ("slurmlab", 2), ("root", 1), ("slurmlab", 2)] {
        let slurm = Slurm::new().commands_in(commands).config_file(lab.variable("SLURM_CONF"));
        let client = Client::with_profile(slurm.runner(AsUser(user)), lab.profile());
        let job = client.submit(JobSpec::new("true").workdir("/tmp").hold(true).key("step")).await.unwrap();
        assert_eq!((job.id().number(), job.status().await.unwrap().user.as_deref()), (number, Some(user)));
    }
}
