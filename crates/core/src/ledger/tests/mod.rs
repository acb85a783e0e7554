mod nominations;
mod promises;
mod simulation;
mod strays;

use super::*;
use crate::adoption::{Annotations, Asker, Legacy};
use crate::assignment::{Assignment, Grant, Share};
use crate::dialect::Dialects;
use crate::fixtures::{app, cards, share, whole};
use crate::request::Ask;
use crate::units::{Compute, Mib};

fn uid(name: &str) -> PodUid {
    PodUid(name.into())
}

fn applicant(name: &str, request: Request) -> Applicant {
    let pod = PodRef { uid: uid(name), namespace: "default".into(), name: name.into() };
    let labels = crate::requirement::Labels::new([("app", name)]);
    Applicant {
        standing: Standing { pod, priority: 0, created: 0, labels, is_leaving: false },
        request,
        resources: Vec::new(),
        is_foreign: false,
        parked: false,
        has_preferences: false,
        may_preempt: true,
        nominated: None,
    }
}

fn ranked(name: &str, priority: i32, ask: Ask) -> Applicant {
    let mut pod = applicant(name, app(ask));
    pod.standing.priority = priority;
    pod
}

/// The pod on `node`, with no assignment and no peer's record.
fn stray(applicant: Applicant, node: &str, has_run: bool) -> PodState {
    let asker = |(position, (name, role)): (usize, (&str, _))| Asker {
        name: name.into(),
        role,
        position,
        resources: vec!["nvidia.com/gpu".into()],
        has_run,
    };
    let askers = applicant.request.containers().enumerate().map(asker).collect();
    let (name, request) = (applicant.standing.pod.name.clone(), applicant.request.clone());
    let legacy = Legacy::read(&Dialects::default(), name, askers, request, &Annotations::new());
    let stray = Stray { node: node.into(), applicant, refusal: None, legacy };
    PodState::Unassigned(Box::new(stray))
}

fn assigned(pod: &Applicant, node: &str, assignment: Assignment) -> PodState {
    let holding = Placement { node: node.into(), assignment }.holding(&pod.request);
    PodState::Assigned {
        node: node.into(),
        holding,
        standing: pod.standing.clone(),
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

/// A ledger with the one node `ash`.
fn ash(sizes: &[u64]) -> (Ledger, Instant) {
    let (mut ledger, now) = (Ledger::default(), Instant::now());
    ledger.observe_node("ash", Ok(cards(sizes)), Report::default(), now);
    (ledger, now)
}

fn verdict(ledger: &mut Ledger, pod: Applicant, now: Instant) -> Result<(), Rejection> {
    ledger.filter(pod, &["ash"], now).map(drop).map_err(|mut all| all.remove(0))
}

fn is_offered_room(ledger: &mut Ledger, name: &str) -> bool {
    let RetryRound { room, pods } = ledger.retry_round();
    pods.iter().any(|pod| pod.name == name && ledger.would_fit(&pod.uid, &room))
}
