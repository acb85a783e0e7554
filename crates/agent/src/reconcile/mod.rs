//! Decides all that the agent does. Nothing here reads a clock, a file or the API server.
//!
//! `Allocate` is not told which pod it is for, so the device plugin answers with a fresh token. The
//! kubelet's checkpoint then ties the token to a container, and the token's CDI spec is written
//! from that container's assignment. `PreStartContainer` holds the container back until it is.

pub mod action;
mod admission;
mod answer;
mod burst;
pub mod call;
pub mod cannot_start;
mod caps;
pub mod claims;
mod compute_units;
mod containers;
mod cutting;
pub mod inbox;
pub mod node;
pub mod pace;
mod resize;
mod retirement;
pub mod slices;
mod slots;
pub mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use action::{Action, FileAction, Job};
use admission::Admission;
use aliquot_model::{Check, Health, Mode, NodeAccount, NodeReport, Uid};
use cannot_start::CannotStart;
use node::KubeletFacts;
use pace::{Clock, PERIOD, RETRY};
use state::{Observed, State};

use crate::container::token::Token;
use crate::discovery::runtime::Runtime;

const NO_PLUGIN: &str = "its device plugin is not registered with the kubelet";

/// The actions, in order, and the time by which it must be called again.
pub fn reconcile(state: &mut State, now: Instant) -> (Vec<Action>, Instant) {
    let (clock, mut actions) = (&mut Clock { now, next: now + PERIOD }, Vec::new());
    let (deleted, terminating) = admission::deleted_pods(state);
    let account = state.observed.node_pods.account(&state.hardware, deleted);
    admission::remember_adopted(state, &account);
    offer_cards(state);

    let (node_pods, hardware) = (state.observed.node_pods.clone(), state.offered.clone());
    let given = state.observed.limits.clone();
    let mut admission = Admission {
        node_pods: &node_pods,
        hardware: &hardware,
        account: &account,
        given,
        terminating,
        cutting: cutting::let_in(state),
        used: state
            .observed
            .held
            .keys()
            .filter_map(|it| Some((it.clone(), state.used(&it.0, &it.1)?)))
            .collect(),
        lending: Default::default(),
    };
    let borrowers = burst::tend(state, &mut admission, clock, &mut actions);
    state.demand = Some(cutting::demand(state, &mut admission, clock));
    let facts = match state.observed.checkpoint_error.clone() {
        Some(cause) => KubeletFacts::stuck(state.pod.clone(), &state.observed.node, cause),
        None => {
            let offer = slots::offer(state, &account, clock, &mut actions);
            let counted = node_pods
                .checkpoint
                .registered
                .iter()
                .chain(offer.resources.keys())
                .cloned()
                .collect();
            let is_served = offer.resources.is_empty() || state.observed.is_plugin_registered;
            actions.push(Action::StoreSlots(offer));
            let report = NodeReport {
                pod: state.pod.clone(),
                inherited: node_pods.inherited(&hardware.gpus),
                overbooked: keep_files(state, &mut admission, clock, &mut actions),
                resizes: resize::progress(state, &admission, clock),
                serves_claims: serves_claims(state, clock),
                borrowers,
                idle: state.inspection_found.iter().flat_map(|it| &it.idle).cloned().collect(),
                retiring: state.retirement.retiring(now),
                stuck: state.slots_error.clone().or((!is_served).then(|| NO_PLUGIN.to_owned())),
            };
            KubeletFacts { report, counted }
        }
    };
    if facts.report.stuck.is_some() || !state.retirement.is_over() {
        clock.again_within(RETRY);
    }
    let is_awaited = answer::open_calls(state, &mut admission, clock, &mut actions);

    let update =
        state.publication.start(&node_pods.dialects, &state.observed.node, &hardware, facts, clock);
    let jobs = [
        discover(state, is_awaited, clock),
        update.map(Job::PublishNode),
        serve_claims(state, &account, clock),
        inspect(state, clock),
    ];
    actions.extend(jobs.into_iter().flatten().map(Action::Start));
    (actions, clock.next)
}

/// Holds back the cards that cannot be offered in their mode yet.
fn offer_cards(state: &mut State) {
    let mut hardware = state.hardware.clone();
    let obstacle = hardware.runtime.as_ref().and_then(Runtime::dra_obstacle);
    state.dra_finding = None;
    for device in hardware.gpus.iter_mut().map(|gpu| &mut gpu.device) {
        let is_open = device.mode == Mode::Dra && device.health == Health::Healthy;
        if let Some(why) = obstacle.as_ref().filter(|_| is_open) {
            device.fail(why.clone());
            state.dra_finding = Some(Check::Cdi.found(why, ""));
        }
    }
    state.offered = Arc::new(hardware);
}

/// Writes specs as soon as their tokens are known, because containerd takes a moment to notice a
/// new file, and removes those of ended pods, because it slows down as they pile up. Returns the
/// pods that have no room.
fn keep_files(
    state: &mut State,
    admission: &mut Admission,
    clock: &mut Clock,
    actions: &mut Vec<Action>,
) -> BTreeSet<Uid> {
    let (mut files, mut overbooked, node_pods) = (Vec::new(), BTreeSet::new(), admission.node_pods);
    if admission.hardware.runtime.is_none() {
        return overbooked;
    }
    let mends = state.mended.is_none_or(|it| clock.has_reached(it + PERIOD));
    state.mended = if mends { Some(clock.now) } else { state.mended };
    let has_spec = |token: &Token| state.observed.specs.contains(token);
    // The same refusals reach the pod's events when the kubelet calls.
    let is_elastic = state.is_elastic();
    for entry in node_pods.own().filter(|entry| mends || is_elastic || !has_spec(&entry.token)) {
        match containers::spec(entry, admission) {
            Ok(spec) if admission.given.get(&entry.token).is_some_and(|it| *it != spec.limits) => {
                // The kernel's cap must follow.
                state.has_pod_news = true;
                files.push(admission.give(&entry.token, spec));
            }
            Ok(_) if !mends && has_spec(&entry.token) => {}
            Ok(spec) => files.push(admission.give(&entry.token, spec)),
            Err(CannotStart::Overbooked(_)) => _ = overbooked.insert(entry.pod.clone()),
            Err(_) => {}
        }
    }
    overbooked.extend(claims::overbooked(&state.awaited, admission));
    // No call comes before a claim's container restarts, so its spec is kept current all along.
    for (token, claim) in &node_pods.claims {
        // A reboot has ended its containers, and a kubelet that was reset would never unprepare it.
        if !has_spec(token) && node_pods.claimants().all(|(it, ..)| it != token) {
            files.push(FileAction::ForgetClaim(token.clone()));
        } else if let Ok(spec) = claims::spec(token, claim, admission) {
            files.push(admission.give(token, spec));
        }
    }
    let is_in_use = |token: &Token| {
        node_pods.damaged_claims.contains(token)
            || state.observed.running.iter().any(|it| it.0.as_ref() == Some(token))
    };
    let ended = state.orphans().filter(|token| node_pods.checkpoint.exists && !is_in_use(token));
    actions.extend(
        files.into_iter().chain(ended.cloned().map(FileAction::RemoveFiles)).map(Action::File),
    );
    overbooked
}

/// A change to the Node, the settings or the demand, and the passing of time, call for the same look.
fn discover(state: &mut State, is_awaited: bool, clock: &mut Clock) -> Option<Job> {
    let Observed { node, settings, .. } = &state.observed;
    let inputs = (node.metadata.resource_version.clone(), settings.clone(), state.demand.clone());
    let pause = if is_awaited || inputs != state.discovered_for { Duration::ZERO } else { PERIOD };
    state.discovery.start(pause, clock).then(|| {
        state.discovered_for = inputs;
        Job::Discover(state.circumstances())
    })
}

fn inspect(state: &mut State, clock: &mut Clock) -> Option<Job> {
    let pause = if state.has_pod_news { RETRY } else { PERIOD };
    let is_due = state.observed.checkpoint_error.is_none() && state.inspection.start(pause, clock);
    state.has_pod_news &= !is_due;
    is_due.then(|| Job::Inspect(state.usage.idle.clone()))
}

fn serves_claims(state: &State, clock: &mut Clock) -> bool {
    let has_cdi = state.hardware.runtime.as_ref().is_some_and(|it| it.dra_obstacle().is_none());
    has_cdi && state.slices.is_served(&state.observed.node, clock)
}

fn serve_claims(state: &mut State, account: &NodeAccount, clock: &mut Clock) -> Option<Job> {
    let Observed { node, node_pods, .. } = &state.observed;
    if state.slices.begin_serving(node, node_pods, clock.now) {
        return Some(Job::ServeDra);
    }
    state.slices.start(node, account, clock).map(Job::PublishSlices)
}
