//! What NVIDIA's driver says of the machine, which the inventory and the labels are made from.

use aliquot_model::hardware::faults::InstanceIds;
use aliquot_model::{DeviceId, Index, Mib, Minor, Profile};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub driver_version: Option<String>,
    /// As 12040 for 12.4.
    pub cuda_version: Option<i32>,
    pub machine: Option<String>,
    pub vgpu: Vgpu,
    pub cards: Vec<Card>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Vgpu {
    /// PCI configuration space takes privilege to read.
    #[default]
    Unknown,
    Absent,
    /// With the host's driver version and branch, if it states them.
    Present(Option<(String, String)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub id: DeviceId,
    pub index: Index,
    pub minor: Minor,
    pub pci: Option<String>,
    pub pci_class: Option<u32>,
    pub name: String,
    /// 0 if the driver reports none.
    pub memory: Mib,
    pub compute_capability: Option<(i32, i32)>,
    /// The fabric's cluster UUID and clique, once the card has joined one.
    pub clique: Option<String>,
    pub mig_capable: bool,
    /// `None` with MIG off.
    pub instances: Option<Vec<Instance>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: DeviceId,
    pub ids: InstanceIds,
    pub profile: Profile,
    pub memory: Mib,
    /// In the order of the last eight of [`SLICE_SUFFIXES`].
    pub attributes: [u32; 8],
}
