use hpc_core::diagnosis::{Finding, NoGpuCause, Severity};

use crate::{Allocation, Device, Host};

impl Host {
    /// Checks this host's driver, and whether this process sees its GPUs.
    pub async fn doctor(&self) -> Finding {
        let (devices, visible) = match (self.devices().await, self.visible().await) {
            (Ok(devices), Ok(visible)) => (devices, visible),
            (Err(error), _) | (_, Err(error)) => {
                return Finding::from_error("this host's GPUs cannot be used", &error)
                    .because(NoGpuCause::NotDetected);
            }
        };
        let line = |device: &Device| {
            device.fault.iter().fold(device.name.clone(), |name, fault| format!("{name}: {fault}"))
        };
        let variables = hpc_core::backend::script::GPU_VARIABLES
            .iter()
            .filter_map(|name| Some(format!("{name}={}", self.variable(name)?)));
        let evidence = devices.iter().map(line).chain(variables).collect::<Vec<_>>().join("\n");
        let was_given_some =
            Allocation::from_variables(|name| self.variable(name)).map(|job| !job.gpus.is_empty());
        let finding = match (visible.len(), devices.len(), was_given_some) {
            (0, _, Some(false)) => Finding::new(Severity::Problem, "this job was given no GPU")
                .fix("ask for one")
                .because(NoGpuCause::NotRequested),
            (0, 0, Some(true)) => {
                Finding::new(Severity::Problem, "this job was given a GPU, and no driver shows it")
                    .fix("check the node's driver; in a container, pass --nv or --rocm")
                    .because(NoGpuCause::NotDetected)
            }
            (0, 0, None) => Finding::new(Severity::Ok, "this host has no GPU"),
            (0, ..) => Finding::new(Severity::Problem, "this process sees none of this host's GPUs")
                .fix("unset the variable that hides them")
                .because(NoGpuCause::NotDetected),
            (seen, all, _) => {
                Finding::new(Severity::Ok, format!("this process sees {seen} of this host's {all} devices"))
            }
        };
        finding.evidence(evidence)
    }
}
