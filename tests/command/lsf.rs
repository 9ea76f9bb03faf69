use crate::common::{Place, assert_has};

const CURRENT: &str = "LSB_GPU_NEW_SYNTAX=extend\n";

#[test]
fn each_way_of_sharing_has_its_bsub_line_even_with_no_lsf() {
    let lines = [
        "mode=shared:j_exclusive=no:gmem=10G",
        "mode=shared:j_exclusive=yes ",
        "mode=exclusive_process",
        "mps=yes",
    ];
    assert_has(&Place::bare().with_examples(&["share_gpu"]).out("share_gpu"), &lines);
}

#[test]
#[ignore = "needs python3"]
fn cards_are_resolved_or_refused() {
    let place = Place::lsf(CURRENT);
    for (flags, host) in [
        ("--card A100", "gpu1"),
        ("--gpu-memory 70G", "gpu1"),
        ("--card t4", "gpu2"),
        ("--card mi210", "amd1"),
    ] {
        assert_eq!(place.out(&format!("hpc run {flags} -- printenv LSB_HOSTS")), host, "{flags}");
    }
    assert_has(
        &place.run("hpc submit --card a10 -- true").err,
        &["cannot give 1 a10", "NVIDIAA100_SXM4_80GB"],
    );
    assert_eq!(
        place.json("hpc gpus --json").iter().map(|line| line["free"].as_u64().unwrap()).sum::<u64>(),
        8
    );
}

#[test]
#[ignore = "needs python3"]
fn users_text_never_becomes_a_directive() {
    let place = Place::lsf(CURRENT);
    place.out("printf '#!/bin/sh\\ncat <<END\\n#BSUB -H\\nEND\\n' | bsub");
    assert_eq!(place.json("hpc status --json")[0]["state"], "held");
    assert_eq!(place.out("hpc run -- echo $'a\\n#BSUB -H'"), "a\n#BSUB -H");
}

#[test]
#[ignore = "needs python3"]
fn missing_amd_cards_are_looked_into() {
    let broken = "LSB_GPU_NEW_SYNTAX=Y\nLSF_GPU_AUTOCONFIG=N\nLSF_GPU_RESOURCE_IGNORE=N\nSTANDIN_VERSION=10.1.0.9\nSTANDIN_HIDES_VENDOR=AMD\n";
    let findings = Place::lsf(broken).with_examples(&["lsf_amd"]).out("lsf_amd");
    assert_has(
        &findings,
        &[
            "Fix Pack 11",
            "set LSB_GPU_NEW_SYNTAX=extend",
            "set LSF_GPU_AUTOCONFIG=Y",
            "not always",
            "lists no AMD card",
            "ROCm SMI",
        ],
    );
    assert_has(&Place::lsf(CURRENT).out("hpc doctor"), &["lists AMD cards"]);
}

#[test]
#[ignore = "needs python3"]
fn the_engine_runs_unchanged() {
    assert_has(
        &Place::lsf(CURRENT).with_examples(&["workflow_engine"]).out("workflow_engine"),
        &["on lsf", "best score: 28"],
    );
}

#[test]
#[ignore = "needs python3"]
fn an_array_script_keeps_its_own_numbers_and_logs() {
    let place = Place::lsf(CURRENT);
    place.write("array.lsf", "#!/bin/bash\n#BSUB -J \"part[2-3]\" -o out.%I\n#BSUB -n 2 -R \"span[hosts=1] rusage[mem=100]\"\necho element $LSB_JOBINDEX\n");
    place.out("hpc submit --memory 1G array.lsf | xargs hpc wait");
    assert_has(&(place.read("out.2") + &place.read("out.3")), &["element 2", "element 3"]);
}

#[test]
#[ignore = "needs python3 and environment-modules"]
fn the_ordinary_gpu_script_runs_converted() {
    let place = Place::lsf(CURRENT).with_gpu_job();
    place.write(".bash_profile", "module use ~/modules\n");
    place.out("hpc convert --to lsf gpu_job.sh >job.lsf");
    for submit in ["hpc submit job.lsf", "hpc submit gpu_job.sh", "bsub <job.lsf | tr -dc 0-9"] {
        let id = place.out(submit);
        place.out(&format!("hpc wait {id}"));
        assert_has(&place.read(&format!("job_{id}.out")), &["was given GPUs [\"0\"]"]);
    }
}

#[test]
#[ignore = "needs python3"]
fn a_gpu_job_is_routed_before_it_is_sent() {
    let place = Place::lsf(&format!("{CURRENT}DEFAULT_QUEUE=cpu\nSTANDIN_MODEL_PREFIX=Unknown\n"));
    assert_has(&place.run("hpc submit --card a100 -- true").err, &["name one of gpu, normal"]);
    assert_has(&place.run("hpc submit --queue cpu --card a100 -- true").err, &["has no GPUs"]);
    assert_eq!(place.out("hpc status --json"), "");
    let preview = place.out("LSB_DEFAULTQUEUE=gpu hpc submit --dry-run --card a100 -- true");
    assert_has(&preview, &["gmodel=UnknownNVIDIAA100_SXM4_80GB"]);
}

#[test]
#[ignore = "needs python3"]
fn directives_are_read_as_bsub_reads_them() {
    let place = Place::lsf(CURRENT);
    let header =
        "# BSUB -qgpu -Jrun#%J\n  #BSUB -gpu num=1\n#BSUB -env \"A='1,2'\" -Ep true\n# BSUB is the marker\n";
    place.write("job.lsf", format!("#!/bin/bash\n{header}echo $A $B $C $CUDA_VISIBLE_DEVICES\n"));
    assert_eq!(place.out("B=dropped hpc run --env C=3 --script job.lsf"), "1,2 3 0");
    let job = &place.json("hpc status --json")[0];
    assert_eq!([&job["name"], &job["queue"], &job["state"]], ["run#%J", "gpu", "completed"]);
}

#[test]
#[ignore = "needs python3"]
fn a_job_has_the_callers_variables_and_none_of_ours() {
    let place = Place::lsf(CURRENT);
    let added = "env | grep -E '^(LSB_(NTRIES|BJOBS|DISPLAY)|TZ|HPC_(ENV|FUN))' | sort | xargs";
    let run = |own: &str| place.out(&format!("{own} hpc run --env A=1 -- sh -c \"{added}\""));
    assert_eq!(run(""), "");
    assert_eq!(run("LSB_NTRIES=7 LSB_BJOBS_FORMAT=id"), "LSB_BJOBS_FORMAT=id LSB_NTRIES=7");
}

#[test]
#[ignore = "needs python3"]
fn a_profile_adds_to_every_job() {
    let place = Place::lsf(CURRENT);
    place.write(
        "site.toml",
        "options = ['-G physics', '-a \"docker(x)\"', '-R order[mem]']\nselect_by_memory = true\n",
    );
    place.write("job.lsf", "#BSUB -G optics -R select[mg]\ntrue\n");
    let preview = place.out("hpc --profile site.toml submit --dry-run --memory 4G job.lsf");
    let line = preview.lines().next().unwrap();
    assert_has(
        line,
        &["select[mem>4G] rusage[mem=4G/host]", "-a 'docker(x)' -R 'order[mem]' -G optics -R 'select[mg]'"],
    );
    assert!(!line.contains("physics"));
    place.out("hpc --profile site.toml run --memory 4G -- true");

    for directive in ["-R rusage[tmp=1:mem=4000/task]", "-M 4000"] {
        place.write("job.lsf", format!("#BSUB {directive}\ntrue\n"));
        assert_has(&place.out("hpc --profile site.toml submit --dry-run job.lsf"), &["select[mem>4000]"]);
    }
}

#[test]
#[ignore = "needs python3"]
fn old_fields_home_folders_and_rotated_logs_lose_nothing() {
    let place = Place::lsf(&format!("{CURRENT}STANDIN_UNKNOWN_FIELDS=gpu_num exec_cwd\n"));
    let id = place
        .out("mkdir work && cd work && echo 'cd ~/work; echo hello >out; exit 3' | bsub -o out | tr -dc 0-9");
    assert_eq!(place.run(&format!("hpc wait {id}")).code, 3);
    assert_has(&place.out(&format!("hpc logs {id}")), &["hello"]);

    place.write("lsf.conf", "CLEAN_PERIOD=0\nSTANDIN_ROTATIONS=30\n");
    assert_eq!(place.json(&format!("rm -r .local; hpc status --json {id}"))[0]["exit_code"], 3);
}
