//! What a pod holds that Aliquot did not place.
//!
//! There are three witnesses. The kubelet's checkpoint is the best on which cards, and a peer's
//! record on how much of each. The pod's own limits, which nobody can edit, are the least it holds.

mod peers;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use peers::{Annotations, RECORDS};

use crate::assignment::{Assignment, Grant, Share};
use crate::books::{Booking, Holding};
use crate::dialect::Dialects;
use crate::inventory::{Device, DeviceId, Index, Minor, Mode, Vendor};
use crate::report::Sighting;
use crate::request::{Ask, Memory, Request, Role};
use crate::units::{Compute, Mib};

#[derive(Clone, Debug, PartialEq, Eq)]
enum CardName {
    Id(DeviceId),
    Index(Index),
    Minor(Minor),
}

impl CardName {
    /// A card that is cut stands for all its instances, as the name does not say which is meant.
    fn names(&self, device: &Device) -> bool {
        let is_nvidia = device.vendor == Vendor::Nvidia;
        device.mode != Mode::Mig
            && match self {
                Self::Id(id) => device.answers_to(id),
                Self::Index(index) => is_nvidia && device.index == *index,
                Self::Minor(minor) => is_nvidia && device.minor == *minor,
            }
    }
}

/// One card in a peer's record.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Recorded {
    card: CardName,
    memory: Option<Mib>,
    compute: Option<Compute>,
}

/// A container whose limits name a GPU resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Asker {
    pub name: String,
    pub role: Role,
    /// Its place in its list of containers.
    pub position: usize,
    /// Those that it asks more than 0 of.
    pub resources: Vec<String>,
}

/// What a pod with no assignment says of its own cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Legacy {
    /// For messages.
    pod: String,
    /// In start order.
    askers: Vec<Asker>,
    /// It lacks the containers whose limits Aliquot would refuse.
    request: Request,
    /// By container. A record that cannot be read has no cards.
    record: BTreeMap<String, Vec<Recorded>>,
    /// The containers that some plugin must have given a card before they could start.
    served: Vec<String>,
}

impl Legacy {
    pub fn read(
        dialects: &Dialects,
        pod: String,
        askers: Vec<Asker>,
        request: Request,
        annotations: &Annotations,
    ) -> Self {
        let is_served = |it: &&Asker| it.resources.iter().any(|name| dialects.is_count(name));
        let served = askers.iter().filter(is_served).map(|it| it.name.clone()).collect();
        let record = peers::read(dialects, &askers, annotations);
        Self { pod, askers, request, record, served }
    }

    pub fn has_record(&self) -> bool {
        !self.record.is_empty()
    }

    /// `None` if a container's cards cannot be told.
    pub fn assignment<'a>(
        &self,
        sighting: Option<&Sighting>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Option<Assignment> {
        let mut containers = BTreeMap::new();
        for Asker { name, role, .. } in &self.askers {
            let (seen, recorded) = (sighting.and_then(|it| it.get(name)), self.record.get(name));
            match self.grants(name, seen, devices.clone()) {
                Some(grants) => containers.insert(name.clone(), grants),
                // The peers left init containers out of their records.
                None if role.is_init() => None,
                None if seen.is_none() && recorded.is_none() && !self.served.contains(name) => None,
                None => return None,
            };
        }
        Some(Assignment { containers })
    }

    pub fn holding<'a>(
        &self,
        sighting: Option<&Sighting>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Holding {
        let containers = self.askers.iter().map(|it| (it.name.as_str(), it.role));
        match self.assignment(sighting, devices) {
            Some(assignment) => {
                Holding::Cards(Booking::new(&assignment, containers, &self.request))
            }
            None => Holding::Unknown { pod: self.pod.clone() },
        }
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
            None => recorded.iter().map(|it| it.card.clone()).collect(),
        };
        let mut grants = Vec::new();
        for (at, name) in names.iter().enumerate() {
            let mut named = devices.clone().filter(|device| name.names(device)).peekable();
            named.peek()?;
            grants.extend(named.map(|device| {
                let own = recorded.iter().find(|it| it.card.names(device)).or(recorded.get(at));
                Grant { id: device.id.clone(), share: share(ask, own, device) }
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
    let memory = asked_memory.map(|it| it.of(device.memory)).max(recorded.and_then(|it| it.memory));
    let asked_compute = ask.filter(|ask| !ask.is_whole()).map(|ask| ask.compute);
    let compute = asked_compute.max(recorded.and_then(|it| it.compute));
    Share {
        memory: memory.unwrap_or(whole.memory),
        compute: compute.unwrap_or(whole.compute),
        ..whole
    }
}
