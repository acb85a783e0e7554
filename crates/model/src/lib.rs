//! Aliquot's nouns: units, devices, requests, the account of a node, and the stored records.
//!
//! Nothing here reads a clock, a file or the API server.

pub mod account;
pub mod config;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod hardware;
mod problem;
pub mod quantity;
mod record;
pub mod report;
pub mod request;
mod uid;
mod units;

pub use account::allocation::{Allocation, Load};
pub use account::assignment::{Amounts, Assignment, Grant, Share};
pub use account::card::Card;
pub use account::claim::{Claim, ClaimDevice};
pub use account::holder::{Holder, HolderKind};
pub use account::node::NodeAccount;
pub use config::Config;
pub use config::settings::Settings;
pub use hardware::identity::{DeviceId, Index, Minor};
pub use hardware::inventory::{Device, Health, Inventory, Mode};
pub use hardware::links::{Link, LinkKind};
pub use hardware::mig::{MigProfile, Place, Slicing};
pub use hardware::part::Part;
pub use hardware::profile::{MigStrategy, Profile};
pub use hardware::vendor::Vendor;
pub use problem::Problem;
pub use quantity::Quantity;
pub use record::{Record, RecordError};
pub use report::blocked::Blocked;
pub use report::finding::{Check, Finding, Severity};
pub use report::live_usage::{CardUse, Enforcer, LiveUsage, Use};
pub use report::node_report::{CheckpointCards, NodeReport, ResizeProgress};
pub use request::ask::{Ask, ContainerAsk, Memory, Request, Role};
pub use request::constraints::{Constraints, Instances};
pub use request::policy::{Packing, Policy, Weights};
pub use request::quota::{Cap, Dimension, Meter, Quota, QuotaScope};
pub use request::resize::{NewSize, Wish};
pub use uid::Uid;
pub use units::{Compute, Host, Mib};
