//! What an agent says of its node, beside the inventory.

pub mod blocked;
pub mod finding;
pub mod live_usage;
pub mod node_report;
