//! Decides what a container is given, or why it must wait.

use aliquot_cluster::names::{TASK_PRIORITY, VISIBLE_DEVICES};
use aliquot_cluster::object::namespace;
use aliquot_cluster::{claim, pod, pod_spec};
use aliquot_devices::cdi::Edits;
use aliquot_devices::scan::Gpu;
use aliquot_model::{Allocation, Compute, DeviceId, Grant, Health, Share, Uid};
use aliquot_usage::{CardLimit, Limits};
use k8s_openapi::api::core::v1::Pod;

use super::admission::Admission;
use super::cannot_start::{CannotStart, Misuse};
use super::caps::{self, Holdup};
use super::{burst, compute_units};
use crate::container::spec::ContainerSpec;
use crate::discovery::hardware::Hardware;
use crate::kubelet::checkpoint::Entry;

pub fn spec(entry: &Entry, admission: &Admission) -> Result<ContainerSpec, CannotStart> {
    spec_and_holdup(entry, admission).map(|(spec, _)| spec)
}

/// With what keeps it from having the new size, if it is being resized.
pub fn spec_and_holdup(
    entry: &Entry,
    admission: &Admission,
) -> Result<(ContainerSpec, Option<Holdup>), CannotStart> {
    let Admission { node_pods, hardware, given, terminating, .. } = admission;
    let unassigned = || CannotStart::Unassigned { container: entry.container.clone() };
    let pod = node_pods.pods.get(&entry.pod).ok_or_else(unassigned)?;
    let assignment = pod::assignment(pod).ok_or_else(unassigned)??;
    let booked = assignment.containers.get(&entry.container).ok_or_else(unassigned)?;
    if !admission.is_admitted(&entry.pod) {
        has_room(
            &admission.account.holder(&entry.pod).ok_or_else(unassigned)?.allocation,
            admission,
        )?;
    }
    let grants = booked.iter().map(|it| as_cut(it, &entry.pod, hardware));
    let grants = &grants.collect::<Result<Vec<_>, _>>()?;
    let units = |gpu: &Gpu, share: Share| {
        compute_units::units(entry, gpu, share.compute, node_pods, given, terminating)
    };
    let mut spec =
        common_spec(grants, (&namespace(&pod.metadata), Compute::NONE), hardware, units)?;
    let is_being_resized = booked.iter().any(|it| it.share.resize_to.is_some());
    let holdup = is_being_resized
        .then(|| caps::hold_back(&mut spec.limits, (entry, booked), admission))
        .flatten();
    if spec.has_limiter {
        burst::lend(&mut spec.limits, (pod, &entry.token), admission);
        can_load_limiter(pod, hardware)?;
        let priority = task_priority(pod, &entry.container);
        spec.limits.cards.iter_mut().for_each(|card| card.priority = priority);
    }
    let mut uses = node_pods.claims.iter().flat_map(|(_, claim)| claim::uses_of(pod, claim));
    if uses.any(|it| it.container == entry.container) {
        return Err(Misuse::Limits(entry.container.clone()).into());
    }
    for grant in grants {
        spec.edits.device_nodes.extend(usable(hardware, &grant.id)?.nodes.iter().map(Into::into));
    }
    Ok((spec, holdup))
}

/// The device that a grant stands for, once its card is as the grant needs it.
pub fn as_cut(grant: &Grant, pod: &Uid, hardware: &Hardware) -> Result<Grant, CannotStart> {
    let (id, place) = (&grant.id, grant.share.place());
    if let Some(Gpu { device, .. }) = place.and_then(|it| hardware.cut.instance(pod, id, it)) {
        return Ok(Grant { id: device.id.clone(), share: Share::whole(device) });
    }
    let Gpu { device, mig, .. } = usable(hardware, id)?;
    let is_on = mig.as_ref().is_some_and(|it| it.as_ref().is_ok_and(|it| it.is_on));
    let mut taken = device.slicing.iter().flat_map(|it| &it.taken);
    let why = match (hardware.cut.obstacle(id, place), place) {
        (_, None) if !is_on => return Ok(Grant { id: id.clone(), share: grant.share.resized() }),
        (Some(problem), _) => problem.to_string(),
        (None, Some(_)) if device.slicing.is_none() => {
            return Err(CannotStart::NoLongerCut(id.clone()));
        }
        (None, _) if taken.any(|it| place.is_none_or(|own| own.overlaps(*it))) => {
            "an instance that Aliquot did not cut is in the way; destroy that, or delete the pod"
                .to_owned()
        }
        (None, _) => {
            "the instances of earlier pods are yet to go, or the driver is still at work".to_owned()
        }
    };
    let need = place.map_or("MIG off".to_owned(), |it| format!("its {it}"));
    Err(CannotStart::NotYetCut { card: id.clone(), need, why })
}

pub fn has_room(own: &Allocation, admission: &Admission) -> Result<(), CannotStart> {
    own.iter().try_for_each(|(id, _)| usable(admission.hardware, id).map(drop))?;
    match admission.card_in_the_way(own, None) {
        Some((card, true)) => Err(CannotStart::Terminating(card)),
        Some((card, false)) => Err(CannotStart::Overbooked(card)),
        None => Ok(()),
    }
}

/// What containers and claims get alike: all but the cards' own device nodes. `units` picks those
/// of an AMD share, and `unnamed` is the compute of a share that names none.
pub fn common_spec(
    grants: &[Grant],
    (namespace, unnamed): (&str, Compute),
    hardware: &Hardware,
    units: impl Fn(&Gpu, Share) -> Option<String>,
) -> Result<ContainerSpec, CannotStart> {
    let gpus =
        grants.iter().map(|grant| usable(hardware, &grant.id)).collect::<Result<Vec<_>, _>>()?;
    let mut edits = Edits::default();
    for (vendor, common) in &hardware.common {
        if gpus.iter().any(|gpu| gpu.device.vendor == *vendor) {
            edits.extend(common.clone());
        }
    }
    edits.env.retain(|variable| variable.split('=').next() != Some(VISIBLE_DEVICES));
    edits.env.push(format!("{VISIBLE_DEVICES}=void"));

    let is_capped = !hardware.uncapped_namespaces.iter().any(|it| it == namespace);
    let hard_cap = |share: &Share| {
        let is_part = unnamed < share.compute && share.compute < Compute::WHOLE;
        (hardware.hard_compute_cap && is_part).then_some(share.compute)
    };
    let limit = |(Grant { id, share }, gpu): (&Grant, &&Gpu)| CardLimit {
        id: id.0.clone(),
        memory_mib: gpu.device.usable(share.memory).0,
        compute_thousandths: share.compute.0,
        ceiling_thousandths: hard_cap(share).or(share.ceiling).map(|ceiling| ceiling.0),
        compute_units: units(gpu, *share).filter(|_| is_capped),
        kfd_id: gpu.kfd_id.filter(|_| share.needs_limiter(&gpu.device)),
        ..CardLimit::default()
    };
    let limits = Limits { cards: grants.iter().zip(&gpus).map(limit).collect() };
    edits.env.extend(compute_units::variable(&limits, &gpus));
    let has_limiter = is_capped && hardware.needs_limiter(grants);
    Ok(ContainerSpec { edits, limits, has_limiter, must_be_alone: false, parts: Vec::new() })
}

fn task_priority(pod: &Pod, container: &str) -> Option<u16> {
    let member =
        pod.spec.iter().flat_map(pod_spec::members).find(|it| it.container.name == container)?;
    let variable = member.container.env.iter().flatten().rfind(|it| it.name == TASK_PRIORITY)?;
    let priority: u128 = variable.value.as_ref()?.trim().parse().ok()?;
    Some(priority.try_into().unwrap_or(u16::MAX))
}

pub fn can_load_limiter(pod: &Pod, hardware: &Hardware) -> Result<(), CannotStart> {
    let has_own_users = pod.spec.as_ref().is_some_and(|it| it.host_users == Some(false));
    if has_own_users && hardware.is_noexec { Err(CannotStart::Noexec) } else { Ok(()) }
}

pub fn usable<'a>(hardware: &'a Hardware, id: &DeviceId) -> Result<&'a Gpu, CannotStart> {
    let gpu = hardware.gpu(id).ok_or_else(|| CannotStart::Missing(id.clone()))?;
    match &gpu.device.health {
        Health::Healthy => Ok(gpu),
        Health::Unhealthy { reason, .. } => {
            Err(CannotStart::Unavailable { id: id.clone(), reason: reason.clone() })
        }
    }
}
