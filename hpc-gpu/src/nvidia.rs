use std::{
    ffi::{OsString, c_uint},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, OnceLock},
};

use hpc_core::{ComputeCapability, Error, ErrorKind, GpuVendor, Memory, Result};
use nvml_wrapper::{
    Device as Handle, Nvml,
    enum_wrappers::device::{ComputeMode as NvmlMode, EccCounter, MemoryError, TemperatureSensor},
    error::NvmlError,
};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlMemory_t, nvmlReturn_t};

use crate::{ComputeMode, Device, DeviceSource, Partition, Usage, processes::processes};

/// NVIDIA cards, through NVML. It is initialised once, at the first query, and never initialises CUDA.
#[derive(Clone, Debug)]
pub struct Nvidia {
    library: OsString,
    nvml: Arc<OnceLock<Nvml>>,
    root: PathBuf,
    lists_processes: bool,
}

impl Default for Nvidia {
    fn default() -> Self {
        Self::new()
    }
}

impl Nvidia {
    /// The system's library.
    pub fn new() -> Self {
        static SYSTEM: LazyLock<Nvidia> = LazyLock::new(|| Nvidia::with_library("libnvidia-ml.so.1"));
        SYSTEM.clone()
    }

    /// The library at this path.
    pub fn with_library(path: impl Into<OsString>) -> Self {
        Self { library: path.into(), nvml: Arc::default(), root: "/".into(), lists_processes: false }
    }

    /// Also lists the processes on each device, which takes three more calls to the driver for each.
    pub fn with_processes(self) -> Self {
        Self { lists_processes: true, ..self }
    }

    /// Looks under this folder, which holds `sys/bus`, for cards whose driver is not loaded.
    pub fn with_root(self, root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), ..self }
    }

    fn has_a_card(&self) -> bool {
        let is_card = |device: fs::DirEntry| {
            let starts = |name, start| {
                fs::read_to_string(device.path().join(name)).is_ok_and(|id| id.starts_with(start))
            };
            starts("vendor", "0x10de") && starts("class", "0x03")
        };
        fs::read_dir(self.root.join("sys/bus/pci/devices")).into_iter().flatten().flatten().any(is_card)
    }

    /// `None` where there is no driver. A failure is not kept, since a driver may be mended.
    fn nvml(&self) -> Result<Option<&Nvml>> {
        if let Some(nvml) = self.nvml.get() {
            return Ok(Some(nvml));
        }
        match Nvml::builder().lib_path(&self.library).init() {
            Ok(nvml) => Ok(Some(self.nvml.get_or_init(|| nvml))),
            Err(NvmlError::LibloadingError(_)) if !Path::new("/proc/driver/nvidia/version").exists() => {
                Ok(None)
            }
            // Sites give all their nodes one image.
            Err(NvmlError::DriverNotLoaded) if !self.has_a_card() => Ok(None),
            Err(error) => Err(broken(&error)),
        }
    }
}

fn broken(error: &NvmlError) -> Error {
    let (kind, cause, hint) = match error {
        NvmlError::LibloadingError(_) => (
            ErrorKind::Config,
            "is loaded, but its library is missing",
            "install libnvidia-ml; in a container, pass --nv or --gpus",
        ),
        NvmlError::DriverNotLoaded => (
            ErrorKind::Config,
            "is installed, but its kernel module is not loaded",
            "use a GPU node, or have an administrator run `modprobe nvidia`",
        ),
        NvmlError::LibRmVersionMismatch => (
            ErrorKind::Config,
            "has a version mismatch between its library and its kernel module",
            "reboot the host, as is needed after an upgrade",
        ),
        NvmlError::NoPermission => (
            ErrorKind::PermissionDenied,
            "denies this user permission",
            "check the owner and mode of /dev/nvidia*",
        ),
        _ => (
            ErrorKind::Unavailable,
            "fails",
            "see what `nvidia-smi` says; inside a job, check that it asked for a GPU",
        ),
    };
    Error::new(kind, format!("NVIDIA's driver {cause}")).with_reply(&error.to_string()).with_hint(hint)
}

impl DeviceSource for Nvidia {
    fn devices(&self) -> Result<Vec<Device>> {
        let Some(nvml) = self.nvml()? else { return Ok(Vec::new()) };
        let driver_version = nvml.sys_driver_version().ok();
        let mut devices = Vec::new();
        for index in 0..nvml.device_count().map_err(|error| broken(&error))? {
            let mut blank = Device::new(GpuVendor::Nvidia, "NVIDIA GPU");
            (blank.index, blank.driver_version) = (Some(index), driver_version.clone());
            match nvml
                .device_by_index(index)
                .and_then(|handle| with_slices(&handle, &blank, self.lists_processes))
            {
                Ok(found) => devices.extend(found),
                // A cgroup, or its file's mode, keeps it for others. CUDA passes over it too.
                Err(NvmlError::NoPermission) => {}
                Err(error) => devices.push(Device { fault: Some(error.to_string()), ..blank }),
            }
        }
        Ok(devices)
    }

    fn usage(&self, device: &Device) -> Usage {
        let gpu = || self.nvml.get()?.device_by_index(device.index?).ok();
        let handle = match device.partition {
            Some(Partition::Mig { slot, .. }) => gpu().and_then(|gpu| gpu.mig_device_by_index(slot).ok()),
            _ => gpu(),
        };
        handle.map(|handle| measure(&handle).1).unwrap_or_default()
    }
}

fn with_slices(handle: &Handle<'_>, blank: &Device, lists_processes: bool) -> Result<Vec<Device>, NvmlError> {
    let mut whole = blank.clone();
    whole.pci_address =
        handle.pci_info().ok().map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
    whole.capability = handle.cuda_compute_capability().ok().and_then(|capability| {
        Some(ComputeCapability {
            major: capability.major.try_into().ok()?,
            minor: capability.minor.try_into().ok()?,
        })
    });
    whole.compute_mode = handle.compute_mode().ok().map(|mode| match mode {
        NvmlMode::Default => ComputeMode::Default,
        NvmlMode::ExclusiveProcess | NvmlMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
        NvmlMode::Prohibited => ComputeMode::Prohibited,
    });
    let is_divided = handle.mig_mode().is_ok_and(|mode| mode.current == 1);
    let mut devices = vec![Device { is_divided, ..describe(handle, &whole, lists_processes)? }];
    // The count is the most there can be, and any slot may be empty.
    for slot in 0..handle.mig_device_count().ok().filter(|_| is_divided).unwrap_or(0) {
        let Ok(slice) = handle.mig_device_by_index(slot) else { continue };
        let lib = slice.nvml().lib();
        let gpu_instance = instance_id(&slice, lib.nvmlDeviceGetGpuInstanceId.as_ref().ok());
        let compute_instance = instance_id(&slice, lib.nvmlDeviceGetComputeInstanceId.as_ref().ok());
        devices.extend(describe(&slice, &whole, lists_processes).map(|device| Device {
            partition: Some(Partition::Mig { slot, gpu_instance, compute_instance }),
            compute_units: slice.attributes().ok().map(|attributes| attributes.multiprocessor_count),
            ..device
        }));
    }
    Ok(devices)
}

fn describe(handle: &Handle<'_>, card: &Device, lists_processes: bool) -> Result<Device, NvmlError> {
    let name = handle.name()?;
    let (memory_total, usage) = measure(handle);
    let errors = |kind| handle.total_ecc_errors(kind, EccCounter::Volatile).ok();
    Ok(Device {
        name,
        uuid: handle.uuid().ok(),
        memory_total,
        usage,
        temperature: handle.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        ecc_corrected: errors(MemoryError::Corrected),
        ecc_uncorrected: errors(MemoryError::Uncorrected),
        processes: if lists_processes { processes(handle, card.driver_version.as_deref()) } else { None },
        ..card.clone()
    })
}

fn measure(handle: &Handle<'_>) -> (Option<Memory>, Usage) {
    let memory = handle.memory_info().ok().map(|memory| [memory.total, memory.used, memory.free]);
    let [total, memory_used, memory_free] = memory
        .or_else(|| old_memory_info(handle))
        .map(|sizes| sizes.map(Memory::bytes).map(Some))
        .unwrap_or_default();
    let usage = Usage {
        memory_used,
        memory_free,
        utilisation: handle.utilization_rates().ok().map(|rates| rates.gpu),
        power: handle.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
    };
    (total, usage)
}

/// Drivers before 510, the last for a K80, have only the first form of the call.
#[allow(unsafe_code)]
fn old_memory_info(handle: &Handle<'_>) -> Option<[u64; 3]> {
    let call = handle.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
    let mut memory = nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle is live while it is borrowed, and the call writes one such struct.
    (unsafe { call(handle.handle(), &mut memory) } == 0).then_some([memory.total, memory.used, memory.free])
}

#[allow(unsafe_code)]
fn instance_id(
    handle: &Handle<'_>,
    call: Option<&unsafe extern "C" fn(nvmlDevice_t, *mut c_uint) -> nvmlReturn_t>,
) -> Option<u32> {
    let (call, mut id) = (call?, 0);
    // SAFETY: the handle is live while it is borrowed, and the call writes one number.
    (unsafe { call(handle.handle(), &mut id) } == 0).then_some(id)
}
