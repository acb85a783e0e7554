//! What a pod holds that Aliquot did not place.
//!
//! A tenant can write any record, so one counts only for a container that the kubelet has served,
//! and only where neither the kubelet's checkpoint nor the pod's limits speak.

pub mod peers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use aliquot_model::request::quota::Kind;
use aliquot_model::{
    Ask, Assignment, CheckpointCards, Compute, Device, DeviceId, Grant, Holder, HolderKind, Memory,
    Request, Share,
};
pub use peers::{Annotations, CONTAINER_MINORS, record_keys};
use peers::{CardName, GpuContainer, Recorded};

use crate::dialect::set::Dialects;

/// What a pod with no assignment says of its own cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adoption {
    /// For messages.
    pod: String,
    /// In start order.
    gpu_containers: Vec<GpuContainer>,
    /// With no default for memory. It lacks the containers whose limits Aliquot would refuse.
    request: Request,
    /// By container. A record that cannot be read has no cards.
    record: BTreeMap<String, Vec<Recorded>>,
    /// By container, the devices that the kubelet counts for it. Where a node has none of that
    /// kind, the kubelet starts the container with nothing.
    counted: BTreeMap<String, Kind>,
    /// Whether the record is believed with no word from a kubelet.
    is_presumed: bool,
}

impl Adoption {
    pub fn read(
        dialects: &Dialects,
        pod: String,
        gpu_containers: Vec<GpuContainer>,
        request: Request,
        annotations: &Annotations,
    ) -> Self {
        let kind =
            |it: &GpuContainer| it.resources.iter().find_map(|name| dialects.kind_counted_by(name));
        let counted =
            gpu_containers.iter().filter_map(|it| Some((it.name.clone(), kind(it)?))).collect();
        let record = peers::read(dialects, &gpu_containers, annotations);
        Self { pod, gpu_containers, request, record, counted, is_presumed: false }
    }

    /// Whether it has started without waiting for cards of ours.
    pub fn has_run(&self) -> bool {
        let is_gated =
            |it: &GpuContainer| self.counted.is_empty() || self.counted.contains_key(&it.name);
        self.is_presumed || self.gpu_containers.iter().any(|it| it.has_run && is_gated(it))
    }

    /// Takes a peer's record at its word for the containers that ask for cards, where there is no
    /// kubelet to ask.
    pub fn presume_started(&mut self) {
        let asks = |name: &String| self.request.vendor_of(name).is_some();
        self.is_presumed = self.record.keys().any(asks);
    }

    /// `None` if a container's cards cannot be told.
    pub fn assignment<'a>(
        &self,
        checkpointed: Option<&CheckpointCards>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Option<Assignment> {
        let mut containers = BTreeMap::new();
        for GpuContainer { name, role, has_run, .. } in &self.gpu_containers {
            let seen = checkpointed.and_then(|it| it.get(name));
            let needed_a_plugin = self.counted.get(name).is_some_and(|(vendor, profile)| {
                devices.clone().any(|it| it.is_counted_as(*vendor, *profile))
            });
            let is_presumed = self.is_presumed && self.request.vendor_of(name).is_some();
            if !(seen.is_some() || *has_run && needed_a_plugin || is_presumed) {
                continue;
            }
            match self.grants(name, seen, devices.clone()) {
                Some(grants) => containers.insert(name.clone(), grants),
                // The peers left init containers out of their records.
                None if role.is_init() => None,
                None => return None,
            };
        }
        Some(Assignment { containers })
    }

    /// `None` if no other plugin has served it, so that it waits for cards of ours.
    pub fn holder<'a>(
        &self,
        checkpointed: Option<&CheckpointCards>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Option<Holder> {
        let (kind, containers) = (
            HolderKind::AdoptedPod,
            self.gpu_containers.iter().map(|it| (it.name.as_str(), it.role)),
        );
        (self.has_run() || checkpointed.is_some()).then(|| {
            match self.assignment(checkpointed, devices) {
                Some(assignment) => {
                    Holder { kind, ..Holder::pod(&assignment, containers, &self.request) }
                }
                None => Holder::unaccounted(kind, &self.pod),
            }
        })
    }

    fn grants<'a>(
        &self,
        container: &str,
        seen: Option<&Vec<DeviceId>>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Option<Vec<Grant>> {
        let ask = self.request.asks.iter().find(|it| it.container == container).map(|it| it.ask);
        let recorded = self.record.get(container).map_or(&[][..], Vec::as_slice);
        let names: Vec<_> = match seen.filter(|ids| !ids.is_empty()) {
            Some(ids) => ids.iter().cloned().map(CardName::Id).collect(),
            None if recorded.len() < ask.map_or(1, |ask| ask.count as usize) => return None,
            None => {
                let count = ask.map_or(recorded.len(), |ask| ask.count as usize);
                recorded.iter().take(count).map(|it| it.card.clone()).collect()
            }
        };
        let mut grants = Vec::new();
        for (at, name) in names.iter().enumerate() {
            let mut named = devices.clone().filter(|device| name.names(device)).peekable();
            named.peek()?;
            grants.extend(named.map(|device| {
                let own = recorded.iter().find(|it| it.card.names(device)).or(recorded.get(at));
                let share = share(ask, own, device);
                let alone = self.request.constraints.exclusive && share.compute < Compute::WHOLE;
                Grant { id: device.id.clone(), share: Share { alone, ..share } }
            }));
        }
        Some(grants)
    }
}

/// Where the limits name no amount, the peer may have had a default, which only its record shows.
fn share(ask: Option<Ask>, recorded: Option<&Recorded>, device: &Device) -> Share {
    let whole = Share::whole(device);
    if device.is_instance() {
        return whole;
    }
    let asked_memory = ask.map(|ask| ask.memory).filter(|memory| *memory != Memory::ALL);
    let recorded_memory = recorded.and_then(|it| it.memory).map(|it| it.min(device.memory));
    let memory = asked_memory.map(|it| it.of(device.memory)).or(recorded_memory);
    let asked_compute = ask.filter(|ask| !ask.is_whole()).map(|ask| ask.compute);
    let compute = asked_compute.or(recorded.and_then(|it| it.compute));
    Share {
        memory: memory.unwrap_or(whole.memory),
        compute: compute.unwrap_or(whole.compute),
        ..whole
    }
}
