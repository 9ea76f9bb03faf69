//! Which devices the vendors' runtimes give a process, by its variables.

use std::cmp::Reverse;

use hpc_core::GpuVendor;

use crate::{Device, Partition};

/// NVIDIA's devices, then AMD's.
pub(crate) fn select(devices: &[Device], variable: impl Fn(&str) -> Option<String>) -> Vec<&Device> {
    let of = |vendor| {
        devices.iter().filter(|device| device.vendor == vendor && device.index.is_some()).collect::<Vec<_>>()
    };
    let cuda_list = variable("CUDA_VISIBLE_DEVICES");
    let is_in_pci_order = variable("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let mut visible = cuda(&of(GpuVendor::Nvidia), cuda_list.as_deref(), is_in_pci_order);
    let left = rocr(of(GpuVendor::Amd), variable("ROCR_VISIBLE_DEVICES").as_deref());
    visible.extend(hip(left, variable("HIP_VISIBLE_DEVICES").or(cuda_list).as_deref()));
    visible
}

/// The only device whose UUID starts so.
fn by_uuid<'a>(devices: &[&'a Device], start: &str) -> Option<&'a Device> {
    let start = start.to_ascii_lowercase();
    let mut matching = devices.iter().filter(|device| {
        device.uuid.as_ref().is_some_and(|uuid| uuid.to_ascii_lowercase().starts_with(&start))
    });
    matching.next().filter(|_| start.len() > "GPU-".len() && matching.next().is_none()).copied()
}

fn has(devices: &[&Device], device: &Device) -> bool {
    devices.iter().any(|other| std::ptr::eq(*other, device))
}

/// The GPU instance and the compute instance of a slice.
fn instances(device: &Device) -> Option<(Option<u32>, Option<u32>)> {
    match device.partition {
        Some(Partition::Mig { gpu_instance, compute_instance, .. }) => Some((gpu_instance, compute_instance)),
        _ => None,
    }
}

fn cuda<'a>(devices: &[&'a Device], list: Option<&str>, is_in_pci_order: bool) -> Vec<&'a Device> {
    let (slices, mut gpus): (Vec<&Device>, Vec<&Device>) =
        devices.iter().partition(|device| instances(device).is_some());
    // CUDA puts the fastest first, by a rule of its own. The newest card is the best guess at that.
    if !is_in_pci_order && gpus.iter().all(|gpu| gpu.fault.is_none()) {
        gpus.sort_by_key(|gpu| Reverse(gpu.capability));
    }
    let slices_of = |gpu: &'a Device| slices.iter().copied().filter(move |slice| slice.index == gpu.index);
    let by_name =
        |entry: &str| match entry.strip_prefix("MIG-").unwrap_or_default().split('/').collect::<Vec<_>>()[..]
        {
            [gpu, outer, inner] => {
                let wanted = (Some(outer.parse().ok()?), Some(inner.parse().ok()?));
                slices_of(by_uuid(&gpus, gpu)?).find(|slice| instances(slice) == Some(wanted))
            }
            _ => by_uuid(devices, entry),
        };
    let (mut named, mut are_names) = (Vec::new(), None);
    for entry in list.into_iter().flat_map(|list| list.split(',')).map(str::trim) {
        let is_name = entry.starts_with("GPU-") || entry.starts_with("MIG-");
        let digits = entry.strip_prefix('+').unwrap_or(entry).split(|c: char| !c.is_ascii_digit()).next();
        let device = if is_name {
            by_name(entry)
        } else {
            digits.and_then(|digits| gpus.get(digits.parse::<usize>().ok()?).copied())
        };
        match device.filter(|_| *are_names.get_or_insert(is_name) == is_name) {
            Some(device) if has(&named, device) => return Vec::new(),
            Some(device) => named.push(device),
            None => break,
        }
    }
    let named = if list.is_some() { &named } else { &gpus };
    let usable = named
        .iter()
        .filter_map(|device| if device.is_divided { slices_of(device).next() } else { Some(*device) });
    let (mut parts, whole): (Vec<&Device>, Vec<&Device>) =
        usable.partition(|device| instances(device).is_some());
    // A slice hides whole GPUs. Before driver 570 a process gets one, and later one for each GPU instance.
    let driver =
        parts.first().and_then(|slice| slice.driver_version.as_ref()?.split('.').next()?.parse::<u32>().ok());
    let mut taken = std::collections::HashSet::new();
    parts.retain(|slice| {
        taken.insert((driver >= Some(570)).then(|| (slice.index, instances(slice).map(|ids| ids.0))))
    });
    if parts.is_empty() { whole } else { parts }
}

fn amd_entry<'a>(devices: &[&'a Device], entry: &str) -> Option<&'a Device> {
    match entry.parse::<usize>() {
        Ok(index) => devices.get(index).copied(),
        Err(_) => by_uuid(devices, entry),
    }
}

fn rocr<'a>(devices: Vec<&'a Device>, list: Option<&str>) -> Vec<&'a Device> {
    let Some(list) = list else { return devices };
    let mut visible = Vec::new();
    for entry in list.split(',') {
        match amd_entry(&devices, entry.trim()).filter(|device| !has(&visible, device)) {
            Some(device) => visible.push(device),
            None => break,
        }
    }
    visible
}

/// HIP counts among what ROCr left.
fn hip<'a>(devices: Vec<&'a Device>, list: Option<&str>) -> Vec<&'a Device> {
    let Some(list) = list else { return devices };
    let mut visible = Vec::new();
    for device in list.split(',').map_while(|entry| amd_entry(&devices, entry)) {
        if !has(&visible, device) {
            visible.push(device);
        }
    }
    visible
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn four(vendor: GpuVendor) -> Vec<Device> {
        let device = |(index, uuid): (u32, &str)| Device {
            index: Some(index),
            uuid: Some(format!("GPU-{uuid}")),
            ..Device::new(vendor, index.to_string())
        };
        (0..).zip(["aa00", "ab11", "c222", "d333"]).map(device).collect()
    }

    fn seen(devices: &[Device], variables: &[(&str, &str)]) -> String {
        let variable = |name: &str| {
            variables
                .iter()
                .find(|(start, _)| name == format!("{start}_VISIBLE_DEVICES"))
                .map(|(_, list)| (*list).to_owned())
        };
        select(devices, variable).iter().map(|device| device.name.as_str()).collect()
    }

    #[test]
    fn cuda_stops_at_the_first_entry_that_it_cannot_use() {
        let cases = [
            ("", ""),
            ("2,0", "20"),
            ("0,2,-1,1", "02"),
            ("NoDevFiles", ""),
            ("4,0", ""),
            ("0,0", ""),
            (" 1 , 3x", "13"),
            ("GPU-c,GPU-ab", "21"),
            ("GPU-a", ""),
            ("0,GPU-c", "0"),
            ("1,,2", "1"),
        ];
        for (list, expected) in cases {
            assert_eq!(seen(&four(GpuVendor::Nvidia), &[("CUDA", list)]), expected, "{list:?}");
        }
        assert_eq!(seen(&four(GpuVendor::Nvidia), &[("ROCR", "")]), "0123");
    }

    #[test]
    fn amd_filters_twice() {
        let seen = |variables| seen(&four(GpuVendor::Amd), variables);
        assert_eq!(seen(&[("ROCR", "")]), "");
        assert_eq!(seen(&[("ROCR", "3,GPU-ab,3,0")]), "31");
        assert_eq!(seen(&[("ROCR", "1"), ("CUDA", "1")]), "");
        assert_eq!(seen(&[("ROCR", "2,3"), ("HIP", "1,1,0"), ("CUDA", "0")]), "32");
        assert_eq!(seen(&[("HIP", ""), ("CUDA", "2")]), "");
        assert_eq!(seen(&[("CUDA", "")]), "");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_list_gives_a_device_twice(list in "([0-9]{1,21}|[0-3]|GPU-|MIG-|a|c|/|é|-| |,){0,12}", name in "CUDA|ROCR|HIP") {
            for vendor in [GpuVendor::Nvidia, GpuVendor::Amd] {
                let names = seen(&four(vendor), &[(&name, &list)]);
                prop_assert_eq!(names.chars().collect::<std::collections::HashSet<_>>().len(), names.len());
            }
        }
    }
}
