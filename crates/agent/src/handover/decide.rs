//! Decides what a container is given, or why it must wait.

use aliquot_cluster::pod::{self, footprint};
use aliquot_cluster::{TASK_PRIORITY, VISIBLE_DEVICES, spec};
use aliquot_core::assignment::{Grant, Share};
use aliquot_core::books::PodUid;
use aliquot_core::inventory::{DeviceId, Health};
use aliquot_core::load::Footprint;
use aliquot_core::record::RecordError;
use aliquot_core::units::Compute;
use aliquot_devices::Gpu;
use aliquot_usage::{CardLimit, Limits};
use k8s_openapi::api::core::v1::Pod;

use super::claims::Tangle;
use super::masks;
use crate::cdi::{self, Edits};
use crate::kubelet::checkpoint::Entry;
use crate::survey::Survey;
use crate::tenants::Tenants;

#[derive(Debug, PartialEq, Eq)]
pub struct Delivery {
    pub edits: Edits,
    pub limits: Limits,
    pub has_limiter: bool,
    /// Whether it would lose a cap beside another spec, and the agent is not asked at each start.
    pub must_be_alone: bool,
    /// The device nodes of each part of a claim, as a container may have only some.
    pub parts: Vec<Vec<cdi::Node>>,
}

impl Delivery {
    /// All but the cards' own device nodes. `units` picks those of an AMD share, and `unnamed` is
    /// the compute of a share that names none.
    pub fn new(
        grants: &[Grant],
        (namespace, unnamed): (&str, Compute),
        survey: &Survey,
        units: impl Fn(&Gpu, Share) -> Option<String>,
    ) -> Result<Self, Withheld> {
        let gpus =
            grants.iter().map(|grant| usable(survey, &grant.id)).collect::<Result<Vec<_>, _>>()?;
        let mut edits = Edits::default();
        for (vendor, common) in &survey.common {
            if gpus.iter().any(|gpu| gpu.device.vendor == *vendor) {
                edits.extend(common.clone());
            }
        }
        edits.env.retain(|variable| variable.split('=').next() != Some(VISIBLE_DEVICES));
        edits.env.push(format!("{VISIBLE_DEVICES}=void"));
        let is_capped = !survey.uncapped_namespaces.iter().any(|it| it == namespace);
        let hard_cap = |share: &Share| {
            let is_part = unnamed < share.compute && share.compute < Compute::WHOLE;
            (survey.hard_compute_cap && is_part).then_some(share.compute)
        };
        let limit = |(Grant { id, share }, gpu): (&Grant, &&Gpu)| CardLimit {
            id: id.0.clone(),
            memory_mib: gpu.device.usable(share.memory).0,
            compute_thousandths: share.compute.0,
            ceiling_thousandths: hard_cap(share).or(share.ceiling).map(|ceiling| ceiling.0),
            compute_units: units(gpu, *share).filter(|_| is_capped),
            priority: None,
            kfd_id: gpu.kfd_id.filter(|_| share.needs_limiter(&gpu.device)),
        };
        let limits = Limits { cards: grants.iter().zip(&gpus).map(limit).collect() };
        edits.env.extend(masks::variable(&limits, &gpus));
        let needs_limiter =
            grants.iter().zip(&gpus).any(|(grant, gpu)| grant.share.needs_limiter(&gpu.device));
        Ok(Self {
            edits,
            limits,
            has_limiter: is_capped && needs_limiter,
            must_be_alone: false,
            parts: Vec::new(),
        })
    }
}

/// The containers that already have a spec, and the limits that they were given.
pub type Prepared<'a> = [(&'a Entry, Limits)];

/// Users read these in pod events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Withheld {
    #[error(
        "no GPU is assigned to container {container:?} yet; the pod's GPUUnassigned event says why, and if it has none, check that Aliquot's scheduler runs"
    )]
    Unassigned { container: String },
    #[error("the pod's {0}; delete the pod, so that it is placed anew")]
    Unreadable(#[from] RecordError),
    #[error("card {0} is no longer on this node; delete the pod, so that it is placed anew")]
    Missing(DeviceId),
    #[error("card {id} is unavailable: {reason}")]
    Unavailable { id: DeviceId, reason: String },
    #[error(
        "card {0} has no room for the pod beside those that already use it; the scheduler evicts it, so that it is placed anew"
    )]
    Overbooked(DeviceId),
    #[error(
        "card {0} is still in use by the containers of a deleted pod; this one starts once they have ended"
    )]
    Lingering(DeviceId),
    #[error(
        "the limiter cannot be loaded with hostUsers: false, as the node has both /run and /var/lib mounted noexec; drop hostUsers, or mount /var/lib/aliquot without noexec"
    )]
    Noexec,
    #[error(transparent)]
    Tangle(#[from] Tangle),
}

pub fn delivery(
    entry: &Entry,
    tenants: &Tenants,
    prepared: &Prepared,
    survey: &Survey,
) -> Result<Delivery, Withheld> {
    let pods = &tenants.pods;
    let unassigned = || Withheld::Unassigned { container: entry.container.clone() };
    let pod = pods.get(&entry.pod).ok_or_else(unassigned)?;
    let assignment = pod::assignment(pod).ok_or_else(unassigned)??;
    let grants = assignment.containers.get(&entry.container).ok_or_else(unassigned)?;
    let units =
        |gpu: &Gpu, share: Share| masks::units(entry, gpu, share.compute, tenants, prepared);
    let namespace = aliquot_cluster::namespace(&pod.metadata);
    let mut delivery = Delivery::new(grants, (&namespace, Compute::NONE), survey, units)?;
    if delivery.has_limiter {
        can_load_limiter(pod, survey)?;
        let priority = task_priority(pod, &entry.container);
        delivery.limits.cards.iter_mut().for_each(|card| card.priority = priority);
    }
    let mut uses =
        tenants.claims.iter().flat_map(|(_, claim)| aliquot_cluster::claim::uses_of(pod, claim));
    if uses.any(|it| it.container == entry.container) {
        return Err(Tangle::Limits(entry.container.clone()).into());
    }
    for grant in grants {
        delivery.edits.device_nodes.extend(usable(survey, &grant.id)?.nodes.iter().map(Into::into));
    }

    if !is_admitted(&entry.pod, pod, prepared) {
        let (own, mut others) = (footprint(pod), admitted(tenants, prepared, survey));
        own.iter().try_for_each(|(id, _)| usable(survey, id).map(drop))?;
        let claimed = own.iter().map(|(id, _)| id).find(|id| tenants.is_claimed(id));
        let devices = survey.gpus.iter().map(|gpu| &gpu.device);
        if let Some(id) = claimed.or(own.overbooks(others.iter(), devices.clone())) {
            return Err(Withheld::Overbooked(id.clone()));
        }
        others.extend(tenants.lingering.footprints(survey));
        if let Some(id) = own.overbooks(others.iter(), devices) {
            return Err(Withheld::Lingering(id.clone()));
        }
    }
    Ok(delivery)
}

fn task_priority(pod: &Pod, container: &str) -> Option<u16> {
    let member =
        pod.spec.iter().flat_map(spec::members).find(|it| it.container.name == container)?;
    let variable = member.container.env.iter().flatten().rfind(|it| it.name == TASK_PRIORITY)?;
    let priority: u128 = variable.value.as_ref()?.trim().parse().ok()?;
    Some(priority.try_into().unwrap_or(u16::MAX))
}

pub fn can_load_limiter(pod: &Pod, survey: &Survey) -> Result<(), Withheld> {
    let has_own_users = pod.spec.as_ref().is_some_and(|it| it.host_users == Some(false));
    if has_own_users && survey.is_noexec { Err(Withheld::Noexec) } else { Ok(()) }
}

/// Whoever came first keeps the card, also across a restart of its containers.
fn is_admitted(uid: &PodUid, pod: &Pod, prepared: &Prepared) -> bool {
    prepared.iter().any(|(it, _)| it.pod == *uid) || has_used_gpus(pod)
}

/// What the pods that have been let in hold by slots.
pub fn admitted(tenants: &Tenants, prepared: &Prepared, survey: &Survey) -> Vec<Footprint> {
    let own = tenants.pods.iter().filter(|(uid, pod)| is_admitted(uid, pod, prepared));
    let adopted = tenants.adopted(&survey.gpus).into_iter().map(|(_, footprint)| footprint);
    own.map(|(_, pod)| footprint(pod)).chain(adopted).collect()
}

pub fn usable<'a>(survey: &'a Survey, id: &DeviceId) -> Result<&'a Gpu, Withheld> {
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
