//! How long the scheduler's state takes to find room for a large gang. It needs no control plane.

use std::time::Instant;

use aliquot_cluster::gang::{Membership, Size};
use aliquot_cluster::labels::Labels;
use aliquot_cluster::node_selection::NodeTraits;
use aliquot_cluster::pod_state::{PendingPod, PodMeta, PodRef, PodState};
use aliquot_model::fixtures::{app, cards, share, whole};
use aliquot_model::{Ask, Config, NodeReport, Uid};
use aliquot_placement::Placement;
use aliquot_scheduler::state::rejection::Rejection;
use aliquot_scheduler::state::store::SchedulerState;
use anyhow::{Context, ensure};
use xtask::workload::Shape;

const NODES: usize = 5000;
const MEMBERS: usize = 512;

fn pod(name: String, ask: Ask) -> PendingPod {
    let pod = PodRef { uid: Uid(name.as_str().into()), namespace: "default".into(), name };
    PendingPod::new(PodMeta::new(pod), app(ask))
}

/// Racks of 18 nodes in four zones, with so many pods for each node.
fn fleet(names: &[&str], pods: usize) -> anyhow::Result<SchedulerState> {
    let (config, now) = (Config::default(), Instant::now());
    let mut state = SchedulerState::new(&config);
    for (at, name) in names.iter().enumerate() {
        let domains = [at / 18, at * 4 / NODES].map(|it| it.to_string());
        let labels = Labels::new(
            config.teams.gang_topology.iter().zip(&domains).map(|(key, it)| (&**key, &**it)),
        );
        state.observe_node(name, Ok(cards(&[Shape::CARD.0; 8])), NodeReport::default(), now);
        state.observe_traits(name, Some(NodeTraits { labels, taints: Vec::new() }));
    }
    for at in 0..pods * NODES {
        let Shape { cards, thousandths, .. } = Shape::nth(at);
        let ask = Ask { count: cards.try_into()?, ..share(Shape::memory(thousandths).0, 0) };
        let (pod, node) = (pod(format!("p{at}"), ask), names[at / pods]);
        if state.filter(pod.clone(), &[node], now).is_ok() {
            let (PendingPod { meta, request, .. }, node) = (pod, node.to_owned());
            let assignment = state.bind(&meta.pod.uid, &node, now)?;
            let (holder, uid) = (
                Placement { node: node.clone(), assignment }.holder(&request),
                meta.pod.uid.clone(),
            );
            state.observe_pod(
                &uid,
                PodState::Assigned { node, holder, meta, request, mobility: None },
                now,
            );
        }
    }
    Ok(state)
}

pub fn run() -> anyhow::Result<()> {
    let names: Vec<_> = (0..NODES).map(|at| format!("n{at:04}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    println!("| A gang of {MEMBERS} on {NODES} nodes | ms |\n|---|---|");
    for (case, pods, ask, priority) in [
        ("Whole nodes, on an empty fleet", 0, whole(8), 0),
        ("Quarters of a card, beside 10 pods a node", 10, share(Shape::CARD.0 / 4, 0), 0),
        ("Whole nodes, by preempting 20 pods a node", 20, whole(8), 1),
    ] {
        let (mut state, now) = (fleet(&names, pods)?, Instant::now());
        let mut members: Vec<_> = (0..MEMBERS).map(|at| pod(format!("member-{at}"), ask)).collect();
        for member in &mut members {
            member.meta.gang =
                Some(Membership { name: "large".into(), size: Size::Given(MEMBERS) }.into());
            member.meta.priority = priority;
            state.observe_pod(&member.meta.pod.uid, PodState::Unbound(member.clone()), now);
        }
        let began = Instant::now();
        let verdict = state.filter(members.pop().context("it has no member")?, &names, now);
        println!("| {case} | {} |", began.elapsed().as_millis());
        ensure!(
            verdict.map_or_else(|all| all.contains(&Rejection::Nominated), |_| true),
            "it found no room"
        );
    }
    Ok(())
}
