//! A share of an AMD card. All of ROCm goes through a few requests to the driver, so they are
//! where its memory is capped and its compute units are set.

pub mod capped;
pub mod managed;
pub mod memory;
pub mod state;
pub mod units;
