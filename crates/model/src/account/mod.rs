//! Who holds what on a node.

pub mod allocation;
pub mod assignment;
pub mod card;
pub mod claim;
pub mod holder;
pub mod node;
