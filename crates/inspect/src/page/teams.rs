//! The page's tables of who has what: teams, quotas and idle shares.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use maud::{Markup, html};

use crate::fleet::Fleet;

/// Of each table. Search reaches the rest.
const ROWS_SHOWN: usize = 12;
/// A shorter pause is part of ordinary work.
const IDLE_SECONDS: u64 = 600;

#[derive(Default)]
struct Team<'a> {
    pods: BTreeSet<&'a str>,
    booked: f64,
    idle: f64,
    waiting: usize,
}

/// `is_found` says whether a row's texts match the search.
pub fn tables(
    Fleet { overview, quotas, .. }: &Fleet,
    is_found: impl Fn(&[String]) -> bool,
) -> Markup {
    let (mut teams, mut idle) = (BTreeMap::<&str, Team>::new(), Vec::new());
    for (node, card) in
        overview.nodes.iter().flat_map(|node| node.cards.iter().map(move |it| (node, it)))
    {
        for pod in &card.pods {
            let (team, seconds) = (
                teams.entry(&pod.namespace).or_default(),
                pod.idle().filter(|it| *it >= IDLE_SECONDS),
            );
            team.pods.insert(&pod.name);
            team.booked += pod.gpus;
            team.idle += seconds.map_or(0.0, |_| pod.gpus);
            idle.extend(
                seconds.map(|it| {
                    (it, format!("{}/{}", pod.namespace, pod.name), &node.name, pod.gpus)
                }),
            );
        }
    }
    overview.waiting.iter().for_each(|it| teams.entry(&it.namespace).or_default().waiting += 1);
    let gpus = |amount: f64| format!("{amount:.2}");
    let teams = teams.into_iter().sorted_by(|one, other| other.1.booked.total_cmp(&one.1.booked));
    let teams = teams.map(|(name, it)| {
        vec![
            name.to_owned(),
            it.pods.len().to_string(),
            gpus(it.booked),
            gpus(it.idle),
            it.waiting.to_string(),
        ]
    });
    let quotas = quotas.iter().map(|it| {
        let amounts = [it.guaranteed, it.limit, Some(it.used)]
            .map(|it| it.map_or("–".to_owned(), |it| it.to_string()));
        [format!("{}/{}", it.namespace, it.name), format!("{} {}", it.vendor, it.unit)]
            .into_iter()
            .chain(amounts)
            .collect()
    });
    let idle = idle.into_iter().sorted_by_key(|it| Reverse(it.0));
    let idle = idle.map(|(seconds, pod, node, own)| {
        vec![pod, node.clone(), gpus(own), format!("{:.1} h", seconds as f64 / 3600.0)]
    });
    let table = |id: &str, header: &[&str], rows: &mut dyn Iterator<Item = Vec<String>>| {
        let rows = rows.filter(|row| is_found(row)).collect_vec();
        html! {
            @if !rows.is_empty() {
                section id=(id) {
                    table {
                        tr { @for title in header { th { (title) } } }
                        @for row in rows.iter().take(ROWS_SHOWN) { tr { @for cell in row { td { (cell) } } } }
                    }
                    @if rows.len() > ROWS_SHOWN { p .quiet { (rows.len() - ROWS_SHOWN) " more; search to find one." } }
                }
            }
        }
    };
    html! {
        .tables {
            (table("teams", &["Namespace", "Pods", "GPUs booked", "Of them idle", "Waiting"], &mut { teams }))
            (table("quotas", &["Quota", "Of", "Guaranteed", "Limit", "Used"], &mut { quotas }))
            (table("idle", &["Idle share", "Node", "GPUs", "For"], &mut { idle }))
        }
    }
}
