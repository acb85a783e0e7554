//! The moments at which a container that has used its share may go on.
//!
//! They go by the wall clock, so the ranks of one job go on together, also on other machines. They
//! are uneven, so that no program's own rhythm keeps step with them.

/// The mean time between two, 67 ms.
const PERIOD: u64 = 1 << 26;

fn turn(number: u64) -> u64 {
    let mixed = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let random = (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
    number.saturating_mul(PERIOD).saturating_add(random % (PERIOD / 2))
}

/// The time since the last turn, and until the next.
pub fn around(wall_clock: u64) -> (u64, u64) {
    let number = wall_clock / PERIOD;
    let last = if turn(number) <= wall_clock { number } else { number.saturating_sub(1) };
    (wall_clock.saturating_sub(turn(last)), turn(last.saturating_add(1)).saturating_sub(wall_clock))
}
