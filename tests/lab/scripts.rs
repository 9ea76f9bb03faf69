//! Batch scripts: our reading against sbatch's own.

use crate::{
    BY_REST, Lab,
    common::{Place, assert_has},
    differential::differences,
};

/// Each line of `headers.txt` is a script's directives, with `|` between its lines.
#[test]
#[ignore = "needs slurm-lab"]
fn our_reading_by_commands_asks_for_what_sbatch_does() {
    assert_eq!(compare_headers(""), [""; 0]);
}

#[test]
#[ignore = "needs slurm-lab"]
fn our_reading_by_rest_asks_for_what_sbatch_does() {
    let refused = compare_headers(BY_REST);
    assert!(refused.len() <= 8, "{refused:?}");
}

/// Gives the headers that were refused by name, because slurmrestd has no key for them.
fn compare_headers(way: &str) -> Vec<&'static str> {
    let lab = Lab::up("");
    lab.out("sbatch --hold --wrap true");
    let (mut pairs, mut refused, mut unexplained) = (Vec::new(), Vec::new(), Vec::new());
    for header in include_str!("headers.txt").lines() {
        let directives = header.replace(" | #", "\n#").replace(" | ", "\n\n# a note\n#SBATCH ");
        lab.write(
            "job.sh",
            format!("#!/bin/bash\n#SBATCH {directives}\n##SBATCH -N9\nsrun true\n#SBATCH -N9\n"),
        );
        let (theirs, ours) =
            (lab.out("sbatch --parsable --hold job.sh"), lab.run(&format!("{way} hpc submit --hold job.sh")));
        match ours.code {
            0 => {
                pairs.push((header, [theirs.as_str(), ours.out.trim()].map(|id| id.parse::<u64>().unwrap())))
            }
            _ => {
                let is_named = ours.err.contains("(line 2) cannot be passed to slurmrestd");
                if is_named {
                    refused.push(header)
                } else {
                    unexplained.push(format!("{header}: {}", ours.err))
                }
            }
        }
    }
    let shown = lab.shown();
    let wrong = pairs.iter().flat_map(|(header, ids)| {
        differences(ids.map(|id| &shown[&id]))
            .into_iter()
            .map(move |difference| format!("{header}: {difference}"))
    });
    assert_eq!(wrong.chain(unexplained).collect::<Vec<_>>().join("\n"), "");
    println!("{} agree; refused by name: {refused:?}", pairs.len());
    refused
}

#[test]
#[ignore = "needs slurm-lab and environment-modules"]
fn the_ordinary_gpu_script_runs_as_an_ordinary_user() {
    let mut lab = Lab::up_in(Place::bare().with_gpu_job(), "");
    lab.act_as("slurmlab");
    let user = "setpriv --reuid slurmlab --regid slurmlab --clear-groups";
    for way in ["", BY_REST] {
        let id = lab.out(&format!("{way} {user} hpc submit --env MODULEPATH=$PWD/modules gpu_job.sh"));
        let job = lab.json(&format!("{way} {user} hpc wait --json {id}")).remove(0);
        assert_eq!((job["name"].as_str(), job["gpus"][0]["count"].as_u64()), (Some("gpu-test"), Some(1)));
        assert_has(&lab.read(&format!("job_{id}.out")), &["was given GPUs [\"0\"]"]);
        assert_eq!(lab.out(&format!("stat -c %U:%s job_{id}.err")), "slurmlab:0");
    }
}
