//! `hpc devices` and `hpc doctor`.

use std::{path::PathBuf, time::Duration};

use hpc_sdk::{
    Connection, JobSpec, Result,
    diagnosis::Severity,
    gpu::{Amd, Device, Host},
};
use serde_json::json;

use crate::{
    args::{DoctorArgs, Words},
    output::{
        self, Output,
        flags::in_flags,
        progress::waiting_for,
        table::{Colour, Fit, Table, cell, optional},
    },
    request::Work,
};

pub(crate) async fn devices(is_visible: bool, sysfs_root: Option<PathBuf>, out: Output) -> Result<u8> {
    let host = sysfs_root.map_or_else(
        || Host::with(hpc_sdk::gpu::Nvidia::new().with_processes()).and(Amd::new()),
        |root| Host::with(Amd::with_root(root)),
    );
    let devices = if is_visible { host.visible().await? } else { host.devices().await? };
    if out.json {
        output::lines(devices.iter().map(|device| json!(device)))?;
    } else if devices.is_empty() {
        output::remark(format_args!("there is no {}GPU here", if is_visible { "visible " } else { "" }));
    } else {
        device_table(&devices).print()?;
    }
    Ok(0)
}

pub(crate) fn device_table(devices: &[Device]) -> Table {
    let size = |size: Option<hpc_sdk::Memory>| optional(size.map(|size| format!("{size:#}")));
    let row = |device: &Device| {
        [
            optional(device.index),
            cell(&device.name),
            size(device.memory_total),
            size(device.usage.memory_used),
            optional(device.usage.utilisation.map(|percent| format!("{percent}%"))),
            optional(
                device.capability.map(|capability| capability.to_string()).or(device.gfx_target.clone()),
            ),
            optional(device.pci_address.as_ref()),
            device
                .fault
                .as_ref()
                .map_or_else(|| optional(device.uuid.as_ref()), |fault| cell(fault).coloured(Colour::Red)),
        ]
    };
    let columns = [
        ("INDEX", Fit::Keep),
        ("NAME", Fit::Cut(16)),
        ("MEMORY", Fit::Keep),
        ("USED", Fit::Keep),
        ("BUSY", Fit::Keep),
        ("TARGET", Fit::Keep),
        ("PCI", Fit::Spare(12)),
        ("UUID", Fit::Cut(12)),
    ];
    Table::new(columns, devices.iter().map(row))
}

pub(crate) async fn doctor(cluster: &Connection, args: DoctorArgs, out: Output) -> Result<u8> {
    let bare = JobSpec::new("true");
    let work = match &args.script {
        Some(path) => Work::script(path, &[]).await?,
        None if args.program.is_empty() => Work::Program(bare.clone().into()),
        None => Work::program(&args.program),
    };
    let spec = work.into_spec(cluster, &args.job, &Words::default()).await?;
    let mut findings = cluster.doctor((spec != bare).then_some(&spec)).await;
    if args.probe {
        let spec = if spec == bare { spec.gpus(hpc_sdk::GpuRequest::new(1)) } else { spec };
        findings.push(waiting_for("the probe job", cluster.probe(&spec, Duration::from_secs(300))).await);
    }
    match out.json {
        true => output::lines(findings.iter().map(|finding| json!(finding)))?,
        false => {
            let text: String = findings.iter().map(|finding| format!("{finding}\n")).collect();
            output::print(&output::printable_lines(&in_flags(&text)))?;
        }
    }
    Ok(findings.iter().any(|finding| finding.severity == Severity::Problem).into())
}
