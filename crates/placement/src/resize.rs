//! Whether a running pod's shares can have other sizes, on the cards that it has.

use aliquot_model::{
    Amounts, Assignment, Compute, Device, Grant, Holder, Load, Mib, Mode, NodeAccount, Share, Uid,
    Vendor, Wish,
};

use crate::quota::OverQuota;
use crate::state::ClusterState;

/// Why a wish can never be granted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the pod has no container {0:?} with a GPU")]
    NoContainer(String),
    #[error("container {0:?} has a MIG instance or a partition, whose size is fixed")]
    Instance(String),
    #[error("container {0:?} has a whole GPU, and so no limiter that could hold it to less")]
    Whole(String),
    #[error(
        "container {0:?} cannot be given a whole GPU while it runs; ask for less memory, or for at most 99 percent"
    )]
    ToWhole(String),
    #[error("container {container:?} has a card of only {size}")]
    TooLarge { container: String, size: Mib },
    #[error(
        "container {0:?} has an AMD card, whose compute units are fixed as a process starts; resize only its memory"
    )]
    AmdCompute(String),
}

/// Why it cannot be granted now.
#[derive(Debug, PartialEq, Eq)]
pub enum Lack {
    /// `most` is what the pod could have of the card, beside `holders`.
    Room {
        most: Amounts,
        holders: Vec<Uid>,
    },
    /// The pod's containers together would have more than the card.
    Card,
    Quota(Box<OverQuota>),
    /// The node takes no bookings, or has lost the card.
    Node,
}

/// The assignment that books the larger of each old and new size, and has the new one as the cap.
pub fn begin(
    assignment: &Assignment,
    wish: &Wish,
    account: &NodeAccount,
) -> Result<Assignment, Refusal> {
    if let Some(name) = wish.0.keys().find(|it| !assignment.containers.contains_key(*it)) {
        return Err(Refusal::NoContainer(name.clone()));
    }
    let (mut next, revision) = (assignment.clone(), assignment.revision().saturating_add(1));
    for (name, grants) in &mut next.containers {
        for Grant { id, share } in grants {
            let target = wish.target(name, *share);
            if target != share.cap() {
                let device = account.devices().find(|it| it.id == *id);
                device.map(|it| check(name, it, *share, target)).transpose()?;
                *share = Share { revision, ..toward(*share, target) };
            }
        }
    }
    Ok(next)
}

fn check(name: &str, device: &Device, share: Share, target: Amounts) -> Result<(), Refusal> {
    let container = name.to_owned();
    Err(
        if device.is_instance()
            || share.start.is_some()
            || device.mode == Mode::Whole && share.profile.is_some()
        {
            Refusal::Instance(container)
        } else if !share.resized().needs_limiter(device) {
            Refusal::Whole(container)
        } else if target.memory > device.memory {
            Refusal::TooLarge { container, size: device.memory }
        } else if !toward(share, target).needs_limiter(device) {
            Refusal::ToWhole(container)
        } else if device.vendor == Vendor::Amd && target.compute != share.compute {
            Refusal::AmdCompute(container)
        } else {
            return Ok(());
        },
    )
}

fn toward(share: Share, target: Amounts) -> Share {
    // A ceiling that was the share itself follows it.
    let ceiling = match share.ceiling {
        Some(it) if it == share.cap().compute => {
            Some(target.compute).filter(|it| *it > Compute::NONE)
        }
        other => other.map(|it| it.max(target.compute)),
    };
    let (memory, compute) = (share.memory.max(target.memory), share.compute.max(target.compute));
    Share { memory, compute, ceiling, resize_to: Some(target), ..share }
}

/// The assignment that books only the new sizes.
pub fn finish(assignment: &Assignment) -> Assignment {
    let (mut next, revision) = (assignment.clone(), assignment.revision().saturating_add(1));
    let resized = next.containers.values_mut().flatten().filter(|it| it.share.resize_to.is_some());
    resized.for_each(|it| it.share = Share { revision, ..it.share.resized() });
    next
}

/// Whether the cards and the quota have what `grown` holds beyond what `pod` does now.
pub fn has_room(cluster: &ClusterState, pod: &Uid, grown: &Holder) -> Result<(), Lack> {
    let (node, now) = cluster.holder(pod).ok_or(Lack::Node)?;
    let account = cluster.node(node).ok_or(Lack::Node)?;
    for (id, load) in grown.allocation.iter().filter(|(id, load)| *load != now.allocation.on(id)) {
        let card = account
            .cards()
            .iter()
            .find(|it| it.device.id == *id && account.why_blocked().is_none());
        let (card, before) = (card.ok_or(Lack::Node)?, now.allocation.on(id));
        if !load.fits_beside(Load::default(), &card.device) {
            return Err(Lack::Card);
        }
        let holders = || account.holders().filter(|(uid, it)| *uid != pod && it.is_on(id));
        let others =
            holders().map(|(_, it)| it.allocation.on(id)).fold(Load::default(), Load::plus);
        let most = Amounts {
            memory: card.free_memory(others).max(before.memory),
            compute: Compute::WHOLE.saturating_sub(others.compute),
        };
        // With overcommit, several containers together can have more than one share can.
        let is_short = load.memory > most.memory && !card.device.taken_by_others().is_zero();
        if is_short || !load.fits_beside(others, &card.device) {
            return Err(Lack::Room {
                most,
                holders: holders().map(|(uid, _)| uid.clone()).collect(),
            });
        }
    }
    for allowance in cluster.allowances(&now.scope) {
        let more =
            allowance.read_charge(&grown.charge).saturating_sub(allowance.read_charge(&now.charge));
        if more > 0 && !allowance.admits(more) {
            return Err(Lack::Quota(allowance.refusal(Some(more)).into()));
        }
    }
    Ok(())
}
