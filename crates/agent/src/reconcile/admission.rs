//! Who has been let onto the node's cards. Whoever came first keeps the room.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::pod;
use aliquot_model::{
    Allocation, Compute, DeviceId, Holder, HolderKind, Load, Mib, NodeAccount, Share, Uid,
};
use aliquot_usage::{CardLimit, Limits};

use super::action::FileAction;
use super::state::{Observed, State};
use crate::container::spec::ContainerSpec;
use crate::container::token::Token;
use crate::discovery::hardware::Hardware;
use crate::node_pods::NodePods;

/// What one pass decides by.
pub struct Admission<'a> {
    pub node_pods: &'a NodePods,
    pub hardware: &'a Hardware,
    pub account: &'a NodeAccount,
    /// The limits of each token that has a spec, or gets one in this pass.
    pub given: BTreeMap<Token, Limits>,
    /// Those of the containers that have outlived their pods.
    pub terminating: Vec<Limits>,
    /// The pods whose instances are being cut, or have been.
    pub cutting: BTreeSet<Uid>,
    /// By token and card, for the containers that are being resized.
    pub used: BTreeMap<(Token, String), Mib>,
    /// By card, for those whose memory may be borrowed.
    pub lending: BTreeMap<String, Lending>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lending {
    pub is_frozen: bool,
    /// Whether a borrower may be the cause when the driver refuses an allocation.
    pub is_worth_waiting: bool,
}

impl Admission<'_> {
    pub fn give(&mut self, token: &Token, spec: ContainerSpec) -> FileAction {
        self.given.insert(token.clone(), spec.limits.clone());
        FileAction::WriteSpec(token.clone(), spec)
    }

    /// It stays so across a restart of its containers, and across a reboot.
    pub fn is_admitted(&self, uid: &Uid) -> bool {
        let mut entries = self.node_pods.checkpoint.own.iter();
        entries.any(|it| it.pod == *uid && self.given.contains_key(&it.token))
            || self.cutting.contains(uid)
            || self.node_pods.pods.get(uid).is_some_and(|pod| {
                let assignment = pod::assignment(pod).and_then(Result::ok).unwrap_or_default();
                pod::has_used_gpus(pod, |name| assignment.containers.contains_key(name))
            })
    }

    /// Whether it has been let in, by us or by another device plugin, and its pod is still there.
    pub fn is_resident(&self, uid: &Uid, holder: &Holder) -> bool {
        match holder.kind {
            HolderKind::AdoptedPod => true,
            HolderKind::Pod => self.is_admitted(uid),
            HolderKind::Claim => self.node_pods.claimants().any(|(token, ..)| token.uid() == *uid),
            HolderKind::DeletedPod => false,
        }
    }

    /// A card that has no room for `own` beside all that are on it, and whether room will come by
    /// itself, as some of those have lost their pods.
    pub fn card_in_the_way(&self, own: &Allocation, uid: Option<&Uid>) -> Option<(DeviceId, bool)> {
        let is_there = |other: &Uid, it: &Holder| {
            Some(other) != uid && (it.kind != HolderKind::Pod || self.is_admitted(other))
        };
        let card = self.account.overbooked_by(own, is_there)?;
        let stays = |other: &Uid, it: &Holder| Some(other) != uid && self.is_resident(other, it);
        let lasting = self.account.overbooked_by(own, stays);
        Some((lasting.unwrap_or(card).clone(), lasting.is_none()))
    }
}

/// The containers that still run, though their pods are gone, and the limits that they have. The
/// scheduler has given their room away by then, so the next container waits for them here.
pub fn deleted_pods(state: &State) -> (Vec<(Uid, Holder)>, Vec<Limits>) {
    let Observed { node_pods, limits, running, .. } = &state.observed;
    let orphans =
        state.orphans().filter(|token| running.iter().any(|it| it.0.as_ref() == Some(token)));
    let own: Vec<_> = orphans.filter_map(|token| Some((token, limits.get(token)?))).collect();
    let load = |CardLimit { id, memory_mib, compute_thousandths, .. }: &CardLimit| {
        let (id, cap) = (DeviceId(id.clone()), Mib(*memory_mib));
        let memory = state.hardware.device(&id).map_or(cap, |it| it.booked_for(cap));
        (id, Load::from(Share::new(memory, Compute(*compute_thousandths))))
    };
    let by_limits =
        own.iter().map(|(token, it)| (token.uid(), it.cards.iter().map(load).collect()));
    let adopted = state.adopted.clone().into_iter();
    let adopted = adopted.filter(|(uid, _)| {
        !node_pods.pods.contains_key(uid) && running.iter().any(|it| it.1.are_of(uid))
    });
    let holders =
        by_limits.chain(adopted).map(|(uid, it)| (uid, Holder::new(HolderKind::DeletedPod, it)));
    (holders.collect(), own.iter().map(|(_, it)| Limits::clone(it)).collect())
}

/// An adopted pod has no files of ours, so only this tells what it held once it is deleted.
pub fn remember_adopted(state: &mut State, account: &NodeAccount) {
    let is_adopted = |uid, holder: &Holder| match holder.kind {
        HolderKind::DeletedPod => state.adopted.contains_key(uid),
        kind => kind == HolderKind::AdoptedPod,
    };
    let adopted = account.holders().filter(|(uid, holder)| is_adopted(*uid, holder));
    state.adopted = adopted.map(|(uid, it)| (uid.clone(), it.allocation.clone())).collect();
}
