//! The devices that the kubelet is told of. They are interchangeable, and name no card.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_core::dialect::DIALECTS;
use aliquot_core::inventory::{Device, Health, Inventory};

use super::checkpoint::Entry;

/// Whether each slot is healthy, by resource and slot id.
pub type Offer = BTreeMap<&'static str, BTreeMap<String, bool>>;

/// `held` are the entries of pods that have not ended.
pub fn offer(inventory: &Inventory, held: &[&Entry]) -> Offer {
    let offers = DIALECTS.iter().map(|dialect| {
        let held = held.iter().filter(|entry| entry.resource == dialect.count);
        let held = held.flat_map(|entry| entry.slots.iter().cloned()).collect();
        (dialect.count, slots(inventory.of(dialect.vendor).collect(), held))
    });
    offers.collect()
}

/// A held slot stays healthy whatever happens to the cards: a restarting kubelet kills a pod
/// whose slot is not, and the slot does not say which card that pod has.
fn slots(devices: Vec<&Device>, held: BTreeSet<String>) -> BTreeMap<String, bool> {
    let total: u32 = devices.iter().map(|device| device.slots).sum();
    let healthy = devices.iter().filter(|device| device.health == Health::Healthy);
    let spare =
        healthy.map(|device| device.slots as usize).sum::<usize>().saturating_sub(held.len());
    let free = (0..total).map(|number| format!("slot-{number}")).filter(|id| !held.contains(id));
    let mut slots: BTreeMap<_, _> = free.enumerate().map(|(rank, id)| (id, rank < spare)).collect();
    slots.extend(held.into_iter().map(|id| (id, true)));
    slots
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handover::tests::gpu;

    #[test]
    fn a_failed_card_takes_away_free_slots_and_never_held_ones() {
        let (good, mut bad) = (gpu("a", 0).device, gpu("b", 1).device);
        bad.health = Health::Unhealthy { reason: String::new() };
        let held = || BTreeSet::from(["slot-19".to_owned()]);
        let healthy = |slots: &BTreeMap<_, bool>| slots.values().filter(|is| **is).count();

        let half = slots(vec![&good, &bad], held());
        assert_eq!((half.len(), healthy(&half), half["slot-19"]), (20, 10, true));
        assert_eq!(slots(vec![], held()), [("slot-19".to_owned(), true)].into());
    }
}
