//! What bsub is told at sites of different kinds, and what its replies mean.

use std::time::Duration;

use hpc_lsf::{
    Action, Result, Submission,
    backend::{Control, JobQuery},
    gpu,
    prelude::*,
    runner::Output,
    testing::ScriptedRunner,
};
use proptest::prelude::*;

const CURRENT: &str = "LSB_GPU_NEW_SYNTAX=extend";

fn submission(spec: JobSpec) -> Result<Submission> {
    Submission::resolve(spec, &Lsf::rules(), &Profile::default(), None)
}

/// The options after the name, at a site with this Fix Pack and this lsf.conf.
async fn options(fix_pack: u8, conf: &str, spec: JobSpec) -> Result<String> {
    let lsid = Output::new(
        0,
        format!("IBM Spectrum LSF Standard 10.1.0.{fix_pack}, Jan 1 2020\nMy cluster name is c\n"),
        "",
    );
    let lsf =
        Lsf::new().runner(ScriptedRunner::new().reply("lsid", lsid).reply("sh", Output::new(0, conf, "")));
    let request = lsf.preview(&submission(spec)?).await?.request;
    Ok(request.trim_start_matches("bsub -J job ").trim_end_matches(" -o /dev/null").to_owned())
}

fn job() -> JobSpec {
    JobSpec::new("job")
}

#[tokio::test]
async fn every_part_of_a_gpu_request_is_written() {
    let one = || GpuRequest::new(1);
    let cases = [
        (job().gpus(one()), "-gpu num=1/host:mode=shared:j_exclusive=yes"),
        (
            job().gpus(one().mode(GpuMode::ExclusiveProcess)),
            "-gpu num=1/host:mode=exclusive_process:j_exclusive=yes",
        ),
        (
            job().gpus(one().mode(GpuMode::Shared).memory(Memory::gib(10))),
            "-gpu num=1/host:mode=shared:j_exclusive=no:gmem=10G",
        ),
        (
            job().gpus(one().mode(GpuMode::Mps).card("t4")),
            "-gpu num=1/host:mode=shared:j_exclusive=yes:mps=yes:gmodel=TeslaT4",
        ),
        (job().gpus(one().vendor(GpuVendor::Amd)), "-gpu num=1/host:mode=shared:j_exclusive=yes:gvendor=amd"),
        (job().gpus(one().mig("3g.40gb")), "-gpu num=1/host:mode=shared:j_exclusive=yes:gmem=34G:mig=3/3"),
        (job().tasks(4).gpus(one().per_task()), "-n 4 -gpu num=1/task:mode=shared:j_exclusive=yes"),
        (
            job().nodes(2).gpus(GpuRequest::new(8).per_job()),
            "-n 2 -R 'span[ptile=1]' -gpu num=4/host:mode=shared:j_exclusive=yes",
        ),
        (
            job().gpus(one()).native(Native::lsf("-gpu").value("glink=yes")),
            "-gpu num=1/host:mode=shared:j_exclusive=yes:glink=yes",
        ),
    ];
    for (spec, expected) in cases {
        assert_eq!(options(14, CURRENT, spec).await.unwrap(), expected);
    }
    let legacy = async |mode| options(3, "LSF_LOGDIR=/log", job().gpus(GpuRequest::new(2).mode(mode))).await;
    assert_eq!(legacy(GpuMode::ExclusiveProcess).await.unwrap(), "-R 'rusage[ngpus_excl_p=2]'");
    assert_eq!(legacy(GpuMode::Shared).await.unwrap(), "-R 'rusage[ngpus_shared=2]'");
}

#[tokio::test]
async fn what_lsf_cannot_express_is_refused_by_name() {
    let cases = [
        (job().gpus(GpuRequest::new(1).vendor(GpuVendor::Amd).mode(GpuMode::Mps)), "gpus.mode"),
        (job().gpus(GpuRequest::new(1).card("mi210").mode(GpuMode::ExclusiveProcess)), "gpus.mode"),
        (job().nodes(2).gpus(GpuRequest::new(3).per_job()), "gpus.count"),
        (job().gpus(GpuRequest::new(1)).native(Native::lsf("-gpu").value("mode=shared")), "native"),
        (job().qos("high"), "qos"),
    ];
    for (spec, field) in cases {
        assert_eq!(options(14, CURRENT, spec).await.unwrap_err().field(), Some(field));
    }
    let basic =
        options(14, "LSB_GPU_NEW_SYNTAX=Y", job().gpus(GpuRequest::new(1).memory(Memory::gib(20)))).await;
    assert_eq!(basic.unwrap_err().field(), Some("gpus.memory"));
}

#[tokio::test]
async fn memory_means_the_same_at_every_site() {
    for unit in ["KB", "MB", "GB"] {
        let conf = format!("LSF_UNIT_FOR_LIMITS={unit}");
        assert_eq!(
            options(14, &conf, job().memory(Memory::gib(2))).await.unwrap(),
            "-R 'rusage[mem=2G/host]' -M 2G"
        );
    }
    let threaded = || job().cpus_per_task(4).memory(Memory::gib(8));
    assert_eq!(
        options(6, "RESOURCE_RESERVE_PER_TASK=Y", threaded()).await.unwrap(),
        "-n 4 -R 'rusage[mem=2G] span[hosts=1]' -M 8G"
    );
    assert_eq!(
        options(14, "LSB_RESOURCE_ENFORCE=\"cpu memory\"", threaded()).await.unwrap(),
        "-n 4 -R 'rusage[mem=8G/host] span[hosts=1]' -M 8G -hl"
    );
    let parallel = job()
        .nodes(2)
        .tasks(8)
        .cpus_per_task(2)
        .memory_per_cpu(Memory::mib(300))
        .time_limit(Duration::from_secs(5401));
    assert_eq!(
        options(14, CURRENT, parallel).await.unwrap(),
        "-n 8 -R 'rusage[mem=600M/task] span[ptile=4] affinity[core(2)]' -M 600M -W 1:31"
    );
}

#[tokio::test]
async fn bsubs_failures_are_told_apart_by_their_words() {
    let cases = [
        (255, "Bad resource requirement syntax. Job not submitted.", false, false),
        (0, "Request aborted by esub. Job not submitted.", false, false),
        (255, "LSF is down. Please wait ...\nLIM is down; try later. Job not submitted.", true, false),
        (255, "Failed in an LSF library call: Communication time out. Job not submitted.", true, true),
        (255, "LSF is processing your request. Please wait ...", true, true),
    ];
    for (code, words, is_temporary, may_have_applied) in cases {
        let lsf = Lsf::new().runner(ScriptedRunner::new().reply("bsub", Output::new(code, "", words)));
        let error = lsf.submit(&submission(job()).unwrap()).await.unwrap_err();
        assert_eq!(
            (error.is_temporary(), error.may_have_applied()),
            (is_temporary, may_have_applied),
            "{words}"
        );
    }
}

#[tokio::test]
async fn each_job_gets_its_own_answer_and_job_0_is_never_sent() {
    let rows = r#"{"RECORDS":[{"JOBID":"1","JOBINDEX":"3","STAT":"UNKWN"},{"JOBID":"2","ERROR":"Job <2> is not found"},
        {"JOBID":"3","STAT":"EXIT","EXIT_CODE":"130","EXIT_REASON":"TERM_MEMLIMIT: job killed"}]}"#;
    let killed = Output::new(
        255,
        "Job <1> is being terminated\n",
        "Job <2>: No matching job found\nJob <3>: Job has already finished\n",
    );
    let runner = ScriptedRunner::new()
        .reply("bjobs", Output::new(255, format!("LSF is down. Please wait ...\n{rows}"), ""))
        .reply("bkill", killed);
    let (lsf, ids) = (Lsf::new().runner(runner.clone()), [1, 2, 3].map(JobId::new));
    assert!(
        lsf.control(&Control::new(Action::Cancel, [JobId::new(0)])).await.is_err()
            && runner.commands().is_empty()
    );
    let records = lsf.jobs(&JobQuery::ids(&ids)).await.unwrap().records;
    assert_eq!(
        records.iter().map(|job| format!("{} {}", job.id, job.state)).collect::<Vec<_>>(),
        ["1_2 unknown", "3 out_of_memory"]
    );
    let results = lsf.control(&Control::new(Action::Cancel, &ids)).await.unwrap();
    assert_eq!(
        results.into_iter().map(|result| result.err().map(|error| error.kind())).collect::<Vec<_>>(),
        [None, Some(ErrorKind::NotFound), Some(ErrorKind::AlreadyEnded)]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_gpu_string_parses_back(count in 1..9u32, mode in 0..4usize, gib in 1..200u64, has_card: bool, is_per_task: bool) {
        let mut request = GpuRequest::new(count).mode([GpuMode::Dedicated, GpuMode::ExclusiveProcess, GpuMode::Shared, GpuMode::Mps][mode]);
        request.memory = (request.mode == GpuMode::Shared).then_some(Memory::gib(gib));
        request.cards.extend(has_card.then(|| "NVIDIAA100_SXM4_80GB".to_owned()));
        let request = if is_per_task { request.per_task() } else { request };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let written = runtime.block_on(options(14, CURRENT, job().tasks(2).gpus(request.clone()))).unwrap();
        prop_assert_eq!(gpu::parse(written.split_once("-gpu ").unwrap().1).unwrap(), (request, None));
    }
}

#[tokio::test]
async fn a_cluster_has_a_known_name_only_if_lsid_gives_one() {
    let lsid = Output::new(0, "IBM Spectrum LSF 10.1.0.14\nMy cluster name is c\nMy master name is m\n", "");
    let named = Lsf::new().runner(ScriptedRunner::new().reply("lsid", lsid)).capabilities().await.unwrap();
    assert_eq!((named.is_name_known, named.runner.is_some(), named.address.host), (true, true, None));
    assert!(!Lsf::new().runner(ScriptedRunner::new()).capabilities().await.unwrap().is_name_known);
}

#[tokio::test]
async fn history_tells_each_attempt() {
    let bhist = "Job <7>, User <u>, Project <p>, Command <work>
Mon Jan  4 10:00:00 2027: Submitted from host <login>, to Queue <normal>;
Mon Jan  4 10:00:01 2027: Dispatched 1 Task(s) on Host(s) <a>;
Mon Jan  4 10:00:03 2027: Exited with exit code 42. The CPU time used is 0.1 seconds;
Mon Jan  4 10:00:04 2027: Pending: Job has been requeued;
Mon Jan  4 10:00:10 2027: Dispatched 1 Task(s) on Host(s) <b>;
Mon Jan  4 10:00:15 2027: Exited with exit code 130. The CPU time used is 0.1 seconds;
Mon Jan  4 10:00:15 2027: Completed <exit>; TERM_REQUEUE_OWNER: job killed and requeued by owner;
";
    let bacct = "Job <7>, User <u>, Project <p>, Status <EXIT>
Mon Jan  4 10:00:00 2027: Submitted from host <login>;
Mon Jan  4 10:00:01 2027: Dispatched 1 Task(s) on Host(s) <a>;
Mon Jan  4 10:00:03 2027: Completed <exit>; TERM_PREEMPT: job killed after preemption.
Job <7>, User <u>, Project <p>, Status <DONE>
Mon Jan  4 10:00:00 2027: Submitted from host <login>;
Mon Jan  4 10:00:10 2027: Dispatched 1 Task(s) on Host(s) <b>;
Mon Jan  4 10:00:15 2027: Completed <done>.
";
    let attempts = async |command: &str, text: &str, every_attempt: bool| {
        let mut query = JobQuery::ids([JobId::new(7)]);
        query.every_attempt = every_attempt;
        let lsf = Lsf::new().runner(ScriptedRunner::new().reply(command, Output::new(0, text, "")));
        let line = |job: hpc_lsf::JobRecord| {
            let time = job.started.zip(job.ended).map(|(start, end)| end.duration_since(start).unwrap());
            format!("{} {} [{}] {time:?}", job.attempt, job.state, job.nodes.concat())
        };
        Vec::from_iter(lsf.history(&query).await.unwrap().records.into_iter().map(line))
    };
    let runner = ScriptedRunner::new().reply("bhist", Output::new(0, bhist, ""));
    let both = Lsf::new().runner(runner.reply("bacct", Output::new(0, bacct, "")));
    assert_eq!(both.history(&JobQuery::mine()).await.unwrap().records.len(), 1);

    let all = ["0 failed [a] Some(2s)", "1 cancelled [b] Some(5s)", "2 pending [] None"];
    assert_eq!(attempts("bhist", bhist, true).await, all);
    assert_eq!(attempts("bhist", bhist, false).await, all[2..]);
    assert_eq!(
        attempts("bacct", bacct, true).await,
        ["0 preempted [a] Some(2s)", "1 completed [b] Some(5s)"]
    );
}

#[tokio::test]
async fn a_waiting_job_shows_what_it_asks_for() {
    let bjobs = r#"{"RECORDS":[{"JOBID":"7","STAT":"PEND","PROJ_NAME":"p","RUNTIMELIMIT":"90.0/a","NREQ_SLOT":"4","GPU_NUM":"8"}]}"#;
    let bhist = "Job <7>, User <u>, Project <p>, Command <work>
Mon Jan  4 10:00:00 2027: Submitted from host <login>, to Queue <gpu>, 4 Task(s), Requested GPU <num=2/task>;

 RUNLIMIT
 90.0 min of a
";
    let runner = ScriptedRunner::new().reply("bjobs", Output::new(0, bjobs, ""));
    let lsf = Lsf::new().runner(runner.reply("bhist", Output::new(0, bhist, "")));
    let query = JobQuery::ids([JobId::new(7)]);
    for listing in [lsf.jobs(&query).await, lsf.history(&query).await] {
        let job = listing.unwrap().records.remove(0);
        assert_eq!((job.account.as_deref(), job.time_limit), (Some("p"), Some(Duration::from_secs(5400))));
        assert_eq!((job.cpus, job.requested_gpus[0].count, job.gpus), (Some(4), 8, Vec::new()));
    }
}
