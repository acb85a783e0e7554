//! The calls by which other schedulers ask for room.

pub mod http;
pub mod kube_scheduler;
pub mod volcano;
