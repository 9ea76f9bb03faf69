//! Devices that do not exist, for tests.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hpc_core::{Error, GpuVendor, Memory, Result};

use crate::{Device, DeviceSource, Host, Usage};

/// A [`DeviceSource`] that a test controls. Clones share the devices.
#[derive(Clone, Debug)]
pub struct FakeDevices(Arc<Mutex<Result<Vec<Device>>>>);

impl FakeDevices {
    /// These devices. Only one with an `index` can be visible.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        Self(Arc::new(Mutex::new(Ok(devices.into_iter().collect()))))
    }

    /// This many NVIDIA cards of one kind.
    pub fn nvidia(name: &str, memory: Memory, count: u32) -> Self {
        Self::new((0..count).map(|index| Device {
            index: Some(index),
            uuid: Some(format!("GPU-{index:08x}-0000-0000-0000-000000000000")),
            memory_total: Some(memory),
            ..Device::new(GpuVendor::Nvidia, name)
        }))
    }

    /// A host with these devices alone, which ignores this process's variables.
    pub fn host(&self) -> Host {
        Host::with(self.clone()).variables::<String>([])
    }

    /// Changes the device at this place in the list.
    pub fn edit(&self, place: usize, change: impl FnOnce(&mut Device)) {
        self.state().as_mut().ok().and_then(|devices| devices.get_mut(place)).map(change);
    }

    /// Makes the driver fail from now on.
    pub fn fail(&self, error: Error) {
        *self.state() = Err(error);
    }

    fn state(&self) -> MutexGuard<'_, Result<Vec<Device>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeviceSource for FakeDevices {
    fn devices(&self) -> Result<Vec<Device>> {
        self.state().clone()
    }

    fn usage(&self, device: &Device) -> Usage {
        let is_it = |other: &&Device| {
            (other.vendor, other.index, &other.partition) == (device.vendor, device.index, &device.partition)
        };
        self.state().iter().flatten().find(is_it).map(|device| device.usage).unwrap_or_default()
    }
}
