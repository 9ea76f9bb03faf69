//! Clusters as sites configure them: plugins, permissions, limits and wrappers.

use std::time::Duration;

use hpc_sdk::prelude::*;

use crate::{BY_REST, Lab, common::assert_has};

/// Runs a line as the lab's ordinary user.
pub(crate) const AS_USER: &str = "setpriv --reuid slurmlab --regid slurmlab --clear-groups env";

impl Lab {
    fn reconfigure(&self, lines: &str) {
        self.write("more.conf", format!("{lines}\n"));
        self.out("cat more.conf >>$SLURM_CONF");
        self.daemon("stop", "slurmctld");
        self.daemon("start", "slurmctld");
    }

    /// The site runs this Lua, in which `job` is the request, on each submission.
    fn job_submit(&self, body: &str) {
        let functions =
            format!("function slurm_job_modify() return 0 end\nfunction slurm_job_submit(job) {body} end");
        std::fs::write(format!("{}/etc/job_submit.lua", self.variable("SLURM_LAB_DIR")), functions).unwrap();
        self.reconfigure("JobSubmitPlugins=lua");
    }

    /// Puts a wrapper in front of one of Slurm's commands, which it has as `$REAL`.
    fn wrap(&mut self, name: &str, body: &str) {
        let real = self.out(&format!("command -v {name}"));
        self.put_on_path(name, &format!("#!/bin/bash\nREAL={real}\n{body}\n"));
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn what_is_kept_for_others_is_neither_chosen_nor_free() {
    let mut lab = Lab::up("");
    lab.out("sed -i '/^PartitionName=gpu /d' $SLURM_CONF; sacctmgr -i add account owner");
    lab.reconfigure(
        "PartitionName=gpu Nodes=mixed,shard\nPartitionName=hidden Nodes=a100 Hidden=YES\n\
         PartitionName=group Nodes=amd AllowGroups=root\nPartitionName=account Nodes=mps,a100 AllowAccounts=owner\n\
         PartitionName=closed Nodes=a100 State=INACTIVE",
    );
    lab.out("scontrol create reservation users=root nodes=shard starttime=now duration=60");
    lab.until("sinfo -h -n shard -o %T | grep -q reserved");
    lab.act_as("slurmlab");
    for route in ["", BY_REST] {
        let hpc = format!("{AS_USER} {route} hpc");
        let free = lab.json(&format!("{hpc} gpus --json")).into_iter().filter(|row| row["free"] != 0);
        let mut free: Vec<String> = free.map(|row| row["card"].as_str().unwrap().to_owned()).collect();
        // Before v0.0.40, slurmrestd does not say which groups the user is in.
        let tells_groups = route.is_empty() || crate::release().as_str() > "23";
        free.sort();
        assert_eq!(free.join(" "), if tells_groups { "k80 v100" } else { "k80 mi250 v100" }, "{route}");

        assert_eq!(lab.out(&format!("{hpc} run --gpu-memory 30G -- printenv SLURMD_NODENAME")), "mixed");
        assert_has(&lab.run(&format!("{hpc} submit --card t4 -- true")).err, &["only in account"]);
        assert_eq!(
            lab.out(&format!("{hpc} run --queue hidden --card a100 -- printenv SLURMD_NODENAME")),
            "a100"
        );
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_plugins_refusal_is_sent_once() {
    let lab = Lab::up("--no-accounting");
    lab.job_submit(
        r#"slurm.log_info("seen") slurm.log_user("Socket timed out; try again later") return slurm.ERROR"#,
    );
    for (route, words) in [("", "try again later"), (BY_REST, "plugin")] {
        let ran = lab.run(&format!("{route} timeout 60 hpc submit -- true"));
        assert_eq!(ran.code, 1, "{ran:?}");
        assert_has(&ran.err, &[words]);
    }
    assert_eq!(lab.out("grep -c 'lua: seen' $SLURM_LAB_DIR/log/slurmctld.log"), "2");
}

#[test]
#[ignore = "needs slurm-lab"]
fn replaced_comments_lose_no_job() {
    let mut lab = Lab::up("");
    lab.job_submit(r#"job.comment = "billed" return 0"#);
    lab.write(
        "once.sh",
        "#!/bin/sh\n#SBATCH -J once --dependency=singleton\nmkdir busy && sleep 2 && rmdir busy\n",
    );
    lab.out("for i in 1 2; do hpc submit once.sh; done | xargs hpc wait");
    lab.write("named.toml", "tag = 'name'");
    assert_has(&lab.run("hpc --profile named.toml submit once.sh").err, &["a name of its own"]);

    let others = lab.out("sbatch --parsable --hold -J true --wrap true");
    lab.wrap("sbatch", "$REAL \"$@\" >/dev/null; echo 'sbatch: error: Socket timed out' >&2; exit 1");
    let id = lab.out("hpc submit --hold --label mine -- true");
    assert_eq!(lab.out("squeue -h -o %i -S i | xargs"), format!("{others} {id}"));
    lab.out(&format!("{BY_REST} hpc submit --hold --label mine -- true && hpc cancel --label mine"));
    assert_eq!(lab.out("squeue -h -o %i"), others);
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_wrappers_notices_change_nothing() {
    let mut lab = Lab::up("--min-job-age 2");
    for name in ["sbatch", "squeue", "sacct", "sinfo", "scancel", "scontrol"] {
        lab.wrap(
            name,
            "echo '3 DAYS left: 2027-01-04'; $REAL \"$@\"; code=$?; echo '1 of 9 jobs'; exit $code",
        );
    }
    lab.write("quiet.toml", "receipts = false");
    assert_eq!(lab.run("timeout 100 hpc --profile quiet.toml run --card t4 -- sh -c 'exit 200'").code, 200);
    lab.until("[ $(hpc status --json | wc -l) = 0 ]");
    let id = lab.out("sacct -nPX -o jobid,state --state=FAILED -S now-1hour -E now | grep FAILED | tail -1 | cut -d'|' -f1");
    assert_eq!(lab.json(&format!("hpc status --json {id}"))[0]["state"], "failed");
    lab.out("hpc submit --hold -- true | xargs hpc cancel && hpc doctor");
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_small_table_and_a_small_script_limit_are_kept_to() {
    let lab = Lab::up(
        "--no-accounting --min-job-age 2 --set MaxJobCount=12 --set SchedulerParameters=max_script_size=6000",
    );
    let mut profile = lab.profile();
    profile.limits.poll_interval = Duration::from_secs(2);
    for (route, client) in lab.clients_with(profile).into_iter().enumerate() {
        let spec = |number: u32| {
            let line = format!("echo {number} $HPC_FUNCTIONS >>ran-{route}; : {}", "x".repeat(500));
            JobSpec::new("sh").args(["-c", &line]).workdir(lab.path(""))
        };
        let long = client
            .submit(spec(0).native(Native::slurm("--comment").value("x".repeat(2000))))
            .await
            .unwrap_err();
        assert_eq!(long.kind(), ErrorKind::ScriptTooLarge);
        for job in client.submit_all((1..=16).map(spec)).await {
            assert!(job.unwrap().wait().await.unwrap().is_success());
        }
        assert_eq!(lab.out(&format!("sort -n ran-{route}")), lab.out("seq 16"));
    }
}

#[tokio::test]
#[ignore = "needs slurm-lab"]
async fn a_kill_for_memory_is_told_from_another_kill() {
    let lab = Lab::up("--set JobAcctGatherParams=OverMemoryKill --set JobAcctGatherFrequency=task=1");
    let greedy = JobSpec::new("perl").args(["-e", "$x = 'x' x $ARGV[0]; sleep 100", "300000000"]);
    let greedy = greedy.workdir(lab.path("")).memory(Memory::mib(60)).env("PATH", lab.variable("PATH"));
    let greedy = greedy.env("SLURM_CONF", lab.variable("SLURM_CONF"));
    for client in lab.clients() {
        let killed = lab.shell("kill -9 $$").memory(Memory::mib(60));
        let mut states = Vec::new();
        for job in client.submit_all([greedy.clone(), greedy.clone().launcher(Launcher::Srun), killed]).await
        {
            let job = job.unwrap();
            states.push(job.wait().await.unwrap().state());
            let listed = client.list().await.unwrap().into_iter().find(|record| record.id == *job.id());
            assert_eq!(listed.map(|record| record.state).as_ref(), states.last());
        }
        assert_eq!(states, [JobState::OutOfMemory, JobState::OutOfMemory, JobState::Failed]);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn following_jobs_never_lists_everyones() {
    let lab = Lab::up("--no-accounting");
    let theirs = lab.out("sbatch --parsable -o /dev/null --wrap 'sleep 3'");
    lab.out("sdiag --reset");
    // For root, squeue itself asks for all jobs.
    lab.out(&format!(
        "for i in 1 2 3; do {AS_USER} hpc submit -- sleep 12; done | {AS_USER} xargs hpc wait {theirs}"
    ));
    assert_eq!(lab.run("sdiag | grep 'REQUEST_JOB_INFO '").out, "");
}

#[test]
#[ignore = "needs slurm-lab"]
fn jobs_keep_their_cluster() {
    let lab = Lab::up("");
    let shared = lab.out("grep -E '^(AuthInfo|Accounting)' $SLURM_CONF | sed 's/^/--set /' | xargs");
    let other = Lab::up(&format!("--no-accounting {shared}"));
    lab.until(&format!("sinfo -M {}", other.name));
    lab.write("far.sh", format!("#!/bin/sh\n#SBATCH --clusters={}\nsleep 100\n", other.name));
    let (near, far) = (lab.out("hpc submit --hold -- true"), lab.out("hpc submit --hold --label far far.sh"));
    assert_eq!(far, format!("{near};{}", other.name));
    for line in [format!("--after '{far}' -- true"), format!("--after {near} far.sh")] {
        assert_has(&lab.run(&format!("hpc submit {line}")).err, &["is on another cluster"]);
    }
    lab.out(&format!("hpc submit --label far --after '{far}' far.sh"));
    assert_eq!(lab.json("hpc status --json --label far").len(), 2);
    lab.out("hpc cancel --label far");
    assert_eq!((lab.out("squeue -h -o %i"), other.out("squeue -h -o %i")), (near, String::new()));
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_list_of_clusters_in_the_environment_is_taken() {
    let lab = Lab::up("");
    let id = lab.out("SLURM_CLUSTERS=all hpc submit --hold -- true");
    lab.out(&format!("export SLURM_CLUSTERS=all; hpc release '{id}' && hpc wait '{id}'"));
}
