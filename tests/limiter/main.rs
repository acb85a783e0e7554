//! The limiter as it is released, preloaded into real processes. The driver is the stand-in.
#![cfg(test)]

mod compute;
mod harmless;
mod memory;
mod processes;
mod routes;
mod run;
#[expect(dead_code, reason = "the rest is for the benchmark")]
mod workers;
