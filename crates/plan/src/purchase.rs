//! Which of the nodes on offer to add, so that everything fits.

use std::collections::HashSet;

use aliquot_model::Config;
use anyhow::ensure;
use itertools::Itertools;

use crate::cheapest::{self, Counts};
use crate::fleet::Offer;
use crate::input::Input;
use crate::limits::MAX_NODES;
use crate::output::{Addition, Plan, Purchase};
use crate::turns::{plan, rehearse};

/// How many pods and nodes all the tries may go through together, which takes some seconds. It is
/// no time, so that the answer is the same on every machine.
const EFFORT: usize = 150_000;
const FEWEST_TRIES: usize = 12;
const MOST_TRIES: usize = 5000;

/// The plan with the cheapest nodes that were found to do.
pub fn plan_with_more(input: &Input, offers: &[Offer], config: &Config) -> anyhow::Result<Plan> {
    ensure!(!offers.is_empty(), "--add has no nodes; give it a Fleet");
    ensure!(
        offers.iter().map(|it| it.price.is_some()).all_equal(),
        "--add: give each kind of node a price, or none"
    );
    ensure!(
        offers.iter().map(|it| &it.name).all_unique(),
        "--add: give each kind of node a name of its own"
    );
    let with = |counts: &[usize]| {
        let mut more = input.clone();
        for (offer, count) in offers.iter().zip(counts) {
            more.nodes.extend((0..*count).map(|at| offer.node(at)).map(|it| (it.name.clone(), it)));
        }
        more
    };
    // Returns how many pods are left, and how many nodes of each kind get any.
    let attempt = |counts: &[usize], most_left: usize| {
        let (left, nodes): (usize, HashSet<String>) = rehearse(with(counts), config, most_left)?;
        let used = |(offer, count): (&Offer, &usize)| {
            (0..*count).filter(|at| nodes.contains(&offer.node_name(*at))).count()
        };
        Some((left, offers.iter().zip(counts).map(used).collect::<Counts>()))
    };
    let (homeless, _) = attempt(&[], usize::MAX).unwrap_or_default();
    let room = MAX_NODES.saturating_sub(input.nodes.len()) / offers.len();
    let most =
        offers.iter().map(|it| it.most.unwrap_or(usize::MAX).min(homeless).min(room)).collect_vec();
    let prices = offers.iter().map(|it| it.price.map_or(1, |it| it.millionths())).collect_vec();
    let tries =
        (EFFORT / (input.pod_count + input.nodes.len() + 1)).clamp(FEWEST_TRIES, MOST_TRIES);
    // What no choice of these nodes would place is not held against any.
    let (mut hopeless, mut start) = (usize::MAX, Default::default());
    for counts in cheapest::starts(&most, tries) {
        let Some(fewer) = hopeless.checked_sub(1) else { break };
        if let Some((left, used)) = attempt(&counts, fewer) {
            (hopeless, start) = (left, (counts, used));
        }
    }
    let (counts, is_least) =
        cheapest::search((&prices, &most), start, tries, &mut |it| Some(attempt(it, hopeless)?.1));

    let addition = |(offer, &count): (&Offer, &usize)| Addition {
        name: offer.name.clone(),
        count,
        price: offer.price.map(f64::from),
    };
    let purchase = Purchase {
        nodes: offers.iter().zip(&counts).map(addition).filter(|it| it.count > 0).collect(),
        cost: offers[0].price.map(|_| cheapest::cost(&counts, &prices) as f64 / 1e6),
        is_least,
        fits: hopeless == 0,
    };
    Ok(Plan { add: Some(purchase), ..plan(with(&counts), config) })
}
