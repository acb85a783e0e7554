//! Managed memory, which is the host's until the driver moves it. A range is charged in full from
//! when a card may take it. A program frees it by `munmap`, which the driver sees and the limiter
//! does not, so the driver is asked now and then which ranges are left.

use alloc::vec::Vec;

use super::capped::Capped;
use super::state::{Gpu, Managed};
use crate::ffi::kfd::{Attribute, Kfd, Outcome, Svm};
use crate::ffi::os::{self, Errno};
use crate::ffi::types::Ptr;
use crate::process::Process;
use crate::time::MILLISECOND;

const SET: u32 = 0;

const PREFETCH_LOCATION: u32 = 1;
const ACCESS: u32 = 2;
const NO_ACCESS: u32 = 4;
const SET_FLAGS: u32 = 5;
/// The mark of a queue's save area, which stays on the host.
const ALWAYS_MAPPED: u32 = 0x40;

const SWEPT_EVERY: u64 = 250 * MILLISECOND;

impl Managed {
    /// The parts of a range that are not yet charged.
    fn gaps(&self, gpu: Gpu, (start, end): (u64, u64)) -> Vec<(u64, u64)> {
        let before = self.ranges.range((gpu, 0)..(gpu, start)).next_back();
        let (mut gaps, mut at) = (Vec::new(), start);
        for (&(_, from), &to) in
            before.into_iter().chain(self.ranges.range((gpu, start)..(gpu, end)))
        {
            gaps.push((at, from));
            at = at.max(to);
        }
        gaps.into_iter().chain([(at, end)]).filter(|(from, to)| from < to).collect()
    }

    fn is_gone(kfd: Kfd, gpu: Gpu, (start, end): (u64, u64)) -> bool {
        match kfd.get_attributes(
            start,
            end.saturating_sub(start),
            [[ACCESS, gpu], [PREFETCH_LOCATION, 0]],
        ) {
            Ok([[access, _], [_, location]]) => access == NO_ACCESS && location != gpu,
            Err(error) => error == Errno::BAD_ADDRESS,
        }
    }

    fn sweep(&mut self, process: &Process) {
        let Some(kfd) = self.kfd else { return };
        self.ranges.retain(|&(gpu, start), end| {
            let is_gone = Self::is_gone(kfd, gpu, (start, *end));
            if let Some(capped) = Capped::of(process, gpu).filter(|_| is_gone) {
                capped.give_back(end.saturating_sub(start));
            }
            !is_gone
        });
    }
}

pub fn sweep(process: &Process) {
    process.amd.managed.lock().sweep(process);
}

pub fn set_attributes(
    process: &'static Process,
    kfd: Kfd,
    svm: Svm,
    attributes: &[Attribute],
    call: impl Fn() -> Outcome,
) -> Outcome {
    let stays =
        attributes.iter().any(|[kind, flags]| *kind == SET_FLAGS && flags & ALWAYS_MAPPED != 0);
    let takers = attributes.iter().filter(|[kind, gpu]| {
        svm.operation == SET
            && *gpu != 0
            && (*kind == PREFETCH_LOCATION || *kind == ACCESS && !stays)
    });
    let takers: Vec<_> =
        takers.filter_map(|[_, gpu]| Some((*gpu, Capped::of(process, *gpu)?))).collect();
    if takers.is_empty() {
        return call();
    }
    // It is held across the call, or a sweep would take the range for one that is gone.
    let mut managed = process.amd.managed.lock();
    if managed.kfd.replace(kfd).is_none() {
        // A sibling may be waiting for the room.
        os::spawn(move || {
            loop {
                os::sleep(SWEPT_EVERY);
                sweep(process);
            }
        });
    }
    let range = (svm.start, svm.start.saturating_add(svm.bytes));
    // A range that has just been freed may have had this address, and another size.
    let is_new_mapping =
        |gpu: Gpu| managed.gaps(gpu, range) != [range] && Managed::is_gone(kfd, gpu, range);
    if takers.iter().any(|(gpu, it)| it.lacks(svm.bytes) || is_new_mapping(*gpu)) {
        managed.sweep(process);
    }
    let mut charge = |(gpu, capped): (Gpu, Capped)| {
        managed.gaps(gpu, range).into_iter().try_for_each(|(start, end)| {
            capped.take(end.saturating_sub(start))?;
            managed.ranges.insert((gpu, start), end);
            Ok(())
        })
    };
    takers
        .into_iter()
        .try_for_each(&mut charge)
        .and_then(|()| call())
        .inspect_err(|_| managed.sweep(process))
}

/// With XNACK a card pulls in any page that it touches, and no request shows it.
pub fn keep_xnack_off(process: &Process, mode: Ptr<i32>, call: impl Fn() -> Outcome) -> Outcome {
    let is_capped = process
        .limits
        .cards
        .iter()
        .any(|it| it.memory_mib != aliquot_usage::ALL_MEMORY && it.is_for_amd());
    let Some(wanted) = mode.get().filter(|_| is_capped) else { return call() };
    mode.set(0);
    if call().is_err() {
        mode.set(wanted);
        return call();
    }
    if wanted > 0 {
        os::warn(format_args!(
            "HSA_XNACK=1 is refused, as no memory cap would hold; unset it, or ask for a whole card"
        ));
        return Err(Errno::NOT_PERMITTED);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_range_is_charged_twice() {
        let ranges = [((1, 0), 20), ((1, 30), 40), ((1, 90), 120), ((2, 40), 90)].into();
        let managed = Managed { ranges, kfd: None };
        assert_eq!(managed.gaps(1, (10, 100)), [(20, 30), (40, 90)]);
        assert_eq!([managed.gaps(1, (30, 40)), managed.gaps(3, (5, 6))], [vec![], vec![(5, 6)]]);
    }
}
