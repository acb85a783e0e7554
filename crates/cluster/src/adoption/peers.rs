//! The records that HAMi, Volcano vGPU and tkestack leave on their pods.

use std::collections::BTreeMap;

use aliquot_model::request::selection::items;
use aliquot_model::{Compute, Device, DeviceId, Index, Mib, Minor, Role, Vendor};

use crate::dialect::Peer;
use crate::dialect::set::Dialects;

pub type Annotations = BTreeMap<String, String>;

/// The records that give amounts as well as cards.
const RECORDS: [(&str, Peer, Vendor); 3] = [
    ("hami.io/vgpu-devices-allocated", Peer::Hami, Vendor::Nvidia),
    ("hami.io/amd-devices-allocated", Peer::Hami, Vendor::Amd),
    ("volcano.sh/vgpu-ids-new", Peer::Volcano, Vendor::Nvidia),
];

/// Volcano's older record: one list for the whole pod.
const POD_INDEXES: &str = "volcano.sh/gpu-index";

/// It ends in the container's position.
pub const CONTAINER_MINORS: &str = "tencent.com/predicate-gpu-idx-";

/// The annotations that say what a pod holds, but for [`CONTAINER_MINORS`].
pub fn record_keys() -> impl Iterator<Item = &'static str> {
    RECORDS.into_iter().map(|(key, ..)| key).chain([POD_INDEXES])
}

pub(super) fn read(
    dialects: &Dialects,
    gpu_containers: &[GpuContainer],
    annotations: &Annotations,
) -> BTreeMap<String, Vec<Recorded>> {
    let speaking = |peer, vendor| {
        gpu_containers.iter().filter_map(move |gpu_container| {
            let unit =
                gpu_container.resources.iter().find_map(|it| dialects.unit_in(peer, vendor, it))?;
            Some((gpu_container, unit))
        })
    };
    let mut record = BTreeMap::new();
    for (key, peer, vendor) in RECORDS {
        let Some(text) = annotations.get(key) else { continue };
        // Empty entries come and go between versions, and so do the init containers'.
        let entries: Vec<_> = text.split(';').filter(|it| cards_in(it).next().is_some()).collect();
        let mut owners: Vec<_> = speaking(peer, vendor).collect();
        if owners.len() != entries.len() {
            owners.retain(|(gpu_container, _)| gpu_container.role == Role::App);
        }
        let is_aligned = owners.len() == entries.len();
        for (at, (gpu_container, unit)) in owners.into_iter().enumerate() {
            // HAMi writes MiB, whatever its factor.
            let unit = if peer == Peer::Hami { 1 } else { unit };
            let cards = |entry: &&str| cards_in(entry).map(|it| card(it, vendor, unit)).collect();
            let cards = entries.get(at).filter(|_| is_aligned).and_then(cards);
            record.insert(gpu_container.name.clone(), cards.unwrap_or_default());
        }
    }
    if let Some(text) = annotations.get(POD_INDEXES) {
        for (gpu_container, _) in speaking(Peer::Volcano, Vendor::Nvidia) {
            let cards = || numbered(text, |number| CardName::Index(Index(number)));
            record.entry(gpu_container.name.clone()).or_insert_with(cards);
        }
    }
    for (gpu_container, _) in speaking(Peer::Tkestack, Vendor::Nvidia) {
        let text = annotations.get(&format!("{CONTAINER_MINORS}{}", gpu_container.position));
        if let Some(text) = text.filter(|_| gpu_container.role == Role::App) {
            let cards = numbered(text, |number| CardName::Minor(Minor(number)));
            record.insert(gpu_container.name.clone(), cards);
        }
    }
    record
}

/// An id may hold colons, as a PCI address does, so a card ends at the first after its last field.
fn cards_in(entry: &str) -> impl Iterator<Item = &str> {
    let mut commas = 0;
    let is_end = move |character| {
        commas += usize::from(character == ',');
        let is_end = character == ':' && commas >= 3;
        commas *= usize::from(!is_end);
        is_end
    };
    entry.split(is_end).map(str::trim).filter(|card| !card.is_empty() && !card.starts_with(','))
}

/// `GPU-a,NVIDIA,3000,30`. A MIG instance is written as its card and a `[slot]`.
fn card(text: &str, vendor: Vendor, unit: u32) -> Option<Recorded> {
    let [id, _, memory, compute] = text.split(',').collect::<Vec<_>>()[..] else { return None };
    let id = id.split_once('[').map_or(id, |(card, _)| card);
    let memory = Mib(memory.parse::<u64>().ok()?.saturating_mul(unit.into()));
    let compute = Compute(compute.parse::<u32>().ok()?.min(100) * 10);
    Some(Recorded {
        card: CardName::Id(DeviceId(id.to_owned())),
        memory: Some(memory).filter(|it| !it.is_zero()),
        // AMD's is a count of compute units.
        compute: (vendor == Vendor::Nvidia).then_some(compute),
    })
}

fn numbered(text: &str, name: fn(u32) -> CardName) -> Vec<Recorded> {
    let card =
        |item: &str| Some(Recorded { card: name(item.parse().ok()?), memory: None, compute: None });
    items(text).map(card).collect::<Option<_>>().unwrap_or_default()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CardName {
    Id(DeviceId),
    Index(Index),
    Minor(Minor),
}

impl CardName {
    /// A card that is cut stands for all its instances, as the name does not say which is meant.
    pub fn names(&self, device: &Device) -> bool {
        let is_nvidia = device.vendor == Vendor::Nvidia;
        !device.stands_for_instances()
            && match self {
                Self::Id(id) => device.answers_to(id),
                Self::Index(index) => is_nvidia && device.index == *index,
                Self::Minor(minor) => is_nvidia && device.minor == *minor,
            }
    }
}

/// One card in a peer's record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recorded {
    pub card: CardName,
    pub memory: Option<Mib>,
    pub compute: Option<Compute>,
}

/// A container whose limits name a GPU resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuContainer {
    pub name: String,
    pub role: Role,
    /// Its place in its list of containers.
    pub position: usize,
    /// Those that it asks more than 0 of.
    pub resources: Vec<String>,
    pub has_run: bool,
}
