//! The compute units of each queue. ROCm sets them from `HSA_CU_MASK`, which a program can lose.

use alloc::vec::Vec;

use super::capped::limit;
use super::state::Gpu;
use crate::ffi::kfd::{Kfd, Mask, Outcome, Queue};
use crate::ffi::types::Ptr;
use crate::process::Process;

/// The others are queues of copies.
const COMPUTE_KINDS: [u32; 2] = [0, 2];
/// As many as the driver reads.
const WORDS: u32 = 32;

/// From runs such as `0-37,76-113`.
fn mask(units: &str) -> Vec<u32> {
    let run = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    let runs: Vec<_> = units.split(',').filter_map(run).collect();
    let has = |word: u32, bit: u32| runs.iter().any(|it| it.contains(&(word << 5 | bit)));
    let word = |word| (0..32).fold(0, |all, bit| all | u32::from(has(word, bit)).wrapping_shl(bit));
    (0..WORDS).map(word).collect()
}

fn allowed(process: &Process, gpu: Gpu) -> Option<Vec<u32>> {
    limit(process, gpu)?.0.compute_units.as_deref().map(mask)
}

pub fn create_queue(
    process: &Process,
    kfd: Kfd,
    queue: Ptr<Queue>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    call()?;
    let Some(Queue { gpu, id, .. }) = queue.get().filter(|it| COMPUTE_KINDS.contains(&it.kind))
    else {
        return Ok(());
    };
    process.amd.queues.lock().insert(id, gpu);
    allowed(process, gpu).map_or(Ok(()), |allowed| kfd.set_mask(id, &allowed))
}

/// A program may narrow its units. If it names none of its own, it gets them all.
pub fn set_mask(
    process: &Process,
    kfd: Kfd,
    wanted: Ptr<Mask>,
    call: impl Fn() -> Outcome,
) -> Outcome {
    let of_queue =
        |it: Mask| Some((it, allowed(process, *process.amd.queues.lock().get(&it.queue)?)?));
    let Some((wanted, allowed)) = wanted.get().and_then(of_queue) else { return call() };
    let both: Vec<_> =
        allowed.iter().enumerate().map(|(at, word)| word & wanted.word(at)).collect();
    kfd.set_mask(wanted.queue, if both.iter().any(|word| *word != 0) { &both } else { &allowed })
}

#[cfg(test)]
mod tests {
    use crate::amd::units::mask;
    #[test]
    fn runs_of_units_become_bits() {
        assert_eq!(mask("0-1,4,30-33")[..3], [0xc000_0013, 3, 0]);
    }
}
