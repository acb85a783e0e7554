//! The calls to a cluster, with the user's own credentials.

mod agents;
pub mod client;
mod cordon;
pub mod defrag;
mod mirror;
mod rehearsal;
mod resize;

pub(crate) use agents::ask_each;
pub use agents::statuses;
pub use cordon::set_cordon;
pub use mirror::Mirror;
pub use rehearsal::{add_definitions, explain_gang};
pub use resize::resize;
