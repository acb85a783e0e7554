//! The cap on an AMD card's memory, and what a program is told of its size.

use alloc::format;
use alloc::string::String;

use super::capped::Capped;
use super::managed;
use crate::ffi::kfd::{Allocation, Available, Outcome};
use crate::ffi::types::Ptr;
use crate::process::{self, Process};

const VRAM: u32 = 1;
const PAGE: u64 = 4096;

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
