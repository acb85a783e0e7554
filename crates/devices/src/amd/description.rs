//! What AMD's driver says of the machine, which its labels are made from.

use aliquot_model::{Mib, Profile};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub driver_version: Option<String>,
    pub driver_source_version: Option<String>,
    /// In order of PCI address.
    pub cards: Vec<Card>,
    /// What runs kernels: whole cards, and the partitions of the others.
    pub units: Vec<Unit>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub device_id: Option<String>,
    pub product: Option<String>,
    pub profile: Option<Profile>,
    pub has_compute_partitioning: bool,
    pub has_memory_partitioning: bool,
    pub family: Option<u32>,
    pub firmware: Vec<Firmware>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firmware {
    pub block: &'static str,
    pub version: u32,
    pub feature: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub memory: Option<Mib>,
    pub simds: u64,
    pub simds_per_cu: u64,
}
