//! All that is read from a cluster, or written to it.

mod agents;
pub mod client;
pub mod cordon;
pub mod defrag;
mod mirror;
mod observer;
mod rehearsal;
mod resize;

pub(crate) use agents::ask_each;
pub use agents::statuses;
pub use mirror::Mirror;
pub use observer::{Explained, Observer};
pub use rehearsal::add_definitions;
pub use resize::resize;
