use std::{
    fs, io,
    path::{Path, PathBuf},
    str::FromStr,
};

use hpc_core::{Card, Error, ErrorKind, GpuVendor, Memory, Result};
use rustix::fs::{Access, access};

use crate::{Device, DeviceSource, Partition, Usage};

/// AMD cards, through the KFD and DRM folders of sysfs. It needs no ROCm, and lists no processes.
#[derive(Clone, Debug)]
pub struct Amd {
    root: PathBuf,
}

impl Default for Amd {
    fn default() -> Self {
        Self::new()
    }
}

impl Amd {
    /// This host's.
    pub fn new() -> Self {
        Self::with_root("/")
    }

    /// Those of the tree under this folder, which holds `sys/class`.
    pub fn with_root(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// The folders named `PREFIX` and a number, in order of that.
    fn numbered(&self, folder: &str, prefix: &str) -> Result<Vec<PathBuf>> {
        let folder = self.root.join(folder);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.root.is_dir() => {
                return Ok(Vec::new());
            }
            entries => entries.map_err(|error| {
                Error::new(ErrorKind::Io, error.to_string())
                    .during(format!("read {}", folder.display()))
                    .with_hint("give a readable folder that holds sys/class")
            })?,
        };
        let number = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse::<u32>().ok()?, entry.path()))
        };
        let mut folders: Vec<_> = entries.flatten().filter_map(number).collect();
        folders.sort();
        Ok(folders.into_iter().map(|(_, path)| path).collect())
    }
}

impl DeviceSource for Amd {
    fn devices(&self) -> Result<Vec<Device>> {
        let mut cards: Vec<Device> = self
            .numbered("sys/class/drm", "card")?
            .iter()
            .filter_map(|card| drm_card(card.join("device")))
            .collect();
        // A node that a cgroup hides cannot be read. ROCr passes over it too, and numbers the rest from 0.
        let nodes = self.numbered("sys/class/kfd/kfd/topology/nodes", "")?;
        let mut devices: Vec<Device> = nodes.iter().filter_map(|node| kfd_node(node, &cards)).collect();
        let addresses: Vec<_> = devices.iter().map(|device| device.pci_address.clone()).collect();
        let is_denied = access(self.root.join("dev/kfd"), Access::READ_OK | Access::WRITE_OK)
            == Err(rustix::io::Errno::ACCESS);
        for (index, device) in (0..).zip(&mut devices) {
            device.index = Some(index);
            device.fault =
                is_denied.then(|| "no permission to open /dev/kfd: join the group render or video".into());
            let is_alone = addresses.iter().filter(|address| **address == device.pci_address).count() == 1;
            let card = cards.iter().find(|card| card.pci_address == device.pci_address);
            // A cgroup may show a job the first partition alone.
            let is_undivided = matches!(&device.partition,
                Some(Partition::Amd { number: 0, mode }) if mode.as_deref().is_none_or(|mode| mode == "SPX"));
            if is_alone && is_undivided {
                device.partition = None;
                // An APU's bank may be all the host memory that it can borrow.
                device.memory_total = card.and_then(|card| card.memory_total).or(device.memory_total);
            } else {
                // The card's figures are not those of one part of it.
                (device.usage, device.sysfs_folder) = (Usage::default(), None);
            }
        }
        cards.retain(|card| !addresses.contains(&card.pci_address));
        devices.append(&mut cards);
        let version = text(&self.root.join("sys/module/amdgpu/version"));
        devices.iter_mut().for_each(|device| device.driver_version.clone_from(&version));
        Ok(devices)
    }

    fn usage(&self, device: &Device) -> Usage {
        device.sysfs_folder.as_deref().map(measure).unwrap_or_default()
    }
}

fn text(path: &Path) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned())
        .filter(|text| !text.is_empty())
}

fn number<T: FromStr>(path: &Path) -> Option<T> {
    text(path)?.parse().ok()
}

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix([' ', '=', ':'])).map(str::trim)
}

fn sensor(folder: &Path, name: &str) -> Option<f64> {
    fs::read_dir(folder.join("hwmon")).ok()?.flatten().find_map(|monitor| number(&monitor.path().join(name)))
}

fn measure(folder: &Path) -> Usage {
    let [total, used] =
        ["mem_info_vram_total", "mem_info_vram_used"].map(|name| number::<u64>(&folder.join(name)));
    Usage {
        memory_used: used.map(Memory::bytes),
        memory_free: total.zip(used).map(|(total, used)| Memory::bytes(total.saturating_sub(used))),
        utilisation: number(&folder.join("gpu_busy_percent")),
        power: sensor(folder, "power1_average")
            .or_else(|| sensor(folder, "power1_input"))
            .map(|microwatts| microwatts / 1e6),
    }
}

fn named(id: u16) -> Device {
    let name = Card::with_pci_id(id).map_or_else(
        || format!("AMD GPU 1002:{id:04x}"),
        |card| format!("AMD Instinct {}", card.name.to_uppercase()),
    );
    Device::new(GpuVendor::Amd, name)
}

fn uuid(unique_id: u64) -> Option<String> {
    (unique_id != 0).then(|| format!("GPU-{unique_id:016x}"))
}

fn drm_card(folder: PathBuf) -> Option<Device> {
    let uevent = text(&folder.join("uevent"))?;
    let id = u16::from_str_radix(field(&uevent, "PCI_ID")?.strip_prefix("1002:")?, 16).ok()?;
    let mut card = named(id);
    // The board's maker writes this name, so it may only say more than the id does, as MI250X does for MI250.
    let agrees = |name: &String| {
        Card::with_pci_id(id)
            .is_none_or(|known| Card::named(name).is_some_and(|card| card.name.starts_with(known.name)))
    };
    card.name = text(&folder.join("product_name")).filter(agrees).unwrap_or(card.name);
    card.pci_address = field(&uevent, "PCI_SLOT_NAME").map(str::to_ascii_lowercase);
    card.uuid = text(&folder.join("unique_id")).and_then(|hex| uuid(u64::from_str_radix(&hex, 16).ok()?));
    card.memory_total = number(&folder.join("mem_info_vram_total")).map(Memory::bytes);
    card.temperature = ["temp1_input", "temp2_input"]
        .iter()
        .find_map(|name| sensor(&folder, name))
        .map(|millidegrees| millidegrees / 1e3);
    let errors = text(&folder.join("ras/umc_err_count")).unwrap_or_default();
    [card.ecc_corrected, card.ecc_uncorrected] = ["ce", "ue"].map(|kind| field(&errors, kind)?.parse().ok());
    card.fault = field(&uevent, "DRIVER")
        .filter(|driver| *driver != "amdgpu")
        .map(|driver| format!("ROCm cannot use a card with the {driver} driver"));
    Some(Device { usage: measure(&folder), sysfs_folder: Some(folder), ..card })
}

fn kfd_node(folder: &Path, cards: &[Device]) -> Option<Device> {
    let properties = text(&folder.join("properties"))?;
    let get = |key| field(&properties, key)?.parse::<u64>().ok();
    let simds = get("simd_count").filter(|count| *count > 0)?;
    // A partition has its number where the PCI function would be.
    let location = get("location_id");
    let address = location
        .map(|at| format!("{:04x}:{:02x}:{:02x}.0", get("domain").unwrap_or(0), at >> 8, (at >> 3) & 31));
    let card = cards.iter().find(|card| card.pci_address == address).cloned();
    let mode =
        card.as_ref().and_then(|card| text(&card.sysfs_folder.as_ref()?.join("current_compute_partition")));
    let device = card.unwrap_or_else(|| named(get("device_id").unwrap_or(0) as u16));
    let device_memory = |bank: fs::DirEntry| {
        let bank = text(&bank.path().join("properties"))?;
        field(&bank, "size_in_bytes")
            .filter(|_| matches!(field(&bank, "heap_type"), Some("1" | "2")))?
            .parse::<u64>()
            .ok()
    };
    let banks = fs::read_dir(folder.join("mem_banks")).into_iter().flatten().flatten();
    Some(Device {
        pci_address: address,
        uuid: get("unique_id").and_then(uuid).or(device.uuid.clone()),
        memory_total: banks.filter_map(device_memory).reduce(u64::saturating_add).map(Memory::bytes),
        gfx_target: get("gfx_target_version")
            .filter(|version| *version > 0)
            .map(|v| format!("gfx{}{:x}{:x}", v / 10_000, v / 100 % 100, v % 100)),
        compute_units: get("simd_per_cu").and_then(|each| simds.checked_div(each)?.try_into().ok()),
        partition: Some(Partition::Amd { number: (location.unwrap_or(0) & 7) as u32, mode }),
        ..device
    })
}
