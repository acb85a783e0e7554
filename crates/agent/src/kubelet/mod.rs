//! The kubelet's side: the device plugin, the DRA plugin, its checkpoint, and the slots that it counts.

pub mod checkpoint;
pub mod device_plugin;
pub mod dra;
pub mod other_plugins;
pub mod pod_resources;
pub mod pre_start;
mod proto;
pub mod root;
pub mod slots;
pub mod sockets;
