//! The search for a pod's cards on one node.

pub mod cards;
pub mod cost;
pub mod fit;
pub mod instances;
pub mod linked;
mod places;
