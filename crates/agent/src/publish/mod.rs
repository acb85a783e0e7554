//! What the agent writes to the API server, and what it serves.

pub mod events;
pub mod http;
pub mod meter;
pub mod metrics;
pub mod node;
pub mod slices;
pub mod withdraw;
