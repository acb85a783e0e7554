mod autoscaling;
mod claims;
mod defrag;
mod gangs;
mod head_starts;
mod idle;
mod lending;
mod longest_wait;
mod nominations;
pub mod reservations;
mod simulation;
pub mod unassigned;

use std::time::Instant;

use aliquot_cluster::adoption::peers::GpuContainer;
use aliquot_cluster::adoption::{Adoption, Annotations};
use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::gang::{Membership, Size};
use aliquot_cluster::mobility::Mobility;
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
    let labels = aliquot_cluster::labels::Labels::new([("app", name)]);
    PendingPod::new(PodMeta { labels, ..PodMeta::new(pod) }, request)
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
        mobility: pod
            .meta
            .controller
            .as_ref()
            .map(|_| Mobility { selection: Default::default(), is_tied: false }.into()),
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
    woken(scheduler, Instant::now()).iter().any(|it| it == name)
}

/// The pods that one round of the leader's has kube-scheduler try again.
fn woken(scheduler: &mut SchedulerState, now: Instant) -> Vec<String> {
    let RetryRound { room, mut pods } = scheduler.retry_round(now);
    pods.retain(|pod| scheduler.offer(&pod.uid, &room, now));
    pods.into_iter().chain(scheduler.take_called()).map(|it| it.name).collect()
}

/// Those of one gang, named `GANG-0` and so on.
fn gang(name: &str, size: usize, ask: Ask) -> Vec<PendingPod> {
    let member = |at| {
        let mut pod = pending(&format!("{name}-{at}"), app(ask));
        pod.meta.gang = Some(Membership { name: name.into(), size: Size::Given(size) }.into());
        pod
    };
    (0..size).map(member).collect()
}

/// As kube-scheduler and the API server would. Returns the pod as it is then on `ash`.
fn start(scheduler: &mut SchedulerState, pod: &PendingPod, now: Instant) -> PodState {
    verdict(scheduler, pod.clone(), now).unwrap();
    let state = assigned(pod, "ash", scheduler.bind(&pod.meta.pod.uid, "ash", now).unwrap());
    scheduler.observe_pod(&pod.meta.pod.uid, state.clone(), now);
    state
}

/// kube-scheduler has offered them `ash`, and has put them aside.
fn park(scheduler: &mut SchedulerState, pods: &[PendingPod], now: Instant) {
    park_unasked(scheduler, pods, now);
    pods.iter().for_each(|pod| scheduler.note_offered(&pod.meta.pod.uid, &["ash"], false));
}

/// It has refused them by itself, with no call.
fn park_unasked(scheduler: &mut SchedulerState, pods: &[PendingPod], now: Instant) {
    for pod in pods {
        scheduler.observe_pod(
            &pod.meta.pod.uid,
            PodState::Unbound(PendingPod { parked: true, ..pod.clone() }),
            now,
        );
    }
}

fn leaving(mut state: PodState) -> PodState {
    if let PodState::Assigned { meta, .. } = &mut state {
        meta.is_leaving = true;
    }
    state
}

fn evicted(scheduler: &mut SchedulerState, now: Instant) -> Vec<String> {
    let victims = scheduler.actions(now).into_iter().flat_map(|action| match action {
        Action::Preempt { victims, .. } | Action::Move { pods: victims, .. } => victims,
        Action::EvictFromHalfGang(pod) => vec![pod],
        _ => Vec::new(),
    });
    victims.map(|victim| victim.name).collect()
}
