//! Text and variables.
#![allow(missing_docs)]

use std::time::Duration;

use super::Harness;
use crate::{Array, ErrorKind, Feature, GpuRequest, JobSpec, JobState, Launcher, Memory};

const AWKWARD: [&str; 10] = [
    "two words",
    "it's \"quoted\"",
    "a,b=c",
    "line\n#SBATCH --hold\n#BSUB -H\n",
    "$(touch evaluated) `touch evaluated` $HOME",
    "žluťoučký ☃ 🙂",
    "",
    "back\\slash %j %J *",
    "-n",
    "\ttab\r",
];

pub async fn text_reaches_the_job_unchanged(h: Harness) {
    let mut spec = h
        .shell(r#"printf '[%s]' "$@"; for ((i = 0; i < $#; i++)); do v=V$i; printf '<%s>' "${!v}"; done"#)
        .arg("bash")
        .args(AWKWARD);
    for (number, text) in AWKWARD.iter().enumerate() {
        spec = spec.env(format!("V{number}"), *text);
    }
    let expected =
        [AWKWARD.map(|text| format!("[{text}]")).concat(), AWKWARD.map(|text| format!("<{text}>")).concat()]
            .concat();
    assert_eq!(h.output(spec).await, expected);

    let folder = h.path("my run, 'ž' $(touch evaluated) %j\nx");
    std::fs::create_dir(&folder).unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let log = "out \"%A\" ☃,$HOME\n{x}.log";
    assert_eq!(
        h.output(h.shell("printf %s \"$PWD\"").workdir(&folder).stdout(log)).await,
        folder.to_str().unwrap()
    );
    assert!(folder.join(log).exists());
    assert!(!h.path("evaluated").exists());
}

pub async fn no_name_breaks_a_listing(h: Harness) {
    for name in
        ["fit(a*2)#1 'x' \"y\", ž", "a|b\n1|COMPLETED|\tJobState=FAILED", "$(touch evaluated) x[1-3]%2"]
    {
        let job = match h.client.submit(h.lasting().name(name)).await {
            Ok(job) => job,
            Err(error) => {
                assert_eq!((error.kind(), error.field()), (ErrorKind::Unsupported, Some("name")));
                continue;
            }
        };
        let listed =
            h.client.list().await.unwrap().into_iter().find(|record| record.id == *job.id()).unwrap();
        assert_eq!(
            (listed.name.as_deref(), listed.state == JobState::Held),
            (Some(name), h.has(Feature::Hold))
        );
    }
    assert!(!h.path("evaluated").exists());
}

pub async fn secrets_stay_out_of_previews(h: Harness) {
    let spec =
        h.shell("echo $KEY $PLAIN ${SLURM_JWT-none}; env | grep -c ^HPC_ENV_; id -un; echo ${HOME:+home}");
    let spec = spec.secret_env("KEY", "s3cret").env("PLAIN", "v4lue");
    let shown = format!("{} {spec:?}", h.client.preview(spec.clone()).await.unwrap());
    assert!(!shown.contains("s3cret") && !shown.contains("v4lue"), "{shown}");
    let output = h.output(spec).await;
    assert!(output.starts_with("s3cret v4lue none\n0\n") && output.ends_with("home\n"), "{output}");
}

const INNER: &str = "HPC_CONFORMANCE_INNER";

impl Harness {
    /// The command line that runs this very test again.
    fn this_test(&self) -> Vec<String> {
        let program = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
        vec![program, "--exact".into(), self.test.clone(), "--include-ignored".into()]
    }
}

pub async fn the_callers_variables_change_nothing(h: Harness) {
    if std::env::var_os(INNER).is_none() {
        let traps = [
            ("SBATCH_GRES", "gpu:k80:1"),
            ("SBATCH_GPUS", "2"),
            ("SBATCH_ARRAY_INX", "1-3"),
            ("SBATCH_WAIT", "1"),
            ("SBATCH_EXPORT", "NONE"),
            ("SQUEUE_STATES", "SUSPENDED"),
            ("SQUEUE_USERS", "nobody"),
            ("SQUEUE_PARTITION", "none"),
            ("SQUEUE_NAMES", "none"),
            ("SQUEUE_ACCOUNT", "none"),
            ("SQUEUE_FORMAT2", "Name"),
            ("SACCT_FORMAT", "JobName"),
            ("SINFO_PARTITION", "none"),
            ("SCANCEL_STATE", "SUSPENDED"),
            ("SCANCEL_PARTITION", "none"),
            ("SLURM_TIME_FORMAT", "relative"),
            ("TZ", "Pacific/Chatham"),
            ("CUDA_VISIBLE_DEVICES", "7"),
            ("LSB_BJOBS_FORMAT", "user"),
            ("BSUB_CHK_RESREQ", "1"),
            ("BSUB_QUIET", "1"),
            (INNER, "1"),
        ];
        let line = h.this_test();
        let again =
            tokio::process::Command::new(&line[0]).args(&line[1..]).envs(traps).output().await.unwrap();
        let output = String::from_utf8_lossy(&again.stdout);
        return assert!(output.contains(" 1 passed"), "{output}");
    }
    let spec = h.shell("echo ${HPC_ARRAY_INDEX-single} $X ${SLURM_JOB_NUM_NODES-1} $CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES").env("X", "x");
    let output = h.output(h.with_gpus(spec, GpuRequest::new(1))).await;
    assert!(output.starts_with("single x 1 ") && !output.contains('7'), "{output}");

    let held = h.submit(h.shell("true").hold(true)).await;
    let record = h.client.status([held.id()]).await.remove(0).unwrap().remove(0);
    assert_eq!((record.state, record.id.index()), (JobState::Held, None));
    let now = std::time::SystemTime::now() + Duration::from_secs(120);
    assert!(now.duration_since(record.submitted.unwrap()).unwrap() < Duration::from_secs(300));
    held.cancel().await.unwrap();
    assert_eq!(
        h.scheduler.jobs(&crate::JobQuery::ids([held.id()])).await.unwrap().records[0].state,
        JobState::Cancelled
    );
    assert!(!h.client.nodes().await.unwrap().is_empty());
}

pub async fn a_job_submits_a_job(h: Harness) {
    if std::env::var_os(INNER).is_none() {
        let line = h.this_test();
        let outer = h
            .spec(JobSpec::new(&line[0]).args(&line[1..]).env(INNER, "1"))
            .tasks(2)
            .nodes(1)
            .memory(Memory::mib(500));
        let task = h.submit(outer.array(Array::of([5]))).await.tasks().remove(0);
        task.wait().await.unwrap();
        let output = task.logs(crate::Log::Stdout).await.unwrap();
        return assert!(output.contains(" 1 passed"), "{output}");
    }
    let inner = h
        .shell("echo ${HPC_ARRAY_INDEX-no}-${SLURM_ARRAY_TASK_ID-no}")
        .memory_per_cpu(Memory::mib(100))
        .launcher(Launcher::Srun);
    assert_eq!(h.output(inner).await, "no-no\n");
}
