mod autoscaling;
mod nominations;
pub mod reservations;
mod simulation;
pub mod unassigned;

use std::time::Instant;

use aliquot_cluster::adoption::peers::GpuContainer;
use aliquot_cluster::adoption::{Adoption, Annotations};
use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::pod_state::{PendingPod, PodMeta, PodRef, PodState, UnassignedPod};
use aliquot_model::fixtures::{app, cards, share, whole};
use aliquot_model::{Ask, Assignment, Compute, Grant, Mib, NodeReport, Request, Share, Uid};
use aliquot_placement::Placement;

use super::rejection::Rejection;
use super::store::SchedulerState;
use super::*;

fn uid(name: &str) -> Uid {
    Uid(name.into())
}

fn pending(name: &str, request: Request) -> PendingPod {
    let pod = PodRef { uid: uid(name), namespace: "default".into(), name: name.into() };
    let labels = aliquot_cluster::budget::Labels::new([("app", name)]);
    PendingPod {
        meta: PodMeta { pod, priority: 0, created: 0, labels, is_leaving: false, is_daemon: false },
        request,
        resources: Vec::new(),
        is_foreign: false,
        parked: false,
        has_preferences: false,
        may_preempt: true,
        nomination: Default::default(),
        selection: Some(Default::default()),
    }
}

fn ranked(name: &str, priority: i32, ask: Ask) -> PendingPod {
    let mut pod = pending(name, app(ask));
    pod.meta.priority = priority;
    pod
}

/// The pod on `node`, with no assignment and no peer's record.
fn unassigned(pending: PendingPod, node: &str, has_run: bool) -> PodState {
    let gpu_container = |(position, (name, role)): (usize, (&str, _))| GpuContainer {
        name: name.into(),
        role,
        position,
        resources: vec!["nvidia.com/gpu".into()],
        has_run,
    };
    let gpu_containers = pending.request.containers().enumerate().map(gpu_container).collect();
    let (name, request) = (pending.meta.pod.name.clone(), pending.request.clone());
    let adoption =
        Adoption::read(&Dialects::default(), name, gpu_containers, request, &Annotations::new());
    let unassigned = UnassignedPod { node: node.into(), pending, refusal: None, adoption };
    PodState::Unassigned(Box::new(unassigned))
}

fn assigned(pod: &PendingPod, node: &str, assignment: Assignment) -> PodState {
    let holder = Placement { node: node.into(), assignment }.holder(&pod.request);
    PodState::Assigned {
        node: node.into(),
        holder,
        meta: pod.meta.clone(),
        request: pod.request.clone(),
    }
}

/// The pod with `memory` of a card of `ash`.
fn running(name: &str, priority: i32, card: usize, memory: u64) -> PodState {
    let device = &cards(&vec![memory; card + 1]).devices[card];
    let own = Share { memory: Mib(memory), compute: Compute::NONE, ..Share::whole(device) };
    let containers = [("c0".into(), vec![Grant { id: device.id.clone(), share: own }])].into();
    assigned(&ranked(name, priority, share(memory, 0)), "ash", Assignment { containers })
}

/// A state with the one node `ash`.
fn ash(sizes: &[u64]) -> (SchedulerState, Instant) {
    let (mut scheduler, now) = (SchedulerState::default(), Instant::now());
    scheduler.observe_node("ash", Ok(cards(sizes)), NodeReport::default(), now);
    (scheduler, now)
}

fn verdict(scheduler: &mut SchedulerState, pod: PendingPod, now: Instant) -> Result<(), Rejection> {
    scheduler.filter(pod, &["ash"], now).map(drop).map_err(|mut all| all.remove(0))
}

fn is_offered_room(scheduler: &mut SchedulerState, name: &str) -> bool {
    let RetryRound { room, pods } = scheduler.retry_round();
    pods.iter().any(|pod| pod.name == name && scheduler.would_fit(&pod.uid, &room))
}
