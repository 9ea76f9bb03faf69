use hpc_core::{
    GpuFacts, GpuVendor,
    backend::{Checks, async_trait},
    diagnosis::{Finding, Severity},
};

use crate::{
    Lsf, inventory,
    settings::{GpuSyntax, Settings},
};

/// Prints what `lim -V` says, and then any ROCm SMI library, and whether this host has an AMD GPU.
const HOST_CHECK: &str = r#""${LSF_SERVERDIR:+$LSF_SERVERDIR/}lim" -V 2>&1 | grep -i 'LSF\|binary type'
{ /sbin/ldconfig -p | grep -o '/.*librocm_smi64.*'; ls "${ROCM_PATH:-/opt/rocm}"/lib/librocm_smi64.so*; } 2>/dev/null | head -n 1; :"#;

#[async_trait]
impl Checks for Lsf {
    async fn run(&self) -> Vec<Finding> {
        self.doctor().await
    }
}

impl Lsf {
    /// Checks what decides whether LSF sees a cluster's GPUs, AMD's above all: the Fix Pack, the settings in
    /// `lsf.conf`, what `lshosts -gpu` lists, and the ROCm SMI library.
    ///
    /// [`Client::doctor`](hpc_core::Client::doctor) includes these. Cards can stay unseen although all of them pass.
    pub async fn doctor(&self) -> Vec<Finding> {
        let settings = match self.settings().await {
            Ok(settings) => settings,
            Err(error) => return vec![Finding::from_error("LSF's settings cannot be read", &error)],
        };
        let (table, host) =
            tokio::join!(self.text("lshosts", &["-gpu", "-w"]), self.text("sh", &["-c", HOST_CHECK]));
        let (table, host) = (table.unwrap_or_default(), host.unwrap_or_default());
        let (library, lim): (Vec<&str>, Vec<&str>) =
            host.lines().partition(|line| line.contains("librocm_smi64"));
        let version = format!(
            "lsid: {}\nlim -V: {}",
            settings.version.as_deref().unwrap_or("unknown"),
            lim.first().unwrap_or(&"not on this host")
        );
        let mut findings = vec![match settings.has_fix_pack(11) {
            true => Finding::new(Severity::Ok, "this Fix Pack knows AMD cards").evidence(version),
            false => Finding::new(Severity::Note, "this Fix Pack is from before LSF knew AMD cards")
                .evidence(version)
                .fix("for AMD cards, install Fix Pack 11 or later; the newest cards need the newest"),
        }];
        findings.extend(check_conf(settings));

        let hosts = inventory::gpus("", "", &table);
        let has_amd = hosts.values().flatten().any(|gpus| GpuFacts::of(gpus).vendor == Some(GpuVendor::Amd));
        let listed = table.lines().take(12).collect::<Vec<_>>().join("\n");
        if has_amd {
            findings.push(
                Finding::new(Severity::Ok, "lshosts -gpu lists AMD cards")
                    .evidence(listed)
                    .fix("a job gets one only if it asks for vendor amd"),
            );
            return findings;
        }
        let fix = "if the cluster has some, run this check on their hosts, and send the findings to IBM if all of them pass";
        findings
            .push(Finding::new(Severity::Note, "lshosts -gpu lists no AMD card").evidence(listed).fix(fix));
        findings.push(match library.first() {
            Some(path) => Finding::new(Severity::Ok, "the ROCm SMI library is on this host").evidence(path),
            None => Finding::new(Severity::Note, "the ROCm SMI library is not on this host")
                .fix("LSF is reported to need librocm_smi64 on each host with AMD cards; install it there and restart lim"),
        });
        findings
    }
}

fn check_conf(settings: &Settings) -> Vec<Finding> {
    if !settings.has_conf {
        return vec![
            Finding::new(Severity::Note, "lsf.conf cannot be read")
                .fix("set LSF_ENVDIR, as LSF's own profile.lsf does"),
        ];
    }
    let check = |name: &str, severity: Option<Severity>, summary: &str, fix: &str| {
        let evidence = format!("{name}={}", settings.get(name).unwrap_or("(unset)"));
        severity
            .map_or_else(
                || Finding::new(Severity::Ok, format!("{name} is as it should be")),
                |severity| Finding::new(severity, summary).fix(fix),
            )
            .evidence(evidence)
    };
    let is_off = |name| settings.get(name).is_some() && !settings.is_on(name);
    let (is_limited, autoconfig, ignore) =
        (settings.gpu_syntax() != GpuSyntax::Extended, "LSF_GPU_AUTOCONFIG", "LSF_GPU_RESOURCE_IGNORE");
    vec![
        check(
            "LSB_GPU_NEW_SYNTAX",
            is_limited.then_some(Severity::Problem),
            "jobs cannot ask for a vendor, model or memory",
            "set LSB_GPU_NEW_SYNTAX=extend",
        ),
        check(
            autoconfig,
            is_off(autoconfig).then_some(Severity::Problem),
            "LSF does not look for GPUs",
            "set LSF_GPU_AUTOCONFIG=Y, and restart lim",
        ),
        check(
            ignore,
            is_off(ignore).then_some(Severity::Note),
            "the older, numbered GPU resources are in use",
            "IBM advises Y; that alone has not always made cards appear",
        ),
    ]
}
