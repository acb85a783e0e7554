//! The devices that the kubelet is told of. They are interchangeable, and name no card.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_core::dialect::{Counted, Dialects};
use aliquot_core::inventory::{DeviceId, Health, Inventory};

use super::checkpoint::Entry;

/// Whether each slot is healthy, by resource and slot id.
pub type Offer = BTreeMap<String, BTreeMap<String, bool>>;

#[derive(Default)]
struct Pool {
    listed: u32,
    healthy: u32,
    held: BTreeSet<String>,
}

/// `held` are the entries of pods that have not ended, and `booked` gives how many containers
/// are assigned to a device.
///
/// A held slot stays healthy whatever happens to the cards: a restarting kubelet kills a pod
/// whose slot is not, and the slot does not say which card that pod has.
pub fn offer(
    dialects: &Dialects,
    inventory: &Inventory,
    held: &[&Entry],
    booked: impl Fn(&DeviceId) -> u32,
) -> Offer {
    let mut pools = BTreeMap::<String, Pool>::new();
    for device in &inventory.devices {
        let booked = booked(&device.id);
        let listed = device.slots.max(booked);
        // The pods of a card that was withdrawn must not use up the slots of the others.
        let healthy = if device.health == Health::Healthy { listed } else { booked };
        for Counted { resource, units } in dialects.counted(device) {
            let in_units = |slots: u32| units.map_or(slots, |units| units * slots.min(1));
            let pool = pools.entry(resource).or_default();
            pool.listed += in_units(listed);
            pool.healthy += in_units(healthy);
        }
    }
    for entry in held {
        pools.entry(entry.resource.clone()).or_default().held.extend(entry.slots.iter().cloned());
    }
    pools.into_iter().map(|(resource, pool)| (resource, pool.slots())).collect()
}

impl Pool {
    fn slots(self) -> BTreeMap<String, bool> {
        let spare = (self.healthy as usize).saturating_sub(self.held.len());
        let free = (0..self.listed)
            .map(|number| format!("slot-{number}"))
            .filter(|id| !self.held.contains(id));
        let mut slots: BTreeMap<_, _> =
            free.enumerate().map(|(rank, id)| (id, rank < spare)).collect();
        slots.extend(self.held.into_iter().map(|id| (id, true)));
        slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handover::tests::{entry, gpu};

    #[test]
    fn a_withdrawn_card_takes_away_its_own_free_slots_and_no_others() {
        let held = Entry { slots: ["slot-19".to_owned()].into(), ..entry("oak", "main") };
        let (mut failed, mut kept) = (gpu("b", 1).device, gpu("b", 1).device);
        failed.fail(String::new());
        kept.slots = 0;
        for withdrawn in [failed, kept] {
            let inventory = Inventory { devices: vec![gpu("a", 0).device, withdrawn] };
            let offer =
                offer(&Dialects::default(), &inventory, &[&held], |id| u32::from(id.0 == "b"));
            let slots = &offer["nvidia.com/gpu"];
            assert_eq!(offer["tencent.com/vcuda-core"].len(), 200);
            assert_eq!(
                (slots.values().filter(|is_healthy| **is_healthy).count(), slots["slot-19"]),
                (11, true)
            );
        }
        let with_no_cards = offer(&Dialects::default(), &Inventory::default(), &[&held], |_| 0);
        assert_eq!(with_no_cards["nvidia.com/gpu"], [("slot-19".to_owned(), true)].into());
    }
}
