//! What a node has: its devices, their links and their faults.

pub mod compute_units;
pub mod cuts;
pub mod faults;
pub mod foreign;
pub mod identity;
pub mod inventory;
pub mod links;
pub mod mig;
pub mod mig_products;
pub mod part;
pub mod profile;
pub mod siblings;
pub mod topology;
pub mod vendor;
