//! An AMD card whose memory is capped.

use aliquot_usage::{CardLimit, usage};

use super::state::Gpu;
use crate::ffi::kfd::Outcome;
use crate::ffi::os::Errno;
use crate::live::Live;
use crate::process::Process;

pub fn limit(
    process: &Process,
    gpu: Gpu,
) -> Option<(&CardLimit, &'static Live, &'static usage::Card)> {
    process.limit(gpu.into(), |it| it.kfd_id == Some(gpu))
}

/// A card whose memory is capped.
#[derive(Clone, Copy)]
pub struct Capped<'a> {
    pub process: &'a Process,
    pub gpu: Gpu,
    pub id: &'a str,
    pub row: &'static usage::Card,
    pub cap: u64,
}

impl<'a> Capped<'a> {
    pub fn of(process: &'a Process, gpu: Gpu) -> Option<Self> {
        process.reread_limits();
        let (limit, live, row) = limit(process, gpu)?;
        Some(Self { process, gpu, id: &limit.id, row, cap: live.share()? })
    }

    pub fn lacks(self, bytes: u64) -> bool {
        self.row.used().saturating_add(bytes) > self.cap
    }

    pub fn take(self, bytes: u64) -> Outcome {
        let attempt = || {
            let mut held = self.process.amd.held.lock();
            let held = held.entry(self.gpu).or_default();
            let fits = self.row.raise(self.process.slot, *held, bytes, self.cap);
            *held = held.saturating_add(if fits { bytes } else { 0 });
            fits
        };
        if bytes == 0 || attempt() || self.process.try_again(self.row, attempt) {
            return Ok(());
        }
        self.process.explain_refusal(self.id, bytes, self.row, self.cap);
        Err(Errno::NO_MEMORY)
    }

    pub fn give_back(self, bytes: u64) {
        let mut held = self.process.amd.held.lock();
        let held = held.entry(self.gpu).or_default();
        *held = held.saturating_sub(bytes);
        self.row.set(self.process.slot, *held);
    }
}
