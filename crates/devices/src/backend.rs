//! What the agent needs of a vendor. A new vendor is a folder with one of these.

use std::collections::BTreeSet;
use std::path::Path;

use aliquot_model::config::settings::ComputePartition;
use aliquot_model::{Device, DeviceId, Inventory, Place, Problem, Settings, Vendor};

use crate::cdi::Edits;
use crate::host::HostRoot;
use crate::scan::Scan;
use crate::{amd, nvidia};

pub struct Conditions<'a> {
    pub settings: &'a Settings,
    /// The label by which NVIDIA's GPU Operator asks the driver's clients to let go of it.
    pub pause: Option<&'a str>,
    /// The devices that the last discovery did not find.
    pub were_missing: &'a BTreeSet<DeviceId>,
    /// The cards that have instances of Aliquot's, whatever the settings now say.
    pub cut_cards: &'a BTreeSet<DeviceId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigChange {
    Mode(bool),
    /// Makes the GPU instance.
    Cut(Place),
    /// Gives it the compute instance without which no program can use it.
    Complete(Place),
    /// It can fail with only the compute instance gone.
    Destroy(Place),
}

impl MigChange {
    /// Whether it is a step toward a new instance.
    pub fn adds(self) -> bool {
        matches!(self, Self::Mode(true) | Self::Cut(_) | Self::Complete(_))
    }
}

/// A change to how a card is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Mig(MigChange),
    Partitions(ComputePartition),
}

/// What a vendor's labels are made from.
pub enum Facts {
    Nvidia(nvidia::description::Facts),
    Amd(amd::description::Facts),
}

pub struct Discovery {
    /// The devices as the settings offer them, with their health and their use.
    pub scan: Scan,
    /// What every container needs of the driver, beside the device nodes.
    pub driver_files: Result<Edits, Problem>,
    pub facts: Facts,
}

pub trait Backend: Send {
    fn vendor(&self) -> Vendor;

    /// Takes up what an earlier agent published. Until then it stores nothing on the host.
    fn recall(&mut self, _published: &Inventory) {}

    /// Fails if the driver is missing or silent.
    fn discover(&mut self, host: &HostRoot, conditions: &Conditions) -> Result<Discovery, Problem>;

    /// Has the kernel hold a cgroup, which is given by its directory, to `bytes` of a device.
    fn cap(&self, cgroup: &Path, device: &Device, bytes: u64) -> anyhow::Result<()>;

    /// The next discovery shows what has come of it.
    fn change(&mut self, host: &HostRoot, card: &Device, change: Change) -> Result<(), Problem>;
}
