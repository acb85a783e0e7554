//! Who uses how much of each card and MIG instance.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aliquot_model::{DeviceId, Mib};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::description::Card;
use crate::scan::Usage;

/// The driver keeps older samples too, of processes that have since gone idle.
const RECENT: Duration = Duration::from_secs(5);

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
    // Drivers 535.43 to 535.86 write larger entries for the later version of these calls.
    let lists = [
        device.running_compute_processes_v2().or_else(|_| device.running_compute_processes()),
        device.running_graphics_processes_v2().or_else(|_| device.running_graphics_processes()),
    ];
    let processes =
        lists.into_iter().flatten().flatten().filter_map(|it| match it.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((it.pid, Mib::within_bytes(bytes))),
            UsedGpuMemory::Unavailable => None,
        });
    let used = device.memory_info().map_or(0, |memory| memory.used);
    Usage {
        used: Mib::within_bytes(used),
        processes: processes.collect(),
        busy: device.utilization_rates().ok().map(|rates| rates.gpu),
        busy_processes: busy_processes(device),
    }
}

fn busy_processes(device: &Device) -> Option<BTreeMap<u32, u32>> {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.saturating_sub(RECENT);
    let mut samples = match device.process_utilization_stats(u64::try_from(since.as_micros()).ok())
    {
        Ok(samples) => samples,
        // Its way to say that none was busy.
        Err(NvmlError::NotFound) => Vec::new(),
        Err(_) => return None,
    };
    samples.sort_by_key(|sample| sample.timestamp);
    Some(samples.into_iter().map(|sample| (sample.pid, sample.sm_util)).collect())
}
