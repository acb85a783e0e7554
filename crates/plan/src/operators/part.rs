//! What an operator's object is taken apart into.

use aliquot_cluster::gang::Membership;
use serde_json::Value;

use crate::workload::count_at;
use crate::yaml::Flaw;

/// Pods of one object that are alike.
pub struct Part {
    /// What follows the object's name in their names.
    pub suffix: String,
    pub count: usize,
    pub template: Source,
    pub gang: Option<Membership>,
}

pub enum Source {
    /// A JSON pointer into the object.
    At(String),
    /// The operator puts it together.
    Made(Value),
}

pub(super) fn part(name: &str, count: usize, template: Source) -> Part {
    Part { suffix: format!("-{}", name.to_lowercase()), count, template, gang: None }
}

pub(super) fn count(object: &Value, pointer: &str) -> Result<usize, Flaw> {
    Ok(count_at(object, pointer)?.unwrap_or(1))
}
