//! The labels that an agent would write on a node of which only the cards are known.

use std::collections::BTreeMap;

use aliquot_devices::scan::Gpu;
use aliquot_devices::{amd, nvidia};
use aliquot_model::hardware::mig::MigState;
use aliquot_model::{Device, Inventory, MigStrategy, Mode, Vendor};

use super::{mig, neutral};

/// These come from the driver or the machine, and not from a card's name and size.
const UNKNOWN: [&str; 3] =
    ["nvidia.com/gpu.machine", "nvidia.com/gpu.mode", "nvidia.com/mig.capable"];

pub fn labels(inventory: &Inventory) -> BTreeMap<String, String> {
    let gpu = |it: &Device| Gpu {
        mig: Some(Ok(MigState::default())),
        ..Gpu::new(it.clone(), Vec::new())
    };
    let gpus: Vec<_> = inventory.devices.iter().map(gpu).collect();
    let mut labels = mig::profiles(&gpus);
    labels.merge(mig::slices(&gpus));
    labels.merge(neutral::labels(inventory.devices.iter()));

    let card = |it: &Device| nvidia::description::Card {
        id: it.id.clone(),
        index: it.index,
        minor: it.minor,
        pci: None,
        pci_class: None,
        name: it.product.clone(),
        memory: it.memory,
        compute_capability: None,
        clique: None,
        mig_capable: false,
        instances: (it.mode == Mode::Mig).then(Vec::new),
    };
    let cards = inventory.of(Vendor::Nvidia).map(card).collect();
    let facts =
        aliquot_devices::Facts::Nvidia(nvidia::description::Facts { cards, ..Default::default() });
    labels.merge(super::of_vendor(&facts, MigStrategy::Mixed));

    let (cards, units) = (inventory.of(Vendor::Amd))
        .map(|it| {
            let card =
                amd::description::Card { product: Some(it.product.clone()), ..Default::default() };
            (card, amd::description::Unit { memory: Some(it.memory), ..Default::default() })
        })
        .unzip();
    let facts = amd::description::Facts { cards, units, ..Default::default() };
    labels.merge(super::amd::labels(&facts, &["product-name", "vram"]));
    labels.map.retain(|key, _| !UNKNOWN.contains(&key.as_str()));
    labels.map
}
