//! What the node's pods need of its cards. The default asks for nothing.

use std::collections::BTreeSet;

use aliquot_model::hardware::cuts::Cut;
use aliquot_model::{DeviceId, Uid};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// The instances of the pods that have been let in.
    pub wanted: Vec<Cut>,
    /// Instances that pods' containers have, and that the record lacks, as it was lost.
    pub unrecorded: Vec<(Uid, DeviceId)>,
    /// The pods that had instances, and have no container left.
    pub ended: BTreeSet<Uid>,
    /// The cards that someone needs with MIG off.
    pub uncut: BTreeSet<DeviceId>,
    /// The devices that the Node has shown as draining for a while, and that nobody holds.
    pub drained: BTreeSet<DeviceId>,
}
