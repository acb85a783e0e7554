//! Decides what a claim is given, or why it must wait.

use std::collections::BTreeMap;

use aliquot_cluster::claim::{self, Use};
use aliquot_cluster::pod_spec::{self, BlockedMount};
use aliquot_devices::scan::Gpu;
use aliquot_model::account::claim::LEAST_COMPUTE;
use aliquot_model::{Claim, Compute, DeviceId, Grant, Mib, Share, Uid, Vendor};
use k8s_openapi::api::core::v1::Pod;

use super::admission::Admission;
use super::cannot_start::{CannotStart, Misuse};
use super::compute_units;
use super::containers::{as_cut, can_load_limiter, common_spec, usable};
use crate::container::Token;
use crate::container::spec::ContainerSpec;
use crate::discovery::hardware::Hardware;
use crate::node_pods::NodePods;

/// Users read these in pod events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error(transparent)]
    Card(#[from] CannotStart),
    #[error(
        "the claim's memory is in bytes, and comes to 1 MiB at most; write it with a unit, as in 4000Mi"
    )]
    Bytes,
    #[error(
        "card {card} has no room for the claim beside those that came before it; the pod starts once they have ended, or delete it, so that it is placed anew"
    )]
    Occupied { card: DeviceId },
    #[error(transparent)]
    Mount(#[from] BlockedMount),
}

pub fn admit(token: &Token, claim: &Claim, admission: &Admission) -> Result<(), Refused> {
    let Admission { node_pods, hardware, .. } = admission;
    if node_pods.claims.iter().any(|it| (&it.0, &it.1) == (token, claim)) {
        return Ok(());
    }
    claim.parts.iter().try_for_each(|part| usable(hardware, &part.grant.id).map(drop))?;
    if claim.parts.iter().any(|part| part.grant.share.memory <= Mib(1)) {
        return Err(Refused::Bytes);
    }
    // One pod's mistake must not hold back the others that use the claim.
    let users = node_pods.pods.values().filter(|pod| !claim::uses_of(pod, claim).is_empty());
    users.map(|pod| check_use(pod, claim, node_pods, hardware)).reduce(Result::or).transpose()?;

    // A deleted pod's share is given away while its containers may still run.
    let taken = admission.card_in_the_way(&claim.holder().allocation, Some(&token.uid()));
    taken.map_or(Ok(()), |(card, _)| Err(Refused::Occupied { card }))
}

/// The pods of the claims that others will keep from their room, as two schedulers have given it out.
pub fn overbooked<'a>(
    awaited: &'a BTreeMap<Token, Claim>,
    admission: &'a Admission,
) -> impl Iterator<Item = Uid> {
    let is_kept_out = |(token, claim): &(&Token, &Claim)| {
        let taken = || admission.card_in_the_way(&claim.holder().allocation, Some(&token.uid()));
        admission.account.holder(&token.uid()).is_none() && matches!(taken(), Some((_, false)))
    };
    awaited.iter().filter(is_kept_out).flat_map(|(_, claim)| {
        let users = admission
            .node_pods
            .pods
            .iter()
            .filter(|(_, pod)| !claim::uses_of(pod, claim).is_empty());
        users.map(|(uid, _)| uid.clone())
    })
}

/// Whether the pod's containers can start with the claim, and keep every cap.
pub fn check_use(
    pod: &Pod,
    claim: &Claim,
    node_pods: &NodePods,
    hardware: &Hardware,
) -> Result<(), Refused> {
    let is_capped = |claim: &Claim| hardware.needs_limiter(&claim.grants(None));
    let uses = claim::uses_of(pod, claim);
    if is_capped(claim) {
        can_load_limiter(pod, hardware)?;
    }
    for Use { container, .. } in &uses {
        let mut members = pod.spec.iter().flat_map(pod_spec::members);
        let member = members.find(|it| it.container.name == *container);
        if member.is_some_and(|it| it.extended_resources().any(|it| node_pods.dialects.covers(it)))
        {
            return Err(CannotStart::from(Misuse::Limits(container.to_string())).into());
        }
        member.zip(pod.spec.as_ref()).map_or(Ok(()), |(it, spec)| it.check_mounts(spec))?;
        let others = node_pods.claims.iter().map(|(_, it)| it).filter(|it| it.name != claim.name);
        let mut others =
            others.filter(|it| claim::uses_of(pod, it).iter().any(|it| it.container == *container));
        if others.any(|other| is_capped(other) || is_capped(claim)) {
            return Err(CannotStart::from(Misuse::Claims(container.to_string())).into());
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

/// The caps are the whole claim's, and the device nodes go by request.
pub fn spec(
    token: &Token,
    claim: &Claim,
    admission: &Admission,
) -> Result<ContainerSpec, CannotStart> {
    let Admission { node_pods, hardware, given, terminating, .. } = admission;
    let others = node_pods.claims.iter().map(|it| &it.0).filter(|other| *other != token);
    let others = others.chain(node_pods.own().map(|it| &it.token));
    let others: Vec<_> =
        others.filter_map(|other| given.get(other)).chain(terminating).cloned().collect();
    let units = |gpu: &Gpu, share: Share| {
        is_masked(share, gpu)
            .then(|| compute_units::of_claim(gpu, share.compute, given.get(token), &others))?
    };
    let device = |grant: &Grant| as_cut(grant, &token.uid(), hardware);
    let grants = claim.grants(None).iter().map(device).collect::<Result<Vec<_>, _>>()?;
    let mut spec = common_spec(&grants, (&claim.namespace, LEAST_COMPUTE), hardware, units)?;
    for part in &claim.parts {
        let gpu = usable(hardware, &device(&part.grant)?.id)?;
        spec.parts.push(gpu.nodes.iter().map(Into::into).collect());
    }
    let has_mask = spec.limits.cards.iter().any(|card| card.compute_units.is_some());
    // A mask goes by a card's place among those that the container can open, so it gets them all.
    if has_mask {
        spec.edits.device_nodes.extend(spec.parts.concat());
    }
    spec.must_be_alone = spec.has_limiter;
    Ok(spec)
}
