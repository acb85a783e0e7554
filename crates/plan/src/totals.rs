//! What a plan comes to, by product and by namespace.

use std::collections::BTreeMap;

use aliquot_model::hardware::siblings::Scale;
use aliquot_model::{Card, Holder, NodeAccount};
use aliquot_placement::ClusterState;

use crate::output::{NamespaceTotal, PodPlan, ProductTotal, Totals};

fn gpus_on(card: &Card, holder: &Holder, account: &NodeAccount) -> f64 {
    let (id, scale) = (&card.device.id, Scale::of(&card.device, account.devices()));
    scale.booked(holder.allocation.on(id), holder.allocation.places_on(id))
}

pub fn gpus(holder: &Holder, account: &NodeAccount) -> f64 {
    let own = account.cards().iter().filter(|it| holder.is_on(&it.device.id));
    own.map(|card| gpus_on(card, holder, account)).sum()
}

/// The products count all pods, and the namespaces only those that were planned.
pub fn of(cluster: &ClusterState, pods: &[PodPlan]) -> Totals {
    let mut products = BTreeMap::<&str, ProductTotal>::new();
    for (_, account) in cluster.nodes() {
        for card @ Card { device, load, places, .. } in account.cards() {
            let total = products.entry(&device.product).or_default();
            let scale = Scale::of(device, account.devices());
            let own = if device.is_instance() { 0.0 } else { scale.whole };
            total.gpus += own;
            total.booked += scale.booked(*load, places.iter().copied().filter(|_| load.cuts > 0));
            total.idle +=
                if card.load.is_idle() && !account.is_stood_for(card) { own } else { 0.0 };
        }
    }
    let mut namespaces = BTreeMap::<&str, NamespaceTotal>::new();
    for pod in pods {
        let total = namespaces.entry(&pod.namespace).or_default();
        total.pods += 1;
        total.placed += usize::from(pod.node.is_some());
        total.booked += pod.gpus;
    }
    let round = |gpus: f64| (gpus * 1000.0).round() / 1000.0;
    let product = |(name, it): (&str, ProductTotal)| ProductTotal {
        product: name.to_owned(),
        gpus: round(it.gpus),
        booked: round(it.booked),
        idle: round(it.idle),
    };
    let namespace = |(name, it): (&str, NamespaceTotal)| NamespaceTotal {
        namespace: name.to_owned(),
        booked: round(it.booked),
        ..it
    };
    Totals {
        products: products.into_iter().map(product).collect(),
        namespaces: namespaces.into_iter().map(namespace).collect(),
    }
}
