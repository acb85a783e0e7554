//! The pod that answers the commands, so that they need neither the rights nor the time to list a
//! whole cluster.
//!
//! The API server's proxy does not say who calls. So the caller brings a *pass*: a short-lived token
//! of a service account that has no rights, whose audience names a namespace. The chart's admission
//! policy gives one only to whoever may list that namespace's pods.

mod protocol;
mod server;
mod source;

pub use server::{Options, run};
pub use source::Source;
