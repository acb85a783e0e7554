//! The devices that the kubelet is told of. They are interchangeable, and name no card.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aliquot_cluster::dialect::set::{Counted, Dialects};
use aliquot_model::{Device, DeviceId, Dimension, Health, Inventory, Record};
use serde::{Deserialize, Serialize};

use super::proto;

/// The kubelet takes a list of up to 4 MiB.
const MAX_LIST_BYTES: usize = 4_190_000;
const BYTES_BESIDE_AN_ID: usize = 13;
const MAX_FILLER_BYTES: usize = BYTES_BESIDE_AN_ID + 6;

/// By resource. Each has a plugin for as long as it is here.
pub type Listings = BTreeMap<String, Arc<Listing>>;

/// All that the device plugin needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// Whether the container runtime may ignore a CDI spec in silence.
    pub tripwire: bool,
    pub resources: Listings,
}

impl Record for Offer {
    const NAME: &'static str = "slots.json";
    const VERSION: u32 = 1;

    fn flaw(&self) -> Option<String> {
        let mut counts = self.resources.values().filter_map(|it| it.fillers);
        counts
            .any(|it| it > MAX_LIST_BYTES / MAX_FILLER_BYTES)
            .then(|| "it has too many slots".to_owned())
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Whether each is healthy, by id.
    named: BTreeMap<String, bool>,
    /// For an amount, how many more there are. They stand for nothing, and have short ids.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fillers: Option<usize>,
}

impl Listing {
    pub fn is_amount(&self) -> bool {
        self.fillers.is_some()
    }

    fn slots(&self) -> impl Iterator<Item = (String, bool)> {
        let fillers = (0..self.fillers.unwrap_or(0)).map(|number| (format!("~{number:x}"), true));
        self.named.iter().map(|(id, is_healthy)| (id.clone(), *is_healthy)).chain(fillers)
    }

    pub fn slot_list(&self) -> proto::SlotList {
        let slot = |(id, is_healthy)| proto::Slot {
            id,
            health: if is_healthy { "Healthy" } else { "Unhealthy" }.to_owned(),
        };
        proto::SlotList { slots: self.slots().map(slot).collect() }
    }
}

pub fn filler_number(id: &str) -> Option<usize> {
    usize::from_str_radix(id.strip_prefix('~')?, 16).ok()
}

#[derive(Default)]
struct Pool<'a> {
    listed: u32,
    healthy: u32,
    held: BTreeSet<&'a str>,
}

/// `held` are the resources and ids of pods that have not ended, whichever plugin gave them out.
/// `booked` gives how many containers are on a device. `amounts` are served only to do nothing.
///
/// A held slot stays healthy whatever happens to the cards: a restarting kubelet kills a pod
/// whose slot is not, and the slot does not say which card that pod has.
pub fn offer<'a>(
    dialects: &Dialects,
    inventory: &Inventory,
    held: impl Iterator<Item = (&'a String, &'a BTreeSet<String>)>,
    booked: impl Fn(&DeviceId) -> u32,
    amounts: &BTreeSet<String>,
) -> Listings {
    let mut pools = BTreeMap::<String, Pool>::new();
    for device in &inventory.devices {
        let booked = booked(&device.id);
        let listed = device.slots.max(booked);
        // The pods of a card that was withdrawn must not use up the slots of the others.
        let healthy = if device.health == Health::Healthy { listed } else { booked };
        for Counted { resource, units, most } in dialects.counted(device) {
            let in_units = |slots: u32| units.map_or(slots.min(most), |units| units * slots.min(1));
            let pool = pools.entry(resource).or_default();
            pool.listed += in_units(listed);
            pool.healthy += in_units(healthy);
        }
    }
    for (resource, ids) in held {
        pools.entry(resource.clone()).or_default().held.extend(ids.iter().map(String::as_str));
    }
    pools.retain(|_, pool| pool.listed > 0 || !pool.held.is_empty());
    for amount in amounts {
        pools.entry(amount.clone()).or_default();
    }
    let listing = |(resource, pool): (String, Pool)| {
        let listing = match amounts.contains(&resource) {
            true => pool.fillers(units(dialects, inventory, &resource)),
            false => pool.slots(),
        };
        (resource, Arc::new(listing))
    };
    pools.into_iter().map(listing).collect()
}

/// As many of an amount as the scheduler could ever give out.
fn units(dialects: &Dialects, inventory: &Inventory, amount: &str) -> usize {
    let of = |device: &Device| match dialects.meter(amount) {
        Some((meter, _)) if meter.vendor != device.vendor => 0,
        Some((meter, unit)) if meter.dimension == Dimension::Memory => {
            device.bookable().0 / u64::from(unit)
        }
        _ => 100,
    };
    inventory.devices.iter().map(of).fold(0, u64::saturating_add).try_into().unwrap_or(usize::MAX)
}

impl Pool<'_> {
    fn slots(self) -> Listing {
        let spare = (self.healthy as usize).saturating_sub(self.held.len());
        let free = (0..self.listed)
            .map(|number| format!("slot-{number}"))
            .filter(|id| !self.held.contains(id.as_str()));
        let mut named: BTreeMap<_, _> =
            free.enumerate().map(|(rank, id)| (id, rank < spare)).collect();
        named.extend(self.held.into_iter().map(|id| (id.to_owned(), true)));
        Listing { named, fillers: None }
    }

    fn fillers(mut self, wanted: usize) -> Listing {
        let inherited = self.held.iter().filter(|id| filler_number(id).is_none());
        let taken: usize = inherited.map(|id| id.len() + BYTES_BESIDE_AN_ID).sum();
        let fillers = wanted.min(MAX_LIST_BYTES.saturating_sub(taken) / MAX_FILLER_BYTES);
        self.held.retain(|id| filler_number(id).is_none_or(|number| number >= fillers));
        Listing {
            named: self.held.into_iter().map(|id| (id.to_owned(), true)).collect(),
            fillers: Some(fillers),
        }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_model::Mib;
    use aliquot_model::Problem;
    use prost::Message;

    use super::*;
    use crate::fixtures::gpu;

    fn listed(devices: Vec<Device>, resource: &str, held: BTreeSet<String>) -> Listings {
        let (dialects, resource) = (Dialects::default(), resource.to_owned());
        let amounts = [resource.clone()].into_iter().filter(|it| dialects.is_amount(it)).collect();
        let booked = |id: &DeviceId| u32::from(id.0 == "b");
        offer(&dialects, &Inventory { devices }, [(&resource, &held)].into_iter(), booked, &amounts)
    }

    #[test]
    fn a_withdrawn_card_takes_away_its_own_free_slots_and_no_others() {
        let held = BTreeSet::from(["slot-19".to_owned()]);
        let (mut failed, mut kept) = (gpu("b", 1).device, gpu("b", 1).device);
        failed.fail(Problem::without_remedy(""));
        kept.slots = 0;
        for withdrawn in [failed, kept] {
            let offer = listed(vec![gpu("a", 0).device, withdrawn], "nvidia.com/gpu", held.clone());
            let slots = &offer["nvidia.com/gpu"].named;
            assert_eq!(offer["tencent.com/vcuda-core"].named.len(), 200);
            assert_eq!(
                (slots.values().filter(|is_healthy| **is_healthy).count(), slots["slot-19"]),
                (11, true)
            );
        }
        let with_no_cards = listed(Vec::new(), "nvidia.com/gpu", held);
        assert_eq!(with_no_cards["nvidia.com/gpu"].named, [("slot-19".to_owned(), true)].into());
    }

    #[test]
    fn an_inherited_amount_has_its_held_ids_once_and_as_many_more_as_the_kubelet_takes() {
        const MEMORY: &str = "volcano.sh/vgpu-memory";
        let inherited = |count| (0..count).map(|it| format!("GPU-{:036}-memory-{it}", 0));
        let held = inherited(3000).chain(["~5".to_owned(), "~fffff".to_owned()]).collect();
        let offer = listed(vec![gpu("a", 0).device], MEMORY, held);
        let ids: Vec<_> = offer[MEMORY].slots().map(|(id, _)| id).collect();
        assert_eq!((ids.len(), BTreeSet::from_iter(&ids).len()), (27001, 27001));

        let huge = Device { memory: Mib(8 * 81920), ..gpu("a", 0).device };
        let offer = listed(vec![huge], MEMORY, inherited(50_000).collect());
        let bytes = offer[MEMORY].slot_list().encoded_len();
        assert!((4_000_000..4 << 20).contains(&bytes), "{bytes}");
    }
}
