use std::time::Duration;

use super::{Finding, NoGpuCause, Severity};
use crate::{Client, ErrorKind, JobRecord, JobSpec, Log, Program, Result};

/// It needs nothing of ours on the node. A sick driver can hang its own tools.
const PROBE: &str = r#"for name in CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES; do echo "$name=${!name-(unset)}"; done
echo "device files:" $(find /dev -maxdepth 1 -type c \( -name 'nvidia*' -o -name kfd \))
[ -r /dev/kfd ] && [ -w /dev/kfd ] && echo "usable: /dev/kfd"
if command -v nvidia-smi >/dev/null; then timeout 30 nvidia-smi -L 2>&1; else echo "nvidia-smi is not installed"
  for file in /dev/nvidia[0-9]*; do (: <>"$file") 2>/dev/null && [ -c "$file" ] && echo "usable: $file"; done; fi
true"#;

pub(crate) async fn probe(client: &Client, spec: &JobSpec, wait: Duration) -> Finding {
    let mut probe = spec
        .clone()
        .name("hpc-probe")
        .time_limit(Duration::from_secs(120))
        .stdout("hpc-probe-{id}.out")
        .hold(false)
        .retry_failed(false);
    (probe.program, probe.args) = (Program::Script(PROBE.into()), Vec::new());
    (probe.launcher, probe.array, probe.key, probe.warning, probe.start_time, probe.stdin, probe.stderr) =
        Default::default();
    (probe.dependencies, probe.launcher_options, probe.distributed, probe.attempts) = Default::default();
    match run_probe(client, probe, wait).await {
        Ok(Ok((record, output))) => judge(spec, &record, &output),
        Ok(Err(why)) => {
            Finding::new(Severity::Note, "the probe did not start in time, and was cancelled").evidence(why)
        }
        Err(error) if error.kind() == ErrorKind::Unsatisfiable => {
            Finding::from_error("the probe was refused", &error).because(NoGpuCause::RequestWrong)
        }
        Err(error) => Finding::from_error("the probe could not be run", &error),
    }
}

async fn run_probe(
    client: &Client,
    probe: JobSpec,
    wait: Duration,
) -> Result<Result<(JobRecord, String), String>> {
    let job = client.submit(probe).await?;
    let Ok(outcome) = tokio::time::timeout(wait, job.wait()).await else {
        let why = job.why().await;
        job.cancel().await?;
        return Ok(Err(why?.to_string()));
    };
    let (outcome, output) = (outcome?, job.logs(Log::Stdout).await?);
    job.remove_logs().await?;
    Ok(Ok((outcome.record().clone(), output)))
}

fn judge(spec: &JobSpec, record: &JobRecord, output: &str) -> Finding {
    let evidence = format!("job {} on {}\n{output}", record.id, record.nodes.join(", "));
    let problem = |summary: &str, fix: &str, cause| {
        Finding::new(Severity::Problem, summary).evidence(&evidence).fix(fix).because(cause)
    };
    let variable = |name: &str| {
        output
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .filter(|value| *value != "(unset)")
    };
    let names_devices = |value: &str| {
        value.starts_with(|c: char| c.is_ascii_digit())
            || value.starts_with("GPU-")
            || value.starts_with("MIG-")
    };
    let selections = [variable("CUDA_VISIBLE_DEVICES"), variable("ROCR_VISIBLE_DEVICES")];
    let is_selected = selections.into_iter().flatten().any(names_devices);

    if !output.contains("device files:") {
        let finding =
            Finding::new(Severity::Problem, format!("the job is {} before its program starts", record.state));
        return finding
            .evidence(evidence)
            .fix("check the working directory, the modules and the set-up lines");
    }
    if record.gpus.is_empty() && !is_selected {
        return match spec.gpus {
            Some(_) => problem(
                "the job asked for a GPU and was given none",
                "a site's filter or wrapper dropped the request; ask how it wants GPUs spelt",
                NoGpuCause::RequestWrong,
            ),
            None => problem(
                "the job was given no GPU",
                "add `--gpus 1`, or a `GpuRequest`",
                NoGpuCause::NotRequested,
            ),
        };
    }
    if !is_selected && selections.iter().any(Option::is_some) {
        return problem(
            "the job was given a GPU, and a variable hides it",
            "remove what sets it from the set-up lines, modules or login files",
            NoGpuCause::NotDetected,
        );
    }
    if !output.lines().any(|line| line.starts_with("GPU ") || line.starts_with("usable: ")) {
        let fix = "check the node's driver and the permissions of its device files; in a container, pass --nv or --rocm";
        return problem(
            "the job was given a GPU, and no driver on the node shows it",
            fix,
            NoGpuCause::NotDetected,
        );
    }
    let finding = Finding::new(Severity::Ok, "the job was given a GPU, and the node's driver shows it")
        .evidence(evidence);
    finding
        .fix("if a program still finds none, it is built for another vendor, or needs a newer driver or card")
}
