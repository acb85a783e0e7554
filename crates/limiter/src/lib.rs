//! The library that is preloaded into programs that have part of a GPU. First it does no
//! harm, and then it holds the cap.
//!
//! `ffi` is the whole boundary, and the rest is safe code. `carrier/build.rs` builds it with
//! `--cfg preloaded`; without that it exports nothing, and can be linted and tested like any crate.
#![cfg_attr(not(test), no_std)]
// A panic here would end somebody else's program.
#![cfg_attr(not(test), deny(clippy::arithmetic_side_effects, clippy::indexing_slicing))]
#![cfg_attr(not(preloaded), allow(dead_code))]

extern crate alloc;

mod amd;
mod card;
mod compute;
mod ffi;
mod live;
mod memory;
mod process;
mod time;
