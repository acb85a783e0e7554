//! The calls to a cluster, with the user's own credentials.

mod agents;
pub mod client;
mod cordon;
mod mirror;

pub(crate) use agents::ask_each;
pub use agents::statuses;
pub use cordon::set_cordon;
pub use mirror::Mirror;
