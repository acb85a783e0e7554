//! What the cards must become, for the pods that have been let in.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::node;
use aliquot_model::hardware::cuts::Cut;
use aliquot_model::{DeviceId, Holder, HolderKind, Mode, Uid, Vendor};

use super::admission::Admission;
use super::containers::has_room;
use super::pace::{Clock, PERIOD};
use super::state::State;
use crate::cutting::demand::Demand;

/// An instance is cut as soon as its pod is known, while the kubelet still pulls the image.
pub fn demand(state: &mut State, admission: &mut Admission, clock: &mut Clock) -> Demand {
    let (account, recorded) = (admission.account, &admission.hardware.cut.instances);
    let mut demand = Demand { drained: drained(state, admission, clock), ..Demand::default() };
    for (uid, Holder { kind, allocation, .. }) in account.holders() {
        let is_let_in = || {
            *kind == HolderKind::Claim
                || admission.is_admitted(uid)
                || has_room(allocation, admission).is_ok()
        };
        if allocation.places().next().is_none() || !is_let_in() {
            continue;
        }
        admission.cutting.insert(uid.clone());
        let cut =
            |(card, place): (&DeviceId, _)| Cut { card: card.clone(), place, pod: uid.clone() };
        demand.wanted.extend(allocation.places().map(cut));
        if allocation.places().map(cut).any(|own| recorded.iter().all(|(it, _)| *it != own)) {
            demand.unrecorded.extend(given(uid, admission).map(|id| (uid.clone(), id)));
        }
    }
    // A container that outlived its instance could open the next one, by the same device nodes.
    let has_ended = |uid: &&Uid| {
        !admission.node_pods.pods.contains_key(uid)
            && account.holder(uid).is_none()
            && admission.node_pods.damaged_claims.iter().all(|it| it.uid() != **uid)
            && !state.observed.running.iter().any(|it| it.1.are_of(uid))
    };
    demand.ended = recorded.iter().map(|(it, _)| &it.pod).filter(has_ended).cloned().collect();
    // Whatever the rule, as the next discovery may be the first with a new one.
    let cards = admission.hardware.gpus.iter().map(|it| &it.device);
    let cards =
        cards.filter(|it| it.vendor == Vendor::Nvidia && !it.is_instance()).map(|it| &it.id);
    let is_needed_uncut =
        |id: &&DeviceId| account.load(id).has_shares() || account.unaccounted().is_some();
    demand.uncut = cards.filter(is_needed_uncut).cloned().collect();
    demand
}

/// Whether the discovery that is under way may turn MIG on, not knowing that the card has a share.
pub fn may_be_taken_away(state: &State, card: &DeviceId) -> bool {
    let (_, Some(Ok(settings)), Some(demand)) = &state.discovered_for else { return false };
    state.discovery.is_running()
        && !demand.uncut.contains(card)
        && state.hardware.gpu(card).is_some_and(|it| settings.cutting(&it.device).is_some())
}

/// The devices in the limits files of a pod's containers, or in that of a claim.
fn given(holder: &Uid, admission: &Admission) -> impl Iterator<Item = DeviceId> {
    let of_pod = admission.node_pods.own().filter(move |it| it.pod == *holder).map(|it| &it.token);
    let of_claim =
        admission.node_pods.claims.iter().map(|it| &it.0).filter(|it| it.uid() == *holder);
    let limits = of_pod.chain(of_claim).filter_map(|it| admission.given.get(it));
    limits.flat_map(|it| &it.cards).map(|it| DeviceId(it.id.clone()))
}

/// The wait is for a pod that was bound just before the scheduler saw the card drain.
fn drained(state: &mut State, admission: &Admission, clock: &mut Clock) -> BTreeSet<DeviceId> {
    let mut since = BTreeMap::new();
    if state.hardware.gpus.iter().any(|it| it.device.mode == Mode::Draining) {
        let Admission { account, .. } = admission;
        let (node, is_known) = (&state.observed.node, account.unaccounted().is_none());
        let (published, offered) =
            (node::inventory(&node.metadata).unwrap_or_default(), state.slices.offered(node));
        for device in
            published.devices.into_iter().filter(|it| it.mode == Mode::Draining && is_known)
        {
            if account.load(&device.id).is_idle() && !offered.contains(&device.id) {
                let first = state.empty_since.get(&device.id).copied().unwrap_or(clock.now);
                since.insert(device.id, first);
            }
        }
    }
    state.empty_since = since;
    let due = state.empty_since.iter().filter(|(_, since)| clock.has_reached(**since + PERIOD));
    due.map(|(id, _)| id.clone()).collect()
}

/// The pods that have been let in by a cut, before any container of theirs has its spec.
pub fn let_in(state: &State) -> BTreeSet<Uid> {
    let wanted = state.demand.iter().flat_map(|it| &it.wanted);
    let recorded = state.hardware.cut.instances.iter().map(|(cut, _)| cut);
    wanted.chain(recorded).map(|it| it.pod.clone()).collect()
}
