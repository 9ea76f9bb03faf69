//! Jobs in real Apptainer, with the lab's root file system as the image, and in a stand-in for Pyxis.

use crate::{BY_REST, Lab, common::assert_has, conda_programs, root_file_system};

const AS_USER: &str = "setpriv --reuid slurmlab --regid slurmlab --clear-groups";

/// Apptainer runs here as an ordinary user. It is called through a script that notes its arguments.
fn lab_with_apptainer() -> Lab {
    let mut lab = Lab::up("--no-accounting --quick-requeue");
    lab.act_as("slurmlab");
    lab.put_on_path(
        "apptainer",
        &format!(
            "#!/bin/sh\necho \"$*\" >>calls\nPATH=$PATH:{0} exec {0}/apptainer \"$@\"\n",
            conda_programs()
        ),
    );
    lab
}

#[test]
#[ignore = "needs slurm-lab and Apptainer"]
fn two_ranks_have_their_variables_gpus_and_mounts() {
    let lab = lab_with_apptainer();
    lab.write(r#"a,b "c" $(d)/file"#, "mounted\n");
    lab.write("job.sh", "#!/bin/sh\necho $RANK $APPTAINER_NAME \"$TEXT\" $CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES $(cat /mnt/file)\n! touch /mnt/new\n");
    lab.out(r#"chmod 777 'a,b "c" $(d)'"#);
    let flags = format!(
        r#"--container {} --mount 'a,b "c" $(d):/mnt:ro' --env 'TEXT=$(id) `id`'"#,
        root_file_system()
    );
    for (card, option) in [("a100", "--nv"), ("mi250", "--rocm")] {
        let lines = lab.out(&format!("{AS_USER} hpc run {flags} --distributed --gpus 2 --card {card} --script job.sh | grep -v : | sort"));
        assert_eq!(lines, "0 root $(id) `id` 0,1 mounted\n1 root $(id) `id` 0,1 mounted");
        assert_eq!(lab.out(&format!("grep -c -e {option} calls")), "2");
    }
}

#[test]
#[ignore = "needs slurm-lab and Apptainer"]
fn the_path_and_home_of_the_spec_are_for_the_inside() {
    let lab = lab_with_apptainer();
    lab.out("mkdir -m 777 other");
    let (image, home) = (root_file_system(), lab.path("other").display().to_string());
    let flags = format!("--container {image} --env PATH=/opt/inside:/usr/bin --env HOME={home}");
    let printed = lab.out(&format!("{AS_USER} hpc run {flags} -- printenv PATH HOME"));
    assert_eq!(printed, format!("/opt/inside:/usr/bin\n{home}"));
}

#[test]
#[ignore = "needs slurm-lab and Apptainer"]
fn a_pipeline_in_a_container_saves_once_and_resumes() {
    let lab = lab_with_apptainer();
    lab.write("train", "echo $HPC_ATTEMPT; ((HPC_ATTEMPT == 0)) || exit 0; trap 'echo saved; n=10' USR1; touch ready; for ((n = 0; n < 12; n += n > 0)); do sleep 0.5; done");
    let flags = format!("--container {} --attempts 2 --time 1h --warn USR1@1m", root_file_system());
    let id = lab.out(&format!("{AS_USER} hpc submit {flags} -- bash -c 'bash train | cat'"));
    lab.until("test -e ready");
    lab.out(&format!("{AS_USER} hpc signal USR1 {id} && {AS_USER} hpc wait {id}"));
    assert_eq!(lab.out(&format!("{AS_USER} hpc logs {id} | grep -v CANCELLED")), "0\nsaved\n1");
}

#[test]
#[ignore = "needs slurm-lab"]
fn what_is_missing_is_a_cause_of_its_own() {
    let lab = Lab::up("--no-accounting");
    lab.write("tools/apptainer", "#!/bin/sh\necho FATAL: no such image >&2; exit 255\n");
    lab.write("bare.toml", "receipts = false");
    let found = format!("--env PATH={}:/usr/bin", lab.path("tools").display());
    lab.out("chmod +x tools/apptainer");
    for way in ["", BY_REST, "HPC_PROFILE=bare.toml"] {
        for (flags, cause) in [
            ("--env PATH=/nowhere --container /".to_owned(), "missing_container_runtime"),
            (format!("{found} --container typo.sif --distributed"), "missing_image"),
            (format!("{found} --container docker-archive:typo"), "missing_image"),
            (format!("{found} --container / --mount /typo"), "missing_image"),
        ] {
            let id = lab.out(&format!("{way} hpc submit {flags} -- true"));
            lab.run(&format!("{way} hpc wait {id}"));
            assert_eq!(lab.json(&format!("{way} hpc why --json {id}"))[0]["cause"], cause, "{flags}");
        }
    }
}

#[test]
#[ignore = "needs slurm-lab"]
fn pyxis_is_asked_through_srun() {
    let mut lab = Lab::up("--no-accounting");
    lab.write("pyxis.toml", "container_runtime = 'pyxis'");
    let run = "hpc --profile pyxis.toml run --container 'nvcr.io#nvidia/pytorch:25.01' --mount /etc:/data:ro --env A=1";
    assert_has(&lab.run(&format!("{run} -- true")).err, &["pyxis is not installed"]);

    let srun = format!(
        r#"#!/bin/bash
        [ "$1" != --help ] || exec echo --container-image
        for word; do if [[ $word = --container-* ]]; then echo "$word" >>options; else words+=("$word"); fi; done
        exec {} "${{words[@]}}""#,
        lab.out("command -v srun")
    );
    lab.put_on_path("srun", &srun);
    assert_eq!(lab.out(&format!("{run} --tasks 2 -- printenv A")), "1");
    let here = lab.out("pwd");
    let options = [
        "image=nvcr.io#nvidia/pytorch:25.01",
        &format!("workdir={here}"),
        &format!("mounts={here}:{here},/etc:/data:ro"),
        "env=A",
    ];
    assert_eq!(lab.read("options"), options.map(|option| format!("--container-{option}\n")).concat());
    assert_eq!(lab.out(&format!("{run} --distributed --tasks 2 -- printenv RANK | sort")), "0\n1");
    assert_has(&lab.run(&format!("{run} --mount /a,b -- true")).err, &["Pyxis cannot mount"]);
}
