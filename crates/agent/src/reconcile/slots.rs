//! What the device plugin is to list.

use std::collections::BTreeMap;

use aliquot_cluster::pod;
use aliquot_model::{HolderKind, NodeAccount};

use super::action::{Action, Job};
use super::pace::{Clock, RETRY};
use super::state::State;
use crate::kubelet::slots::{self, Offer};
use crate::node_pods::NodePods;

pub fn offer(
    state: &mut State,
    account: &NodeAccount,
    clock: &mut Clock,
    actions: &mut Vec<Action>,
) -> Offer {
    let amounts = inherited_amounts(state, clock, actions);
    state.retirement.advance(amounts, clock.now);
    let (node_pods, hardware) = (&state.observed.node_pods, &state.offered);
    let foreign = node_pods.foreign().map(|it| (&it.resource, &it.ids));
    let held = node_pods.own().map(|it| (&it.resource, &it.slots)).chain(foreign);
    let pods = account
        .holders()
        .filter(|(_, it)| matches!(it.kind, HolderKind::Pod | HolderKind::AdoptedPod));
    let booked = |id: &_| pods.clone().map(|(_, it)| it.allocation.on(id).slots).sum();
    let amounts = state.retirement.served(clock.now);
    Offer {
        tripwire: hardware.runtime.as_ref().is_none_or(|runtime| runtime.is_containerd),
        resources: slots::offer(&node_pods.dialects, &hardware.inventory(), held, booked, &amounts),
    }
}

/// The amounts that the kubelet takes for a plugin's, and whether each must still be served.
fn inherited_amounts(
    state: &mut State,
    clock: &mut Clock,
    actions: &mut Vec<Action>,
) -> BTreeMap<String, bool> {
    let NodePods { dialects, pods, checkpoint, .. } = &*state.observed.node_pods;
    let is_asked = |amount: &str| {
        pods.values().any(|pod| pod::extended_resources(pod).any(|name| name == amount))
    };
    let registered = checkpoint.registered.iter().filter(|it| dialects.is_amount(it));
    let mut amounts: BTreeMap<_, _> = registered.map(|it| (it.clone(), is_asked(it))).collect();
    let entries = checkpoint.foreign.iter().filter(|it| dialects.is_amount(&it.resource));
    let (live, ended): (Vec<_>, Vec<_>) = entries.partition(|it| pods.contains_key(&it.pod));
    amounts.extend(live.iter().map(|it| (it.resource.clone(), true)));
    if ended.iter().any(|it| amounts.get(&it.resource) != Some(&true)) {
        actions.extend(
            state.clearing.start(RETRY, clock).then_some(Action::Start(Job::DropEndedEntries)),
        );
        // A resource is served for as long as the kubelet keeps an entry of it.
        amounts.extend(
            ended
                .iter()
                .filter(|_| state.clearing.has_failed)
                .map(|it| (it.resource.clone(), true)),
        );
    }
    amounts
}
