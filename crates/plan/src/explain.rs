//! Why one pod waits, or is where it is, on the cluster as it stands and but for that pod.

use std::collections::BTreeMap;

use aliquot_cluster::autoscaling::{pool, stand_in};
use aliquot_cluster::elastic::{ResizeState, ResizeStatus};
use aliquot_cluster::node_selection::NodeSelection;
use aliquot_cluster::pod::{self, own_part};
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::{Compute, ContainerAsk, Memory, Packing, Policy, Request};
use aliquot_placement::Placer;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::input::{Input, Readings};
use crate::output::{CardPlan, Refusal, Remedy};
use crate::planner::Planner;
use crate::remedies;
use crate::workload::Phase;

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub snapshot: &'a Snapshot,
    pub rules: &'a Rules,
    pub pod: &'a Pod,
    /// Whether the answer must name no pod of another namespace.
    pub is_tenants: bool,
}

/// Its JSON is a contract with users' programs. The wording of its sentences is not.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Explanation {
    pub namespace: String,
    pub name: String,
    pub waiting: bool,
    pub node: Option<String>,
    pub summary: String,
    /// The gang that it waits with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<String>,
    /// By container.
    pub asks: BTreeMap<String, String>,
    pub containers: BTreeMap<String, Vec<CardPlan>>,
    /// By container, why nothing holds it to its share. Only its node's agent can say.
    pub unenforced: BTreeMap<String, String>,
    /// The nodes that cannot take it, the commonest cause first.
    pub refusals: Vec<Refusal>,
    /// Any one of them would make it fit. The smallest is first.
    pub remedies: Vec<Remedy>,
}

pub fn explain(question: Question, readings: &mut Readings) -> anyhow::Result<Explanation> {
    let Question { snapshot, rules, pod, is_tenants } = question;
    let mut input = Input::new(rules.dialects.clone());
    input.namespaces = snapshot.namespace_labels();
    input.add_cluster(snapshot, Some(pod), readings)?;
    let mut subject =
        input.read_pod(pod).map_err(|flaw| anyhow::anyhow!("{}: {flaw}", pod.name_any()))?;
    // The node of a running pod is compared only with those that the pod could have gone to.
    subject.has_arrived &= !matches!(subject.phase, Phase::Running { .. });
    input.workloads.push(subject.into());
    input.residents += 1;
    let (mut workloads, stage) = Planner::prepare(input);
    let subject = workloads.pop().ok_or_else(|| anyhow::anyhow!("the pod could not be read"))?;
    let mut planner = Planner::new(stage, &rules.config, &workloads);
    planner.names_pods = !is_tenants;
    let (namespace, name, node) =
        (subject.namespace.clone(), subject.name.clone(), subject.node_name.clone());
    let mut it = Explanation { namespace, name, node, ..Explanation::default() };
    let request = match (&subject.phase, &subject.request) {
        (Phase::Ended, _) => Err("has ended, and holds no card".to_owned()),
        (_, Ok(request)) if request.is_empty() => Err("asks for no GPU".to_owned()),
        (_, Ok(request)) => Ok(request),
        (phase, Err(refusal)) => {
            it.waiting = matches!(phase, Phase::New);
            Err(format!("has a request that Aliquot refuses: {refusal}"))
        }
    };
    let request = match request {
        Ok(request) => request,
        Err(summary) => return Ok(Explanation { summary, ..it }),
    };
    it.asks = request.asks.iter().map(|each| (each.container.clone(), spell_ask(each))).collect();
    it.waiting = matches!(subject.phase, Phase::New);
    let attempt =
        planner.attempt(&subject, request, subject.node_name.clone().filter(|_| it.waiting));
    let is_open = |name: &str| {
        attempt.reaches(name) && planner.nodes.get(name).is_some_and(|host| attempt.is_open(host))
    };
    let open = planner.cluster.nodes().filter(|(name, _)| is_open(name));
    let roomy = Placer::new(request, rules.config.placement, &planner.cluster).rank(open);
    it.refusals = planner.refusals(&attempt);
    if let Some(own) = it.node.as_ref().filter(|_| !it.waiting) {
        it.refusals.iter_mut().for_each(|refusal| refusal.nodes.retain(|node| node != own));
        it.refusals.retain(|refusal| !refusal.nodes.is_empty());
    }
    it.summary = match (&subject.phase, &it.node, roomy.first()) {
        (Phase::Running { assignment, .. }, Some(node), _) => {
            it.containers = planner.cards(node, assignment.clone());
            let resize = match aliquot_cluster::object::record(&pod.metadata) {
                Some(Ok(ResizeStatus { state: ResizeState::Deferred, reason, .. })) => {
                    format!(". A resize of it waits: {reason}")
                }
                _ if assignment.revision() > 0 => ". It has been resized since".to_owned(),
                _ => String::new(),
            };
            placed(
                pod,
                rules,
                request.constraints.policy.or(rules.config.placement),
                node,
                &roomy,
                subject.has_preferences,
            ) + &resize
        }
        (_, _, Some(node)) => {
            format!("waits, though {node} has room for it: {}", holdup(pod, snapshot, rules))
        }
        _ if let Some(node) = pod::nomination(pod).node() => {
            format!(
                "waits for the pods that it has preempted on {node} to end, and their room is kept for it"
            )
        }
        _ => {
            it.remedies = remedies::find(&mut planner, &attempt, &workloads);
            let more = remedies::beyond_any_card(&planner, request)
                .into_iter()
                .chain(growth(pod, request, snapshot, rules));
            let more: String = more.map(|it| format!(". {it}")).collect();
            attempt.only.as_ref().map_or(format!("waits, as no node can take it{more}"), |node| {
                format!("is tied to {node}, and waits for cards there")
            })
        }
    };
    Ok(it)
}

fn placed(
    pod: &Pod,
    rules: &Rules,
    policy: Policy,
    node: &str,
    roomy: &[&str],
    has_preferences: bool,
) -> String {
    let scheduler = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_ref());
    let policy = match policy.node {
        None if policy.links_first => "topology-aware",
        None => "headroom",
        Some(Packing::Binpack) => "binpack",
        Some(Packing::Spread) => "spread",
    };
    let why = match (roomy.iter().position(|it| *it == node), roomy.len()) {
        _ if pod::assignment(pod).is_none() => {
            "another stack placed it, and Aliquot has adopted its cards".to_owned()
        }
        _ if !scheduler.is_some_and(|it| rules.config.profiles.contains(it)) => {
            "it got there by its nodeName or another scheduler, and Aliquot picked only its cards"
                .to_owned()
        }
        (None, _) => "that node would not take it today".to_owned(),
        (Some(_), 1) => "no other node has room for it".to_owned(),
        (Some(rank), count) => format!(
            "of the {count} nodes with room for it today, the {policy} policy ranks that one {}{}",
            if rank == 0 {
                "first".to_owned()
            } else {
                format!("number {}, and {} first", rank + 1, roomy[0])
            },
            if has_preferences { ", but the pod's own preferences come before that" } else { "" },
        ),
    };
    format!("is on {node}: {why}")
}

/// Whether an autoscaler is asked for a node that the pod could use. `None` with no pool.
fn growth(pod: &Pod, request: &Request, snapshot: &Snapshot, rules: &Rules) -> Option<String> {
    let selection = NodeSelection::of(pod.spec.as_ref().filter(|_| !rules.pools.is_empty())?);
    let open = pool::choices(&rules.pools, &selection);
    let names = |fits: bool| -> Vec<_> {
        let pools = open.iter().filter(|(pool, _)| pool.could_hold(request) == fits);
        pools.map(|(pool, _)| pool.name.as_str()).collect()
    };
    let (fitting, small) = (names(true), names(false).join(", "));
    let asking = snapshot.pods.iter().find_map(|it| {
        let pool = it.labels().get(stand_in::LABEL).filter(|it| fitting.contains(&it.as_str()))?;
        Some((pool, pod::reference(it)))
    });
    Some(match (asking, fitting.first()) {
        (Some((pool, it)), _) => format!(
            "The pool {pool} could, and the stand-in {}/{} asks the autoscaler for a node of it",
            it.namespace, it.name
        ),
        (None, Some(pool)) => format!(
            "The pool {pool} could, but no node is asked for. If docs/autoscaling.md names no cause that applies, see the scheduler's log"
        ),
        _ if open.is_empty() => {
            "Its selectors, or taints that it does not tolerate, rule out every pool".to_owned()
        }
        _ => format!("Nor could an empty node of a pool that is open to it ({small})"),
    })
}

/// For a pod that fits.
fn holdup(pod: &Pod, snapshot: &Snapshot, rules: &Rules) -> String {
    let spec = pod.spec.clone().unwrap_or_default();
    let scheduler = spec
        .scheduler_name
        .filter(|it| !rules.config.profiles.contains(it) && spec.node_name.is_none());
    match (spec.scheduling_gates.iter().flatten().next(), scheduler, pod::last_refusal(pod)) {
        (Some(blocked), ..) => format!("the scheduling gate {} holds it back", blocked.name),
        (_, Some(name), _) => format!("its scheduler is {name}, not Aliquot"),
        _ if !snapshot.component("scheduler").any(pod::is_ready) => {
            "no replica of Aliquot's scheduler is ready; run `aliquot doctor`".to_owned()
        }
        (.., Some(refusal)) => format!("its last attempt ended with {:?}", own_part(refusal)),
        _ => "it is yet to be tried".to_owned(),
    }
}

fn spell_ask(ContainerAsk { ask, .. }: &ContainerAsk) -> String {
    let kind = ask.profile.map_or(format!("{} card", ask.vendor), |it| it.resource(ask.vendor));
    let memory = match ask.memory {
        Memory::Amount(amount) => amount.to_string(),
        Memory::Percent(percent) => format!("{percent}% of the memory"),
    };
    match ask.compute {
        _ if ask.is_whole() => format!("{} × {kind}, whole", ask.count),
        Compute::NONE => format!("{} × {kind}, with {memory}", ask.count),
        compute => format!("{} × {kind}, with {memory} and {compute} of the compute", ask.count),
    }
}
