//! The labels of a node whose cards are cut on demand.

use aliquot_devices::scan::Gpu;
use aliquot_model::Vendor;

use super::set::{Labels, hyphenated};

/// The memory slices of all such cards, and those that no instance has.
pub fn slices(gpus: &[Gpu]) -> Labels {
    let (mut labels, mut all, mut free) = (Labels::default(), 0, 0);
    for (slicing, mig) in
        gpus.iter().filter_map(|it| it.device.slicing.as_ref().zip(it.mig.as_ref()))
    {
        let taken: Vec<_> =
            mig.iter().flat_map(|it| &it.instances).map(|(place, _)| *place).collect();
        (all, free) = (all + slicing.slices(), free + slicing.free_slices(&taken));
    }
    if all > 0 {
        labels.set("aliquot.dev/mig.slices", all);
        labels.set("aliquot.dev/mig.free-slices", free);
    }
    labels
}

/// NVIDIA's labels for the profiles that could be cut, so that a pod can select one before it is.
/// Those of the instances that exist go over them.
pub fn profiles(gpus: &[Gpu]) -> Labels {
    let mut labels = Labels::default();
    for card in gpus.iter().rev().map(|it| &it.device) {
        for profile in card.slicing.iter().flat_map(|it| &it.profiles) {
            let resource = profile.name.resource(Vendor::Nvidia);
            let product = format!("{}-MIG-{}", hyphenated(&card.product), profile.name);
            labels.set(&format!("{resource}.product"), product);
            labels.set(&format!("{resource}.memory"), profile.memory.0);
            labels.set(&format!("{resource}.count"), 0);
        }
    }
    labels
}
