//! NVIDIA cards, through the driver's own `libnvidia-ml.so.1`.

pub mod backend;
mod capabilities;
pub mod chroot;
pub mod description;
pub mod driver;
pub mod driver_files;
mod facts;
mod ffi;
mod mig;
mod scan;
mod usage;
mod vgpu;

pub use facts::Reading;
