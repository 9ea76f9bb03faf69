//! The processes on an NVIDIA device.

use std::ffi::c_uint;

use hpc_core::Memory;
use nvml_wrapper::Device as Handle;
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlProcessInfo_t, nvmlReturn_t};

use crate::Process;

type ListCall = unsafe extern "C" fn(nvmlDevice_t, *mut c_uint, *mut nvmlProcessInfo_t) -> nvmlReturn_t;

const INSUFFICIENT_SIZE: nvmlReturn_t = 7;
/// Room for processes that start between two calls.
const SPARE_ENTRIES: c_uint = 16;

/// Whether the third form of the calls is sure to write entries of 24 bytes. From 535.43 to 535.86 they have 32.
fn has_sound_v3(driver_version: &str) -> bool {
    let mut numbers = driver_version.split('.').map(|number| number.parse::<u32>().ok());
    match (numbers.next().flatten(), numbers.next().flatten()) {
        (Some(535), Some(minor)) => minor >= 104,
        (Some(major), _) => major >= 510 && major != 535,
        _ => false,
    }
}

pub(crate) fn processes(handle: &Handle<'_>, driver_version: Option<&str>) -> Option<Vec<Process>> {
    let lib = handle.nvml().lib();
    let [mps, compute, graphics] = match driver_version.is_some_and(has_sound_v3) {
        true => [
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
        ],
        false => [
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
        ],
    }
    .map(|call| call.as_ref().ok().copied());

    let mut processes = list(handle, mps, true).unwrap_or_default();
    processes.append(&mut list(handle, compute, false)?);
    processes.append(&mut list(handle, graphics, false).unwrap_or_default());
    processes.sort_by_key(|process| process.pid);
    processes.dedup_by_key(|process| process.pid);
    Some(processes)
}

#[allow(unsafe_code)]
fn list(handle: &Handle<'_>, call: Option<ListCall>, is_mps: bool) -> Option<Vec<Process>> {
    let blank = nvmlProcessInfo_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: 0, computeInstanceId: 0 };
    let (call, mut count): (_, c_uint) = (call?, 0);
    for _ in 0..3 {
        count = count.checked_add(SPARE_ENTRIES).filter(|count| *count < 1 << 20)?;
        let mut entries = vec![blank; count as usize];
        // SAFETY: the handle is live while it is borrowed, and the call writes at most `count` such entries.
        match unsafe { call(handle.handle(), &mut count, entries.as_mut_ptr()) } {
            0 => {
                let process = |entry: &nvmlProcessInfo_t| Process {
                    pid: entry.pid,
                    memory: (entry.usedGpuMemory != u64::MAX).then(|| Memory::bytes(entry.usedGpuMemory)),
                    is_mps,
                };
                return Some(entries.iter().take(count as usize).map(process).collect());
            }
            INSUFFICIENT_SIZE => {}
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn drivers_with_wide_entries_get_the_older_call() {
        for version in ["535.43.02", "535.54.03", "535.86.10", "470.256.02", "535", ""] {
            assert!(!super::has_sound_v3(version), "{version}");
        }
        for version in ["525.147.05", "535.104.05", "590.48.01"] {
            assert!(super::has_sound_v3(version), "{version}");
        }
    }
}
