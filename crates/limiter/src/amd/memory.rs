//! The cap on an AMD card's memory, and what a program is told of its size.

use alloc::format;
use alloc::string::String;

use aliquot_usage::usage;

use super::{Gpu, limit, managed};
use crate::ffi::kfd::{Allocation, Available, Outcome};
use crate::ffi::os::Errno;
use crate::ffi::types::Ptr;
use crate::process::{self, Process};

const VRAM: u32 = 1;
const PAGE: u64 = 4096;

/// A card whose memory is capped.
#[derive(Clone, Copy)]
pub struct Capped<'a> {
    process: &'a Process,
    gpu: Gpu,
    id: &'a str,
    row: &'static usage::Card,
    cap: u64,
}

impl<'a> Capped<'a> {
    pub fn of(process: &'a Process, gpu: Gpu) -> Option<Self> {
        let (limit, row) = limit(process, gpu)?;
        Some(Self { process, gpu, id: &limit.id, row, cap: process::cap(limit)? })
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

pub fn allocate(
    process: &Process,
    request: Ptr<Allocation>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let wanted = request.get().filter(|it| it.flags & VRAM != 0);
    let Some((capped, bytes)) =
        wanted.and_then(|it| Some((Capped::of(process, it.gpu)?, it.bytes)))
    else {
        return call();
    };
    let bytes = bytes.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
    if capped.lacks(bytes) {
        managed::sweep(process);
    }
    capped.take(bytes)?;
    call().inspect_err(|_| capped.give_back(bytes))?;
    request.get().map(|it| process.amd.allocations.lock().insert(it.handle, (capped.gpu, bytes)));
    Ok(())
}

pub fn free(process: &Process, handle: Ptr<u64>, call: impl Fn() -> Outcome) -> Outcome {
    // It is taken out first, as the driver may give the handle to another thread at once.
    let known = handle.get().and_then(|it| process.amd.allocations.lock().remove_entry(&it));
    let outcome = call();
    match known {
        Some((handle, entry)) if outcome.is_err() => {
            _ = process.amd.allocations.lock().insert(handle, entry)
        }
        Some((_, (gpu, bytes))) => _ = Capped::of(process, gpu).map(|it| it.give_back(bytes)),
        None => {}
    }
    outcome
}

pub fn available(
    process: &Process,
    request: Ptr<Available>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    call()?;
    if let Some(mut answer) = request.get()
        && let Some(capped) = Capped::of(process, answer.gpu)
    {
        process.reap(capped.row);
        managed::sweep(process);
        answer.bytes = answer.bytes.min(capped.cap.saturating_sub(capped.row.used()));
        request.set(answer);
    }
    Ok(())
}

/// The file at `path` with the cap for the size, if it describes a capped card's memory. Every
/// `fopen` of every program comes here, so any other path must cost nothing.
pub fn bank_as_share(path: &str, read: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (node, _) = path.strip_suffix("/properties")?.split_once("/mem_banks/")?;
    let gpu = read(&format!("{node}/gpu_id"))?.trim().parse().ok().filter(|it| *it != 0)?;
    let cap = Capped::of(process::current()?, gpu)?.cap;
    let as_share = |line: &str| match line.strip_prefix("size_in_bytes ").map(str::parse::<u64>) {
        Some(Ok(size)) => format!("size_in_bytes {}\n", size.min(cap)),
        _ => format!("{line}\n"),
    };
    Some(read(path)?.lines().map(as_share).collect())
}
