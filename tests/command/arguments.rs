//! Arguments of sbatch and bsub over a spec.

use std::time::Duration;

use hpc_sdk::{
    prelude::*,
    runner::Output,
    testing::{FakeCluster, ScriptedRunner},
};

fn spec() -> JobSpec {
    let spec = JobSpec::new("train").name("own").queue("cpu").cpus_per_task(4).memory(Memory::gib(4));
    spec.time_limit(Duration::from_secs(600)).gpus(GpuRequest::new(1)).stdout("/own.log").workdir("/")
}

/// The options that are sent: those that the arguments took away, and those that they added.
async fn changes(client: &Client, spec: JobSpec, arguments: &str) -> String {
    let words = async |spec| -> Vec<String> {
        let request = client.preview(spec).await.unwrap().request;
        let options = request.replace('\'', "").replace(" -", "\n-");
        options.lines().filter(|word| !word.contains("hpc:")).map(Into::into).collect()
    };
    let changed = client.apply_arguments(spec.clone(), arguments.split(' ')).await.unwrap().spec;
    let (before, after) = (words(spec).await, words(changed).await);
    let only_in = |one: &[String], other: &[String]| {
        one.iter().filter(|word| !other.contains(word)).cloned().collect::<Vec<_>>().join(" ")
    };
    format!("{} => {}", only_in(&before, &after), only_in(&after, &before)).trim().to_owned()
}

fn client(scheduler: impl Scheduler) -> Client {
    Client::with_profile(scheduler, "keeps_state = false".parse().unwrap())
}

#[tokio::test]
async fn arguments_of_sbatch_override_fields() {
    let client = client(Slurm::new().runner(ScriptedRunner::new()));
    let natives = spec().native(Native::slurm("--gres=tmp:1,lic:2")).native(Native::slurm("--nice=1"));
    let spread = spec().nodes(2).tasks(4).tasks_per_node(2);
    for (spec, arguments, expected) in [
        (spec(), "-p gpu -Jnew", "--job-name=own --partition=cpu => --job-name=new --partition=gpu"),
        (spec(), "--mem-per-cpu 1G", "--mem=4G => --mem-per-cpu=1G"),
        (spec(), "--mem=0", "--mem=4G => --mem=0"),
        (spec(), "-t UNLIMITED", "--time=00:10:00 => --time=UNLIMITED"),
        (spec(), "--gpus=a100:2", "--gres=gpu:1 => --gpus=a100:2"),
        (spec(), "--gres=none", "--gres=gpu:1 =>"),
        (spec(), "--gres=tmp:5", "--gres=gpu:1 => --gres=gpu:1,tmp:5"),
        (
            spec().gpus(GpuRequest::new(1).card("a100")),
            "--gres=gpu:2",
            "--gres=gpu:a100:1 => --gres=gpu:a100:2",
        ),
        (spec(), "--tres-per-task=cpu=2", "--cpus-per-task=4 => --tres-per-task=cpu=2"),
        (spec(), "--cpus-per-gpu=2", "--cpus-per-task=4 => --cpus-per-gpu=2"),
        (spec(), "-o %N.log", "--output=/own.log => --output=%N.log"),
        (spec().feature("old"), "-C (a|b)&c", "--constraint=old => --constraint=(a|b)&c"),
        (
            natives,
            "--gres=tmp:5 --nice=2",
            "--gres=gpu:1,tmp:1,lic:2 --nice=1 => --gres=gpu:1,lic:2,tmp:5 --nice=2",
        ),
        (spread.clone(), "-n 8", "--ntasks=4 --ntasks-per-node=2 => --ntasks=8"),
        (spread.clone(), "-n 1", "--nodes=2 --ntasks=4 --ntasks-per-node=2 => --ntasks=1"),
        (spread, "--ntasks-per-node=4", "--ntasks=4 --ntasks-per-node=2 => --ntasks-per-node=4"),
        (
            spec().after(JobId::new(7)),
            "-d singleton",
            "--dependency=afterok:7 => --dependency=afterok:7,singleton",
        ),
    ] {
        assert_eq!(changes(&client, spec, arguments).await, expected, "{arguments}");
    }
}

#[tokio::test]
async fn arguments_of_bsub_override_fields() {
    let lsid = Output::new(0, "IBM Spectrum LSF Standard 10.1.0.14\nMy cluster name is c\n", "");
    let runner = ScriptedRunner::new()
        .reply("lsid", lsid)
        .reply("sh", Output::new(0, "LSB_GPU_NEW_SYNTAX=extend", ""));
    let client = client(Lsf::new().runner(runner));
    for (arguments, expected) in [
        ("-q gpu -W 2:00", "-q cpu -W 0:10 => -q gpu -W 2:00"),
        ("-n 8", "-n 4 => -n 8"),
        (
            "-gpu num=2",
            "-gpu num=1/host:mode=shared:j_exclusive=yes => -gpu num=2/host:mode=shared:j_exclusive=yes",
        ),
        (
            "-gpu mode=exclusive_process:glink=yes",
            "-gpu num=1/host:mode=shared:j_exclusive=yes => -gpu num=1/host:mode=exclusive_process:j_exclusive=yes:glink=yes",
        ),
        (
            "-R rusage[mem=80:ngpus_excl_p=1]",
            "-R rusage[mem=4G/host] span[hosts=1] -M 4G -gpu num=1/host:mode=shared:j_exclusive=yes => -R span[hosts=1] -R rusage[mem=80:ngpus_excl_p=1]",
        ),
        ("-M 9000", "-R rusage[mem=4G/host] span[hosts=1] -M 4G => -R span[hosts=1] -M 9000"),
        (
            "-R span[ptile=2]",
            "-R rusage[mem=4G/host] span[hosts=1] => -R rusage[mem=4G/host] -R span[ptile=2]",
        ),
        ("-R select[fast]", "=> -R select[fast]"),
    ] {
        assert_eq!(changes(&client, spec(), arguments).await, expected, "{arguments}");
    }
    let reserving = JobSpec::new("train").native(Native::lsf("-R").value("rusage[mem=1:ngpus=2]"));
    let warned = spec().warning(Signal::Usr1, Duration::from_secs(120));
    for (spec, arguments, expected) in [
        (reserving, "-R rusage[mem=80]", "-R rusage[mem=1:ngpus=2] => -R rusage[ngpus=2] -R rusage[mem=80]"),
        (spec().gpus(GpuRequest::new(1).per_task()), "-n 8", "-n 4 => -n 8"),
        (warned, "-wa USR2", "-wa USR1 -wt 0:02 => -wt 2 -wa USR2"),
    ] {
        assert_eq!(changes(&client, spec, arguments).await, expected, "{arguments}");
    }
}

#[test]
fn replacing_resources_that_cannot_be_parted_gets_a_remark() {
    let spec = JobSpec::new("train").native(Native::lsf("-R").value("rusage[mem=1:ngpus=2:duration=5]"));
    let reading = hpc_lsf::batch::apply_arguments(spec, ["-R", "rusage[mem=80]"]).unwrap();
    assert_eq!(reading.remarks, ["the arguments replace all of rusage[mem=1:ngpus=2:duration=5]"]);
}

#[test]
fn replacing_a_particular_gpu_gets_a_remark() {
    let spec = spec().gpus(GpuRequest::new(1).memory(Memory::gib(40)));
    let remarks = |arguments: &[&str]| {
        hpc_slurm::batch::apply_arguments(spec.clone(), arguments.to_vec()).unwrap().remarks
    };
    assert_eq!(remarks(&["--gres=gpu:t4:1"]), ["the arguments replace the request for 1 GPU with 40G"]);
    assert!(remarks(&["-G", "2"]).is_empty() && remarks(&["-p", "gpu"]).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_fake_gives_the_gpus_of_an_argument_or_refuses() {
    let [slurm, lsf] =
        [Slurm::model(), Lsf::model()].map(|model| client(FakeCluster::new().standing_for(model)));
    let gpus = async |client: &Client, arguments: [&str; 2]| {
        let spec = client.apply_arguments(JobSpec::new("train"), arguments).await?.spec;
        hpc_sdk::Result::<u32>::Ok(client.submit(spec).await?.wait().await?.record().gpus[0].count)
    };
    assert_eq!(gpus(&slurm, ["--gpus", "a100:3"]).await, Ok(3));
    assert_eq!(gpus(&lsf, ["-R", "rusage[ngpus_physical=2,mem=8000]"]).await, Ok(2));
    assert_eq!(gpus(&slurm, ["--gpus-per-socket", "1"]).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn a_wrong_argument_is_named() {
    let [slurm, lsf] =
        [Slurm::model(), Lsf::model()].map(|model| client(FakeCluster::new().standing_for(model)));
    for (client, arguments, words) in [
        (&slurm, &["--partiton=gpu"][..], "did you mean --partition?"),
        (&slurm, &["--time=soon"], "\"soon\" is not a time limit"),
        (&slurm, &["--wrap=ls"], "--wrap changes what sbatch does"),
        (&slurm, &["job.sh"], "with no script or program"),
        (&slurm, &["--partition gpu"], "several arguments in one"),
        (&slurm, &["--gres=gpu:2 --mem=1G"], "several arguments in one"),
        (&lsf, &["-q gpu"], "several arguments in one"),
        (&slurm, &["-p"], "--partition needs a value"),
        (&lsf, &["-K"], "it changes what bsub does"),
        (&lsf, &["--partition=gpu"], "is not an option of bsub"),
        (&client(Local::new()), &["-p", "gpu"], "has no submit command"),
    ] {
        let error = client.apply_arguments(spec(), arguments.iter().copied()).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
