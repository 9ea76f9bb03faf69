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
