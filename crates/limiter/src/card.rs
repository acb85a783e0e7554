//! One of the process's cards.

use alloc::string::String;

use aliquot_usage::usage;

use crate::compute::Gate;
use crate::ffi::sync::Lazy;
use crate::ffi::types::{Device, Handle};
use crate::live::Live;

/// An NVIDIA card that has a limit.
pub struct Card {
    pub device: Device,
    pub id: String,
    pub live: &'static Live,
    pub row: &'static usage::Card,
    pub gate: Gate,
    /// NVML's handle, from the first context on.
    pub nvml: Lazy<Option<Handle>>,
}
