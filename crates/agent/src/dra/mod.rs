//! The DRA driver: ResourceSlices for kube-scheduler, and a plugin for the kubelet.

mod plugin;
mod slices;

use std::sync::Arc;

use aliquot_cluster::{claim, node};
use aliquot_core::inventory::Mode;
pub use slices::{Published, offered};

use crate::{Agent, handover};

/// Does nothing until the node has a use for it, as the cluster may have no DRA at all. After that
/// it stays, because the kubelet cannot end a pod until its claims are unprepared.
pub async fn serve(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let mut surveys = agent.survey.subscribe();
    while !is_needed(agent) {
        surveys.changed().await?;
    }
    let cause = "the kubelet has not registered the DRA driver".to_owned();
    agent.slices.send_modify(|it| it.no_plugin = Some(cause));
    tokio::try_join!(plugin::serve(agent), slices::keep(agent)).map(drop)
}

fn is_needed(agent: &Agent) -> bool {
    let inventory = agent.node().and_then(|it| node::inventory(&it.metadata).ok());
    let devices = inventory.unwrap_or_default().devices;
    devices.iter().any(|device| matches!(device.mode, Mode::Dra | Mode::Draining))
        || handover::claims::prepared(&agent.config.host) != Default::default()
        // Its claim may have been allocated just before the card's mode changed.
        || !devices.is_empty() && agent.pods.state().iter().any(|pod| !claim::uses(pod).is_empty())
}
