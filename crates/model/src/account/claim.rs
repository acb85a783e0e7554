//! What a card offers to ResourceClaims, and what a claim comes to.

use serde::{Deserialize, Serialize};

use super::holder::Charge;
use crate::{
    Allocation, Assignment, Compute, Device, Grant, Health, Holder, HolderKind, Mib, Mode,
    QuotaScope, Record, Role, Share, Vendor,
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

/// Whether several claims can have the device.
pub fn is_shareable(device: &Device) -> bool {
    device.most_holders(true) > 1
}

/// The memory that kube-scheduler may give to claims. `None` if the device takes no new ones.
///
/// `can_share` is whether the cluster lets several claims have one device.
pub fn capacity(device: &Device, can_share: bool) -> Option<Mib> {
    let foreign = device.taken_by_others();
    let goes_whole = !can_share || !is_shareable(device);
    let is_open = device.most_holders(true) > 0
        && device.mode != Mode::Mig
        && device.health == Health::Healthy;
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

/// What one claim was given on one node. The scheduler writes it into the claim's allocation, and
/// the agent keeps it from prepare to unprepare.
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
            match grants.iter_mut().find(|it| it.id == *id && more.start.is_none()) {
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
        Holder::new(HolderKind::Claim, allocation(self.parts.iter()))
    }
}

fn booked<'a>(parts: impl Iterator<Item = &'a ClaimDevice>) -> impl Iterator<Item = &'a Grant> {
    parts.filter(|it| !it.is_admin).map(|it| &it.grant)
}

/// The parts are all held at once, for as long as their claims last.
pub fn allocation<'a>(parts: impl Iterator<Item = &'a ClaimDevice>) -> Allocation {
    let containers = [(String::new(), booked(parts).cloned().collect())].into();
    Allocation::new(&Assignment { containers }, [("", Role::App)].into_iter())
}

/// One that counts towards the quotas of `scope`. `devices` are those of the parts' node.
pub fn charged_holder(parts: &[ClaimDevice], scope: &QuotaScope, devices: &[&Device]) -> Holder {
    let charge = |Grant { id, share }: &Grant| {
        let device = devices.iter().find(|it| it.id == *id);
        let profile = share.profile.or(device.and_then(|it| it.profile()));
        ((device.map_or(Vendor::Nvidia, |it| it.vendor), profile), (*share).into())
    };
    Holder {
        charge: Charge(booked(parts.iter()).map(charge).collect()),
        scope: scope.clone().into(),
        ..Holder::new(HolderKind::Claim, allocation(parts.iter()))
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
    use crate::{DeviceId, Load};

    fn card(claims: u32) -> Device {
        Device { mode: Mode::Dra, slots: 0, claims, ..cards(&[24000]).devices.remove(0) }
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
