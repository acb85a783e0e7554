//! Looks at the host: its cards through each vendor's back end, and its container runtime.

pub mod discoverer;
mod foreign;
pub mod hardware;
pub mod host_checks;
mod idle;
pub mod runtime;
mod usage;
