//! The calls by which other schedulers ask for room.

mod demand;
pub mod http;
pub mod kube_scheduler;
pub mod volcano;
