//! The arithmetic of the compute share. It reads no clock and calls no driver, so the tests run it
//! in simulated time. Times are nanoseconds, and parts of a card are thousandths.

pub mod account;
mod bill;
mod division;
pub mod queue;
#[cfg(test)]
mod simulation;
mod turns;

/// `value` × `above` / `below`, and 0 if `below` is.
fn scaled(value: u64, above: u64, below: u64) -> u64 {
    let exact = u128::from(value).saturating_mul(above.into()).checked_div(below.into());
    u64::try_from(exact.unwrap_or(0)).unwrap_or(u64::MAX)
}
