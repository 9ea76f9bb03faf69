//! Scripts that sbatch takes, read as it reads them.

use hpc_slurm::{
    Family,
    batch::{self, Reading, Source},
};

fn read(header: &str, variables: &[(&str, &str)]) -> Reading {
    let mut source = Source::new(&format!("#!/bin/bash\n{header}\ntrue\n"));
    source.variables = variables.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    batch::read(&source).unwrap()
}

fn native(reading: &Reading) -> Vec<String> {
    let text =
        |option: &hpc_slurm::Native| format!("{}={}", option.name, option.value.as_deref().unwrap_or(""));
    reading.spec.native.iter().map(text).collect()
}

#[test]
fn options_add_up_where_sbatch_adds_them() {
    let header = "#SBATCH --mail-type=begin --nice=1\n#SBATCH --mail-type=END,fail --mail-type=none --nice=2";
    assert_eq!(native(&read(header, &[])), ["--mail-type=begin,END,fail", "--nice=2"]);
}

#[test]
fn slips_are_taken_with_a_remark() {
    for (header, words) in [
        ("#SBATCH -N 2 -n 1", "line 2: the job gets 1 of its 2 nodes"),
        ("#SBATCH --wait", "line 2: --wait has no effect"),
        ("#SBATH -p gpu", "line 2: #SBATH is not #SBATCH"),
        ("#PBS -l nodes=node7", "line 2: #PBS -l nodes=node7 is not applied"),
        ("#SBATCH -n 1\n#BSUB -R span[hosts=1]", "line 3: Slurm has no -R"),
    ] {
        let reading = read(header, &[]);
        reading.spec.validate().unwrap();
        assert!(
            matches!(&reading.remarks[..], [remark] if remark.starts_with(words)),
            "{:?}",
            reading.remarks
        );
    }
    for header in
        ["--job-name=", "--exclude=", "--array=[1-3]", "--gres=gpu:1 --export=ALL,CUDA_VISIBLE_DEVICES=0"]
    {
        read(&format!("#SBATCH {header}"), &[]).spec.validate().unwrap();
    }
}

#[test]
fn a_variable_outranks_its_directive_and_gives_way_to_a_rival() {
    let variables = [
        ("SBATCH_PARTITION", "b"),
        ("SBATCH_MEM_PER_NODE", "9G"),
        ("SBATCH_REQUEUE", "no"),
        ("SBATCH_OVERCOMMIT", ""),
    ];
    let reading = read("#SBATCH -p a --mem-per-cpu=1G", &variables);
    let spec = &reading.spec;
    assert_eq!((spec.queue.as_deref(), spec.requeue), (Some("b"), None));
    assert_eq!(spec.memory.unwrap().size().to_string(), "1G");
    assert_eq!(native(&reading), ["--overcommit="]);
}

#[test]
fn a_bad_variable_is_named_and_counts_only_on_slurm() {
    let mut source = Source::new("#!/bin/bash\ntrue\n");
    source.variables.insert("SBATCH_TIMELIMIT".into(), "soon".into());
    assert!(batch::read(&source).unwrap_err().cause_text().starts_with("SBATCH_TIMELIMIT: "));
    assert_eq!(batch::read(&source.target(Family::Local)).unwrap().spec.time_limit, None);
}

proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn lines_for_other_schedulers_are_read_or_refused_by_line(rest in "( -[lmnMé]| |nodes=|select=|ppn=|ncpus=|mpiprocs=|mem=|[0-9]{1,11}|[:,'é]){0,10}", marker in "#PBS|#BSUB") {
        if let Err(error) = batch::read(&Source::new(&format!("#!/bin/bash\n{marker}{rest}\ntrue\n"))) {
            proptest::prop_assert!(error.cause_text().contains("line 2"), "{error}");
        }
    }
}

#[test]
fn a_host_file_applies_unless_the_script_names_its_nodes() {
    let variables = [("SLURM_HOSTFILE", "hosts")];
    assert_eq!(native(&read("", &variables)), ["--nodelist=./hosts", "--distribution=arbitrary"]);
    assert_eq!(native(&read("#SBATCH -w cpu1", &variables)), ["--nodelist=cpu1"]);
}
