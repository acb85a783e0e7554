//! Who holds cards on a node. What is held has one type, whoever holds it.

use internment::ArcIntern;

use crate::request::quota::Kind;
use crate::{Allocation, Assignment, DeviceId, Host, Load, QuotaScope, Request, Role, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HolderKind {
    /// By its assignment, or by a reservation for one.
    Pod,
    /// A pod to which another device plugin gave its cards.
    AdoptedPod,
    Claim,
    /// Containers that still run, though their pod is gone. Only their node sees them.
    DeletedPod,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub kind: HolderKind,
    pub allocation: Allocation,
    /// The name of a pod whose cards no record tells. It may be using any, so none counts as free.
    pub unaccounted: Option<Box<str>>,
    /// Many pods have the same, and it would be most of the size of this.
    pub scope: ArcIntern<QuotaScope>,
    pub charge: Charge,
    pub host: Host,
}

impl Holder {
    /// One that counts towards no quota.
    pub fn new(kind: HolderKind, allocation: Allocation) -> Self {
        let (unaccounted, scope, charge, host) = Default::default();
        Self { kind, allocation, unaccounted, scope, charge, host }
    }

    pub fn unaccounted(kind: HolderKind, pod: &str) -> Self {
        Self { unaccounted: Some(pod.into()), ..Self::new(kind, Allocation::default()) }
    }

    /// `containers` are the pod's, in start order. `request` lacks those whose resources have since
    /// been renamed, and they are charged as NVIDIA's.
    pub fn pod<'a>(
        assignment: &Assignment,
        containers: impl Iterator<Item = (&'a str, Role)> + Clone,
        request: &Request,
    ) -> Self {
        let allocation = Allocation::new(assignment, containers);
        let charged = |(id, load): (&DeviceId, Load)| {
            let (owner, grant) = assignment.containers.iter().find_map(|(owner, grants)| {
                Some((owner, grants.iter().find(|it| it.id == *id)?))
            })?;
            let ask = request.asks.iter().find(|it| it.container == *owner).map(|it| it.ask);
            let profile = grant.share.profile.or(ask.and_then(|it| it.profile));
            Some(((ask.map_or(Vendor::Nvidia, |it| it.vendor), profile), load))
        };
        let uncut = allocation.iter().filter(|(_, load)| load.cuts == 0).filter_map(charged);
        let cuts =
            assignment.cuts().map(|(it, _)| ((Vendor::Nvidia, it.share.profile), it.share.into()));
        let charge = Charge(uncut.chain(cuts).collect());
        let (scope, host) = (request.scope.clone().into(), request.host);
        Self { kind: HolderKind::Pod, allocation, unaccounted: None, scope, charge, host }
    }

    pub fn is_on(&self, device: &DeviceId) -> bool {
        !self.allocation.on(device).is_idle()
    }
}

/// One pod's load on each of its devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Charge(pub Box<[(Kind, Load)]>);
