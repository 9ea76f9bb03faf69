//! The few calls of the CUDA driver that need no context.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_int},
    mem::ManuallyDrop,
};

use hpc_core::{ComputeCapability, Error, ErrorKind, Memory, Result};
use libloading::Library;
use serde::Serialize;

use crate::ComputeMode;

/// What the CUDA driver says of a device: the properties that MATLAB's `gpuDevice` shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CudaProperties {
    /// Its number in this process, from 0.
    pub ordinal: u32,
    /// Its name.
    pub name: String,
    /// Its compute capability.
    pub capability: ComputeCapability,
    /// Whether it has double precision.
    pub supports_double: bool,
    /// The newest CUDA that the driver serves, such as `12.4`.
    pub cuda_version: String,
    /// Its memory, less what the driver keeps. What is free is in [`Usage`](crate::Usage).
    pub memory_total: Memory,
    /// The most threads in a block.
    pub max_threads_per_block: u32,
    /// The most shared memory of a block.
    pub max_shared_memory_per_block: Memory,
    /// The largest block, in each dimension.
    pub max_block_size: [u32; 3],
    /// The largest grid, in each dimension.
    pub max_grid_size: [u32; 3],
    /// The threads in a warp.
    pub warp_size: u32,
    /// Its multiprocessors.
    pub multiprocessors: u32,
    /// Its usual clock rate, in kHz.
    pub clock_khz: u32,
    /// Who may create a context on it.
    pub compute_mode: ComputeMode,
    /// Whether it copies and computes at once.
    pub overlaps_transfers: bool,
    /// Whether long kernels are stopped.
    pub has_kernel_timeout: bool,
    /// Whether it can map host memory.
    pub can_map_host_memory: bool,
    /// Whether it shares the host's memory.
    pub is_integrated: bool,
}

const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;

fn check(code: c_int) -> Result<()> {
    let (cause, hint) = match code {
        0 => return Ok(()),
        34 => ("the library is the toolkit's stub", "take its stubs folder off LD_LIBRARY_PATH"),
        802 => ("the system is not ready", "have an administrator start the fabric manager"),
        803 | 804 => {
            ("the library does not match the kernel module", "reboot the host, as is needed after an upgrade")
        }
        _ => ("the driver fails", "see what `nvidia-smi` says, and that /dev/nvidia-uvm exists"),
    };
    Err(Error::new(ErrorKind::Unavailable, format!("{cause} (CUDA error {code})")).with_hint(hint))
}

/// # Safety
/// `F` must be the type of the function with that name.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name.as_bytes()) };
    symbol
        .map(|symbol| *symbol)
        .map_err(|error| Error::new(ErrorKind::Config, error.to_string()).with_hint("upgrade the driver"))
}

pub(crate) fn properties(path: &OsStr) -> Result<Vec<CudaProperties>> {
    // SAFETY: the driver's library is made to be loaded. It starts threads, so it is never unloaded.
    let library = ManuallyDrop::new(unsafe { Library::new(path) }.map_err(|error| {
        Error::new(ErrorKind::Config, error.to_string())
            .with_hint("use a host with NVIDIA's driver; in a container, pass --nv or --gpus")
    })?);
    // SAFETY: these are the types in cuda.h, and each call writes only what it is given room for.
    let (init, count, version, device, attribute, memory, name) = unsafe {
        (
            function::<extern "C" fn(u32) -> c_int>(&library, "cuInit")?,
            function::<extern "C" fn(&mut c_int) -> c_int>(&library, "cuDeviceGetCount")?,
            function::<extern "C" fn(&mut c_int) -> c_int>(&library, "cuDriverGetVersion")?,
            function::<extern "C" fn(&mut c_int, c_int) -> c_int>(&library, "cuDeviceGet")?,
            function::<extern "C" fn(&mut c_int, c_int, c_int) -> c_int>(&library, "cuDeviceGetAttribute")?,
            function::<extern "C" fn(&mut usize, c_int) -> c_int>(&library, "cuDeviceTotalMem_v2")?,
            function::<extern "C" fn(&mut [u8; 256], c_int, c_int) -> c_int>(&library, "cuDeviceGetName")?,
        )
    };
    match init(0) {
        NO_DEVICE | INVALID_DEVICE => return Ok(Vec::new()),
        code => check(code)?,
    }
    let version = written(|out| version(out))?;
    let describe = |ordinal| {
        let device = written(|out| device(out, ordinal))?;
        let get = |number| written(|out| attribute(out, number, device)).map(c_int::unsigned_abs);
        let mut text = [0; 256];
        check(name(&mut text, 255, device))?;
        let capability = ComputeCapability { major: get(75)? as u8, minor: get(76)? as u8 };
        Ok(CudaProperties {
            ordinal: ordinal.unsigned_abs(),
            name: CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned(),
            capability,
            supports_double: capability >= ComputeCapability { major: 1, minor: 3 },
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            memory_total: Memory::bytes(written(|out| memory(out, device))? as u64),
            max_threads_per_block: get(1)?,
            max_shared_memory_per_block: Memory::bytes(get(8)?.into()),
            max_block_size: [get(2)?, get(3)?, get(4)?],
            max_grid_size: [get(5)?, get(6)?, get(7)?],
            warp_size: get(10)?,
            multiprocessors: get(16)?,
            clock_khz: get(13)?,
            compute_mode: match get(20)? {
                0 => ComputeMode::Default,
                2 => ComputeMode::Prohibited,
                _ => ComputeMode::ExclusiveProcess,
            },
            overlaps_transfers: get(40)? > 0,
            has_kernel_timeout: get(17)? > 0,
            can_map_host_memory: get(19)? > 0,
            is_integrated: get(18)? > 0,
        })
    };
    (0..written(|out| count(out))?).map(describe).collect()
}

fn written<T: Default>(call: impl FnOnce(&mut T) -> c_int) -> Result<T> {
    let mut value = T::default();
    check(call(&mut value)).map(|()| value)
}
