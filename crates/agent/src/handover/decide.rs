//! Decides what a container is given, or why it must wait.

use std::collections::HashSet;

use aliquot_cluster::VISIBLE_DEVICES;
use aliquot_cluster::pod::{self, footprint};
use aliquot_core::books::PodUid;
use aliquot_core::inventory::{DeviceId, Health};
use aliquot_core::load::Load;
use aliquot_core::record::RecordError;
use aliquot_devices::Gpu;
use aliquot_usage::{CardLimit, Limits};
use k8s_openapi::api::core::v1::Pod;

use super::Pods;
use crate::cdi::Edits;
use crate::kubelet::checkpoint::Entry;
use crate::survey::Survey;

#[derive(Debug, PartialEq, Eq)]
pub struct Delivery {
    pub edits: Edits,
    pub limits: Limits,
}

/// Users read these in pod events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Withheld {
    #[error(
        "no GPU is assigned to container {container:?}, as Aliquot did not place the pod; create it again, with no nodeName or schedulerName, in a namespace that Aliquot's webhook selects"
    )]
    Unassigned { container: String },
    #[error("the pod's {0}; delete the pod, so that it is placed anew")]
    Unreadable(#[from] RecordError),
    #[error("card {0} is no longer on this node; delete the pod, so that it is placed anew")]
    Missing(DeviceId),
    #[error("card {id} is unavailable: {reason}")]
    Unavailable { id: DeviceId, reason: String },
    #[error(
        "card {0} has no room for the pod beside those that already use it; wait for one to end, or delete the pod"
    )]
    Overbooked(DeviceId),
}

/// `prepared` are the pods that already have a spec.
pub fn delivery(
    entry: &Entry,
    pods: &Pods,
    prepared: &HashSet<&PodUid>,
    survey: &Survey,
) -> Result<Delivery, Withheld> {
    let unassigned = || Withheld::Unassigned { container: entry.container.clone() };
    let pod = pods.get(&entry.pod).ok_or_else(unassigned)?;
    let assignment = pod::assignment(pod).ok_or_else(unassigned)??;
    let grants = assignment.containers.get(&entry.container).ok_or_else(unassigned)?;
    let gpus =
        grants.iter().map(|grant| usable(survey, &grant.id)).collect::<Result<Vec<_>, _>>()?;

    // Whoever came first keeps the card, also across a restart of its containers.
    let is_admitted = |uid: &PodUid, pod: &Pod| prepared.contains(uid) || has_used_gpus(pod);
    if !is_admitted(&entry.pod, pod) {
        let admitted = pods.iter().filter(|(uid, other)| is_admitted(uid, other));
        let others: Vec<_> = admitted.map(|(_, other)| footprint(other)).collect();
        for (id, own) in footprint(pod).iter() {
            let taken = others.iter().map(|other| other.on(id)).fold(Load::default(), Load::plus);
            if !own.fits_beside(taken, &usable(survey, id)?.device) {
                return Err(Withheld::Overbooked(id.clone()));
            }
        }
    }

    let common = gpus.first().and_then(|gpu| survey.common.get(&gpu.device.vendor));
    let mut edits = common.cloned().unwrap_or_default();
    edits.device_nodes.extend(gpus.iter().flat_map(|gpu| &gpu.nodes).map(Into::into));
    edits.env.retain(|variable| variable.split('=').next() != Some(VISIBLE_DEVICES));
    edits.env.push(format!("{VISIBLE_DEVICES}=void"));
    let cards = grants.iter().map(|grant| CardLimit {
        id: grant.id.0.clone(),
        memory_mib: grant.share.memory.0,
        compute_thousandths: grant.share.compute.0,
        ceiling_thousandths: grant.share.ceiling.map(|ceiling| ceiling.0),
    });
    Ok(Delivery { edits, limits: Limits { cards: cards.collect() } })
}

fn usable<'a>(survey: &'a Survey, id: &DeviceId) -> Result<&'a Gpu, Withheld> {
    let gpu = survey.gpus.iter().find(|gpu| gpu.device.id == *id);
    let gpu = gpu.ok_or_else(|| Withheld::Missing(id.clone()))?;
    match &gpu.device.health {
        Health::Healthy => Ok(gpu),
        Health::Unhealthy { reason } => {
            Err(Withheld::Unavailable { id: id.clone(), reason: reason.clone() })
        }
    }
}

fn has_used_gpus(pod: &Pod) -> bool {
    let assignment = pod::assignment(pod).and_then(Result::ok).unwrap_or_default();
    pod::has_used_gpus(pod, |name| assignment.containers.contains_key(name))
}
