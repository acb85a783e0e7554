//! The cards that are served through Dynamic Resource Allocation. Kubernetes allocates them, so
//! here is only what they offer, what a claim comes to, and when a card may change sides.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Compute, Device, DeviceId, Grant, Health, Holder, HolderKind, Load, Mib, Mode, Record, Share,
    Vendor,
};

/// Kubernetes only adds amounts up, so all the compute keeps others off only if each takes some.
pub const LEAST_COMPUTE: Compute = Compute(10);

/// For a claim that names none. An AMD container with no units of its own would run on its
/// neighbours', so it has them all, as it has by limits.
pub fn default_compute(vendor: Vendor) -> Compute {
    match vendor {
        Vendor::Nvidia => LEAST_COMPUTE,
        Vendor::Amd => Compute::WHOLE,
    }
}

/// Neither side sees what the other books, so a card is offered to one only once the other has
/// left. The flags say who has the card, or may be given it at any moment.
pub fn drain_first(device: &mut Device, by_slot: bool, by_claim: bool) {
    if device.claims > 0 && by_slot || device.slots > 0 && by_claim {
        (device.mode, device.slots, device.claims) = (Mode::Draining, 0, 0);
    }
}

/// The memory that claims may book. `None` if the device takes no new ones.
///
/// `can_share` is whether the cluster lets several claims have one device.
pub fn capacity(device: &Device, can_share: bool) -> Option<Mib> {
    let foreign = device.taken_by_others();
    let goes_whole = !can_share || device.claims == 1;
    let is_open = device.claims > 0 && device.health == Health::Healthy;
    let memory = device.memory.saturating_sub(foreign);
    (is_open && memory > Mib(1) && (foreign.is_zero() || !goes_whole)).then_some(memory)
}

/// What a claim has of a device of `size`. It consumes nothing where it has the device alone.
pub fn share(size: Mib, consumed: Option<(Mib, Compute)>) -> Share {
    let (memory, compute) = consumed.unwrap_or((size, Compute::NONE));
    // No other claim can join one that has all the memory.
    let compute = if memory >= size && compute <= LEAST_COMPUTE { Compute::WHOLE } else { compute };
    Share::new(memory, compute)
}

/// One device of one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimDevice {
    pub request: String,
    #[serde(flatten)]
    pub grant: Grant,
    /// A monitor's, which sees the device and books none of it.
    #[serde(rename = "adminAccess", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_admin: bool,
}

/// What one claim was given on one node. The agent keeps it from prepare to unprepare.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub parts: Vec<ClaimDevice>,
}

impl Claim {
    /// The sum on each device of one request's parts, or of them all.
    pub fn grants(&self, request: Option<&str>) -> Vec<Grant> {
        let mut grants = Vec::<Grant>::new();
        for part in self.parts.iter().filter(|it| request.is_none_or(|name| name == it.request)) {
            let Grant { id, share: more } = &part.grant;
            match grants.iter_mut().find(|it| it.id == *id) {
                Some(Grant { share, .. }) => {
                    share.memory = share.memory.saturating_add(more.memory);
                    share.compute = share.compute.saturating_add(more.compute).min(Compute::WHOLE);
                }
                None => grants.push(part.grant.clone()),
            }
        }
        grants
    }

    pub fn holder(&self) -> Holder {
        let mut loads = BTreeMap::<DeviceId, Load>::new();
        for ClaimDevice { grant, .. } in self.parts.iter().filter(|part| !part.is_admin) {
            let load = loads.entry(grant.id.clone()).or_default();
            *load = load.plus(grant.share.into());
        }
        Holder::new(HolderKind::Claim, loads.into_iter().collect())
    }
}

impl Record for Claim {
    const NAME: &'static str = "the record of a prepared claim";
    const VERSION: u32 = 1;

    fn flaw(&self) -> Option<String> {
        self.parts.is_empty().then(|| "it has no device".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::cards;

    fn card(claims: u32) -> Device {
        Device { mode: Mode::Dra, slots: 0, claims, ..cards(&[24000]).devices.remove(0) }
    }

    #[test]
    fn a_card_changes_sides_only_once_it_is_empty() {
        let shared = cards(&[24000]).devices.remove(0);
        let kept = Device { mode: Mode::Host, slots: 0, ..shared.clone() };
        let cases = [
            (card(10), false, true, Mode::Dra),
            (card(10), true, false, Mode::Draining),
            (card(10), true, true, Mode::Draining),
            (shared.clone(), true, false, Mode::Shared),
            (shared, false, true, Mode::Draining),
            (kept, true, true, Mode::Host),
        ];
        for (mut device, by_slot, by_claim, mode) in cases {
            drain_first(&mut device, by_slot, by_claim);
            let offers = (device.slots > 0, capacity(&device, true).is_some());
            assert_eq!((device.mode, offers), (mode, (mode == Mode::Shared, mode == Mode::Dra)));
        }
    }

    #[test]
    fn foreign_use_shrinks_a_shared_card_and_withdraws_one_that_goes_whole() {
        let used = |claims| Device { foreign: Mib(4000), ..card(claims) };
        assert_eq!(capacity(&used(10), true), Some(Mib(20000)));
        assert_eq!([capacity(&used(10), false), capacity(&used(1), true)], [None, None]);
        assert_eq!(capacity(&card(1), false), Some(Mib(24000)));
    }

    #[test]
    fn only_a_claim_that_names_no_amount_has_the_card_with_no_limiter() {
        let limited = |consumed| share(Mib(24000), consumed).needs_limiter(&card(10));
        assert!(!limited(None) && !limited(Some((Mib(24000), LEAST_COMPUTE))));
        assert!(limited(Some((Mib(4000), Compute::NONE))));
        assert!(limited(Some((Mib(24000), Compute(300)))));
    }

    #[test]
    fn requests_on_one_card_add_up_and_a_monitor_books_nothing() {
        let part = |request: &str, id: &str, compute, is_admin| {
            let share = share(Mib(24000), Some((Mib(1000), Compute(compute))));
            ClaimDevice {
                request: request.into(),
                grant: Grant { id: DeviceId(id.into()), share },
                is_admin,
            }
        };
        let parts = vec![
            part("one", "a", 1000, false),
            part("two", "a", 0, false),
            part("see", "b", 0, true),
        ];
        let claim = Claim { namespace: String::new(), name: String::new(), parts };
        let memory =
            |request| claim.grants(request).iter().map(|it| it.share.memory.0).collect::<Vec<_>>();
        assert_eq!([memory(None), memory(Some("two"))], [vec![2000, 1000], vec![1000]]);
        let load =
            Load { memory: Mib(2000), compute: Compute::WHOLE, slots: 2, cuts: 0, exclusive: true };
        assert_eq!(claim.holder().allocation, [(DeviceId("a".into()), load)].into_iter().collect());
    }
}
