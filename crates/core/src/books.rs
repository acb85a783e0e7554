//! Who holds what on every node.
//!
//! The books record facts and refuse none: a card that shrank, or a pod on a node not yet seen,
//! is booked all the same. Placement then finds no room there.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::inventory::{Device, Inventory};
use crate::load::{Footprint, Load};
use crate::record::RecordError;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodUid(pub String);

impl fmt::Display for PodUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a pod holds of its node's cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holding {
    Cards(Footprint),
    /// It may be using any of them, so none counts as free.
    Unknown {
        pod: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub device: Device,
    pub load: Load,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeBook {
    cards: Vec<Card>,
    unreadable: Option<RecordError>,
    holdings: BTreeMap<PodUid, Holding>,
    unaccounted: Option<String>,
    likeness: u64,
}

impl NodeBook {
    pub fn cards(&self) -> &[Card] {
        &self.cards
    }

    /// Why the node's inventory could not be read.
    pub fn unreadable(&self) -> Option<&RecordError> {
        self.unreadable.as_ref()
    }

    /// A pod whose cards are not known.
    pub fn unaccounted(&self) -> Option<&str> {
        self.unaccounted.as_deref()
    }

    /// Equal for nodes that give every request the same verdict, so one can answer for all.
    pub(crate) fn likeness(&self) -> u64 {
        self.likeness
    }

    // Summing afresh keeps the loads free of drift, and a node has few pods.
    fn recount(&mut self) {
        self.unaccounted = None;
        self.cards.iter_mut().for_each(|card| card.load = Load::default());
        for holding in self.holdings.values() {
            match holding {
                Holding::Unknown { pod } => self.unaccounted = Some(pod.clone()),
                Holding::Cards(footprint) => self.cards.iter_mut().for_each(|card| {
                    card.load = card.load.plus(footprint.on(&card.device.id));
                }),
            }
        }
        let mut hasher = DefaultHasher::new();
        (&self.unaccounted, self.unreadable.as_ref().map(ToString::to_string)).hash(&mut hasher);
        for Card { device, load } in &self.cards {
            (
                device.vendor,
                device.offered_profile(),
                device.memory,
                device.slots,
                device.mode,
                &device.health,
                load,
            )
                .hash(&mut hasher);
        }
        self.likeness = hasher.finish();
    }

    fn is_blank(&self) -> bool {
        self.cards.is_empty() && self.unreadable.is_none() && self.holdings.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Books {
    nodes: BTreeMap<String, NodeBook>,
    node_of: HashMap<PodUid, String>,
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
        let devices = inventory.unwrap_or_default().devices;
        self.edit(node, |book| {
            let same = book.cards.iter().map(|card| &card.device).eq(&devices);
            let changed = !same || book.unreadable != unreadable;
            let unloaded = |device| Card { device, load: Load::default() };
            book.cards = devices.into_iter().map(unloaded).collect();
            book.unreadable = unreadable;
            changed
        })
    }

    /// Replaces whatever `pod` held. Returns the node on which that may have made room.
    pub fn hold(&mut self, pod: &PodUid, node: &str, holding: Holding) -> Option<String> {
        if self.node(node).and_then(|book| book.holdings.get(pod)) == Some(&holding) {
            return None;
        }
        let freed = self.release(pod);
        self.node_of.insert(pod.clone(), node.to_owned());
        self.edit(node, |book| book.holdings.insert(pod.clone(), holding));
        freed
    }

    /// Returns the node on which `pod` held something.
    pub fn release(&mut self, pod: &PodUid) -> Option<String> {
        let node = self.node_of.remove(pod)?;
        self.edit(&node, |book| book.holdings.remove(pod));
        Some(node)
    }

    fn edit<T>(&mut self, node: &str, change: impl FnOnce(&mut NodeBook) -> T) -> T {
        let book = self.nodes.entry(node.to_owned()).or_default();
        let result = change(book);
        book.recount();
        if book.is_blank() {
            self.nodes.remove(node);
        }
        result
    }
}
