//! What each team has booked and used, from the agents' metrics in the user's Prometheus.

mod gaps;
mod prometheus;
pub mod recommend;
pub mod report;

pub use gaps::Gap;
pub use prometheus::{Period, Prometheus};
