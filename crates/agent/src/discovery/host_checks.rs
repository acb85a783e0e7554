//! The agent's own look at a host, taken once and with no cluster.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aliquot_devices::HostRoot;
use aliquot_model::{Check, Finding, Settings};

use super::discoverer::{Circumstances, Discoverer};
use super::runtime;
use crate::kubelet::other_plugins;
use crate::node_pods::NodePods;

pub async fn check_host(
    host: &HostRoot,
    nvidia_driver_root: Option<PathBuf>,
    runtime_socket: Option<&Path>,
) -> Vec<Finding> {
    let (runtime, node_pods) =
        (runtime::probe(host, runtime_socket).await, Arc::<NodePods>::default());
    let others = other_plugins::find(host, &node_pods.dialects, &node_pods.pods).await;
    let circumstances =
        Circumstances { pause: None, settings: Ok(Settings::default()), node_pods, demand: None };
    let (hardware, status) =
        Discoverer::new(host, nvidia_driver_root).discover(runtime, circumstances);
    let is_bare = hardware.gpus.is_empty() && status.findings.is_empty();
    let bare =
        Check::Driver.problem("this host has no GPU", "see what `aliquot discover` looked for");
    let faults =
        hardware.gpus.iter().filter_map(|gpu| Finding::of_card(&gpu.device, &status.findings));
    let found: Vec<_> = faults.chain(others).chain(is_bare.then_some(bare)).collect();
    // From here it cannot be seen whether the chart names one.
    let soften = |it: Finding| {
        let is_unsure = it.check == Check::RuntimeClass;
        it.only_warning_if(is_unsure)
    };
    status.findings.into_iter().chain(found).map(soften).collect()
}
