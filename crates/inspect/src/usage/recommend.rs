//! The share that would have served each workload, and the GPUs that it would have left free.

use std::collections::BTreeMap;

use aliquot_model::Mib;
use aliquot_model::hardware::siblings::Scale;
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::gaps::{self, Gap};
use super::prometheus::{ANY_CARD, Period, Prometheus, Statistic};
use super::report::{Count, counts, within};

/// A peak can fall between two scrapes.
const HEADROOM: f64 = 1.1;
const MEMORY_STEP: f64 = 256.0;
const COMPUTE_STEP: f64 = 5.0;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Share {
    #[serde(rename = "memoryMiB")]
    pub memory: u64,
    /// `None` for a use that the driver does not say.
    #[serde(rename = "computePercent")]
    pub compute: Option<u64>,
}

/// Its JSON is a contract with users' programs.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Recommendations {
    pub since: Timestamp,
    pub until: Timestamp,
    /// The one that frees the most comes first.
    pub recommendations: Vec<Recommendation>,
    pub freed_gpus: f64,
    pub gaps: Vec<Gap>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Recommendation {
    pub namespace: String,
    pub workload: String,
    pub container: String,
    pub product: String,
    pub booked: Share,
    /// The peak of its memory, and the 95th percentile of its compute.
    pub used: Share,
    pub recommended: Share,
    /// As a mean over the period.
    pub freed_gpus: f64,
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn round_up(amount: f64, step: f64) -> u64 {
    // A ratio that was stored as 0.3 must not become 35 %.
    ((amount / step - 1e-6).ceil() * step) as u64
}

impl Share {
    fn max(self, other: Self) -> Self {
        Self { memory: self.memory.max(other.memory), compute: self.compute.max(other.compute) }
    }

    fn gpus(self, card: Scale) -> f64 {
        card.gpus(Mib(self.memory), self.compute.unwrap_or(0) as f64)
    }

    /// A share that reserves no compute is not told to. Only a borrower is told to ask for more.
    fn serving(self, used: Self) -> Self {
        let memory = round_up(used.memory.max(1) as f64 * HEADROOM, MEMORY_STEP);
        let compute = used.compute.map(|it| round_up(it.max(1) as f64, COMPUTE_STEP));
        Self {
            memory: if used.memory > self.memory { memory } else { memory.min(self.memory) },
            compute: compute.min(self.compute).or(self.compute),
        }
    }
}

pub async fn make(
    prometheus: &Prometheus,
    period: Period,
    namespace: Option<&str>,
) -> anyhow::Result<Recommendations> {
    let ask = async |statistic, name| {
        let series = format!("aliquot_container_{name}{{{}}}", within(namespace));
        prometheus
            .over(period, statistic, &series, &["namespace", "pod", "product", "container"])
            .await
    };
    let highest = Statistic::Highest;
    let (booked_memory, booked_compute, used_memory, used_compute, cards, counts, gaps) = tokio::try_join!(
        ask(highest, "booked_memory_bytes"),
        ask(highest, "booked_compute_ratio"),
        ask(highest, "used_memory_bytes"),
        ask(Statistic::Quantile(0.95), "used_compute_ratio"),
        prometheus.over(period, highest, ANY_CARD, &["product"]),
        counts(prometheus, period, namespace),
        gaps::find(prometheus, period),
    )?;
    // By namespace, workload and product: the GPU-seconds, and what each container has booked and used.
    let mut workloads = BTreeMap::<_, (f64, BTreeMap<&String, (Share, Share)>)>::new();
    for Count { namespace, pod, workload, product, booked: seconds, .. } in &counts {
        let (all_seconds, containers) =
            workloads.entry((namespace, workload, product)).or_default();
        *all_seconds += seconds;
        let own = [namespace, pod, product].map(String::clone).to_vec();
        for (key, used) in
            used_memory.range(own.clone()..).take_while(|(key, _)| key.starts_with(&own))
        {
            let share = |bytes: f64, ratio: Option<&f64>| Share {
                memory: round_up(bytes / MIB, 1.0),
                compute: ratio.map(|it| round_up(it * 100.0, 1.0)),
            };
            let Some(booked) = booked_memory.get(key) else { continue };
            let most = containers.entry(&key[3]).or_default();
            *most = (
                most.0.max(share(*booked, booked_compute.get(key))),
                most.1.max(share(*used, used_compute.get(key))),
            );
        }
    }
    let (mut all, round) = (Vec::new(), |gpus: f64| (gpus * 1e3).round() / 1e3 + 0.0);
    for ((namespace, workload, product), (seconds, containers)) in workloads {
        let Some(bytes) = cards.get(std::slice::from_ref(product)) else { continue };
        let card = Scale::of_card(Mib(round_up(bytes / MIB, 1.0)));
        let before: f64 = containers.values().map(|(booked, _)| booked.gpus(card)).sum();
        for (container, (booked, used)) in containers {
            let recommended = booked.serving(used);
            let part = (booked.gpus(card) - recommended.gpus(card)) / before.max(f64::MIN_POSITIVE);
            let [namespace, workload, container, product] =
                [namespace, workload, container, product].map(String::clone);
            let freed_gpus = round(part * seconds / period.seconds() as f64);
            all.push(Recommendation {
                namespace,
                workload,
                container,
                product,
                booked,
                used,
                recommended,
                freed_gpus,
            });
        }
    }
    let recommendations = all
        .into_iter()
        .sorted_by(|one, other| other.freed_gpus.total_cmp(&one.freed_gpus))
        .collect_vec();
    let freed_gpus = round(recommendations.iter().map(|it| it.freed_gpus).sum());
    Ok(Recommendations {
        since: period.since,
        until: period.until,
        recommendations,
        freed_gpus,
        gaps,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_has_room_above_its_peak_and_reserves_no_compute_that_it_did_not() {
        let share = |(memory, compute)| Share { memory, compute };
        for (booked, used, expected) in [
            ((24000, Some(100)), (6000, Some(22)), (6656, Some(25))),
            ((8000, Some(0)), (7900, Some(90)), (8000, Some(0))),
            ((8000, Some(30)), (0, None), (256, Some(30))),
            ((8000, Some(30)), (10000, Some(0)), (11008, Some(5))),
        ] {
            assert_eq!(share(booked).serving(share(used)), share(expected));
        }
    }
}
