//! Aliquot's own labels: the same for both vendors, and true of every card on a mixed node.

use std::collections::BTreeMap;

use aliquot_model::{Device, Mib, Mode, Vendor};

use super::set::{Labels, hyphenated, unanimous};

/// After `aliquot.dev/`. A product's name follows each of the last two.
pub const NAMES: [&str; 8] = [
    "gpu.count",
    "gpu.vendor",
    "gpu.product",
    "gpu.memory",
    "mig.slices",
    "mig.free-slices",
    "count.",
    "memory.",
];

pub fn owns(key: &str) -> bool {
    let is_named = |name: &str| {
        NAMES.iter().any(|it| if it.ends_with('.') { name.starts_with(it) } else { name == *it })
    };
    key.strip_prefix("aliquot.dev/").is_some_and(is_named)
}

type Card<'a> = (Vendor, &'a str, Mib);

/// It counts physical cards, and leaves out those that are kept for the host.
pub fn labels<'a>(devices: impl Iterator<Item = &'a Device>) -> Labels {
    let mut cards = BTreeMap::<_, Card>::new();
    for device in devices.filter(|device| !device.is_instance() && device.mode != Mode::Host) {
        // An AMD card's partitions share its address, and the smallest speaks for them.
        let address = device.pci.as_ref().unwrap_or(&device.id.0);
        let card = cards.entry(address).or_insert((device.vendor, &device.product, device.memory));
        card.2 = card.2.min(device.memory);
    }
    let cards = cards.values().copied();
    let mut labels = by_product(cards.clone());
    if let Some(least) = cards.clone().map(|(_, _, memory)| memory).min() {
        labels.set("aliquot.dev/gpu.count", cards.len());
        if least > Mib(0) {
            labels.set("aliquot.dev/gpu.memory", least.0);
        }
    }
    if let Some(vendor) = unanimous(cards.clone().map(|(vendor, ..)| vendor)) {
        labels.set("aliquot.dev/gpu.vendor", vendor.to_string().to_lowercase());
    }
    if let Some(product) = unanimous(cards.map(product)) {
        labels.set("aliquot.dev/gpu.product", product);
    }
    labels
}

fn product((vendor, name, _): Card) -> String {
    let name = hyphenated(name);
    let name = name.trim_matches(|c: char| !c.is_ascii_alphanumeric());
    if name.is_empty() { vendor.to_string() } else { name.to_owned() }
}

pub(super) fn by_product<'a>(cards: impl Iterator<Item = Card<'a>>) -> Labels {
    let mut sizes = BTreeMap::<_, Vec<_>>::new();
    cards.for_each(|card| sizes.entry(product(card)).or_default().push(card.2));
    let mut labels = Labels::default();
    for (product, sizes) in sizes {
        labels.set(&format!("aliquot.dev/count.{product}"), sizes.len());
        if let Some(least) = sizes.into_iter().min().filter(|least| *least > Mib(0)) {
            labels.set(&format!("aliquot.dev/memory.{product}"), least.0);
        }
    }
    labels
}
