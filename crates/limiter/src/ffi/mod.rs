//! The boundary with the program, the loader, the C library and the driver.
#![allow(unsafe_code, non_snake_case)]

mod dlsym;
pub mod driver;
pub mod elf;
mod hooks;
pub mod kfd;
mod kfd_hooks;
mod libc;
mod namesakes;
pub mod os;
pub mod runtime;
mod symbol;
pub mod sync;
mod system;
pub mod types;
