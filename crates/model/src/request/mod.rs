//! What a pod asks for, and what its namespace may have.

pub mod ask;
pub mod constraints;
pub mod policy;
pub mod quota;
pub mod resize;
pub mod selection;
pub mod selector;
