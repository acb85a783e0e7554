//! Who uses how much memory of each card and MIG instance.

use std::collections::BTreeMap;

use aliquot_core::inventory::DeviceId;
use aliquot_core::labels::nvidia::Card;
use aliquot_core::units::Mib;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

use crate::Usage;

pub fn read(nvml: &Nvml, cards: &[Card]) -> BTreeMap<DeviceId, Usage> {
    let mut all = BTreeMap::new();
    for card in cards {
        let Ok(handle) = nvml.device_by_index(card.index.0) else { continue };
        if card.instances.is_none() {
            all.insert(card.id.clone(), of(&handle));
            continue;
        }
        let positions = 0..handle.mig_device_count().unwrap_or(0);
        let instances = positions.filter_map(|position| handle.mig_device_by_index(position).ok());
        all.extend(instances.filter_map(|it| Some((DeviceId(it.uuid().ok()?), of(&it)))));
    }
    all
}

fn of(device: &Device) -> Usage {
    // A process that both computes and draws is in both lists, with the same figure.
    let lists = [device.running_compute_processes(), device.running_graphics_processes()];
    let processes =
        lists.into_iter().flatten().flatten().filter_map(|it| match it.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((it.pid, Mib::within_bytes(bytes))),
            UsedGpuMemory::Unavailable => None,
        });
    let used = device.memory_info().map_or(0, |memory| memory.used);
    Usage { used: Mib::within_bytes(used), processes: processes.collect() }
}
