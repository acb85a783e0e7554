//! Stands in for kube-scheduler's scores, with its own weights.

use std::collections::HashSet;

use aliquot_model::Host;
use aliquot_placement::kube_scheduler;

use crate::neighbours::{AffinityCheck, DomainCounts};
use crate::node_filters::{Needs, PlannedNode};
use crate::pod_affinity::Demand;

const TOP: i64 = 100;

/// Those of `nodes` that the pod likes best. The packing policy chooses among them.
pub fn favourites<'a>(
    nodes: &[&'a PlannedNode],
    needs: &Needs,
    affinity: &AffinityCheck,
) -> HashSet<&'a str> {
    let each =
        |raw: &dyn Fn(&PlannedNode) -> i64| nodes.iter().map(|host| raw(host)).collect::<Vec<_>>();
    let affinity_terms = |host: &PlannedNode| {
        let weighed =
            affinity.censuses.iter().filter_map(|domain_counts| match domain_counts.rule.demand {
                Demand::Rather(weight) => Some(weight * domain_counts.around(host.number)?),
                _ => None,
            });
        weighed.sum()
    };
    let (liking, reluctance, affinity_terms) = (
        each(&|host| host.liking(needs)),
        each(&|host| host.reluctance(needs)),
        each(&affinity_terms),
    );
    let loneliest = affinity_terms.iter().min().copied().unwrap_or(0);
    let scores = [
        (2, scaled(&liking, 0)),
        (-3, scaled(&reluctance, 0)),
        (2, scaled(&affinity_terms, loneliest)),
        (2, evenness(nodes, affinity)),
    ];
    let total = |at: usize| scores.iter().map(|(weight, scores)| weight * scores[at]).sum::<i64>();
    let best = (0..nodes.len()).map(total).max();
    (0..nodes.len())
        .filter(|at| Some(total(*at)) == best)
        .map(|at| nodes[at].name.as_str())
        .collect()
}

/// The node for a pod with no GPU. Ties go to the first.
pub fn spread<'a>(
    nodes: impl Iterator<Item = &'a PlannedNode>,
    requests: Host,
    allowed: impl Fn(&str) -> bool,
) -> Option<&'a str> {
    let mut best = None;
    for node in nodes {
        let left = node.allocatable.saturating_sub(node.scored).saturating_sub(requests);
        let score = kube_scheduler::score(node.allocatable, left);
        if best.is_none_or(|(most, _)| score > most) && allowed(&node.name) {
            best = Some((score, node.name.as_str()));
        }
    }
    best.map(|(_, name)| name)
}

/// From `floor` to the highest, as 0 to 100.
fn scaled(raw: &[i64], floor: i64) -> Vec<i64> {
    let span = raw.iter().max().map_or(0, |highest| highest - floor);
    raw.iter().map(|raw| (TOP * (raw - floor)).checked_div(span).unwrap_or(0)).collect()
}

#[expect(clippy::cast_possible_truncation, reason = "it is a few times a count of pods")]
fn evenness(nodes: &[&PlannedNode], affinity: &AffinityCheck) -> Vec<i64> {
    let soft =
        affinity.censuses.iter().filter_map(|domain_counts| match &domain_counts.rule.demand {
            Demand::Spread(it) if it.is_soft => Some((domain_counts, it.max_skew)),
            _ => None,
        });
    // A pod counts for more where there are more domains to choose from.
    let weight = |domain_counts: &DomainCounts| {
        let domains = nodes.iter().filter_map(|host| host.label(&domain_counts.rule.topology_key));
        (domains.collect::<HashSet<_>>().len() as f64 + 2.0).ln()
    };
    let soft: Vec<_> = soft
        .map(|(domain_counts, skew)| (domain_counts, weight(domain_counts), f64::from(skew) - 1.0))
        .collect();
    let crowding = |host: &&PlannedNode| {
        let parts = soft.iter().map(|(domain_counts, weight, slack)| {
            Some(domain_counts.around(host.number)? as f64 * weight + slack)
        });
        parts.sum::<Option<f64>>().map(|sum| sum.round() as i64)
    };
    let crowding: Vec<_> = nodes.iter().map(crowding).collect();
    let known = || crowding.iter().flatten().copied();
    let (least, most) = (known().min().unwrap_or(0), known().max().unwrap_or(0));
    let score = |crowding: i64| (TOP * (most + least - crowding)).checked_div(most).unwrap_or(TOP);
    crowding.iter().map(|crowding| crowding.map_or(0, score)).collect()
}
