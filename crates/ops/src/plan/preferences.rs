//! Stands in for kube-scheduler's scores of a pod's soft preferences, with its own weights.

use std::collections::HashSet;

use aliquot_cluster::spec;

use super::host::{Host, Needs};
use super::neighbours::{Census, Demand, Outlook};

const TOP: i64 = 100;

/// Those of `hosts` that the pod likes best. The packing policy chooses among them.
pub fn favourites<'a>(hosts: &[&'a Host], needs: &Needs, outlook: &Outlook) -> HashSet<&'a str> {
    let each = |raw: &dyn Fn(&Host) -> i64| hosts.iter().map(|host| raw(host)).collect::<Vec<_>>();
    let company = |host: &Host| {
        let weighed = outlook.censuses.iter().filter_map(|census| match census.demand {
            Demand::Rather(weight) => Some(weight * census.around(host)?),
            _ => None,
        });
        weighed.sum()
    };
    let (liking, reluctance, company) =
        (each(&|host| host.liking(needs)), each(&|host| host.reluctance(needs)), each(&company));
    let loneliest = company.iter().min().copied().unwrap_or(0);
    let scores = [
        (2, scaled(&liking, 0)),
        (-3, scaled(&reluctance, 0)),
        (2, scaled(&company, loneliest)),
        (2, evenness(hosts, outlook)),
    ];
    let total = |at: usize| scores.iter().map(|(weight, scores)| weight * scores[at]).sum::<i64>();
    let best = (0..hosts.len()).map(total).max();
    (0..hosts.len())
        .filter(|at| Some(total(*at)) == best)
        .map(|at| hosts[at].name.as_str())
        .collect()
}

/// From `floor` to the highest, as 0 to 100.
fn scaled(raw: &[i64], floor: i64) -> Vec<i64> {
    let span = raw.iter().max().map_or(0, |highest| highest - floor);
    raw.iter().map(|raw| (TOP * (raw - floor)).checked_div(span).unwrap_or(0)).collect()
}

#[expect(clippy::cast_possible_truncation, reason = "it is a few times a count of pods")]
fn evenness(hosts: &[&Host], outlook: &Outlook) -> Vec<i64> {
    let soft = outlook.censuses.iter().filter_map(|census| match census.demand {
        Demand::Spread(it) if spec::is_soft(it) => Some((census, it.max_skew)),
        _ => None,
    });
    // A pod counts for more where there are more domains to choose from.
    let weight = |census: &Census| {
        let domains = hosts.iter().filter_map(|host| host.labels.get(census.topology_key));
        (domains.collect::<HashSet<_>>().len() as f64 + 2.0).ln()
    };
    let soft: Vec<_> =
        soft.map(|(census, skew)| (census, weight(census), f64::from(skew) - 1.0)).collect();
    let crowding = |host: &&Host| {
        let parts = soft
            .iter()
            .map(|(census, weight, slack)| Some(census.around(host)? as f64 * weight + slack));
        parts.sum::<Option<f64>>().map(|sum| sum.round() as i64)
    };
    let crowding: Vec<_> = hosts.iter().map(crowding).collect();
    let known = || crowding.iter().flatten().copied();
    let (least, most) = (known().min().unwrap_or(0), known().max().unwrap_or(0));
    let score = |crowding: i64| (TOP * (most + least - crowding)).checked_div(most).unwrap_or(TOP);
    crowding.iter().map(|crowding| crowding.map_or(0, score)).collect()
}
