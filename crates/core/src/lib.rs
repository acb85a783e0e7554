//! Every rule of Aliquot: units, records, request dialects, the books and placement.
//!
//! Nothing here reads a clock, a file or the API server, so the scheduler, the agent and
//! `aliquot plan` reach the same verdict from the same facts.

pub mod assignment;
pub mod books;
pub mod dialect;
pub mod inventory;
pub mod ledger;
pub mod load;
pub mod placement;
pub mod quantity;
pub mod record;
pub mod request;
pub mod units;

#[cfg(test)]
mod fixtures;
