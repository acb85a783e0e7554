//! ResourceClaims: what they ask for, what they were given, and the pods that use them.

mod allocation;
mod claimant;
mod mistakes;
mod request;
mod selector;
mod uses;
mod wanted;

pub use crate::slice::DEVICES_A_CLAIM;
pub use allocation::{FINALIZER, allocation, is_allocated, is_own_work, node, read, sole_user};
pub use claimant::{Claimant, Unready, own_holder, unclaimed_request};
pub use mistakes::{mistakes, several_claims};
pub use request::{LeftToKubernetes, parts, request};
pub use uses::{Entry, Use, entries, uses, uses_of};
pub use wanted::{MIG_CLASS, Wanted, classes_mut, is_charts, least_like, wanted};
