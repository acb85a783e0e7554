//! Every rule of Aliquot: units, records, labels, request dialects, the books and placement.
//!
//! Nothing here reads a clock, a file or the API server, so the scheduler, the agent and
//! `aliquot plan` reach the same verdict from the same facts.

pub mod adoption;
pub mod assignment;
pub mod books;
pub mod compute_units;
pub mod dialect;
pub mod dra;
pub mod faults;
pub mod finding;
pub mod foreign;
pub mod headroom;
pub mod inventory;
pub mod labels;
pub mod ledger;
pub mod links;
pub mod load;
pub mod placement;
pub mod preemption;
pub mod profile;
pub mod quantity;
pub mod quota;
pub mod record;
pub mod report;
pub mod request;
pub mod requirement;
pub mod selection;
pub mod settings;
pub mod status;
mod topology;
pub mod units;
pub mod wishes;

#[cfg(test)]
mod fixtures;
