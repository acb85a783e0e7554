//! A share of an AMD card. All of ROCm goes through a few requests to the driver, so they are
//! where its memory is capped and its compute units are set.

pub mod managed;
pub mod memory;
pub mod units;

use alloc::collections::BTreeMap;

use aliquot_usage::{CardLimit, usage};

use crate::ffi::sync::Mutex;
use crate::process::Process;

/// The driver's id for a card.
type Gpu = u32;

#[derive(Default)]
pub struct Amd {
    /// The bytes that this process holds of each card. It is locked last.
    held: Mutex<BTreeMap<Gpu, u64>>,
    /// By handle.
    allocations: Mutex<BTreeMap<u64, (Gpu, u64)>>,
    managed: Mutex<managed::Managed>,
    /// The card of each compute queue.
    queues: Mutex<BTreeMap<u32, Gpu>>,
}

fn limit(process: &Process, gpu: Gpu) -> Option<(&CardLimit, &'static usage::Card)> {
    process.limit(gpu.into(), |it| it.kfd_id == Some(gpu))
}
