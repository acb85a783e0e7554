//! The boundary with the program, the loader, the C library and the driver.
#![allow(unsafe_code, non_snake_case)]

mod dlsym;
pub mod driver;
mod hooks;
mod libc;
pub mod os;
mod runtime;
mod symbol;
pub mod sync;
pub mod types;
