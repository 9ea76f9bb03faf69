//! A stand-in for NVIDIA's libraries. The tests build it with rustc, once for each scenario.
//!
//! A handle is a GPU's number plus 1, or for a MIG slice 100 plus its slot.
#![allow(non_snake_case)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const SCENARIO: &str = env!("SCENARIO");
const MIB: u64 = 1 << 20;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
static INITS: AtomicU32 = AtomicU32::new(0);

macro_rules! export {
    ($($name:ident($($argument:tt)*) $body:block)*) => { $(#[unsafe(no_mangle)] extern "C" fn $name($($argument)*) -> u32 $body)* };
}

fn give<T>(out: &mut T, value: T) -> u32 {
    *out = value;
    0
}

fn give_text(out: *mut u8, text: &str) -> u32 {
    unsafe { out.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    0
}

fn give_processes(pids: &[u32], count: &mut u32, out: *mut [u64; 3]) -> u32 {
    let room = std::mem::replace(count, pids.len() as u32);
    if room < *count {
        return INSUFFICIENT_SIZE;
    }
    pids.iter().enumerate().for_each(|(at, pid)| unsafe { out.add(at).write([u64::from(*pid), 512 * MIB, u64::MAX]) });
    0
}

export! {
    nvmlInit_v2() {
        match SCENARIO {
            "unloaded" => 9,
            "mismatch" => 18,
            "denied" => 4,
            // A second initialisation fails, which shows that there is none.
            _ => INITS.fetch_add(1, Relaxed) * 999,
        }
    }
    nvmlShutdown() { 0 }
    nvmlSystemGetDriverVersion(out: *mut u8, _room: u32) { give_text(out, if SCENARIO == "old" { "470.256.02" } else { "535.54.03" }) }
    nvmlDeviceGetCount_v2(out: &mut u32) { give(out, if SCENARIO == "unified" { 1 } else { 2 }) }
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: &mut usize) {
        match (SCENARIO, index) {
            ("lost", 0) => 999,
            ("hang", _) => loop { std::thread::park() },
            _ => give(out, index as usize + 1),
        }
    }
    nvmlDeviceGetName(gpu: usize, out: *mut u8, _room: u32) {
        give_text(out, match gpu {
            100.. => "NVIDIA A100-SXM4-80GB MIG 2g.20gb",
            _ if SCENARIO == "unified" => "NVIDIA GB10",
            _ => "NVIDIA A100-SXM4-80GB",
        })
    }
    nvmlDeviceGetUUID(gpu: usize, out: *mut u8, _room: u32) { give_text(out, &format!("{}-{gpu}-cafe", if gpu < 100 { "GPU" } else { "MIG" })) }
    nvmlDeviceGetPciInfo_v3(gpu: usize, out: &mut [u32; 17]) { give(&mut out[5], 0x3a + gpu as u32) }
    nvmlDeviceGetCudaComputeCapability(_gpu: usize, major: &mut i32, minor: &mut i32) { give(major, 8) + give(minor, 0) }
    nvmlDeviceGetComputeMode(gpu: usize, out: &mut u32) { give(out, if gpu == 2 { 3 } else { 0 }) }
    nvmlDeviceGetMemoryInfo_v2(gpu: usize, out: &mut [u64; 5]) {
        let total = if gpu < 100 { 81_920 } else { 19_968 };
        match SCENARIO {
            "unified" => NOT_SUPPORTED,
            "old" => 13,
            _ => give(out, [0, total, 500, total - 1524, 1024].map(|mib| mib * MIB)),
        }
    }
    nvmlDeviceGetMemoryInfo(_gpu: usize, out: &mut [u64; 3]) {
        if SCENARIO == "old" { give(out, [11_441 * MIB, 11_440 * MIB, MIB]) } else { NOT_SUPPORTED }
    }
    nvmlDeviceGetUtilizationRates(_gpu: usize, out: &mut [u32; 2]) { if SCENARIO == "mig" { NOT_SUPPORTED } else { give(out, [87, 5]) } }
    nvmlDeviceGetTemperature(_gpu: usize, _sensor: u32, out: &mut u32) { give(out, 61) }
    nvmlDeviceGetPowerUsage(_gpu: usize, out: &mut u32) { give(out, 250_500) }
    nvmlDeviceGetTotalEccErrors(_gpu: usize, kind: u32, _counter: u32, out: &mut u64) { give(out, if kind == 0 { 4 } else { 0 }) }
    nvmlDeviceGetComputeRunningProcesses_v2(_gpu: usize, count: &mut u32, out: *mut [u64; 3]) { give_processes(&[700], count, out) }
    nvmlDeviceGetMPSComputeRunningProcesses_v2(_gpu: usize, count: &mut u32, out: *mut [u64; 3]) { give_processes(&[701], count, out) }
    nvmlDeviceGetMigMode(gpu: usize, current: &mut u32, _pending: &mut u32) { give(current, u32::from(SCENARIO == "mig" && gpu == 1)) }
    nvmlDeviceGetMaxMigDeviceCount(_gpu: usize, out: &mut u32) { give(out, 7) }
    nvmlDeviceGetMigDeviceHandleByIndex(_gpu: usize, slot: u32, out: &mut usize) {
        if matches!(slot, 0 | 2) { give(out, 100 + slot as usize) } else { NOT_FOUND }
    }
    nvmlDeviceGetGpuInstanceId(slice: usize, out: &mut u32) { give(out, slice as u32 - 97) }
    nvmlDeviceGetComputeInstanceId(_slice: usize, out: &mut u32) { give(out, 0) }
    nvmlDeviceGetAttributes_v2(_slice: usize, out: &mut [u32; 10]) { give(&mut out[0], 28) }

    cuInit(_flags: u32) {
        match SCENARIO {
            "mismatch" => 803,
            "unloaded" => 100,
            _ => 0,
        }
    }
    cuDriverGetVersion(out: &mut i32) { give(out, 12_020) }
    cuDeviceGetCount(out: &mut i32) { give(out, 2) }
    cuDeviceGet(out: &mut i32, ordinal: i32) { give(out, ordinal) }
    cuDeviceGetName(out: *mut u8, _room: i32, _gpu: i32) { give_text(out, "NVIDIA A100-SXM4-80GB") }
    cuDeviceTotalMem_v2(out: &mut u64, _gpu: i32) { give(out, 81_050 * MIB) }
    cuDeviceGetAttribute(out: &mut i32, attribute: i32, _gpu: i32) {
        give(out, match attribute {
            1..=3 => 1024,
            4 => 64,
            5 => i32::MAX,
            6 | 7 => 65_535,
            8 => 49_152,
            10 => 32,
            13 => 1_410_000,
            16 => 108,
            19 | 40 => 1,
            75 => 8,
            _ => 0,
        })
    }
}
