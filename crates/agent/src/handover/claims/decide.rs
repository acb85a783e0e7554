//! Decides what a claim is given, or why it must wait.

use aliquot_cluster::claim::{self, Use};
use aliquot_cluster::spec::{self, BlockedMount};
use aliquot_core::assignment::{Grant, Share};
use aliquot_core::dra::{self, Allocation};
use aliquot_core::inventory::{DeviceId, Vendor};
use aliquot_core::units::{Compute, Mib};
use aliquot_devices::Gpu;
use aliquot_usage::Limits;
use k8s_openapi::api::core::v1::Pod;

use crate::handover::decide::{Delivery, Prepared, Withheld, admitted, can_load_limiter, usable};
use crate::handover::{Token, masks};
use crate::survey::Survey;
use crate::tenants::Tenants;

/// Users read these in pod events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error(transparent)]
    Card(#[from] Withheld),
    #[error(
        "the claim's memory is in bytes, and comes to 1 MiB at most; write it with a unit, as in 4000Mi"
    )]
    Bytes,
    #[error(
        "card {card} has no room for the claim beside {by}; the pod starts once they have ended, or delete it, so that it is placed anew"
    )]
    Occupied { card: DeviceId, by: &'static str },
    #[error(transparent)]
    Mount(#[from] BlockedMount),
}

/// A container has one limits file and one mask, so these would lose a cap.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Tangle {
    #[error("container {0:?} has GPUs both by a claim and by its limits; use only one of the two")]
    Limits(String),
    #[error(
        "container {0:?} has a share of a GPU and several claims; put all its requests in one claim"
    )]
    Claims(String),
}

/// `prepared` are the containers that have cards by slots.
pub fn admit(
    token: &Token,
    claim: &Allocation,
    tenants: &Tenants,
    prepared: &Prepared,
    survey: &Survey,
) -> Result<(), Refused> {
    if tenants.claims.iter().any(|it| (&it.0, &it.1) == (token, claim)) {
        return Ok(());
    }
    claim.parts.iter().try_for_each(|part| usable(survey, &part.grant.id).map(drop))?;
    if claim.parts.iter().any(|part| part.grant.share.memory <= Mib(1)) {
        return Err(Refused::Bytes);
    }
    // One pod's mistake must not hold back the others that use the claim.
    let users = tenants.pods.values().filter(|pod| !claim::uses_of(pod, claim).is_empty());
    users.map(|pod| check_use(pod, claim, tenants, survey)).reduce(Result::or).transpose()?;

    let (own, by_slots) = (claim.footprint(), admitted(tenants, prepared, survey));
    if let Some(card) = by_slots.iter().find_map(|other| own.meets(other)) {
        return Err(Refused::Occupied { card: card.clone(), by: "the pods that have it by slots" });
    }
    // kube-scheduler gives a deleted pod's share away while its containers may still run.
    let others = tenants.claims.iter().filter(|(other, _)| other != token);
    let others = others.map(|(_, other)| other.footprint());
    let others: Vec<_> = others.chain(tenants.lingering.footprints(survey)).collect();
    match own.overbooks(others.iter(), survey.gpus.iter().map(|gpu| &gpu.device)) {
        Some(card) => {
            Err(Refused::Occupied { card: card.clone(), by: "the claims that came before it" })
        }
        None => Ok(()),
    }
}

/// Whether the pod's containers can start with the claim, and keep every cap.
pub fn check_use(
    pod: &Pod,
    claim: &Allocation,
    tenants: &Tenants,
    survey: &Survey,
) -> Result<(), Refused> {
    let is_capped = |claim: &Allocation| {
        let gpu = |id: &DeviceId| survey.gpus.iter().find(|gpu| gpu.device.id == *id);
        claim
            .grants(None)
            .iter()
            .any(|it| gpu(&it.id).is_some_and(|gpu| it.share.needs_limiter(&gpu.device)))
    };
    let uses = claim::uses_of(pod, claim);
    if is_capped(claim) {
        can_load_limiter(pod, survey)?;
    }
    for Use { container, .. } in &uses {
        let mut members = pod.spec.iter().flat_map(spec::members);
        let member = members.find(|it| it.container.name == *container);
        if member.is_some_and(|it| it.extended_resources().any(|it| tenants.dialects.covers(it))) {
            return Err(Withheld::from(Tangle::Limits(container.to_string())).into());
        }
        member.zip(pod.spec.as_ref()).map_or(Ok(()), |(it, spec)| it.check_mounts(spec))?;
        let others = tenants.claims.iter().map(|(_, it)| it).filter(|it| it.name != claim.name);
        let mut others =
            others.filter(|it| claim::uses_of(pod, it).iter().any(|it| it.container == *container));
        if others.any(|other| is_capped(other) || is_capped(claim)) {
            return Err(Withheld::from(Tangle::Claims(container.to_string())).into());
        }
    }
    Ok(())
}

/// Only a claim from before the least was 1% can have no compute, and so no units of its own.
fn is_masked(share: Share, gpu: &Gpu) -> bool {
    gpu.device.vendor == Vendor::Amd
        && Compute::NONE < share.compute
        && share.compute < Compute::WHOLE
}

/// The caps are the whole claim's, and the device nodes go by request. `earlier` are the limits
/// that it has, and `others` gives those of the other claims.
pub fn delivery(
    claim: &Allocation,
    earlier: Option<Limits>,
    others: impl Fn() -> Vec<Limits>,
    survey: &Survey,
) -> Result<Delivery, Withheld> {
    let units = |gpu: &Gpu, share: Share| {
        is_masked(share, gpu)
            .then(|| masks::of_claim(gpu, share.compute, earlier.as_ref(), &others()))?
    };
    let mut delivery =
        Delivery::new(&claim.grants(None), (&claim.namespace, dra::LEAST_COMPUTE), survey, units)?;
    for Grant { id, .. } in claim.parts.iter().map(|part| &part.grant) {
        delivery.parts.push(usable(survey, id)?.nodes.iter().map(Into::into).collect());
    }
    let has_mask = delivery.limits.cards.iter().any(|card| card.compute_units.is_some());
    // A mask goes by a card's place among those that the container can open, so it gets them all.
    if has_mask {
        delivery.edits.device_nodes.extend(delivery.parts.concat());
    }
    delivery.must_be_alone = delivery.has_limiter;
    Ok(delivery)
}
