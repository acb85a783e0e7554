//! Cuts and destroys MIG instances, and sets AMD's partition modes, as `reconcile` demands.
//!
//! It runs within a discovery, so that what the driver lists and the record of what is ours are
//! always of the same moment. `steps` decides, `cutter` acts, and `outcome` tells the rest of the agent.

pub mod cutter;
pub mod demand;
pub mod outcome;
pub mod partitions;
mod steps;
#[cfg(test)]
mod tests;
