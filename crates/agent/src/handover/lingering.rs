//! The containers that still run, though their pods are gone. The scheduler has given their room
//! away by then, so the next container waits for them here.

use std::collections::HashSet;

use aliquot_core::assignment::Share;
use aliquot_core::books::PodUid;
use aliquot_core::inventory::{Device, DeviceId};
use aliquot_core::load::{Footprint, Load};
use aliquot_core::units::{Compute, Mib};
use aliquot_devices::HostRoot;
use aliquot_usage::{CardLimit, Limits};

use super::Token;
use super::files::Files;
use crate::containers;
use crate::survey::Survey;
use crate::tenants::Tenants;

#[derive(Default)]
pub struct Lingering {
    /// The tokens that have files, and belong to no pod, claim or container any more.
    pub ended: HashSet<Token>,
    pub limits: Vec<Limits>,
    /// The adopted pods among them, which have no token.
    pub adopted: Vec<(PodUid, Footprint)>,
}

impl Lingering {
    /// `adopted` is what the adopted pods held when they were last seen.
    pub fn find(
        host: &HostRoot,
        files: &Files,
        tenants: &Tenants,
        mut adopted: Vec<(PodUid, Footprint)>,
    ) -> Self {
        let mut ended = files.tokens();
        let of_claims = tenants.claims.iter().map(|(token, _)| token);
        tenants.own().map(|it| &it.token).chain(of_claims).for_each(|it| _ = ended.remove(it));
        adopted.retain(|(uid, _)| !tenants.pods.contains_key(uid));
        let running = if ended.is_empty() && adopted.is_empty() {
            Vec::new()
        } else {
            containers::running(host)
        };
        let tokens = running.iter().filter_map(|it| it.mounts.token.as_ref());
        let limits =
            tokens.filter(|it| ended.remove(it)).filter_map(|it| files.limits(it)).collect();
        adopted.retain(|(uid, _)| running.iter().any(|it| it.cgroups.are_of(uid)));
        ended.retain(|token| !tenants.damaged_claims.contains(token));
        Self { ended, limits, adopted }
    }

    pub fn footprints(&self, survey: &Survey) -> Vec<Footprint> {
        let load = |CardLimit { id, memory_mib, compute_thousandths, .. }: &CardLimit| {
            let (id, cap) = (DeviceId(id.clone()), Mib(*memory_mib));
            let device = survey.gpus.iter().map(|gpu| &gpu.device).find(|it| it.id == id);
            let memory = device.map_or(cap, |it: &Device| it.booked_for(cap));
            (id, Load::from(Share::new(memory, Compute(*compute_thousandths))))
        };
        let own = self.limits.iter().map(|it| it.cards.iter().map(load).collect());
        own.chain(self.adopted.iter().map(|(_, footprint)| footprint.clone())).collect()
    }
}
