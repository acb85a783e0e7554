//! Who holds what of a node's cards, what is really used, and what is left. `top`, the fleet page
//! and the metrics all show this, and its JSON is a contract with users' programs.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_model::account::claim::allocation;
use aliquot_model::hardware::siblings::{self, Scale};
use aliquot_model::{
    Allocation, Assignment, Card, CardUse, Claim, Compute, DeviceId, Enforcer, Grant, Health,
    Index, LiveUsage, Load, Mib, Mode, Place, Profile, Uid, Use, Vendor,
};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde::{Deserialize, Serialize};

use crate::dialect::set::Dialects;
use crate::pod_state::{PodRef, PodState};
use crate::{account, claim, cordon, elastic, node, pod};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    #[serde(
        rename = "computePercent",
        serialize_with = "Compute::serialize_percent",
        deserialize_with = "Compute::deserialize_percent"
    )]
    pub compute: Compute,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeView {
    pub name: String,
    /// Why it takes no GPU pods.
    pub closed: Option<String>,
    pub cards: Vec<CardView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardView {
    pub uuid: DeviceId,
    /// Unlike the index, it is no other's on the node.
    pub name: String,
    #[serde(skip)]
    pub scale: Scale,
    pub index: Index,
    pub vendor: Vendor,
    pub product: String,
    pub profile: Option<Profile>,
    pub mode: Mode,
    pub slots: u32,
    /// Why it is in `host` mode, if no rule says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unoffered: Option<String>,
    /// Why it is unhealthy.
    pub fault: Option<String>,
    pub cordoned: bool,
    #[serde(rename = "cordonReason", skip_serializing_if = "Option::is_none")]
    pub cordon_reason: Option<String>,
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    /// What is kept from pods, as processes that Aliquot did not place use it.
    #[serde(rename = "foreignMiB")]
    pub foreign: Mib,
    pub booked: Amount,
    /// The largest share that a new pod could get.
    pub free: Amount,
    /// `None` where no agent has said.
    pub used: Option<Use>,
    pub pods: Vec<PodView>,
    /// For a card that Aliquot cuts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<SlicesView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SlicesView {
    pub slices: u32,
    pub free_slices: u32,
    /// How many of each profile could be cut now, if no other were.
    pub room: BTreeMap<Profile, usize>,
    /// The instances that are no pod's.
    pub taken: Vec<Place>,
}

impl SlicesView {
    fn of(card: &Card) -> Option<Self> {
        let slicing = card.slicing()?;
        let mut room: BTreeMap<_, _> = slicing.profiles.iter().map(|it| (it.name, 0)).collect();
        room.extend(card.room_for_instances().map(|(it, count)| (it.name, count)));
        let free_slices =
            if card.load.has_shares() { 0 } else { slicing.free_slices(&card.places) };
        Some(Self { slices: slicing.slices(), free_slices, room, taken: slicing.taken.clone() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceView {
    #[serde(flatten)]
    pub place: Place,
    /// `None` until its agent says that it is cut.
    pub uuid: Option<DeviceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodView {
    pub namespace: String,
    pub name: String,
    #[serde(skip)]
    pub uid: Option<Uid>,
    /// What it has booked, where a whole physical card is 1.
    pub gpus: f64,
    /// Its peak, so an init container's share is not added to the others'.
    pub booked: Amount,
    pub used: Option<Use>,
    pub containers: Vec<ContainerView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerView {
    pub name: String,
    /// The card's place among the container's.
    #[serde(skip)]
    pub position: usize,
    pub booked: Amount,
    pub used: Option<Use>,
    /// Why nothing holds it to its share, if its agent says so.
    pub unenforced: Option<String>,
    #[serde(rename = "heldBy")]
    pub held_by: Vec<Enforcer>,
    /// For how long it has not computed, if it runs and its agent can tell.
    #[serde(rename = "idleSeconds")]
    pub idle: Option<u64>,
    /// What its pod asks to use of the card while that is free, if that is more than is booked.
    #[serde(rename = "memoryLimitMiB")]
    pub memory_limit: Option<Mib>,
    /// Those that are cut for it from the card.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceView>,
}

impl PodView {
    /// That of the running container that computed last.
    pub fn idle(&self) -> Option<u64> {
        self.containers.iter().filter_map(|it| it.idle).min()
    }
    /// One that its containers have in turn comes once.
    pub fn places(&self) -> BTreeSet<Place> {
        self.containers.iter().flat_map(|it| &it.instances).map(|it| it.place).collect()
    }
    pub fn unenforced(&self) -> Option<&str> {
        self.containers.iter().find_map(|it| it.unenforced.as_deref())
    }
}

impl CardView {
    /// As in `NVIDIA A100 3g.20gb`.
    pub fn kind(&self) -> String {
        self.profile.map_or(self.product.clone(), |profile| format!("{} {profile}", self.product))
    }

    /// It has no pod, and is open to one.
    pub fn is_idle(&self) -> bool {
        self.booked.memory.is_zero() && !self.free.memory.is_zero()
    }

    pub fn badge(&self) -> Option<String> {
        let slices = self.mig.as_ref().filter(|_| self.is_cut());
        let slices =
            slices.map(|it| format!("MIG, {} of {} slices free", it.free_slices, it.slices));
        (self.mode == Mode::Dra).then(|| "DRA".to_owned()).or(slices)
    }

    /// Whether Aliquot cuts it, and it takes nothing but instances now.
    pub fn is_cut(&self) -> bool {
        self.mig.is_some()
            && (self.mode == Mode::Mig || self.pods.iter().any(|it| !it.places().is_empty()))
    }

    /// Why it takes no new pods, whatever room it has.
    pub fn hindrance(&self) -> Option<String> {
        let fault = self.fault.as_ref().map(|fault| format!("unhealthy: {fault}"));
        let cordon = self
            .cordon_reason
            .as_ref()
            .map_or("cordoned".to_owned(), |it| format!("cordoned: {it}"));
        fault.or(self.cordoned.then_some(cordon)).or(match self.mode {
            Mode::Shared | Mode::Whole | Mode::Auto | Mode::Dra => None,
            Mode::Mig if self.mig.is_some() => None,
            Mode::Draining => Some("changing mode, once it is empty".to_owned()),
            Mode::Host => Some(match &self.unoffered {
                Some(why) => format!("not offered, as {why}"),
                None => "kept for the host".to_owned(),
            }),
            mode => Some(format!("in {mode} mode")),
        })
    }
}

impl NodeView {
    /// `pods` and `claims` are the node's.
    pub fn new<'a>(
        dialects: &Dialects,
        node: &Node,
        pods: impl IntoIterator<Item = &'a Pod> + Clone,
        claims: &[(Uid, Claim)],
    ) -> Self {
        let (name, metadata) = (node.metadata.name.clone().unwrap_or_default(), &node.metadata);
        let inventory = node::inventory(metadata).unwrap_or_default();
        let inherited = node::report(metadata).unwrap_or_default().inherited;
        let claimed = claims.iter().map(|(uid, claim)| (uid.clone(), claim.holder()));
        let account =
            account::of_node(dialects, node::offer(metadata), &inherited, pods.clone(), claimed);
        let by_slots = |pod: &Pod| {
            let uid = pod::uid(pod);
            let allocation = account.holder(&uid)?.allocation.clone();
            let assignment = match pod::assignment(pod) {
                Some(own) => own.ok()?,
                None => {
                    let PodState::Unassigned(it) = pod::state(dialects, pod) else { return None };
                    it.adoption.assignment(inherited.get(&uid), account.devices())?
                }
            };
            let limit = elastic::memory_limit(&pod.metadata).ok().flatten();
            Some((pod::reference(pod), allocation, assignment, limit))
        };
        let mut residents: Vec<_> = pods
            .into_iter()
            .flat_map(|pod| [claimant(pod, claims), by_slots(pod)])
            .flatten()
            .collect();
        residents.sort_by(|(one, ..), (other, ..)| {
            (&one.namespace, &one.name).cmp(&(&other.namespace, &other.name))
        });
        let view = |card @ Card { device, load, .. }: &Card| {
            let scale = Scale::of(device, inventory.devices.iter());
            let largest =
                || card.room_for_instances().last().map(|(it, _)| (it.memory, it.compute));
            let (memory, compute) = card.room().or_else(largest).unwrap_or_default();
            let instances = account.devices().filter(|it| it.parent() == Some(&device.id));
            CardView {
                uuid: device.id.clone(),
                name: siblings::name(device, inventory.devices.iter()),
                scale,
                index: device.index,
                vendor: device.vendor,
                product: device.product.clone(),
                profile: device.profile(),
                mode: device.mode,
                slots: device.most_holders(true),
                unoffered: device.unoffered.clone(),
                fault: match inventory.device(&device.id).map(|it| &it.health) {
                    Some(Health::Unhealthy { reason, .. }) => Some(reason.clone()),
                    _ => None,
                },
                cordoned: cordon::holds(metadata, device),
                cordon_reason: cordon::reason(metadata, device),
                memory: instances.fold(device.memory, |left, it| left.saturating_sub(it.memory)),
                mig: SlicesView::of(card),
                foreign: device.taken_by_others(),
                booked: Amount { memory: load.memory, compute: load.compute },
                free: Amount { memory, compute },
                used: None,
                pods: residents.iter().filter_map(|it| holder(it, &device.id, scale)).collect(),
            }
        };
        let cards =
            account.cards().iter().filter(|card| !account.is_stood_for(card)).map(view).collect();
        let mut view = Self { name: name.clone(), closed: None, cards };
        account.why_blocked().into_iter().for_each(|why_blocked| view.close(why_blocked));
        if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
            view.close("node is cordoned");
        }
        view
    }

    /// Adds what the node's agent says.
    pub fn with_use(mut self, status: &LiveUsage) -> Self {
        for card in &mut self.cards {
            let used = status.cards.get(&card.uuid);
            card.used = used.map(|it| it.all);
            for PodView { uid, containers, used: of_pod, .. } in &mut card.pods {
                let Some(uid) = uid else { continue };
                containers.iter_mut().for_each(|it| it.add_use(uid, used, status));
                *of_pod = containers.iter().filter_map(|it| it.used).reduce(Use::plus);
            }
        }
        self
    }

    /// Nothing is free on a node that takes no pods.
    pub fn close(&mut self, reason: impl ToString) {
        self.closed.get_or_insert_with(|| reason.to_string());
        for card in &mut self.cards {
            card.free = Amount::default();
            card.mig.iter_mut().flat_map(|it| it.room.values_mut()).for_each(|count| *count = 0);
        }
    }
}

/// With its limit on memory, if it asks to borrow.
type Resident = (PodRef, Allocation, Assignment, Option<Mib>);

/// A claim that several pods use is booked once, and shown under each.
fn claimant(pod: &Pod, claims: &[(Uid, Claim)]) -> Option<Resident> {
    let (entries, mut parts, mut record) = (claim::entries(pod), Vec::new(), Assignment::default());
    for (_, claim) in claims.iter().filter(|_| !pod::has_ended(pod)) {
        let uses = claim::uses_of(pod, claim);
        // It holds the room even if no container uses it.
        let is_own = crate::object::namespace(&pod.metadata) == claim.namespace
            && entries.iter().any(|it| it.claim.as_ref() == Some(&claim.name));
        parts.extend(claim.parts.iter().filter(|it| is_own && !it.is_admin));
        for claim::Use { container, request, .. } in uses {
            record
                .containers
                .entry(container.to_owned())
                .or_default()
                .extend(claim.grants(request));
        }
    }
    (!parts.is_empty()).then(|| (pod::reference(pod), allocation(parts.into_iter()), record, None))
}

fn holder(
    (pod, allocation, assignment, limit): &Resident,
    card: &DeviceId,
    scale: Scale,
) -> Option<PodView> {
    let load = Some(allocation.on(card)).filter(|load| !load.is_idle())?;
    let occupant = |(name, grants): (&String, &Vec<Grant>)| {
        let position = grants.iter().position(|it| it.id == *card)?;
        let shares = grants.iter().filter(|it| it.id == *card).map(|it| it.share);
        let Load { memory, compute, .. } = match load.cuts {
            0 => grants[position].share.into(),
            _ => shares.clone().map(Load::from).fold(Load::default(), Load::plus),
        };
        let instance = |place| InstanceView { place, uuid: None };
        let (booked, instances) = (
            Amount { memory, compute },
            shares.filter_map(|it| it.place()).map(instance).collect(),
        );
        let (used, unenforced, held_by, idle) = Default::default();
        Some(ContainerView {
            name: name.clone(),
            position,
            booked,
            used,
            unenforced,
            held_by,
            idle,
            memory_limit: limit.filter(|it| *it > booked.memory),
            instances,
        })
    };
    let containers: Vec<_> = assignment.containers.iter().filter_map(occupant).collect();
    Some(PodView {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        booked: Amount { memory: load.memory, compute: load.compute },
        uid: Some(pod.uid.clone()),
        gpus: scale.booked(load, allocation.places_on(card)),
        used: None,
        containers,
    })
}

impl ContainerView {
    fn add_use(&mut self, pod: &Uid, card: Option<&CardUse>, status: &LiveUsage) {
        fn own<T: Clone>(
            all: &BTreeMap<Uid, BTreeMap<String, T>>,
            pod: &Uid,
            name: &str,
        ) -> Option<T> {
            all.get(pod)?.get(name).cloned()
        }
        self.used = card.map(|it| own(&it.pods, pod, &self.name).unwrap_or(it.absent));
        self.unenforced = own(&status.unenforced, pod, &self.name);
        self.held_by = own(&status.held_by, pod, &self.name).unwrap_or_default();
        self.idle = own(&status.idle, pod, &self.name);
        for InstanceView { place, uuid } in &mut self.instances {
            let mut cut = card.iter().flat_map(|it| &it.instances);
            *uuid = cut
                .find(|(uid, start, _)| (uid, *start) == (pod, place.start))
                .map(|(.., id)| id.clone());
        }
    }
}
