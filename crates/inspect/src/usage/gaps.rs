//! The times of which Prometheus has nothing from the agents.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::prometheus::{ANY_CARD, Period, Prometheus};

const STEPS: i64 = 200;
/// Longer than anyone's scrape interval.
const SHORTEST_STEP: i64 = 120;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    pub to: Timestamp,
    /// Empty for all.
    pub nodes: Vec<String>,
}

pub async fn find(prometheus: &Prometheus, period: Period) -> anyhow::Result<Vec<Gap>> {
    let count = (period.seconds() / SHORTEST_STEP).clamp(1, STEPS);
    let (step, end) = (period.seconds() / count, period.until.as_second());
    let start = end - count * step;
    let query = format!("count by (node) (count_over_time({ANY_CARD}[{step}s]))");
    let range = [
        ("query", query),
        ("start", (start + step).to_string()),
        ("end", end.to_string()),
        ("step", step.to_string()),
    ];
    #[expect(clippy::cast_possible_truncation, reason = "it is a second that was asked for")]
    let at = |(time, _): &(f64, String)| (*time as i64 - start) / step - 1;
    let all = prometheus.get("query_range", &range).await?.into_iter();
    let seen = all.map(|mut it| {
        (it.metric.remove("node").unwrap_or_default(), it.values.iter().map(at).collect())
    });
    // The first step also stands for the seconds that the division left over.
    let time = |at: i64| match at {
        0 => period.since,
        _ => Timestamp::from_second(start + at * step).unwrap_or(period.until),
    };
    let gaps = missing(count, &seen.collect()).into_iter();
    Ok(gaps.map(|((from, to), nodes)| Gap { from: time(from), to: time(to), nodes }).collect())
}

/// The runs of steps in which nobody was seen, and those in which a node was not, that was seen before and after.
fn missing(
    steps: i64,
    seen: &BTreeMap<String, BTreeSet<i64>>,
) -> BTreeMap<(i64, i64), Vec<String>> {
    fn holes(steps: impl Iterator<Item = i64>) -> impl Iterator<Item = (i64, i64)> {
        itertools::Itertools::tuple_windows(steps)
            .map(|(one, next)| (one + 1, next))
            .filter(|(from, to)| from < to)
    }
    let anyone: BTreeSet<_> = seen.values().flatten().copied().chain([-1, steps]).collect();
    let of_all: BTreeSet<_> = holes(anyone.into_iter()).collect();
    let mut gaps: BTreeMap<_, _> = of_all.iter().map(|it| (*it, Vec::new())).collect();
    for (node, own) in seen {
        holes(own.iter().copied())
            .filter(|it| !of_all.contains(it))
            .for_each(|it| gaps.entry(it).or_default().push(node.clone()));
    }
    gaps
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_node_that_comes_or_goes_leaves_no_gap() {
        let seen = [("ash", vec![1, 2, 3, 6, 7]), ("birch", vec![1, 3, 6]), ("cedar", vec![7])];
        let seen =
            seen.into_iter().map(|(node, steps)| (node.to_owned(), steps.into_iter().collect()));
        let gaps = [
            ((0, 1), vec![]),
            ((2, 3), vec!["birch".to_owned()]),
            ((4, 6), vec![]),
            ((8, 9), vec![]),
        ];
        assert_eq!(super::missing(9, &seen.collect()), gaps.into());
    }
}
