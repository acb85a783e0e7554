//! AMD's compute partition mode, which divides a whole card evenly and changes only on an empty one.

use std::collections::BTreeMap;

use aliquot_devices::scan::{Gpu, Scan};
use aliquot_model::config::settings::ComputePartition;
use aliquot_model::{Device, Mode, Problem, Settings};

use super::demand::Demand;

/// The mode that a rule wants, and the device's card is not in.
fn wanted(gpu: &Gpu, settings: &Settings) -> Option<Result<ComputePartition, Problem>> {
    let mode = settings.compute_partition(&gpu.device).filter(|_| gpu.device.mode != Mode::Host)?;
    let (name, current) = (mode.to_string(), gpu.device.profile().map(|it| it.to_string()));
    if current.is_some_and(|it| it.starts_with(&name.to_lowercase())) {
        return None;
    }
    Some(gpu.compute_partitions.contains(&name).then_some(mode).ok_or_else(|| {
        let cause = format!("AMD card {} has no compute partition mode {name}", gpu.device.index.0);
        match &gpu.compute_partitions[..] {
            [] => Problem::new(cause, "leave it out of the rule"),
            all => Problem::new(cause, format!("write one of {}", all.join(", ").to_lowercase())),
        }
    }))
}

/// The first device of each card that is to change now, with its new mode.
pub fn due<'a>(
    scan: &'a Scan,
    settings: &Settings,
    demand: &Demand,
) -> Vec<(&'a Device, ComputePartition)> {
    let mut cards = BTreeMap::<_, Vec<_>>::new();
    scan.gpus.iter().for_each(|it| cards.entry(it.device.index).or_default().push(it));
    let is_empty = |Gpu { device, .. }: &&Gpu| {
        demand.drained.contains(&device.id)
            && scan.usage.get(&device.id).is_none_or(|it| it.processes.is_empty())
    };
    let empty = cards.into_values().filter(|parts| parts.iter().all(is_empty));
    empty.filter_map(|parts| Some((&parts[0].device, wanted(parts[0], settings)?.ok()?))).collect()
}

/// Keeps new pods off the cards that are yet to change. Returns why, if one cannot.
pub fn drain(gpus: &mut [Gpu], settings: &Settings) -> Option<Problem> {
    let mut complaint = None;
    for gpu in gpus {
        match wanted(gpu, settings) {
            Some(Ok(_)) => {
                (gpu.device.mode, gpu.device.slots, gpu.device.claims) = (Mode::Draining, 0, 0)
            }
            Some(Err(problem)) => complaint = Some(problem),
            None => {}
        }
    }
    complaint
}
