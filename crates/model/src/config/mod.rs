//! What the administrator has set.
//!
//! The chart writes one [`Config`] into the pods of the scheduler and the agents, so a change to it
//! restarts them, and the `aliquot` command reads it from there.

pub mod autoscaling;
mod cutting;
pub mod settings;
pub mod teams;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use autoscaling::Autoscaling;
use serde::{Deserialize, Serialize};
use teams::Teams;

use crate::{Mib, Policy, Record};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Config {
    pub requests: Requests,
    /// For the pods that name no policy.
    pub placement: Policy,
    /// The kube-scheduler profiles that call the extender. GPU pods are routed to the first.
    pub profiles: Vec<String>,
    /// For NVIDIA pods that name none.
    pub runtime_class_name: Option<String>,
    pub volcano_address: Option<SocketAddr>,
    /// This and the next are paths on the hosts, for what is not in a usual place.
    pub driver_root: Option<PathBuf>,
    pub runtime_socket: Option<PathBuf>,
    /// Those whose pods may open every card unasked.
    pub monitor_namespaces: Vec<String>,
    /// Whether the metrics also go by HAMi's names.
    pub hami_metrics: bool,
    #[serde(skip_serializing_if = "Autoscaling::is_default")]
    pub autoscaling: Autoscaling,
    #[serde(skip_serializing_if = "Teams::is_default")]
    pub teams: Teams,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            requests: Requests::default(),
            placement: Policy::default(),
            profiles: vec!["aliquot".to_owned()],
            runtime_class_name: None,
            volcano_address: None,
            driver_root: None,
            runtime_socket: None,
            monitor_namespaces: Vec::new(),
            hami_metrics: false,
            autoscaling: Autoscaling::default(),
            teams: Teams::default(),
        }
    }
}

impl Record for Config {
    const NAME: &'static str = "ALIQUOT_CONFIG";
    const VERSION: u32 = 1;
}

/// How pods' limits are read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Requests {
    /// With `false`, that stack's resources are left to another program.
    pub volcano: bool,
    pub tkestack: bool,
    /// From a stock name to the one in use.
    pub rename: BTreeMap<String, String>,
    /// The MiB in one unit of a memory resource, by its stock name.
    pub memory_factors: BTreeMap<String, NonZeroU32>,
    /// What `nvidia.com/gpu` alone means. 0 is the whole card.
    pub default_memory: Mib,
    /// The percent that a share of an NVIDIA card reserves, if it names no compute.
    pub default_cores: u8,
}

impl Default for Requests {
    fn default() -> Self {
        let (rename, memory_factors, default_memory, default_cores) = Default::default();
        Self {
            volcano: true,
            tkestack: true,
            rename,
            memory_factors,
            default_memory,
            default_cores,
        }
    }
}
