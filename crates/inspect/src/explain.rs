//! Why a pod waits, or what it has. For a claim that kube-scheduler allocates, this tells only what
//! the cards' amounts show.

use std::collections::BTreeMap;

use aliquot_cluster::claim::{self, Claimant, Unready, Use, Wanted};
use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::node;
use aliquot_cluster::pod::{self, own_part};
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::view::{CardView, NodeView};
use aliquot_model::{Compute, Vendor};
use aliquot_plan::output::CardPlan;
use aliquot_plan::{Explanation, Question, Readings, Refusal};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::overview::Overview;

pub fn explain(question: Question, readings: &mut Readings) -> anyhow::Result<Explanation> {
    let Question { snapshot, rules, pod, .. } = question;
    let is_plain = |it: &Claimant| {
        let claims = snapshot.claims_of(pod);
        let find = |name: &str| claims.iter().find(|it| it.0.claim == name).map(|it| it.1);
        let is_shared = |name: &str| {
            let others = snapshot
                .pods
                .iter()
                .filter(|it| it.namespace() == pod.namespace() && it.uid() != pod.uid());
            others.flat_map(|it| claim::entries(it)).any(|it| it.claim.as_deref() == Some(name))
        };
        let mut named = it
            .entries
            .iter()
            .filter(|it| it.template.is_none())
            .filter_map(|it| it.claim.as_deref());
        it.waits()
            && it.with_claims(find).is_ok_and(|it| it.tied_to.is_none())
            && !named.any(is_shared)
    };
    let Some(claimant) = Claimant::read(&rules.dialects, pod) else {
        return aliquot_plan::explain(question, readings);
    };
    let ours = claimant
        .entries
        .iter()
        .filter_map(|it| Some((&*it.name, &snapshot.claim(pod, it.claim.as_ref()?)?.spec)));
    let ours = Vec::from_iter(ours);
    // A pod that waits with no claim of ours may have misspelt its class or its template.
    let is_by_claims = !ours.is_empty() || claimant.node.is_none();
    let mut it = match is_by_claims && !claimant.has_limits && !is_plain(&claimant) {
        true => of_claims(snapshot, &rules.dialects, pod, &claimant),
        false => aliquot_plan::explain(question, readings)?,
    };
    let mistakes = claim::mistakes(&claimant, &ours);
    it.summary.extend(mistakes.iter().map(|it| format!(". Also, {it}")));
    Ok(it)
}

fn of_claims(
    snapshot: &Snapshot,
    dialects: &Dialects,
    pod: &Pod,
    claimant: &Claimant,
) -> Explanation {
    let all = Vec::from_iter(claimant.claims().filter_map(|it| snapshot.claim(pod, it)));
    let (who, node) = (pod::reference(pod), pod::node_name(pod).map(String::from));
    let mut it = Explanation { namespace: who.namespace, name: who.name, ..Explanation::default() };
    let home = snapshot.nodes.iter().find(|it| Some(it.name_any()) == node);
    let inventory = home.and_then(|it| node::inventory(&it.metadata).ok()).unwrap_or_default();
    let (mut unmet, is_own_work) = (Vec::new(), all.iter().all(|it| claim::is_own_work(it)));
    for (Use { container, claim: name, request }, claim) in snapshot.claims_of(pod) {
        let mut asks: Vec<_> = claim::wanted(&claim.spec).iter().map(spell).collect();
        asks.extend(asks.is_empty().then(|| "a GPU of another DeviceClass".to_owned()));
        let all = it.asks.entry(container.to_owned()).or_default();
        *all += &format!(
            "{}{} by the claim {name}",
            if all.is_empty() { "" } else { "; " },
            asks.join(", and ")
        );
        let describe = |grant| CardPlan::new(grant, &inventory.devices);
        if node.is_some() {
            let grants = claim::read(claim, &inventory.devices).grants(request).into_iter();
            it.containers.entry(container.to_owned()).or_default().extend(grants.map(describe));
        } else if claim::node(claim).is_none() {
            unmet.extend(claim::wanted(&claim.spec));
        }
    }
    it.summary = match (&node, pod::last_refusal(pod)) {
        (Some(node), _) if !all.iter().all(|it| claim::is_allocated(it)) => format!(
            "is tied to {node}, so no scheduler allocates its claims. Use a nodeSelector in place of its nodeName"
        ),
        (Some(node), _) if is_own_work => format!("is on {node}: Aliquot allocated its claims"),
        (Some(node), _) => {
            format!("is on {node}: kube-scheduler allocated its claims, by first fit")
        }
        (None, None) => "waits for its claims, and is yet to be tried".to_owned(),
        (None, Some(refusal)) => {
            format!("waits for its claims: its last attempt ended with {:?}", own_part(refusal))
        }
    };
    if node.is_none() && !claimant.is_routed && !unmet.is_empty() {
        let why = match claimant.with_claims(|it| snapshot.claim(pod, it)) {
            Err(Unready::Left(why)) => format!(", as {why}"),
            _ => String::new(),
        };
        it.summary += &format!(
            ". They are left to kube-scheduler{why}. It sees no card that a pod with limits is on"
        );
    }
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for mut view in Overview::new(snapshot, dialects).nodes {
        // An operator's words may name another tenant.
        view.cards.iter_mut().for_each(|it| it.cordon_reason = None);
        if let Some(cause) = unmet.iter().find_map(|wanted| shortfall(wanted, &view)) {
            causes.entry(cause).or_default().push(view.name);
        }
    }
    it.refusals = Refusal::ranked(causes);
    Explanation { waiting: node.is_none(), node, ..it }
}

fn spell(Wanted { class, count, memory, compute, .. }: &Wanted) -> String {
    let memory = memory.map_or("all its memory".to_owned(), |it| it.to_string());
    let compute = compute.map(|it| format!(" and {it} of the compute")).unwrap_or_default();
    format!("{count} × {class}, with {memory}{compute}")
}

fn shortfall(wanted: &Wanted, node: &NodeView) -> Option<String> {
    let is_of_class = |card: &&CardView| {
        let is_instance = card.vendor == Vendor::Nvidia && card.profile.is_some();
        card.vendor == wanted.vendor && is_instance == (wanted.class == claim::MIG_CLASS)
    };
    let cards = || node.cards.iter().filter(is_of_class);
    let Some(best) = cards().max_by_key(|card| (card.free.memory, card.hindrance().is_none()))
    else {
        return Some(format!("it has no card of the class {}", wanted.class));
    };
    let has_room = |card: &&CardView| {
        card.free.memory >= wanted.memory.unwrap_or(card.memory)
            && card.free.compute >= wanted.compute.unwrap_or(Compute::NONE)
    };
    let (count, free) = (cards().filter(has_room).count(), best.free);
    let cause = match node.closed.clone().or(best.hindrance().map(|it| format!("its card is {it}")))
    {
        Some(why) => why,
        None if count > 0 => format!("only {count} of its cards has room"),
        None => format!(
            "its roomiest card has {} and {} of the compute free",
            free.memory, free.compute
        ),
    };
    (count < wanted.count as usize).then_some(cause)
}
