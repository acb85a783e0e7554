//! How quickly the scheduler answers, and why it refuses.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use aliquot_placement::Cause;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use strum::VariantArray;

use crate::state::quota_use::QuotaView;

type Label = [(&'static str, &'static str); 1];
type OfQuotas = Family<[(&'static str, String); 4], Gauge>;

const QUOTAS: [(&str, &str); 3] = [
    (
        "quota_used",
        "What a `namespace` has booked under a `quota`, by `vendor` and `unit`; only in the leader",
    ),
    ("quota_limit", "What that quota allows"),
    ("quota_guaranteed", "What that quota guarantees"),
];

pub struct Metrics {
    registry: Registry,
    pub(crate) filter: Histogram,
    pub(crate) bind: Histogram,
    refusals: Family<Label, Counter>,
    pub(crate) waiting: Gauge,
    pub(crate) leads: Gauge,
    quotas: [OfQuotas; 3],
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("aliquot_scheduler");
        let calls = Family::<Label, Histogram>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.000_125, 2.0, 17))
        });
        let [filter, bind] =
            ["filter", "bind"].map(|it| calls.get_or_create_owned(&[("call", it)]));
        registry.register(
            "call_duration_seconds",
            "The time to answer kube-scheduler, by `call`",
            calls,
        );
        let refusals = Family::<Label, Counter>::default();
        // A counter that first appears at 1 shows no increase.
        Cause::VARIANTS.iter().for_each(|it| drop(refusals.get_or_create(&[("cause", it.into())])));
        let causes: Vec<&str> = Cause::VARIANTS.iter().map(Into::into).collect();
        let help =
            format!("Attempts that found no node, by the commonest `cause`: {}", causes.join(", "));
        registry.register("refusals", help, refusals.clone());
        let (waiting, leads) = (Gauge::default(), Gauge::default());
        registry.register(
            "waiting_pods",
            "GPU pods that have no cards yet; 0 in a follower",
            waiting.clone(),
        );
        registry.register("leader", "1 in the replica that places pods", leads.clone());
        let quotas = QUOTAS.map(|(name, help)| {
            let family = OfQuotas::default();
            registry.register(name, help, family.clone());
            family
        });
        Self { registry, filter, bind, refusals, waiting, leads, quotas }
    }
}

impl Metrics {
    /// Counts one attempt, from each node's cause.
    pub(crate) fn refuse(&self, causes: impl IntoIterator<Item = Cause>) {
        let mut nodes = BTreeMap::<_, usize>::new();
        causes.into_iter().for_each(|cause| *nodes.entry(cause).or_default() += 1);
        let commonest = nodes.into_iter().min_by_key(|(_, nodes)| Reverse(*nodes));
        let cause = commonest.map_or(Cause::Cards, |(cause, _)| cause);
        self.refusals.get_or_create(&[("cause", cause.into())]).inc();
    }

    pub fn set_quotas(&self, all: &[QuotaView]) {
        self.quotas.iter().for_each(Family::clear);
        for QuotaView { namespace, name, vendor, unit, guaranteed, limit, used, .. } in all {
            let vendor = vendor.name().to_lowercase();
            let labels =
                [("namespace", namespace), ("quota", name), ("vendor", &vendor), ("unit", unit)];
            let labels = labels.map(|(key, value)| (key, value.clone()));
            for (family, amount) in self.quotas.iter().zip([Some(*used), *limit, *guaranteed]) {
                amount.into_iter().for_each(|it| {
                    _ = family.get_or_create(&labels).set(it.try_into().unwrap_or(i64::MAX))
                });
            }
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

/// Records its own life.
pub(crate) struct Stopwatch<'a>(&'a Histogram, Instant);

impl<'a> Stopwatch<'a> {
    pub fn start(histogram: &'a Histogram) -> Self {
        Self(histogram, Instant::now())
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.0.observe(self.1.elapsed().as_secs_f64());
    }
}
