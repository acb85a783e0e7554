//! How a cluster is shared out when pods have to wait.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Teams {
    /// The node labels by which a gang's members are kept together, the closest first.
    pub gang_topology: Vec<String>,
    /// How long a pod or gang waits before freed room is kept for it. With 0 none is.
    pub keep_room_after_seconds: u32,
    /// How many pods the scheduler may move unasked, to make room for others.
    pub moves_per_hour: u32,
}

impl Default for Teams {
    fn default() -> Self {
        let labels = ["nvidia.com/gpu.clique", "topology.kubernetes.io/zone"];
        Self {
            gang_topology: labels.map(String::from).into(),
            keep_room_after_seconds: 3600,
            moves_per_hour: 0,
        }
    }
}

impl Teams {
    pub fn patience(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.keep_room_after_seconds.into())).filter(|it| !it.is_zero())
    }

    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}
