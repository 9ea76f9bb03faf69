use hpc_sdk::{
    Family,
    batch::{self, Source},
    prelude::*,
};

use crate::common::{Place, assert_has};

const SLURM: &str = "#!/bin/bash -l
#SBATCH -J fit --part gpu -N2 --ntasks-per-node=4
#SBATCH --time=1-02 --mem 16G --gres=gpu:h100:2,nvme:10  # a comment
#SBATCH -o \"logs/%x %A_%a.out\" --array=1-8%2
#SBATCH --mail-type=END

srun ./fit $SLURM_ARRAY_TASK_ID
";

const LSF: &str = r#"#!/bin/bash
#BSUB -J "fit[1-8]%2" -q gpu -n 8 -W 26:00
#BSUB -R "span[ptile=4] rusage[mem=16GB]" -R a100
#BSUB -gpu "num=2:gmodel=NVIDIAA100_SXM4_80GB:glink=yes"
#BSUB -o fit.%J.%I
echo $LSB_JOBINDEX
"#;

fn convert(script: &str, to: Family) -> (String, String) {
    let written = batch::convert(Source::new(script), to, &Profile::default()).unwrap();
    (written.text, written.remarks.join("\n"))
}

#[test]
fn slurm_becomes_lsf() {
    let (text, remarks) = convert(SLURM, Family::Lsf);
    let expected = r#"#!/bin/bash -l
#BSUB -J "fit[1-8]%2"
#BSUB -q gpu
#BSUB -n 8
#BSUB -R "rusage[mem=16G/host] span[ptile=4]"
#BSUB -M 16G
#BSUB -gpu num=2/host:mode=shared:j_exclusive=yes:gmem=75366M
#BSUB -W 26:00
#BSUB -N
#BSUB -oo "logs/fit %J_%I.out"

srun ./fit $SLURM_ARRAY_TASK_ID
"#;
    assert_eq!(text, expected);
    assert_has(
        &remarks,
        &[
            "--gres (line 3) with \"nvme:10\"",
            "h100 has no known LSF name",
            "line 7: srun",
            "$SLURM_ARRAY_TASK_ID",
        ],
    );
}

#[test]
fn lsf_becomes_slurm() {
    let (text, remarks) = convert(LSF, Family::Slurm);
    let directives = [
        "--array=1-8%2",
        "--ntasks=8",
        "--ntasks-per-node=4",
        "--mem=16G",
        "--gres=gpu:a100:2",
        "--constraint=a100",
        "--time=26:00:00",
        "--output=fit.%A.%a",
    ];
    assert_has(&text, &directives);
    assert_has(&remarks, &["glink=yes", "is written as a100", "line 6: $LSB_JOBINDEX"]);
}

#[test]
fn what_has_an_equivalent_is_kept() {
    for (directives, kept) in [
        ("#BSUB -nnodes 16", &["--nodes=16"][..]),
        ("#BSUB -n 5 -R span[ptile=2]", &["--nodes=3", "--ntasks=5"]),
        ("#BSUB -n 4,8 -W 1:00/hostA", &["--ntasks=4", "--time=01:00:00"]),
        ("#BSUB -gpu num=2:gmem=20000", &["--gres=gpu:2"]),
        (
            "#BSUB -R \"A100 rusage[mem=100:ngpus_excl_p=2:tmp=2G]\"",
            &["--constraint=A100", "--gres=gpu:2", "--tmp=2G"],
        ),
        ("#BSUB -R \"select[(v100 || l40s) && ib && hname != 'n1']\"", &["(v100|l40s)&ib", "--exclude=n1"]),
        (
            "#BSUB -W 60 -wa USR1 -wt 5 -Ne -Jd note",
            &["--signal=B:USR1@300", "--mail-type=FAIL", "--comment=note"],
        ),
        (
            "#BSUB -b 2027:2:1:9:30 -t 18:00 -m n1",
            &["--begin=2027-02-01T09:30", "--deadline=18:00", "--nodelist=n1"],
        ),
        ("#BSUB -env \"all, ~B, A=1\"", &["export A=1", "unset B"]),
        ("#BSUB -env none", &["--export=NONE"]),
        ("#SBATCH --nodes=2-4 --nodelist=n[1-2]", &["-n 2", "ptile=1", "-m \"n1 n2\""]),
        ("#SBATCH --nodelist=n[1-2]", &["-n 2", "ptile=1"]),
        ("#SBATCH --gpus=4 --ntasks-per-gpu=2", &["-n 8", "num=4/host"]),
        ("#SBATCH --open-mode=append -o log -e %j.err", &["-o log", "-e %J.err"]),
        ("#BSUB -o log", &["--output=log", "--open-mode=append"]),
        ("#SBATCH --gres=shard:2", &["num=1/host:mode=shared:j_exclusive=no"]),
        ("#SBATCH --cpus-per-gpu=4 --gpus=2", &["-n 8", "num=2/host"]),
        (
            "#SBATCH --begin=2027-02-01T09:30:00 --tmp=1G --export=NONE",
            &["-b 2027:2:1:9:30", "tmp=1024M", "-env none"],
        ),
    ] {
        let to = if directives.starts_with("#BSUB") { Family::Slurm } else { Family::Lsf };
        assert_has(&convert(&format!("#!/bin/bash\n{directives}\ntrue\n"), to).0, kept);
    }
}

#[test]
fn no_script_is_written_without_its_gpus_or_nodes() {
    for (directives, to) in [
        ("#BSUB -R \"rusage[ngpus_physical=2 || ngpus_physical=1]\"", "slurm"),
        ("#BSUB -R \"2*{select[a]} + 4*{span[ptile=2]}\"", "slurm"),
        ("#BSUB -R rusage[gpu=1]", "slurm"),
        ("#BSUB -gpu num=1:mode=unheard_of", "slurm"),
        ("#SBATCH --gpus-per-socket=2 --sockets-per-node=2", "lsf"),
        ("#SBATCH --gres=gpu:v100:1,gpu:k80:1", "lsf"),
        ("#SBATCH --nodes=2,4", "lsf"),
    ] {
        let place = Place::bare();
        place.write("job", format!("#!/bin/bash\n{directives}\ntrue\n"));
        let ran = place.run(&format!("hpc convert --to {to} job"));
        assert_eq!((ran.code, ran.out.as_str()), (1, ""), "{directives}");
        assert_has(&ran.err, &["line 2", "would lose"]);
    }
}

#[test]
fn a_script_written_for_its_own_scheduler_asks_for_the_same() {
    for (script, family) in [(SLURM, Family::Slurm), (LSF, Family::Lsf)] {
        let asks = |text: &str| {
            let mut spec = batch::read(&Source::new(text)).unwrap().spec;
            spec.program = JobSpec::script("").program;
            spec.native
                .iter_mut()
                .chain(spec.gpus.iter_mut().flat_map(|gpus| &mut gpus.as_written))
                .for_each(|option| option.line = None);
            spec
        };
        let (text, remarks) = convert(script, family);
        assert_eq!((asks(&text), remarks.as_str()), (asks(script), ""));
    }
}

#[test]
fn flags_override_directives() {
    let place = Place::bare();
    place.write("job.sh", SLURM.replace("--time=1-02", "--time=UNLIMITED"));
    let preview = place.out("hpc --scheduler slurm --profile <(echo \"commands = '/none'\") submit --dry-run --time 5m --gpus 1 --name other job.sh");
    assert_has(
        &preview,
        &["--time=00:05:00", "--gres=gpu:h100:1,nvme:10", "logs/other %A_%a.out", "--mail-type=END"],
    );
    assert!(!preview.lines().next().unwrap().contains("UNLIMITED"));
    assert_has(
        &place.run("hpc --scheduler lsf submit --dry-run job.sh").err,
        &["only Slurm takes --time (line 3), --gres (line 3), and this is LSF"],
    );
}

#[test]
fn mistakes_get_their_line() {
    let cases = [
        ("#SBATCH --partiton=gpu", "did you mean --partition"),
        ("#SBATCH –-time=5", "typographic"),
        ("#SBATCH --time=1.5", "not a time limit"),
        ("#SBATCH --job-name=my job", "\"job\" is not an option"),
        ("#SBATCH --exclude=node[1-999999999]", "more than 1000000"),
        ("#SBATCH --array=0-99999999999", "not a list of indices"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G", "clashes"),
        ("#SBATCH --test-only", "changes what sbatch does"),
        ("#BSUB -gpus num=1", "did you mean -gpu"),
        ("#BSUB -W 1:00:00", "not a time limit"),
    ];
    for (line, words) in cases {
        assert_has(
            &batch::read(&Source::new(&format!("#!/bin/sh\n{line}\ntrue\n"))).unwrap_err().to_string(),
            &["line 2", words],
        );
    }
    // A scheduler takes a misspelt marker for a comment, and runs the job.
    let reading = batch::read(&Source::new("#!/bin/sh\n#BUSB -q gpu\ntrue\n")).unwrap();
    assert_has(&reading.remarks[0].to_string(), &["line 2", "is not #BSUB"]);
}

#[test]
fn files_from_windows_work_like_clean_ones() {
    let place = Place::bare();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    place.write("job.sh", windows("#!/bin/sh\n#SBATCH --output=log\necho ok\n"));
    assert_eq!((place.out("hpc run --script job.sh"), place.read("log")), ("ok".into(), "ok\n".into()));
    place.write("each", windows("echo a\n\n# a note\necho b\n"));
    assert_has(
        &place.out("hpc submit --dry-run --each each"),
        &["0)set -- 'echo a';;\n1)set -- 'echo b';;\nesac"],
    );
    place.write("wide.sh", SLURM.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert_has(&place.run("hpc convert --to lsf wide.sh").err, &["UTF-16"]);
}

#[test]
fn a_script_on_another_backend_still_knows_its_index() {
    let place = Place::bare();
    place.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH --array=1-5:2%1 --mail-type=END\necho $SLURM_ARRAY_TASK_ID $1 $SLURM_NODELIST\n",
    );
    let ran = place.run("hpc run --script job.sh -- --fast");
    assert_eq!(ran.out, "1 --fast\n3 --fast\n5 --fast\n");
    assert_has(&ran.err, &["sends no mail", "line 3: $SLURM_NODELIST belongs to Slurm"]);
    assert_has(&place.out("hpc submit --dry-run job.sh -- --fast"), &["hpc_command=(--fast "]);
}
