//! What the commands and the inspector agree on. The chart repeats the names.

use serde::{Deserialize, Serialize};

use crate::fleet::Query;

/// The ClusterRole that anyone may read, whose annotation `HOME` is the chart's `NAMESPACE/RELEASE`.
pub const SIGNPOST: &str = "aliquot.dev:ask";
pub const HOME: &str = "aliquot.dev/home";

/// The shortest that the API server gives.
pub const PASS_SECONDS: i64 = 600;

pub fn account(release: &str) -> String {
    format!("{release}-pass")
}

/// `None` is for all namespaces.
pub fn audience(tenant: Option<&str>) -> String {
    format!("aliquot.dev/pods/{}", tenant.unwrap_or("*"))
}

/// It travels as JSON, in the parameter `q`.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub tenant: Option<String>,
    pub question: Question,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    Fleet(Query),
    Explain { namespace: String, name: String },
}
