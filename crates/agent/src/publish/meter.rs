//! Counts the GPU-seconds that each pod books and uses.
//!
//! A count never starts again: one that is lost goes on as a new series, with another `since`. So
//! what a pod has had in any period is its highest value less its lowest.

use std::collections::BTreeMap;

use aliquot_cluster::view::NodeView;
use aliquot_cluster::{pod, workload};
use aliquot_model::{Record, Uid};
use serde::{Deserialize, Serialize};

use crate::node_pods::Pods;

/// How many seconds the series of an ended pod stay, so that their last values are scraped.
const KEPT_FOR: f64 = 300.0;
/// Each is a series, and a tenant can write any number.
const MOST_LABELS: usize = 32;

/// What one pod has of the cards of one product. The times are in seconds since the epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub namespace: String,
    pub pod: String,
    pub workload: String,
    /// As the pod had them at first.
    pub labels: BTreeMap<String, String>,
    pub since: f64,
    seen: f64,
    /// In GPU-seconds.
    pub booked: f64,
    /// `None` if the driver has never said.
    pub used: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    /// `None` before the first look.
    seen: Option<f64>,
    /// By pod and product.
    counts: BTreeMap<Uid, BTreeMap<String, Count>>,
}

impl Record for Meter {
    const NAME: &'static str = "meter.json";
    const VERSION: u32 = 1;
}

impl Meter {
    /// Each with its product.
    pub fn counts(&self) -> impl Iterator<Item = (&String, &Count)> {
        self.counts.values().flatten()
    }

    /// What `node` shows is taken to have held since the last look, however long ago that was.
    pub fn advance(&mut self, now: f64, node: &NodeView, pods: &Pods) {
        let last = self.seen.replace(now).unwrap_or(now).min(now);
        for card in &node.cards {
            // A claim that several pods use is booked once.
            let shown: u64 = card.pods.iter().map(|it| it.booked.memory.0).sum();
            let part = (card.booked.memory.0 as f64 / shown.max(1) as f64).min(1.0);
            for view in &card.pods {
                let Some((uid, own)) = view.uid.as_ref().and_then(|it| pods.get_key_value(it))
                else {
                    continue;
                };
                let begin = pod::bound_at(own).map_or(last, |it| (it as f64).clamp(last, now));
                let labels = own.metadata.labels.iter().flatten().take(MOST_LABELS);
                let new = || Count {
                    namespace: view.namespace.clone(),
                    pod: view.name.clone(),
                    workload: workload::of_pod(&own.metadata),
                    labels: labels.map(|(key, value)| (key.clone(), value.clone())).collect(),
                    since: begin,
                    ..Count::default()
                };
                let count = self
                    .counts
                    .entry(uid.clone())
                    .or_default()
                    .entry(card.product.clone())
                    .or_insert_with(new);
                let used =
                    view.used.map(|it| card.scale.gpus(it.memory, it.percent.unwrap_or(0).into()));
                count.booked += (now - begin) * view.gpus * part;
                count.used =
                    used.map(|it| count.used.unwrap_or(0.0) + (now - begin) * it).or(count.used);
                count.seen = now;
            }
        }
        self.counts.retain(|uid, all| {
            pods.contains_key(uid) || all.values().any(|it| (now - it.seen).abs() < KEPT_FOR)
        });
    }
}

#[cfg(test)]
mod tests {
    use aliquot_model::{CardUse, DeviceId, Inventory, LiveUsage, Mib, Use};
    use serde_json::json;

    use super::*;
    use crate::fixtures::{gpu, pod};
    use crate::node_pods::{NodePods, live};

    #[test]
    fn a_pod_is_counted_through_a_restart_and_stays_for_a_while_after_its_end() {
        let annotations =
            json!({Inventory::NAME: Inventory { devices: vec![gpu("a", 0).device] }.encode()});
        let node =
            serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        let own = [("main".into(), Use { memory: Mib(2400), percent: Some(50) })].into();
        let card = CardUse { pods: [(Uid("oak".into()), own)].into(), ..CardUse::default() };
        let usage =
            LiveUsage { cards: [(DeviceId("a".into()), card)].into(), ..LiveUsage::default() };
        let mut meter = Meter::default();
        let mut look = |now, memory: Option<u64>| {
            let pods = NodePods {
                pods: live(memory.map(|it| pod("oak", "a", it, true))),
                ..NodePods::default()
            };
            meter = Meter::decode(&meter.encode()).unwrap();
            meter.advance(now, &pods.view(&node, &usage), &pods.pods);
            meter.counts().next().map(|(_, it)| (it.since, it.booked, it.used.unwrap()))
        };
        assert_eq!(look(1000.0, Some(6000)), Some((1000.0, 0.0, 0.0)));
        assert_eq!(look(1008.0, Some(6000)), Some((1000.0, 2.0, 4.0)));
        assert_eq!(look(1108.0, Some(12000)), Some((1000.0, 52.0, 54.0)));
        assert_eq!([look(1400.0, None), look(1410.0, None)], [Some((1000.0, 52.0, 54.0)), None]);
        let sample = r#"{"version":1,"seen":9.5,"counts":{"oak":{"A10":{"namespace":"ml","pod":"oak","workload":"Pod/oak","labels":{"team":"a"},"since":7.0,"seen":9.5,"booked":1.25,"used":null}}}}"#;
        assert_eq!(Meter::decode(sample).unwrap().encode(), sample);
    }
}
