//! The account of one node: its cards, who holds what of them, and the load that this comes to.
//!
//! It records facts and refuses none. A card that shrank is booked all the same, and has no room.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::hardware::topology::Topology;
use crate::{
    Allocation, Blocked, Card, Compute, Device, DeviceId, Health, Holder, Host, Inventory, Load,
    Mib, QuotaScope, RecordError, Uid, Vendor,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeAccount {
    cards: Vec<Card>,
    topology: Topology,
    unreadable: Option<RecordError>,
    holders: BTreeMap<Uid, Holder>,
    unaccounted: Option<String>,
    /// A hash of all that placement reads of the inventory, but for the ids.
    build: Option<u64>,
    likeness: u64,
    /// The most of each that any one card has unbooked, of the cards that have some of both.
    most_unbooked: (Mib, Compute),
    /// The CPU and memory that the node has for pods, if it says.
    pub allocatable: Option<Host>,
    /// What the pods with no GPU request, and what those with one do.
    pub non_gpu_pods: Host,
    booked_host: Host,
}

impl NodeAccount {
    /// The scheduler, the agent, `plan` and `top` all come by a node's use in this way.
    pub fn new(
        inventory: Result<Inventory, RecordError>,
        holders: impl IntoIterator<Item = (Uid, Holder)>,
    ) -> Self {
        let unreadable = inventory.as_ref().err().cloned();
        let inventory = inventory.unwrap_or_default();
        let card = |device: &Device| {
            let uncut =
                device.parent().and_then(|id| inventory.device(id)).unwrap_or(device).memory;
            // They are half of a card's size, and the topology has all that placement needs of them.
            let device = Device { links: Vec::new(), ..device.clone() };
            Card { device, load: Load::default(), places: Vec::new(), uncut, ties: 0 }
        };
        let cards: Vec<_> = inventory.devices.iter().map(card).collect();
        let (topology, mut hasher) = (Topology::new(&inventory.devices), DefaultHasher::new());
        topology.hash(&mut hasher);
        for Card { device: it, uncut, .. } in &cards {
            (it.vendor, &it.product, it.index, it.numa, it.offered_profile(), it.is_instance())
                .hash(&mut hasher);
            (it.profile(), it.takes_shares, &it.slicing, it.claims).hash(&mut hasher);
            (it.memory, uncut, it.bookable(), it.taken_by_others(), it.slots, it.mode, &it.health)
                .hash(&mut hasher);
        }
        let (build, holders) =
            ((!cards.is_empty()).then(|| hasher.finish()), holders.into_iter().collect());
        let mut account = Self { cards, topology, unreadable, holders, build, ..Self::default() };
        account.recount_without(|_| false);
        account
    }

    /// The same holders on other cards. `None` if the cards are as they were.
    pub fn with_inventory(&self, inventory: Result<Inventory, RecordError>) -> Option<Self> {
        let next = Self::new(inventory, self.holders.clone());
        let is_same = self.devices().eq(next.devices())
            && (&self.topology, &self.unreadable) == (&next.topology, &next.unreadable);
        (!is_same).then_some(Self {
            allocatable: self.allocatable,
            non_gpu_pods: self.non_gpu_pods,
            ..next
        })
    }

    /// Returns what `uid` held before.
    pub fn set_holder(&mut self, uid: &Uid, holder: Option<Holder>) -> Option<Holder> {
        let before = self.holders.remove(uid);
        self.holders.extend(holder.map(|it| (uid.clone(), it)));
        self.recount_without(|_| false);
        before
    }

    /// With one recount for them all.
    pub fn add_holders(&mut self, holders: impl IntoIterator<Item = (Uid, Holder)>) {
        self.holders.extend(holders);
        self.recount_without(|_| false);
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.cards.iter().map(|card| &card.device)
    }

    pub fn load(&self, device: &DeviceId) -> Load {
        self.cards.iter().find(|it| it.device.id == *device).map(|it| it.load).unwrap_or_default()
    }

    /// Whether its instances stand for a card, whose memory would otherwise count twice.
    pub fn is_stood_for(&self, Card { device, load, .. }: &Card) -> bool {
        let has_instances = || self.devices().any(|it| it.parent() == Some(&device.id));
        device.slicing.is_none() && load.cuts == 0 && has_instances()
    }

    pub fn holder(&self, uid: &Uid) -> Option<&Holder> {
        self.holders.get(uid)
    }

    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Whether an agent of ours has published one, readable or not.
    #[inline]
    pub fn has_inventory(&self) -> bool {
        !self.cards.is_empty() || self.unreadable.is_some()
    }

    /// A pod whose cards are not known.
    pub fn unaccounted(&self) -> Option<&str> {
        self.unaccounted.as_deref()
    }

    /// Why none of its cards counts as free.
    pub fn why_blocked(&self) -> Option<Blocked> {
        let unaccounted = || self.unaccounted.clone().map(|pod| Blocked::Unaccounted { pod });
        self.unreadable.clone().map(Blocked::Unreadable).or_else(unaccounted)
    }

    pub fn holders(&self) -> impl Iterator<Item = (&Uid, &Holder)> + Clone {
        self.holders.iter()
    }

    /// A card that cannot carry `own` beside the holders that `count`.
    pub fn overbooked_by(
        &self,
        own: &Allocation,
        counts: impl Fn(&Uid, &Holder) -> bool,
    ) -> Option<&DeviceId> {
        let is_overbooked = |device: &&Device| {
            let others = self.holders().filter(|(uid, holder)| counts(uid, holder));
            let others = others.map(|(_, other)| &other.allocation);
            let loads = others.clone().map(|other| other.on(&device.id));
            let places = others.flat_map(|other| other.places_on(&device.id));
            let load = own.on(&device.id);
            !(load.is_idle()
                || load.fits_beside(loads.fold(Load::default(), Load::plus), device)
                    && own.has_places_beside(device, places))
        };
        self.devices().find(is_overbooked).map(|device| &device.id)
    }

    /// Whether a card of `pod` cannot carry it beside the others that are not `ignored`.
    pub fn is_overbooked_by(&self, pod: &Uid, ignored: impl Fn(&Uid) -> bool) -> bool {
        let counts = |uid: &Uid, _: &Holder| uid != pod && !ignored(uid);
        self.holder(pod).is_some_and(|own| self.overbooked_by(&own.allocation, counts).is_some())
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Whether a pod of `scope`'s group has the device.
    pub fn has_sibling_on(&self, device: &DeviceId, scope: &QuotaScope) -> bool {
        let is_sibling = |other: &QuotaScope| {
            other.group.is_some()
                && (&other.namespace, &other.group) == (&scope.namespace, &scope.group)
        };
        self.holders.values().any(|holder| is_sibling(&holder.scope) && holder.is_on(device))
    }

    /// Equal for nodes that differ only in their cards' ids and in who holds the load.
    pub fn likeness(&self) -> u64 {
        self.likeness
    }

    /// Rules out most nodes of a busy fleet, with no look at their cards.
    #[inline]
    pub fn may_have(&self, (memory, compute): (Mib, Compute)) -> bool {
        memory <= self.most_unbooked.0 && compute <= self.most_unbooked.1
    }

    pub fn free_host(&self) -> Host {
        let taken = self.non_gpu_pods.saturating_add(self.booked_host);
        self.allocatable.map_or(Host::AMPLE, |all| all.saturating_sub(taken))
    }

    pub fn has_host_for(&self, host: Host) -> bool {
        self.free_host().checked_sub(host).is_some()
    }

    /// Equal for nodes that are alike and have the same CPU and memory. `None` with no cards.
    pub fn class(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        (self.build.and(Some(self.likeness))?, self.allocatable, self.free_host())
            .hash(&mut hasher);
        Some(hasher.finish())
    }

    /// Summing afresh keeps the loads free of drift, and a node has few pods. Only a copy of a
    /// account may leave any out.
    pub fn recount_without(&mut self, is_gone: impl Fn(&Uid) -> bool) {
        (self.unaccounted, self.booked_host) = Default::default();
        for Card { device, load, places, .. } in &mut self.cards {
            *load = Load::default();
            places.clear();
            places.extend(device.slicing.iter().flat_map(|it| &it.taken));
        }
        for (_, holder) in self.holders.iter().filter(|(uid, _)| !is_gone(uid)) {
            self.unaccounted =
                holder.unaccounted.as_deref().map(String::from).or(self.unaccounted.take());
            self.booked_host = self.booked_host.saturating_add(holder.host);
            for (id, load) in holder.allocation.iter() {
                let card = self.cards.iter_mut().find(|card| card.device.id == *id);
                let Some(card) = card else { continue };
                card.load = card.load.plus(load);
                card.places.extend(holder.allocation.places_on(id));
            }
        }
        for card in &mut self.cards {
            card.ties = 0;
            card.places.sort_unstable();
        }
        for vendor in Vendor::ALL {
            let is_idle = |at: &usize| {
                let Card { device, load, .. } = &self.cards[*at];
                let is_offered = device.slots > 0 && device.health == Health::Healthy;
                let is_unused = load.is_idle() && device.taken_by_others().is_zero();
                device.vendor == vendor && is_offered && is_unused
            };
            let idle: Vec<_> = (0..self.cards.len()).filter(is_idle).collect();
            idle.iter().for_each(|at| self.cards[*at].ties = self.topology.ties(*at, &idle));
        }
        let unbooked = |Card { device, load, .. }: &Card| {
            // An instance is asked for whole, or by its nominal size.
            if device.slicing.is_some() && !load.exclusive {
                return (Mib(u64::MAX), Compute::WHOLE);
            }
            (
                device.bookable().max(device.most_asked()).saturating_sub(load.memory),
                Compute::WHOLE.saturating_sub(load.compute),
            )
        };
        let open =
            self.cards.iter().map(unbooked).filter(|it| !it.0.is_zero() && it.1 > Compute::NONE);
        self.most_unbooked =
            open.fold(Default::default(), |most, it| (it.0.max(most.0), it.1.max(most.1)));
        let mut hasher = DefaultHasher::new();
        (self.build, self.unaccounted.is_some()).hash(&mut hasher);
        for card in &self.cards {
            card.load.hash(&mut hasher);
            card.places.iter().for_each(|place| place.hash(&mut hasher));
        }
        self.likeness = hasher.finish();
    }

    pub fn is_blank(&self) -> bool {
        !self.has_inventory()
            && self.holders.is_empty()
            && self.allocatable.is_none()
            && self.non_gpu_pods == Host::default()
    }
}
