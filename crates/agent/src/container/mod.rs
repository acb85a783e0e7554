//! A container's files on the host: its CDI spec, its limits and the limiter.

pub mod claim_records;
pub mod ffi;
pub mod files;
pub mod limiter;
pub mod running;
mod selinux;
pub mod spec;
pub mod token;
pub mod usage;

pub use token::Token;
