//! The limiter as it is released, preloaded into real processes. The drivers are stand-ins.
#![cfg(test)]

mod accidents;
mod amd;
mod compute;
mod elastic;
mod harmless;
mod memory;
mod processes;
mod routes;
mod run;
mod workers;
