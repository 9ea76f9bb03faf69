//! What is checked in place of a case that a backend cannot run.

use std::time::{Duration, SystemTime};

use super::Harness;
use crate::{Array, ErrorKind, Feature, GpuRequest, Launcher, Memory, Signal};

/// Asks for each feature that the backend lacks, and expects a refusal.
pub(super) async fn check(h: Harness, lacking: &[Feature]) {
    let (spec, hour) = (h.shell("true"), Duration::from_secs(3600));
    for feature in lacking {
        let submit = async |spec| h.client.submit(spec).await.map(drop);
        let spec = spec.clone();
        let result = match feature {
            Feature::Nodes => submit(spec.nodes(1)).await,
            Feature::Tasks => submit(spec.tasks(2)).await,
            Feature::CpusPerTask => submit(spec.cpus_per_task(2)).await,
            Feature::Memory => submit(spec.memory(Memory::gib(1))).await,
            Feature::Gpus => submit(spec.gpus(GpuRequest::new(1))).await,
            Feature::TimeLimit => submit(spec.time_limit(hour)).await,
            Feature::StartTime => submit(spec.start_time(SystemTime::now() + hour)).await,
            Feature::TaskLauncher => submit(spec.launcher(Launcher::Srun)).await,
            Feature::Distributed => submit(spec.distributed(true)).await,
            Feature::Attempts => submit(spec.attempts(2)).await,
            Feature::Warning => submit(spec.warning(Signal::Usr1, hour)).await,
            Feature::Array => submit(spec.array(Array::new(2))).await,
            Feature::Dependencies => submit(spec.after(&h.submit(h.lasting()).await)).await,
            Feature::Hold => submit(spec.hold(true)).await,
            Feature::SignalAction => h.running("").await.signal(Signal::Usr1).await,
            Feature::RequeueAction => h.running("").await.requeue().await,
            other => panic!("the suite has no way to ask for {other:?}"),
        };
        let refusal = result.expect_err("a feature that the rules leave out is refused");
        assert_eq!((refusal.kind(), refusal.field()), (ErrorKind::Unsupported, feature.field()), "{refusal}");
    }
    println!("{} lacks {lacking:?}, so only the refusal was checked", h.rules.family);
}
