//! Turns a machine's GPUs into inventory entries. Each vendor is one [`Backend`].

pub mod amd;
mod backend;
pub mod cdi;
pub mod files;
mod host;
mod links;
pub mod nvidia;
pub mod scan;

use std::path::PathBuf;

pub use backend::{Backend, Change, Conditions, Discovery, Facts, MigChange};
pub use host::HostRoot;

/// One for each vendor. `nvidia_driver_root` is for a driver that is in no usual place.
pub fn backends(host: &HostRoot, nvidia_driver_root: Option<PathBuf>) -> Vec<Box<dyn Backend>> {
    vec![
        Box::new(nvidia::backend::Nvidia::new(host, nvidia_driver_root)),
        Box::new(amd::backend::Amd::default()),
    ]
}
