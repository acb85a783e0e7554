//! The resource names that users already write, and what a container means by them.
//!
//! A dialect is a row of data. Each keeps its own units and precedence, and all become an
//! [`Ask`](aliquot_model::Ask).

mod read;
pub mod set;
mod table;
#[cfg(test)]
mod tests;

pub use read::{Cause, Circumstances, Reading, Refusal};
pub use table::Peer;
