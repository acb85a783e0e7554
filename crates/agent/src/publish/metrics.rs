//! The figures of a node's cards and containers. They are worked out at each scrape, so a series
//! leaves with its owner.

use std::sync::atomic::AtomicU64;

use aliquot_cluster::view::{CardView, ContainerView, NodeView, PodView};
use aliquot_model::{Compute, Mib, Mode, Use};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::meter::{Count, Meter};

/// A name, its help, and its value. There is no series for a figure that is not known.
type Metric<Of> = (&'static str, &'static str, fn(&Of) -> Option<f64>);
type Labels = Vec<(&'static str, String)>;

fn bytes(memory: Mib) -> Option<f64> {
    Some(memory.0 as f64 * Mib::BYTES as f64)
}

fn ratio(compute: Compute) -> Option<f64> {
    Some(f64::from(compute.0) / f64::from(Compute::WHOLE.0))
}

fn percent(used: Option<Use>) -> Option<f64> {
    used?.percent.map(f64::from)
}

#[rustfmt::skip]
const CARD: [Metric<CardView>; 13] = [
    ("aliquot_card_memory_bytes", "All the card's memory", |it| bytes(it.memory)),
    ("aliquot_card_booked_memory_bytes", "The memory that its pods have booked", |it| bytes(it.booked.memory)),
    ("aliquot_card_used_memory_bytes", "The memory that is in use", |it| bytes(it.used?.memory)),
    ("aliquot_card_free_memory_bytes", "The most memory that a new pod could get", |it| bytes(it.free.memory)),
    ("aliquot_card_foreign_memory_bytes", "The memory that is kept from pods, as other processes use it", |it| bytes(it.foreign).filter(|_| it.mode != Mode::Host)),
    ("aliquot_card_booked_compute_ratio", "The compute that its pods have booked", |it| ratio(it.booked.compute)),
    ("aliquot_card_used_compute_ratio", "How busy the card is", |it| Some(percent(it.used)? / 100.0)),
    ("aliquot_card_free_compute_ratio", "The most compute that a new pod could get", |it| ratio(it.free.compute)),
    ("aliquot_card_pods", "The pods that hold a share", |it| Some(it.pods.len() as f64)),
    ("aliquot_card_healthy", "1 unless the card has a fault", |it| Some(it.fault.is_none().into())),
    ("aliquot_card_cordoned", "1 while it is cordoned", |it| Some(it.cordoned.into())),
    ("aliquot_card_mig_slices", "The memory slices of a card that is cut on demand", |it| Some(it.mig.as_ref()?.slices.into())),
    ("aliquot_card_mig_free_slices", "Those of them that no instance has", |it| Some(it.mig.as_ref()?.free_slices.into())),
];

/// A card's instances of one profile, and its room for more.
#[rustfmt::skip]
const PROFILE: [Metric<(usize, usize)>; 2] = [
    ("aliquot_card_mig_instances", "How many instances of the `profile` its pods have", |it| Some(it.0 as f64)),
    ("aliquot_card_mig_free_instances", "How many more of the `profile` could be cut from it", |it| Some(it.1 as f64)),
];

#[rustfmt::skip]
const CONTAINER: [Metric<ContainerView>; 7] = [
    ("aliquot_container_idle_seconds", "For how long the container has held the card without computing", |it| Some(it.idle? as f64)),
    ("aliquot_container_memory_limit_bytes", "The most that it asks to use while the card has it free, if that is more than its share", |it| bytes(it.memory_limit?)),
    ("aliquot_container_share_enforced", "0 while nothing holds the container to its share, and else 1", |it| Some(it.unenforced.is_none().into())),
    ("aliquot_container_booked_memory_bytes", "The container's share of the card's memory", |it| bytes(it.booked.memory)),
    ("aliquot_container_used_memory_bytes", "The memory that its processes use", |it| bytes(it.used?.memory)),
    ("aliquot_container_booked_compute_ratio", "Its share of the card's compute", |it| ratio(it.booked.compute)),
    ("aliquot_container_used_compute_ratio", "How busy its processes keep the card", |it| Some(percent(it.used)? / 100.0)),
];

#[rustfmt::skip]
const POD: [Metric<Count>; 2] = [
    ("aliquot_pod_booked_gpu_seconds_total", "The GPU-seconds that a pod has booked of one `product`, `since` that second", |it| Some(it.booked)),
    ("aliquot_pod_used_gpu_seconds_total", "The GPU-seconds that it has used", |it| it.used),
];

const POD_LABEL: [Metric<()>; 1] =
    [("aliquot_pod_label", "1 for each `key` and `value` of its labels", |()| Some(1.0))];

/// Despite their names, HAMi's ratios of compute run to 100.
#[rustfmt::skip]
const HAMIS_CARD: [Metric<CardView>; 8] = [
    ("hami_gpu_memory_limit_bytes", "All the card's memory", |it| bytes(it.memory)),
    ("hami_gpu_memory_allocated_bytes", "Its booked memory", |it| bytes(it.booked.memory)),
    ("hami_node_gpu_memory_allocated_ratio", "The same, from 0 to 1", |it| Some(bytes(it.booked.memory)? / bytes(it.memory.max(Mib(1)))?)),
    ("hami_gpu_core_limit_ratio", "All its compute, which is 100", |_| Some(Compute::WHOLE.as_percent())),
    ("hami_gpu_core_allocated_ratio", "Its booked compute, in percent", |it| Some(it.booked.compute.as_percent())),
    ("hami_gpu_shared_count", "The containers that hold a share", |it| Some(it.pods.iter().map(|pod| pod.containers.len() as f64).sum())),
    ("hami_host_gpu_memory_used_bytes", "Its memory in use", |it| bytes(it.used?.memory)),
    ("hami_host_gpu_utilization_ratio", "How busy it is, in percent", |it| percent(it.used)),
];

#[rustfmt::skip]
const HAMIS_CONTAINER: [Metric<ContainerView>; 3] = [
    ("hami_vgpu_memory_limit_bytes", "The container's booked memory", |it| bytes(it.booked.memory)),
    ("hami_vgpu_memory_used_bytes", "Its memory in use", |it| bytes(it.used?.memory)),
    ("hami_container_device_utilization_ratio", "How busy it keeps the card, in percent", |it| percent(it.used)),
];

/// Each name, with its help.
pub fn catalogue() -> impl Iterator<Item = (&'static str, &'static str)> {
    fn of<T>(all: &'static [Metric<T>]) -> impl Iterator<Item = (&'static str, &'static str)> {
        all.iter().map(|(name, help, _)| (*name, *help))
    }
    of(&CARD)
        .chain(of(&PROFILE))
        .chain(of(&CONTAINER))
        .chain(of(&POD))
        .chain(of(&POD_LABEL))
        .chain(of(&HAMIS_CARD))
        .chain(of(&HAMIS_CONTAINER))
}

fn register<Of>(registry: &mut Registry, metrics: &[Metric<Of>], owners: &[(Labels, &Of)]) {
    for (name, help, value) in metrics {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, owner) in owners {
            value(owner).into_iter().for_each(|it| _ = family.get_or_create(labels).set(it));
        }
        registry.register(*name, *help, family);
    }
}

fn cards(node: &NodeView, labels: impl Fn(&CardView) -> Labels) -> Vec<(Labels, &CardView)> {
    let of_node = || vec![("node", node.name.clone())];
    node.cards.iter().map(|card| ([of_node(), labels(card)].concat(), card)).collect()
}

fn profiles(cards: Vec<(Labels, &CardView)>) -> Vec<(Labels, (usize, usize))> {
    let mut all = Vec::new();
    for (labels, card) in cards {
        for (profile, room) in card.mig.iter().flat_map(|it| &it.room) {
            let own =
                card.pods.iter().flat_map(PodView::places).filter(|it| it.profile == *profile);
            all.push((
                [labels.clone(), vec![("profile", profile.to_string())]].concat(),
                (own.count(), *room),
            ));
        }
    }
    all
}

fn containers(
    node: &NodeView,
    labels: impl Fn(&CardView, &ContainerView) -> Labels,
) -> Vec<(Labels, &ContainerView)> {
    let mut all = Vec::new();
    for card in &node.cards {
        for PodView { namespace, name, containers, .. } in &card.pods {
            for container in containers {
                let own = [
                    ("node", &node.name),
                    ("namespace", namespace),
                    ("pod", name),
                    ("container", &container.name),
                ];
                let own = own.map(|(key, value)| (key, value.clone())).to_vec();
                all.push(([own, labels(card, container)].concat(), container));
            }
        }
    }
    all
}

fn register_counts(registry: &mut Registry, node: &str, meter: &Meter) {
    let of = |it: &Count, more: [(&'static str, &str); 2]| -> Labels {
        let since = format!("{:.0}", it.since.floor());
        let own =
            [("node", node), ("namespace", &it.namespace), ("pod", &it.pod), ("since", &since)];
        own.into_iter().chain(more).map(|(key, value)| (key, value.to_owned())).collect()
    };
    for (name, help, value) in POD {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (product, count) in meter.counts() {
            let labels = of(count, [("workload", &count.workload), ("product", product)]);
            value(count).into_iter().for_each(|it| _ = family.get_or_create(&labels).inc_by(it));
        }
        registry.register(name.trim_end_matches("_total"), help, family);
    }
    let labels = meter.counts().flat_map(|(_, it)| {
        it.labels.iter().map(move |(key, value)| (of(it, [("key", key), ("value", value)]), &()))
    });
    register(registry, &POD_LABEL, &labels.collect::<Vec<_>>());
}

pub fn text(node: &NodeView, meter: &Meter, with_hamis: bool) -> String {
    let mut registry = Registry::default();
    register_counts(&mut registry, &node.name, meter);
    let card = |card: &CardView, [id, index, product]: [&'static str; 3]| {
        vec![(id, card.uuid.to_string()), (index, card.index.0.to_string()), (product, card.kind())]
    };
    let ours = |it: &CardView| card(it, ["uuid", "index", "product"]);
    register(&mut registry, &CARD, &cards(node, ours));
    let counts = profiles(cards(node, ours));
    register(
        &mut registry,
        &PROFILE,
        &Vec::from_iter(counts.iter().map(|(labels, it)| (labels.clone(), it))),
    );
    register(&mut registry, &CONTAINER, &containers(node, |card, _| ours(card)));
    if with_hamis {
        let zone = || ("zone", "vGPU".to_owned());
        let hamis = |it: &CardView| {
            [card(it, ["device_uuid", "device_index", "device_type"]), vec![zone()]].concat()
        };
        register(&mut registry, &HAMIS_CARD, &cards(node, hamis));
        let hamis = |card: &CardView, it: &ContainerView| {
            vec![
                ("device_uuid", card.uuid.to_string()),
                ("vdevice_index", it.position.to_string()),
                zone(),
            ]
        };
        register(&mut registry, &HAMIS_CONTAINER, &containers(node, hamis));
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    text
}

#[cfg(test)]
mod tests {
    use aliquot_cluster::dialect::set::Dialects;
    use aliquot_model::Inventory;
    use aliquot_model::Record;
    use serde_json::json;

    use super::*;
    use crate::fixtures::{gpu, pod};

    #[test]
    fn ten_thousand_pods_leave_no_series_behind_and_a_products_name_stays_text() {
        let mut device = gpu("a", 0).device;
        device.product = "A\"10\"\n\\".into();
        let annotations = json!({Inventory::NAME: Inventory { devices: vec![device] }.encode()});
        let node = json!({"metadata": {"name": "ash", "annotations": annotations}});
        let node = serde_json::from_value(node).unwrap();
        let scrape = |pods: &[_]| {
            text(&NodeView::new(&Dialects::default(), &node, pods, &[]), &Meter::default(), true)
        };
        let idle = scrape(&[]);
        assert!(idle.contains(r#"product="A\"10\"\n\\"} 0"#), "{idle}");
        let mut series = std::collections::BTreeSet::new();
        for at in 1..=10_000 {
            let mut passing =
                k8s_openapi::api::core::v1::Pod::clone(&pod(&at.to_string(), "a", at, true));
            passing.metadata.name = Some("job".into());
            passing.spec.as_mut().unwrap().node_name = Some("ash".into());
            let busy = scrape(&[passing]);
            series.extend(busy.lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()));
            assert!(series.len() == busy.lines().count() && busy.contains("pod=\"job\""), "{busy}");
        }
        assert_eq!(scrape(&[]), idle);
    }
}
