//! The labels of AMD's node labeller, under both its prefixes.

use aliquot_devices::amd::description::{Card, Facts, Firmware};

use super::set::{Labels, tally, unanimous};

/// Each is a flag of the labeller, and the part of its keys after `gpu.`.
pub const KINDS: [&str; 12] = [
    "device-id",
    "product-name",
    "vram",
    "simd-count",
    "cu-count",
    "family",
    "firmware",
    "driver-version",
    "driver-src-version",
    "compute-memory-partition",
    "compute-partitioning-supported",
    "memory-partitioning-supported",
];

/// Every key of every kind, so that counters left by other cards or flags are removed too.
pub fn owns(key: &str) -> bool {
    let name = key.strip_prefix("beta.").unwrap_or(key).strip_prefix("amd.com/gpu.");
    name.and_then(|name| name.split('.').next()).is_some_and(|kind| KINDS.contains(&kind))
}

pub fn labels(facts: &Facts, kinds: &[&str]) -> Labels {
    let mut labels = Labels::default();
    let (cards, units) = (facts.cards.iter(), facts.units.iter());
    for kind in kinds {
        let (mut counted, mut plain) = (Vec::new(), None);
        let first_has =
            |has: fn(&Card) -> bool| Some(facts.cards.first().is_some_and(has).to_string());
        match *kind {
            "device-id" => counted.extend(cards.clone().filter_map(|card| card.device_id.clone())),
            "product-name" => {
                let spell = |name: &String| name.replace(' ', "_").replace(['(', ')'], "");
                counted.extend(cards.clone().filter_map(|card| card.product.as_ref().map(spell)));
            }
            "vram" => counted.extend(
                units
                    .clone()
                    .filter_map(|unit| Some(format!("{}G", (unit.memory?.0 + 512) / 1024))),
            ),
            "simd-count" => counted.extend(units.clone().map(|unit| unit.simds.to_string())),
            "cu-count" => {
                counted.extend(units.clone().filter_map(|unit| {
                    Some(unit.simds.checked_div(unit.simds_per_cu)?.to_string())
                }))
            }
            "family" => counted
                .extend(cards.clone().filter_map(|card| family(card.family?).map(String::from))),
            "firmware" => firmware(&mut labels, &facts.cards),
            "driver-version" => plain = Some(facts.driver_version.clone().unwrap_or_default()),
            "driver-src-version" => {
                plain = Some(facts.driver_source_version.clone().unwrap_or_default())
            }
            "compute-memory-partition" => {
                plain = unanimous(cards.clone().filter_map(|card| card.profile))
                    .map(|it| it.to_string())
            }
            "compute-partitioning-supported" => {
                plain = first_has(|card| card.has_compute_partitioning)
            }
            "memory-partitioning-supported" => {
                plain = first_has(|card| card.has_memory_partitioning)
            }
            _ => {}
        }
        let key = format!("amd.com/gpu.{kind}");
        plain.into_iter().for_each(|value| labels.set(&key, value));
        let counts = tally(counted.into_iter().filter(|value| !value.is_empty()));
        for (value, count) in &counts {
            labels.set(&format!("beta.{key}.{value}"), count);
            if counts.len() == 1 {
                labels.set(&key, value);
                labels.set(&format!("beta.{key}"), value);
            } else {
                labels.set(&format!("{key}.{value}"), count);
            }
        }
    }
    labels
}

fn firmware(labels: &mut Labels, cards: &[Card]) {
    let blocks = cards.iter().flat_map(|card| &card.firmware);
    let names = blocks.flat_map(|Firmware { block, version, feature }| {
        [format!("{block}.fw.{version}"), format!("{block}.feat.{feature}")]
    });
    for (name, count) in tally(names) {
        labels.set(&format!("beta.amd.com/gpu.firmware.{name}"), count);
    }
}

fn family(number: u32) -> Option<&'static str> {
    Some(match number {
        110 => "SI",
        120 => "CI",
        125 => "KV",
        130 => "VI",
        135 => "CZ",
        141 => "AI",
        142 => "RV",
        143 => "NV",
        144 => "VGH",
        145 => "GC_11_0_0",
        146 => "YC",
        148 => "GC_11_0_1",
        149 => "GC_10_3_6",
        150 => "GC_11_5_0",
        151 => "GC_10_3_7",
        152 => "GC_12_0_0",
        _ => return None,
    })
}
