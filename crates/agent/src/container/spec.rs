//! What one container or claim is given.

use aliquot_devices::cdi::{self, Edits};
use aliquot_usage::Limits;

#[derive(Debug, PartialEq, Eq)]
pub struct ContainerSpec {
    pub edits: Edits,
    pub limits: Limits,
    pub has_limiter: bool,
    /// Whether it would lose a cap beside another spec, and the agent is not asked at each start.
    pub must_be_alone: bool,
    /// The device nodes of each part of a claim, as a container may have only some.
    pub parts: Vec<Vec<cdi::Node>>,
}
