//! Who holds what on every node.
//!
//! The books record facts and refuse none: a card that shrank, or a pod on a node not yet seen,
//! is booked all the same. Placement then finds no room there.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use internment::ArcIntern;
use serde::{Deserialize, Serialize};

use crate::assignment::Assignment;
use crate::headroom::{Arrival, Outlook};
use crate::inventory::{Device, DeviceId, Health, Inventory, Mode, Vendor};
use crate::load::{Footprint, Load};
use crate::placement::Misfit;
use crate::quota::{Account, Allowance, Charge, OverQuota, Quota, Tenant};
use crate::record::RecordError;
use crate::request::{Request, Role};
use crate::topology::Topology;
use crate::units::{Compute, Host, Mib};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PodUid(pub Arc<str>);

impl fmt::Display for PodUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The cards that a pod was given, and whom they are charged to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Booking {
    pub footprint: Footprint,
    /// Many pods have the same, and it is most of the size of this.
    tenant: ArcIntern<Tenant>,
    charge: Charge,
    host: Host,
}

impl Booking {
    /// `containers` are the pod's, in start order. `request` lacks those whose resources have since
    /// been renamed, and they are charged as NVIDIA's.
    pub fn new<'a>(
        assignment: &Assignment,
        containers: impl Iterator<Item = (&'a str, Role)> + Clone,
        request: &Request,
    ) -> Self {
        let footprint = Footprint::new(assignment, containers);
        let charged = |(id, load): (&DeviceId, Load)| {
            let (owner, grant) = assignment.containers.iter().find_map(|(owner, grants)| {
                Some((owner, grants.iter().find(|it| it.id == *id)?))
            })?;
            let ask = request.asks.iter().find(|it| it.container == *owner).map(|it| it.ask);
            let profile = grant.share.profile.or(ask.and_then(|it| it.profile));
            Some(((ask.map_or(Vendor::Nvidia, |it| it.vendor), profile), load))
        };
        let charge = Charge(footprint.iter().filter_map(charged).collect());
        Self { footprint, tenant: request.tenant.clone().into(), charge, host: request.host }
    }
}

/// What a pod holds of its node's cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holding {
    Cards(Booking),
    /// It may be using any of them, so none counts as free.
    Unknown {
        pod: String,
    },
}

impl Holding {
    pub fn footprint(&self) -> Option<&Footprint> {
        match self {
            Self::Cards(booking) => Some(&booking.footprint),
            Self::Unknown { .. } => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub device: Device,
    pub load: Load,
    /// The memory of the card that a MIG instance is cut from, and else the device's own.
    pub(crate) uncut: Mib,
    /// See [`Topology::ties`]. A card that is in use has none left to break.
    pub(crate) ties: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeBook {
    cards: Vec<Card>,
    topology: Topology,
    unreadable: Option<RecordError>,
    holdings: BTreeMap<PodUid, Holding>,
    unaccounted: Option<String>,
    /// A hash of all that placement reads of the inventory, but for the ids.
    build: Option<u64>,
    likeness: u64,
    /// The most of each that any one card has unbooked, of the cards that have some of both.
    most_unbooked: (Mib, Compute),
    allocatable: Option<Host>,
    /// What the pods with no GPU request, and what those with one do.
    guests: Host,
    booked_host: Host,
}

impl NodeBook {
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Whether an agent of ours has published one, readable or not.
    pub fn has_inventory(&self) -> bool {
        !self.cards.is_empty() || self.unreadable.is_some()
    }

    /// Why the node's inventory could not be read.
    pub fn unreadable(&self) -> Option<&RecordError> {
        self.unreadable.as_ref()
    }

    /// A pod whose cards are not known.
    pub fn unaccounted(&self) -> Option<&str> {
        self.unaccounted.as_deref()
    }

    /// Why none of its cards counts as free.
    pub fn doubt(&self) -> Option<Misfit> {
        let unaccounted = || self.unaccounted.clone().map(|pod| Misfit::Unaccounted { pod });
        self.unreadable.clone().map(Misfit::Unreadable).or_else(unaccounted)
    }

    pub(crate) fn holdings(&self) -> impl Iterator<Item = (&PodUid, &Holding)> {
        self.holdings.iter()
    }

    /// Whether a card of `pod` cannot carry it beside the others that are not `ignored`.
    pub(crate) fn is_overbooked_by(&self, pod: &PodUid, ignored: impl Fn(&PodUid) -> bool) -> bool {
        let others = self.holdings.iter().filter(|(uid, _)| *uid != pod && !ignored(uid));
        let others = others.filter_map(|(_, holding)| holding.footprint());
        let devices = self.cards.iter().map(|card| &card.device);
        let own = self.holdings.get(pod).and_then(Holding::footprint);
        own.is_some_and(|own| own.overbooks(others, devices).is_some())
    }

    /// Whether `pod` has a card that claims may hold, which the books do not see.
    pub(crate) fn may_meet_claims(&self, pod: &PodUid) -> bool {
        let own = self.holdings.get(pod).and_then(Holding::footprint);
        let mut cards = self.cards.iter().map(|card| &card.device);
        cards.any(|device| {
            matches!(device.mode, Mode::Dra | Mode::Draining)
                && own.is_some_and(|own| !own.on(&device.id).is_idle())
        })
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Whether a pod of `tenant`'s group has the device.
    pub(crate) fn has_sibling_on(&self, device: &DeviceId, tenant: &Tenant) -> bool {
        self.holdings.values().any(|holding| {
            matches!(holding, Holding::Cards(Booking { footprint, tenant: other, .. })
                if other.group.is_some()
                    && (&other.namespace, &other.group) == (&tenant.namespace, &tenant.group)
                    && !footprint.on(device).is_idle())
        })
    }

    /// Equal for nodes that differ only in their cards' ids and in who holds the load.
    pub(crate) fn likeness(&self) -> u64 {
        self.likeness
    }

    /// Rules out most nodes of a busy fleet, with no look at their cards.
    pub(crate) fn may_have(&self, (memory, compute): (Mib, Compute)) -> bool {
        memory <= self.most_unbooked.0 && compute <= self.most_unbooked.1
    }

    pub(crate) fn allocatable(&self) -> Host {
        self.allocatable.unwrap_or(Host::AMPLE)
    }

    pub(crate) fn free_host(&self) -> Host {
        let taken = self.guests.saturating_add(self.booked_host);
        self.allocatable.map_or(Host::AMPLE, |all| all.saturating_sub(taken))
    }

    /// Equal for nodes that are alike and have the same CPU and memory. `None` with no cards.
    pub(crate) fn class(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        (self.build.and(Some(self.likeness))?, self.allocatable, self.free_host())
            .hash(&mut hasher);
        Some(hasher.finish())
    }

    fn fit_out(
        &mut self,
        inventory: &Inventory,
        topology: Topology,
        unreadable: Option<RecordError>,
    ) {
        let card = |device: &Device| {
            let parent = device.parent.as_ref().and_then(|id| inventory.device(id));
            let uncut = parent.unwrap_or(device).memory;
            Card { device: device.clone(), load: Load::default(), uncut, ties: 0 }
        };
        self.cards = inventory.devices.iter().map(card).collect();
        (self.topology, self.unreadable) = (topology, unreadable);
        let mut hasher = DefaultHasher::new();
        self.topology.hash(&mut hasher);
        for Card { device: it, uncut, .. } in &self.cards {
            (it.vendor, &it.product, it.index, it.numa, it.offered_profile(), it.is_instance())
                .hash(&mut hasher);
            (it.profile, it.takes_shares).hash(&mut hasher);
            (it.memory, uncut, it.bookable(), it.taken_by_others(), it.slots, it.mode, &it.health)
                .hash(&mut hasher);
        }
        self.build = (!self.cards.is_empty()).then(|| hasher.finish());
    }

    /// Summing afresh keeps the loads free of drift, and a node has few pods. Only a copy of a
    /// book may leave any out.
    pub(crate) fn recount_without(&mut self, is_gone: impl Fn(&PodUid) -> bool) {
        (self.unaccounted, self.booked_host) = Default::default();
        self.cards.iter_mut().for_each(|card| card.load = Load::default());
        for (_, holding) in self.holdings.iter().filter(|(uid, _)| !is_gone(uid)) {
            match holding {
                Holding::Unknown { pod } => self.unaccounted = Some(pod.clone()),
                Holding::Cards(Booking { footprint, host, .. }) => {
                    self.booked_host = self.booked_host.saturating_add(*host);
                    for (id, load) in footprint.iter() {
                        let card = self.cards.iter_mut().find(|card| card.device.id == *id);
                        card.into_iter().for_each(|card| card.load = card.load.plus(load));
                    }
                }
            }
        }
        self.cards.iter_mut().for_each(|card| card.ties = 0);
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
            (
                device.bookable().saturating_sub(load.memory),
                Compute::WHOLE.saturating_sub(load.compute),
            )
        };
        let open =
            self.cards.iter().map(unbooked).filter(|it| !it.0.is_zero() && it.1 > Compute::NONE);
        self.most_unbooked =
            open.fold(Default::default(), |most, it| (it.0.max(most.0), it.1.max(most.1)));
        let mut hasher = DefaultHasher::new();
        (self.build, self.unaccounted.is_some()).hash(&mut hasher);
        self.cards.iter().for_each(|card| card.load.hash(&mut hasher));
        self.likeness = hasher.finish();
    }

    fn is_blank(&self) -> bool {
        !self.has_inventory()
            && self.holdings.is_empty()
            && self.allocatable.is_none()
            && self.guests == Host::default()
    }
}

/// Where a change may have made room.
#[derive(Debug)]
pub struct Freed {
    pub node: String,
    /// The namespace, if it has a quota.
    pub quota: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Books {
    nodes: BTreeMap<String, NodeBook>,
    node_of: HashMap<PodUid, ArcIntern<String>>,
    accounts: BTreeMap<String, Account>,
    /// The node of each pod that has no GPU, and what it requests there.
    guests: HashMap<PodUid, (String, Host)>,
    outlook: Outlook,
}

/// By their facts. What the policy has learnt also depends on pods that have gone.
impl PartialEq for Books {
    fn eq(&self, other: &Self) -> bool {
        (&self.nodes, &self.node_of, &self.accounts, &self.guests)
            == (&other.nodes, &other.node_of, &other.accounts, &other.guests)
    }
}

impl Books {
    /// The book of a node that has cards or GPU pods.
    pub fn node(&self, name: &str) -> Option<&NodeBook> {
        self.nodes.get(name)
    }

    /// In order of name.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &NodeBook)> + Clone {
        self.nodes.iter().map(|(name, book)| (name.as_str(), book))
    }

    pub fn holders(&self) -> impl Iterator<Item = &PodUid> {
        self.node_of.keys()
    }

    pub fn holds(&self, pod: &PodUid) -> bool {
        self.node_of.contains_key(pod)
    }

    /// Returns whether anything changed. A node that is gone has an empty inventory.
    pub fn set_inventory(&mut self, node: &str, inventory: Result<Inventory, RecordError>) -> bool {
        let unreadable = inventory.as_ref().err().cloned();
        let mut inventory = inventory.unwrap_or_default();
        let topology = Topology::new(&inventory.devices);
        // They are half of a card's size, and the topology has all that placement needs of them.
        inventory.devices.iter_mut().for_each(|device| device.links = Vec::new());
        let is_same = |book: &NodeBook| {
            book.cards.iter().map(|card| &card.device).eq(&inventory.devices)
                && book.topology == topology
                && book.unreadable == unreadable
        };
        let changed = !is_same(self.node(node).unwrap_or(&NodeBook::default()));
        if changed {
            self.edit(node, |book| book.fit_out(&inventory, topology, unreadable));
        }
        changed
    }

    /// The CPU and memory that a node has for pods. `None` if it is gone, or does not say.
    pub fn set_allocatable(&mut self, node: &str, allocatable: Option<Host>) {
        let allocatable = allocatable.map(Host::bounded);
        if self.node(node).and_then(|book| book.allocatable) != allocatable {
            self.edit(node, |book| book.allocatable = allocatable);
        }
    }

    /// Records where a pod with no GPU is, and what it requests there. `None` for nowhere.
    pub fn set_guest(&mut self, pod: &PodUid, stay: Option<(String, Host)>) {
        let stay = stay.map(|(node, host)| (node, host.bounded()));
        if self.guests.get(pod) == stay.as_ref() {
            return;
        }
        if let Some((node, host)) = self.guests.remove(pod) {
            self.edit(&node, |book| book.guests = book.guests.saturating_sub(host));
        }
        if let Some((node, host)) = stay {
            self.edit(&node, |book| book.guests = book.guests.saturating_add(host));
            self.guests.insert(pod.clone(), (node, host));
        }
    }

    pub(crate) fn guests(&self) -> impl Iterator<Item = &PodUid> {
        self.guests.keys()
    }

    /// Tells the policy of a pod, whether it is placed or not.
    pub fn note(&mut self, arrival: Arrival, request: &Request) {
        self.outlook.note(arrival, request);
    }

    /// Brings the policy up to date, if that is due. Until the first call it is best fit.
    pub fn learn(&mut self) {
        self.outlook.learn(&self.nodes);
    }

    pub(crate) fn outlook(&self) -> &Outlook {
        &self.outlook
    }

    /// Returns whether anything changed. A quota that is gone has no caps.
    pub fn set_quota(&mut self, namespace: &str, name: &str, quota: Quota) -> bool {
        self.edit_account(namespace, |account| {
            let before = account.quotas.remove(name);
            let after = Some(quota).filter(|quota| !quota.caps.is_empty());
            let changed = before != after;
            account.quotas.extend(after.map(|quota| (name.to_owned(), quota)));
            changed
        })
    }

    /// By namespace and name.
    pub fn quotas(&self) -> impl Iterator<Item = (&str, &str)> {
        self.accounts.iter().flat_map(|(namespace, account)| {
            account.quotas.keys().map(move |name| (namespace.as_str(), name.as_str()))
        })
    }

    /// Whether the namespace holds cards, or has a quota on them.
    pub(crate) fn has_account(&self, namespace: &str) -> bool {
        self.accounts.contains_key(namespace)
    }

    pub fn allowances(&self, tenant: &Tenant) -> Vec<Allowance> {
        let account = self.accounts.get(&tenant.namespace);
        account.map(|account| account.allowances(&tenant.scopes)).unwrap_or_default()
    }

    /// A quota that is exceeded, and that `pod` counts towards.
    pub(crate) fn overdraft(&self, pod: &PodUid) -> Option<OverQuota> {
        let holding = self.node(self.node_of.get(pod)?)?.holdings.get(pod)?;
        let Holding::Cards(Booking { tenant, charge, .. }) = holding else { return None };
        self.allowances(tenant).into_iter().find_map(|it| it.overdraft(charge))
    }

    /// Replaces whatever `pod` held.
    pub fn hold(&mut self, pod: &PodUid, node: &str, holding: Holding) -> Option<Freed> {
        if self.node(node).and_then(|book| book.holdings.get(pod)) == Some(&holding) {
            return None;
        }
        let freed = self.release(pod);
        self.post(&holding, u128::saturating_add);
        self.node_of.insert(pod.clone(), ArcIntern::from_ref(node));
        self.edit(node, |book| book.holdings.insert(pod.clone(), holding));
        freed
    }

    pub fn release(&mut self, pod: &PodUid) -> Option<Freed> {
        let node = self.node_of.remove(pod)?;
        let holding = self.edit(&node, |book| book.holdings.remove(pod))?;
        Some(Freed { node: node.to_string(), quota: self.post(&holding, u128::saturating_sub) })
    }

    /// Returns the holder's namespace, if it has a quota.
    fn post(&mut self, holding: &Holding, operation: fn(u128, u128) -> u128) -> Option<String> {
        let Holding::Cards(Booking { tenant, charge, .. }) = holding else { return None };
        self.edit_account(&tenant.namespace, |account| {
            account.post(&tenant.scopes, charge, operation);
            (!account.quotas.is_empty()).then(|| tenant.namespace.clone())
        })
    }

    fn edit_account<T>(&mut self, namespace: &str, change: impl FnOnce(&mut Account) -> T) -> T {
        let account = self.accounts.entry(namespace.to_owned()).or_default();
        let result = change(account);
        if account.is_blank() {
            self.accounts.remove(namespace);
        }
        result
    }

    fn edit<T>(&mut self, node: &str, change: impl FnOnce(&mut NodeBook) -> T) -> T {
        let book = self.nodes.entry(node.to_owned()).or_default();
        let class = book.class();
        let result = change(book);
        book.recount_without(|_| false);
        self.outlook.reclassify(node, class, book);
        if book.is_blank() {
            self.nodes.remove(node);
        }
        result
    }
}
