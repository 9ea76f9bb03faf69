//! What the job script does on real Slurm, where plain sbatch is no guide.

use crate::{BY_REST, Lab, common::assert_has};

const QUICK: &str = "--set SchedulerParameters=batch_sched_delay=0";

#[test]
#[ignore = "needs slurm-lab and environment-modules"]
fn a_failed_start_has_its_cause_with_no_receipt_too() {
    let lab = Lab::up(QUICK);
    lab.write("bare.toml", "receipts = false");
    let failures = [
        ("--workdir typo/run", "workdir", "missing_workdir"),
        ("--module no-such-module", "module", "module_failed"),
        ("--stdout /dev/null/log", "log", "launch_failure"),
    ];
    for way in ["", BY_REST, "HPC_PROFILE=bare.toml"] {
        for (flags, failure, cause) in failures {
            let id = lab.out(&format!("{way} hpc submit {flags} -- touch {}", lab.path("ran").display()));
            lab.until("test -z \"$(squeue -h)\"");
            assert_eq!(lab.json(&format!("{way} hpc status --json {id}"))[0]["start_failure"], failure);
            assert_eq!(lab.json(&format!("{way} hpc why --json {id}"))[0]["cause"], cause);
        }
    }
    lab.write(
        "job.sh",
        format!("#!/bin/sh\n#SBATCH -D typo -o /dev/null\ntouch {}\n", lab.path("ran").display()),
    );
    assert_has(&lab.run("hpc wait --json $(hpc submit job.sh)").out, &[r#""start_failure":"workdir""#]);
    assert!(!lab.path("ran").exists() && !lab.path("typo").exists());
}

#[test]
#[ignore = "needs slurm-lab"]
fn logs_are_found_under_any_pattern_after_the_purge_with_no_accounting() {
    let lab = Lab::up(&format!("--no-accounting --min-job-age 2 {QUICK}"));
    lab.write("kept", "an earlier run\n");
    let mut ids = Vec::new();
    for way in ["", BY_REST] {
        for header in ["-o %x-%N-%5j.%s -a 1", r"-o 'a\%j'$way", "-o kept --open-mode=append"] {
            let header = header.replace("$way", &way.len().to_string());
            lab.write("job.sh", format!("#!/bin/bash\n#SBATCH {header}\necho $HPC_JOB_ID\n"));
            let id = lab.out(&format!("{way} hpc submit job.sh"));
            let id = if header.contains("-a 1") { format!("{id}_1") } else { id };
            assert_eq!(lab.out(&format!("{way} hpc logs -f {id}")), id);
            ids.push((way, id));
        }
    }
    lab.until("test -z \"$(squeue -h -t all)\"");
    for (way, id) in ids {
        assert_eq!(lab.out(&format!("{way} hpc logs {id}")).lines().next(), Some(id.as_str()));
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn over_ssh_a_tilde_is_the_remote_home_and_a_job_is_submitted_from_its_directory() {
    let lab = Lab::up(QUICK);
    let home = lab.path("remote").display().to_string();
    lab.write("remote/.bash_profile", format!("PATH={}\n", lab.variable("PATH")));
    lab.write("remote/run/input", "read\n");
    lab.write(
        "bin/ssh",
        format!("#!/bin/bash\n[ $1 != -G ] || exit 0\nexport HOME={home}; cd; exec bash -c \"${{@: -1}}\"\n"),
    );
    lab.write("job.sh", "#!/bin/bash\ncat input; echo $SLURM_SUBMIT_DIR\n");
    let shown =
        lab.out("chmod +x bin/ssh; hpc --ssh login run --workdir '~/run' --stdout '~/log' --script job.sh");
    assert_eq!(shown, format!("read\n{home}/run"));
    assert_eq!(lab.read("remote/log").trim(), shown);
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_script_for_sh_is_followed_from_its_own_first_line() {
    let lab = Lab::up(QUICK);
    lab.out("mkdir runs-1-2-3");
    for mode in ["append", "append", "truncate"] {
        lab.write(
            "job.sh",
            format!("#!/bin/sh\n#SBATCH -o runs-1-2-3/log --open-mode={mode}\necho $SLURM_JOB_ID\n"),
        );
        let id = lab.out("hpc submit job.sh");
        assert_eq!(lab.out(&format!("hpc logs -f {id}")), id);
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn what_outlives_a_program_is_left_to_slurm() {
    let lab = Lab::up(QUICK);
    lab.out("hpc run -- bash -c 'exec > >(sleep 2; cat >copy); echo last'");
    lab.until("grep last copy");
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_packed_job_is_depended_on_alone() {
    let lab = Lab::up(QUICK);
    lab.write("next.sh", "#!/bin/sh\necho $1 >next\n");
    lab.write("commands", "false\nsbatch -d afterok:$SLURM_JOB_ID next.sh $SLURM_JOB_ID\n");
    let array = lab.out("hpc submit --each commands | head -n 1 | cut -d_ -f1");
    lab.until(&format!("grep -x {array} next"));
}

#[test]
#[ignore = "needs slurm-lab"]
fn a_packed_job_acts_on_itself_alone() {
    let lab = Lab::up(QUICK);
    lab.write("commands", "until [ -e go ]; do sleep 0.2; done\nscancel $SLURM_JOB_ID; sleep 60\n");
    let ids = lab.out("hpc submit --each commands");
    let (first, last) = ids.split_once('\n').unwrap();
    assert_has(&lab.run(&format!("hpc wait {last}")).out, &["cancelled"]);
    assert_has(&lab.out(&format!("touch go; hpc wait {first}")), &["completed"]);
}

#[test]
#[ignore = "needs slurm-lab"]
fn no_token_is_stored_and_export_is_still_obeyed() {
    let lab = Lab::up(&format!("--set AccountingStoreFlags=job_comment,job_env {QUICK}"));
    for (first, export, expected) in [
        ("#!/bin/bash", "ALL", "mine,,"),
        ("#!/bin/bash", "NONE", ",,NONE"),
        ("#!/bin/sh", "NONE", ",,NONE"),
        ("#!/bin/bash", "OWN,A=1", "mine,1,OWN,A=1"),
    ] {
        lab.write(
            "job.sh",
            format!("{first}\n#SBATCH --export={export}\necho $OWN,$A,$SLURM_EXPORT_ENV$SLURM_JWT\n"),
        );
        let id = lab.out(
            "OWN=mine SLURM_JWT=$(<token); export OWN SLURM_JWT; unset SLURM_LAB_JWT; hpc submit job.sh",
        );
        assert_eq!(lab.out(&format!("hpc logs -f {id}")), expected, "{first} {export}");
        lab.until(&format!("sacct -j {id} --env-vars | grep SLURM_SUBMIT_DIR"));
        assert!(!lab.out(&format!("sacct -j {id} --env-vars")).contains(&lab.read("token")));
    }
    lab.write("job.sh", "#!/bin/bash\n#SBATCH --hint=nomultithread\necho $- $SLURM_HINT\n");
    let settings = "env SLURM_JWT=$(<token) SHELLOPTS=errexit";
    lab.out(&format!("{settings} sbatch --wait -o plain job.sh"));
    assert_eq!(lab.out(&format!("{settings} hpc run --script job.sh")), lab.read("plain").trim());
}

#[test]
#[ignore = "needs slurm-lab and environment-modules"]
fn the_callers_shell_settings_reach_a_script_and_nothing_of_ours() {
    let lab = Lab::up(QUICK);
    lab.write("rc", "cd() { echo hijacked; }; kill() { :; }; trap 'echo bye' USR2; set -C; FROM_RC=yes\n");
    lab.write("job.sh", b"#!/bin/bash\necho $FROM_RC ${#SECRET} caf\xe9 $-\nexit 3\n");
    let settings =
        "SECRET=swordfish BASH_ENV=$PWD/rc SHELLOPTS=errexit:nounset TMOUT=1 FUNCNEST=2 BASH_COMPAT=42";
    lab.run(&format!("env {settings} sbatch --wait -o plain job.sh"));
    lab.write("windows.sh", b"\xef\xbb\xbf#!/bin/bash\r\necho $FROM_RC ${#SECRET} caf\xe9 $-\r\nexit 3\r\n");
    for job in ["job.sh", "windows.sh", "job.sh --module null --env SECRET"] {
        assert_eq!(lab.run(&format!("env {settings} hpc run --stdout ours --script {job}")).code, 3);
        lab.out("cmp plain ours");
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn variables_outrank_directives_and_flags_outrank_both() {
    let lab = Lab::up("");
    lab.write("job.sh", "#!/bin/bash\n#SBATCH -t 5 --mem-per-cpu=100 -p gpu --gpus-per-task=1 -n 1\ntrue\n");
    let variables = "SBATCH_TIMELIMIT=77 SBATCH_MEM_PER_NODE=9G SBATCH_NO_REQUEUE=yes SBATCH_WAIT=1";
    for way in ["", BY_REST] {
        let ids = ["", "--time 9m --gpus 2 --mem 1G"]
            .map(|flags| lab.out(&format!("{way} {variables} hpc submit --hold {flags} job.sh")));
        let shown = lab.shown();
        let fields = |id: &String| {
            let job = &shown[&id.parse().unwrap()];
            let names = ["TimeLimit", "MinMemoryCPU", "MinMemoryNode", "Requeue"];
            let has_gpus_per_task = job.get("TresPerTask").is_some_and(|list| list.contains("gpu"));
            (names.map(|name| job.get(name).map_or("-", String::as_str)).join(" "), has_gpus_per_task)
        };
        assert_eq!(
            ids.each_ref().map(fields),
            [("01:17:00 100M - 0".into(), true), ("00:09:00 - 1G 0".into(), false)]
        );
    }
}
